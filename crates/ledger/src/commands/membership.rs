//! How nodes join, change and leave, by their agents' word or an operator's.

use std::sync::Arc;

use allotment_resources::Name;

use crate::records::NodeId;
use crate::{
    Change, EndReason, Error, Ledger, MAX_NODES, Node, NodeChange, NodeRecord, NodeReport, NodeState, Refusal,
};

impl Ledger {
    /// Takes a heartbeat. One that says nothing new makes no event.
    pub fn report(&mut self, report: NodeReport) -> Result<(), Refusal> {
        if !self.state.nodes().index().has_room_for(&report.capacity) {
            return Err(Refusal::TooManyResourceNames);
        }
        self.planner().check_gpus_are_own(&report.capacity)?;
        let NodeReport { capacity, ephemeral, agent } = report;
        let new = NodeRecord {
            capacity,
            agent,
            incarnation: 1,
            state: NodeState::Ready,
            drained: None,
            ephemeral,
            departed: false,
            stopped: false,
            renamed_gpus: Box::default(),
        };
        match self.state.nodes().find(new.name()) {
            Some(id) => self.report_again(id, new)?,
            None if self.state.nodes().len() >= MAX_NODES => return Err(Refusal::TooManyNodes),
            None => {
                self.expected.newcomer = self.expected.any(self.now()).then(|| new.name().clone());
                self.emit_node(NodeChange::Joined, NodeRecord { drained: self.newcomers_drain(), ..new });
            }
        }
        Ok(())
    }

    fn report_again(&mut self, id: NodeId, mut new: NodeRecord) -> Result<(), Refusal> {
        let old = self.state.nodes()[id].record.clone();
        let holder = || old.agent.describe(&old.capacity);
        if new.agent.id != old.agent.id && old.state != NodeState::Lost {
            return Err(Refusal::NameTaken { holder: holder() });
        }
        if new.agent != old.agent && old.state == NodeState::Ready {
            return Err(Refusal::Contested { holder: holder() });
        }
        self.silence.hear(id, self.state.now());
        (new.incarnation, new.drained) = (old.incarnation, old.drained.clone());
        new.renamed_gpus = self.planner().renamed_gpus(id, &new.capacity);
        let rebooted = new.agent.id != old.agent.id || new.agent.boot_id != old.agent.boot_id;
        if rebooted {
            self.emit_node(NodeChange::Rebooted, NodeRecord { incarnation: old.incarnation + 1, ..new });
        } else if new == *old {
            return Ok(());
        } else {
            let still_silent =
                NodeRecord { state: old.state, departed: old.departed, stopped: old.stopped, ..new.clone() };
            if still_silent != *old {
                self.emit_node(NodeChange::Updated, still_silent);
            }
            if old.state != NodeState::Ready {
                self.emit_node(NodeChange::Ready, new);
            }
        }
        self.refresh_alerts(id, rebooted);
        Ok(())
    }

    /// The node's agent is shutting down, so there is no need to wait for its silence.
    pub fn leave(&mut self, name: &str) {
        let Some(id) = self.state.nodes().find(name) else { return };
        let Node { record, allocations, .. } = &self.state.nodes()[id];
        let record = NodeRecord::clone(record);
        if record.ephemeral && *allocations == 0 {
            self.emit_node(NodeChange::Removed, record);
        } else if record.ephemeral && !record.departed {
            self.emit_node(NodeChange::Lost, NodeRecord { state: NodeState::Lost, departed: true, ..record });
            self.refresh_alerts(id, false);
        } else if record.state == NodeState::Ready {
            self.silence.hear(id, self.state.now());
            self.emit_node(
                NodeChange::Suspect,
                NodeRecord { state: NodeState::Suspect, stopped: true, ..record },
            );
        }
    }

    /// Stops new grants on a node. Draining it again with no reason keeps the earlier one, unless that would end by itself.
    pub fn drain(&mut self, name: &Name, reason: &Name) -> Result<&Node, Error> {
        let id = self.state.nodes().known_to_caller(name)?;
        let record = &self.state.nodes()[id].record;
        if record.drained.as_ref().is_none_or(|earlier| {
            (earlier != reason && !reason.is_empty()) || self.is_scheduled(name, earlier)
        }) {
            let drained = NodeRecord { drained: Some(reason.clone()), ..NodeRecord::clone(record) };
            self.emit_node(NodeChange::Drained, drained);
        }
        Ok(&self.state.nodes()[id])
    }

    pub fn undrain(&mut self, name: &Name) -> Result<&Node, Error> {
        let id = self.state.nodes().known_to_caller(name)?;
        self.cancel_started_drains(name);
        let record = &self.state.nodes()[id].record;
        if record.drained.is_some() {
            self.emit_node(NodeChange::Undrained, NodeRecord { drained: None, ..NodeRecord::clone(record) });
        }
        Ok(&self.state.nodes()[id])
    }

    /// Forgets a node, and says how many allocations `force` ended.
    pub fn remove_node(&mut self, name: &Name, force: bool) -> Result<usize, Error> {
        let holders = self.state.nodes().holders(self.state.nodes().known_to_caller(name)?);
        if !holders.is_empty() && !force {
            return Err(Error::NodeInUse { node: name.clone(), allocations: holders.len() });
        }
        for number in &holders {
            self.end(self.state.allocations().live(*number), EndReason::NodeRemoved);
        }
        // A departed node has gone with its last grant.
        if let Some(node) = self.node(name) {
            self.emit_node(NodeChange::Removed, NodeRecord::clone(&node.record));
        }
        Ok(holders.len())
    }

    pub(super) fn remove_if_departed(&mut self, name: &Name) {
        if let Some(node) = self.node(name).filter(|node| node.record.departed && node.allocations == 0) {
            self.emit_node(NodeChange::Removed, NodeRecord::clone(&node.record));
        }
    }

    pub(super) fn emit_node(&mut self, change: NodeChange, record: NodeRecord) {
        self.emit(Change::Node(change, Arc::new(record)));
        self.review_mass_silence();
    }

    pub(super) fn review_mass_silence(&mut self) {
        if self.silence.is_mass() != self.is_mass_silence() {
            self.emit(Change::MassSilence(!self.is_mass_silence()));
        }
    }
}
