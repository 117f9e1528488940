//! `allot cancel`: cancel or signal jobs, and take requests out of the queue.

use std::process::ExitCode;

use allotment_client::{Client, Error, JobAction, JobFilter, pb};
use allotment_ledger::{AllocationId, WaitingId};

use nix::sys::signal::Signal;

use super::{
    change_job,
    each::{self, Report},
};
use crate::{
    args::{connect::ClientArgs, flags, job::Target},
    print::{hint, output},
};

const EXAMPLES: &str = "\
A job's pending tasks never start. Its running ones get SIGTERM, and SIGKILL after their grace.

A grant that a waiting request's client has not collected is released. One that it has collected stands, since its
work may be running. It tries every id, and exits with 1 if any failed, or its grant was already collected.

Examples:
  allot cancel 17 18_3
  allot cancel --mine
  allot cancel 17 --signal USR1
  allot cancel 3fa9c1-q42
  allot queue --user ada --quiet | xargs -r allot cancel";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Jobs, tasks such as 17_3, or waiting requests as `allot queue` shows them
    #[arg(value_name = "ID", required_unless_present = "mine", value_parser = flags::text)]
    ids: Vec<String>,

    /// All of your own jobs that have not ended
    #[arg(long, conflicts_with = "ids")]
    mine: bool,

    /// Only send this signal to the running tasks, as in USR1
    #[arg(long, value_name = "SIG", value_parser = flags::signal)]
    signal: Option<Signal>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
pub(super) struct Cancelled {
    pub already_left: bool,
    allocation_id: Option<String>,
}

#[derive(Default, serde::Serialize)]
struct Either {
    #[serde(flatten)]
    request: Cancelled,
    #[serde(flatten)]
    job: change_job::Changed,
}

pub async fn run(Args { mut ids, mine, signal, connection }: Args) -> anyhow::Result<ExitCode> {
    let (client, action) = (
        connection.client(),
        signal.map_or(JobAction::Cancel, |it| JobAction::Signal(it as i32, pb::SignalTarget::Unspecified)),
    );
    if mine {
        let own = client.jobs(&JobFilter::new().own(true)).await?;
        let concerned = own.iter().filter(|job| signal.is_none() || job.state() == pb::JobState::Running);
        // The newest first, or a job that waits for an older one's ending would start.
        ids = concerned.rev().map(|job| job.id.to_string()).collect();
        if ids.is_empty() {
            output::note("You have no job that this would concern.");
        }
    }
    let cancel = async |id: &str| {
        if id.parse::<Target>().is_ok() || signal.is_some() {
            Ok(change_job::one(&client, id, action).await?.map(|job| Either { job, ..Either::default() }))
        } else {
            Ok(one(&client, id).await?.map(|request| Either { request, ..Either::default() }))
        }
    };
    each::run(&ids, connection.json, cancel).await
}

pub(super) fn is_waiting_id(id: &str) -> bool {
    id.parse::<WaitingId>().is_ok()
}

pub(super) async fn one(client: &Client, id: &str) -> Result<Report<Cancelled>, Error> {
    if id.parse::<AllocationId>().is_ok() {
        return Err(Error::Invalid(
            "it is an allocation's id; use `allot release` or `allot revoke`".to_owned().into(),
        ));
    }
    let pb::CancelResponse { already_left, allocation_id } = client.cancel(id).await?;
    let allocation_id = Some(allocation_id).filter(|granted| !granted.is_empty());
    let (status, outcome) = match &allocation_id {
        Some(granted) => {
            let revoke = hint::command(&format!("revoke {}", hint::quoted(granted)), client.brokers());
            let error = format!("{id} was already collected as {granted}, which stands");
            ("collected", Err(format!("{error}; tell its holder to stop with: {revoke}")))
        }
        None if already_left => ("already_left", Ok(format!("{id} has already left the queue"))),
        None => ("cancelled", Ok(format!("Cancelled {id}"))),
    };
    Ok(Report::new(id, status, outcome, Cancelled { already_left, allocation_id }))
}
