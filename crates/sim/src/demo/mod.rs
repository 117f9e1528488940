//! A made-up cluster whose load ebbs and flows, for `allot up --demo`. It makes only the calls that real
//! agents and launchers make.

mod fleet;
mod work;

use std::convert::Infallible;
use std::f64::consts::TAU;
use std::time::Duration;

use allotment_api::pb::{
    self, launcher_service_client::LauncherServiceClient, request_resources_response::Result as Decision,
};
use allotment_client::{Brokers, Channel};
use futures_util::future::{join_all, try_join_all};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::time::MissedTickBehavior;

use self::work::{KINDS, POOL};
use crate::live::{EmptyBroker, Heartbeats, LiveError};

/// Jobs start, renew, end and send a sample once in each.
pub const TICK: Duration = Duration::from_secs(1);
/// In ticks: short enough that a visitor sees the load rise and fall.
const TIDE: f64 = 70.0;
/// By how much demand swings about the usual.
const SWING: f64 = 0.4;

/// A job that has yet to start. Its life is in ticks.
struct Plan {
    kind: usize,
    life: u64,
}

struct Job {
    kind: usize,
    allocation: pb::Allocation,
    ends: u64,
    effort: f64,
}

pub struct Demo {
    launcher: LauncherServiceClient<Channel>,
    _heartbeats: Heartbeats,
    rng: ChaCha8Rng,
    jobs: Vec<Job>,
    /// With their ids in the queue.
    waiting: Vec<(String, Plan)>,
    tick: u64,
    asked: u64,
}

impl Demo {
    /// Returns once the nodes have joined and the first jobs run. It refuses a broker that has nodes.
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
        let mut demo = Self {
            launcher: LauncherServiceClient::new(broker.channel),
            _heartbeats: heartbeats,
            rng: ChaCha8Rng::seed_from_u64(1),
            jobs: Vec::new(),
            waiting: Vec::new(),
            tick: 0,
            asked: 0,
        };
        demo.start_jobs().await?;
        demo.send_samples().await;
        let reason = "firmware update".to_owned();
        operator.drain(pb::DrainRequest { node: fleet::DRAINED.to_owned(), reason }).await?;
        Ok(demo)
    }

    pub async fn run(mut self) -> Result<Infallible, LiveError> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.tick += 1;
            self.end_jobs().await?;
            self.collect_grants().await;
            self.start_jobs().await?;
            self.send_samples().await;
        }
    }

    async fn start_jobs(&mut self) -> Result<(), LiveError> {
        let mut calls = Vec::new();
        for (at, kind) in KINDS.iter().enumerate() {
            // Kinds peak at different times, though not so evenly that the total stands still.
            let tide = (TAU * self.tick as f64 / TIDE + at as f64 / 3.0).sin();
            let wanted = (kind.usual * (1.0 + SWING * tide)).round() as usize;
            let running = self.jobs.iter().filter(|job| job.kind == at).count();
            for _ in running + self.waiting.iter().filter(|(_, plan)| plan.kind == at).count()..wanted {
                self.asked += 1;
                // The first jobs are as if met in the middle of their lives.
                let least = if self.tick == 0 { kind.life.start / 4 } else { kind.life.start };
                let plan = Plan { kind: at, life: self.rng.random_range(least..kind.life.end) };
                let call = kind.call(self.asked, plan.life, &mut self.rng);
                let mut launcher = self.launcher.clone();
                calls
                    .push(async move { launcher.request_resources(call).await.map(|answer| (plan, answer)) });
            }
        }
        for (plan, answer) in try_join_all(calls).await? {
            self.take(plan, answer.into_inner());
        }
        Ok(())
    }

    /// Asking keeps their places. A refusal means only that a visitor has cancelled the request.
    async fn collect_grants(&mut self) {
        let calls = self.waiting.drain(..).map(|(id, plan)| {
            let mut launcher = self.launcher.clone();
            async move { launcher.collect(pb::CollectRequest { id }).await.map(|answer| (plan, answer)) }
        });
        for (plan, answer) in join_all(calls).await.into_iter().flatten() {
            self.take(plan, answer.into_inner().answer.unwrap_or_default());
        }
    }

    fn take(&mut self, plan: Plan, answer: pb::RequestResourcesResponse) {
        match answer.result {
            Some(Decision::Allocation(allocation)) => {
                let effort = KINDS[plan.kind].effort(&mut self.rng);
                self.jobs.push(Job { kind: plan.kind, allocation, ends: self.tick + plan.life, effort });
            }
            Some(Decision::Waiting(waiting)) => self.waiting.push((waiting.id, plan)),
            Some(Decision::Rejection(_)) | None => {}
        }
    }

    /// Those whose time is up, and those that are preempted or that a visitor has revoked or ended.
    async fn end_jobs(&mut self) -> Result<(), LiveError> {
        if self.jobs.is_empty() {
            return Ok(());
        }
        let ids = self.jobs.iter().map(|job| job.allocation.id.clone()).collect();
        let renewals =
            self.launcher.renew(pb::RenewRequest { ids, ttl_ms: None }).await?.into_inner().renewals;
        for (job, renewal) in self.jobs.iter_mut().zip(renewals) {
            if renewal.status() != pb::RenewalStatus::Renewed {
                job.ends = self.tick;
            }
        }
        let over = self.jobs.extract_if(.., |job| job.ends <= self.tick).map(|job| {
            let mut launcher = self.launcher.clone();
            async move {
                launcher.release(pb::ReleaseRequest { id: job.allocation.id, ..Default::default() }).await
            }
        });
        try_join_all(over).await?;
        Ok(())
    }

    /// A refusal means only that a visitor has ended or resized the job.
    async fn send_samples(&mut self) {
        let mut calls = Vec::new();
        for Job { allocation, effort, .. } in &self.jobs {
            for placement in &allocation.placements {
                let call = pb::PushSamplesRequest {
                    id: allocation.id.clone(),
                    node: placement.node.clone(),
                    samples: vec![work::sample(placement, *effort, &mut self.rng)],
                };
                let mut launcher = self.launcher.clone();
                calls.push(async move { launcher.push_samples(call).await });
            }
        }
        join_all(calls).await;
    }
}
