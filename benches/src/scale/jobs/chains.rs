//! Many separate jobs, each of which waits for the one before it in its chain.

use std::time::Instant;

use allotment_client::{Client, JobFilter, Submission, pb};
use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::nodes::{MadeUpCluster, task};
use super::{submit, wait_for_success};
use crate::scale::cluster::BrokerUnderTest;

/// As in the other measurements of unary calls.
const IN_FLIGHT: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    /// Each has one CPU, and there are as many chains, so every node gets work
    #[arg(long, default_value_t = 10_000)]
    nodes: usize,
    /// Jobs in each chain
    #[arg(long, default_value_t = 10)]
    length: usize,
}

pub async fn run(Args { place, nodes, length }: Args) -> Result<Value> {
    ensure!(length > 0, "--length must be at least 1");
    let mut cluster = MadeUpCluster::start(&place, nodes, 1).await?;
    let (task, jobs) = (task(), nodes * length);

    // No task ends yet, or else most jobs would find their dependency met, and never wait for it.
    let start = Instant::now();
    let submit_all = async |client: &Client| {
        let chains = stream::iter(0..nodes).map(|_| submit_chain(client, &task, length));
        chains.buffer_unordered(IN_FLIGHT).try_collect::<Vec<_>>().await
    };
    let last_jobs = cluster.during(submit_all).await?;
    let submitting = start.elapsed();
    ensure!(cluster.started() <= nodes as u64, "a job has started before its dependency ended");

    cluster.allow_endings();
    let wait_for_all = async |client: &Client| {
        let waits = stream::iter(last_jobs).map(|id| wait_for_success(client, id));
        waits.buffer_unordered(IN_FLIGHT).try_collect::<()>().await
    };
    cluster.during(wait_for_all).await?;
    let elapsed = start.elapsed();

    let succeeded = cluster.client.jobs(&JobFilter::new().state(pb::JobState::Succeeded)).await?.len();
    let started = cluster.started();
    ensure!(
        succeeded == jobs && started == jobs as u64,
        "of {jobs} jobs, {started} have started and {succeeded} have succeeded"
    );
    cluster.stop().await?;
    Ok(json!({
        "jobs": jobs,
        "nodes": nodes,
        "tasks_per_second": jobs as f64 / elapsed.as_secs_f64(),
        "submitted_per_second": jobs as f64 / submitting.as_secs_f64(),
        "ended_per_second": jobs as f64 / (elapsed - submitting).as_secs_f64(),
    }))
}

/// Returns the id of its last job.
async fn submit_chain(client: &Client, task: &Submission, length: usize) -> Result<u32> {
    let mut last = submit(client, task).await?;
    for _ in 1..length {
        last = submit(client, &task.clone().after(last, pb::DependencyKind::Success)).await?;
    }
    Ok(last)
}
