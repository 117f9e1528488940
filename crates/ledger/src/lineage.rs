//! What a ledger that was restored from a backup knows of the ledgers before it.
//!
//! The old ledger went on after the backup, so the new one skips every number that the old may have used.

use std::sync::Arc;

use allotment_resources::Name;
use serde::{Deserialize, Serialize};

use crate::{AllocationId, Ledger, NodeChange, NodeRecord, Time, View};

/// The reason of each node that a restore drains.
pub const RESTORED: &str = "restored from a backup, which knows no later grants";
const ACTOR: &str = "restore";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Restore {
    /// The old ledger's id.
    from: u64,
    /// Its last grant that the backup knew.
    granted: u64,
    /// The new ledger's grants and events count on from this number.
    floor: u64,
    at: Time,
}

/// Oldest first.
pub(crate) type Lineage = Arc<Vec<Restore>>;

impl Ledger {
    /// The highest number that a grant or an event has had.
    pub fn highest_number(&self) -> u64 {
        self.granted.max(self.seq)
    }

    /// Becomes the ledger `id`, whose grants and events count on from `floor`, and drains its nodes and pools.
    /// It gives the state that the events of those drains follow.
    ///
    /// # Panics
    /// If `floor` is below [`highest_number`](Self::highest_number).
    pub fn start_over(&mut self, id: u64, floor: u64) -> View {
        assert!(floor >= self.highest_number(), "numbers only grow");
        let restore = Restore { from: self.id, granted: self.granted, floor, at: self.now };
        Arc::make_mut(&mut self.lineage).push(restore);
        (self.id, self.granted, self.seq) = (id, floor, floor);
        self.pools.clone().iter().for_each(|pool| self.pools.drain(pool.name));
        let start = self.view();
        self.act_for(&ACTOR.into());
        // An operator's own drain keeps its reason, and so outlasts the undraining of these.
        for node in start.nodes().filter(|node| node.record.drained.is_none()) {
            let drained = NodeRecord { drained: Some(RESTORED.into()), ..NodeRecord::clone(&node.record) };
            self.emit_node(NodeChange::Drained, drained);
        }
        start
    }

    /// The id that the grant of this number got. `None` for one that is skipped, or still to come.
    pub(crate) fn id_of(&self, number: u64) -> Option<AllocationId> {
        let next = self.lineage.iter().find(|restore| number <= restore.floor);
        let (ledger, last) = next.map_or((self.id, self.granted), |restore| (restore.from, restore.granted));
        (1..=last).contains(&number).then(|| AllocationId::new(ledger, number))
    }

    /// Whether it is an id of this ledger or of one before it, whatever its number.
    pub(crate) fn is_of_lineage(&self, id: AllocationId) -> bool {
        self.lineage
            .iter()
            .map(|restore| restore.from)
            .chain([self.id])
            .any(|ledger| AllocationId::new(ledger, id.number) == id)
    }

    /// A node that turns up soon after a restore may have joined the old ledger after the backup, and have
    /// grants of it. After a longer silence, the old ledger too would have given the node up.
    pub(crate) fn newcomers_drain(&self) -> Option<Name> {
        let recent = self.lineage.last().filter(|restore| self.now < restore.at + self.settings.lost_after);
        recent.map(|_| RESTORED.into())
    }
}

impl View {
    /// The number of the ledger's first event, kept or not. It is 1 unless the ledger was restored.
    pub fn first_seq(&self) -> u64 {
        self.lineage.last().map_or(0, |restore| restore.floor) + 1
    }
}
