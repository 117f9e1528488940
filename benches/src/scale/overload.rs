//! Whether the broker grows, and whether heartbeats and renewals get through, under a flood of requests.

use std::time::{Duration, Instant};

use allotment_api::pb::{self, agent_service_client::AgentServiceClient};
use allotment_api::pb::{RenewalStatus, launcher_service_client::LauncherServiceClient};
use allotment_client::Channel;
use allotment_resources::text::parse_duration;
use allotment_sim::bench::{fleet, workload::Workload};
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::cluster::{BrokerUnderTest, Cluster, ask, endpoint, granted};
use super::latencies::percentile_ms;
use super::usage::Usage;
use super::{apart, flood};

/// With these, there are some thousands of renewals and of beats for a p99.
const LEASES: u32 = 100;
const BEAT_PERIOD: Duration = Duration::from_millis(10);
/// Shorter than a launcher would choose. Each is renewed three times within it.
const TTL: Duration = Duration::from_secs(2);
/// Between looks at the broker's memory and at its count of silent nodes.
const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
const WARM_UP_STEP: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, default_value_t = 32)]
    streams: usize,
    /// A node takes 15s of silence to turn suspect
    #[arg(long, default_value = "20s", value_parser = parse_duration)]
    duration: Duration,
    /// The cycles before the flood. Memory rises at any rate until the broker keeps its million old keys
    #[arg(long, default_value_t = 2_000_000)]
    warm_up: u64,
}

pub async fn run(Args { place, nodes, streams, duration, warm_up }: Args) -> Result<Value> {
    let mut cluster = Cluster::filled(place.start(None).await?, nodes, 2 * duration).await?;
    let mut cycles = 0;
    while cycles < warm_up {
        cluster.cycle(WARM_UP_STEP, None).await?;
        cycles += cluster.books.tally.released;
    }

    let beat = join(cluster.broker.another_channel(), fleet::node(nodes)).await?;
    let (channel, mut leases) = (cluster.broker.another_channel(), Vec::new());
    for _ in 0..LEASES {
        let ttl_ms = Some(TTL.as_millis().try_into()?);
        let (request, sent) =
            (pb::ResourceRequest { cpu_millis: Some(100), ttl_ms, ..Default::default() }, Instant::now());
        leases.push((granted(ask(&channel, request).await?).context("a lease is rejected")?, sent));
    }
    let (endpoint, workload) = (endpoint(&cluster.process), Workload::new(nodes, duration));
    let (start, end) = (Instant::now(), Instant::now() + duration);
    let holders = (0..)
        .zip(leases)
        .map(|(number, (id, sent))| hold(channel.clone(), id, sent, start + TTL / 3 * number / LEASES, end));
    let (counts, held, mut beats, (resident, nodes_suspect, allocations)) = tokio::try_join!(
        apart(async move || flood::run(endpoint, streams, workload, duration).await),
        try_join_all(holders),
        beat(start, end),
        sample(&cluster, end),
    )?;
    cluster.stop().await?;
    ensure!(counts.granted > 0, "the broker granted nothing of the flood");

    let mut renewals: Vec<_> = held.iter().flat_map(|(times, _)| times).copied().collect();
    let (early, late) = resident.split_at(resident.len() / 2);
    Ok(json!({
        "in_flight": counts.most_in_flight,
        "grants_per_second": counts.granted as f64 / duration.as_secs_f64(),
        "allocations": allocations,
        "rejected": counts.rejected,
        "resident_bytes_early": early.iter().max(),
        "resident_bytes_late": late.iter().max(),
        "heartbeat_p99_ms": percentile_ms(&mut beats, 99, "a heartbeat")?,
        "renewal_p99_ms": percentile_ms(&mut renewals, 99, "a renewal")?,
        "nodes_suspect": nodes_suspect,
        "leases_expired": held.iter().filter(|&&(_, expired)| expired).count(),
    }))
}

/// Renews a lease by unary calls, each timed from when it was due, and says whether it ever ran out. It
/// has as soon as its holder would have to stop, which is before the broker takes it back.
async fn hold(
    channel: Channel,
    id: String,
    mut acknowledged: Instant,
    mut due: Instant,
    end: Instant,
) -> Result<(Vec<Duration>, bool)> {
    let (mut launcher, mut times, mut expired) = (LauncherServiceClient::new(channel), Vec::new(), false);
    while due < end {
        sleep_until(due.into()).await;
        let sent = Instant::now();
        let response = launcher.renew(pb::RenewRequest { ids: vec![id.clone()], ttl_ms: None }).await?;
        times.push(due.elapsed());
        let status = response.get_ref().renewals.first().map(pb::Renewal::status);
        expired |= status != Some(RenewalStatus::Renewed) || acknowledged.elapsed() > TTL;
        (acknowledged, due) = (sent, due + TTL / 3);
    }
    Ok((times, expired))
}

/// Joins one more node, and returns the work of timing its beats. They go out on schedule, whether or not
/// the last one has been answered, and count from when they were due.
async fn join(
    channel: Channel,
    node: pb::NodeCapacity,
) -> Result<impl AsyncFnOnce(Instant, Instant) -> Result<Vec<Duration>>> {
    let (beats, outgoing) = mpsc::unbounded_channel();
    let beat = pb::HeartbeatRequest { nodes: vec![node], ..Default::default() };
    beats.send(beat.clone())?;
    let call = AgentServiceClient::new(channel).heartbeat(UnboundedReceiverStream::new(outgoing)).await;
    let mut answers = call?.into_inner();
    accepted(&mut answers).await?;
    Ok(async move |start: Instant, end: Instant| {
        let schedule = || (0..).map(|number| start + BEAT_PERIOD * number).take_while(|&due| due < end);
        let send = async {
            for due in schedule() {
                sleep_until(due.into()).await;
                beats.send(beat.clone())?;
            }
            anyhow::Ok(())
        };
        let receive = async {
            let mut times = Vec::new();
            for due in schedule() {
                accepted(&mut answers).await?;
                times.push(due.elapsed());
            }
            Ok(times)
        };
        Ok(tokio::try_join!(send, receive)?.1)
    })
}

async fn accepted(answers: &mut Streaming<pb::HeartbeatResponse>) -> Result<()> {
    let answer = answers.message().await?.context("the broker ended the heartbeat stream")?;
    ensure!(answer.refusals.is_empty(), "the broker refused a node: {:?}", answer.refusals);
    Ok(())
}

/// The broker's resident bytes over time, the most nodes that were silent at once, and the most live
/// allocations.
async fn sample(cluster: &Cluster, end: Instant) -> Result<(Vec<u64>, i64, i64)> {
    let (usage, mut resident, mut silent, mut allocations) = (Usage::of(&cluster.process)?, Vec::new(), 0, 0);
    while Instant::now() < end {
        tokio::time::sleep(SAMPLE_PERIOD).await;
        resident.push(usage.resident_bytes()?);
        let status = cluster.broker.status().await?;
        allocations = allocations.max(status.allocations);
        silent = silent.max(status.nodes_suspect + status.nodes_lost);
    }
    Ok((resident, silent, allocations))
}
