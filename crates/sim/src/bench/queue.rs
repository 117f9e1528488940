//! The clients of many waiting requests, for cycles through a queue or past one.
//!
//! They open no stream each, so the broker needs a `wait_grace` that outlasts the run. One watch tells them
//! of their grants, and a renewal collects each.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use allotment_api::pb::launcher_service_client::LauncherServiceClient;
use allotment_api::pb::{self, operation::Call, request_resources_response};
use allotment_api::raw_messages::Encoded;
use allotment_client::Channel;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::books::{Books, Totals};
use super::queue_messages::{Outcome, watch_grants};
use super::{SETUP_WINDOW, fleet};
use crate::live::{EmptyBroker, Grant, LiveError, Pipeline, wire};

/// Enough that they share syncs, and few enough for one connection.
const CANCELS_IN_FLIGHT: usize = 200;
/// The calls in flight are replaced this often, even past the duration, since what a release starts is
/// counted only some calls later.
const LEAST_WINDOWS: usize = 8;
/// Between looks at the queue's length. A fast broker answers about half of the calls in flight meanwhile.
const STATUS_PAUSE: Duration = Duration::from_millis(2);
/// Filling asks for one more allocation for so many that are live, so that a short queue does not make it slow.
const FILL_STEP: usize = 16;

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
    /// The most calls in flight, renewals included.
    window: usize,
    calls: mpsc::UnboundedSender<Encoded>,
    outcomes: Streaming<Encoded>,
    /// When each request in flight was sent. Outcomes come in the same order.
    asked: VecDeque<Instant>,
    /// How many requests have had their answer.
    answered: usize,
    /// Those that were queued, and of whose grant no word has been taken.
    waiting: HashSet<String>,
    watch: BoxStream<'static, Result<Vec<Grant>, LiveError>>,
    /// Grants to collect, each with the number of requests sent by the time that the watch told of it.
    heard: VecDeque<(usize, Grant)>,
    /// The allocation that has the contested node.
    blocker: Option<String>,
    /// The broker's count of allocations at the last look.
    allocations: usize,
    /// Its count of waiting requests at each look.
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
        let (calls, outgoing) = mpsc::unbounded_channel();
        let outgoing = UnboundedReceiverStream::new(outgoing);
        let (watch, blocker) = match wanted.service {
            Service::Served => (watch_grants(broker).await?.boxed(), None),
            Service::Blocked => (stream::pending().boxed(), Some(take_contested_node(broker, books).await?)),
        };
        let mut clients = Self {
            broker,
            wanted,
            window,
            calls,
            outcomes: wire::streaming(broker.channel.clone(), Pipeline::PATH, outgoing).await?,
            asked: VecDeque::new(),
            answered: 0,
            waiting: HashSet::new(),
            watch,
            heard: VecDeque::new(),
            blocker,
            allocations: 0,
            lengths: vec![0],
            started: 0,
        };
        clients.run(SETUP_WINDOW, books, Self::fill, |clients, _| clients.length() >= wanted.count).await?;
        if wanted.service == Service::Served {
            // The holes of a cluster that has only been filled are not those of a busy one.
            let is_busy = |_: &Self, books: &Books| books.tally.released >= books.live.len() as u64;
            clients.run(window, books, Self::steer, is_busy).await?;
        }
        (clients.lengths, clients.started) = (vec![clients.length()], 0);
        Ok(clients)
    }

    /// Serves the queue for the duration, and returns the time until the last call was answered.
    pub async fn measure(&mut self, duration: Duration, books: &mut Books) -> Result<Duration, LiveError> {
        // Half of the calls are releases, and each needs a live grant.
        let least = (LEAST_WINDOWS * self.window.min(books.live.len()) / 2) as u64;
        let start = Instant::now();
        let is_over = |_: &Self, books: &Books| start.elapsed() >= duration && books.tally.released >= least;
        self.run(self.window, books, Self::steer, is_over).await?;
        Ok(start.elapsed())
    }

    /// Checks that no request was lost or made up, and cancels those that wait.
    pub async fn leave(mut self, books: &Books) -> Result<QueueReport, LiveError> {
        let status = self.broker.status().await?;
        // The broker may have granted some of which the clients have yet to hear.
        let ours = self.outstanding(books);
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
        drop(self.watch);
        let broker = self.broker;
        // This also releases the grants that were not collected.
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

    /// The allocations and waiting requests that the broker has once it has decided every call sent so far.
    fn outstanding(&self, books: &Books) -> usize {
        self.asked.len() + self.waiting.len() + books.live.len() + self.blocker.iter().len()
    }

    /// A request, unless the queue has enough of them on their way.
    fn fill(&mut self, books: &mut Books, now: Instant) -> Option<pb::Operation> {
        let enough = self.allocations + self.wanted.count.max(self.allocations / FILL_STEP);
        (self.outstanding(books) < enough).then(|| self.request(books, now))
    }

    /// A request if the queue will be short of its length, and else a release, so the two take turns. The
    /// length at the last look would not do for this, since it leaves out the calls in flight.
    fn steer(&mut self, books: &mut Books, now: Instant) -> Option<pb::Operation> {
        if self.outstanding(books) <= self.allocations + self.wanted.count {
            Some(self.request(books, now))
        } else {
            books.release()
        }
    }

    /// Keeps `window` calls in flight until `is_done`, and then waits for their answers. Renewals go before
    /// what `next` gives.
    async fn run(
        &mut self,
        window: usize,
        books: &mut Books,
        next: impl Fn(&mut Self, &mut Books, Instant) -> Option<pb::Operation>,
        is_done: impl Fn(&Self, &Books) -> bool,
    ) -> Result<(), LiveError> {
        let broker = self.broker;
        let look = async || {
            tokio::time::sleep(STATUS_PAUSE).await;
            broker.status().await
        };
        let mut status = std::pin::pin!(look());
        while !is_done(self, books) {
            let now = Instant::now();
            while let room @ 1.. = (window - books.in_flight).min(Pipeline::BATCH) {
                let batch = (0..room).map_while(|_| self.collect(books).or_else(|| next(self, books, now)));
                let (message, 1..) = Pipeline::encode(batch) else { break };
                // If the stream is gone, its outcomes say why.
                _ = self.calls.send(message);
            }
            tokio::select! {
                message = self.outcomes.message() => self.record(message?, books)?,
                grants = self.watch.next() => {
                    let sent = self.answered + self.asked.len();
                    self.heard.extend(grants.ok_or(LiveError::Closed)??.into_iter().map(|grant| (sent, grant)));
                }
                seen = &mut status => {
                    let seen = seen?;
                    self.allocations = seen.allocations as usize;
                    self.lengths.push(seen.waiting as usize);
                    status.set(look());
                }
            }
        }
        while books.in_flight > 0 {
            let message = self.outcomes.message().await?;
            self.record(message, books)?;
        }
        Ok(())
    }

    fn request(&mut self, books: &mut Books, now: Instant) -> pb::Operation {
        let request = Some(books.workload.patient_request(self.blocker.as_ref().map(|_| fleet::CONTESTED)));
        self.asked.push_back(now);
        books.in_flight += 1;
        let call = pb::RequestResourcesRequest { request, dry_run: false, wait: Some(pb::Wait::default()) };
        pb::Operation { tag: 0, call: Some(Call::Request(call)) }
    }

    /// The renewal that collects the next grant from the queue.
    fn collect(&mut self, books: &mut Books) -> Option<pb::Operation> {
        loop {
            let (sent, grant) = self.heard.front()?;
            let has_waited = self.waiting.remove(&grant.waiting_id);
            // The watch can overtake the answer that names the waiting request.
            if !has_waited && self.answered < *sent {
                return None;
            }
            let (_, grant) = self.heard.pop_front()?;
            // One that was granted within its own call has had its answer.
            if has_waited {
                let call = pb::RenewRequest { ids: vec![grant.id.clone()], ..Default::default() };
                books.hold(grant);
                books.in_flight += 1;
                self.started += 1;
                return Some(pb::Operation { tag: 0, call: Some(Call::Renew(call)) });
            }
        }
    }

    fn record(&mut self, message: Option<Encoded>, books: &mut Books) -> Result<(), LiveError> {
        let now = Instant::now();
        Outcome::decode_all(&message.ok_or(LiveError::Closed)?, |outcome| {
            books.in_flight -= 1;
            match outcome {
                Outcome::Granted(grant) => books.hold(grant),
                Outcome::Waiting(id) => _ = self.waiting.insert(id),
                Outcome::Released => return books.tally.released += 1,
                // A grant that this failed to collect has ended, which its release will show.
                Outcome::Renewed => return,
            }
            self.answered += 1;
            if let Some(sent) = self.asked.pop_front() {
                books.tally.note_latency(now - sent);
            }
        })
    }
}

fn launcher(broker: &EmptyBroker) -> LauncherServiceClient<Channel> {
    LauncherServiceClient::new(broker.channel.clone())
}

/// Leaves the books with the capacity of the fleet alone, so that they fill it as they would with no queue.
async fn take_contested_node(broker: &EmptyBroker, books: &mut Books) -> Result<String, LiveError> {
    let request = books.workload.patient_request(Some(fleet::CONTESTED));
    let request = pb::ResourceRequest { exclusive: true, max_cpu_millis: None, ..request };
    let call = pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
    match launcher(broker).request_resources(call).await?.into_inner().result {
        Some(request_resources_response::Result::Allocation(allocation)) => {
            books.capacity.add(-1, Totals::of(broker.status().await?.granted.as_ref()));
            Ok(allocation.id)
        }
        _ => Err(LiveError::Call("it did not grant an empty node".to_owned())),
    }
}
