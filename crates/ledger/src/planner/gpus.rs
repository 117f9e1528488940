//! Keeps a card from being granted twice, under two ids or on two nodes.

use std::collections::BTreeMap;

use allotment_resources::{GpuDevice, Name, NodeCapacity, is_instance};

use super::Planner;
use crate::records::NodeId;
use crate::{NodeState, Refusal};

impl Planner<'_> {
    /// Refuses a report of a card that another node may grant, or has granted.
    pub fn check_gpus_are_own(&self, report: &NodeCapacity) -> Result<(), Refusal> {
        let own = self.nodes.find(&report.name);
        // Two ready nodes of a stored ledger may share a card. To refuse both would leave neither.
        let ready = own.map(|id| &self.nodes[id].record).filter(|record| record.state == NodeState::Ready);
        for gpu in report.gpus.iter().filter(|gpu| ready.is_none_or(|it| it.capacity.gpu(&gpu.id).is_none()))
        {
            let Some(uuid) = GpuDevice::uuid(&gpu.id) else { continue };
            for other in self.nodes.with_gpu(uuid).filter(|&id| Some(id) != own).map(|id| &self.nodes[id]) {
                let (gpu, node) = (gpu.id.clone(), other.record.name().clone());
                let card = other.available.gpu().iter().find(|card| GpuDevice::uuid(&card.id) == Some(uuid));
                if other.record.state == NodeState::Ready && card.is_some_and(|card| !card.is_missing()) {
                    return Err(Refusal::GpuOffered { gpu, node });
                } else if card.is_some_and(|card| card.clients > 0) {
                    return Err(Refusal::GpuGranted { gpu, node });
                }
            }
        }
        Ok(())
    }

    /// The node's [`renamed_gpus`](crate::NodeRecord::renamed_gpus) once it has this report.
    pub fn renamed_gpus(&self, id: NodeId, report: &NodeCapacity) -> Box<[(Name, Box<[u8]>)]> {
        let is_gone = |id: &Name| report.gpu(id).is_none();
        if !self.nodes[id].available.gpu().iter().any(|card| card.clients > 0 && is_gone(&card.id)) {
            return Box::default();
        }
        let holders = self.state.allocations_on(&report.name);
        let here = holders.iter().flat_map(|holder| &holder.placements).filter(|it| it.node == report.name);
        let granted = here.flat_map(|placement| &placement.gpus).filter(|gpu| is_gone(&gpu.id));
        let gone: BTreeMap<_, _> = granted.map(|gpu| (&gpu.id, gpu.index)).collect();
        // CUDA numbers cards by their speed first, so a declared index is NVML's only among equals.
        let indexes_agree = report.label("gpu.order").is_some_and(|order| order == "pci")
            && report.gpus.windows(2).all(|pair| pair[0].model == pair[1].model);
        let renamed = gone.into_iter().map(|(id, index)| {
            let devices = (0..=u8::MAX).zip(&report.gpus);
            let positions = devices.filter(|(_, device)| may_be(device, id, index, indexes_agree));
            (id.clone(), positions.map(|(at, _)| at).collect::<Box<[u8]>>())
        });
        renamed.filter(|(_, positions)| !positions.is_empty()).collect()
    }
}

/// Whether `device` may be, contain or be a part of what was granted as `id`, at `index`.
fn may_be(device: &GpuDevice, id: &str, index: u32, indexes_agree: bool) -> bool {
    // An agent without NVML reports a UUID as it was typed, which may be only its start.
    let spells = |whole: &str, typed: &str| {
        let plain = |id: &str| id.to_ascii_lowercase().trim_start_matches("gpu-").to_owned();
        GpuDevice::uuid(whole).is_some() && plain(whole).starts_with(&plain(typed))
    };
    match (GpuDevice::is_index(id), GpuDevice::is_index(&device.id)) {
        (true, true) => false,
        (true, false) => device.index == index || !indexes_agree,
        (false, true) => true,
        (false, false) => {
            ((is_instance(id) || is_instance(&device.id)) && device.index == index)
                || spells(&device.id, id)
                || spells(id, &device.id)
        }
    }
}
