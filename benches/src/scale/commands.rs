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

/// Runs a program that measures the broker, and reads the JSON that it prints.
pub async fn figures_of(words: &[String], broker: &OwnBroker) -> Result<serde_json::Value> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("ALLOT_BROKER", broker.brokers.to_string()).stderr(Stdio::inherit());
    let output = command.stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
    ensure!(output.status.success(), "{words:?} has failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub async fn until(what: &str, is_so: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so().await? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(POLL).await;
    }
    Ok(())
}
