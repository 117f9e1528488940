//! The one row that says whose journal this is and which snapshot counts.
//!
//! An ordinary commit leaves it alone: the newest batch gives the last event and the time.

use std::ops::Range;

use rusqlite::{Connection, OptionalExtension};

use crate::error::Fault;
use crate::frame::{Frame, Kind, Stamp, take};

const WHAT: &str = "the journal's state record";

/// A snapshot's pieces are consecutive rows of `pieces`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Snapshot {
    pub seq: u64,
    pub first_row: u64,
    pub pieces: u32,
}

impl Snapshot {
    pub fn rows(&self) -> Range<u64> {
        self.first_row..self.first_row + u64::from(self.pieces)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub ledger_id: u64,
    pub stamp: Stamp,
    /// The newest complete one.
    pub snapshot: Option<Snapshot>,
    /// Makes each write differ from the last. SQLite neither writes nor syncs an unchanged row.
    writes: u64,
}

impl State {
    pub fn new(ledger_id: u64) -> Self {
        Self { ledger_id, stamp: Stamp { epoch: 0, time_ms: 0 }, snapshot: None, writes: 0 }
    }

    /// The first event that no snapshot covers.
    pub fn replay_from(&self) -> u64 {
        self.snapshot.map_or(1, |snapshot| snapshot.seq + 1)
    }

    /// A restore gives its snapshot and the epoch one number, and every opening raises the epoch.
    pub fn is_as_restored(&self) -> bool {
        self.snapshot.is_some_and(|snapshot| snapshot.first_row == 1 && snapshot.seq == self.stamp.epoch)
    }

    pub fn load(db: &Connection) -> Result<Self, Fault> {
        let bytes: Vec<u8> = db
            .prepare_cached("SELECT frame FROM state WHERE id = 1")?
            .query_row([], |row| row.get(0))
            .optional()?
            .ok_or_else(|| Fault::Damaged(format!("{WHAT} is missing")))?;
        let Frame { kind, stamp, seq, number: pieces, mut payload } = Frame::decode(&bytes, WHAT)?;
        let mut field = || take(&mut payload).map(u64::from_le_bytes);
        let (Kind::State, Some(ledger_id), Some(first_row), Some(writes)) = (kind, field(), field(), field())
        else {
            return Err(Fault::Damaged(format!("another record stands in the place of {WHAT}")));
        };
        let snapshot = (pieces > 0).then_some(Snapshot { seq, first_row, pieces });
        Ok(Self { ledger_id, stamp, snapshot, writes })
    }

    pub fn store(&mut self, db: &Connection) -> Result<(), Fault> {
        self.writes += 1;
        let Snapshot { seq, first_row, pieces } =
            self.snapshot.unwrap_or(Snapshot { seq: 0, first_row: 0, pieces: 0 });
        let payload = [self.ledger_id, first_row, self.writes].map(u64::to_le_bytes);
        let frame = Frame {
            kind: Kind::State,
            stamp: self.stamp,
            seq,
            number: pieces,
            payload: payload.as_flattened(),
        };
        db.prepare_cached("REPLACE INTO state VALUES (1, ?1)")?.execute([frame.encode()])?;
        Ok(())
    }
}
