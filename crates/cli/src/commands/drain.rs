//! `allot drain`: stop new grants on a node, and optionally wait until it is empty; or do so at a later time.

use std::{process::ExitCode, time::Duration};

use allotment_client::{Client, Error, pb};
use allotment_resources::text::{format_duration, parse_duration, printable};
use tokio::time::{sleep, timeout};

use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, Start},
    },
    exit,
    print::{booking, hint, human, json::Json, output},
};

const EXAMPLES: &str = "\
Until a later drain starts, the node gets only work that ends before then or is preemptible.

Examples:
  allot drain gpu-01 --reason 'new disks'
  allot drain gpu-01 --wait                   # return once it is empty
  allot drain gpu-01 --wait=30m               # or give up after half an hour
  allot drain gpu-01 --from '2031-03-07 09:00' --for 2h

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

    /// Drain it then: a local date and time, one with its offset (RFC 3339), +DURATION or now
    #[arg(long, value_name = "TIME", value_parser = flags::start, allow_hyphen_values = true, conflicts_with = "wait")]
    from: Option<Start>,

    /// Undrain it again after this long [default: only `allot undrain` does]
    #[arg(long = "for", value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, conflicts_with = "wait")]
    length: Option<Duration>,

    /// Wait until the node has no grants, for at most this long if a time is given
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, require_equals = true)]
    wait: Option<Option<Duration>>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.from.is_some() || args.length.is_some() {
        return schedule(args).await.map(|()| ExitCode::SUCCESS);
    }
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

async fn schedule(Args { node, reason, from, length, connection, .. }: Args) -> anyhow::Result<()> {
    let (client, reason) = (connection.client(), reason.unwrap_or_default());
    let drain = client
        .schedule_drain(&node, &reason, from.and_then(|it| it.0), length)
        .await
        .map_err(flags::blame_times)?;
    if !drain.warning.is_empty() {
        let list = hint::command(&format!("allocations --node {}", hint::quoted(&node)), &connection.brokers);
        output::note(format_args!(
            "warning: {}, and a drain ends none; see {list}",
            printable(&drain.warning)
        ));
    }
    let (from, until) = (human::zoned_time(drain.from_unix_ms), booking::until(&drain));
    let cancel = hint::command(&format!("unbook {}", hint::quoted(&drain.name)), &connection.brokers);
    let text =
        format!("{} is drained from {from} until {until}\nCancel that with: {cancel}", printable(&node));
    connection.print(&serde_json::json!({ "booking": Json(&drain) }), text)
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
