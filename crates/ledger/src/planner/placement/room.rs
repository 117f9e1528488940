//! What the nodes have left while a gang or a set is being fitted, before anything is granted.

use std::borrow::Cow;

use allotment_resources::{Amount, Amounts, Demand, ResourceAllocated, ResourceAvailable};
use fixedbitset::FixedBitSet;
use foldhash::HashMap;

use super::filter::{Filter, select};
use super::search::Search;
use crate::RejectionKind;
use crate::planner::Cluster;
use crate::records::NodeId;

/// So few nodes are quicker to visit than to ask the index about.
const FEW: usize = 8;

/// How many processes go on each node.
pub(super) type Counts = Vec<(NodeId, u64)>;

#[derive(Clone)]
pub(super) struct Room<'a> {
    pub nodes: &'a Cluster<'a>,
    /// For `Never`, every node is empty, ready and undrained.
    kind: RejectionKind,
    allowed: &'a FixedBitSet,
    /// The nodes that earlier parts took from. They only have less, so the index still omits none that fits.
    used: HashMap<NodeId, ResourceAvailable>,
}

impl<'a> Room<'a> {
    pub fn new(nodes: &'a Cluster<'a>, kind: RejectionKind) -> Self {
        let allowed = if kind == RejectionKind::Never { &nodes.index().all } else { &nodes.index().usable };
        Self { nodes, kind, allowed, used: HashMap::default() }
    }

    pub fn allowed(&self) -> &'a FixedBitSet {
        self.allowed
    }

    /// `allowed` is a subset of this room's.
    pub fn only(&self, allowed: &'a FixedBitSet) -> Self {
        Self { allowed, ..self.clone() }
    }

    pub fn available(&self, id: NodeId) -> Cow<'_, ResourceAvailable> {
        self.used.get(&id).map_or_else(|| self.nodes.offer(id, self.kind), Cow::Borrowed)
    }

    /// How many processes of `demand` the node can take.
    pub fn fit(&self, id: NodeId, demand: &Demand) -> u64 {
        self.nodes.budget.spend(self.steps_of_a_look());
        let is_open = self.allowed.contains(id.at()) && !self.nodes.is_closed(id);
        if is_open { self.available(id).room_for(demand) } else { 0 }
    }

    /// Whether the index knows all that an allowed node has left.
    fn is_as_indexed(&self, id: NodeId) -> bool {
        let is_unchanged =
            || self.nodes.index().not_held.contains(id.at()) && !self.nodes.changed().contains_key(&id);
        self.allowed.contains(id.at())
            && !self.used.contains_key(&id)
            && !self.nodes.is_booked(id)
            && (self.kind == RejectionKind::Never || is_unchanged())
    }

    fn steps_of_a_look(&self) -> usize {
        if self.kind == RejectionKind::Never { 3 } else { 1 }
    }

    /// Whether these nodes together have so much.
    pub fn has_in_all(&self, nodes: &FixedBitSet, needed: &Amounts) -> bool {
        let mut lacking = *needed;
        self.nodes.budget.spend(2 + nodes.len() / 2048);
        nodes.ones().any(|at| {
            self.nodes.budget.spend(1);
            let available = self.available(NodeId(at as u32));
            lacking.iter_mut().for_each(|(amount, lack)| *lack = lack.saturating_sub(available.free(amount)));
            lacking.is_zero()
        })
    }

    /// The allowed nodes that match the demand's selector.
    pub fn selected(&self, demand: &Demand) -> FixedBitSet {
        let mut nodes = self.allowed.clone();
        if let Some(selector) = &demand.selector {
            nodes.intersect_with(&select(self.nodes, selector));
        }
        nodes
    }

    /// Shows `visit` each node of `among` that can take `least` processes, with how many it can take,
    /// until it returns false. They must all match the demand's selector.
    pub fn walk(
        &self,
        demand: &Demand,
        least: u64,
        among: &FixedBitSet,
        mut visit: impl FnMut(NodeId, u64) -> bool,
    ) {
        let index = self.nodes.index();
        let needs =
            if self.kind == RejectionKind::Never { &index.total } else { &index.free }.needs_of(demand);
        let fit = |id| {
            // A visit to the node costs several cache misses.
            let Some(needs) = needs.as_ref().filter(|_| self.is_as_indexed(id)) else {
                return self.fit(id, demand);
            };
            let fit = needs.iter().map(|(ladder, need)| ladder.value(id) / need).min().unwrap_or(u64::MAX);
            debug_assert_eq!(fit, self.available(id).room_for(demand));
            self.nodes.budget.spend(self.steps_of_a_look());
            fit
        };
        self.candidates(demand, least, among, |id| {
            Some(fit(id)).filter(|&fit| fit >= least).is_none_or(|fit| visit(id, fit))
        });
    }

    /// Like `walk`, but it looks at no node, and so may show some that can take fewer.
    pub fn candidates(
        &self,
        demand: &Demand,
        least: u64,
        among: &FixedBitSet,
        visit: impl FnMut(NodeId) -> bool,
    ) {
        self.nodes.budget.spend(4 + among.len() / 2048);
        // Under an overlay, the search would look at every changed node first.
        if among.ones().nth(FEW.max(self.nodes.changed().len() / 4)).is_none() {
            among.ones().map(|at| NodeId(at as u32)).all(visit);
            return;
        }
        let share = demand.share(least);
        if self.nodes.changed().is_empty() || super::fits(self.nodes, &share, RejectionKind::Never) {
            let filter = Filter::new(self.nodes, &share, self.kind);
            Search::new(self.nodes, &share, &filter).among(among).candidates().all(visit);
        }
    }

    /// Takes `counts`, which fit, with the least CPU of a range.
    pub fn take(&mut self, demand: &Demand, counts: &Counts) -> Option<Vec<ResourceAllocated>> {
        let take = |&(id, processes): &(NodeId, u64)| {
            self.nodes.budget.spend(6);
            let mut left = self.available(id).into_owned();
            let allocated =
                ResourceAllocated { processes: processes as u32, ..left.minimum(&demand.share(processes))? };
            left.subtract(&allocated).ok()?;
            self.used.insert(id, left);
            Some(allocated)
        };
        counts.iter().map(take).collect()
    }

    /// Counts a placement that is known to fit.
    pub fn hold(&mut self, placement: &ResourceAllocated) {
        self.left_on(placement).restore(placement);
    }

    /// Undoes `hold`.
    pub fn let_go(&mut self, placement: &ResourceAllocated) {
        self.left_on(placement).add_back(placement).expect("it was held");
    }

    fn left_on(&mut self, placement: &ResourceAllocated) -> &mut ResourceAvailable {
        let id = self.nodes.find(&placement.node).expect("it was just placed there");
        self.used.entry(id).or_insert_with(|| self.nodes.offer(id, self.kind).into_owned())
    }

    /// Gives a placement as much more of its CPU range as is left.
    pub fn top_up(&mut self, placement: &mut ResourceAllocated, demand: &Demand) {
        if let Some(left) = self.nodes.find(&placement.node).and_then(|id| self.used.get_mut(&id)) {
            let more = demand.more_cpu.min(left.free(Amount::Cpu));
            left.amounts[Amount::Cpu].take(more);
            placement.amounts[Amount::Cpu] += more;
        }
    }
}
