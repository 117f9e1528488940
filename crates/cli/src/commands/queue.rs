//! `allot queue`: the waiting requests.

use std::collections::HashSet;

use allotment_client::{Client, Error, Filter, JobFilter, pb};
use allotment_resources::text::printable;

use crate::{
    args::{connect::ClientArgs, flags::OwnerArgs, words},
    print::{human, json, output, table, waiting},
};

const EXAMPLES: &str = "\
They come in the order in which they are served. STARTS holds if every allocation runs for its whole walltime
and nothing else arrives. RESERVED is where room is being kept. A column with nothing in it is left out.
A job has a few requests at a time in the queue. Below them come the jobs that have none yet, with why.

Examples:
  allot queue
  allot queue --tenant vision --reason quota
  allot queue --tag job=build-17 --json";

const HEADER: [&str; 12] = [
    "PLACE", "ID", "JOB", "TENANT", "USER", "PRIORITY", "ASKS", "WAITED", "STARTS", "RESERVED", "TAGS", "WHY",
];
/// Of those that are not in the queue.
const MAX_JOBS: usize = 50;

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
    let (client, filter) = (connection.client(), owner.into_filter()?);
    let mut queue = client.queue(&filter).await?;
    let outside = if connection.json || quiet || !reason.is_empty() {
        Vec::new()
    } else {
        outside(&client, &filter, &queue).await?
    };
    queue.retain(|request| reason.is_empty() || reason.contains(&request.reason()));
    if connection.json {
        json::print(&queue)?;
    } else if quiet {
        queue.iter().try_for_each(|request| output::print_line(printable(&request.id)))?;
    } else if !queue.is_empty() || !outside.is_empty() {
        let more = human::when(
            outside.len() > MAX_JOBS,
            &format!("and {} more; see `allot jobs`", outside.len().saturating_sub(MAX_JOBS)),
        );
        let jobs = human::join("\n", [super::jobs::listing(&outside[..outside.len().min(MAX_JOBS)]), more]);
        let parts = [
            table::columns(HEADER, queue.iter().map(row)),
            human::section("Jobs whose next tasks are not in the queue yet", &jobs),
        ];
        output::print_line(human::join("\n\n", parts))?;
    } else if filter == Filter::new() && reason.is_empty() {
        output::note("No request is waiting. One joins the queue with --wait.");
    } else {
        output::note("No waiting request passes the filters.");
    }
    Ok(())
}

/// The jobs that have pending tasks and no request in the queue.
async fn outside(
    client: &Client,
    filter: &Filter,
    queue: &[pb::WaitingRequest],
) -> Result<Vec<pb::Job>, Error> {
    let (filter, queued) =
        (filter.as_pb(), HashSet::<_>::from_iter(queue.iter().map(|request| request.job_id)));
    let mut jobs = client.jobs(&JobFilter::new().tenant(&filter.tenant).user(&filter.user)).await?;
    let has_tags = |job: &pb::Job| filter.tags.iter().all(|(key, value)| job.tags.get(key) == Some(value));
    jobs.retain(|job| {
        job.waits_for() != pb::JobWait::Unspecified && !queued.contains(&job.id) && has_tags(job)
    });
    for job in jobs.iter_mut().filter(|job| job.waits_for() == pb::JobWait::Resources) {
        "waits behind its user's earlier jobs that ask for the same".clone_into(&mut job.reason);
    }
    Ok(jobs)
}

fn row(request: &pb::WaitingRequest) -> [String; HEADER.len()] {
    [
        request.place.to_string(),
        request.id.clone(),
        human::nonzero(request.job_id.into(), |id| id.to_string()),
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
