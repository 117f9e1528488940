//! A broker with made-up nodes, which start no process and report that each task has succeeded.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use allotment_api::pb::{self, runner_service_client::RunnerServiceClient};
use allotment_client::{Client, Submission};
use allotment_sim::bench::{OwnBroker, fleet};
use allotment_sim::live::Heartbeats;
use anyhow::{Context, Result, ensure};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use crate::scale::cluster::{BrokerUnderTest, endpoint};

/// The broker allows 4,096. Each stream has a connection of its own.
const NODES_PER_STREAM: usize = 1000;
/// An agent must speak every few seconds.
const RENEWAL_PERIOD: Duration = Duration::from_secs(2);
/// Of the agent that all of these nodes share.
const INSTANCE: &str = "bench";
/// With 50 bytes in each, the environment is about that of a login shell.
const VARIABLES: usize = 40;

pub struct MadeUpCluster {
    pub process: OwnBroker,
    pub client: Client,
    heartbeats: Heartbeats,
    streams: JoinSet<Result<Infallible>>,
    endings_allowed: CancellationToken,
    started: Arc<AtomicU64>,
}

impl MadeUpCluster {
    /// Its tasks go on running until [`Self::allow_endings`].
    pub async fn start(place: &BrokerUnderTest, nodes: usize, cpus: i32) -> Result<Self> {
        ensure!(nodes > 0, "--nodes must be at least 1");
        let process = place.start(None).await?;
        let endpoint = endpoint(&process);
        let nodes: Vec<_> = (0..nodes).map(|number| node(number, cpus)).collect();
        let heartbeats = Heartbeats::start(endpoint.connect().await?, &nodes).await?;
        let (mut streams, endings_allowed, started) =
            (JoinSet::new(), CancellationToken::new(), Arc::default());
        for some in nodes.chunks(NODES_PER_STREAM) {
            let (requests, outgoing) = mpsc::unbounded_channel();
            let nodes = some.iter().map(|node| node.name.clone()).collect();
            requests.send(pb::RunJobsRequest {
                nodes,
                instance: INSTANCE.to_owned(),
                ..Default::default()
            })?;
            let (opened, mut broker) = (Instant::now(), RunnerServiceClient::new(endpoint.connect().await?));
            let mut responses = broker.run_jobs(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
            responses.message().await?.context("the broker closed a stream of jobs at once")?;
            let runner = Runner { requests, responses, opened, started: Arc::clone(&started) };
            streams.spawn(runner.run(endings_allowed.clone()));
        }
        let client = Client::new(process.brokers.clone());
        Ok(Self { process, client, heartbeats, streams, endings_allowed, started })
    }

    /// From now on, a task ends as soon as its node hears of it.
    pub fn allow_endings(&self) {
        self.endings_allowed.cancel();
    }

    /// How many tasks the nodes have been told to start.
    pub fn started(&self) -> u64 {
        self.started.load(Ordering::Relaxed)
    }

    /// Fails as soon as a stream does, since `work` might then wait for ever.
    pub async fn during<T>(&mut self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        tokio::select! {
            result = work(&self.client) => result,
            Some(ended) = self.streams.join_next() => match ended?? {},
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        self.streams.shutdown().await;
        self.heartbeats.stop().await?;
        Ok(self.process.stop().await?)
    }
}

/// A task of one CPU. Its environment is made up, so that the figures do not depend on the caller's.
pub fn task() -> Submission {
    let mut task = Submission::command(["/bin/true"]).directory("/");
    task.work().environment =
        allotment_api::jobs::environment((0..VARIABLES).map(|at| format!("VARIABLE_{at:02}={at:038}")));
    task
}

fn node(number: usize, cpus: i32) -> pb::NodeCapacity {
    let mut node = fleet::node(number);
    node.labels.extend([("jobs.user", "*"), ("jobs.root", "yes")].map(|(key, it)| (key.into(), it.into())));
    let [id, boot_id] = rand::random::<[u128; 2]>().map(|random| format!("{random:032x}"));
    let (instance, host) = (INSTANCE.to_owned(), node.name.clone());
    let agent = Some(pb::AgentIdentity { id, boot_id, instance, host, pid_namespace: 1 });
    pb::NodeCapacity { cpu_cores: cpus, gpus: Vec::new(), gpu_sharing: None, agent, ..node }
}

/// One `RunJobs` stream.
struct Runner {
    requests: mpsc::UnboundedSender<pb::RunJobsRequest>,
    responses: Streaming<pb::RunJobsResponse>,
    opened: Instant,
    started: Arc<AtomicU64>,
}

impl Runner {
    async fn run(mut self, endings_allowed: CancellationToken) -> Result<Infallible> {
        let (mut ended, mut renewals) = (Vec::new(), tokio::time::interval(RENEWAL_PERIOD));
        loop {
            tokio::select! {
                response = self.responses.message() => {
                    let orders = response?.context("the broker closed a stream of jobs")?.orders;
                    let starts = orders.iter().filter(|order| !order.work.is_empty()).count();
                    self.started.fetch_add(starts as u64, Ordering::Relaxed);
                    ended.extend(orders.into_iter().filter_map(ending));
                }
                () = endings_allowed.cancelled(), if !ended.is_empty() => {
                    self.send(std::mem::take(&mut ended), false);
                }
                _ = renewals.tick() => self.send(Vec::new(), true),
            }
        }
    }

    fn send(&self, vacated: Vec<pb::NodeAllocation>, renew: bool) {
        let clock_ms = self.opened.elapsed().as_millis() as i64;
        // If the stream is gone, its responses say why.
        _ = self.requests.send(pb::RunJobsRequest { vacated, clock_ms, renew, ..Default::default() });
    }
}

/// The report that answers an order to start or to stop.
fn ending(order: pb::Order) -> Option<pb::NodeAllocation> {
    let ending = if order.deadlines?.stop() != pb::Stop::Unspecified {
        pb::Ending { state: pb::JobState::Cancelled.into(), ..Default::default() }
    } else if order.work.is_empty() {
        return None;
    } else {
        // Real tasks differ, so the broker must not get to store one ending for them all.
        pb::Ending {
            state: pb::JobState::Succeeded.into(),
            exit_code: Some(0),
            took_ms: rand::random_range(1..60_000),
            cpu_time_ms: rand::random_range(1..60_000),
            peak_memory_bytes: rand::random_range(1 << 25..1 << 32),
            ..Default::default()
        }
    };
    Some(pb::NodeAllocation { node: order.node, allocation_id: order.allocation_id, ending: Some(ending) })
}
