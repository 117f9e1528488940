//! What a grant took on one node, and what that costs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Amount, Amounts, Bytes, Count, GpuMillis, GpuSharingStrategy, Millicores, Name, NameMap};

/// Exact amounts, and the very devices, taken on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceAllocated {
    pub node: Name,
    pub address: Name,
    pub processes: u32,
    pub amounts: Amounts,
    /// Distinct cards.
    pub gpus: Box<[GpuAllocated]>,
    pub resources: NameMap<Count>,
    pub image: Option<Box<Name>>,
    /// Keeps others off the node even if it grows.
    pub exclusive: bool,
    /// Which of the request's parts it serves.
    pub part: u32,
}

impl ResourceAllocated {
    pub fn is_nothing(&self) -> bool {
        self.amounts.is_zero() && self.gpus.is_empty() && self.resources.is_empty() && !self.exclusive
    }

    pub fn gpu_millis(&self) -> GpuMillis {
        GpuMillis(self.gpus.iter().map(|gpu| gpu.millis.0).sum())
    }
}

/// A card, or a part of one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuAllocated {
    pub id: Name,
    pub index: u32,
    pub millis: GpuMillis,
    pub slots: u16,
    /// The part of the card's memory that goes with `millis`.
    pub memory: Bytes,
    /// Set for a part of a card.
    pub sharing: Option<GpuSharingStrategy>,
}

/// What resources cost if they are held for the full walltime.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    pub cpu_hours: f64,
    pub gpu_hours: f64,
}

impl Cost {
    /// GPU-hours alone when there are GPUs, since sites bill the CPUs beside them as part of the card.
    pub fn new(cpu: Millicores, gpu: GpuMillis, walltime: Duration) -> Self {
        let hours = |millis: u64| millis as f64 * walltime.as_secs_f64() / (1000.0 * 3600.0);
        if gpu.0 > 0 {
            Self { cpu_hours: 0.0, gpu_hours: hours(gpu.0) }
        } else {
            Self { cpu_hours: hours(cpu.0), gpu_hours: 0.0 }
        }
    }

    pub fn of(placements: &[ResourceAllocated], walltime: Duration) -> Self {
        let cpu = Millicores(placements.iter().map(|placement| placement.amounts[Amount::Cpu]).sum());
        let gpu = GpuMillis(placements.iter().map(|placement| placement.gpu_millis().0).sum());
        Self::new(cpu, gpu, walltime)
    }
}
