//! `allot autoscale`: starts machines for what waits, and stops idle ones.

use std::path::PathBuf;

use allotment_autoscale::{Config, Intent};
use allotment_broker::LogFormat;
use serde_json::json;

use crate::args::connect::ClientArgs;
use crate::exit::bad_input;
use crate::print::{human, output};
use crate::process::{logging, signals, systemd};

const EXAMPLES: &str = "\
It needs an operator's credential, and runs until it is stopped. Its log says why it does each thing. A second copy
stands by. The file has a table for each group of machines:

  [groups.cpu]
  max = 20
  cost = 0.35
  start = 'cloud create \"$ALLOT_MACHINE\" --run \"allot agent $ALLOT_AGENT_FLAGS\"'
  list = 'cloud list --prefix \"$ALLOT_GROUP-\"'
  stop = 'cloud delete \"$ALLOT_MACHINE\"'
  node = { cpus = 16, memory = \"60G\" }

Examples:
  allot autoscale --config autoscale.toml --dry-run
  allot autoscale --config autoscale.toml";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The groups of machines, in TOML or JSON
    #[arg(long, value_name = "FILE")]
    config: PathBuf,

    /// Say what it would start now, and change nothing. It runs only the `list` commands
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { config, dry_run, connection }: Args) -> anyhow::Result<()> {
    let (config, client) = (Config::read(&config).map_err(bad_input)?, connection.client());
    logging::init(if connection.json { LogFormat::Json } else { LogFormat::Text });
    if !dry_run {
        let shutdown = signals::shutdown()?;
        systemd::ready();
        return allotment_autoscale::run(&client, &config, shutdown).await;
    }
    let show = |intent| match intent {
        Intent::Start { group, count, why } => (
            format!("would start {} of group {group}: {why}", human::plural(count, "machine")),
            json!({ "action": "start", "group": group, "count": count, "why": why }),
        ),
        Intent::Stop { machine, why } => (
            format!("would stop {machine}: {why}"),
            json!({ "action": "stop", "machine": machine, "why": why }),
        ),
        Intent::Leave { why } => (why.clone(), json!({ "action": "none", "why": why })),
    };
    let (lines, json): (Vec<_>, Vec<_>) =
        allotment_autoscale::dry_run(&client, &config).await?.into_iter().map(show).unzip();
    if lines.is_empty() && !connection.json {
        output::note("It would start nothing.");
        return Ok(());
    }
    connection.print(&json, lines.join("\n"))
}
