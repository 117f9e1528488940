//! What a large array costs the broker: the time to submit it, and the memory of its ended tasks.

use std::time::{Duration, Instant};

use allotment_client::{Client, JobAction, Submission};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::nodes::{MadeUpCluster, task};
use super::{submit, wait_for_success};
use crate::scale::cluster::BrokerUnderTest;
use crate::scale::latencies::percentile_ms;
use crate::scale::usage::Usage;

/// Enough slots for many endings to share a commit, and so few that running tasks take little memory.
const NODES: usize = 100;
const CPUS: i32 = 8;
/// Of each kind of submission.
const SAMPLES: usize = 20;
/// Before each, so that it finds the broker idle.
const PAUSE: Duration = Duration::from_millis(50);
/// For a snapshot to end, and for the allocator to give back what has been freed.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    /// In each array
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    tasks: u32,
}

pub async fn time_submissions(Args { place, tasks }: Args) -> Result<Value> {
    let mut cluster = MadeUpCluster::start(&place, NODES, CPUS).await?;
    cluster.allow_endings();
    let (single, array) = (task(), task().array(1..=tasks, 1));
    // It starts no task, so it tells the cost of an array's size from that of filling the idle nodes.
    let held = array.clone().hold(true);
    let (mut singles, mut arrays, mut held_arrays) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        singles.push(cluster.during(async |client| time_and_cancel(client, &single).await).await?);
        arrays.push(cluster.during(async |client| time_and_cancel(client, &array).await).await?);
        held_arrays.push(cluster.during(async |client| time_and_cancel(client, &held).await).await?);
    }
    cluster.stop().await?;
    Ok(json!({
        "tasks": tasks,
        "single_p50_ms": percentile_ms(&mut singles, 50, "a single task")?,
        "array_p50_ms": percentile_ms(&mut arrays, 50, "an array")?,
        "held_array_p50_ms": percentile_ms(&mut held_arrays, 50, "a held array")?,
    }))
}

async fn time_and_cancel(client: &Client, submission: &Submission) -> Result<Duration> {
    sleep(PAUSE).await;
    let start = Instant::now();
    let id = submit(client, submission).await?;
    let took = start.elapsed();
    client.change_job(id, None, JobAction::Cancel).await?;
    client.wait_for_job(id, |_| {}).await?;
    Ok(took)
}

/// Runs two arrays. The first fills the broker's caches, so what the second adds is the cost of its tasks.
pub async fn measure_memory(Args { place, tasks }: Args) -> Result<Value> {
    let mut cluster = MadeUpCluster::start(&place, NODES, CPUS).await?;
    cluster.allow_endings();
    let (usage, array) = (Usage::of(&cluster.process)?, task().array(1..=tasks, 1));
    let (mut ids, mut resident, mut running) = (Vec::new(), [0; 2], Duration::ZERO);
    for bytes in &mut resident {
        let start = Instant::now();
        let id = submit(&cluster.client, &array).await?;
        cluster.during(async |client| wait_for_success(client, id).await).await?;
        running += start.elapsed();
        ids.push(id);
        sleep(SETTLING).await;
        *bytes = usage.resident_bytes()?;
    }
    for id in ids {
        let kept = cluster.client.task(id, tasks).await?;
        ensure!(!kept.history.is_empty(), "the broker has forgotten job {id}'s attempts");
    }
    cluster.stop().await?;
    Ok(json!({
        "tasks": tasks,
        "tasks_per_second": 2.0 * f64::from(tasks) / running.as_secs_f64(),
        "first_resident_bytes": resident[0],
        "second_resident_bytes": resident[1],
        "bytes_per_task": (resident[1] as f64 - resident[0] as f64) / f64::from(tasks),
    }))
}
