//! Many agents, each on its own connection, that all lose their broker at once.
//!
//! A real agent needs threads and a state directory, so these only keep to its timing, which is that of
//! `heartbeat.rs` and `usage/link.rs` in `crates/agent`.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use allotment_api::pb::{self, EventType, agent_service_client::AgentServiceClient};
use allotment_api::pb::{event::Subject, operator_service_client::OperatorServiceClient};
use allotment_client::{Channel, Endpoint};
use allotment_resources::text::parse_duration;
use allotment_sim::bench::fleet;
use anyhow::{Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::cluster::{BrokerUnderTest, endpoint};
use super::usage::Usage;

/// These four are the real agent's.
const PATIENCE: Duration = Duration::from_secs(2);
const LONG_PATIENCE: Duration = Duration::from_secs(6);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(1500);

/// The default `lost_after`. An agent that is not heard within it counts as lost.
const LOST_AFTER: Duration = Duration::from_secs(120);
/// The default period of a heartbeat, which is time for work that the arrivals left behind.
const SETTLING: Duration = Duration::from_secs(5);
/// Files that the generator has open beside its agents' connections.
const SPARE_FILES: u64 = 64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 10_000)]
    count: usize,
    /// Over which the broker's CPU is measured
    #[arg(long, default_value = "15s", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, count, duration }: Args) -> Result<Value> {
    let (maximum, needed) = (getrlimit(Resource::Nofile).maximum, count as u64 + SPARE_FILES);
    ensure!(maximum.is_none_or(|files| files >= needed), "raise `ulimit -Hn` to {needed}, or lower --count");

    let mut process = place.start(None).await?;
    let (endpoint, (accepted, mut arrivals)) = (endpoint(&process), mpsc::unbounded_channel());
    let mut agents = JoinSet::new();
    for number in 0..count {
        agents.spawn(Agent::new(number, endpoint.clone(), accepted.clone()).run());
    }
    let absent = wait_for_all(&mut arrivals, count, Instant::now()).await;
    ensure!(absent == 0, "{absent} agents did not join");

    let killed = Instant::now();
    process.crash_and_restart().await?;
    let absent = wait_for_all(&mut arrivals, count, killed).await;
    let reconnect = killed.elapsed();

    sleep(SETTLING).await;
    let usage = Usage::of(&process)?;
    let (start, before) = (Instant::now(), usage.cpu_time()?);
    sleep(duration).await;
    let core = (usage.cpu_time()? - before).div_duration_f64(start.elapsed());
    let report = json!({
        "count": count,
        "lost": nodes_with(EventType::NodeLost, &endpoint).await?.max(absent),
        "suspect": nodes_with(EventType::NodeSuspect, &endpoint).await?,
        "reconnect_seconds": reconnect.as_secs_f64(),
        "later_reconnections": arrivals.len(),
        "steady_core_percent": 100.0 * core,
        "resident_bytes": usage.resident_bytes()?,
    });
    agents.shutdown().await;
    process.stop().await?;
    Ok(report)
}

/// An agent's number, and when it began to make a connection on which it has been accepted.
type Arrival = (usize, Instant);

/// Waits until each agent is accepted on a connection made after `since`, and counts those that never are.
async fn wait_for_all(
    arrivals: &mut mpsc::UnboundedReceiver<Arrival>,
    count: usize,
    since: Instant,
) -> usize {
    let mut absent: HashSet<_> = (0..count).collect();
    while !absent.is_empty()
        && let Ok(Some((number, connecting))) = timeout_at((since + LOST_AFTER).into(), arrivals.recv()).await
    {
        if connecting >= since {
            absent.remove(&number);
        }
    }
    absent.len()
}

/// How many nodes have had such an event, in the broker's whole history.
async fn nodes_with(event: EventType, endpoint: &Endpoint) -> Result<usize> {
    let request =
        pb::WatchRequest { from_seq: 1, no_follow: true, types: vec![event.into()], ..Default::default() };
    let mut history = OperatorServiceClient::new(endpoint.connect_lazy()).watch(request).await?.into_inner();
    let mut names = HashSet::new();
    while let Some(response) = history.message().await? {
        for event in response.events {
            let Some(Subject::Node(node)) = event.subject else { bail!("event {} names no node", event.seq) };
            names.insert(node.name);
        }
    }
    Ok(names.len())
}

struct Agent {
    number: usize,
    beat: pb::HeartbeatRequest,
    endpoint: Endpoint,
    accepted: mpsc::UnboundedSender<Arrival>,
    /// Whether the current stream has had an answer.
    answered: bool,
}

impl Agent {
    fn new(number: usize, endpoint: Endpoint, accepted: mpsc::UnboundedSender<Arrival>) -> Self {
        let node = fleet::node(number);
        let [id, boot_id, instance] = rand::random::<[u128; 3]>().map(|random| format!("{random:032x}"));
        let agent =
            Some(pb::AgentIdentity { id, boot_id, instance, host: node.name.clone(), pid_namespace: 1 });
        let (nodes, version) =
            (vec![pb::NodeCapacity { agent, ..node }], env!("CARGO_PKG_VERSION").to_owned());
        let beat = pb::HeartbeatRequest { nodes, version, ..Default::default() };
        Self { number, beat, endpoint, accepted, answered: false }
    }

    async fn run(mut self) -> Infallible {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times()
            .with_jitter();
        let (mut pauses, mut patience) = (backoff.build(), PATIENCE);
        loop {
            let None = self.converse(patience).await;
            patience = LONG_PATIENCE;
            if std::mem::take(&mut self.answered) {
                (pauses, patience) = (backoff.build(), PATIENCE);
            }
            sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// Beats on one connection until anything fails.
    async fn converse(&mut self, patience: Duration) -> Option<Infallible> {
        let connecting = Instant::now();
        let mut broker =
            AgentServiceClient::new(timeout(patience, self.endpoint.connect()).await.ok()?.ok()?);
        let ((beats, outgoing), mut sent) = (mpsc::channel(1), Instant::now());
        beats.try_send(self.beat.clone()).ok()?;
        let first = async {
            let mut answers = broker.heartbeat(ReceiverStream::new(outgoing)).await.ok()?.into_inner();
            next_period(&mut answers).await.map(|period| (answers, period))
        };
        let (mut answers, mut period) = timeout(patience, first).await.ok()??;
        self.answered = true;
        self.accepted.send((self.number, connecting)).ok()?;
        let beating = async {
            loop {
                let due = sent + period.mul_f64(rand::random_range(0.9..1.0));
                tokio::select! {
                    _ = answers.message() => return None,
                    () = sleep_until(due.into()) => {}
                }
                sent = Instant::now();
                beats.try_send(self.beat.clone()).ok()?;
                period = timeout(period.max(PATIENCE), next_period(&mut answers)).await.ok()??;
            }
        };
        tokio::select! {
            ended = beating => ended,
            ended = self.report_usage(broker) => ended,
        }
    }

    /// As a node with no grants does.
    async fn report_usage(&self, mut broker: AgentServiceClient<Channel>) -> Option<Infallible> {
        let node = &self.beat.nodes[0];
        let instance = node.agent.as_ref()?.instance.clone();
        let report = pb::ProfileRequest { node: node.name.clone(), instance, ..Default::default() };
        let (reports, outgoing) = mpsc::channel(1);
        reports.try_send(report.clone()).ok()?;
        let mut orders = broker.profile(ReceiverStream::new(outgoing)).await.ok()?.into_inner();
        loop {
            let period = orders.message().await.ok()??.report_period_ms;
            sleep(Duration::from_millis(period.unsigned_abs())).await;
            reports.try_send(report.clone()).ok()?;
        }
    }
}

/// The period that the next answer asks for, if one comes and accepts the node.
async fn next_period(answers: &mut Streaming<pb::HeartbeatResponse>) -> Option<Duration> {
    let answer = answers.message().await.ok()??;
    answer.refusals.is_empty().then(|| Duration::from_millis(answer.period_ms.unsigned_abs()))
}
