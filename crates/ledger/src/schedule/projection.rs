//! The cluster as it will be when some of its allocations have ended.
//!
//! It follows the events, so it stays true between calls, and work on it can stop and resume.

use std::collections::BTreeMap;

use allotment_resources::Name;
use foldhash::HashMap;

use crate::records::{Accounting, NodeId};
use crate::state::Nodes;
use crate::{Allocation, Node};

#[derive(Default)]
pub(crate) struct Projection {
    /// The others are as they are now.
    pub nodes: BTreeMap<NodeId, Node>,
    /// The numbers of the live allocations that will have ended, as a bitmap in words of 64. A set of a million
    /// would hold other calls up each time that it grew.
    gone: HashMap<u64, u64>,
    /// What they hold of pools.
    pub freed: BTreeMap<Name, u64>,
}

impl Projection {
    pub fn is_gone(&self, number: u64) -> bool {
        self.gone.get(&(number / 64)).is_some_and(|word| word & (1 << (number % 64)) != 0)
    }

    pub fn node_mut(&mut self, real: &Nodes, id: NodeId) -> &mut Node {
        self.nodes.entry(id).or_insert_with(|| real[id].clone())
    }

    pub fn take_off(&mut self, real: &Nodes, allocation: &Allocation) {
        real.of(allocation).for_each(|(id, _)| _ = self.node_mut(real, id));
        self.count(real, allocation, Accounting::AddBack);
        self.set_gone(allocation, true);
    }

    pub fn put_back(&mut self, real: &Nodes, allocation: &Allocation) {
        self.count(real, allocation, Accounting::Restore);
        self.set_gone(allocation, false);
    }

    pub fn follow_grant(&mut self, real: &Nodes, allocation: &Allocation, will_be_gone: bool) {
        if will_be_gone {
            self.set_gone(allocation, true)
        } else {
            self.count(real, allocation, Accounting::Restore)
        }
    }

    pub fn follow_ending(&mut self, real: &Nodes, allocation: &Allocation) {
        if self.is_gone(allocation.id.number) {
            self.set_gone(allocation, false);
        } else {
            self.count(real, allocation, Accounting::AddBack);
        }
    }

    /// `node` is `None` if it has been removed.
    pub fn follow_node(&mut self, id: NodeId, node: Option<&Node>) {
        match (self.nodes.get_mut(&id), node) {
            (Some(ours), Some(node)) => {
                ours.record = node.record.clone();
                ours.fit_to_record();
            }
            _ => _ = self.nodes.remove(&id),
        }
    }

    fn count(&mut self, real: &Nodes, allocation: &Allocation, change: Accounting) {
        for (id, placement) in real.of(allocation) {
            if let Some(node) = self.nodes.get_mut(&id) {
                node.count(placement, change).expect("it has followed every grant");
            }
        }
    }

    fn set_gone(&mut self, allocation: &Allocation, is_gone: bool) {
        let number = allocation.id.number;
        let (word, bit) = (self.gone.entry(number / 64).or_default(), 1 << (number % 64));
        *word = if is_gone { *word | bit } else { *word & !bit };
        if *word == 0 {
            self.gone.remove(&(number / 64));
        }
        for (pool, count) in allocation.details.pools.iter() {
            let freed = self.freed.entry(pool.clone()).or_default();
            *freed = if is_gone { *freed + count.0 } else { *freed - count.0 };
        }
    }
}
