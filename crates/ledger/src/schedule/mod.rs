//! The queue's working memory: its order, the reservations, and what is left to do.
//!
//! None of it is stored. It follows from the waiting requests and the rest of the state, and keeps up with them
//! by following the events.

mod order;
mod policy;
mod progress;
mod reservations;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
pub(crate) use order::{Bounds, Walk};
use order::{Key, Order};
use policy::Habits;
pub(crate) use policy::Tier;
pub(crate) use progress::Cursor;
use progress::Progress;
use reservations::Plans;
pub(crate) use reservations::{Reservation, Withheld};

use crate::state::Waitlist;
use crate::timers::Timers;
use crate::{AllocationChange, Change, Event, Holdings, QueuePolicy, Time, Waiting};

/// Where a request stands among those of its priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueuePosition {
    Last,
    Waiting(u64),
}

impl QueuePosition {
    /// For one of those that are not after it in the order.
    pub fn is_behind(self, waiting: &Waiting, priority: i32) -> bool {
        self != Self::Waiting(waiting.id.number()) && waiting.request.priority >= priority
    }
}

/// What is not stored of a waiting request.
pub(crate) struct Entry {
    pub waiting: Arc<Waiting>,
    pub key: Key,
    /// The `epoch` as of which some nodes could serve it, were they empty.
    pub could_fit: Option<u64>,
    /// With the `epoch` in which it was found.
    takes: Option<Box<(u64, Holdings)>>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// The value is when its client was last known to be there.
    pub timers: Timers<Time>,
    pub entries: HashMap<u64, Entry>,
    pub order: Order,
    /// Those that no ready, undrained node could serve. They are out of the order, and so block nobody.
    pub parked: BTreeSet<u64>,
    pub habits: Habits,
    pub plans: Plans,
    pub progress: Progress,
    /// Counts changes to nodes, pools and quotas.
    pub epoch: u64,
}

impl Schedule {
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

    pub fn insert(&mut self, waiting: &Arc<Waiting>, policy: QueuePolicy, now: Time) {
        let number = waiting.id.number();
        let key = key(waiting, policy, Tier::Fresh);

        self.entries.insert(number, Entry { waiting: waiting.clone(), key, could_fit: None, takes: None });
        self.order.insert(&waiting.request.tenant, key, waiting.queued_at);
        // The first tick works out its real deadline.
        self.timers.set(number, now, now);
        self.progress.mark_dirty();
    }

    fn remove(&mut self, number: u64) {
        let Entry { waiting, key, .. } = self.entries.remove(&number).expect("the state had it");
        self.order.remove(&waiting.request.tenant, key);
        self.parked.remove(&number);
        self.timers.remove(number);
        self.plans.forget(number);
        self.progress.mark_dirty();
    }

    /// After the state has applied the event.
    pub fn follow(&mut self, event: &Event, policy: QueuePolicy, now: Time) {
        use AllocationChange::{Ended, Granted, Resized, Revoked};
        match &event.change {
            Change::Allocation(change @ (Granted | Ended(_) | Resized | Revoked), allocation) => {
                match (change, allocation.details.waited) {
                    (Granted, Some(waited)) => {
                        self.order.served += 1;
                        self.remove(waited.id.number());
                    }
                    (Ended(_), _) => self.habits.note_end(allocation, now),
                    _ => {}
                }
                if self.entries.is_empty() {
                    return;
                }
                if *change != Granted && self.order.has_any_aside() {
                    self.order.recall_some(&allocation.tenant);
                }
                self.order.touch(&allocation.tenant);
                self.plans.note_change(allocation, *change == Resized);
                self.progress.mark_dirty();
            }
            Change::Queued(waiting) => self.insert(waiting, policy, now),
            Change::Dequeued(_, waiting) => self.remove(waiting.id.number()),
            Change::Quota(..) => {
                self.order.recall_some_of_each();
                self.cluster_changed();
            }
            Change::Node(..) | Change::PoolSet(..) | Change::PoolRemoved(..) => self.cluster_changed(),
            Change::Allocation(..) | Change::Judged(..) | Change::MassSilence(_) | Change::Used(..) => {}
        }
    }

    /// A node, a pool or a quota has changed.
    pub fn cluster_changed(&mut self) {
        self.epoch += 1;
        self.progress.look_at_parked();
    }

    pub fn park(&mut self, number: u64) {
        let entry = &self.entries[&number];
        self.order.remove(&entry.waiting.request.tenant, entry.key);
        self.parked.insert(number);
        self.plans.forget(number);
    }

    pub fn rekey(&mut self, number: u64, policy: QueuePolicy, tier: Tier) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        let old = std::mem::replace(&mut entry.key, key(&entry.waiting, policy, tier));
        if old != entry.key && !self.parked.contains(&number) {
            self.order.rekey(&entry.waiting.request.tenant, old, entry.key);
            self.progress.mark_dirty();
        }
    }

    /// Under another policy.
    pub fn reorder(&mut self, policy: QueuePolicy) {
        let numbers: Vec<u64> = self.entries.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.rekey(number, policy, Tier::Fresh));
        self.progress.promoted = [0; 2];
    }

    pub fn cross_check(&self, waitlist: &Waitlist) {
        assert_eq!([self.entries.len(), self.timers.len()], [waitlist.len(); 2], "waiting requests");
        let mut numbers: Vec<_> = self.order.numbers().into_iter().chain(self.parked.clone()).collect();
        numbers.sort_unstable();
        assert!(numbers.iter().eq(waitlist.waiting.keys()), "the order of the queue");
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
