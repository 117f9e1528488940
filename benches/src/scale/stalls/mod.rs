//! Whether a queue or a request that is costly to plan holds up a client that only renews its lease.

mod cases;
mod client;
mod renewals;
mod shapes;
mod steps;

use std::time::Duration;

use allotment_sim::bench::Flags;
use allotment_sim::live::{EmptyBroker, Heartbeats};
use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::cluster::{BrokerUnderTest, endpoint};
use super::latencies::percentile_ms;
use super::usage::Usage;
use cases::{Case, Run};
use client::Client;
use renewals::Renewals;
use steps::{DEADLINE, PHASE, Stalled, Steps};

/// The waiting requests have no streams that keep their places.
const PATIENT_BROKER: Flags = &["--wait-grace", "1h"];
/// A million allocations take some seconds.
const SETUP_DEADLINE: Duration = Duration::from_secs(120);

type Figures = Map<String, Value>;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    /// [default: all]
    #[arg(long, value_enum)]
    case: Option<Case>,
    /// [default: both]
    #[arg(long, value_enum)]
    scale: Option<Scale>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scale {
    #[value(name = "1")]
    One = 1,
    #[value(name = "10")]
    Ten = 10,
}

pub async fn run(Args { place, case, scale }: Args) -> Result<Value> {
    let mut runs = Vec::new();
    for case in chosen(case) {
        let name = case.to_possible_value().context("a case has no name")?.get_name().to_owned();
        for scale in chosen(scale).into_iter().map(|scale| scale as usize) {
            let figures = measure(&place, case, scale).await;
            let mut figures = figures.with_context(|| format!("--case {name} --scale {scale} failed"))?;
            figures.extend([("case".into(), json!(name)), ("scale".into(), json!(scale))]);
            runs.push(figures);
        }
    }
    Ok(json!({ "deadline_seconds": DEADLINE.as_secs(), "runs": runs }))
}

fn chosen<T: ValueEnum>(one: Option<T>) -> Vec<T> {
    one.map_or_else(|| T::value_variants().to_vec(), |one| vec![one])
}

/// A step that passes its deadline ends the case, and is named in `stalled`. Later figures are then missing.
async fn measure(place: &BrokerUnderTest, case: Case, scale: usize) -> Result<Figures> {
    let process = place.start_with_flags(PATIENT_BROKER).await?;
    let (nodes, filling) = case.cluster(scale);
    let client = Client::new(EmptyBroker::connect(&process.brokers).await?, nodes.len());
    let setup = async {
        let heartbeats = Heartbeats::start(client.broker.another_channel(), &nodes).await?;
        let held = client.grant_all(filling.requests(nodes.len())).await?;
        anyhow::Ok((heartbeats, held, Renewals::start(endpoint(&process)).await?))
    };
    let (_heartbeats, held, renewals) =
        tokio::time::timeout(SETUP_DEADLINE, setup).await.context("the cluster was not filled in time")??;

    let (mut steps, usage) = (Steps::new(renewals), Usage::of(&process)?);
    // A renewal may wait for the sync of another's change, with or without a queue.
    steps.timed("the quiet phase", client.trickle(PHASE)).await?;
    let quiet = percentile_ms(&mut std::mem::take(&mut steps.times), 99, "a renewal when quiet")?;
    let mut run =
        Run { client: &client, nodes: &nodes, held: &held, usage: &usage, steps, figures: Figures::new() };
    let stalled = match run.case(case, scale).await {
        Ok(()) => None,
        Err(error) => Some(error.downcast::<Stalled>()?.0),
    };
    process.stop().await?;
    let p99 = percentile_ms(&mut run.steps.times, 99, "a renewal")?;
    let max = percentile_ms(&mut run.steps.times, 100, "a renewal")?;
    run.note("stalled", stalled);
    run.note("quiet_p99_ms", quiet);
    run.note("p99_ms", p99);
    run.note("max_ms", max);
    Ok(run.figures)
}
