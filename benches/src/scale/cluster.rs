//! A broker process that has the bench's fleet, and the books of what it has granted.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allotment_api::pb::{self, launcher_service_client::LauncherServiceClient};
use allotment_client::{Channel, Endpoint};
use allotment_sim::bench::books::{AnswerCounts, Books, Totals};
use allotment_sim::bench::{
    self, Flags, Log, Mode, OwnBroker, audit, fleet, transport::Transport, workload::Workload,
};
use allotment_sim::live::{EmptyBroker, Heartbeats};
use anyhow::{Result, ensure};

/// Which broker to measure, and on which disk.
#[derive(clap::Args)]
pub struct BrokerUnderTest {
    /// The `allot` binary
    #[arg(long, value_name = "PATH")]
    pub allot: PathBuf,
    /// Where to make the broker's temporary directory
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

impl BrokerUnderTest {
    pub async fn start(&self, log: Option<Log<'_>>) -> Result<OwnBroker> {
        Ok(warn_if_in_memory(OwnBroker::start_with_log(&self.allot, &self.data_dir, log).await?))
    }

    pub async fn start_with_flags(&self, flags: Flags) -> Result<OwnBroker> {
        Ok(warn_if_in_memory(OwnBroker::start(&self.allot, &self.data_dir, flags).await?))
    }
}

fn warn_if_in_memory(process: OwnBroker) -> OwnBroker {
    if process.is_in_memory() {
        eprintln!("warning: --data-dir is in memory, where a sync costs nothing");
    }
    process
}

pub fn endpoint(process: &OwnBroker) -> Endpoint {
    process.brokers.endpoints().swap_remove(0)
}

pub struct Cluster {
    pub process: OwnBroker,
    pub broker: EmptyBroker,
    pub nodes: Vec<pb::NodeCapacity>,
    pub heartbeats: Heartbeats,
    pub books: Books,
}

impl Cluster {
    /// Registers the fleet. The workload's leases outlast `duration`.
    pub async fn empty(process: OwnBroker, nodes: usize, duration: Duration) -> Result<Self> {
        ensure!(nodes > 0, "--nodes must be at least 1");
        let broker = EmptyBroker::connect(&process.brokers).await?;
        let workload = Workload::new(nodes, duration);
        let nodes: Vec<_> = (0..nodes).map(fleet::node).collect();
        let heartbeats = Heartbeats::start(broker.another_channel(), &nodes).await?;
        let books = Books::new(workload, Totals::of(broker.status().await?.capacity.as_ref()));
        Ok(Self { process, broker, nodes, heartbeats, books })
    }

    /// Makes it about 70% full too.
    pub async fn filled(process: OwnBroker, nodes: usize, duration: Duration) -> Result<Self> {
        let mut cluster = Self::empty(process, nodes, duration).await?;
        cluster.fill(Books::is_filled).await?;
        Ok(cluster)
    }

    pub async fn fill(&mut self, enough: impl Fn(&Books) -> bool) -> Result<()> {
        let mut stream = Transport::stream(&self.broker).await?;
        Ok(bench::fill(&mut stream, &mut self.books, self.nodes.len(), enough).await?)
    }

    /// Runs the bench's cycles on a stream, into a fresh tally, at `rate` or else at the peak rate.
    /// Returns the cycles a second.
    pub async fn cycle(&mut self, duration: Duration, rate: Option<u32>) -> Result<f64> {
        let arrivals = rate.map(|rate| (f64::from(rate) * duration.as_secs_f64()) as usize + 1);
        self.books.tally =
            AnswerCounts { timeline: arrivals.map(Vec::with_capacity), ..AnswerCounts::default() };
        let (nodes, concurrency) = (self.nodes.len(), bench::SETUP_WINDOW);
        let options = bench::Options {
            nodes,
            mode: Mode::Stream,
            concurrency,
            duration,
            rate,
            waiting: None,
            unlike: false,
        };
        let mut stream = Transport::stream(&self.broker).await?;
        let elapsed = bench::measure(&options, &mut stream, &mut self.books).await?;
        Ok(self.books.tally.granted.min(self.books.tally.released) as f64 / elapsed.as_secs_f64())
    }

    /// Fails unless the broker holds just what the books say.
    pub async fn audit(&self) -> Result<()> {
        Ok(audit::balances(&self.broker.status().await?, self.books.held, self.books.live.len())?)
    }

    /// Fails if the heartbeats had ended.
    pub async fn stop(self) -> Result<()> {
        self.heartbeats.stop().await?;
        Ok(self.process.stop().await?)
    }

    /// Times one unary request, and returns its rejection if it has one. A grant is released, untimed.
    pub async fn try_one(&self, request: pb::ResourceRequest) -> Result<(Duration, Option<pb::Rejection>)> {
        use pb::request_resources_response::Result::{Allocation, Rejection};
        let start = Instant::now();
        let response = ask(&self.broker.channel, request).await?;
        let took = start.elapsed();
        match response.result {
            Some(Allocation(allocation)) => {
                release(&self.broker.channel, allocation.id).await?;
                Ok((took, None))
            }
            Some(Rejection(rejection)) => Ok((took, Some(rejection))),
            _ => anyhow::bail!("the broker gave neither a grant nor a rejection"),
        }
    }
}

pub async fn ask(channel: &Channel, request: pb::ResourceRequest) -> Result<pb::RequestResourcesResponse> {
    let call = pb::RequestResourcesRequest { request: Some(request), dry_run: false, wait: None };
    Ok(LauncherServiceClient::new(channel.clone()).request_resources(call).await?.into_inner())
}

/// The id of the allocation, if the response has one.
pub fn granted(response: pb::RequestResourcesResponse) -> Option<String> {
    match response.result? {
        pb::request_resources_response::Result::Allocation(allocation) => Some(allocation.id),
        _ => None,
    }
}

pub async fn release(channel: &Channel, id: String) -> Result<()> {
    let response = LauncherServiceClient::new(channel.clone())
        .release(pb::ReleaseRequest { id, ..Default::default() })
        .await?;
    ensure!(!response.get_ref().already_ended, "an allocation ended before it was released");
    Ok(())
}
