//! `allot up --demo`.

use std::process::ExitCode;

use allotment_broker::Config;

pub async fn run(_: Config) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not yet")
}
