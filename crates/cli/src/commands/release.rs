//! `allot release`: end allocations, so that their resources return.

use std::{collections::HashMap, process::ExitCode, time::Duration};

use allotment_client::{
    Client, Error, Filter, LOGIN,
    pb::{self, EventType, event::Subject},
};

use super::{
    cancel,
    each::{self, Report},
    watch::history,
};
use crate::{
    args::job::Target,
    args::{connect::ClientArgs, flags},
    print::{hint, output},
};

const EXAMPLES: &str = "\
Repeating it changes nothing. It tries every id, and exits with 1 if any failed.
A command under `allot run` is stopped first, and its resources return when it has ended.
The id of a waiting request is cancelled, as by `allot cancel`.

Examples:
  allot release ID
  allot release --mine
  allot release ID1 ID2 --json
  allot allocations --tag job=build-17 --quiet | xargs -r allot release";

/// Beyond the notice: an agent hears of a holder at its next heartbeat, and evaluators have a last word.
const STOP_MARGIN: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocations, as `allot request` and `allot allocations` show them
    #[arg(value_name = "ID", required_unless_present = "mine", value_parser = flags::text)]
    ids: Vec<String>,

    /// All of your own allocations and waiting requests, but for those of jobs
    #[arg(long, conflicts_with = "ids")]
    mine: bool,

    /// Free the resources of a running command at once. They may be granted again before it has stopped
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
struct Released {
    already_ended: bool,
}

pub async fn run(Args { ids, mine, force, connection }: Args) -> anyhow::Result<ExitCode> {
    let client = connection.client();
    let ids = if mine { own_ids(&client).await? } else { ids };
    // Waiting requests go first, or they would be granted what the others free.
    let cancelling = tokio::sync::RwLock::new(());
    if ids.is_empty() && !connection.json {
        output::note("You have no allocations and no waiting requests.");
    }
    each::run(&ids, connection.json, async |id| {
        if cancel::is_waiting_id(id) {
            let _first = cancelling.read().await;
            let Report { id, status, error, more, done } = cancel::one(&client, id).await?;
            let more = Released { already_ended: more.already_left && error.is_none() };
            return Ok(Report { id, status, error, more, done });
        }
        drop(cancelling.write().await);
        one(&client, id, force).await
    })
    .await
}

/// The caller's waiting requests, and then its allocations, but for those of jobs: tidying up must not end a night's sweep.
async fn own_ids(client: &Client) -> anyhow::Result<Vec<String>> {
    let caller = client.caller().await?;
    let proven = caller.rights.map(|rights| rights.user).filter(|user| !user.is_empty());
    let filter = Filter::new().user(proven.as_ref().unwrap_or(&LOGIN));
    let waiting = client.queue(&filter).await?.into_iter().map(|it| (it.id, it.job_id));
    let live = client.allocations(&filter).await?.into_iter().map(|it| (it.id, it.job_id));
    let named: Vec<_> = waiting.chain(live).filter(|&(_, job)| job == 0).map(|(id, _)| id).collect();
    if proven.is_some() || named.is_empty() {
        return Ok(named);
    }
    // Many people have the login name `root`, so only the history tells whose credential asked.
    let mut asked: HashMap<_, _> = named.iter().map(|id| (id.as_str(), None)).collect();
    let mut unknown = asked.len();
    let take = |event: pb::Event| {
        if let Some(
            Subject::Allocation(pb::Allocation { id, .. }) | Subject::Waiting(pb::WaitingRequest { id, .. }),
        ) = &event.subject
            && let Some(is_own) = asked.get_mut(id.as_str())
        {
            *is_own = Some(event.actor == caller.name);
            unknown -= 1;
        }
        unknown > 0
    };
    history::go_back(client, &filter, &[EventType::Granted, EventType::Queued], take).await?;
    let is_own = |id: &&String| {
        asked.remove(id.as_str()).flatten().unwrap_or_else(|| {
            output::note(format_args!(
                "{id} is left, since it is older than the history; give its id if it is yours"
            ));
            false
        })
    };
    Ok(named.iter().filter(is_own).cloned().collect())
}

async fn one(client: &Client, id: &str, force: bool) -> Result<Report<Released>, Error> {
    let answer =
        if force { client.finish(id, pb::EndReason::Forced).await } else { client.release(id).await };
    let pb::ReleaseResponse { already_ended, stopping } = answer.map_err(|mut error| {
        if let (Error::UnknownAllocation(details), Ok(job)) = (&mut error, id.parse::<Target>()) {
            details.message += &format!("; to stop job {job}, use `allot cancel {job}`");
        }
        error
    })?;
    let (status, outcome) = if already_ended {
        ("already_ended", Ok(format!("{id} has already ended")))
    } else if !stopping {
        ("released", Ok(format!("Released {id}")))
    } else if has_stopped(client, id).await? {
        ("released", Ok(format!("Stopped the command of {id}, and released it")))
    } else {
        let force = hint::command(&format!("release --force {}", hint::quoted(id)), client.brokers());
        let error = format!(
            "the command of {id} is told to stop, and has not yet; the resources return when it has. If you \
             know that it no longer runs: {force}"
        );
        ("stopping", Err(error))
    };
    Ok(Report::new(id, status, outcome, Released { already_ended }))
}

/// Waits for as long as a supervisor that is in touch may take.
async fn has_stopped(client: &Client, id: &str) -> Result<bool, Error> {
    let began = tokio::time::Instant::now();
    loop {
        let notice_ms = match client.allocation(id).await {
            Err(Error::UnknownAllocation(_)) => return Ok(true),
            found => found?.allocation.map_or(0, |live| live.notice_ms),
        };
        if began.elapsed() > Duration::from_millis(notice_ms.unsigned_abs()) + STOP_MARGIN {
            return Ok(false);
        }
        tokio::time::sleep(POLL.max(began.elapsed() / 10)).await;
        // A broker that has restarted no longer knows that a release waits for joined commands.
        client.release(id).await?;
    }
}
