//! A node: what its agent reports, what is stored of it, and what is left on it.

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::{ArithmeticError, Name, NodeCapacity, ResourceAllocated, ResourceAvailable};
use serde::{Deserialize, Serialize};

use crate::RejectionKind;

/// A node's place in the table and in every index. It is not stored, and is reused after a removal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

impl NodeId {
    pub fn at(self) -> usize {
        self.0 as usize
    }
}

/// Which machine reports a node. All empty for an agent that does not say.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentIdentity {
    pub id: Name,
    pub boot_id: Name,
    pub host: Name,
    /// Zero if the agent answers for no holders.
    pub pid_namespace: u64,
}

impl AgentIdentity {
    /// Names the machine for a person. Clones share a host name, so the address goes with it.
    pub fn describe(&self, node: &NodeCapacity) -> Name {
        if self.host.is_empty() || self.host == node.address {
            node.address.clone()
        } else {
            smol_str::format_smolstr!("{} ({})", self.host, node.address)
        }
    }
}

/// A checked heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeReport {
    pub capacity: Arc<NodeCapacity>,
    pub ephemeral: bool,
    pub agent: AgentIdentity,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeState {
    Ready,
    Suspect,
    Lost,
}

/// All that is stored of a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub capacity: Arc<NodeCapacity>,
    pub agent: AgentIdentity,
    pub incarnation: u64,
    pub state: NodeState,
    /// The reason, while it is drained.
    pub drained: Option<Name>,
    pub ephemeral: bool,
    /// An ephemeral node that has shut down, and goes with its last grant.
    pub departed: bool,
    /// Its agent shut down cleanly, so its silence says nothing of the network.
    pub stopped: bool,
    /// Each id that was granted and is no longer reported, with the positions of the devices that may be
    /// the same hardware. Those get no grants while that id has any.
    pub renamed_gpus: Box<[(Name, Box<[u8]>)]>,
}

impl NodeRecord {
    pub fn name(&self) -> &Name {
        &self.capacity.name
    }

    /// About how many bytes it takes, for those who fill messages and buffers.
    pub fn weight(&self) -> usize {
        let names = |names: &[Name]| names.iter().map(|name| size_of::<Name>() + name.len()).sum::<usize>();
        let node = &*self.capacity;
        let gpus = node.gpus.iter().map(|gpu| {
            let intruders = gpu.intruders.iter().map(|it| size_of_val(it) + it.user.len() + it.command.len());
            size_of_val(gpu)
                + 2 * gpu.id.len()
                + gpu.model.len()
                + names(&gpu.links)
                + intruders.sum::<usize>()
        });
        size_of::<Self>()
            + size_of::<NodeCapacity>()
            + node.name.len()
            + node.address.len()
            + self.drained.as_ref().map_or(0, Name::len)
            + gpus.sum::<usize>()
            + self.renamed_gpus.iter().map(|it| size_of_val(it) + it.0.len() + it.1.len()).sum::<usize>()
            + names(&node.images)
            + names(&node.evaluator_images)
            + node.labels.weight(Name::len)
            + node.resources.weight(|_| 0)
    }
}

/// How a grant changes the account of a node or a pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Accounting {
    Subtract,
    /// Without a check, since the capacity may have shrunk after the grant.
    Restore,
    AddBack,
}

/// A node's record, with what follows from the grants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub record: Arc<NodeRecord>,
    pub available: ResourceAvailable,
    /// How many live allocations have a placement, a companion or their holder here.
    pub allocations: usize,
}

impl Node {
    /// Adds a placement to its account or takes one out, by `change`. Says whether a card that it no longer
    /// reports has come into the account by that, or is paid off.
    pub(crate) fn count(
        &mut self,
        placement: &ResourceAllocated,
        change: Accounting,
    ) -> Result<bool, ArithmeticError> {
        let cards = self.available.gpu().len();
        match change {
            Accounting::Subtract => self.available.subtract(placement)?,
            Accounting::Restore => self.available.restore(placement),
            Accounting::AddBack => self.available.add_back(placement)?,
        }
        let has_changed = self.available.gpu().len() != cards;
        if has_changed {
            self.fit_to_record();
        }
        Ok(has_changed)
    }

    /// Gives its account the capacity of its record. There, and not in the record, a device that may be
    /// granted under another id counts as unhealthy, so a request for it can wait.
    pub(crate) fn fit_to_record(&mut self) {
        let mut capacity = self.record.capacity.clone();
        for at in self.renamed_gpus_in_use() {
            Arc::make_mut(&mut capacity).gpus[at].unhealthy = true;
        }
        self.available.resize(capacity);
    }

    /// The positions of the devices that may be granted under another id. One may come several times.
    pub fn renamed_gpus_in_use(&self) -> impl Iterator<Item = usize> {
        let is_held = |id: &Name| self.available.gpu().iter().any(|card| card.id == *id);
        let held = self.record.renamed_gpus.iter().filter(move |(id, _)| is_held(id));
        held.flat_map(|(_, positions)| positions).map(|&at| at.into())
    }

    /// What it has left now or, for `Never`, would have with no grants and no intruders.
    pub(crate) fn offer(&self, kind: RejectionKind) -> Cow<'_, ResourceAvailable> {
        match kind {
            RejectionKind::NotNow => Cow::Borrowed(&self.available),
            RejectionKind::Never => {
                Cow::Owned(ResourceAvailable::new(self.record.capacity.without_intruders()))
            }
        }
    }
}
