//! The table of nodes, kept in step with the placement index.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use allotment_resources::{Amount, GpuDevice, GpuMillis, Name, ResourceAllocated, ResourceAvailable};
use hashbrown::HashTable;
use itertools::Itertools;

use super::holders::Holders;
use super::index::Index;
use super::prefetch::TOGETHER;
use super::{Table, prefetch};
use crate::records::{Accounting, NodeId};
use crate::{Allocation, Error, Node, NodeRecord, ReplayError};

/// The part that a view shares.
#[derive(Debug, Clone, Default)]
pub(crate) struct NodeTable {
    pub by_id: Table<Node>,
    pub by_name: imbl::OrdMap<Name, NodeId>,
    /// The CPU, memory and GPUs of them all.
    pub capacity: [u128; 3],
}

impl std::ops::Index<NodeId> for NodeTable {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.by_id.get(id.0.into()).expect("an id is dropped with its node")
    }
}

impl NodeTable {
    fn up_to(&self, end: usize) -> impl Iterator<Item = (NodeId, &Node)> {
        (0..end as u32).filter_map(|at| Some((NodeId(at), self.by_id.get(at.into())?)))
    }

    fn count(&mut self, record: &NodeRecord, change: fn(u128, u128) -> u128) {
        let node = &record.capacity;
        let amounts = [
            node.amounts[Amount::Cpu],
            node.amounts[Amount::Memory],
            GpuMillis::CARD.0 * node.gpus.len() as u64,
        ];
        self.capacity.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum = change(*sum, amount.into()));
    }

    fn get_mut(&mut self, id: NodeId) -> &mut Node {
        self.by_id.get_mut(id.0.into()).expect("an id is dropped with its node")
    }
}

#[derive(Default)]
pub(crate) struct Nodes {
    table: NodeTable,
    index: Index,
    /// Each grant and release looks a name up, so this is small: a part of the name's hash, and the id.
    ids: HashTable<(u32, NodeId)>,
    hasher: foldhash::fast::RandomState,
    names: Vec<Name>,
    holders: Vec<Holders>,
    vacant: BTreeSet<NodeId>,
    /// Which nodes report, or have granted, the GPU with each UUID.
    by_gpu: BTreeSet<(u128, NodeId)>,
    /// A replay leaves the accounts empty, and at its end counts only the allocations that are still live.
    is_deferred: bool,
}

impl std::ops::Index<NodeId> for Nodes {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.table[id]
    }
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn table(&self) -> &NodeTable {
        &self.table
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn find(&self, name: &str) -> Option<NodeId> {
        let hash = self.hasher.hash_one(name);
        self.ids
            .find(hash, |&(part, id)| part == hash as u32 && self.names[id.at()] == name)
            .map(|&(_, id)| id)
    }

    /// Each placement of a live allocation, or of one that has just ended, with its node.
    pub fn of<'a>(
        &self,
        allocation: &'a Allocation,
    ) -> impl Iterator<Item = (NodeId, &'a ResourceAllocated)> {
        allocation
            .all_placements()
            .map(|it| (self.find(&it.node).expect("a node stays while it has grants"), it))
    }

    fn known(&self, name: &Name) -> Result<NodeId, ReplayError> {
        self.find(name).ok_or_else(|| ReplayError::UnknownNode(name.clone()))
    }

    pub fn known_to_caller(&self, name: &Name) -> Result<NodeId, Error> {
        self.find(name).ok_or_else(|| Error::UnknownNode(name.clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.table.up_to(self.holders.len())
    }

    /// The nodes that report the GPU with this UUID, or have granted it.
    pub fn with_gpu(&self, uuid: u128) -> impl Iterator<Item = NodeId> {
        self.by_gpu.range((uuid, NodeId(0))..=(uuid, NodeId(u32::MAX))).map(|&(_, id)| id)
    }

    /// The numbers of the allocations on a node, oldest first.
    pub fn holders(&self, id: NodeId) -> Vec<u64> {
        self.some_holders(id, 0, usize::MAX)
    }

    /// At `most` so many of them, `from` that number on.
    pub fn some_holders(&self, id: NodeId, from: u64, most: usize) -> Vec<u64> {
        self.holders[id.at()].some(from, most)
    }

    /// Whether an allocation on the node has the same usual port as the grant `number`.
    pub fn has_port_of(&self, id: NodeId, number: u64) -> bool {
        self.holders[id.at()].has_port_of(number)
    }

    /// Adds a node, or replaces its record under its grants.
    pub(super) fn put(&mut self, record: &Arc<NodeRecord>) {
        self.table.count(record, u128::saturating_add);
        let Some(id) = self.find(record.name()) else { return self.add(record) };
        self.table.count(&self[id].record.clone(), u128::saturating_sub);
        let node = self.table.get_mut(id);
        if node.record.capacity == record.capacity
            && node.record.agent == record.agent
            && node.record.renamed_gpus == record.renamed_gpus
        {
            node.record = record.clone();
            return self.index.update_flags(id, node);
        }
        self.index.remove(id, node);
        uuids(node).for_each(|uuid| _ = self.by_gpu.remove(&(uuid, id)));
        node.record = record.clone();
        node.fit_to_record();
        self.enter(id);
    }

    fn enter(&mut self, id: NodeId) {
        let node = &self.table[id];
        self.by_gpu.extend(uuids(node).map(|uuid| (uuid, id)));
        self.index.insert(id, node);
        if !self.is_deferred {
            self.index.update_all_free(id, node);
        }
    }

    fn add(&mut self, record: &Arc<NodeRecord>) {
        let id = self.vacant.pop_first().unwrap_or_else(|| {
            self.holders.push(Holders::Few(Vec::new()));
            self.names.push(Name::default());
            NodeId(self.holders.len() as u32 - 1)
        });
        let available = ResourceAvailable::new(record.capacity.clone());
        let node = Node { record: record.clone(), available, allocations: 0 };
        self.table.by_id.insert(id.0.into(), node);
        self.enter(id);
        self.table.by_name.insert(record.name().clone(), id);
        self.names[id.at()] = record.name().clone();
        let hash = |id: NodeId| self.hasher.hash_one(self.names[id.at()].as_str());
        self.ids.insert_unique(hash(id), (hash(id) as u32, id), |&(_, id)| hash(id));
    }

    pub(super) fn remove(&mut self, name: &Name) -> Result<(), ReplayError> {
        let id = self.known(name)?;
        let node = (self[id].allocations == 0).then(|| self.table.by_id.remove(id.0.into())).flatten();
        let node = node.ok_or_else(|| ReplayError::NodeInUse(name.clone()))?;
        self.index.remove(id, &node);
        uuids(&node).for_each(|uuid| _ = self.by_gpu.remove(&(uuid, id)));
        self.table.count(&node.record, u128::saturating_sub);
        self.table.by_name.remove(name);
        _ = self
            .ids
            .find_entry(self.hasher.hash_one(name.as_str()), |known| known.1 == id)
            .map(|it| it.remove());
        self.vacant.insert(id);
        Ok(())
    }

    pub(super) fn defer_accounts(&mut self) {
        self.is_deferred = true;
    }

    pub(super) fn build_accounts(
        &mut self,
        live: impl Iterator<Item = Arc<Allocation>>,
    ) -> Result<(), ReplayError> {
        for some in &live.chunks(TOGETHER) {
            let some: Vec<_> = some.collect();
            self.prefetch_nodes(some.iter().map(Arc::as_ref));
            some.iter().try_for_each(|allocation| self.count_now(allocation, Accounting::Restore))?;
        }
        self.is_deferred = false;
        self.table.up_to(self.holders.len()).for_each(|(id, node)| self.index.update_all_free(id, node));
        Ok(())
    }

    /// For allocations that are about to be counted.
    pub fn prefetch<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) {
        if !self.is_deferred {
            self.prefetch_nodes(allocations);
        }
    }

    /// Each step is a short loop, so that its misses overlap.
    fn prefetch_nodes<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) {
        let placements = allocations.filter_map(|it| it.placements.first());
        let mut hashed = Vec::with_capacity(placements.size_hint().1.unwrap_or(0));
        hashed.extend(placements.map(|it| (self.hasher.hash_one(it.node.as_str()), it)));
        // By the hash alone, which is enough for a hint.
        let found = |(hash, it)| Some((self.ids.find(hash, |known| known.0 == hash as u32)?.1, it));
        let mut ids = Vec::with_capacity(hashed.len());
        ids.extend(hashed.iter().copied().filter_map(found));
        for &(id, placement) in &ids {
            prefetch(&self[id]);
            prefetch(&self.holders[id.at()]);
            prefetch(&self.names[id.at()]);
            if !self.is_deferred {
                self.index.prefetch(id, placement);
            }
        }
        for &(id, placement) in &ids {
            self.holders[id.at()].prefetch();
            if !self.is_deferred {
                self.index.prefetch_rungs(id, placement);
            }
            if !placement.gpus.is_empty() {
                prefetch(&*placement.gpus);
                prefetch(self[id].available.gpu());
            }
        }
    }

    pub(super) fn count(&mut self, allocation: &Allocation, change: Accounting) -> Result<(), ReplayError> {
        if self.is_deferred { Ok(()) } else { self.count_now(allocation, change) }
    }

    fn count_now(&mut self, allocation: &Allocation, change: Accounting) -> Result<(), ReplayError> {
        for placement in allocation.all_placements() {
            let id = self.known(&placement.node)?;
            let node = self.table.get_mut(id);
            let cards_changed = node.count(placement, change)?;
            if cards_changed {
                let changed = placement.gpus.iter().filter_map(|gpu| GpuDevice::uuid(&gpu.id));
                changed.for_each(|uuid| _ = self.by_gpu.remove(&(uuid, id)));
                self.by_gpu.extend(uuids(node).map(|uuid| (uuid, id)));
            }
            node.allocations = self.holders[id.at()].count(allocation.id.number, change);
            if !self.is_deferred {
                self.index.update_free(id, node, placement);
            }
        }
        // Its holder's node answers for it, and so must not go before it does.
        if let Some(holder) = &allocation.holder {
            let id = self.known(&holder.node)?;
            self.table.get_mut(id).allocations = self.holders[id.at()].count(allocation.id.number, change);
        }
        Ok(())
    }

    /// Builds the table again from the records and `allocations`, and compares.
    pub fn cross_check<'a>(&self, allocations: impl Iterator<Item = &'a Arc<Allocation>>) {
        let mut fresh = Self::default();
        for (_, node) in self.iter() {
            fresh.put(&node.record);
        }
        for allocation in allocations {
            fresh.count(allocation, Accounting::Restore).expect("a live allocation's nodes are registered");
        }
        assert_eq!((self.len(), self.table.by_name.len()), (fresh.len(), fresh.len()), "names of nodes");
        assert_eq!(self.table.capacity, fresh.table.capacity, "the capacity of the cluster");
        for ((id, node), (fresh_id, expected)) in self.iter().zip(fresh.iter()) {
            assert_eq!(node, expected);
            assert_eq!(self.holders(id), fresh.holders(fresh_id), "holders of {}", node.record.name());
            assert_eq!(self.find(node.record.name()), Some(id));
            assert_eq!(self.table.by_name.get(node.record.name()), Some(&id));
        }
        let by_gpu = self.iter().flat_map(|(id, node)| uuids(node).map(move |uuid| (uuid, id)));
        assert_eq!(self.by_gpu, by_gpu.collect(), "the nodes of each GPU");
        let mut index = Index::default();
        for (id, node) in self.iter() {
            index.insert(id, node);
            index.update_all_free(id, node);
        }
        assert!(self.index == index, "the placement index is out of step with the nodes");
    }
}

fn uuids(node: &Node) -> impl Iterator<Item = u128> {
    node.available.gpu().iter().filter_map(|card| GpuDevice::uuid(&card.id))
}
