//! `allot jobs`: the jobs that wait, run or have ended.

mod detail;

use std::time::SystemTime;

use allotment_client::{JobFilter, pb};

use crate::{
    args::{
        connect::ClientArgs,
        flags,
        job::Target,
        words::{self, Word},
    },
    print::{hint, human, job, json, output, table},
};

const EXAMPLES: &str = "\
It lists the jobs that have not ended, and those that have in the last day, oldest first. An array is one row.
With an ID, it shows that job, or that task, with each attempt.

Examples:
  allot jobs
  allot jobs --all --user ada --state failed,timed_out
  allot jobs --since 3d --json
  allot jobs 17
  allot jobs 17 --state failed
  allot jobs 17_3";

const HEADER: [&str; 10] =
    ["ID", "NAME", "TENANT", "USER", "STATE", "TASKS", "NODE", "SUBMITTED", "TOOK", "WHY"];
const USUAL_SINCE: &str = "24h";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Show this job or task in full
    #[arg(value_name = "ID[_INDEX]", conflicts_with_all = ["quiet", "since", "tenant", "user", "mine"])]
    target: Option<Target>,

    /// All that are remembered, however old. With an ID, all of its tasks, and not only the first 50
    #[arg(long, short)]
    all: bool,

    /// Of the ended ones, those since this time, or since this long ago, as in 3d
    #[arg(long, value_name = "TIME", value_parser = flags::past, conflicts_with = "all", help_heading = "Filters")]
    since: Option<SystemTime>,

    /// Only this tenant's
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = "Filters")]
    tenant: Option<String>,

    /// Only this user's
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = "Filters")]
    user: Option<String>,

    /// Only your own
    #[arg(long, conflicts_with = "user", help_heading = "Filters")]
    mine: bool,

    /// Only jobs, or with an ID tasks, in this state or in any of a list
    #[arg(long, value_parser = words::parser::<pb::JobState>())]
    #[arg(value_delimiter = ',', ignore_case = true, help_heading = "Filters")]
    state: Vec<pb::JobState>,

    /// Print only the ids
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(target) = args.target {
        return detail::show(target, &args.state, args.all, &args.connection).await;
    }
    let is_filtered = args.since.is_some()
        || args.tenant.is_some()
        || args.user.is_some()
        || args.mine
        || !args.state.is_empty();
    let mut filter = JobFilter::new()
        .all(args.all)
        .own(args.mine)
        .tenant(args.tenant.unwrap_or_default())
        .user(args.user.unwrap_or_default());
    if let Some(since) = args.since.or(flags::past(USUAL_SINCE).ok()).filter(|_| !args.all) {
        filter = filter.since(since);
    }
    let jobs = args.connection.client().jobs(&args.state.into_iter().fold(filter, JobFilter::state)).await?;
    match &jobs[..] {
        _ if args.connection.json => json::print(&jobs)?,
        _ if args.quiet => jobs.iter().try_for_each(|job| output::print_line(job.id))?,
        [] if is_filtered => {
            output::note("No job passes the filters. --all also lists those that ended over a day ago.")
        }
        [] => {
            let (submit, lately) = (
                hint::command("submit", &args.connection.brokers),
                human::when(!args.all, " of the last day"),
            );
            output::note(format_args!("There are no jobs{lately}. Submit one with: {submit} -- hostname"));
        }
        _ => output::print_line(listing(&jobs))?,
    }
    Ok(())
}

pub fn listing(jobs: &[pb::Job]) -> String {
    let has_tenants = jobs.iter().any(|job| job.tenant != allotment_api::check::DEFAULT_TENANT);
    let row = |it: &pb::Job| {
        [
            it.id.to_string(),
            it.name.clone(),
            human::when(has_tenants, &it.tenant),
            it.user.clone(),
            it.state().word_or_unknown(),
            human::when(job::is_array(it), &job::counts(it)),
            it.node.clone(),
            human::time(it.submitted_unix_ms),
            job::took(it),
            it.reason.clone(),
        ]
    };
    table::columns(HEADER, jobs.iter().map(row))
}
