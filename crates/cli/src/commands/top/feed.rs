//! Keeps the model current: by a watch, and by polling for the totals, usage, places and jobs, which no event has.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use allotment_client::{Client, Error, Filter, JobFilter, NodeFilter, Position, Update, Watch, pb};
use tokio::time::{Instant, sleep};

use super::model::{EVENTS_KEPT, Model};
use super::rest;

/// Between polls of the totals, and before another try after a failure.
const PERIOD: Duration = Duration::from_secs(1);
/// A listing costs the broker more than its status, and usage changes only with a sample.
const USAGE_PERIOD: Duration = Duration::from_secs(2);
/// A broker that takes longer over its status is shown as lost.
const PATIENCE: Duration = Duration::from_secs(3);
/// Past this many allocations, usage is polled only for those on the screen.
const ALL_POLLED: usize = 10_000;
/// How long an ended job stays on the screen.
const ENDED_JOBS: Duration = Duration::from_secs(600);
/// Events behind, beyond what a snapshot would hold, at which a new snapshot is the quicker way to the present.
const LAG: u64 = 50_000;
/// Events that are taken before keys and frames get a turn: a few milliseconds' worth.
const TURN: u64 = 256;

/// Waits out every failure but a refusal of the caller, which it gives.
pub async fn run(client: &Client, model: &RefCell<Model>) -> Error {
    // On a connection of its own, so that a flood of events does not pass for silence.
    let probe = Client::builder(client.brokers().clone()).timeout(PATIENCE).build();
    let Err(refused) = tokio::select! {
        ended = repeat(async || poll_status(&probe, model).await, |_| PERIOD) => ended,
        ended = repeat(async || follow(client, model).await, |_| Duration::ZERO) => ended,
        ended = repeat(async || poll_usage(&probe, model).await, |began| rest(USAGE_PERIOD, began)) => ended,
        ended = repeat(async || poll_queue(&probe, model).await, |began| rest(PERIOD, began)) => ended,
        ended = repeat(async || poll_jobs(&probe, model).await, |began| rest(PERIOD, began)) => ended,
    };
    refused
}

/// `pause` is given the time at which a round that went well began.
async fn repeat(
    round: impl AsyncFn() -> Result<(), Error>,
    pause: impl Fn(Instant) -> Duration,
) -> Result<Infallible, Error> {
    loop {
        let began = Instant::now();
        match round().await {
            Ok(()) => sleep(pause(began)).await,
            Err(refused @ (Error::Unauthenticated(_) | Error::PermissionDenied(_))) => return Err(refused),
            Err(_) => sleep(PERIOD).await,
        }
    }
}

async fn poll_status(probe: &Client, model: &RefCell<Model>) -> Result<(), Error> {
    let polled = probe.status().await;
    let model = &mut *model.borrow_mut();
    let status = polled.inspect_err(|error| {
        let cause = match error {
            Error::Unreachable { cause, .. } => cause.clone(),
            other => other.to_string(),
        };
        model.lost = Some((model.lost.as_ref().map_or_else(std::time::Instant::now, |lost| lost.0), cause));
    })?;
    model.replaced |= status.ledger_id != model.status.ledger_id;
    (model.status, model.lost) = (status, None);
    Ok(())
}

async fn poll_usage(probe: &Client, model: &RefCell<Model>) -> Result<(), Error> {
    let (filter, confined) = {
        let Model { allocations, in_view, tenant, .. } = &*model.borrow();
        let filter = match allocations.len() {
            1..=ALL_POLLED => Some(Filter::new()),
            _ => (!in_view.is_empty()).then(|| in_view.iter().fold(Filter::new(), Filter::allocation_id)),
        };
        (filter, tenant.is_some())
    };
    if let Some(filter) = filter {
        let listed = probe.allocations(&filter).await?;
        model.borrow_mut().set_usage(listed);
    }
    if confined {
        let listed = probe.nodes(&NodeFilter::new()).await?;
        model.borrow_mut().set_granted(&listed);
    }
    Ok(())
}

async fn poll_queue(probe: &Client, model: &RefCell<Model>) -> Result<(), Error> {
    let is_empty = model.borrow().status.waiting == 0;
    let queue = if is_empty { Vec::new() } else { probe.queue_head(&Filter::new()).await? };
    model.borrow_mut().queue = queue;
    Ok(())
}

async fn poll_jobs(probe: &Client, model: &RefCell<Model>) -> Result<(), Error> {
    let jobs = probe.jobs(&JobFilter::new().since(SystemTime::now() - ENDED_JOBS)).await?;
    model.borrow_mut().jobs = jobs.into_iter().rev().collect();
    Ok(())
}

/// One snapshot and its events, until it has fallen behind.
async fn follow(client: &Client, model: &RefCell<Model>) -> Result<(), Error> {
    model.borrow_mut().loading = true;
    let mut watcher = client.watch(Watch::new().snapshot(true)).await?;
    let mut taken = 0;
    // The watcher waits out an outage by itself.
    while let Some(update) = watcher.next().await? {
        match update {
            Update::Snapshot(snapshot) => {
                let recent = recent(client, snapshot.seq).await;
                // A busy broker may have deleted them, and the state does not rest on them.
                model.borrow_mut().reset(snapshot, recent.unwrap_or_default());
            }
            Update::Event(event) => model.borrow_mut().apply(event),
            _ => {}
        }
        taken += 1;
        if taken % TURN == 0 {
            tokio::task::yield_now().await;
            if watcher.position().is_some_and(|position| lags(&position, model)) {
                break;
            }
        }
    }
    Ok(())
}

fn lags(position: &Position, model: &RefCell<Model>) -> bool {
    let Model { status, nodes, allocations, .. } = &*model.borrow();
    status.seq > position.next_seq + LAG + (nodes.len() + allocations.len()) as u64
}

/// The events up to number `last`, newest first.
async fn recent(client: &Client, last: u64) -> Result<VecDeque<pb::Event>, Error> {
    let pb::GetStatusResponse { ledger_id, oldest_seq, .. } = client.status().await?;
    let from = oldest_seq.max((last + 1).saturating_sub(EVENTS_KEPT as u64));
    let mut watcher = client.watch(Watch::new().resume(Position::new(ledger_id, from)).follow(false)).await?;
    let mut events = VecDeque::new();
    while let Some(Update::Event(event)) = watcher.next().await?
        && event.seq <= last
    {
        events.push_front(event);
    }
    Ok(events)
}
