//! Plays the launchers of the demo's tenants, whose load ebbs and flows.

use std::f64::consts::TAU;

use allotment_api::pb::{
    self, launcher_service_client::LauncherServiceClient, request_resources_response::Result as Decision,
};
use allotment_client::Channel;
use futures_util::future::{join_all, try_join_all};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::work::{self, KINDS};
use crate::live::LiveError;

/// In ticks: short enough that a visitor sees the load rise and fall.
const TIDE: f64 = 70.0;
/// By how much demand swings about the usual.
const SWING: f64 = 0.4;

/// Work that has yet to start. Its life is in ticks.
struct Plan {
    kind: usize,
    life: u64,
}

struct Grant {
    kind: usize,
    allocation: pb::Allocation,
    ends: u64,
    effort: f64,
}

pub(super) struct Launchers {
    launcher: LauncherServiceClient<Channel>,
    rng: ChaCha8Rng,
    grants: Vec<Grant>,
    /// With their ids in the queue.
    waiting: Vec<(String, Plan)>,
    tick: u64,
    asked: u64,
}

impl Launchers {
    pub fn new(channel: Channel) -> Self {
        let (launcher, rng) = (LauncherServiceClient::new(channel), ChaCha8Rng::seed_from_u64(1));
        Self { launcher, rng, grants: Vec::new(), waiting: Vec::new(), tick: 0, asked: 0 }
    }

    pub async fn tend(&mut self, tick: u64) -> Result<(), LiveError> {
        self.tick = tick;
        self.release_ended().await?;
        self.collect_grants().await;
        self.ask().await;
        let usage = self.grants.iter().map(|it| (&it.allocation, it.effort));
        work::send_samples(&self.launcher, usage, &mut self.rng).await;
        Ok(())
    }

    /// A refusal means only that a visitor has cancelled a booking.
    async fn ask(&mut self) {
        let mut calls = Vec::new();
        for (at, kind) in KINDS.iter().enumerate() {
            // Kinds peak at different times, though not so evenly that the total stands still.
            let tide = (TAU * self.tick as f64 / TIDE + at as f64 / 3.0).sin();
            let wanted = (kind.usual * (1.0 + SWING * tide)).round() as usize;
            let running = self.grants.iter().filter(|grant| grant.kind == at).count();
            for _ in running + self.waiting.iter().filter(|(_, plan)| plan.kind == at).count()..wanted {
                self.asked += 1;
                // The first are as if met in the middle of their lives.
                let least = if self.tick == 0 { kind.life.start / 4 } else { kind.life.start };
                let plan = Plan { kind: at, life: self.rng.random_range(least..kind.life.end) };
                let call = kind.call(self.asked, plan.life, &mut self.rng);
                let mut launcher = self.launcher.clone();
                calls
                    .push(async move { launcher.request_resources(call).await.map(|answer| (plan, answer)) });
            }
        }
        for (plan, answer) in join_all(calls).await.into_iter().flatten() {
            self.take(plan, answer.into_inner());
        }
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
                self.grants.push(Grant { kind: plan.kind, allocation, ends: self.tick + plan.life, effort });
            }
            Some(Decision::Waiting(waiting)) => self.waiting.push((waiting.id, plan)),
            Some(Decision::Rejection(_)) | None => {}
        }
    }

    /// Those whose time is up, and those that are preempted or that a visitor has revoked or ended.
    async fn release_ended(&mut self) -> Result<(), LiveError> {
        if self.grants.is_empty() {
            return Ok(());
        }
        let ids = self.grants.iter().map(|grant| grant.allocation.id.clone()).collect();
        let renewals =
            self.launcher.renew(pb::RenewRequest { ids, ttl_ms: None }).await?.into_inner().renewals;
        for (grant, renewal) in self.grants.iter_mut().zip(renewals) {
            if renewal.status() != pb::RenewalStatus::Renewed {
                grant.ends = self.tick;
            }
        }
        let over = self.grants.extract_if(.., |grant| grant.ends <= self.tick).map(|grant| {
            let mut launcher = self.launcher.clone();
            async move {
                launcher.release(pb::ReleaseRequest { id: grant.allocation.id, ..Default::default() }).await
            }
        });
        try_join_all(over).await?;
        Ok(())
    }
}
