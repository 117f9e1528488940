//! What becomes of a node that is not heard: suspect, then lost and, if it is ephemeral, removed.

use crate::records::NodeId;
use crate::state::Nodes;
use crate::timers::Timers;
use crate::{NodeRecord, NodeState, Settings, Time};

/// Fewer silent nodes than this may well all be down, however small the cluster.
const MASS_SILENCE_NODES: usize = 5;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Quiet {
    pub heard: Time,
    /// When the node entered its state.
    since: Time,
}

/// Of the nodes that are expected to report: not the ephemeral ones, the stopped or the lost.
#[derive(Debug, Default, PartialEq, Eq)]
struct Census {
    nodes: usize,
    silent: usize,
}

impl Census {
    fn count(&mut self, record: &NodeRecord, by: isize) {
        if !record.ephemeral && !record.stopped && record.state != NodeState::Lost {
            self.nodes = self.nodes.wrapping_add_signed(by);
            self.silent = self.silent.wrapping_add_signed(by * isize::from(record.state != NodeState::Ready));
        }
    }
}

#[derive(Default)]
pub(crate) struct Silence {
    /// One for each node.
    pub timers: Timers<Quiet>,
    pub grace_from: Time,
    mass_ended: Time,
    census: Census,
}

impl Silence {
    /// Follows a change of a node's record.
    pub fn track(
        &mut self,
        id: NodeId,
        old: Option<&NodeRecord>,
        new: &NodeRecord,
        now: Time,
        settings: &Settings,
    ) {
        let mut quiet =
            self.timers.value_mut(id.0.into()).map_or(Quiet { heard: now, since: now }, |quiet| *quiet);
        if let Some(old) = old {
            self.census.count(old, -1);
            if old.state != new.state {
                quiet.since = now;
            }
        }
        self.census.count(new, 1);
        self.timers.set(id.0.into(), self.deadline(new, quiet, settings), quiet);
    }

    pub fn forget(&mut self, id: NodeId, record: &NodeRecord) {
        self.census.count(record, -1);
        self.timers.remove(id.0.into());
    }

    pub fn hear(&mut self, id: NodeId, now: Time) {
        if let Some(quiet) = self.timers.value_mut(id.0.into()) {
            quiet.heard = now;
        }
    }

    /// Has the next tick look at the node.
    pub fn look_again(&mut self, id: NodeId, now: Time) {
        if let Some(&mut quiet) = self.timers.value_mut(id.0.into()) {
            self.timers.set(id.0.into(), now, quiet);
        }
    }

    /// Whether so many nodes are silent that the fault is more likely the broker's or the network's.
    pub fn is_mass(&self) -> bool {
        self.census.silent >= MASS_SILENCE_NODES && self.census.silent * 2 > self.census.nodes
    }

    /// Nodes return one by one, and the later ones must not be lost as soon as half are back.
    pub fn end_mass(&mut self, now: Time) {
        self.mass_ended = now;
    }

    /// When the node takes its next step, if it stays silent.
    pub fn deadline(&self, record: &NodeRecord, quiet: Quiet, settings: &Settings) -> Time {
        let calm_from = self.grace_from.max(self.mass_ended);
        match record.state {
            NodeState::Ready => quiet.heard.max(self.grace_from) + settings.suspect_after,
            // Nodes that fell silent together turn suspect within one period, which shows a mass silence.
            NodeState::Suspect => (quiet.heard.max(calm_from) + settings.lost_after)
                .max(quiet.since + settings.heartbeat_period()),
            NodeState::Lost if record.ephemeral => {
                quiet.since.max(calm_from) + settings.remove_ephemeral_after
            }
            NodeState::Lost => Time(u64::MAX),
        }
    }

    pub fn cross_check(&self, nodes: &Nodes, is_declared_mass: bool) {
        let mut census = Census::default();
        nodes.iter().for_each(|(_, node)| census.count(&node.record, 1));
        assert_eq!((&self.census, is_declared_mass), (&census, self.is_mass()), "the count of silent nodes");
        assert_eq!(self.timers.len(), nodes.len(), "timers of nodes");
    }
}
