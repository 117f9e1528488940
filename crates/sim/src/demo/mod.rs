//! A made-up cluster and its load, for `allot up --demo`. It makes only the calls that real agents, launchers and users
//! make.

mod bookings;
mod fleet;
mod jobs;
mod launchers;
mod programs;
mod relay;
mod runner;
mod work;

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use allotment_api::{millis, pb};
use allotment_client::{Brokers, Client};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use self::jobs::Jobs;
use self::launchers::Launchers;
use self::work::POOL;
use crate::live::{EmptyBroker, Heartbeats, LiveError};

/// Work starts, renews, ends and sends a sample once in each.
pub const TICK: Duration = Duration::from_secs(1);
/// In ticks. A visitor who cancels a booking has time to see that it is gone.
const BOOK_EVERY: u64 = 60;

pub struct Demo {
    _heartbeats: Heartbeats,
    _runner: JoinSet<Infallible>,
    client: Client,
    jobs: Jobs,
    launchers: Launchers,
    tick: u64,
}

impl Demo {
    /// Returns once the nodes have joined and the first work runs. It refuses a broker that has nodes.
    pub async fn start(brokers: &Brokers) -> Result<Self, LiveError> {
        let broker = EmptyBroker::connect(brokers).await?;
        let (silent, heard): (Vec<_>, Vec<_>) =
            fleet::nodes().into_iter().partition(|node| node.name == fleet::SILENT);
        let heartbeats = Heartbeats::start(broker.another_channel(), &heard).await?;
        Heartbeats::start(broker.another_channel(), &silent).await?.stop().await?;
        let mut operator = broker.operator();
        operator.set_pool(pb::SetPoolRequest { name: POOL.0.to_owned(), capacity: POOL.1 }).await?;
        for (tenant, quota) in work::quotas() {
            let call =
                pb::SetQuotaRequest { tenant: tenant.to_owned(), quota: Some(quota), ..Default::default() };
            operator.set_quota(call).await?;
        }
        let mut runner = JoinSet::new();
        runner
            .spawn(runner::run(broker.another_channel(), heard.into_iter().map(|node| node.name).collect()));
        let reason = "firmware update".to_owned();
        operator.drain(pb::DrainRequest { node: fleet::DRAINED.to_owned(), reason }).await?;
        let mut demo = Self {
            _heartbeats: heartbeats,
            _runner: runner,
            client: Client::new(brokers.clone()),
            jobs: Jobs::new(broker.channel.clone()),
            launchers: Launchers::new(broker.channel),
            tick: 0,
        };
        demo.tend().await?;
        Ok(demo)
    }

    pub async fn run(mut self) -> Result<Infallible, LiveError> {
        let mut ticks = ticks();
        loop {
            ticks.tick().await;
            self.tick += 1;
            self.tend().await?;
        }
    }

    /// In this order, so that the bookings and the jobs find room at the start.
    async fn tend(&mut self) -> Result<(), LiveError> {
        if self.tick.is_multiple_of(BOOK_EVERY) {
            // A refusal means only that a visitor has been in the way.
            _ = bookings::renew(&self.client).await;
        }
        self.jobs.tend(self.tick).await;
        self.launchers.tend(self.tick).await
    }
}

fn ticks() -> Interval {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn unix_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, millis)
}
