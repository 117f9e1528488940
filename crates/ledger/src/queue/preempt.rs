//! Chooses the allocations to revoke for a waiting request.

use std::cmp::Reverse;
use std::sync::Arc;

use allotment_resources::{Name, ResourceAllocated, ResourceRequest};

use super::Waiting;
use crate::endings::PREEMPTED_FOR;
use crate::{Allocation, Ledger, Time};

/// Up to this many, each victim is tested by a whole search. Beyond, by whether its own nodes need it.
const SEARCHED: usize = 256;

type Victims = Vec<Arc<Allocation>>;

/// The order in which allocations give way. What is leaving anyway costs nothing. Then the least is lost with
/// what is borrowed, the lowest and the youngest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    stays: bool,
    is_own: bool,
    priority: i32,
    number: Reverse<u64>,
}

impl Candidate {
    pub fn of(allocation: &Allocation) -> Option<Self> {
        let details = &*allocation.details;
        allocation.may_be_preempted().then(|| Self {
            stays: details.revoked.is_none(),
            is_own: !details.borrowed,
            priority: details.priority,
            number: Reverse(allocation.id.number),
        })
    }
}

fn reason(waiting: &Waiting) -> Name {
    format!("{PREEMPTED_FOR} {}", waiting.id).into()
}

impl Ledger {
    /// Where the request would fit once the victims have ended. Some may be on their way out already, and
    /// none could be spared. `None` if it would not fit even then.
    pub(super) fn find_victims(
        &mut self,
        waiting: &Waiting,
        cost: &mut usize,
    ) -> Option<(Vec<ResourceAllocated>, Victims)> {
        let request = &waiting.request;
        let yields = |it: &&Arc<Allocation>| {
            it.details.revoked.is_some()
                || it.details.priority < request.priority
                || (it.details.borrowed && it.tenant != request.tenant)
        };
        let may_yield = |it: &&Candidate| !(it.stays && it.is_own) || it.priority < request.priority;
        let all = self.queue.preemptible.iter().take_while(may_yield).inspect(|_| *cost += 1);
        let mut candidates: Victims =
            all.map(|it| &self.allocations[it.number.0]).filter(yields).cloned().collect();
        if candidates.is_empty() {
            return None;
        }
        // If it took another's victims before its own, that one would need more.
        let ours = Some(reason(waiting));
        candidates.sort_by_key(|it| it.details.revoked != ours);
        let (gone, mut placements) = self.with_ended(&candidates, |future| future.first_fit(request))?;
        let mut nodes: Vec<_> = placements.iter().map(|placement| placement.node.clone()).collect();
        nodes.sort_unstable();
        candidates.truncate(gone);
        candidates.retain(|it| {
            it.placements
                .iter()
                .chain(it.companions())
                .any(|placement| nodes.binary_search(&placement.node).is_ok())
                || request.pools.iter().any(|(pool, _)| it.details.pools.get(pool).is_some())
        });

        let (searches, mut victims) = (candidates.len() <= SEARCHED, Victims::new());
        candidates.iter().for_each(|candidate| self.take_off(candidate));
        for candidate in candidates.into_iter().rev() {
            self.put_on(&candidate);
            let found = searches.then(|| self.fit_least(request)).flatten();
            if let Some(found) = found {
                placements = found;
            } else if searches || !self.leaves_room(&candidate, &placements, request) {
                self.take_off(&candidate);
                victims.push(candidate);
            }
        }
        victims.iter().for_each(|victim| self.put_on(victim));
        Some((placements, victims)).filter(|(_, victims)| !victims.is_empty())
    }

    fn leaves_room(
        &self,
        allocation: &Allocation,
        placements: &[ResourceAllocated],
        request: &ResourceRequest,
    ) -> bool {
        let has_room = |theirs: &ResourceAllocated| {
            let mut left = self.node(&theirs.node).expect("it is live").available.clone();
            placements.iter().filter(|ours| ours.node == theirs.node).all(|ours| left.subtract(ours).is_ok())
        };
        allocation.placements.iter().chain(allocation.companions()).all(has_room)
            && self.pools.shortfalls(&request.pools, crate::RejectionKind::NotNow).is_empty()
    }

    /// Revokes the victims, and says by when they will have ended.
    pub(super) fn preempt(&mut self, waiting: &Waiting, victims: &[Arc<Allocation>]) -> Option<Time> {
        let reason = reason(waiting);
        self.on_behalf_of(&waiting.actor, |ledger| {
            victims.iter().for_each(|victim| ledger.mark_revoked(victim.id.number, &reason))
        });
        victims.iter().filter_map(|victim| self.ends_by(&self.allocations[victim.id.number])).max()
    }
}
