//! The clients of many waiting requests, for cycles through a queue or past one.
//!
//! They open no stream each, so the broker needs a `wait_grace` that outlasts the run. One watch tells them
//! of their grants, and a renewal collects each.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use allotment_api::pb::launcher_service_client::LauncherServiceClient;
use allotment_api::pb::{self, event::Subject, operation::Call, outcome, request_resources_response};
use allotment_client::Channel;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::books::{Books, Totals};
use super::{SETUP_WINDOW, fleet};
use crate::live::{Answer, EmptyBroker, LiveError, Pipeline};

/// Enough that they share syncs, and few enough for one connection.
const CANCELS_IN_FLIGHT: usize = 200;
/// Even past the duration. What one round's releases start is counted only in a later one.
const LEAST_ROUNDS: usize = 8;

/// What becomes of the requests that wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    /// The cluster is full, and every request is willing to wait. Releases start some, and new ones take
    /// their places.
    Served,
    /// They wait for a node that stays taken, and the usual cycles go past them.
    Blocked,
}

#[derive(Debug, Clone, Copy)]
pub struct Waiting {
    pub count: usize,
    pub service: Service,
}

/// The lengths are the broker's own counts, taken while measuring.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct QueueReport {
    pub service: Service,
    pub mean_waiting: f64,
    pub min_waiting: usize,
    pub max_waiting: usize,
    /// The measured grants that came from the queue. The others fitted when they were asked for.
    pub started: u64,
}

pub(super) struct Clients<'a> {
    broker: &'a EmptyBroker,
    wanted: Waiting,
    /// Requests and releases in one round.
    window: usize,
    calls: mpsc::UnboundedSender<pb::PipelineRequest>,
    outcomes: Streaming<pb::PipelineResponse>,
    /// Those that were queued, and of whose grant no word has been taken.
    waiting: HashSet<String>,
    grants: mpsc::UnboundedReceiver<Result<pb::Allocation, Status>>,
    watch: JoinSet<()>,
    /// The allocation that has the contested node.
    blocker: Option<String>,
    /// The broker's count after each round.
    lengths: Vec<usize>,
    started: u64,
}

impl<'a> Clients<'a> {
    /// Returns once the queue has its length. The cluster is empty before.
    pub async fn queue_up(
        broker: &'a EmptyBroker,
        wanted: Waiting,
        window: usize,
        books: &mut Books,
    ) -> Result<Self, LiveError> {
        let ((calls, outgoing), (granted, grants)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let outcomes = launcher(broker).pipeline(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let mut clients = Self {
            broker,
            wanted,
            window,
            calls,
            outcomes,
            waiting: HashSet::new(),
            grants,
            watch: JoinSet::new(),
            blocker: None,
            lengths: vec![0],
            started: 0,
        };
        match wanted.service {
            Service::Served => _ = clients.watch.spawn(forward_grants(watch_grants(broker).await?, granted)),
            Service::Blocked => clients.blocker = Some(take_contested_node(broker, books).await?),
        }
        while let lacking @ 1.. = wanted.count.saturating_sub(clients.length()) {
            // While the cluster fills, none of them waits.
            let least = if wanted.service == Service::Served && clients.length() == 0 { window } else { 1 };
            clients.round(lacking.max(least).min(SETUP_WINDOW), 0, books).await?;
        }
        if wanted.service == Service::Served {
            // The holes of a cluster that has only been filled are not those of a busy one.
            while books.tally.released < books.live.len() as u64 {
                clients.steer(books).await?;
            }
        }
        (clients.lengths, clients.started) = (vec![clients.length()], 0);
        Ok(clients)
    }

    /// Serves the queue for the duration, and returns the time until the last call was answered.
    pub async fn measure(&mut self, duration: Duration, books: &mut Books) -> Result<Duration, LiveError> {
        let start = Instant::now();
        while start.elapsed() < duration || self.lengths.len() <= LEAST_ROUNDS {
            self.steer(books).await?;
        }
        Ok(start.elapsed())
    }

    /// Checks that no request was lost or made up, and cancels those that wait.
    pub async fn leave(mut self, books: &Books) -> Result<QueueReport, LiveError> {
        let status = self.broker.status().await?;
        // The broker may have granted some of which the clients have yet to hear.
        let ours = self.waiting.len() + books.live.len() + self.blocker.iter().len();
        let has_moved = self.wanted.service == Service::Blocked && status.waiting != self.wanted.count as i64;
        if status.waiting + status.allocations != ours as i64 || has_moved {
            return Err(LiveError::Unbalanced(format!(
                "the broker has {} waiting requests and {} allocations, and the bench {} and {}",
                status.waiting,
                status.allocations,
                self.waiting.len(),
                ours - self.waiting.len()
            )));
        }
        self.lengths.push(status.waiting as usize);
        self.watch.abort_all();
        let broker = self.broker;
        // This also adds back the grants that were not collected.
        let cancel = |id| async move { launcher(broker).cancel(pb::CancelRequest { id }).await.map(drop) };
        stream::iter(self.waiting)
            .map(cancel)
            .buffer_unordered(CANCELS_IN_FLIGHT)
            .try_collect::<()>()
            .await?;
        if let Some(id) = self.blocker {
            launcher(broker).release(pb::ReleaseRequest { id, ..Default::default() }).await?;
        }
        let lengths = || self.lengths.iter().copied();
        Ok(QueueReport {
            service: self.wanted.service,
            mean_waiting: lengths().sum::<usize>() as f64 / self.lengths.len() as f64,
            min_waiting: lengths().min().unwrap_or(0),
            max_waiting: lengths().max().unwrap_or(0),
            started: self.started,
        })
    }

    fn length(&self) -> usize {
        self.lengths.last().copied().unwrap_or(0)
    }

    /// A round with as many more requests than releases as the queue is short of its length.
    async fn steer(&mut self, books: &mut Books) -> Result<(), LiveError> {
        // Half of the grants at most, or a small cluster would be emptied.
        let window = self.window.min(books.live.len()).max(1);
        let requests = ((window + self.wanted.count).saturating_sub(self.length()) / 2).min(window);
        self.round(requests, window - requests, books).await
    }

    /// Collects what was granted, sends the requests and releases evenly mixed, and waits for every answer.
    async fn round(&mut self, requests: usize, releases: usize, books: &mut Books) -> Result<(), LiveError> {
        let mut operations = self.collect(books)?;
        let selector = self.blocker.as_ref().map(|_| fleet::CONTESTED);
        let all = requests + releases;
        for at in 0..all {
            if (at + 1) * requests / all > at * requests / all {
                let request = Some(books.workload.patient_request(selector));
                let call =
                    pb::RequestResourcesRequest { request, dry_run: false, wait: Some(pb::Wait::default()) };
                operations.push(pb::Operation { tag: 0, call: Some(Call::Request(call)) });
            } else {
                operations.extend(books.release());
            }
        }
        let (sent, mut unanswered) = (Instant::now(), operations.len());
        let mut operations = operations.into_iter();
        while operations.len() > 0 {
            // If the stream is gone, its outcomes say why.
            _ = self.calls.send(pb::PipelineRequest {
                operations: operations.by_ref().take(Pipeline::BATCH).collect(),
            });
        }
        while unanswered > 0 {
            for outcome in self.outcomes.message().await?.ok_or(LiveError::Closed)?.outcomes {
                unanswered -= 1;
                self.record(outcome, sent, books)?;
            }
        }
        self.lengths.push(self.broker.status().await?.waiting as usize);
        Ok(())
    }

    /// The renewals that collect the grants heard of so far. With no call in flight, all their requests are known.
    fn collect(&mut self, books: &mut Books) -> Result<Vec<pb::Operation>, LiveError> {
        let mut renewals = Vec::new();
        while let Ok(granted) = self.grants.try_recv() {
            let allocation = granted?;
            // One that was granted within its own call has had its answer.
            if self.waiting.remove(&allocation.waiting_id) {
                let call = pb::RenewRequest { ids: vec![allocation.id.clone()], ..Default::default() };
                renewals.push(pb::Operation { tag: 0, call: Some(Call::Renew(call)) });
                let totals = Totals::allocated(&allocation);
                books.hold(allocation.id, totals);
                self.started += 1;
            }
        }
        Ok(renewals)
    }

    fn record(&mut self, outcome: pb::Outcome, sent: Instant, books: &mut Books) -> Result<(), LiveError> {
        use request_resources_response::Result::{Allocation, Rejection, Waiting};
        match outcome.result {
            Some(outcome::Result::Request(pb::RequestResourcesResponse { result: Some(result), .. })) => {
                books.tally.note_latency(sent.elapsed());
                match result {
                    Waiting(waiting) => _ = self.waiting.insert(waiting.id),
                    Allocation(allocation) => {
                        let totals = Totals::allocated(&allocation);
                        books.hold(allocation.id, totals);
                    }
                    Rejection(rejection) => return Err(LiveError::Call(rejection.message)),
                }
            }
            Some(outcome::Result::Release(response)) => books.record(0, Answer::to_release(response)?, sent),
            // A grant that this failed to collect has ended, which its release will show.
            Some(outcome::Result::Renew(_)) => {}
            Some(outcome::Result::Failure(failure)) => return Err(LiveError::Call(failure.message)),
            _ => return Err(LiveError::Call("it gave an empty answer".to_owned())),
        }
        Ok(())
    }
}

fn launcher(broker: &EmptyBroker) -> LauncherServiceClient<Channel> {
    LauncherServiceClient::new(broker.channel.clone())
}

async fn take_contested_node(broker: &EmptyBroker, books: &mut Books) -> Result<String, LiveError> {
    let request = books.workload.patient_request(Some(fleet::CONTESTED));
    let request = pb::ResourceRequest { exclusive: true, max_cpu_millis: None, ..request };
    let call = pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
    match launcher(broker).request_resources(call).await?.into_inner().result {
        Some(request_resources_response::Result::Allocation(allocation)) => Ok(allocation.id),
        _ => Err(LiveError::Call("it did not grant an empty node".to_owned())),
    }
}

async fn watch_grants(broker: &EmptyBroker) -> Result<Streaming<pb::WatchResponse>, LiveError> {
    let from_seq = broker.status().await?.seq + 1;
    let call =
        pb::WatchRequest { from_seq, types: vec![pb::EventType::Granted.into()], ..Default::default() };
    Ok(broker.operator().watch(call).await?.into_inner())
}

async fn forward_grants(
    mut watch: Streaming<pb::WatchResponse>,
    grants: mpsc::UnboundedSender<Result<pb::Allocation, Status>>,
) {
    let failure = loop {
        match watch.message().await {
            Ok(Some(response)) => {
                for event in response.events {
                    if let Some(Subject::Allocation(allocation)) = event.subject {
                        _ = grants.send(Ok(allocation));
                    }
                }
            }
            Ok(None) => break Status::unavailable("the watch ended"),
            Err(status) => break status,
        }
    };
    _ = grants.send(Err(failure));
}
