//! The queue's working memory: its order, the reservations, the timelines of bookings, and what is left to do.
//!
//! None of it is stored. It follows from the waiting requests and the rest of the state, and keeps up with them
//! by following the events.

mod budget;
mod gains;
mod label_values;
mod line;
mod load;
mod order;
mod plans;
mod policy;
mod progress;
mod projection;
mod reservations;
mod selections;
mod timeline;
mod timelines;
mod window;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allotment_resources::Name;

pub(crate) use budget::{Budget, SLICE};
use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use gains::Gains;
pub(crate) use label_values::LabelValues;
pub(crate) use load::Load;
use order::Order;
pub(crate) use order::{Place, Walk};
use plans::Plans;
pub(crate) use plans::{Blocked, Cause};
pub(crate) use policy::Ranking;
use policy::{Habits, Key};
pub(crate) use progress::Cursor;
use progress::Progress;
pub(crate) use projection::Projection;
pub(crate) use reservations::{Basis, Claim, PlanKind, Reservation, Stay, on_node};
pub(crate) use selections::Selections;
pub(crate) use timeline::Timeline;
pub(crate) use timelines::{Timelines, allocations_at, lead, sites_of};
pub(crate) use window::Window;

use crate::records::NodeId;
use crate::state::{State, Waitlist};
use crate::timers::Timers;
use crate::{Allocation, Change, Holdings, Settings, Time, Waiting};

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
    /// Once it has been found not to fit.
    pub misfit: Option<Misfit>,
    /// The last event as of which preempting its tenant's work would not have let it start.
    pub no_victims_at: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Misfit {
    /// The count of the schedule's gains when the search began.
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
    /// Those that name a booking, by its name, and then by priority and arrival. They are parked too.
    pub booked: BTreeMap<Name, BTreeSet<(Reverse<i32>, u64)>>,
    /// The bookings whose requests may now start.
    pub to_serve: BTreeSet<Name>,
    pub timelines: Timelines,
    pub habits: Habits,
    pub plans: Plans,
    pub progress: Progress,
    /// Counts changes to nodes, pools and quotas.
    pub epoch: u64,
    pub gains: Gains,
    pub budget: Budget,
    pub selections: Selections,
    pub label_values: RefCell<LabelValues>,
}

impl Schedule {
    /// A tenant's first few, in order. Parked ones are left out.
    pub fn line(&self, tenant: &str) -> impl Iterator<Item = &Waiting> {
        self.order.first_few(tenant).iter().filter_map(|number| Some(&*self.entries.get(number)?.waiting))
    }

    /// What a waiting request was last found to take of its quota, where the request alone does not tell.
    pub fn takes(&self, place: QueuePosition) -> Option<&Holdings> {
        let QueuePosition::Waiting(number) = place else { return None };
        let (epoch, takes) = self.entries.get(&number)?.takes.as_deref()?;
        (*epoch == self.epoch).then_some(takes)
    }

    pub fn misfit(&self, place: QueuePosition) -> Option<Misfit> {
        let QueuePosition::Waiting(number) = place else { return None };
        self.entries.get(&number)?.misfit
    }

    pub fn note_misfit(&mut self, place: QueuePosition, resume_at: Option<NodeId>) {
        if let QueuePosition::Waiting(number) = place
            && let Some(entry) = self.entries.get_mut(&number)
        {
            let gains =
                entry.misfit.filter(|it| it.resume_at.is_some()).map_or(self.gains.count, |it| it.gains);
            entry.misfit = Some(Misfit { gains, resume_at });
            if resume_at.is_some() || gains != self.gains.count {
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

    pub fn insert(&mut self, waiting: &Arc<Waiting>, settings: &Settings, now: Time) {
        let number = waiting.id.number();
        let key = Key::of(waiting, settings);
        let (could_fit, takes, able, misfit, no_victims_at) = Default::default();
        self.entries.insert(
            number,
            Entry { waiting: waiting.clone(), key, could_fit, takes, able, misfit, no_victims_at },
        );
        if waiting.request.booking.is_empty() {
            self.order.insert(waiting, key);
        } else {
            self.booked.entry(waiting.request.booking.clone()).or_default().insert((key.priority, number));
            self.parked.insert(number);
            self.serve(&waiting.request.booking);
        }
        // The first tick works out its real deadline.
        self.timers.set(number, now, now);
        self.progress.mark_dirty();
    }

    pub fn remove(&mut self, number: u64, is_served: bool) {
        let Entry { waiting, key, .. } = self.entries.remove(&number).expect("the state had it");
        self.order.remove(&waiting.request.tenant, key, is_served);
        self.parked.remove(&number);
        if let Some(line) = self.booked.get_mut(&waiting.request.booking)
            && line.remove(&(key.priority, number))
            && line.is_empty()
        {
            self.booked.remove(&waiting.request.booking);
        }
        self.timers.remove(number);
        self.plans.forget(number);
        self.progress.mark_dirty();
    }

    /// Has the next pass look at the requests that wait for a booking.
    pub fn serve(&mut self, booking: &Name) {
        if self.booked.contains_key(booking) {
            self.to_serve.insert(booking.clone());
            self.progress.mark_dirty();
        }
    }

    /// These four are called after the state has applied the event.
    pub fn follow_grant(&mut self, state: &State, allocation: &Allocation, claim: Claim) {
        self.plans.follow(|plan| {
            plan.follow_grant(state.nodes(), allocation, claim);
            true
        });
        self.follow_holdings(state, allocation);
    }

    pub fn follow_ending(&mut self, state: &State, allocation: &Allocation) {
        state.nodes().of(allocation).for_each(|(id, _)| self.gains.note(id));
        self.serve(&allocation.booking);
        self.plans.follow(|plan| {
            plan.follow_ending(state.nodes(), allocation, state.now());
            true
        });
        if self.order.has_any_aside() {
            self.order.recall_some(&allocation.tenant);
            self.order.recall_first_of(&allocation.tenant, &allocation.user);
        }
        self.follow_holdings(state, allocation);
        let has_victims = !state.waitlist().preemptible.is_empty();
        self.progress.dirty = self.progress.dirty
            || self.progress.has_borrowers
            || self.plans.may_gain(state.nodes(), allocation, has_victims);
        self.progress.mark_unreviewed();
    }

    pub fn follow_node(&mut self, state: &State, id: NodeId, name: &Name) {
        self.selections.follow_node(id, state.node(name));
        self.label_values.get_mut().forget(id);
        self.plans.follow(|plan| plan.follow_node(state.nodes(), id, name));
        self.note_epoch();
    }

    pub fn follow(&mut self, change: &Change, settings: &Settings, now: Time) {
        match change {
            Change::Queued(waiting) => self.insert(waiting, settings, now),
            Change::Dequeued(_, waiting) => self.remove(waiting.id.number(), false),
            Change::Quota(..) => {
                self.order.recall_some_of_each();
                self.cluster_changed();
            }
            Change::PoolSet(..) | Change::PoolRemoved(..) => self.cluster_changed(),
            _ => {}
        }
    }

    /// A new share can wait for the next pass. A quota that has filled or emptied cannot.
    fn follow_holdings(&mut self, state: &State, allocation: &Allocation) {
        let tenant = &allocation.tenant;
        if self.order.touch(tenant, &allocation.user)
            && state.tenants().quota(tenant).is_some_and(|quota| quota.has_limits())
        {
            self.progress.mark_dirty();
        }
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

    /// A pool, a quota, a booking or a setting has changed.
    pub fn cluster_changed(&mut self) {
        self.plans.follow(|plan| {
            plan.basis.has_changed = true;
            true
        });
        self.note_epoch();
    }

    fn note_epoch(&mut self) {
        self.epoch += 1;
        self.gains.note_all();
        self.progress.look_at_parked();
    }

    pub fn park(&mut self, number: u64) {
        let entry = &self.entries[&number];
        self.order.remove(&entry.waiting.request.tenant, entry.key, false);
        self.parked.insert(number);
        self.plans.forget(number);
    }

    /// Under other settings.
    pub fn reorder(&mut self, settings: &Settings) {
        self.order = Order::default();
        for (number, entry) in &mut self.entries {
            entry.key = Key::of(&entry.waiting, settings);
            if !self.parked.contains(number) {
                self.order.insert(&entry.waiting, entry.key);
            }
        }
    }

    pub fn cross_check(&self, waitlist: &Waitlist) {
        assert_eq!([self.entries.len(), self.timers.len()], [waitlist.len(); 2], "waiting requests");
        let mut numbers: Vec<_> = self
            .order
            .places()
            .into_iter()
            .map(|place| place.key.number)
            .chain(self.parked.clone())
            .collect();
        numbers.sort_unstable();
        assert!(numbers.iter().eq(waitlist.waiting.keys()), "the order of the queue");
    }
}
