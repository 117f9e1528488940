//! Takes allocations off a projection of the cluster, one at a time, until a blocked request fits.
//!
//! It asks the ordinary placement, so gangs, selectors, cards, pools and companions need no second set of rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use allotment_resources::{Count, Name, NameMap, Need, ResourceAllocated, ResourceRequest};
use fixedbitset::FixedBitSet;

use super::processes::Processes;
use crate::planner::placement::STEPS;
use crate::planner::{Cluster, Planner};
use crate::records::{Accounting, NodeId, Site};
use crate::schedule::{Load, Projection, Reservation};
use crate::{Allocation, Time, Waiting};

/// After so many placements have failed where the counts were enough, it asks ever more rarely. The start is then one that
/// can be kept, and perhaps not the earliest.
const EXACT_PROBES: u32 = 16;
/// Of the freed nodes. A gang compares each of them with each of its own.
const PREFERRED: usize = 256;

pub(super) struct Sweep {
    pub waiting: Arc<Waiting>,
    pub able: Arc<FixedBitSet>,
    pub then: Projection,
    pub processes: Processes,
    /// The numbers of the requests whose reservations are in `then`, and what those take of pools.
    around: Vec<u64>,
    pools_around: BTreeMap<Name, u64>,
    /// The start for which it looks at the bookings, if that is not now.
    pub starts_at: Time,
    failed_probes: u32,
    /// Whether a placement has met its limit, and so may have missed a fit.
    pub is_unsure: bool,
    /// How many more allocations go before the next probe.
    pause: u64,
}

/// Where a request will fit, and when.
#[derive(Default)]
pub(super) struct Found {
    /// By node.
    pub placements: Vec<ResourceAllocated>,
    pub start: Option<Time>,
    pub then: Projection,
    pub pools: NameMap<Count>,
}

impl Sweep {
    pub fn new(waiting: &Arc<Waiting>, able: &Arc<FixedBitSet>) -> Self {
        let (then, processes, around, pools_around) = Default::default();
        Self {
            waiting: waiting.clone(),
            able: able.clone(),
            then,
            processes,
            around,
            pools_around,
            starts_at: Time(0),
            failed_probes: 0,
            is_unsure: false,
            pause: 0,
        }
    }

    pub fn request(&self) -> &ResourceRequest {
        &self.waiting.request
    }

    pub fn count(&mut self, planner: &Planner<'_>, id: NodeId) {
        if self.able.contains(id.at()) && planner.nodes.index().usable.contains(id.at()) {
            let need = &self.waiting.request.need;
            planner.schedule.budget.spend(2 * need.demands().count());
            self.processes.count(need, id, self.then.nodes.get(&id).unwrap_or_else(|| &planner.nodes[id]));
        }
    }

    pub fn take_off(&mut self, planner: &Planner<'_>, allocation: &Allocation) {
        self.then.take_off(planner.nodes, allocation);
        for (id, _) in planner.nodes.of(allocation) {
            planner.schedule.budget.spend(3);
            self.count(planner, id);
        }
        self.pause = self.pause.saturating_sub(1);
    }

    /// Takes all that the reservations in force will, of those that are `in_the_way`.
    pub fn allow_for(&mut self, planner: &Planner<'_>, in_the_way: impl Fn(&Reservation) -> bool) {
        for plan in planner.schedule.plans.in_force.iter().filter(|plan| in_the_way(plan)) {
            if self.around.contains(&plan.waiting.id.number()) {
                continue;
            }
            self.around.push(plan.waiting.id.number());
            for (pool, count) in plan.waiting.request.pools.iter() {
                *self.pools_around.entry(pool.clone()).or_default() += count.0;
            }
            for placement in &plan.placements {
                planner.schedule.budget.spend(3);
                if let Some(id) = planner.nodes.find(&placement.node).filter(|id| self.able.contains(id.at()))
                {
                    let shared = ResourceAllocated { exclusive: false, ..placement.clone() };
                    self.then.node_mut(planner.nodes, id).available.restore(&shared);
                    self.count(planner, id);
                }
            }
        }
    }

    /// The most that bookings hold there while the request would run. It counts on no ending after its own start.
    fn booked(&self, planner: &Planner<'_>, site: impl FnOnce() -> Site) -> Load {
        let start = self.starts_at.max(planner.now);
        let from = planner.schedule.timelines.clock.unix_ms(start);
        planner.window_from(start, self.request()).map(|it| it.booked_from(&site(), from)).unwrap_or_default()
    }

    /// What earlier reservations and the bookings take of a pool.
    fn pool_taken(&self, planner: &Planner<'_>, pool: &Name) -> u64 {
        self.pools_around.get(pool).copied().unwrap_or(0)
            + self.booked(planner, || Site::Pool(pool.clone())).count()
    }

    fn with_pools<'a>(&'a self, planner: &Planner<'a>) -> Cluster<'a> {
        let mut cluster = planner.cluster().overlaid(&self.then.nodes);
        for (pool, _) in self.request().pools.iter() {
            cluster.count_pool(pool, self.then.freed.get(pool).copied().unwrap_or(0), Accounting::AddBack);
            cluster.count_pool(pool, self.pool_taken(planner, pool), Accounting::Restore);
        }
        cluster
    }

    pub fn cluster<'a>(&'a self, planner: &Planner<'a>) -> Cluster<'a> {
        let mut cluster = self.with_pools(planner);
        cluster.window = planner.window_from(self.starts_at.max(planner.now), self.request());
        if let Some(window) = cluster.window {
            for (&id, node) in self.then.nodes.iter().filter(|(id, _)| window.is_booked(**id)) {
                let booked = self.booked(planner, || Site::Node(node.record.name().clone()));
                if !booked.is_empty() {
                    cluster.node_mut(id).available.restore(&booked.as_placement());
                }
            }
        }
        cluster
    }

    pub fn has_pools(&self, planner: &Planner<'_>) -> bool {
        self.request().pools.is_empty() || self.with_pools(planner).pools.have(&self.request().pools)
    }

    pub fn has_nodes(&self) -> bool {
        self.processes.are_enough(&self.request().need)
    }

    /// Asks the placement, if that may be of use. `is_last` says that nothing more can be taken off.
    pub fn probe(&mut self, planner: &Planner<'_>, is_last: bool) -> Option<Vec<ResourceAllocated>> {
        if (self.pause > 0 && !is_last) || !self.has_nodes() || !self.has_pools(planner) {
            return None;
        }
        let (mut cluster, began) = (self.cluster(planner), planner.schedule.budget.spent());
        cluster.resume_at = self.processes.latest;
        let found = if let Need::Parts(_) = self.request().need {
            // A gang takes the nodes that are freed before those that are idle now, which leaves these to others.
            let freed = self.then.nodes.values().take(PREFERRED).map(|node| node.record.name().clone());
            let (freed, mut request): (Box<[Name]>, _) = (freed.collect(), self.request().clone());
            request.need.demands_mut().for_each(|demand| demand.preferred_nodes.clone_from(&freed));
            planner.fit_least(&cluster, &request)
        } else {
            planner.fit_least(&cluster, self.request())
        };
        // The last try must also see the values before the latest.
        let found =
            found.or_else(|| is_last.then(|| planner.fit_least(&self.cluster(planner), self.request()))?);
        self.is_unsure |= planner.schedule.budget.spent() - began >= STEPS as u64;
        self.failed_probes += u32::from(found.is_none());
        self.pause = 2_u64.saturating_pow(self.failed_probes.saturating_sub(EXACT_PROBES));
        found
    }

    pub fn found(
        &mut self,
        planner: &Planner<'_>,
        placements: Vec<ResourceAllocated>,
        start: Option<Time>,
    ) -> Found {
        // Work that passes the request must leave room for it and for the bookings together.
        for name in placements.chunk_by(|a, b| a.node == b.node).map(|same| &same[0].node) {
            let booked = self.booked(planner, || Site::Node(name.clone()));
            if let Some(id) = planner.nodes.find(name).filter(|_| !booked.is_empty()) {
                let shared = ResourceAllocated { exclusive: false, ..booked.as_placement() };
                self.then.node_mut(planner.nodes, id).available.restore(&shared);
            }
        }
        let with_earlier =
            |(pool, count): (&Name, &Count)| (pool.clone(), Count(count.0 + self.pool_taken(planner, pool)));
        let pools = self.request().pools.iter().map(with_earlier).collect();
        Found { placements, start, then: std::mem::take(&mut self.then), pools }
    }
}
