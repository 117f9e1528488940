//! Tells holders what is wrong with the hardware under their grants, or that they leave it idle.

use std::sync::Arc;

use allotment_resources::Name;

use crate::records::NodeId;
use crate::{
    Alert, AlertKind, Allocation, AllocationChange, AllocationId, Change, Ledger, NodeRecord, NodeState,
};

impl Ledger {
    /// Brings the alerts of a node's allocations in line with its record.
    pub(super) fn refresh_alerts(&mut self, id: NodeId, rebooted: bool) {
        let record = self.state.nodes()[id].record.clone();
        for number in self.state.nodes().holders(id) {
            let allocation = self.state.allocations().live(number);
            let alerts = alerts(&allocation, &record, rebooted);
            if alerts != allocation.details.alerts {
                let alerted = allocation.with(|details| details.alerts = alerts);
                self.emit(Change::Allocation(AllocationChange::Alerted, Arc::new(alerted)));
            }
        }
    }

    /// Raises or clears the idle alert of an allocation, if it is live.
    pub fn set_idle(&mut self, id: AllocationId, idle: bool) {
        let Some(allocation) = self.allocation(id) else { return };
        let alert = Alert { node: Name::default(), kind: AlertKind::Idle, gpu: Name::default() };
        let mut alerts = allocation.details.alerts.to_vec();
        match (alerts.binary_search(&alert), idle) {
            (Err(at), true) => alerts.insert(at, alert),
            (Ok(at), false) => drop(alerts.remove(at)),
            _ => return,
        }
        let alerted = allocation.with(|details| details.alerts = alerts.into());
        self.emit(Change::Allocation(AllocationChange::Alerted, Arc::new(alerted)));
    }
}

fn alerts(allocation: &Allocation, node: &NodeRecord, rebooted: bool) -> Box<[Alert]> {
    // A reboot ended the holder's processes, which the node's return does not undo.
    let stands = |alert: &&Alert| alert.node != *node.name() || alert.kind == AlertKind::NodeRebooted;
    let mut alerts: Vec<Alert> = allocation.details.alerts.iter().filter(stands).cloned().collect();
    let mut raise =
        |kind, gpu: &str| alerts.push(Alert { node: node.name().clone(), kind, gpu: Name::new(gpu) });
    if rebooted {
        raise(AlertKind::NodeRebooted, "");
    }
    if node.state == NodeState::Lost {
        raise(AlertKind::NodeLost, "");
    }
    let here = allocation.placements.iter().filter(|placement| placement.node == *node.name());
    for gpu in here.flat_map(|placement| &placement.gpus) {
        match node.capacity.gpu(&gpu.id) {
            None => raise(AlertKind::GpuMissing, &gpu.id),
            Some(device) if device.unhealthy => raise(AlertKind::GpuUnhealthy, &gpu.id),
            Some(_) => {}
        }
    }
    alerts.sort();
    alerts.dedup();
    alerts.into()
}
