//! The queue's working memory: its order, the reservations, and what is left to do.
//!
//! None of it is stored. It follows from the waiting requests and the rest of the state, and keeps up with them
//! by following the events.

mod budget;
mod order;
mod plans;
mod policy;
mod progress;
mod projection;
mod reservations;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_resources::Name;

pub(crate) use budget::{Budget, SLICE};
use fixedbitset::FixedBitSet;
use foldhash::HashMap;
pub(crate) use order::{Bounds, Place, Walk};
use order::{Key, Order};
use plans::Plans;
pub(crate) use plans::{Blocked, Cause};
use policy::Habits;
pub(crate) use policy::Tier;
pub(crate) use progress::Cursor;
use progress::Progress;
pub(crate) use projection::Projection;
pub(crate) use reservations::{Basis, Claim, PlanKind, Reservation, Stay, on_node};

use crate::records::NodeId;
use crate::state::{State, Waitlist};
use crate::timers::Timers;
use crate::{Allocation, Change, Holdings, QueuePolicy, Time, Waiting};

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
    /// Its [`Blocked::able`], with the `epoch`.
    pub able: Option<(u64, Arc<FixedBitSet>)>,
    /// For a gang or a set that was found not to fit.
    pub misfit: Option<Misfit>,
    /// The last event as of which preempting its tenant's work would not have let it start.
    pub no_victims_at: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Misfit {
    /// The schedule's `gains` when the search began.
    pub gains: u64,
    /// The node at which it goes on, if it met its limit.
    pub resume_at: Option<NodeId>,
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
    /// Counts those, and whatever else gives a node more room.
    pub gains: u64,
    pub budget: Budget,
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

    /// What is left of the search for a gang or a set. `None` if it must start anew.
    pub fn misfit(&self, place: QueuePosition) -> Option<Misfit> {
        let QueuePosition::Waiting(number) = place else { return None };
        self.entries
            .get(&number)?
            .misfit
            .filter(|misfit| misfit.gains == self.gains || misfit.resume_at.is_some())
    }

    pub fn note_misfit(&mut self, place: QueuePosition, resume_at: Option<NodeId>) {
        let gains = self.misfit(place).map_or(self.gains, |misfit| misfit.gains);
        if let QueuePosition::Waiting(number) = place
            && let Some(entry) = self.entries.get_mut(&number)
        {
            entry.misfit = Some(Misfit { gains, resume_at });
            if resume_at.is_some() || gains != self.gains {
                self.progress.is_sweeping = true;
                self.progress.mark_unreviewed();
            }
        }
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
        let (could_fit, takes, able, misfit, no_victims_at) = Default::default();
        self.entries.insert(
            number,
            Entry { waiting: waiting.clone(), key, could_fit, takes, able, misfit, no_victims_at },
        );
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

    /// These four are called after the state has applied the event.
    pub fn follow_grant(&mut self, state: &State, allocation: &Allocation, claim: Claim) {
        self.plans.follow(|plan| {
            plan.follow_grant(state.nodes(), allocation, claim);
            true
        });
        self.follow_holdings(state, &allocation.tenant);
    }

    pub fn follow_ending(&mut self, state: &State, allocation: &Allocation) {
        self.gains += 1;
        self.plans.follow(|plan| {
            plan.follow_ending(state.nodes(), allocation, state.now());
            true
        });
        if self.order.has_any_aside() {
            self.order.recall_some(&allocation.tenant);
        }
        self.follow_holdings(state, &allocation.tenant);
        let has_victims = !state.waitlist().preemptible.is_empty();
        self.progress.dirty = self.progress.dirty
            || self.progress.has_borrowers
            || self.plans.may_gain(state.nodes(), allocation, has_victims);
        self.progress.mark_unreviewed();
    }

    pub fn follow_node(&mut self, state: &State, id: NodeId, name: &Name) {
        self.plans.follow(|plan| plan.follow_node(state.nodes(), id, name));
        self.note_epoch();
    }

    pub fn follow(&mut self, change: &Change, policy: QueuePolicy, now: Time) {
        match change {
            Change::Queued(waiting) => self.insert(waiting, policy, now),
            Change::Dequeued(_, waiting) => self.remove(waiting.id.number()),
            Change::Quota(..) => {
                self.order.recall_some_of_each();
                self.cluster_changed();
            }
            Change::PoolSet(..) | Change::PoolRemoved(..) => self.cluster_changed(),
            _ => {}
        }
    }

    /// A new share can wait for the next pass. A quota that has filled or emptied cannot.
    fn follow_holdings(&mut self, state: &State, tenant: &Name) {
        if self.order.touch(tenant) && state.tenants().quota(tenant).is_some_and(|quota| quota.has_limits()) {
            self.progress.mark_dirty();
        }
    }

    /// A waiting request has been granted.
    pub fn serve(&mut self, number: u64) {
        self.order.served += 1;
        self.remove(number);
    }

    /// An allocation will end sooner than was thought.
    pub fn follow_revocation(&mut self, state: &State, allocation: &Allocation) {
        // The next pass considers them again. A withdrawal now would have each victim upset the plans being made.
        self.plans.each(|plan| {
            let is_victim = plan.kind == PlanKind::Preempts && plan.then.is_gone(allocation.id.number);
            plan.basis.has_changed |=
                !is_victim && plan.basis.is_near(&plan.waiting, state.nodes(), allocation);
        });
        self.progress.mark_dirty();
    }

    /// A pool, a quota or a setting has changed.
    pub fn cluster_changed(&mut self) {
        self.plans.follow(|plan| {
            plan.basis.has_changed = true;
            true
        });
        self.note_epoch();
    }

    fn note_epoch(&mut self) {
        (self.epoch, self.gains) = (self.epoch + 1, self.gains + 1);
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
        let mut numbers: Vec<_> =
            self.order.places().into_iter().map(|(.., key)| key.number).chain(self.parked.clone()).collect();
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
