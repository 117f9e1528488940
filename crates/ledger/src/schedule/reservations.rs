//! A reservation: the placements that a blocked request will get, and when.
//!
//! Of each amount in it, the allocations that end by the start will free a part. The rest must be free already, and is
//! withheld from whatever would outlast the start.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Count, Name, NameMap, ResourceAllocated, ResourceAvailable};
use fixedbitset::FixedBitSet;

use super::Projection;
use crate::records::NodeId;
use crate::state::Nodes;
use crate::{Allocation, Holdings, Time, Waiting};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PlanKind {
    /// For allocations that end by themselves.
    Awaits,
    /// For revoked ones alone.
    Preempts,
    /// For ones without a walltime that have outlasted its stay, and may never end.
    Dormant,
    /// No plan was found. It is kept so that the search is not made again at once.
    Hopeless,
}

/// How long a reservation without a start keeps resources idle while none of the allocations that it waits for ends.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Stay {
    pub length: Duration,
    pub until: Time,
    /// The number of the last grant before it began.
    pub began_after: u64,
    /// Allocations without a walltime up to this number have outlasted a stay, and no plan counts on their ending.
    pub stuck_up_to: u64,
    pub lapses: u32,
}

/// What decides whether a reservation binds a request.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub priority: i32,
    /// By when its resources would return.
    pub end: Option<Time>,
    /// By when work without a walltime is taken to be over.
    pub horizon: Time,
}

/// What a plan was made from, and so when it should be made again.
pub(crate) struct Basis {
    /// The ready nodes that could serve the request if they were empty.
    pub able: Arc<FixedBitSet>,
    /// The reservations that came before, as [`Plans::made`](super::Plans::made) gives them.
    pub after: Vec<(u64, bool)>,
    pub made_at: Time,
    /// In steps.
    pub cost: u64,
    /// Time alone changes the answer then.
    pub review_at: Time,
    /// Something has happened that may change the answer. Until it is made again, it can still be kept.
    pub has_changed: bool,
}

pub(crate) struct Reservation {
    pub waiting: Arc<Waiting>,
    pub kind: PlanKind,
    /// By node, with the companions. It has none if the request's pools will be free only after its nodes.
    pub placements: Vec<ResourceAllocated>,
    /// Of the tenant's quota.
    pub takes: Holdings,
    /// `None` if it rests on allocations that have no walltime.
    pub start: Option<Time>,
    pub stay: Stay,
    pub basis: Basis,
    /// Its nodes and pools at the start, with what earlier reservations will have taken there.
    pub then: Projection,
    /// What must stay free now on each of its nodes, by their names.
    pub kept: Vec<(NodeId, ResourceAllocated)>,
    /// What it and the earlier reservations need of its pools.
    pub pools: NameMap<Count>,
    /// The victims that have yet to be told.
    pub to_revoke: Vec<u64>,
}

impl Basis {
    /// Whether the room that the allocation holds could serve the request.
    pub fn is_near(&self, waiting: &Waiting, real: &Nodes, allocation: &Allocation) -> bool {
        shares_pool(waiting, allocation) || real.of(allocation).any(|(id, _)| self.able.contains(id.at()))
    }
}

fn shares_pool(waiting: &Waiting, allocation: &Allocation) -> bool {
    allocation.details.pools.iter().any(|(pool, _)| waiting.request.pools.get(pool).is_some())
}

/// Those on one node, of placements that are sorted by their nodes.
pub(crate) fn on_node<'a>(placements: &'a [ResourceAllocated], node: &Name) -> &'a [ResourceAllocated] {
    let rest = &placements[placements.partition_point(|it| it.node < *node)..];
    &rest[..rest.partition_point(|it| it.node == *node)]
}

impl Reservation {
    pub fn is_active(&self) -> bool {
        matches!(self.kind, PlanKind::Awaits | PlanKind::Preempts)
    }

    /// Whether it drains its nodes without knowing for how long.
    pub fn is_staying(&self) -> bool {
        self.kind == PlanKind::Awaits && self.start.is_none()
    }

    pub fn review_at(&self) -> Time {
        if self.is_staying() { self.basis.review_at.min(self.stay.until) } else { self.basis.review_at }
    }

    pub fn binds(&self, Claim { priority, end, horizon }: Claim) -> bool {
        match (self.kind, self.start) {
            (PlanKind::Awaits, Some(start)) => end.map_or(start <= horizon, |end| end > start),
            (PlanKind::Awaits, None) => end.is_none_or(|end| end > horizon),
            // Victims mostly leave long before their leases run out, so nothing fits in before them.
            (PlanKind::Preempts, _) => true,
            (PlanKind::Dormant, _) => priority < self.waiting.request.priority && end > Some(horizon),
            (PlanKind::Hopeless, _) => false,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.kept.iter().map(|(_, kept)| &kept.node)
    }

    fn position(&self, node: &Name) -> Option<usize> {
        self.kept.binary_search_by(|(_, kept)| kept.node.cmp(node)).ok()
    }

    /// What must stay free now of each of its pools.
    pub fn kept_pools(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.pools
            .iter()
            .map(|(pool, count)| (pool, count.0.saturating_sub(*self.then.freed.get(pool).unwrap_or(&0))))
    }

    /// Whether it keeps anything on these nodes, or of these pools.
    pub fn concerns<'a>(
        &self,
        mut placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> bool {
        placements.any(|it| self.position(&it.node).is_some_and(|at| !self.kept[at].1.is_nothing()))
            || (!pools.is_empty()
                && self.kept_pools().any(|(pool, count)| count > 0 && pools.get(pool).is_some()))
    }

    /// Works `kept` out, for a new one.
    pub fn keep_nodes(&mut self, real: &Nodes) {
        let mut then = std::mem::take(&mut self.then.nodes);
        for wanted in self.placements.chunk_by(|a, b| a.node == b.node) {
            let Some(id) = real.find(&wanted[0].node) else { continue };
            let node = then.remove(&id).unwrap_or_else(|| real[id].clone());
            self.kept.push((id, real[id].available.must_keep(&node.available, wanted)));
            self.then.nodes.insert(id, node);
        }
    }

    /// Says whether it has the node.
    fn keep_again(&mut self, real: &Nodes, node: &Name) -> bool {
        let Some((id, kept)) = self.position(node).map(|at| &mut self.kept[at]) else { return false };
        *kept =
            real[*id].available.must_keep(&self.then.nodes[id].available, on_node(&self.placements, node));
        true
    }

    fn holds_part_of(&self, allocation: &Allocation) -> bool {
        shares_pool(&self.waiting, allocation)
            || allocation.all_placements().any(|it| self.position(&it.node).is_some())
    }

    pub(super) fn follow_grant(&mut self, real: &Nodes, allocation: &Allocation, claim: Claim) {
        if self.holds_part_of(allocation) {
            let will_be_gone = claim.end.is_some_and(|end| end <= self.start.unwrap_or(claim.horizon));
            let will_be_gone = will_be_gone && self.kind != PlanKind::Preempts;
            self.then.follow_grant(real, allocation, will_be_gone);
            allocation.all_placements().for_each(|it| _ = self.keep_again(real, &it.node));
            // One that it does not bind may have taken its room.
            self.basis.has_changed |= !will_be_gone;
        }
    }

    pub(super) fn follow_ending(&mut self, real: &Nodes, allocation: &Allocation, now: Time) {
        let is_gone = self.then.is_gone(allocation.id.number);
        let is_victim = is_gone && self.kind == PlanKind::Preempts;
        if is_gone || self.holds_part_of(allocation) {
            self.then.follow_ending(real, allocation);
            allocation.all_placements().for_each(|it| _ = self.keep_again(real, &it.node));
            if !is_gone {
                self.stay.until = now + self.stay.length;
            }
        }
        self.basis.has_changed |= !is_victim && self.basis.is_near(&self.waiting, real, allocation);
    }

    /// Says whether it can still be kept.
    pub(super) fn follow_node(&mut self, real: &Nodes, id: NodeId, name: &Name) -> bool {
        self.basis.has_changed = true;
        if self.position(name).is_none() {
            return true;
        }
        let could_hold = real.index().usable.contains(id.at()) && {
            let empty = ResourceAvailable::new(real[id].record.capacity.clone());
            on_node(&self.placements, name).iter().all(|it| empty.can_fulfill_allocated(it))
        };
        self.then.follow_node(id, could_hold.then(|| &real[id]));
        could_hold && self.keep_again(real, name)
    }
}
