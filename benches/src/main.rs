//! `measure`: the load generators of `benches/run`. Each subcommand starts and stops its own processes
//! on loopback, and prints one JSON object.

mod etcd;
mod floor;
mod peer;
mod redis;
mod scale;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Takes one measurement. `benches/run` takes them all.
#[derive(Parser)]
#[command(name = "measure")]
enum Command {
    /// Drive a gRPC service that only appends and syncs
    Floor(floor::Args),
    #[command(hide = true)]
    FloorServer(floor::server::Args),
    /// Drive Redis with a Lua allocator that is told its node
    Redis(redis::Args),
    /// Compare brokers on three members of etcd with plain transactions, and time failovers
    Etcd(etcd::Args),
    #[command(flatten)]
    Scale(scale::Command),
}

fn main() -> anyhow::Result<()> {
    // Each connection takes a descriptor, and the usual soft limit is 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let command = Command::parse();
    let mut runtime = match command {
        // Redis decides on one thread, and does best when its generator takes only one more.
        Command::Redis(_) => Builder::new_current_thread(),
        // As `allot serve` and `allot bench` have.
        _ => Builder::new_multi_thread(),
    };
    runtime.enable_all().build()?.block_on(run(command))
}

async fn run(command: Command) -> anyhow::Result<()> {
    let figures = match command {
        Command::Floor(args) => floor::run(args).await?,
        Command::FloorServer(args) => return floor::server::serve(args).await,
        Command::Redis(args) => redis::run(args).await?,
        Command::Etcd(args) => etcd::run(args).await?,
        Command::Scale(command) => scale::run(command).await?,
    };
    println!("{figures}");
    Ok(())
}
