//! `allot simulate`: replays a trace through the real ledger.

mod openb;
mod swf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    trace: Kind,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// Pack the pods of Alibaba's GPU trace onto its nodes
    ///
    /// Each seed shuffles the pods, then drops or repeats random ones until their GPU demand reaches the
    /// load. Each pod is offered once and none leaves. The result is the share of the GPUs that is granted.
    /// Equal input gives equal output.
    ///
    /// The lists are in cluster-trace-gpu-v2023 of https://github.com/alibaba/clusterdata. A file may have
    /// 64 MiB, and 100,000 nodes with 1,000,000 GPUs in all, or 1,000,000 pods.
    #[command(after_help = "Examples:
  allot simulate openb --nodes openb_node_list_gpu_node.csv --pods openb_pod_list_default.csv
  allot simulate openb --nodes nodes.csv --pods pods.csv --policy best-fit --seeds 3 --json
  allot simulate openb --nodes nodes.csv --pods pods.csv --broker 127.0.0.1:7411")]
    Openb(openb::Args),
    /// Replay a log in the Standard Workload Format through the queue
    ///
    /// The jobs arrive, wait and run on virtual time, on one node with all of the log's processors. The
    /// policy sees each job's requested time, and its run time only once it has ended. The result is how
    /// long they wait. Equal input gives equal output.
    ///
    /// The Parallel Workloads Archive has such logs: https://www.cs.huji.ac.il/labs/parallel/workload/. One
    /// may have 512 MiB when unpacked, and 5,000,000 jobs.
    #[command(after_help = "Examples:
  allot simulate swf KTH-SP2.swf.gz --plot waits.svg
  allot simulate swf KTH-SP2.swf --policy easy --json
  allot simulate swf NASA-iPSC-1993-3.1-cln.swf --assume-walltime 3x")]
    Swf(swf::Args),
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match args.trace {
        Kind::Openb(args) => openb::run(args).await,
        Kind::Swf(args) => swf::run(&args),
    }
}

/// It draws on standard error, and only if that is a terminal.
fn progress_bar(steps: usize, noun: &str) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template(
        &["{wide_bar} {human_pos}/{human_len} ", noun, ", {eta} left"].concat(),
    )?;
    Ok(ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}
