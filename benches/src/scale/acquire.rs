//! An ordinary launcher: many tasks that share one client, each of which takes a lease and releases it in a loop.

use std::time::{Duration, Instant};

use allotment_client::{Client, Request};
use allotment_resources::text::parse_duration;
use anyhow::Result;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::cluster::{BrokerUnderTest, Cluster};
use super::commands::figures_of;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, default_value_t = 1000)]
    tasks: usize,
    #[arg(long, default_value = "4s", value_parser = parse_duration)]
    duration: Duration,
    /// A launcher in another language, in place of the Rust one. It gets ALLOT_BROKER, and prints its figures
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run(Args { place, nodes, tasks, duration, command }: Args) -> Result<Value> {
    let cluster = Cluster::filled(place.start(None).await?, nodes, duration).await?;
    let figures = if command.is_empty() {
        let (client, start) = (Client::new(cluster.process.brokers.clone()), Instant::now());
        let loops = JoinSet::from_iter((0..tasks).map(|_| cycle(client.clone(), start + duration)));
        let cycles: u64 = loops.join_all().await.into_iter().sum::<Result<_>>()?;
        json!({ "cycles_per_second": cycles as f64 / start.elapsed().as_secs_f64() })
    } else {
        figures_of(&command, &cluster.process).await?
    };
    cluster.audit().await?;
    cluster.stop().await?;
    Ok(figures)
}

async fn cycle(client: Client, end: Instant) -> Result<u64> {
    let (request, mut cycles) = (Request::new().cpus(1).memory_bytes(1 << 30), 0);
    while Instant::now() < end {
        client.acquire(&request).await?.into_result()?.release().await?;
        cycles += 1;
    }
    Ok(cycles)
}
