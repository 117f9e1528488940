//! Which of the blocked requests have a reservation, and when one must be made again.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Count, Name, NameMap, ResourceAllocated};

use crate::records::NodeId;
use crate::{Allocation, Time, Waiting};

/// At one time. Beyond the first, they are for requests that would otherwise wait behind one with no end.
const MAX_RESERVATIONS: usize = 16;
/// Requests for which a plan is sought in vain, after which no more are tried until the next pass.
const MAX_FAILURES: usize = 16;

pub(crate) struct Reservation {
    pub waiting: Arc<Waiting>,
    /// Companions are among them.
    pub placements: Vec<ResourceAllocated>,
    /// `None` if it rests on allocations that have no walltime.
    pub start: Option<Time>,
    /// It rests on revoked allocations alone.
    pub preempts: bool,
    /// How many allocations were looked at.
    pub cost: usize,
    /// With no start, it stays on its nodes for this long, and until then.
    pub stay: (Duration, Time),
    /// Those of the placements, sorted.
    pub nodes: Vec<Name>,
    /// The queue's, when it was made.
    pub epoch: u64,
    /// Changes since then, of which one on its own nodes counts as many.
    pub changes: usize,
    /// Kept only while it is the first.
    pub withheld: OnceCell<Withheld>,
}

impl Reservation {
    /// Whether it bears on what would hold resources until `end`. Victims mostly leave long before their
    /// leases run out, so nothing fits in before them.
    pub fn binds(&self, end: Option<Time>) -> bool {
        self.preempts || end.is_none_or(|end| self.start.is_some_and(|start| end > start))
    }

    /// Whether a later request's reservation must leave room for this one.
    pub fn precedes(&self, later: &Waiting) -> bool {
        self.start.is_some() || later.request.walltime.is_none()
    }
}

/// What must stay free.
#[derive(Clone, Default)]
pub(crate) struct Withheld {
    pub placements: Vec<(NodeId, ResourceAllocated)>,
    pub pools: NameMap<Count>,
}

#[derive(Default)]
pub(crate) struct Plans {
    /// Those that the last pass found blocked, in order.
    pub blocked: Vec<Arc<Waiting>>,
    /// How many of them have been considered for a reservation. It is done only when some other request fits.
    considered: usize,
    failed: Vec<Arc<Waiting>>,
    /// Whether those behind a reservation with a start may seek victims, which is too slow for every change.
    seeks_victims: bool,
    pub in_force: Vec<Reservation>,
    /// Those of earlier passes, which may serve again.
    earlier: Vec<Reservation>,
}

impl Plans {
    pub fn start_over(&mut self, is_deep: bool) {
        self.seeks_victims = is_deep;
        self.blocked.clear();
        self.withdraw();
    }

    fn withdraw(&mut self) {
        self.considered = 0;
        self.failed.clear();
        self.earlier.splice(0..0, self.in_force.drain(..));
        self.earlier.truncate(MAX_RESERVATIONS);
    }

    pub fn forget(&mut self, number: u64) {
        if let Some(at) = self.blocked.iter().position(|waiting| waiting.id.number() == number) {
            self.blocked.remove(at);
            self.withdraw();
        }
        self.earlier.retain(|plan| plan.waiting.id.number() != number);
    }

    /// Has every plan that has seen any change made again.
    pub fn distrust(&mut self) {
        self.all().filter(|plan| plan.changes > 0).for_each(|plan| plan.changes = usize::MAX);
    }

    /// What a resize has given back no longer shows in the allocation, and so may be anywhere.
    pub fn note_change(&mut self, allocation: &Allocation, is_anywhere: bool) {
        for plan in self.all() {
            let is_close = is_anywhere
                || allocation
                    .all_placements()
                    .any(|placement| plan.nodes.binary_search(&placement.node).is_ok())
                || allocation
                    .details
                    .pools
                    .iter()
                    .any(|(pool, _)| plan.waiting.request.pools.get(pool).is_some());
            plan.changes = if is_close { usize::MAX } else { plan.changes.saturating_add(1) };
            if is_close {
                plan.withheld.take();
            }
        }
    }

    /// The next few that have yet to be considered.
    pub fn unconsidered(&self) -> impl Iterator<Item = &Arc<Waiting>> {
        self.blocked[self.considered..].iter().take(MAX_RESERVATIONS)
    }

    fn is_open(&self) -> bool {
        self.in_force.iter().all(|plan| plan.start.is_none() || plan.preempts)
    }

    /// `None` once no further request can have a reservation.
    pub fn next_to_consider(&self, has_victims: bool) -> Option<&Arc<Waiting>> {
        self.blocked.get(self.considered).filter(|_| {
            self.in_force.len() < MAX_RESERVATIONS
                && self.failed.len() < MAX_FAILURES
                && (has_victims || self.is_open())
        })
    }

    /// The next that is due a plan; with its last one, and whether it may wait for endings or only for victims.
    pub fn next_due(&mut self, has_victims: bool) -> Option<(Arc<Waiting>, Option<Reservation>, bool)> {
        loop {
            let waiting = self.next_to_consider(has_victims)?.clone();
            self.considered += 1;
            let may_await = self.is_open() && !self.has_like(&waiting, true);
            let at = self.earlier.iter().position(|plan| plan.waiting.id == waiting.id);
            let earlier = at.map(|at| self.earlier.remove(at)).filter(|plan| may_await || plan.preempts);
            let is_due = may_await || earlier.is_some() || (self.seeks_victims && has_victims);
            if is_due && !self.has_like(&waiting, false) {
                return Some((waiting, earlier, may_await));
            }
        }
    }

    pub fn note_failure(&mut self, waiting: Arc<Waiting>) {
        self.failed.push(waiting);
    }

    /// The one that was last due is over its quota, and so blocks nobody.
    pub fn unblock_last(&mut self) {
        self.considered -= 1;
        self.blocked.remove(self.considered);
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Reservation> {
        self.in_force.iter_mut().chain(&mut self.earlier)
    }

    /// Whether it is next for the same thing as one that has a reservation, or could not get one. A second
    /// would only idle more nodes.
    fn has_like(&self, waiting: &Waiting, with_reservation: bool) -> bool {
        let is_like = |other: &Arc<Waiting>| {
            let (ours, theirs) = (&waiting.request, &other.request);
            (&ours.need, &ours.pools) == (&theirs.need, &theirs.pools)
        };
        if with_reservation {
            return self.in_force.iter().any(|plan| !plan.preempts && is_like(&plan.waiting));
        }
        let terms = |it: &Waiting| (it.request.tenant.clone(), it.request.walltime.is_some());
        self.failed.iter().any(|other| is_like(other) && terms(other) == terms(waiting))
    }
}

impl Withheld {
    /// Whether it has anything on these nodes, or of these pools.
    pub(crate) fn concerns<'a>(
        &self,
        mut placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> bool {
        placements
            .any(|theirs| self.placements.binary_search_by_key(&&theirs.node, |(_, ours)| &ours.node).is_ok())
            || pools.iter().any(|(pool, _)| self.pools.get(pool).is_some_and(|count| count.0 > 0))
    }
}
