//! `allot simulate swf`: replays a log of jobs through the ledger's queue.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allotment_input::shown;
use allotment_ledger::QueuePolicy;
use allotment_resources::text::{clip, format_duration};
use allotment_sim::swf::{self, Assumed, Dropped, Figures, Log, MAX_PROCESSORS, Reading, Waits};
use serde::Serialize;

use super::progress_bar;
use crate::exit::bad_input;
use crate::print::human::plural;
use crate::print::output::{note, print_json, print_line};

/// Of a file's name, so that the plot's caption fits.
const CAPTION_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// The log, plain or gzipped, or - for standard input
    file: PathBuf,
    /// The order of the queue: short, easy or fifo
    #[arg(long, value_name = "NAME", default_value_t)]
    policy: QueuePolicy,
    /// For jobs with no requested time: a multiple of their run time, such as 3x, or a duration, such as 24h
    #[arg(long, value_name = "Nx|D")]
    assume_walltime: Option<Assumed>,
    /// The size of the machine [default: the log's MaxProcs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_PROCESSORS))]
    processors: Option<u64>,
    /// Plot the waits by job size
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary {
    policy: &'static str,
    processors: u64,
    dropped_jobs: usize,
    dropped: Dropped,
    assumed_walltimes: usize,
    cut_to_walltime: usize,
    #[serde(flatten)]
    figures: Figures,
}

/// The ending also keeps a slip from overwriting the log.
fn svg_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = Path::new(text).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("svg"));
    is_svg.then(|| text.into()).ok_or("the plot is SVG, so its name must end in .svg")
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let started = Instant::now();
    let reading = Reading { processors: args.processors, assumed: args.assume_walltime };
    let is_piped = args.file == Path::new("-");
    let name = if is_piped { Path::new("standard input") } else { &args.file };
    let log = if is_piped {
        Log::read(std::io::stdin().lock(), name, reading)
    } else {
        let file = File::open(name)
            .map_err(|error| bad_input(format!("{}: cannot be read: {error}", shown(name))))?;
        Log::read(file, name, reading)
    };
    let log = log.map_err(bad_input)?;
    if let count @ 1.. = log.dropped.no_requested_time {
        note(format_args!(
            "Dropped {} with no requested time; --assume-walltime keeps such jobs.",
            plural(count, "job")
        ));
    }
    if let Some(first) = &log.first_impossible {
        let jobs = plural(log.dropped.impossible_value, "job");
        note(format_args!("Dropped {jobs} with an impossible value; {first}."));
    }
    let bar = progress_bar(log.jobs(), "jobs")?;
    let figures = swf::replay(&log, args.policy, || bar.inc(1));
    drop(bar);
    // The speed differs from run to run, so it stays out of the results.
    note(format_args!("Replayed {} in {:.2} s.", plural(log.jobs(), "job"), started.elapsed().as_secs_f64()));

    let summary = Summary {
        policy: args.policy.name(),
        processors: log.processors,
        dropped_jobs: log.dropped.total(),
        dropped: log.dropped,
        assumed_walltimes: log.assumed,
        cut_to_walltime: log.cut,
        figures,
    };
    // The figures are printed even if the plot cannot be written, and the other way round.
    let plotted = args.plot.as_deref().map_or(Ok(()), |path| write_plot(path, name, &summary));
    if args.json { print_json(&summary) } else { print_text(&summary) }?;
    plotted
}

fn write_plot(path: &Path, log: &Path, summary: &Summary) -> anyhow::Result<()> {
    let name = clip(&shown(log.file_name().map_or(log, Path::new)), CAPTION_CHARS);
    let svg = swf::plot(&summary.figures, &format!("{name}, policy {}", summary.policy));
    fs::write(path, svg)
        .map_err(|error| bad_input(format!("cannot write the plot to {}: {error}", shown(path))))
}

fn print_text(summary: &Summary) -> anyhow::Result<()> {
    let Summary { policy, processors, figures: Figures { all, utilization_percent, by_size }, .. } = summary;
    print_line(format!(
        "{} on {}, policy {policy}, {utilization_percent:.1}% utilization",
        plural(all.jobs, "job"),
        plural(processors, "processor")
    ))?;
    print_line(match summary.dropped_jobs {
        0 => "Dropped no jobs".to_owned(),
        count => format!("Dropped {}: {}", plural(count, "job"), summary.dropped.why()),
    })?;
    for (count, what) in [
        (summary.assumed_walltimes, "Assumed a walltime for"),
        (summary.cut_to_walltime, "Cut the run time to the walltime for"),
    ] {
        if count > 0 {
            print_line(format!("{what} {}", plural(count, "job")))?;
        }
    }
    let width =
        by_size.iter().map(|class| class.label().chars().count()).fold("PROCESSORS".len(), usize::max);
    let line = |[size, jobs, slowdown, mean, longest]: [&str; 5]| {
        print_line(format!("{size:<width$}  {jobs:>7}  {slowdown:>21}  {mean:>12}  {longest:>12}"))
    };
    let row = |size: &str, waits: &Waits| {
        let time = |seconds: f64| format_duration(Duration::from_secs(seconds.round() as u64));
        let (jobs, slowdown) = (waits.jobs.to_string(), format!("{:.2}", waits.mean_bounded_slowdown));
        line([size, &jobs, &slowdown, &time(waits.mean_wait_seconds), &time(waits.max_wait_seconds)])
    };
    print_line("")?;
    line(["PROCESSORS", "JOBS", "MEAN BOUNDED SLOWDOWN", "MEAN WAIT", "LONGEST WAIT"])?;
    by_size.iter().try_for_each(|class| row(&class.label(), &class.waits))?;
    row("all", all)
}
