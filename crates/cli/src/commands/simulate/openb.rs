//! `allot simulate openb`: packs a GPU trace with the real ledger, in this process or in a live broker.

use std::{path::PathBuf, time::Instant};

use allotment_client::Brokers;
use allotment_ledger::Policy;
use allotment_resources::text::printable;
use allotment_sim::live::EmptyBroker;
use allotment_sim::openb::{self, Arrivals, Load, Outcome, Trace};
use serde::Serialize;

use super::progress_bar;
use crate::exit::bad_input;
use crate::print::output::{note, print_json, print_line};

/// Ten seeds bring the noise to about 0.15 points, and this many to a tenth of that.
const MAX_SEEDS: u64 = 1000;
/// As in the published results.
const DEFAULT_SEEDS: u64 = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The node list: CSV with the columns sn, cpu_milli, memory_mib, gpu and, optionally, model
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// The pod list: CSV with name, cpu_milli, memory_mib, num_gpu, gpu_milli and, optionally, gpu_spec
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// GPU demand over GPU capacity, at most 10
    #[arg(long, value_name = "RATIO", default_value = "1.3", allow_negative_numbers = true)]
    load: Load,
    /// Average over the seeds from 1 to N, at most 1000 [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_SEEDS))]
    seeds: Option<u64>,
    /// How to place: pack, tight, first-fit, best-fit or spread [default: pack, or the live broker's]
    #[arg(long, value_name = "NAME")]
    policy: Option<Policy>,
    /// Send seed 1 through this live broker, which must have no nodes, and leave the grants there.
    /// ALLOT_BROKER is not read
    #[arg(long, value_name = "ADDR")]
    broker: Option<Brokers>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary {
    gpu_allocation_percent: f64,
    placed_percent: f64,
    policy: String,
    load: f64,
    nodes: usize,
    gpus: u64,
    pods: usize,
    seeds: Vec<Seed>,
}

#[derive(Serialize)]
struct Seed {
    seed: u64,
    gpu_allocation_percent: f64,
    placed_percent: f64,
    pods_offered: u64,
    pods_placed: u64,
    gpu_millis_granted: u64,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let trace = Trace::read(&args.nodes, &args.pods).map_err(bad_input)?;
    trace.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let started = Instant::now();
    let (policy, outcomes) = match &args.broker {
        Some(brokers) => through_broker(&args, &trace, brokers).await?,
        None => in_process(&args, &trace)?,
    };
    // The speed differs from run to run, so it stays out of the results.
    let (offered, seconds) =
        (outcomes.iter().map(|seed| seed.pods_offered).sum::<u64>(), started.elapsed().as_secs_f64());
    note(format_args!(
        "Offered {offered} pods in {seconds:.2} s: {:.0} placements/s.",
        offered as f64 / seconds
    ));

    let mean = |figure: fn(&Outcome) -> f64| outcomes.iter().map(figure).sum::<f64>() / outcomes.len() as f64;
    let summary = Summary {
        gpu_allocation_percent: mean(Outcome::gpu_allocation_percent),
        placed_percent: mean(Outcome::placed_percent),
        policy,
        load: args.load.ratio(),
        nodes: trace.nodes(),
        gpus: trace.gpus(),
        pods: trace.pods(),
        seeds: outcomes.iter().map(seed).collect(),
    };
    if args.json { print_json(&summary) } else { print_text(&summary) }
}

fn in_process(args: &Args, trace: &Trace) -> anyhow::Result<(String, Vec<Outcome>)> {
    let (policy, seeds) = (args.policy.unwrap_or_default(), args.seeds.unwrap_or(DEFAULT_SEEDS));
    let count = |seed| Arrivals::new(trace, args.load, seed).map(|arrivals| arrivals.count());
    let bar = progress_bar((1..=seeds).map(count).sum::<Result<_, _>>().map_err(bad_input)?, "pods")?;
    let outcomes = openb::replay_seeds(trace, args.load, seeds, policy, || bar.inc(1)).map_err(bad_input)?;
    Ok((policy.to_string(), outcomes))
}

async fn through_broker(
    args: &Args,
    trace: &Trace,
    brokers: &Brokers,
) -> anyhow::Result<(String, Vec<Outcome>)> {
    let arrivals = Arrivals::new(trace, args.load, 1).map_err(bad_input)?;
    let broker = EmptyBroker::connect(&crate::args::connect::with_credentials(brokers)?).await?;
    let policy = printable(&broker.policy).into_owned();
    if let Some(asked) = args.policy.filter(|asked| asked.to_string() != policy) {
        return Err(bad_input(format!(
            "the broker places by {policy}, not {asked}; leave --policy out, or start it with `allot serve --policy {asked}`"
        )));
    }
    if args.seeds.is_some_and(|seeds| seeds > 1) {
        note("A live broker keeps its grants, so it gets seed 1 alone.");
    }
    let bar = progress_bar(arrivals.count(), "pods")?;
    let outcome = openb::replay_live(broker, &arrivals, || bar.inc(1)).await?;
    drop(bar);
    note(format_args!(
        "The broker keeps the {} nodes and their {} grants: see `allot status --broker {brokers}`. \
         Their heartbeats stop here, so it will show them as suspect.",
        trace.nodes(),
        outcome.pods_placed
    ));
    Ok((policy, vec![outcome]))
}

fn seed(outcome: &Outcome) -> Seed {
    Seed {
        seed: outcome.seed,
        gpu_allocation_percent: outcome.gpu_allocation_percent(),
        placed_percent: outcome.placed_percent(),
        pods_offered: outcome.pods_offered,
        pods_placed: outcome.pods_placed,
        gpu_millis_granted: outcome.gpu_millis_granted,
    }
}

fn print_text(summary: &Summary) -> anyhow::Result<()> {
    let Summary { nodes, gpus, pods, load, policy, .. } = summary;
    print_line(format!(
        "{nodes} nodes, {gpus} GPUs, {pods} pods in the list, load {load}, policy {policy}\n"
    ))?;
    print_line("SEED  GPUS ALLOCATED  PODS PLACED")?;
    let row =
        |name: &str, gpus: f64, pods: f64| print_line(format!("{name:<4}  {gpus:>13.2}%  {pods:>10.2}%"));
    for seed in &summary.seeds {
        row(&seed.seed.to_string(), seed.gpu_allocation_percent, seed.placed_percent)?;
    }
    row("mean", summary.gpu_allocation_percent, summary.placed_percent)
}
