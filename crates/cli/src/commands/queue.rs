//! `allot queue`: the waiting requests.

use allotment_client::{Filter, pb};
use allotment_resources::text::printable;

use crate::{
    args::{connect::ClientArgs, flags::OwnerArgs, words},
    print::{human, json, output, table, waiting},
};

const EXAMPLES: &str = "\
They come in the order in which they are served. STARTS holds if every allocation runs for its whole walltime
and nothing else arrives. RESERVED is where room is being kept. A column with nothing in it is left out.

Examples:
  allot queue
  allot queue --tenant vision --reason quota
  allot queue --tag job=build-17 --json";

const HEADER: [&str; 11] =
    ["PLACE", "ID", "TENANT", "USER", "PRIORITY", "ASKS", "WAITED", "STARTS", "RESERVED", "TAGS", "WHY"];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print only the ids
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,

    #[command(flatten)]
    owner: OwnerArgs,

    /// Only those that wait for this reason, or for any in a list
    #[arg(long, value_parser = words::parser::<pb::WaitReason>())]
    #[arg(value_delimiter = ',', ignore_case = true, help_heading = "Filters")]
    reason: Vec<pb::WaitReason>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { quiet, owner, reason, connection }: Args) -> anyhow::Result<()> {
    let filter = owner.into_filter()?;
    let mut queue = connection.client().queue(&filter).await?;
    queue.retain(|request| reason.is_empty() || reason.contains(&request.reason()));
    if connection.json {
        json::print(&queue)?;
    } else if quiet {
        queue.iter().try_for_each(|request| output::print_line(printable(&request.id)))?;
    } else if !queue.is_empty() {
        output::print_line(table::columns(HEADER, queue.iter().map(row)))?;
    } else if filter == Filter::new() && reason.is_empty() {
        output::note("No request is waiting. One joins the queue with --wait.");
    } else {
        output::note("No waiting request passes the filters.");
    }
    Ok(())
}

fn row(request: &pb::WaitingRequest) -> [String; HEADER.len()] {
    [
        request.place.to_string(),
        request.id.clone(),
        request.tenant.clone(),
        request.user.clone(),
        human::nonzero(request.priority.into(), |priority| priority.to_string()),
        waiting::asks(request),
        waiting::waited(request),
        waiting::start(request),
        human::some_of(request.reserved_nodes.iter().map(String::as_str)),
        human::pairs(&request.tags),
        waiting::why(request),
    ]
}
