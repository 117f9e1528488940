//! The waiting requests, what became of those that left, and the allocations that matter to them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::Name;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::State;
use crate::records::{Accounting, KeyDigest};
use crate::{Allocation, DequeueReason, EndReason, ReplayError, Time, Waiting, WaitingId};

/// For their clients, who ask within moments what became of them.
const DEQUEUED_KEPT: usize = 16_384;
/// The patience, in typical lengths of an allocation. Draining the cluster takes about one.
const PATIENCE_IN_LENGTHS: u64 = 2;
/// Any less, and the order would be chance.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// Of the endings that make up the typical length. It is some weeks of a busy cluster.
const MEMORY: f64 = 4096.0;

#[derive(Default)]
pub(crate) struct Waitlist {
    /// By number, which is the order of arrival.
    pub waiting: imbl::OrdMap<u64, Arc<Waiting>>,
    pub pace: Pace,
    /// The live allocations that have pools, and those that may be preempted.
    pub pooled: BTreeSet<u64>,
    pub preemptible: BTreeSet<Candidate>,
    /// Those of them that count against a quota, by tenant and priority.
    preemptible_own: BTreeSet<(Name, i32, u64)>,
    by_key: HashMap<KeyDigest, u64>,
    per_tenant: HashMap<Name, u64>,
    /// The live allocations that came from the queue, by the number under which they waited.
    granted: HashMap<u64, u64>,
    dequeued: VecDeque<(Arc<Waiting>, DequeueReason)>,
    cancelled_grants: VecDeque<WaitingId>,
}

impl Waitlist {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn get(&self, id: WaitingId) -> Option<&Arc<Waiting>> {
        self.waiting.get(&id.number()).filter(|waiting| waiting.id == id)
    }

    pub fn with_key(&self, digest: KeyDigest) -> Option<&Arc<Waiting>> {
        self.by_key.get(&digest).map(|number| &self.waiting[number])
    }

    /// Whether some of what counts against the tenant's quota may be preempted for this priority.
    pub fn has_own_below(&self, tenant: &Name, priority: i32) -> bool {
        let lowest = self.preemptible_own.range((tenant.clone(), i32::MIN, 0)..).next();
        lowest.is_some_and(|(its, lowest, _)| its == tenant && *lowest < priority)
    }

    pub fn count_of(&self, tenant: &str) -> u64 {
        self.per_tenant.get(tenant).copied().unwrap_or(0)
    }

    /// Whether its grant was lately released by a cancellation.
    pub fn was_cancelled(&self, id: WaitingId) -> bool {
        self.cancelled_grants.contains(&id)
    }

    pub(super) fn insert(&mut self, waiting: &Arc<Waiting>) {
        self.waiting.insert(waiting.id.number(), waiting.clone());
        self.by_key.extend(waiting.key.digest().map(|digest| (digest, waiting.id.number())));
        *self.per_tenant.entry(waiting.request.tenant.clone()).or_default() += 1;
    }

    pub(super) fn remove(&mut self, id: WaitingId) -> Result<(), ReplayError> {
        let waiting = self.waiting.remove(&id.number()).ok_or(ReplayError::NotWaiting(id))?;
        let tenant = &waiting.request.tenant;
        waiting.key.digest().map(|digest| self.by_key.remove(&digest));
        if *self.per_tenant.entry(tenant.clone()).and_modify(|count| *count -= 1).or_default() == 0 {
            self.per_tenant.remove(tenant);
        }
        Ok(())
    }

    pub(super) fn dequeue(&mut self, waiting: &Arc<Waiting>, why: DequeueReason) -> Result<(), ReplayError> {
        self.dequeued.push_front((waiting.clone(), why));
        self.dequeued.truncate(DEQUEUED_KEPT);
        self.remove(waiting.id)
    }

    pub(super) fn note_end(&mut self, allocation: &Allocation, reason: EndReason, now: Time) {
        self.pace.note(allocation.granted_at.until(now));
        if let Some(waited) = allocation.details.waited.filter(|_| reason == EndReason::Cancelled) {
            self.cancelled_grants.push_front(waited.id);
            self.cancelled_grants.truncate(DEQUEUED_KEPT);
        }
    }

    pub(super) fn count(&mut self, allocation: &Allocation, change: Accounting) {
        let (number, details) = (allocation.id.number, &*allocation.details);
        let waited = details.waited.map(|waited| waited.id.number());
        let (pooled, candidate) = ((!details.pools.is_empty()).then_some(number), Candidate::of(allocation));
        let own = candidate.filter(|it| it.is_own).map(|it| (allocation.tenant.clone(), it.priority, number));
        if change == Accounting::AddBack {
            own.map(|own| self.preemptible_own.remove(&own));
            waited.map(|waited| self.granted.remove(&waited));
            pooled.map(|number| self.pooled.remove(&number));
            candidate.map(|candidate| self.preemptible.remove(&candidate));
        } else {
            own.map(|own| self.preemptible_own.insert(own));
            waited.map(|waited| self.granted.insert(waited, number));
            pooled.map(|number| self.pooled.insert(number));
            candidate.map(|candidate| self.preemptible.insert(candidate));
        }
    }

    pub(super) fn cross_check<'a>(&self, live: impl Iterator<Item = &'a Arc<Allocation>>) {
        let mut fresh = Self::default();
        self.waiting.values().for_each(|waiting| fresh.insert(waiting));
        live.for_each(|allocation| fresh.count(allocation, Accounting::Restore));
        assert_eq!((&self.by_key, &self.per_tenant), (&fresh.by_key, &fresh.per_tenant), "waiting requests");
        assert_eq!(
            (&self.granted, &self.pooled, &self.preemptible, &self.preemptible_own),
            (&fresh.granted, &fresh.pooled, &fresh.preemptible, &fresh.preemptible_own)
        );
    }
}

impl State {
    /// The allocation that a request got from the queue, while that is live.
    pub fn granted_to(&self, id: WaitingId) -> Option<Arc<Allocation>> {
        let allocation = self.allocations.live(*self.waitlist.granted.get(&id.number())?);
        allocation.details.waited.is_some_and(|waited| waited.id == id).then_some(allocation)
    }

    /// The request, while it waits and for a while after it has left without a grant.
    pub fn waiting(&self, id: WaitingId) -> Option<(&Arc<Waiting>, Option<DequeueReason>)> {
        let dequeued = || self.waitlist.dequeued.iter().find(|(waiting, _)| waiting.id == id);
        let waiting = self.waitlist.get(id).map(|waiting| (waiting, None));
        waiting.or_else(|| dequeued().map(|(waiting, why)| (waiting, Some(*why))))
    }
}

/// The order in which allocations give way. What is leaving anyway costs nothing. Then the least is lost with
/// what is borrowed, the lowest and the youngest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    pub stays: bool,
    pub is_own: bool,
    pub priority: i32,
    pub number: Reverse<u64>,
}

impl Candidate {
    pub fn of(allocation: &Allocation) -> Option<Self> {
        let details = &*allocation.details;
        allocation.may_be_preempted().then(|| Self {
            stays: details.revoked.is_none(),
            is_own: !details.borrowed,
            priority: allocation.priority,
            number: Reverse(allocation.id.number),
        })
    }
}

/// How long recent allocations have lasted, each weighted by its length, so that a flood of brief ones
/// does not hide those that fill the cluster.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pace {
    lengths: f64,
    squares: f64,
}

impl Pace {
    pub fn note(&mut self, length: Duration) {
        let (length, kept) = (length.as_secs_f64(), 1.0 - MEMORY.recip());
        (self.lengths, self.squares) = (self.lengths * kept + length, self.squares * kept + length * length);
    }

    /// How long a request may be passed over, before only brief ones still go ahead.
    pub fn patience(&self, at_most: Duration) -> Duration {
        self.learnt().map_or(at_most, |learnt| learnt.max(LEAST_PATIENCE).min(at_most))
    }

    /// `None` until something has ended.
    pub fn learnt(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(PATIENCE_IN_LENGTHS as f64 * self.squares / self.lengths).ok()
    }
}
