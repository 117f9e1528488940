//! Measures durable cycles, each a grant and a release, against a real broker.
//!
//! The bench registers a fleet, fills it to about 70%, and holds it there: it releases a random grant
//! whenever the fill is reached, and asks for a new one whenever it is not. The [`queue`] module adds
//! requests that wait.

pub mod audit;
pub mod books;
pub mod fleet;
mod own_broker;
mod pace;
pub mod queue;
mod queue_messages;
pub mod transport;
pub mod workload;

use std::time::{Duration, Instant};

use allotment_api::pb;
use allotment_client::Brokers;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::live::{EmptyBroker, Heartbeats, LiveError};
use books::{AnswerCounts, Books, Totals};
pub use own_broker::{Flags, Log, OwnBroker, SpawnError};
use pace::Pace;
use queue::{Clients, QueueReport, Service, Waiting};
use transport::Transport;
use workload::Workload;

/// The calls in flight while filling and emptying, which are not measured and always use the stream.
pub const SETUP_WINDOW: usize = 4096;
/// Filling gives up after this many rejections for each node, on a broker that will not reach the fill.
const FILL_REJECTIONS_PER_NODE: u64 = 100;
/// Enough removals at once that they share syncs, and few enough for one connection.
const REMOVALS_IN_FLIGHT: usize = 100;

/// How calls travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Stream,
    Unary,
}

/// What to measure. No number is zero.
#[derive(Debug, Clone)]
pub struct Options {
    pub nodes: usize,
    pub mode: Mode,
    /// The most calls in flight. Each release needs a live grant, so a small cluster has fewer.
    pub concurrency: usize,
    pub duration: Duration,
    /// Requests a second. Without it, they go as fast as they are answered.
    pub rate: Option<u32>,
    /// A queue that is served takes the stream, and no rate.
    pub waiting: Option<Waiting>,
    /// No two requests are alike.
    pub unlike: bool,
}

/// The broker to measure.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Own(&'a OwnBroker),
    /// It must have no nodes, and is left with none.
    Other(&'a Brokers),
}

/// The step that a run has reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Registering,
    Filling,
    Measuring,
    Checking,
}

/// The figures of a run whose ledger balanced.
#[derive(Debug, Clone)]
pub struct Report {
    pub policy: String,
    /// The lesser of the grants and the releases.
    pub cycles: u64,
    pub rejected: u64,
    /// From the first measured call to the last answer.
    pub elapsed: Duration,
    pub grant_p50: Duration,
    pub grant_p99: Duration,
    pub grant_max: Duration,
    /// This and the rest are of the moment when measuring ended.
    pub live_allocations: usize,
    pub cpu_fill_percent: f64,
    pub gpu_fill_percent: f64,
    pub broker_resident_bytes: Option<u64>,
    pub queue: Option<QueueReport>,
}

/// Runs the bench, and fails if the broker's ledger and the bench's own sums disagree.
pub async fn run(
    options: &Options,
    target: Target<'_>,
    interrupt: &CancellationToken,
    on_phase: impl Fn(Phase),
) -> Result<Report, LiveError> {
    let (brokers, own) = match target {
        Target::Own(own) => (&own.brokers, Some(own)),
        Target::Other(brokers) => (brokers, None),
    };
    let broker = EmptyBroker::connect(brokers).await?;
    on_phase(Phase::Registering);
    let contested =
        options.waiting.filter(|it| it.service == Service::Blocked).map(|_| fleet::contested_node());
    let nodes: Vec<_> = (0..options.nodes).map(fleet::node).chain(contested).collect();
    let report = async {
        let heartbeats = Heartbeats::start(broker.another_channel(), &nodes).await?;
        let report = interrupt.run_until_cancelled(exercise(options, &broker, own, on_phase)).await;
        let beats = heartbeats.stop().await;
        report.unwrap_or(Err(LiveError::Interrupted)).and_then(|report| beats.map(|()| report))
    }
    .await;
    let removed = if own.is_some() { Ok(()) } else { remove(&broker, &nodes).await };
    report.and_then(|report| removed.map(|()| report))
}

async fn exercise(
    options: &Options,
    broker: &EmptyBroker,
    own: Option<&OwnBroker>,
    on_phase: impl Fn(Phase),
) -> Result<Report, LiveError> {
    on_phase(Phase::Filling);
    let is_served = options.waiting.is_some_and(|it| it.service == Service::Served);
    let capacity = Totals::of(broker.status().await?.capacity.as_ref());
    let mut books = Books::new(Workload::new(options.nodes, options.duration), capacity);
    books.workload.unlike = options.unlike;
    let mut setup = Transport::stream(broker).await?;
    let mut clients = match options.waiting {
        Some(waiting) => Some(Clients::queue_up(broker, waiting, options.concurrency, &mut books).await?),
        None => None,
    };
    // A queue that is served has filled the cluster.
    fill(&mut setup, &mut books, options.nodes, |books| is_served || books.is_filled()).await?;

    on_phase(Phase::Measuring);
    books.tally = AnswerCounts::default();
    let mut transport = match options.mode {
        Mode::Stream => Transport::stream(broker).await?,
        Mode::Unary => Transport::unary(broker, options.concurrency),
    };
    let elapsed = match clients.as_mut().filter(|_| is_served) {
        Some(clients) => clients.measure(options.duration, &mut books).await?,
        None => measure(options, &mut transport, &mut books).await?,
    };
    let latency = |quantile| Duration::from_micros(books.tally.grant_micros.value_at_quantile(quantile));
    let mut report = Report {
        policy: broker.policy.clone(),
        cycles: books.tally.granted.min(books.tally.released),
        rejected: books.tally.rejected,
        elapsed,
        grant_p50: latency(0.5),
        grant_p99: latency(0.99),
        grant_max: latency(1.0),
        live_allocations: books.live.len(),
        cpu_fill_percent: 100.0 * books.held.cpu_millis as f64 / books.capacity.cpu_millis as f64,
        gpu_fill_percent: 100.0 * books.held.gpu_millis as f64 / books.capacity.gpu_millis as f64,
        broker_resident_bytes: own.and_then(OwnBroker::resident_bytes),
        queue: None,
    };

    on_phase(Phase::Checking);
    if let Some(clients) = clients {
        report.queue = Some(clients.leave(&books).await?);
    }
    audit::balances(&broker.status().await?, books.held, books.live.len())?;
    setup.exhaust(&mut books, SETUP_WINDOW, Books::release).await?;
    audit::all_is_free(broker, &books).await?;
    Ok(report)
}

/// Asks until the books have `enough`, or the broker has rejected too many.
pub async fn fill(
    transport: &mut Transport,
    books: &mut Books,
    nodes: usize,
    enough: impl Fn(&Books) -> bool,
) -> Result<(), LiveError> {
    let (patience, start) = (FILL_REJECTIONS_PER_NODE * nodes as u64, Instant::now());
    let next =
        |books: &mut Books| (!enough(books) && books.tally.rejected < patience).then(|| books.request(start));
    transport.exhaust(books, SETUP_WINDOW, next).await
}

/// Runs cycles for the duration, and returns the time until the last of them was answered.
pub async fn measure(
    options: &Options,
    transport: &mut Transport,
    books: &mut Books,
) -> Result<Duration, LiveError> {
    let start = Instant::now();
    let mut pace = options.rate.map(|rate| Pace::new(start, rate));
    loop {
        let now = Instant::now();
        if now >= start + options.duration {
            transport.exhaust(books, options.concurrency, |_| None).await?;
            return Ok(start.elapsed());
        }
        transport.top_up(books, options.concurrency, |books| {
            if books.is_filled() {
                return books.release();
            }
            let due = pace.as_mut().map_or(Some(now), |pace| pace.take(now))?;
            Some(books.request(due))
        });
        match &mut pace {
            None => transport.receive(books).await?,
            Some(pace) => tokio::select! {
                received = transport.receive(books), if books.in_flight > 0 => received?,
                () = pace.wait() => {}
            },
        }
    }
}

/// Forces, because an interrupted run leaves grants.
async fn remove(broker: &EmptyBroker, nodes: &[pb::NodeCapacity]) -> Result<(), LiveError> {
    let remove = |node: &pb::NodeCapacity| {
        let request = pb::RemoveNodeRequest { node: node.name.clone(), force: true };
        async move {
            match broker.operator().remove_node(request).await {
                Err(status) if status.code() != tonic::Code::NotFound => Err(status.into()),
                _ => Ok(()),
            }
        }
    };
    stream::iter(nodes).map(remove).buffer_unordered(REMOVALS_IN_FLIGHT).try_collect().await
}
