//! The queue: requests that wait, and hold nothing.
//!
//! Stored are the waiting requests alone. Their order and the reservations follow from those and from the
//! rest of the ledger. A [`pass`] goes through them in [`order`] and grants what [`crate::admission`] lets
//! through. The first that is blocked gets a [`plan`], whose [`reservation`] binds those behind it.

mod commands;
mod listing;
mod order;
mod pass;
mod plan;
mod policy;
mod preempt;
mod reservation;
mod waiting;

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use allotment_resources::Name;
pub use commands::Cancelled;
use foldhash::HashMap;
pub use listing::{Listed, Listing};
use order::{Key, Order};
pub(crate) use policy::Pace;
use policy::{Habits, Tier};
pub use policy::{QueuePolicy, UnknownQueuePolicy};
pub use reservation::Ahead;
use reservation::Plans;
pub use waiting::{DequeueReason, Wait, Waited, Waiting, WaitingId};

use crate::admission::QueuePosition;
use crate::keys::KeyDigest;
use crate::time::Timers;
use crate::{Allocation, Holdings, Ledger, ReplayError, Time};

/// For their clients, who ask within moments what became of them.
const DEQUEUED_KEPT: usize = 16_384;

/// What is not stored of a waiting request.
struct Entry {
    waiting: Arc<Waiting>,
    key: Key,
    /// The `epoch` as of which some nodes could serve it, were they empty.
    could_fit: Option<u64>,
    /// With the `epoch` in which it was found.
    takes: Option<Box<(u64, Holdings)>>,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// By number, which is the order of arrival.
    pub waiting: imbl::OrdMap<u64, Arc<Waiting>>,
    pub pace: Pace,
    /// The value is when its client was last known to be there.
    pub timers: Timers<u64, Time>,
    entries: HashMap<u64, Entry>,
    by_key: HashMap<KeyDigest, u64>,
    per_tenant: HashMap<Name, u64>,
    /// The live allocations that came from the queue, by the number under which they waited.
    granted: HashMap<u64, u64>,
    dequeued: VecDeque<(Arc<Waiting>, DequeueReason)>,
    cancelled_grants: VecDeque<WaitingId>,
    order: Order,
    /// Those that no ready, undrained node could serve. They are out of the order, and so block nobody.
    parked: BTreeSet<u64>,
    habits: Habits,
    plans: Plans,
    progress: pass::Progress,
    /// Counts changes to nodes and pools.
    epoch: u64,
    /// The live allocations that have pools, and those that may be preempted.
    pooled: BTreeSet<u64>,
    preemptible: BTreeSet<preempt::Candidate>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn with_key(&self, digest: KeyDigest) -> Option<&Arc<Waiting>> {
        self.by_key.get(&digest).map(|number| &self.entries[number].waiting)
    }

    pub fn count_of(&self, tenant: &str) -> u64 {
        self.per_tenant.get(tenant).copied().unwrap_or(0)
    }

    /// A tenant's first few, in order. Parked ones are left out.
    pub fn line(&self, tenant: &str) -> impl Iterator<Item = &Waiting> {
        self.order.first_few(tenant).map(|key| &*self.entries[&key.number].waiting)
    }

    /// What a waiting request was last found to take of its quota, where the request alone does not tell.
    pub fn takes(&self, place: QueuePosition) -> Option<&Holdings> {
        let QueuePosition::Waiting(number) = place else { return None };
        let (epoch, takes) = self.entries.get(&number)?.takes.as_deref()?;
        (*epoch == self.epoch).then_some(takes)
    }

    pub fn note_takes(&mut self, place: QueuePosition, takes: Holdings) {
        if let QueuePosition::Waiting(number) = place
            && let Some(entry) = self.entries.get_mut(&number)
        {
            entry.takes = Some(Box::new((self.epoch, takes)));
        }
    }

    fn get(&self, id: WaitingId) -> Option<&Arc<Waiting>> {
        self.entries.get(&id.number()).map(|entry| &entry.waiting).filter(|waiting| waiting.id == id)
    }

    pub fn insert(&mut self, waiting: &Arc<Waiting>, policy: QueuePolicy, now: Time) {
        let (number, request) = (waiting.id.number(), &waiting.request);
        let key = key(waiting, policy, Tier::Fresh);
        self.waiting.insert(number, waiting.clone());
        self.entries.insert(number, Entry { waiting: waiting.clone(), key, could_fit: None, takes: None });
        if !request.key.is_empty() {
            self.by_key.insert(KeyDigest::new(&request.tenant, &request.key), number);
        }
        *self.per_tenant.entry(request.tenant.clone()).or_default() += 1;
        self.order.insert(&request.tenant, key, waiting.queued_at);
        // The first tick works out its real deadline.
        self.timers.set(number, now, now);
        self.progress.mark_dirty();
    }

    fn remove(&mut self, id: WaitingId) -> Result<(), ReplayError> {
        let number = id.number();
        let Entry { waiting, key, .. } = self.entries.remove(&number).ok_or(ReplayError::NotWaiting(id))?;
        let tenant = &waiting.request.tenant;
        self.waiting.remove(&number);
        self.by_key.remove(&KeyDigest::new(tenant, &waiting.request.key));
        if *self.per_tenant.entry(tenant.clone()).and_modify(|count| *count -= 1).or_default() == 0 {
            self.per_tenant.remove(tenant);
        }
        self.order.remove(tenant, key);
        self.parked.remove(&number);
        self.timers.remove(number);
        self.plans.forget(number);
        self.progress.mark_dirty();
        Ok(())
    }

    pub fn dequeue(&mut self, waiting: &Arc<Waiting>, why: DequeueReason) -> Result<(), ReplayError> {
        self.dequeued.push_front((waiting.clone(), why));
        self.dequeued.truncate(DEQUEUED_KEPT);
        self.remove(waiting.id)
    }

    pub fn note_cancelled(&mut self, allocation: &Allocation) {
        allocation.details.waited.inspect(|waited| self.cancelled_grants.push_front(waited.id));
        self.cancelled_grants.truncate(DEQUEUED_KEPT);
    }

    /// Takes out the request that a new allocation answers, if it waited.
    pub fn answer(&mut self, allocation: &Allocation) -> Result<(), ReplayError> {
        let Some(waited) = allocation.details.waited else { return Ok(()) };
        self.order.served += 1;
        self.remove(waited.id)
    }

    /// An allocation has become live, or has taken this form.
    pub fn enter(&mut self, allocation: &Allocation) {
        let (number, details) = (allocation.id.number, &*allocation.details);
        if let Some(waited) = details.waited {
            self.granted.insert(waited.id.number(), number);
        }
        if !details.pools.is_empty() {
            self.pooled.insert(number);
        }
        self.preemptible.extend(preempt::Candidate::of(allocation));
        self.changed(allocation);
    }

    /// The inverse of [`enter`](Self::enter).
    pub fn exit(&mut self, allocation: &Allocation) {
        let (number, details) = (allocation.id.number, &*allocation.details);
        if let Some(waited) = details.waited {
            self.granted.remove(&waited.id.number());
        }
        if self.order.has_any_aside() {
            self.order.recall_some(&allocation.tenant);
        }
        if !details.pools.is_empty() {
            self.pooled.remove(&number);
        }
        if let Some(candidate) = preempt::Candidate::of(allocation) {
            self.preemptible.remove(&candidate);
        }
        self.changed(allocation);
    }

    pub fn learn_from_end(&mut self, allocation: &Allocation, now: Time) {
        self.pace.note(allocation.granted_at.until(now));
        self.habits.note_end(allocation, now);
    }

    /// What it holds, or until when.
    fn changed(&mut self, allocation: &Allocation) {
        if !self.is_empty() {
            self.order.touch(&allocation.tenant);
            self.plans.note_change(allocation);
            self.progress.mark_dirty();
        }
    }

    /// A node, a pool or a quota has changed.
    pub fn cluster_changed(&mut self) {
        self.epoch += 1;
        self.progress.look_at_parked();
    }

    pub fn quota_changed(&mut self) {
        self.order.recall_some_of_each();
    }

    fn park(&mut self, number: u64) {
        let entry = &self.entries[&number];
        self.order.remove(&entry.waiting.request.tenant, entry.key);
        self.parked.insert(number);
        self.plans.forget(number);
    }

    fn rekey(&mut self, number: u64, policy: QueuePolicy, tier: Tier) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        let old = std::mem::replace(&mut entry.key, key(&entry.waiting, policy, tier));
        if old != entry.key && !self.parked.contains(&number) {
            self.order.rekey(&entry.waiting.request.tenant, old, entry.key);
            self.progress.mark_dirty();
        }
    }

    /// Under another policy.
    pub fn reorder(&mut self, policy: QueuePolicy) {
        self.waiting.clone().keys().for_each(|&number| self.rekey(number, policy, Tier::Fresh));
        self.progress.promoted = [0; 2];
    }
}

/// `tier` is that which its age gives it.
fn key(waiting: &Waiting, policy: QueuePolicy, tier: Tier) -> Key {
    let tier = match policy {
        QueuePolicy::Short if waiting.outlook.is_brief => tier.min(Tier::Brief),
        QueuePolicy::Short => tier,
        QueuePolicy::Easy | QueuePolicy::Fifo => Tier::Due,
    };
    let expected_size =
        if matches!(tier, Tier::Brief | Tier::Fresh) { waiting.outlook.expected_size } else { 0 };
    Key { priority: Reverse(waiting.request.priority), tier, expected_size, number: waiting.id.number() }
}

impl Ledger {
    pub(crate) fn cross_check_queue(&self) {
        let queue = &self.queue;
        let count = queue.waiting.len();
        assert_eq!([queue.entries.len(), queue.timers.len()], [count; 2], "waiting requests");
        let keyed = queue.waiting.values().filter(|waiting| !waiting.request.key.is_empty());
        assert_eq!(queue.by_key.len(), keyed.count(), "keys of waiting requests");
        let mut numbers: Vec<_> = queue.order.numbers().into_iter().chain(queue.parked.clone()).collect();
        numbers.sort_unstable();
        assert!(numbers.iter().eq(queue.waiting.keys()), "the order of the queue");
        assert_eq!(queue.per_tenant.values().sum::<u64>(), count as u64, "waiting requests by tenant");
        let mut fresh = Queue::default();
        self.allocations.values().for_each(|allocation| fresh.enter(allocation));
        assert_eq!(
            (&queue.granted, &queue.pooled, &queue.preemptible),
            (&fresh.granted, &fresh.pooled, &fresh.preemptible)
        );
    }
}
