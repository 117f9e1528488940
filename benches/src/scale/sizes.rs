//! The cost of each kind of request, on a cluster that is about 70% full.

use std::time::{Duration, Instant};

use allotment_api::pb::{self, operation::Call};
use allotment_resources::text::parse_duration;
use allotment_sim::live::Pipeline;
use anyhow::Result;
use serde_json::{Value, json};

use super::cluster::{BrokerUnderTest, Cluster};
use super::kinds::Kind;
use super::latencies::percentile_ms;

/// Two of these are in flight, so the broker always has work, and even slow ones end soon.
const DRY_RUNS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// For the one client, and again for the pipelined dry runs
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, nodes, duration }: Args) -> Result<Value> {
    let mut cluster = Cluster::filled(place.start(None).await?, nodes, duration).await?;
    // The kinds take turns, so a slow spell of the disk falls on all alike.
    let mut tried = Kind::ALL.map(|kind| (kind, Vec::new(), 0));
    let start = Instant::now();
    while start.elapsed() < duration {
        for (kind, grants, rejected) in &mut tried {
            let request = kind.request(&mut cluster.books.workload, nodes);
            match cluster.try_one(request).await? {
                (took, None) => grants.push(took),
                (_, Some(_)) => *rejected += 1,
            }
        }
    }
    let mut report = json!({ "nodes": nodes });
    for (kind, mut grants, rejected) in tried {
        let name = kind.name();
        report["p50_ms"][name] = percentile_ms(&mut grants, 50, &format!("a grant of kind {name}"))?.into();
        report["rejected_percent"][name] = (100 * rejected / (rejected + grants.len())).into();
        let each = dry_runs(&mut cluster, kind, duration / Kind::ALL.len() as u32).await?;
        report["pipelined_us"][name] = (each.as_nanos() as f64 / 1e3).into();
    }
    cluster.audit().await?;
    cluster.stop().await?;
    Ok(report)
}

/// The time for each, whether it would be granted or not.
async fn dry_runs(cluster: &mut Cluster, kind: Kind, duration: Duration) -> Result<Duration> {
    let mut pipeline = Pipeline::open(cluster.broker.channel.clone()).await?;
    let mut operation = || {
        let request = Some(kind.request(&mut cluster.books.workload, cluster.nodes.len()));
        pb::Operation {
            tag: 0,
            call: Some(Call::Request(pb::RequestResourcesRequest { request, dry_run: true, wait: None })),
        }
    };
    let (start, mut sent, mut answered) = (Instant::now(), 0, 0);
    loop {
        while sent == 0 || (sent - answered <= DRY_RUNS && start.elapsed() < duration) {
            sent += pipeline.send((0..DRY_RUNS).map(|_| operation()));
        }
        if answered == sent {
            return Ok(start.elapsed() / u32::try_from(answered)?);
        }
        pipeline.receive(|_, _| answered += 1).await?;
    }
}
