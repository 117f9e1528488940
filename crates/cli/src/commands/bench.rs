//! `allot bench`: measures durable grant-and-release cycles against a real broker.

use std::{path::PathBuf, time::Duration};

use allotment_client::Brokers;
use allotment_resources::text::{format_duration, format_size, parse_duration};
use allotment_sim::bench::queue::{self, QueueReport, Waiting};
use allotment_sim::bench::{self, Flags, Options, OwnBroker, Phase, Report, Target};
use anyhow::Context;
use serde::Serialize;

use crate::args::connect;
use crate::exit::bad_input;
use crate::print::output::{note, print_json, print_line};

/// Its fleet and grants take about a gibibyte, between the bench and the broker.
const MAX_NODES: i64 = 100_000;
/// Sixteen times the default. More only lengthens the queue.
const MAX_CONCURRENCY: i64 = 65_536;
/// Far above what one broker decides in a second.
const MAX_RATE: i64 = 10_000_000;
/// Long enough for a soak test.
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);
/// Enough that the broker decides one large batch while another syncs.
const STREAM_CONCURRENCY: u32 = 4096;
/// Unary calls are bound by their own cost well before this many.
const UNARY_CONCURRENCY: u32 = 256;
/// Leaves room to swing below a broker's default `max_waiting`.
const MAX_WAITING: i64 = 200_000;
/// The waiting requests have no streams that keep their places. This outlasts the longest run.
const PATIENT_BROKER: Flags = &["--wait-grace", "8d"];
/// The share of `--rate` that a broker which keeps up answers, with the last calls still under way.
const RATE_REACHED: f64 = 0.9;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot bench
  allot bench --nodes 100000 --duration 30s --json
  allot bench --mode unary --concurrency 1    # the latency of one grant
  allot bench --rate 20000                    # latency under a steady load
  allot bench --waiting 100000                # through a long queue")]
pub struct Args {
    /// How many made-up nodes to register, at most 100000. They are kept about 70% full
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=MAX_NODES))]
    nodes: u32,
    /// How calls travel
    #[arg(long, value_enum, default_value_t = Mode::Stream, ignore_case = true)]
    mode: Mode,
    /// The most calls in flight, up to 65536. A cluster of few grants has fewer [default: 4096 on the
    /// stream, 256 unary]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_CONCURRENCY))]
    concurrency: Option<u32>,
    /// How long to measure, at most 7d
    #[arg(long, value_name = "D", default_value = "10s", value_parser = duration)]
    duration: Duration,
    /// Start N cycles a second, however the broker keeps up. Latency then includes the wait to be sent
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_RATE))]
    rate: Option<u32>,
    /// Make no two requests alike: each has its own sizes, selector and tag, and one of 10000 tenants
    #[arg(long, conflicts_with = "waiting")]
    unlike: bool,
    /// Keep N requests waiting, at most 200000
    #[arg(long, value_name = "N", conflicts_with = "broker", value_parser = clap::value_parser!(u32).range(1..=MAX_WAITING))]
    waiting: Option<u32>,
    /// What becomes of the waiting requests
    #[arg(long, value_enum, default_value_t = Service::Served, ignore_case = true, requires = "waiting")]
    queue: Service,
    /// Measure this broker, which must have no nodes, instead of starting one. ALLOT_BROKER is not read
    #[arg(long, value_name = "ADDR")]
    broker: Option<Brokers>,
    /// Where to make the broker's temporary directory, and so which disk to measure [default: the
    /// system's temporary directory, or /var/tmp if that is in memory]
    #[arg(long, value_name = "DIR", conflicts_with = "broker")]
    data_dir: Option<PathBuf>,
    /// Secure the broker that it starts, with TLS and a token
    #[arg(long, conflicts_with = "broker")]
    tls: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// One thread then keeps up, and more would take turns from the broker to hand each message over.
    pub fn is_one_stream(&self) -> bool {
        matches!(self.mode, Mode::Stream)
    }
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// One pipelined stream, with many calls to a message
    Stream,
    /// A gRPC call for each grant and each release
    Unary,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Service {
    /// The cluster is full. Releases start waiting requests, which are collected and replaced
    Served,
    /// They wait for a node that stays taken, while others are granted and released past them
    Blocked,
}

#[derive(Serialize)]
struct Summary {
    cycles: u64,
    cycles_per_second: f64,
    rejected: u64,
    grant_p50_ms: f64,
    grant_p99_ms: f64,
    grant_max_ms: f64,
    seconds: f64,
    cpu_fill_percent: f64,
    gpu_fill_percent: f64,
    live_allocations: usize,
    broker_resident_bytes: Option<u64>,
    nodes: usize,
    mode: Mode,
    concurrency: usize,
    rate: Option<u32>,
    policy: String,
    tls: bool,
    queue: Option<QueueReport>,
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() || duration > MAX_DURATION {
        return Err(format!("it must be above zero and at most {}", format_duration(MAX_DURATION)));
    }
    Ok(duration)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let service = match args.queue {
        Service::Served => queue::Service::Served,
        Service::Blocked => queue::Service::Blocked,
    };
    let waiting = args.waiting.map(|count| Waiting { count: count as usize, service });
    let is_served = waiting.is_some_and(|it| it.service == queue::Service::Served);
    if is_served && (args.rate.is_some() || matches!(args.mode, Mode::Unary)) {
        return Err(bad_input(
            "a served queue is measured on the stream, as fast as it goes; add --queue blocked, or leave out \
             --rate and --mode unary",
        ));
    }
    let (mode, concurrency) = match args.mode {
        Mode::Stream => (bench::Mode::Stream, STREAM_CONCURRENCY),
        Mode::Unary => (bench::Mode::Unary, UNARY_CONCURRENCY),
    };
    let concurrency = args.concurrency.unwrap_or(concurrency) as usize;
    let options = Options {
        unlike: args.unlike,
        nodes: args.nodes as usize,
        mode,
        concurrency,
        duration: args.duration,
        rate: args.rate,
        waiting,
    };
    let interrupt = crate::process::signals::shutdown()?;
    let announce = |phase| match phase {
        Phase::Registering => {
            note(format_args!("Registering {}…", crate::print::human::plural(options.nodes, "node")))
        }
        Phase::Filling if let Some(count) = args.waiting => {
            note(format_args!("Filling them, and a queue of {count}…"))
        }
        Phase::Filling => note("Filling them to 70%…"),
        Phase::Measuring => note(format_args!("Measuring for {}…", format_duration(options.duration))),
        Phase::Checking => note("Checking that the ledger balances…"),
    };
    let report = if let Some(brokers) = &args.broker {
        bench::run(&options, Target::Other(&connect::with_credentials(brokers)?), &interrupt, announce)
            .await?
    } else {
        let broker =
            start_broker(args.data_dir, args.tls, if waiting.is_some() { PATIENT_BROKER } else { &[] })
                .await?;
        let report = bench::run(&options, Target::Own(&broker), &interrupt, announce).await;
        let stopped = broker.stop().await.context("cannot remove the bench's broker and its directory");
        report.map_err(Into::into).and_then(|report| stopped.map(|()| report))?
    };
    let summary = summarise(report, &options, args.mode, args.tls);
    let answered = (summary.cycles + summary.rejected) as f64 / summary.seconds;
    if let Some(rate) = args.rate.filter(|&rate| answered < RATE_REACHED * f64::from(rate)) {
        note(format_args!(
            "warning: --rate {rate} was not reached, so the latencies are mostly the wait to be sent"
        ));
    }
    if args.json { print_json(&summary) } else { print_text(&summary) }
}

async fn start_broker(parent: Option<PathBuf>, tls: bool, flags: Flags) -> anyhow::Result<OwnBroker> {
    let program = std::env::current_exe().context("cannot find this program, to start a broker")?;
    let parent = parent.unwrap_or_else(OwnBroker::default_parent);
    let started = if tls {
        OwnBroker::start_secured(&program, &parent, flags).await
    } else {
        OwnBroker::start(&program, &parent, flags).await
    };
    let broker = match started {
        Err(error @ bench::SpawnError::Directory { .. }) => return Err(bad_input(error)),
        started => started?,
    };
    if broker.is_in_memory() {
        note(
            "warning: the broker's directory is in memory (tmpfs), where a sync costs nothing, so these \
             cycles are not durable; choose a disk with --data-dir",
        );
    }
    Ok(broker)
}

fn summarise(report: Report, options: &Options, mode: Mode, tls: bool) -> Summary {
    let millis = |latency: Duration| latency.as_micros() as f64 / 1000.0;
    Summary {
        cycles: report.cycles,
        cycles_per_second: report.cycles as f64 / report.elapsed.as_secs_f64(),
        rejected: report.rejected,
        grant_p50_ms: millis(report.grant_p50),
        grant_p99_ms: millis(report.grant_p99),
        grant_max_ms: millis(report.grant_max),
        seconds: report.elapsed.as_secs_f64(),
        cpu_fill_percent: report.cpu_fill_percent,
        gpu_fill_percent: report.gpu_fill_percent,
        live_allocations: report.live_allocations,
        broker_resident_bytes: report.broker_resident_bytes,
        nodes: options.nodes,
        mode,
        concurrency: options.concurrency,
        rate: options.rate,
        policy: report.policy,
        tls,
        queue: report.queue,
    }
}

fn print_text(summary: &Summary) -> anyhow::Result<()> {
    let Summary { cycles, cycles_per_second, seconds, rejected, nodes, live_allocations, .. } = summary;
    let Summary { grant_p50_ms, grant_p99_ms, grant_max_ms, cpu_fill_percent, gpu_fill_percent, .. } =
        summary;
    print_line(format!(
        "Cycles    {cycles_per_second:.0} a second ({cycles} in {seconds:.1} s), each a grant and a release\n\
         Grant     p50 {grant_p50_ms:.2} ms, p99 {grant_p99_ms:.2} ms, longest {grant_max_ms:.2} ms\n\
         Rejected  {rejected}\n\
         Cluster   {nodes} nodes, {live_allocations} live allocations\n\
         Fill      {cpu_fill_percent:.0}% of the CPUs, {gpu_fill_percent:.0}% of the GPUs\n\
         Ledger    balances"
    ))?;
    if let Some(QueueReport { mean_waiting, min_waiting, max_waiting, started, .. }) = summary.queue {
        print_line(format!(
            "Queue     {mean_waiting:.0} waiting ({min_waiting} to {max_waiting}); {started} of the grants had waited"
        ))?;
    }
    match summary.broker_resident_bytes {
        Some(bytes) => print_line(format!("Broker    {} resident", format_size(bytes))),
        None => Ok(()),
    }
}
