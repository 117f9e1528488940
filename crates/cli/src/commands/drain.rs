//! `allot drain`: stop new grants on a node, and optionally wait until it is empty.

use std::{process::ExitCode, time::Duration};

use allotment_client::{Client, Error, pb};
use allotment_resources::text::{format_duration, parse_duration, printable};
use tokio::time::{sleep, timeout};

use crate::{
    args::{connect::ClientArgs, flags},
    exit,
    print::{hint, human, json::Json, output},
};

const EXAMPLES: &str = "\
Examples:
  allot drain gpu-01 --reason 'new disks'
  allot drain gpu-01 --wait                   # return once it is empty
  allot drain gpu-01 --wait=30m               # or give up after half an hour

Exit status: 0 drained (and empty, with --wait), 1 failure, 2 bad input, 3 timed out.";

/// Feels immediate to a person, and one lookup is nothing to a broker.
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node's name
    #[arg(value_parser = flags::text)]
    node: String,

    /// Why, for `allot nodes` to show
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Wait until the node has no grants, for at most this long if a time is given
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, require_equals = true)]
    wait: Option<Option<Duration>>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut node = args.connection.client().drain(&args.node, &args.reason.unwrap_or_default()).await?;
    let name = printable(&args.node);
    if let Some(limit) = args.wait.filter(|_| node.allocations > 0) {
        output::note(format_args!("Drained {name}. Waiting for {} to end.", grants(&node)));
        let patient = Client::builder(args.connection.brokers.clone())
            .timeout(Duration::MAX)
            .first_contact_timeout(Duration::MAX)
            .build();
        let limit = limit.unwrap_or(Duration::MAX);
        let Ok(waited) = timeout(limit, until_empty(&patient, &mut node)).await else {
            let list = format!("allocations --node {}", hint::quoted(&args.node));
            output::note(format_args!(
                "error: {name} still has {} after {}, and stays drained; see {}",
                grants(&node),
                format_duration(limit),
                hint::command(&list, &args.connection.brokers),
            ));
            return Ok(ExitCode::from(exit::NOT_NOW));
        };
        waited?;
    }

    let state = match node.allocations {
        0 => "drained and empty".to_owned(),
        _ => format!("drained, and still has {}", grants(&node)),
    };
    args.connection.print(&Json(&node), format_args!("{name} is {state}"))?;
    Ok(ExitCode::SUCCESS)
}

/// Keeps `node` up to date, so that the caller can report on it after a timeout.
async fn until_empty(client: &Client, node: &mut pb::Node) -> anyhow::Result<()> {
    while node.allocations > 0 {
        sleep(POLL).await;
        *node = match client.node(&node.name).await {
            Err(Error::UnknownNode(_)) => {
                // An ephemeral node that has left is removed with its last grant.
                node.allocations = 0;
                return Ok(());
            }
            found => found?,
        };
        anyhow::ensure!(node.drained, "{} was undrained during the wait", printable(&node.name));
    }
    Ok(())
}

fn grants(node: &pb::Node) -> String {
    human::plural(node.allocations, "grant")
}
