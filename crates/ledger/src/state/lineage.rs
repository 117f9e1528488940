//! What a ledger that was restored from a backup knows of the ledgers before it.
//!
//! The old ledger went on after the backup, so the new one skips every number that the old may have used.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::State;
use crate::{AllocationId, Time, View};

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

impl State {
    /// The highest number that a grant or an event has had.
    pub fn highest_number(&self) -> u64 {
        self.granted.max(self.seq)
    }

    /// Becomes the ledger `id`, whose grants and events count on from `floor`, with its pools drained. No event
    /// leads here: it is where a new history starts.
    pub(crate) fn start_over(&mut self, id: u64, floor: u64) {
        assert!(floor >= self.highest_number(), "numbers only grow");
        let restore = Restore { from: self.id, granted: self.granted, floor, at: self.now };
        Arc::make_mut(&mut self.lineage).push(restore);
        (self.id, self.granted, self.seq) = (id, floor, floor);
        self.pools.clone().iter().for_each(|pool| self.pools.drain(pool.name));
    }

    /// The id that the grant of this number got. `None` for one that is skipped, or still to come.
    pub(crate) fn id_of(&self, number: u64) -> Option<AllocationId> {
        id_of(&self.lineage, (self.id, self.granted), number)
    }

    /// Whether it is an id of this ledger or of one before it, whatever its number.
    pub(crate) fn is_of_lineage(&self, id: AllocationId) -> bool {
        self.lineage
            .iter()
            .map(|restore| restore.from)
            .chain([self.id])
            .any(|ledger| AllocationId::new(ledger, id.number) == id)
    }

    pub(crate) fn restored_at(&self) -> Option<Time> {
        self.lineage.last().map(|restore| restore.at)
    }
}

/// `latest` is the present ledger's id, and its last grant.
fn id_of(lineage: &Lineage, latest: (u64, u64), number: u64) -> Option<AllocationId> {
    let next = lineage.iter().find(|restore| number <= restore.floor);
    let (ledger, last) = next.map_or(latest, |restore| (restore.from, restore.granted));
    (1..=last).contains(&number).then(|| AllocationId::new(ledger, number))
}

impl View {
    /// The id that the grant of this number got.
    pub fn id_of(&self, number: u64) -> Option<AllocationId> {
        id_of(&self.lineage, (self.id, self.granted), number)
    }

    /// The number of the ledger's first event, kept or not. It is 1 unless the ledger was restored.
    pub fn first_seq(&self) -> u64 {
        self.lineage.last().map_or(0, |restore| restore.floor) + 1
    }
}
