//! Chooses the allocations to revoke for a waiting request.

use std::sync::Arc;

use allotment_resources::{ResourceAllocated, ResourceRequest};

use super::plan::Future;
use crate::planner::{Cluster, Planner};
use crate::records::Accounting::{AddBack, Restore};
use crate::{Allocation, Waiting};

/// Up to this many, each victim is tested by a whole search. Beyond, by whether its own nodes need it.
const SEARCHED: usize = 256;

type Victims = Vec<Arc<Allocation>>;

impl Planner<'_> {
    /// Where the request would fit once the victims have ended. Some may be on their way out already, and
    /// none could be spared. `None` if it would not fit even then.
    pub(super) fn find_victims(
        &self,
        cluster: &Cluster<'_>,
        waiting: &Waiting,
        cost: &mut usize,
    ) -> Option<(Vec<ResourceAllocated>, Victims)> {
        let request = &waiting.request;
        let yields = |it: &Arc<Allocation>| {
            it.details.revoked.is_some()
                || it.priority < request.priority
                || (it.details.borrowed && it.tenant != request.tenant)
        };
        let all = self.waitlist.preemptible.iter();
        let all = all
            .take_while(|it| !(it.stays && it.is_own) || it.priority < request.priority)
            .inspect(|_| *cost += 1);
        let mut candidates: Victims =
            all.map(|it| self.allocations.live(it.number.0)).filter(yields).collect();
        if candidates.is_empty() {
            return None;
        }
        // If it took another's victims before its own, that one would need more.
        candidates.sort_by_key(|it| it.details.preempted_for != Some(waiting.id));
        let (gone, mut placements) = Future::new(self, cluster, &candidates).first_fit(request)?;
        let mut nodes: Vec<_> = placements.iter().map(|placement| placement.node.clone()).collect();
        nodes.sort_unstable();
        candidates.truncate(gone);
        candidates.retain(|it| {
            it.all_placements().any(|placement| nodes.binary_search(&placement.node).is_ok())
                || request.pools.iter().any(|(pool, _)| it.details.pools.get(pool).is_some())
        });

        let (searches, mut victims) = (candidates.len() <= SEARCHED, Victims::new());
        let mut then = cluster.clone();
        candidates.iter().for_each(|candidate| then.count(candidate, AddBack));
        for candidate in candidates.into_iter().rev() {
            then.count(&candidate, Restore);
            let found = searches.then(|| self.fit_least(&then, request)).flatten();
            if let Some(found) = found {
                placements = found;
            } else if searches || !leaves_room(&then, &candidate, &placements, request) {
                then.count(&candidate, AddBack);
                victims.push(candidate);
            }
        }

        Some((placements, victims)).filter(|(_, victims)| !victims.is_empty())
    }
}

fn leaves_room(
    cluster: &Cluster<'_>,
    allocation: &Allocation,
    placements: &[ResourceAllocated],
    request: &ResourceRequest,
) -> bool {
    let has_room = |theirs: &ResourceAllocated| {
        let mut left = cluster[cluster.find(&theirs.node).expect("it is live")].available.clone();
        placements.iter().filter(|ours| ours.node == theirs.node).all(|ours| left.subtract(ours).is_ok())
    };
    allocation.all_placements().all(has_room) && cluster.pools.have(&request.pools)
}
