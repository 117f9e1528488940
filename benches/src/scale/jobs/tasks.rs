//! Real tasks on a real agent. `driver/hyperqueue.py` takes the same steps with HyperQueue.

use std::time::{Duration, Instant};

use allotment_client::{Client, NodeFilter, Submission, pb::DependencyKind};
use allotment_resources::text::parse_duration;
use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, getuid, kill_process};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::sleep;

use super::{submit, wait_for_success};
use crate::scale::cluster::BrokerUnderTest;
use crate::scale::commands::{allot, until};
use crate::scale::latencies::percentile_ms;

/// Far longer than any array here takes. A task that fails writes nothing, so only this ends the wait.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    /// How many tasks run at once
    #[arg(long, default_value_t = 2)]
    slots: u32,
    /// In the array
    #[arg(long, default_value_t = 3_000, value_parser = clap::value_parser!(u32).range(1..))]
    tasks: u32,
    /// How many single tasks are timed
    #[arg(long, default_value_t = 20)]
    samples: usize,
    /// How long the cluster is idle before each
    #[arg(long, default_value = "100ms", value_parser = parse_duration)]
    pause: Duration,
}

pub async fn run(Args { place, slots, tasks, samples, pause }: Args) -> Result<Value> {
    let broker = place.start(None).await?;
    let client = Client::new(broker.brokers.clone());
    let mut agent = allot(&place.allot, &broker, "agent");
    // No peer confines its tasks.
    agent.args(["--name=bench", "--gpus=0", "--confine=off", "--run-jobs", &format!("--cpus={slots}")]);
    agent.args(getuid().is_root().then_some("--allow-root-jobs"));
    let mut agent =
        agent.arg("--state-dir").arg(broker.directory().join("agent")).kill_on_drop(true).spawn()?;
    until("the agent to join", async || Ok(!client.nodes(&NodeFilter::new()).await?.is_empty())).await?;

    let path = std::path::absolute(broker.directory().join("fifo"))?;
    mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
    // Being a writer too, it sees no end of file between tasks.
    let mut fifo = pipe::OpenOptions::new().read_write(true).open_receiver(&path)?;
    let writer = Submission::command(["/bin/sh", "-c", r#"echo > "$0""#, &path.to_string_lossy()]);

    let mut times = Vec::new();
    for _ in 0..=samples {
        sleep(pause).await;
        let start = Instant::now();
        let id = submit(&client, &writer).await?;
        written(&mut fifo).await?;
        times.push(start.elapsed());
        wait_for_success(&client, id).await?;
    }

    let array = Submission::command(["/bin/true"]).array(1..=tasks, 1);
    sleep(pause).await;
    let start = Instant::now();
    let id = submit(&client, &array).await?;
    let last = submit(&client, &writer.after(id, DependencyKind::Success)).await?;
    written(&mut fifo).await?;
    let elapsed = start.elapsed();
    wait_for_success(&client, id).await?;
    wait_for_success(&client, last).await?;

    // Unlike SIGKILL, this lets it end its own helper processes.
    let pid = agent.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("the agent has ended")?;
    kill_process(pid, Signal::TERM)?;
    agent.wait().await?;
    broker.stop().await?;
    Ok(json!({
        "tasks": tasks,
        "tasks_per_second": f64::from(tasks) / elapsed.as_secs_f64(),
        // The first has only warmed the cluster up.
        "one_task_p50_ms": percentile_ms(&mut times[1..], 50, "a single task")?,
    }))
}

async fn written(fifo: &mut pipe::Receiver) -> Result<()> {
    let Ok(byte) = tokio::time::timeout(PATIENCE, fifo.read_u8()).await else {
        bail!("no task wrote to the FIFO in {PATIENCE:?}")
    };
    Ok(byte.map(drop)?)
}
