//! `allot top`.

use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot top")]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not yet")
}
