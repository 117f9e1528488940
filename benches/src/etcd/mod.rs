//! Three members of etcd on loopback, with their default settings: plain transactions, and brokers, in turns.

mod brokers;
mod transactions;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use allotment_resources::text::parse_duration;
use anyhow::Context;
use brokers::Pair;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "etcd")]
    etcd: PathBuf,
    #[arg(long)]
    allot: PathBuf,
    /// Where to make the temporary directories
    #[arg(long)]
    data_dir: PathBuf,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    #[arg(long, value_parser = parse_duration, default_value = "4s")]
    duration: Duration,
}

/// If another program takes one first, its server stops and the measurement fails.
fn free_addresses<const N: usize>() -> anyhow::Result<[SocketAddr; N]> {
    let listeners: Vec<_> =
        (0..N).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).collect::<Result<_, _>>()?;
    let addresses: Vec<_> = listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>()?;
    Ok(addresses.try_into().expect("there are as many"))
}

fn start_members(program: &Path, directory: &Path) -> anyhow::Result<(Vec<Child>, Vec<String>)> {
    let urls = free_addresses::<6>()?.map(|address| format!("http://{address}"));
    let (clients, peers) = urls.split_at(3);
    let cluster = (0..3).map(|at| format!("m{at}={}", peers[at])).collect::<Vec<_>>().join(",");
    let start = |at: usize| {
        let mut command = Command::new(program);
        command.args(["--name", &format!("m{at}"), "--initial-cluster", &cluster]).current_dir(directory);
        command.args(["--listen-client-urls", &clients[at], "--advertise-client-urls", &clients[at]]);
        command.args(["--listen-peer-urls", &peers[at], "--initial-advertise-peer-urls", &peers[at]]);
        command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start etcd")
    };
    Ok(((0..3).map(start).collect::<Result<_, _>>()?, clients.into()))
}

pub async fn run(args: Args) -> anyhow::Result<Value> {
    let directory = TempDir::with_prefix_in("etcd-", &args.data_dir)?;
    let (_members, urls) = start_members(&args.etcd, directory.path())?;
    let pair = |name: String| Pair::start(&args.allot, &urls, directory.path().join(name));
    // It returns once etcd serves.
    drop(pair("first".to_owned()).await?);
    let (url, in_flight) = transactions::best_setting(&urls, args.duration / 4).await?;
    let [mut plain, mut allot, mut kill, mut stop] = [const { Vec::new() }; 4];
    for round in 0..args.rounds {
        plain.push(transactions::measure(url, in_flight, args.duration).await?);
        let mut pair = pair(round.to_string()).await?;
        allot.push(pair.bench(args.duration).await?);
        for _ in 0..2 {
            kill.push(json!({ "seconds": pair.fail_over(Signal::KILL).await?.as_secs_f64() }));
            stop.push(json!({ "seconds": pair.fail_over(Signal::TERM).await?.as_secs_f64() }));
        }
    }
    Ok(json!({ "in_flight": in_flight, "transactions": plain, "allot": allot, "kill": kill, "stop": stop }))
}
