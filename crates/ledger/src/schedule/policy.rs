//! Queue policies: the order among one tenant's requests of one priority.

use std::cmp::Reverse;
use std::time::Duration;

use allotment_resources::{Name, ResourceRequest};
use foldhash::HashMap;

use crate::state::State;
use crate::{Allocation, Holdings, QueuePolicy, Settings, Time, Waiting};

/// About 10 MB. Past it, all habits are learnt anew.
const MAX_USERS: usize = 100_000;
/// Stands in for no share, so that newcomers too rank by their work.
const LEAST_SHARE: f64 = 1e-30;

/// A request's place among its user's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub priority: Reverse<i32>,
    /// In milliseconds. Users take turns by it, times their [`Ranking::weight`].
    pub length: u64,
    /// Its GPUs and CPUs, which only break ties. A wide job that is passed over must drain the cluster later.
    size: [u64; 2],
    pub number: u64,
}

impl Key {
    pub fn of(waiting: &Waiting, settings: &Settings) -> Self {
        let request = &waiting.request;
        let by_arrival = Self::by_arrival(Reverse(request.priority), waiting.id.number());
        match settings.queue_policy {
            QueuePolicy::Easy | QueuePolicy::Fifo => by_arrival,
            QueuePolicy::Short => {
                let [cpu, _, gpu] = Holdings::least(request).dominant_kinds();
                let length = request.walltime.unwrap_or(settings.queue_patience).as_millis() as u64;
                Self { length, size: [gpu as u64, cpu as u64], ..by_arrival }
            }
        }
    }

    pub fn by_arrival(priority: Reverse<i32>, number: u64) -> Self {
        Self { priority, length: 1, size: [0; 2], number }
    }
}

/// How long the work of each user who waits has run lately, in seconds. It only ranks requests, so it is not stored.
#[derive(Default)]
pub(crate) struct Habits {
    users: HashMap<(Name, Name), Option<f64>>,
    /// The latest of each tenant's. It stands in for a user of whom nothing is known, who could otherwise never show
    /// that its work is as brief as a colleague's.
    tenants: HashMap<Name, f64>,
}

impl Habits {
    /// Starts to learn of the request's user.
    pub fn meet(&mut self, request: &ResourceRequest) {
        if self.users.len() >= MAX_USERS {
            *self = Self::default();
        }
        self.users.entry((request.tenant.clone(), request.user.clone())).or_default();
    }

    pub fn note_end(&mut self, allocation: &Allocation, now: Time) {
        if !self.users.is_empty()
            && let Some(habit) = self.users.get_mut(&(allocation.tenant.clone(), allocation.user.clone()))
        {
            // Run times spread over orders of magnitude, so the mean is geometric. The last counts half.
            let length = allocation.granted_at.until(now).as_secs_f64().max(1.0);
            let mean = *habit.insert(habit.map_or(length, |earlier| (earlier * length).sqrt()));
            self.tenants.insert(allocation.tenant.clone(), mean);
        }
    }
}

/// What the order goes by, at one moment.
pub(crate) struct Ranking<'a> {
    pub state: &'a State,
    pub settings: &'a Settings,
    pub habits: &'a Habits,
}

impl Ranking<'_> {
    /// Twice the typical length of recent allocations.
    pub fn patience(&self) -> Duration {
        self.state.waitlist().pace.patience(self.settings.queue_patience)
    }

    /// How long a request may be passed over within its tenant. Any longer shortens the mean wait little, and lengthens
    /// the longest.
    pub fn due_after(&self) -> Duration {
        self.settings.queue_patience.min(2 * self.patience())
    }

    pub fn share(&self, tenant: &Name) -> f64 {
        self.state.tenants().share(tenant, self.state.now(), self.state.nodes().table().capacity)
    }

    pub fn user_share(&self, tenant: &Name, user: &Name) -> f64 {
        let (now, capacity) = (self.state.now(), self.state.nodes().table().capacity);
        self.state.tenants().user_share(tenant, user, now, capacity).max(LEAST_SHARE)
    }

    /// The less, the sooner the user is served.
    pub fn weight(&self, tenant: &Name, user: &Name) -> f64 {
        let habit = || {
            let own = self.habits.users.get(&(tenant.clone(), user.clone())).copied().flatten();
            own.or_else(|| self.habits.tenants.get(tenant).copied())
        };
        let runs_for = match self.settings.queue_policy {
            QueuePolicy::Easy | QueuePolicy::Fifo => 1.0,
            QueuePolicy::Short => habit().unwrap_or_else(|| (self.patience().as_secs_f64() / 2.0).max(1.0)),
        };
        self.user_share(tenant, user) * runs_for
    }
}
