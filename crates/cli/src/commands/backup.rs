//! `allot backup`.

use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  allot backup")]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not yet")
}
