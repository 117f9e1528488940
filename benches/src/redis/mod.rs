//! Redis with the least that can be called an allocator: the caller names the node, and there are no
//! keys, leases, GPUs or events. Each reply waits for a sync of the append-only file.

mod connection;

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use allotment_resources::text::parse_duration;
use anyhow::ensure;
use futures_util::{TryStreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use crate::peer::{self, PeerAnswers};
use connection::Connection;

/// As in the run of `allot bench` that it is compared with.
const NODES: usize = 1000;
/// Each node's millicores and MiB. They hold 128 grants, so that none is refused with up to 128,000 in flight.
const CAPACITY: [&str; 2] = ["256000", "524288"];
const CPU_MILLIS: &str = "2000";
const MEMORY_MIB: &str = "4096";
/// Durable, and otherwise as fast as it goes: no snapshots, and no rewriting of the file.
const SETTINGS: [[&str; 2]; 5] = [
    ["--bind", "127.0.0.1"],
    ["--appendonly", "yes"],
    ["--appendfsync", "always"],
    ["--auto-aof-rewrite-percentage", "0"],
    ["--save", ""],
];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "redis-server")]
    redis_server: PathBuf,
    /// Where to make the server's temporary directory
    #[arg(long)]
    data_dir: PathBuf,
    #[arg(long)]
    connections: NonZeroUsize,
    /// The calls that a connection sends before it reads their replies
    #[arg(long)]
    pipeline: NonZeroUsize,
    #[arg(long, value_parser = parse_duration, default_value = "4s")]
    duration: Duration,
    #[arg(long, default_value = "hashes")]
    scripts: Scripts,
}

/// How the scripts store amounts.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Scripts {
    /// As Redis's own tools can read them
    Hashes,
    /// As binary strings, which takes the fewest commands
    Packed,
}

impl Scripts {
    fn sources(self) -> [&'static str; 3] {
        match self {
            Self::Hashes => [
                include_str!("hashes/node.lua"),
                include_str!("hashes/grant.lua"),
                include_str!("hashes/release.lua"),
            ],
            Self::Packed => [
                include_str!("packed/node.lua"),
                include_str!("packed/grant.lua"),
                include_str!("packed/release.lua"),
            ],
        }
    }
}

/// The scripts' digests, and the nodes' keys.
struct Allocator {
    node: String,
    grant: String,
    release: String,
    nodes: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<Value> {
    let directory = TempDir::with_prefix_in("redis-", &args.data_dir)?;
    // Redis cannot choose a port. If another program takes this one first, Redis stops and nothing is sent.
    let address: SocketAddr = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let mut command = Command::new(&args.redis_server);
    command.args(SETTINGS.as_flattened()).args(["--port", &address.port().to_string()]);
    let (mut server, _) = peer::start(command.arg("--dir").arg(directory.path()), "Ready to accept").await?;

    let mut control = Connection::open(address).await?;
    let allocator = Allocator::install(&mut control, args.scripts).await?;
    let mut connections = Vec::new();
    for _ in 0..args.connections.get() {
        connections.push(Connection::open(address).await?);
    }
    let (tally, depth) = (RefCell::new(PeerAnswers::start(args.duration)), args.pipeline.get());
    let cycle = |(number, connection)| allocator.cycle(connection, number * depth, depth, &tally);
    connections
        .into_iter()
        .enumerate()
        .map(cycle)
        .collect::<FuturesUnordered<_>>()
        .try_collect::<()>()
        .await?;
    let figures = tally.borrow().figures();

    allocator.check_all_is_free(&mut control).await?;
    server.kill().await?;
    Ok(figures)
}

impl Allocator {
    async fn install(redis: &mut Connection, scripts: Scripts) -> anyhow::Result<Self> {
        let nodes: Vec<_> = (0..NODES).map(|number| format!("n{number}")).collect();
        let [node, grant, release] = scripts.sources();
        let node = redis.call(&["SCRIPT", "LOAD", node]).await?;
        let grant = redis.call(&["SCRIPT", "LOAD", grant]).await?;
        let release = redis.call(&["SCRIPT", "LOAD", release]).await?;
        nodes.iter().for_each(|key| redis.queue(&["EVALSHA", &node, "1", key, CAPACITY[0], CAPACITY[1]]));
        redis.expect(NODES, &CAPACITY.join(" ")).await?;
        Ok(Self { node, grant, release, nodes })
    }

    /// Grants the `depth` allocations from `first` on, releases them, and so on until the time is up.
    async fn cycle(
        &self,
        mut redis: Connection,
        first: usize,
        depth: usize,
        tally: &RefCell<PeerAnswers>,
    ) -> anyhow::Result<()> {
        let allocations: Vec<_> = (first..first + depth)
            .map(|number| (&self.nodes[number % NODES], format!("a{number}")))
            .collect();
        while tally.borrow().has_time() {
            let sent = Instant::now();
            for (node, id) in &allocations {
                redis.queue(&["EVALSHA", &self.grant, "2", node, id, CPU_MILLIS, MEMORY_MIB]);
            }
            redis.expect(depth, "1").await?;
            tally.borrow_mut().granted(depth, sent);
            for (node, id) in &allocations {
                redis.queue(&["EVALSHA", &self.release, "2", node, id]);
            }
            redis.expect(depth, "1").await?;
            tally.borrow_mut().released(depth);
        }
        Ok(())
    }

    async fn check_all_is_free(&self, redis: &mut Connection) -> anyhow::Result<()> {
        self.nodes.iter().for_each(|key| redis.queue(&["EVALSHA", &self.node, "1", key]));
        redis.expect(NODES, &CAPACITY.join(" ")).await?;
        ensure!(redis.call(&["DBSIZE"]).await? == NODES.to_string(), "Redis still holds allocations");
        Ok(())
    }
}
