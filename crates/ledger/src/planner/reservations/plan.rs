//! Finds when and where a blocked request will fit.
//!
//! It takes allocations off a view of the cluster in the order in which they end, and asks the ordinary
//! placement. So gangs, selectors, cards, pools and companions need no second set of rules.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Count, Name, NameMap, Need, ResourceAllocated, ResourceRequest};

use crate::planner::{Cluster, Planner, placement};
use crate::records::{Accounting, NodeId};
use crate::schedule::{QueuePosition, Reservation};
use crate::{Allocation, AllocationId, Holdings, NodeState, Time, Waiting};

/// A plan looks at nodes until it has this many of their allocations, and at more only if those will not do.
/// In a larger cluster, the start is thus one that can be kept, and perhaps not the earliest.
const ALLOCATIONS: usize = 1024;
/// Of the freed nodes. A gang compares each of them with each of its own.
const PREFERRED: usize = 256;
/// A reservation with no start tries other nodes after this long, and then after twice as long each time.
/// What holds its nodes may never end, and any other node drains once it is given long enough.
const FIRST_STAY: Duration = Duration::from_secs(30);

/// A cluster from which the first `gone` of `ending` have been taken.
pub(super) struct Future<'a> {
    planner: &'a Planner<'a>,
    cluster: Cluster<'a>,
    ending: &'a [Arc<Allocation>],
    gone: usize,
}

impl<'a> Future<'a> {
    pub fn new(planner: &'a Planner<'a>, cluster: &Cluster<'a>, ending: &'a [Arc<Allocation>]) -> Self {
        Self { planner, cluster: cluster.clone(), ending, gone: 0 }
    }

    fn fit_after(&mut self, gone: usize, request: &ResourceRequest) -> Option<Vec<ResourceAllocated>> {
        let (back, on) =
            (&self.ending[gone.min(self.gone)..self.gone], &self.ending[self.gone..gone.max(self.gone)]);
        back.iter().rev().for_each(|allocation| self.cluster.count(allocation, Accounting::Restore));
        on.iter().for_each(|allocation| self.cluster.count(allocation, Accounting::AddBack));
        self.gone = gone;
        self.planner.fit_least(&self.cluster, request)
    }

    /// The fewest that must go for the request to fit, and where it then would.
    pub fn first_fit(&mut self, request: &ResourceRequest) -> Option<(usize, Vec<ResourceAllocated>)> {
        let (mut too_few, mut enough) = (0, 0);
        let mut placements = loop {
            match self.fit_after(enough, request) {
                Some(placements) => break placements,
                None if enough == self.ending.len() => return None,
                None => (too_few, enough) = (enough, (2 * enough).max(1).min(self.ending.len())),
            }
        };
        while too_few + 1 < enough {
            let middle = too_few.midpoint(enough);
            match self.fit_after(middle, request) {
                Some(found) => (enough, placements) = (middle, found),
                None => too_few = middle,
            }
        }
        Some((enough, placements))
    }

    /// A gang takes the nodes that are freed before those that are idle now, which leaves these to others.
    fn fit_on_freed(&mut self, gone: usize, request: &ResourceRequest) -> Option<Vec<ResourceAllocated>> {
        if !matches!(request.need, Need::Parts(_)) {
            return None;
        }
        let placements = self.ending[..gone].iter().flat_map(|allocation| &allocation.placements);
        let freed: BTreeSet<_> = placements.map(|placement| &placement.node).collect();
        let freed: Box<[Name]> = freed.into_iter().take(PREFERRED).cloned().collect();
        let mut request = request.clone();
        request.need.demands_mut().for_each(|demand| demand.preferred_nodes.clone_from(&freed));
        self.fit_after(gone, &request)
    }
}

pub(crate) enum NoPlan {
    Room,
    /// What it would take there is over its quota.
    Quota(Box<Holdings>),
}

/// Where a request will fit, and when.
pub(super) struct Found {
    pub placements: Vec<ResourceAllocated>,
    pub start: Option<Time>,
}

impl Planner<'_> {
    /// With the least of each CPU range, and with the companions.
    pub(super) fn fit_least(
        &self,
        cluster: &Cluster<'_>,
        request: &ResourceRequest,
    ) -> Option<Vec<ResourceAllocated>> {
        let offer = self.fit(cluster, request, &request.need.with_more_cpu_at_most(0)).ok()??;
        Some(offer.all_placements().cloned().collect())
    }

    /// The live allocations on these nodes or in these pools, each once.
    pub(in crate::planner) fn holders_of(
        &self,
        nodes: impl Iterator<Item = NodeId>,
        pools: &NameMap<Count>,
    ) -> Vec<Arc<Allocation>> {
        let has_pool = |&number: &u64| {
            pools.iter().any(|(pool, _)| self.allocations.live(number).details.pools.get(pool).is_some())
        };
        let in_pools =
            self.waitlist.pooled.iter().copied().take_while(|_| !pools.is_empty()).filter(has_pool);
        let mut numbers: Vec<u64> = nodes.flat_map(|id| self.nodes.holders(id)).chain(in_pools).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers.into_iter().map(|number| self.allocations.live(number)).collect()
    }

    /// Around the reservations in force. `earlier` is the request's last one. Unless it `may_await`
    /// endings, only victims will do. One with victims has no start until they are revoked.
    pub fn plan(
        &self,
        waiting: &Arc<Waiting>,
        earlier: Option<Reservation>,
        may_await: bool,
    ) -> Result<(Reservation, Vec<AllocationId>), NoPlan> {
        let (request, cluster, mut cost) = (&waiting.request, self.after_reservations(waiting), 0);
        let first: Vec<_> =
            earlier.iter().flat_map(|plan| &plan.nodes).filter_map(|name| self.nodes.find(name)).collect();
        let preemption = self.find_victims(&cluster, waiting, &mut cost);
        let is_wanted = may_await || preemption.is_some();
        let natural = is_wanted.then(|| self.await_endings(&cluster, request, &first, &mut cost)).flatten();
        // Victims would be no quicker, unless they have been told already.
        let start = natural.as_ref().and_then(|found| found.start);
        let is_soon = start.is_some_and(|start| start <= self.now + self.settings.notice);
        let preemption = preemption
            .filter(|(_, victims)| !is_soon || victims.iter().all(|it| it.details.revoked.is_some()));
        let preempts = preemption.is_some();
        let (mut found, victims) = match preemption {
            Some((placements, victims)) => (Found { placements, start: None }, victims),
            None => (natural.filter(|_| may_await).ok_or(NoPlan::Room)?, Vec::new()),
        };
        if let Some(quota) = self.tenants.quota(&request.tenant) {
            let place = QueuePosition::Waiting(waiting.id.number());
            let takes = Holdings::of_parts(found.placements.iter(), &request.pools);
            if !self.excesses(quota, request, place, &takes).is_empty() {
                return Err(NoPlan::Quota(Box::new(takes)));
            }
        }
        let mut stay = (FIRST_STAY, self.now + FIRST_STAY);
        if let Some(earlier) =
            earlier.filter(|earlier| !preempts && earlier.start.is_none() && found.start.is_none())
        {
            // Moving at each change would give up the nodes that it has half drained.
            if self.now >= earlier.stay.1 {
                stay = (2 * earlier.stay.0, self.now + 2 * earlier.stay.0);
            } else if earlier.placements.iter().all(|placement| self.could_hold(placement)) {
                (found.placements, stay) = (earlier.placements, earlier.stay);
            }
        }
        let Found { placements, start } = found;
        let mut nodes: Vec<Name> = placements.iter().map(|placement| placement.node.clone()).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let (waiting, epoch) = (waiting.clone(), self.schedule.epoch);
        let (changes, withheld) = (0, OnceCell::new());
        let plan =
            Reservation { waiting, placements, start, preempts, cost, stay, nodes, epoch, changes, withheld };
        Ok((plan, victims.iter().map(|victim| victim.id).collect()))
    }

    fn could_hold(&self, placement: &ResourceAllocated) -> bool {
        self.state.node(&placement.node).is_some_and(|node| {
            let is_usable = node.record.state == NodeState::Ready && node.record.drained.is_none();
            is_usable
                && allotment_resources::ResourceAvailable::new(node.record.capacity.clone())
                    .can_fulfill_allocated(placement)
        })
    }

    /// The nodes in `first` are always among those looked at, so that a start never moves back.
    fn await_endings(
        &self,
        cluster: &Cluster<'_>,
        request: &ResourceRequest,
        first: &[NodeId],
        cost: &mut usize,
    ) -> Option<Found> {
        let mut most = ALLOCATIONS;
        loop {
            let (mut chosen, mut count) = (first.to_vec(), 0);
            let is_whole = placement::each_possible_node(cluster, request, |id| {
                chosen.push(id);
                count += self.nodes[id].allocations.max(1);
                count < most
            });
            let holders = self.holders_of(chosen.into_iter(), &request.pools).into_iter();
            let mut ending: Vec<_> =
                holders.map(|allocation| (self.ends_by(&allocation), allocation)).collect();
            // Of those with no end, the young are the likeliest to end soon.
            ending.sort_unstable_by_key(|(end, allocation)| {
                (end.is_none(), *end, Reverse(allocation.id.number))
            });
            let (ends, ending): (Vec<_>, Vec<_>) = ending.into_iter().unzip();
            *cost += ending.len();
            let mut future = Future::new(self, cluster, &ending);
            let found = future.first_fit(request).map(|(gone, placements)| {
                let Some(&end) = ends[..gone].last() else { return (Some(Time(0)), placements) };
                let over = end.map_or(gone, |_| gone + ends[gone..].partition_point(|&other| other == end));
                (end, future.fit_on_freed(over, request).unwrap_or(placements))
            });
            match found {
                Some((end, placements)) => {
                    return Some(Found { placements, start: end.map(|end| end.max(self.now)) });
                }
                None if is_whole => return None,
                None => most *= 4,
            }
        }
    }
}
