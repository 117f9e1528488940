//! Starting `allot` beside a broker, and waiting for what it does there.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use allotment_sim::bench::OwnBroker;
use anyhow::{Result, ensure};
use tokio::process::Command;
use tokio::time::sleep;

/// Starting some hundred processes takes seconds on a small machine.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

pub fn allot(program: &Path, broker: &OwnBroker, subcommand: &str) -> Command {
    let mut command = Command::new(program);
    command.args([subcommand, "--broker", &broker.brokers.to_string()]);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub async fn until(what: &str, is_so: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so().await? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(POLL).await;
    }
    Ok(())
}
