//! The p99 of a grant at a fixed arrival rate, counted from when each request was due.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use allotment_resources::text::parse_duration;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::cluster::{BrokerUnderTest, Cluster, endpoint};
use super::latencies::percentile_ms;
use super::{apart, readers};

/// The first phase is repeated until it has met a snapshot, but no more often than this.
const MAX_ROUNDS: usize = 6;
const LISTING_PERIOD: Duration = Duration::from_secs(1);
/// With the one on everything and the stalled one, they make a hundred.
const NODE_WATCHERS: usize = 98;

/// When each granted request was due, and how long it took.
type Timeline = Vec<(Instant, Duration)>;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// Requests a second, each with a release beside it
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Of each phase: a warm-up at the peak rate, quiet with snapshots, listings, and watchers
    #[arg(long, default_value = "8s", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, nodes, rate, duration }: Args) -> Result<Value> {
    let (lines, log) = mpsc::unbounded_channel();
    let process = place.start(Some(("allotment_engine=debug", lines))).await?;
    let mut cluster = Cluster::filled(process, nodes, duration * (MAX_ROUNDS as u32 + 3)).await?;
    // The keys of ended allocations are most of a snapshot, so let them pile up first.
    cluster.cycle(duration, None).await?;

    let mut snapshots = Snapshots { log, began: None, written: Vec::new() };
    let (mut quiet, mut snapshot) = (Vec::new(), Vec::new());
    for _ in 0..MAX_ROUNDS {
        let timeline = paced(&mut cluster, duration, rate).await?;
        let spans = snapshots.so_far().await?;
        for (due, took) in timeline {
            if is_within(spans, due) { &mut snapshot } else { &mut quiet }.push(took);
        }
        if !snapshot.is_empty() {
            break;
        }
    }
    ensure!(!snapshot.is_empty(), "the broker wrote no snapshot meanwhile; raise --rate or --duration");
    let mut listing = during_listings(&mut cluster, duration, rate).await?;
    let (mut watched, behind, restarts) = with_watchers(&mut cluster, duration, rate).await?;
    cluster.audit().await?;
    cluster.stop().await?;
    Ok(json!({
        "rate": rate,
        "quiet_p99_ms": percentile_ms(&mut quiet, 99, "a grant when quiet")?,
        "snapshot_p99_ms": percentile_ms(&mut snapshot, 99, "a grant during a snapshot")?,
        "listing_p99_ms": percentile_ms(&mut listing, 99, "a grant during a listing")?,
        "watchers_p99_ms": percentile_ms(&mut watched, 99, "a grant with watchers")?,
        "grants": { "quiet": quiet.len(), "snapshot": snapshot.len(), "listing": listing.len(), "watchers": watched.len() },
        "watchers_events_behind": behind,
        "watcher_restarts": restarts,
    }))
}

async fn paced(cluster: &mut Cluster, duration: Duration, rate: u32) -> Result<Timeline> {
    let start = Instant::now();
    cluster.cycle(duration, Some(rate)).await?;
    let tally = &mut cluster.books.tally;
    let mut timeline = tally.timeline.take().context("cycles at a fixed rate keep a timeline")?;
    // Arrivals that were still waiting to be sent at the end count with the time that they had waited.
    let due = |arrival| Duration::from_secs(arrival) / rate;
    let unsent = (tally.granted + tally.rejected..).map(due).take_while(|&due| due < duration);
    timeline.extend(unsent.map(|due| (start + due, duration - due)));
    Ok(timeline)
}

fn is_within(spans: &[Range<Instant>], moment: Instant) -> bool {
    spans.iter().any(|span| span.contains(&moment))
}

/// When the broker wrote snapshots, by the times in its log.
struct Snapshots {
    log: mpsc::UnboundedReceiver<String>,
    began: Option<Instant>,
    written: Vec<Range<Instant>>,
}

impl Snapshots {
    /// A snapshot of a thousand nodes takes about a second at most.
    const PATIENCE: Duration = Duration::from_secs(60);

    /// Waits for the end of one that has begun.
    async fn so_far(&mut self) -> Result<&[Range<Instant>]> {
        while self.began.is_some() || !self.log.is_empty() {
            let line = tokio::time::timeout(Self::PATIENCE, self.log.recv()).await;
            let line =
                line.context("a snapshot began and was not written")?.context("the broker has ended")?;
            if line.contains("a snapshot began") {
                self.began = Some(logged_at(&line)?);
            } else if line.contains("a snapshot is written") {
                let began = self.began.take().context("a snapshot was written that had not begun")?;
                self.written.push(began..logged_at(&line)?);
            }
        }
        Ok(&self.written)
    }
}

fn logged_at(line: &str) -> Result<Instant> {
    let time = line.split_whitespace().next().unwrap_or_default().parse::<jiff::Timestamp>();
    let time = time.with_context(|| format!("{line:?} starts with no time"))?;
    let age = SystemTime::try_from(time)?.elapsed()?;
    Ok(Instant::now() - age)
}

/// The times of the grants that were due while all nodes and allocations were being listed.
async fn during_listings(cluster: &mut Cluster, duration: Duration, rate: u32) -> Result<Vec<Duration>> {
    let (endpoint, end) = (endpoint(&cluster.process), Instant::now() + duration);
    let listings = apart(async move || {
        let (channel, mut spans) = (endpoint.connect().await?, Vec::new());
        let first = Instant::now() + LISTING_PERIOD / 2;
        let mut turns = tokio::time::interval_at(first.into(), LISTING_PERIOD);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while turns.tick().await < end.into() {
            let start = Instant::now();
            for path in [readers::NODES, readers::ALLOCATIONS] {
                readers::list(&channel, path, |_| Ok(())).await?;
            }
            spans.push(start..Instant::now());
        }
        Ok(spans)
    });
    let (spans, timeline) = tokio::try_join!(listings, paced(cluster, duration, rate))?;
    Ok(timeline.into_iter().filter(|&(due, _)| is_within(&spans, due)).map(|(_, took)| took).collect())
}

/// The times of all grants, by how many events the watcher on everything trails at the end, and how often it
/// fell behind the kept history and had to start again.
async fn with_watchers(
    cluster: &mut Cluster,
    duration: Duration,
    rate: u32,
) -> Result<(Vec<Duration>, u64, u32)> {
    let (endpoint, stop) = (endpoint(&cluster.process), CancellationToken::new());
    let spread = |number: usize| cluster.nodes[number * cluster.nodes.len() / NODE_WATCHERS].name.clone();
    let names: Vec<_> = (0..NODE_WATCHERS).map(spread).collect();
    let ((ready, watching), stopped) = (oneshot::channel(), stop.clone());
    let watchers = apart(async move || {
        let mut of_nodes = JoinSet::new();
        for name in names {
            let mut responses = readers::watch(endpoint.connect_lazy(), vec![name]).await?;
            of_nodes.spawn(async move {
                while responses.message().await?.is_some() {}
                anyhow::Ok(())
            });
        }
        let _stalled = readers::watch(endpoint.connect_lazy(), Vec::new()).await?;
        let mut everything = readers::watch(endpoint.connect_lazy(), Vec::new()).await?;
        let (mut next_seq, mut restarts) = (0, 0);
        let _ = ready.send(());
        loop {
            tokio::select! {
                response = everything.message() => match response {
                    Err(status) if status.code() == tonic::Code::OutOfRange => {
                        everything = readers::watch(endpoint.connect_lazy(), Vec::new()).await?;
                        restarts += 1;
                    }
                    _ => next_seq = response?.context("the broker ended the watch on everything")?.next_seq,
                },
                ended = of_nodes.join_next() => bail!("the broker ended the watch on a node: {ended:?}"),
                () = stopped.cancelled() => return Ok((next_seq, restarts)),
            }
        }
    });
    let load = async {
        // If the watchers fail, their error is the one to show.
        let _ = watching.await;
        let _stop = stop.drop_guard();
        paced(cluster, duration, rate).await
    };
    let ((next_seq, restarts), timeline) = tokio::try_join!(watchers, load)?;
    let behind = (cluster.broker.status().await?.seq + 1).saturating_sub(next_seq);
    Ok((timeline.into_iter().map(|(_, took)| took).collect(), behind, restarts))
}
