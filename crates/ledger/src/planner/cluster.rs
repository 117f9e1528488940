//! The nodes and pools as they are, or as they would be after some grants and endings.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use allotment_resources::{Count, Name, NameMap, ResourceAllocated, ResourceAvailable};

use crate::records::{Accounting, NodeId};
use crate::schedule::{Budget, LabelValues, Reservation, Schedule, Selections, Window};
use crate::state::index::Measure;
use crate::state::{Nodes, Pools};
use crate::{Allocation, Node, RejectionKind};

/// It reads as the real [`Nodes`], whose index knows nothing of the changes. Only a node that is taken by its id
/// shows them, and a search, which looks at each changed node by itself.
#[derive(Clone)]
pub(crate) struct Cluster<'a> {
    nodes: &'a Nodes,
    pub pools: Cow<'a, Pools>,
    changed: Cow<'a, BTreeMap<NodeId, Node>>,
    /// Where it is set, a node that is not changed has only what the bookings leave. That is never more than the index says.
    pub window: Option<Window<'a>>,
    pub budget: &'a Budget,
    pub selections: &'a Selections,
    pub label_values: &'a RefCell<LabelValues>,
    /// The node at which a search among the values of a label begins, and that at which it last met its limit.
    pub resume_at: Option<NodeId>,
    pub stopped_at: Cell<Option<NodeId>>,
}

impl std::ops::Deref for Cluster<'_> {
    type Target = Nodes;

    fn deref(&self) -> &Nodes {
        self.nodes
    }
}

impl std::ops::Index<NodeId> for Cluster<'_> {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        self.changed.get(&id).unwrap_or_else(|| self.unchanged(id))
    }
}

impl<'a> Cluster<'a> {
    pub fn new(nodes: &'a Nodes, pools: &'a Pools, schedule: &'a Schedule) -> Self {
        let Schedule { budget, selections, label_values, .. } = schedule;
        let (pools, changed) = (Cow::Borrowed(pools), Cow::Owned(BTreeMap::new()));
        Self {
            nodes,
            pools,
            changed,
            window: None,
            budget,
            selections,
            label_values,
            resume_at: None,
            stopped_at: Cell::new(None),
        }
    }

    /// With these nodes in place of the real ones.
    pub fn overlaid(self, changed: &'a BTreeMap<NodeId, Node>) -> Self {
        Self { changed: Cow::Borrowed(changed), ..self }
    }

    /// With what the bookings leave of its nodes, and of these pools.
    pub fn within(mut self, window: Window<'a>, pools: &NameMap<Count>) -> Self {
        for (pool, _) in pools.iter() {
            if let Some(left) = window.pool(pool, RejectionKind::NotNow) {
                let free = self.pools.get(pool).available().0;
                self.count_pool(pool, free.saturating_sub(left), Accounting::Restore);
            }
        }
        Self { window: Some(window), ..self }
    }

    #[inline]
    fn unchanged(&self, id: NodeId) -> &'a Node {
        self.window
            .as_ref()
            .and_then(|it| it.node(id, RejectionKind::NotNow))
            .unwrap_or_else(|| &self.nodes[id])
    }

    #[inline]
    pub fn is_booked(&self, id: NodeId) -> bool {
        self.window.as_ref().is_some_and(|window| window.is_booked(id))
    }

    /// Whether a booking takes it whole, which is quick to know.
    #[inline]
    pub fn is_closed(&self, id: NodeId) -> bool {
        self.window.as_ref().is_some_and(|window| window.is_closed(id)) && !self.changed.contains_key(&id)
    }

    /// What a node has left now or, for `Never`, would have with no grants and no intruders.
    pub fn offer(&self, id: NodeId, kind: RejectionKind) -> Cow<'_, ResourceAvailable> {
        let booked =
            self.window.as_ref().filter(|_| kind == RejectionKind::Never).and_then(|it| it.node(id, kind));
        match (booked, kind) {
            (Some(node), _) => Cow::Borrowed(&node.available),
            (None, RejectionKind::Never) => self.nodes[id].offer(kind),
            (None, RejectionKind::NotNow) => Cow::Borrowed(&self[id].available),
        }
    }

    pub fn changed(&self) -> &BTreeMap<NodeId, Node> {
        &self.changed
    }

    /// From the index where it can, which saves a visit to the node.
    pub fn free(&self, id: NodeId, measure: Measure) -> u64 {
        let indexed = || self.nodes.index().free[measure].value(id);
        self.changed.get(&id).map_or_else(indexed, |node| measure.of(&node.available))
    }

    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.budget.spend(4);
        let node = self.unchanged(id);
        self.changed.to_mut().entry(id).or_insert_with(|| node.clone())
    }

    /// Takes a live allocation off, or puts one on.
    pub fn count(&mut self, allocation: &Allocation, change: Accounting) {
        if !allocation.details.pools.is_empty() {
            self.pools.to_mut().count(&allocation.details.pools, change).expect("its pools have granted it");
        }
        for (id, placement) in self.nodes.of(allocation) {
            self.node_mut(id).count(placement, change).expect("its nodes have granted it");
        }
    }

    /// Each reservation is a limit at a time of its own, so the greatest counts, and not their sum.
    pub fn withhold(&mut self, reservations: &[&Reservation]) {
        let (mut nodes, mut pools) =
            (BTreeMap::<NodeId, Cow<'_, ResourceAllocated>>::new(), BTreeMap::<&Name, u64>::new());
        for reservation in reservations {
            for (id, kept) in reservation.kept.iter().filter(|(_, kept)| !kept.is_nothing()) {
                nodes.entry(*id).and_modify(|most| most.to_mut().cover(kept)).or_insert(Cow::Borrowed(kept));
            }
            for (pool, count) in reservation.kept_pools() {
                pools.entry(pool).and_modify(|most| *most = count.max(*most)).or_insert(count);
            }
        }
        nodes.into_iter().for_each(|(id, kept)| self.node_mut(id).available.restore(&kept));
        for (pool, count) in pools {
            self.count_pool(pool, count, Accounting::Restore);
        }
    }

    /// A pool that has been removed has nothing to count.
    pub fn count_pool(&mut self, pool: &Name, count: u64, change: Accounting) {
        _ = self.pools.to_mut().count(&[(pool.clone(), Count(count))].into_iter().collect(), change);
    }
}
