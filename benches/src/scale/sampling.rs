//! What a real agent takes of a core while it samples many allocations, each an `allot run` with rules.

use std::process::Stdio;
use std::time::{Duration, Instant};

use allotment_api::pb::operator_service_client::OperatorServiceClient;
use allotment_api::pb::{self, launcher_service_client::LauncherServiceClient};
use allotment_client::Channel;
use allotment_resources::text::parse_duration;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::cluster::{BrokerUnderTest, endpoint};
use super::commands::{allot, until};
use super::usage::Usage;

/// The broker's default.
const SAMPLE_PERIOD: Duration = Duration::from_millis(500);
/// Wakes five times in each period, so that no sample finds it unchanged, which would be cheaper. It ends with
/// its input.
const WORK: &str = "while read -t 0.1 || [ $? -gt 128 ]; do :; done";
/// For an agent to meet every process, and to hear of every holder in a heartbeat.
const SETTLE: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 100)]
    allocations: usize,
    /// Sleeping processes that belong to no allocation
    #[arg(long, default_value_t = 300)]
    bystanders: usize,
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, allocations, bystanders, duration }: Args) -> Result<Value> {
    ensure!(allocations > 0, "--allocations must be at least 1");
    let broker = place.start(None).await?;
    let channel = endpoint(&broker).connect().await?;
    let start_agent = |flags: &[&str]| {
        let mut agent = allot(&place.allot, &broker, "agent");
        agent.args(["--name=bench", "--gpus=0", &format!("--cpus={allocations}")]).args(flags);
        agent.arg("--state-dir").arg(broker.directory().join("agent")).kill_on_drop(true).spawn()
    };
    let mut agent = start_agent(&[])?;
    until("the agent to join", async || {
        let nodes =
            OperatorServiceClient::new(channel.clone()).list_nodes(pb::ListNodesRequest::default()).await;
        Ok(!nodes?.into_inner().nodes.is_empty())
    })
    .await?;

    let mut processes = Vec::new();
    for _ in 0..bystanders {
        processes.push(Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?);
    }
    for _ in 0..allocations {
        let mut run = allot(&place.allot, &broker, "run");
        run.args(["--rule=ProfilerReport", "--", "bash", "-c", WORK]);
        processes.push(run.stdin(Stdio::piped()).spawn()?);
    }
    until("every command to be measured", async || Ok(measured(&channel).await?.len() == allocations))
        .await?;
    sleep(SETTLE).await;

    let (before, start) = (samples(&channel).await?, Instant::now());
    let core_percent = core_percent(&agent, duration).await?;
    let (taken, due) =
        (samples(&channel).await? - before, start.elapsed().div_duration_f64(SAMPLE_PERIOD) as i64);
    ensure!(taken * 10 >= (due - 1) * 9 * allocations as i64, "only {taken} samples came in {due} periods");
    let mut figures = json!({
        "allocations": allocations,
        "processes": procfs::process::all_processes()?.count(),
        "samples": taken,
        "core_percent": core_percent,
    });

    agent.kill().await?;
    let mut agent = start_agent(&["--no-sampling"])?;
    sleep(SETTLE).await;
    figures["unsampled_core_percent"] = self::core_percent(&agent, duration).await?.into();
    ensure!(agent.try_wait()?.is_none(), "the second agent has ended");
    for mut process in processes {
        // Waiting closes its input.
        process.wait().await?;
    }
    agent.kill().await?;
    broker.stop().await?;
    Ok(figures)
}

/// The allocations in which a process has been seen.
async fn measured(channel: &Channel) -> Result<Vec<String>> {
    let (mut request, mut ids) = (pb::ListAllocationsRequest::default(), Vec::new());
    loop {
        let page =
            OperatorServiceClient::new(channel.clone()).list_allocations(request.clone()).await?.into_inner();
        let seen =
            page.allocations.into_iter().filter(|it| it.used.is_some_and(|used| used.memory_bytes() > 0));
        ids.extend(seen.map(|allocation| allocation.id));
        if page.next_page_token.is_empty() {
            return Ok(ids);
        }
        request.page_token = page.next_page_token;
    }
}

async fn samples(channel: &Channel) -> Result<i64> {
    let mut samples = 0;
    for id in measured(channel).await? {
        let request = pb::GetReportRequest { id, with_files: false };
        samples +=
            LauncherServiceClient::new(channel.clone()).get_report(request).await?.into_inner().samples;
    }
    Ok(samples)
}

async fn core_percent(agent: &Child, duration: Duration) -> Result<f64> {
    let usage = Usage::of_process(agent.id().context("the agent has ended")?)?;
    let (before, start) = (usage.cpu_time()?, Instant::now());
    sleep(duration).await;
    Ok(100.0 * (usage.cpu_time()? - before).div_duration_f64(start.elapsed()))
}
