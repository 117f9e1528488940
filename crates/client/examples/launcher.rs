//! A launcher: it runs a command on one CPU of the cluster's, and ends it if the grant is taken away.
//!
//!     cargo run -p allotment-client --example launcher -- 127.0.0.1:7411 sleep 30
//!
//! A real one would start the command on the granted node, through ssh or a service of its own.

use std::{env, error::Error, process::ExitCode};

use allotment_client::{Client, Request, Settings};
use tokio::process::Command;

#[tokio::main]
async fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [brokers, program, arguments @ ..] = &arguments[..] else {
        return Err("usage: launcher BROKER[,BROKER…] COMMAND…".into());
    };
    // The credential comes from the environment, or from `allot login`.
    let mut settings = Settings::default();
    settings.broker = Some(brokers.parse()?);
    let client = Client::new(settings.resolve()?);
    let request = Request::new().cpus(1).tag("launcher", "example");
    // The guard renews the lease, and releases on each way out of this function.
    let lease = match client.acquire(&request).await?.into_result() {
        Ok(lease) => lease,
        Err(rejected) => {
            eprintln!("rejected: {rejected}");
            return Ok(ExitCode::FAILURE);
        }
    };

    let node = lease.allocation().placements[0].address.clone();
    println!("{} runs on {node}", lease.id());
    let mut work = Command::new(program).args(arguments).env("NODE", node).spawn()?;
    tokio::select! {
        status = work.wait() => Ok(if status?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        stop = lease.stopped() => {
            eprintln!("stopping: {stop}");
            work.kill().await?;
            Ok(ExitCode::FAILURE)
        }
    }
}
