//! Brings the schedule, and the searches that rest, along with each event.

use crate::records::NodeId;
use crate::{Allocation, AllocationChange, Change, Ledger};

impl Ledger {
    /// After the state has applied the change. `resized` is the allocation as it was, and `node` the one that has changed.
    #[inline]
    pub(in crate::commands) fn follow_in_queue(
        &mut self,
        change: &Change,
        resized: Option<&Allocation>,
        node: Option<NodeId>,
    ) {
        match (change, node) {
            (Change::Allocation(change, allocation), _) => {
                match (change, allocation.details.waited) {
                    (AllocationChange::Granted, Some(waited)) => {
                        self.schedule.remove(waited.id.number(), true)
                    }
                    (AllocationChange::Ended(_), _) => {
                        self.schedule.habits.note_end(allocation, self.state.now())
                    }
                    _ => {}
                }
                if self.schedule.entries.is_empty() {
                    return self.searches.clear();
                }
                match change {
                    AllocationChange::Granted => self.follow_grant(allocation),
                    AllocationChange::Ended(_) => self.follow_ending(allocation),
                    AllocationChange::Revoked => self.schedule.follow_revocation(&self.state, allocation),
                    AllocationChange::Resized => {
                        self.follow_resize(resized.expect("it was live"), allocation)
                    }
                    _ => {}
                }
            }
            (Change::Node(_, record), Some(id)) => {
                let node = self.state.node(record.name());
                for search in &mut self.searches {
                    search.basis.has_changed = true;
                    search.projections().for_each(|then| then.follow_node(id, node));
                }
                self.schedule.follow_node(&self.state, id, record.name());
            }
            _ => self.schedule.follow(change, &self.settings, self.state.now()),
        }
    }

    fn follow_grant(&mut self, allocation: &Allocation) {
        for search in &mut self.searches {
            search.basis.has_changed |= search.basis.is_near(&search.waiting, self.state.nodes(), allocation);
            search.projections().for_each(|then| then.follow_grant(self.state.nodes(), allocation, false));
        }
        let claim = self.planner().claim_of(allocation);
        self.schedule.follow_grant(&self.state, allocation, claim);
    }

    fn follow_ending(&mut self, allocation: &Allocation) {
        for search in &mut self.searches {
            search.basis.has_changed |= search.basis.is_near(&search.waiting, self.state.nodes(), allocation);
            search.projections().for_each(|then| then.follow_ending(self.state.nodes(), allocation));
        }
        self.schedule.follow_ending(&self.state, allocation);
    }

    /// An ending and a grant. The real nodes already show both, so what is kept of them is right only after the second.
    fn follow_resize(&mut self, old: &Allocation, new: &Allocation) {
        self.follow_ending(old);
        self.follow_grant(new);
        self.schedule.progress.mark_dirty();
    }
}
