//! What a node offers, after the edge has checked it and turned its floats into integers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Amounts, Bytes, Count, Name, NameMap, Performance};

/// The label under which every node has its own name.
pub const NAME_LABEL: &str = "name";

/// A node's totals.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeCapacity {
    pub name: Name,
    pub address: Name,
    pub amounts: Amounts,
    pub performance: Performance,
    /// Distinct ids, in the order in which cards are preferred.
    pub gpus: Box<[GpuDevice]>,
    /// Sorted.
    pub images: Box<[Name]>,
    /// Without [`NAME_LABEL`].
    pub labels: NameMap<Name>,
    pub resources: NameMap<Count>,
    /// Those of the custom rules that its agent can run. Sorted.
    pub evaluator_images: Box<[Name]>,
}

impl NodeCapacity {
    pub fn label(&self, key: &str) -> Option<&Name> {
        if key == NAME_LABEL { Some(&self.name) } else { self.labels.get(key) }
    }

    pub fn has_image(&self, image: &Name) -> bool {
        self.images.binary_search(image).is_ok()
    }

    pub fn gpu(&self, id: &str) -> Option<&GpuDevice> {
        self.gpus.iter().find(|device| device.id == id)
    }

    /// The node as it will be when every intruder has gone.
    pub fn without_intruders(self: &Arc<Self>) -> Arc<Self> {
        if self.gpus.iter().all(|device| device.intruders.is_empty()) {
            return self.clone();
        }
        let mut cleared = Self::clone(self);
        cleared.gpus.iter_mut().for_each(|device| device.intruders = Box::default());
        Arc::new(cleared)
    }
}

/// One card, or one MIG instance.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuDevice {
    pub id: Name,
    pub index: u32,
    pub model: Name,
    /// Zero when unknown.
    pub memory: Bytes,
    pub unhealthy: bool,
    /// The ids of the cards to which it has a fast link.
    pub links: Box<[Name]>,
    pub sharing: Option<GpuSharingConfig>,
    /// While there are any, the card gets no new grants.
    pub intruders: Box<[Intruder]>,
}

impl GpuDevice {
    /// The number in an id that is a whole UUID, which names one device in the world. Other ids mean
    /// something only on their node.
    pub fn uuid(id: &str) -> Option<u128> {
        let uuid = id.strip_prefix("GPU-").or_else(|| id.strip_prefix("MIG-")).unwrap_or(id);
        let has_shape = uuid.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        has_shape.then(|| u128::from_str_radix(&uuid.replace('-', ""), 16).ok())?.filter(|&uuid| uuid != 0)
    }

    /// Whether an id is only a number, as that of a card that was declared and not detected.
    pub fn is_index(id: &str) -> bool {
        id.parse::<u32>().is_ok()
    }
}

/// A process that uses a card without a grant. Its texts may hold any character.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intruder {
    pub pid: u32,
    /// This and the next are empty if the agent cannot see the process.
    pub user: Name,
    pub command: Name,
}

/// Lets a card be granted in parts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSharingConfig {
    pub gpu_sharing_strategy: GpuSharingStrategy,
    /// From 1 to 1000.
    pub max_shared_clients_per_gpu: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuSharingStrategy {
    TimeSharing,
    Mps,
}
