//! The blocked requests at the front of the queue, and which of them have a reservation.

use std::sync::Arc;

use allotment_resources::Need;
use fixedbitset::FixedBitSet;

use super::{PlanKind, Reservation};
use crate::state::Nodes;
use crate::{Allocation, Time, Waiting};

/// At one time. As many more may be sought in vain.
const MAX_RESERVATIONS: usize = 16;

#[derive(Clone)]
pub(crate) struct Blocked {
    pub waiting: Arc<Waiting>,
    /// The ready nodes that could serve it if they were empty.
    pub able: Arc<FixedBitSet>,
    pub cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    Room,
    /// It would delay an earlier request.
    Behind,
    /// It is over its quota, and may get within it by preempting its tenant's own work.
    Quota,
}

#[derive(Default)]
pub(crate) struct Plans {
    /// Those that the last pass found blocked, in order.
    pub blocked: Vec<Blocked>,
    /// How many of them have been considered for a reservation. Between ticks, that waits until another request fits.
    considered: usize,
    /// Whether those in line behind a reservation may seek victims, which is too slow for every change.
    pub seeks_victims: bool,
    pub in_force: Vec<Reservation>,
    /// Those of earlier passes, which may serve again.
    earlier: Vec<Reservation>,
    /// The first, while its reservation is being sought. No other waiting request passes it meanwhile.
    pub unplanned: Option<Arc<Waiting>>,
}

impl Plans {
    pub fn start_over(&mut self, is_deep: bool) {
        self.seeks_victims = is_deep;
        self.blocked.clear();
        self.withdraw();
    }

    /// Has all considered again.
    pub fn withdraw(&mut self) {
        (self.considered, self.unplanned) = (0, None);
        self.earlier.splice(0..0, self.in_force.drain(..));
        self.earlier.truncate(2 * MAX_RESERVATIONS);
    }

    pub fn withdraw_if_due(&mut self, now: Time) {
        if self.in_force.iter().any(|plan| plan.review_at() <= now) {
            self.withdraw();
        }
    }

    pub fn forget(&mut self, number: u64) {
        if let Some(at) = self.blocked.iter().position(|it| it.waiting.id.number() == number) {
            self.blocked.remove(at);
            self.withdraw();
        }
        self.earlier.retain(|plan| plan.waiting.id.number() != number);
    }

    /// Of the blocked requests past the first `front`, only those with a reservation stay. Gives their numbers.
    pub fn keep_front(&mut self, front: usize) -> Vec<u64> {
        let mut rest = self.blocked.split_off(front.min(self.blocked.len()));
        rest.retain(|it| {
            self.in_force
                .iter()
                .any(|plan| plan.waiting.id == it.waiting.id && plan.kind != PlanKind::Hopeless)
        });
        let numbers = rest.iter().map(|it| it.waiting.id.number()).collect();
        self.blocked.append(&mut rest);
        self.considered = self.considered.min(self.blocked.len());
        numbers
    }

    pub(super) fn each(&mut self, change: impl FnMut(&mut Reservation)) {
        self.in_force.iter_mut().chain(&mut self.earlier).for_each(change);
    }

    /// Shows `follow` each one, and drops those for which it says no.
    pub(super) fn follow(&mut self, mut follow: impl FnMut(&mut Reservation) -> bool) {
        let unchanged =
            |plans: &[Reservation]| (plans.len(), plans.iter().filter(|it| !it.basis.has_changed).count());
        let before = unchanged(&self.in_force);
        self.in_force.retain_mut(&mut follow);
        self.earlier.retain_mut(follow);
        if unchanged(&self.in_force) != before {
            self.withdraw();
        }
    }

    /// Whether what an allocation has given back may let one of the blocked requests start or preempt. Only the nodes
    /// that have gained room are looked at.
    pub(super) fn may_gain(&self, nodes: &Nodes, ended: &Allocation, has_victims: bool) -> bool {
        let rests_on_plans = has_victims || self.blocked.iter().any(|it| it.cause != Cause::Room);
        !ended.details.pools.is_empty()
            || nodes.of(ended).any(|(id, _)| {
                self.blocked.iter().filter(|it| it.able.contains(id.at())).any(|it| {
                    match &it.waiting.request.need {
                        Need::Node(demand) if !rests_on_plans && it.waiting.request.rules.is_empty() => {
                            nodes[id].available.has_room_for(demand)
                        }
                        _ => true,
                    }
                })
            })
    }

    /// The next few that have yet to be considered.
    pub fn unconsidered(&self) -> impl Iterator<Item = &Arc<Waiting>> {
        self.blocked[self.considered..].iter().take(MAX_RESERVATIONS).map(|it| &it.waiting)
    }

    /// Whether a further request may get a reservation.
    pub fn is_incomplete(&self) -> bool {
        self.considered < self.blocked.len() && self.unplanned.is_none() && {
            let hopeless = self.in_force.iter().filter(|plan| plan.kind == PlanKind::Hopeless).count();
            hopeless.max(self.in_force.len() - hopeless) < MAX_RESERVATIONS
        }
    }

    /// With its last reservation.
    pub fn consider_next(&mut self) -> Option<(Blocked, Option<Reservation>)> {
        let next = self.is_incomplete().then(|| self.blocked[self.considered].clone())?;
        self.considered += 1;
        let at = self.earlier.iter().position(|plan| plan.waiting.id == next.waiting.id);
        Some((next, at.map(|at| self.earlier.remove(at))))
    }

    /// The one that was last considered is over its quota, and so blocks nobody.
    pub fn unblock_last(&mut self) {
        self.considered -= 1;
        self.blocked.remove(self.considered);
    }

    /// The numbers of the requests whose reservations a further one must allow for, each with whether it has not lapsed.
    pub fn made(&self) -> impl Iterator<Item = (u64, bool)> {
        let made = self.in_force.iter().filter(|plan| plan.kind != PlanKind::Hopeless);
        made.map(|plan| (plan.waiting.id.number(), plan.is_active()))
    }
}
