//! Takes a node that is not heard through its steps.

use allotment_resources::Name;

use crate::records::NodeId;
use crate::{Ledger, NodeChange, NodeRecord, NodeState, Time};

impl Ledger {
    /// Handles the earliest timer, and says whether one was due.
    pub(super) fn check_next_node(&mut self, last_heard: impl Fn(&Name) -> Option<Time>) -> bool {
        let Some((timer, mut quiet)) = self.silence.timers.due(self.state.now()) else { return false };
        let id = NodeId(timer as u32);
        let record = self.state.nodes()[id].record.clone();
        quiet.heard = quiet.heard.max(last_heard(record.name()).unwrap_or_default());
        let deadline = self.silence.deadline(&record, quiet, &self.settings);
        if !self.silence.timers.is_due(deadline, self.state.now()) {
            self.silence.timers.set(timer, deadline, quiet);
            return true;
        }
        // Looks again later, unless a step below moves the timer.
        self.silence.timers.set(timer, self.state.now() + self.settings.suspect_after, quiet);
        // A stored ledger may have declared one by another count.
        self.review_mass_silence();
        let in_state = |state| NodeRecord { state, ..NodeRecord::clone(&record) };
        match record.state {
            NodeState::Ready => self.emit_node(NodeChange::Suspect, in_state(NodeState::Suspect)),
            _ if self.state.is_mass_silence() => {}
            NodeState::Suspect => {
                self.emit_node(NodeChange::Lost, in_state(NodeState::Lost));
                self.refresh_alerts(id, false);
            }
            NodeState::Lost if self.state.nodes()[id].allocations == 0 => {
                self.emit_node(NodeChange::Removed, in_state(NodeState::Lost));
            }
            // The machine may only be cut off, so its grants end as any others do, and it waits for them.
            NodeState::Lost => {
                let reason = Name::from(format!("the ephemeral node {} is gone", record.name()));
                for number in self.state.nodes().holders(id) {
                    let (live, name) = (self.state.allocations().live(number), record.name());
                    // A job goes on without its evaluator.
                    if live.is_placed_on(name) || live.holder.as_ref().is_some_and(|it| it.node == *name) {
                        self.mark_revoked(number, &reason, None);
                    }
                }
            }
        }
        true
    }
}
