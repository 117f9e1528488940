//! Streams that ask as fast as the broker lets them, with no limit of their own on what is in flight.
//!
//! Each grant is released at once, on another stream. Behind the flood, hundreds of thousands of them would
//! be live, and the ledger's size would hide what the overload itself costs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use allotment_api::pb::{self, operation::Call};
use allotment_api::raw_messages::Encoded;
use allotment_client::Endpoint;
use allotment_sim::bench::workload::Workload;
use allotment_sim::live::{Answer, Pipeline, wire};
use anyhow::{Result, bail};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::{Stream, wrappers::UnboundedReceiverStream};

/// At this fraction of the workload's amounts every request fits, and costs the broker a write.
const SHRINK: i64 = 250;
/// For each stream of requests. The broker shares its time by stream, so with more of these they keep up.
const RELEASE_STREAMS: usize = 2;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub most_in_flight: usize,
    pub granted: u64,
    pub rejected: u64,
}

struct Flood {
    workload: Workload,
    /// They take turns.
    releases: Vec<mpsc::UnboundedSender<Encoded>>,
    in_flight: usize,
    counts: Counts,
}

/// Each stream has its own connection. What they hold at the end stays with the broker.
pub async fn run(
    endpoint: Endpoint,
    streams: usize,
    workload: Workload,
    duration: Duration,
) -> Result<Counts> {
    let (releases, queues): (_, Vec<_>) =
        (0..streams * RELEASE_STREAMS).map(|_| mpsc::unbounded_channel()).unzip();
    let flood = Arc::new(Mutex::new(Flood { workload, releases, in_flight: 0, counts: Counts::default() }));
    let mut tasks = JoinSet::new();
    for queue in queues {
        tasks.spawn(stream(endpoint.clone(), UnboundedReceiverStream::new(queue), flood.clone()));
    }
    for _ in 0..streams {
        let sender = flood.clone();
        let requests = tokio_stream::iter(std::iter::repeat_with(move || lock(&sender).requests()));
        tasks.spawn(stream(endpoint.clone(), requests, flood.clone()));
    }
    if let Ok(ended) = tokio::time::timeout(duration, tasks.join_next()).await {
        bail!("a stream ended early: {ended:?}");
    }
    Ok(lock(&flood).counts)
}

async fn stream(
    endpoint: Endpoint,
    calls: impl Stream<Item = Encoded> + Send + 'static,
    flood: Arc<Mutex<Flood>>,
) -> Result<()> {
    let mut responses = wire::streaming(endpoint.connect_lazy(), Pipeline::PATH, calls).await?;
    while let Some(outcomes) = responses.message().await? {
        lock(&flood).record(&outcomes)?;
    }
    Ok(())
}

fn lock(flood: &Mutex<Flood>) -> std::sync::MutexGuard<'_, Flood> {
    flood.lock().expect("no stream panics")
}

fn message(calls: impl Iterator<Item = Call>) -> Encoded {
    Pipeline::encode(calls.map(|call| pb::Operation { tag: 0, call: Some(call) })).0
}

impl Flood {
    fn requests(&mut self) -> Encoded {
        self.in_flight += Pipeline::BATCH;
        self.counts.most_in_flight = self.counts.most_in_flight.max(self.in_flight);
        message((0..Pipeline::BATCH).map(|_| self.request()))
    }

    fn request(&mut self) -> Call {
        let mut request = self.workload.request(false);
        let amounts = [&mut request.memory_bytes, &mut request.scratch_bytes, &mut request.bandwidth_mbps];
        for amount in amounts.into_iter().chain(&mut request.cpu_millis).chain(&mut request.max_cpu_millis) {
            *amount /= SHRINK;
        }
        Call::Request(pb::RequestResourcesRequest { request: Some(request), dry_run: false, wait: None })
    }

    fn record(&mut self, outcomes: &Encoded) -> Result<()> {
        let (mut granted, mut rejected) = (Vec::new(), 0);
        Answer::decode_all(outcomes, |_, answer| match answer {
            Answer::Granted(grant) => granted.push(pb::ReleaseRequest { id: grant.id, ..Default::default() }),
            Answer::Rejected => rejected += 1,
            Answer::Released => {}
        })?;
        self.in_flight -= granted.len() + rejected;
        self.counts.granted += granted.len() as u64;
        self.counts.rejected += rejected as u64;
        if !granted.is_empty() {
            self.releases.rotate_left(1);
            self.releases[0].send(message(granted.into_iter().map(Call::Release)))?;
        }
        Ok(())
    }
}
