//! The nodes and pools as they are, or as they would be after some grants and endings.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::records::{Accounting, NodeId};
use crate::schedule::Withheld;
use crate::state::index::Measure;
use crate::state::{Nodes, Pools};
use crate::{Allocation, Node};

/// It reads as the real [`Nodes`], whose index knows nothing of the changes. Only a node that is taken by its id
/// shows them, and a search, which looks at each changed node by itself.
#[derive(Clone)]
pub(crate) struct Cluster<'a> {
    nodes: &'a Nodes,
    pub pools: Cow<'a, Pools>,
    changed: BTreeMap<NodeId, Node>,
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
        self.changed.get(&id).unwrap_or_else(|| &self.nodes[id])
    }
}

impl<'a> Cluster<'a> {
    pub fn new(nodes: &'a Nodes, pools: &'a Pools) -> Self {
        Self { nodes, pools: Cow::Borrowed(pools), changed: BTreeMap::new() }
    }

    pub fn changed(&self) -> &BTreeMap<NodeId, Node> {
        &self.changed
    }

    /// From the index where it can, which saves a visit to the node.
    pub fn free(&self, id: NodeId, measure: Measure) -> u64 {
        let indexed = || self.nodes.index().free[measure].value(id);
        self.changed.get(&id).map_or_else(indexed, |node| measure.of(&node.available))
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.changed.entry(id).or_insert_with(|| self.nodes[id].clone())
    }

    /// Takes a live allocation off, or puts one on.
    pub fn count(&mut self, allocation: &Allocation, change: Accounting) {
        if !allocation.details.pools.is_empty() {
            self.pools.to_mut().count(&allocation.details.pools, change).expect("its pools have granted it");
        }
        for placement in allocation.all_placements() {
            let id = self.nodes.find(&placement.node).expect("a node stays while it has grants");
            self.node_mut(id).count(placement, change).expect("its nodes have granted it");
        }
    }

    pub fn withhold(&mut self, withheld: &Withheld) {
        if !withheld.pools.is_empty() {
            // A pool that has been removed has nothing to withhold.
            _ = self.pools.to_mut().count(&withheld.pools, Accounting::Restore);
        }
        withheld
            .placements
            .iter()
            .for_each(|(id, placement)| self.node_mut(*id).available.restore(placement));
    }
}
