//! Very many nodes and live allocations: memory, recovery from `kill -9`, and rejections when full.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use allotment_api::pb;
use allotment_resources::text::parse_duration;
use allotment_sim::bench::books::{AnswerCounts, Books};
use allotment_sim::bench::{SETUP_WINDOW, transport::Transport};
use allotment_sim::live::Heartbeats;
use anyhow::{Context, Result, ensure};
use prost::Message;
use serde_json::{Value, json};

use super::cluster::{BrokerUnderTest, Cluster, ask, granted, release};
use super::kinds::Kind;
use super::latencies::percentile_ms;
use super::readers;
use super::usage::Usage;

/// For a grant after the restart: many times the target.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 100_000)]
    nodes: usize,
    /// A node holds about 15 at most
    #[arg(long, default_value_t = 1_000_000)]
    allocations: usize,
    /// Before memory is read: enough to fill the kept keys, and for snapshots to meet the load
    #[arg(long, default_value_t = 3_000_000)]
    cycles: usize,
    /// For timing grants, and again for rejections
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, nodes, allocations, cycles, duration }: Args) -> Result<Value> {
    let mut cluster = Cluster::empty(place.start(None).await?, nodes, duration).await?;
    let enough = |books: &Books| books.live.len() + books.in_flight >= allocations;
    cluster.fill(enough).await?;
    churn(&mut cluster, cycles).await?;
    cluster.fill(enough).await?;
    let live = cluster.books.live.len();
    ensure!(live == allocations, "only {live} allocations fit; raise --nodes");
    let first = Usage::of(&cluster.process)?;
    let (resident, peak) = (first.resident_bytes()?, first.peak_resident_bytes()?);

    let restart = restart(&mut cluster).await?;
    all_are_there(&cluster).await?;
    let (mut grants, start) = (Vec::new(), Instant::now());
    while start.elapsed() < duration {
        let request = cluster.books.workload.request(true);
        if let (took, None) = cluster.try_one(request).await? {
            grants.push(took);
        }
    }
    let second = Usage::of(&cluster.process)?;
    let mut report = json!({
        "nodes": nodes,
        "allocations": allocations,
        "resident_bytes": resident.max(second.resident_bytes()?),
        "peak_resident_bytes": peak.max(second.peak_resident_bytes()?),
        "restart_seconds": restart.as_secs_f64(),
        "grant_p50_ms": percentile_ms(&mut grants, 50, "a grant")?,
    });

    fill_up(&mut cluster).await?;
    let books = &cluster.books;
    report["allocations_when_full"] = books.live.len().into();
    report["cpu_percent_when_full"] =
        (100.0 * books.held.cpu_millis as f64 / books.capacity.cpu_millis as f64).into();
    report["rejection_p50_ms"] = rejection_p50_ms(&mut cluster, None, duration).await?.into();
    for kind in Kind::ALL {
        let p50 = rejection_p50_ms(&mut cluster, Some(kind), duration / Kind::ALL.len() as u32).await?;
        report["rejection_p50_ms_by_kind"][kind.name()] = p50.into();
    }
    cluster.audit().await?;
    cluster.stop().await?;
    Ok(report)
}

/// Replaces random grants at the peak rate.
async fn churn(cluster: &mut Cluster, cycles: usize) -> Result<()> {
    let (mut calls, start) = (0..2 * cycles, Instant::now());
    let next = |books: &mut Books| match calls.next()? % 2 {
        0 => books.release(),
        _ => Some(books.request(start)),
    };
    Ok(Transport::stream(&cluster.broker).await?.exhaust(&mut cluster.books, SETUP_WINDOW, next).await?)
}

/// The time from the kill to a new grant, while the nodes report again.
async fn restart(cluster: &mut Cluster) -> Result<Duration> {
    let [earlier, later] =
        [(); 2].map(|()| Kind::Plain.request(&mut cluster.books.workload, cluster.nodes.len()));
    let last = granted(ask(&cluster.broker.channel, earlier.clone()).await?);
    let last = last.context("the cluster is full already; raise --nodes")?;

    let start = Instant::now();
    cluster.process.crash_and_restart().await?;
    cluster.broker.channel = cluster.broker.another_channel();
    let channel = &cluster.broker.channel;
    let grant = async {
        loop {
            if let Some(id) = granted(ask(channel, later.clone()).await?) {
                return Ok((id, start.elapsed()));
            }
            ensure!(start.elapsed() < PATIENCE, "nothing is granted {PATIENCE:?} after the restart");
        }
    };
    let (grant, heartbeats) =
        tokio::join!(grant, Heartbeats::start(cluster.broker.another_channel(), &cluster.nodes));
    let (id, took) = grant?;
    cluster.heartbeats = heartbeats?;

    let repeated = granted(ask(channel, earlier).await?);
    ensure!(repeated.as_ref() == Some(&last), "the key of {last} gives {repeated:?} after the restart");
    release(channel, last).await?;
    release(channel, id).await?;
    Ok(took)
}

/// The sums agree, and the broker lists each allocation of the books, with a key, and no other.
async fn all_are_there(cluster: &Cluster) -> Result<()> {
    cluster.audit().await?;
    let mut missing: HashSet<&str> = cluster.books.live.iter().map(|(id, _)| id.as_str()).collect();
    readers::list(&cluster.broker.channel, readers::ALLOCATIONS, |item| {
        let pb::Allocation { id, key, .. } = Message::decode(item)?;
        ensure!(missing.remove(id.as_str()), "{id} is listed after the restart, and should not be");
        ensure!(!key.is_empty(), "{id} has lost its key");
        Ok(())
    })
    .await?;
    ensure!(missing.is_empty(), "{} allocations are gone after the restart", missing.len());
    Ok(())
}

/// Asks in rounds, until not one request of a round is granted. Once a round gets no card, the later ones
/// ask for none.
async fn fill_up(cluster: &mut Cluster) -> Result<()> {
    let mut stream = Transport::stream(&cluster.broker).await?;
    let (books, mut wants_gpus) = (&mut cluster.books, true);
    loop {
        books.tally = AnswerCounts::default();
        let (mut round, cards, now) = (0..SETUP_WINDOW, books.held.gpu_millis, Instant::now());
        let next = |books: &mut Books| round.next().map(|_| books.request_with(wants_gpus, now));
        stream.exhaust(books, SETUP_WINDOW, next).await?;
        if books.tally.granted == 0 {
            return Ok(());
        }
        wants_gpus = books.held.gpu_millis > cards;
    }
}

/// Of one kind, or else of the whole workload.
async fn rejection_p50_ms(cluster: &mut Cluster, kind: Option<Kind>, duration: Duration) -> Result<f64> {
    let (mut times, start) = (Vec::new(), Instant::now());
    while start.elapsed() < duration {
        let request = match kind {
            Some(kind) => kind.request(&mut cluster.books.workload, cluster.nodes.len()),
            None => cluster.books.workload.request(true),
        };
        if let (took, Some(rejection)) = cluster.try_one(request).await? {
            let explains = !rejection.message.is_empty() && !rejection.constraints.is_empty();
            ensure!(explains, "a rejection has no explanation: {rejection:?}");
            times.push(took);
        }
    }
    percentile_ms(&mut times, 50, "a rejection")
}
