//! `allot restore`.

use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot restore")]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not yet")
}
