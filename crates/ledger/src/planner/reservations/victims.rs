//! Chooses the allocations to revoke for a waiting request.
//!
//! It takes them off in the order in which they give way, until the request fits and is within its quota. Then it
//! goes back, and spares each one that it can.

use std::ops::Bound::{Excluded, Unbounded};
use std::task::Poll;

use allotment_resources::ResourceAllocated;

use super::sweep::{Found, Sweep};
use crate::planner::{Planner, placement};
use crate::records::NodeId;
use crate::schedule::on_node;
use crate::state::Candidate;
use crate::{Allocation, Holdings, RejectionKind};

/// So many victims are tested by a whole search. Further ones only by whether their own nodes need them.
const SEARCHED: usize = 256;

pub(super) struct Victims {
    pub sweep: Sweep,
    /// The nodes that have some room now, and have yet to be counted.
    roomy: fixedbitset::IntoOnes,
    last: Option<Candidate>,
    /// It first goes through those that were revoked for this request. If it took another's before its own, that one
    /// would need more.
    takes_own: bool,
    /// What it would take of its quota, if it is over that.
    over_quota: Option<Holdings>,
    /// What those that are off hold of that quota: the tenant's, and the user's own.
    pub freed: [Holdings; 2],
    off: Vec<u64>,
    is_probed: bool,
    fit: Option<Vec<ResourceAllocated>>,
    searches: usize,
    /// Some may be on their way out already.
    pub chosen: Vec<u64>,
    pub are_all_told: bool,
}

impl Victims {
    pub fn new(planner: &Planner<'_>, mut sweep: Sweep, over_quota: Option<Holdings>) -> Self {
        // It cannot know when its victims will leave, so it fits in before no reservation that has a start.
        let claim = planner.claim_from(planner.now, sweep.request(), sweep.request().priority);
        sweep.allow_for(planner, |plan| (plan.is_active() && plan.start.is_some()) || plan.binds(claim));
        let roomy =
            placement::nodes_for(&planner.cluster(), sweep.request(), RejectionKind::NotNow).into_ones();
        let (last, freed, off, is_probed, fit, searches, chosen) = Default::default();
        Self {
            sweep,
            roomy,
            last,
            takes_own: true,
            over_quota,
            freed,
            off,
            is_probed,
            fit,
            searches,
            chosen,
            are_all_told: true,
        }
    }

    /// A small piece of the work. It finds nothing if the request would not fit even without them all.
    pub fn step(&mut self, planner: &Planner<'_>) -> Poll<Option<Found>> {
        if let Some(at) = self.roomy.next() {
            self.sweep.count(planner, NodeId(at as u32));
        } else if self.fit.is_none() {
            return self.go_on(planner);
        } else if let Some(number) = self.off.pop() {
            let live = planner.allocations.get(number).filter(|_| self.sweep.then.is_gone(number));
            live.inspect(|candidate| self.try_to_spare(planner, candidate));
        } else {
            let placements = self.fit.take().filter(|_| !self.chosen.is_empty());
            return Poll::Ready(placements.map(|placements| self.sweep.found(planner, placements, None)));
        }
        Poll::Pending
    }

    fn go_on(&mut self, planner: &Planner<'_>) -> Poll<Option<Found>> {
        let (waiting, after) = (self.sweep.waiting.clone(), self.last.map_or(Unbounded, Excluded));
        let request = &waiting.request;
        let next = planner.waitlist.preemptible.range((after, Unbounded)).next().copied();
        let next = next
            .filter(|it| !it.stays || (!self.takes_own && (!it.is_own || it.priority < request.priority)));
        let is_last = next.is_none() && !self.takes_own;
        if (!std::mem::replace(&mut self.is_probed, true) || is_last) && self.is_within_quota(planner) {
            self.fit = self.sweep.probe(planner, is_last);
            if self.fit.is_some() {
                return Poll::Pending;
            }
        }
        self.last = next;
        let Some(next) = next else {
            return if std::mem::take(&mut self.takes_own) { Poll::Pending } else { Poll::Ready(None) };
        };
        let it = planner.allocations.live(next.number.0);
        let yields = if self.takes_own {
            it.details.preempted_for == Some(waiting.id)
        } else {
            !next.stays || it.priority < request.priority || (!next.is_own && it.tenant != request.tenant)
        };
        let is_of_use = || {
            planner.nodes.of(&it).any(|(id, _)| self.sweep.able.contains(id.at()))
                || it.details.pools.iter().any(|(pool, _)| request.pools.get(pool).is_some())
                || (self.over_quota.is_some() && next.is_own && it.tenant == request.tenant)
        };
        if yields && !self.sweep.then.is_gone(it.id.number) && is_of_use() {
            self.sweep.take_off(planner, &it);
            self.count_quota(&it, Holdings::add);
            self.off.push(it.id.number);
            self.is_probed = false;
        }
        Poll::Pending
    }

    fn count_quota(&mut self, allocation: &Allocation, count: fn(&mut Holdings, &Holdings)) {
        let request = &self.sweep.waiting.request;
        if self.over_quota.is_some() && !allocation.details.borrowed && allocation.tenant == request.tenant {
            let owners = if allocation.user == request.user { 2 } else { 1 };
            self.freed[..owners].iter_mut().for_each(|freed| count(freed, &Holdings::of(allocation)));
        }
    }

    fn is_within_quota(&self, planner: &Planner<'_>) -> bool {
        self.over_quota
            .as_ref()
            .is_none_or(|takes| planner.is_within_quota(self.sweep.request(), takes, &self.freed))
    }

    fn try_to_spare(&mut self, planner: &Planner<'_>, candidate: &Allocation) {
        self.sweep.then.put_back(planner.nodes, candidate);
        self.count_quota(candidate, Holdings::subtract);
        let placements = self.fit.as_deref().unwrap_or_default();
        let leaves_room = planner.nodes.of(candidate).all(|(id, theirs)| {
            planner.schedule.budget.spend(4);
            let mut left = self.sweep.then.nodes[&id].available.clone();
            on_node(placements, &theirs.node).iter().all(|ours| left.subtract(ours).is_ok())
        });
        if self.is_within_quota(planner) && self.sweep.has_pools(planner) {
            if leaves_room {
                return;
            }
            self.searches += 1;
            let search = || planner.fit_least(&self.sweep.cluster(planner), self.sweep.request());
            if let Some(found) = (self.searches <= SEARCHED).then(search).flatten() {
                self.fit = Some(found);
                return;
            }
        }
        self.sweep.then.take_off(planner.nodes, candidate);
        self.count_quota(candidate, Holdings::add);
        self.are_all_told &= candidate.details.revoked.is_some();
        self.chosen.push(candidate.id.number);
    }
}
