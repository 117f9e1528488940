//! Deletes old batches and dead snapshots, a bounded amount at a time, inside ordinary commits.
//!
//! SQLite reuses the freed pages, so the file stops growing once the kept history does.

use std::ops::Range;

use rusqlite::Connection;

use super::database::{key, number};
use crate::error::Fault;

/// Freeing a row reads its pages, and this many bytes of them add about a millisecond to a commit.
/// A round may also delete twice what was written since the last, so that it outruns any load.
const ROUND_BYTES: u64 = 1 << 20;

/// What a row counts for at least, which bounds the number of small rows in a round.
const ROW_BYTES: u64 = 1 << 10;

/// A round dirties about four pages, and a small commit one, so small commits share a round.
const DUE_BYTES: u64 = 64 * ROW_BYTES;

/// Ranges of rows in `pieces` that belong to no live snapshot.
pub type DeadRows = [Range<u64>; 2];

#[derive(Debug, Clone, Copy, Default)]
pub struct Trimmer {
    /// Since the last round.
    written: u64,
    /// Whether the last round stopped at its budget.
    pub backlog: bool,
}

impl Trimmer {
    pub fn wrote(&mut self, bytes: usize) {
        self.written += ROW_BYTES.max(bytes as u64);
    }

    pub fn is_due(&self) -> bool {
        self.backlog || self.written >= DUE_BYTES
    }

    /// One round over the `dead` pieces and the batches that lie wholly before event `limit`.
    /// `kept` is the stored events; returns the oldest that is left.
    pub fn trim(
        &mut self,
        db: &Connection,
        dead: DeadRows,
        kept: Range<u64>,
        limit: u64,
    ) -> Result<u64, Fault> {
        let mut round = TrimStep { db, budget: ROUND_BYTES + 2 * self.written, backlog: false };
        for rows in dead {
            round.pieces(rows)?;
        }
        let oldest_seq = round.batches(kept, limit)?;
        *self = Self { written: 0, backlog: round.backlog };
        Ok(oldest_seq)
    }
}

pub fn any_pieces(db: &Connection, dead: DeadRows) -> Result<bool, Fault> {
    let mut round = TrimStep { db, budget: 0, backlog: false };
    dead.into_iter().try_for_each(|rows| round.pieces(rows))?;
    Ok(round.backlog)
}

struct TrimStep<'a> {
    db: &'a Connection,
    budget: u64,
    backlog: bool,
}

impl TrimStep<'_> {
    /// The last row may overdraw the budget, so that no row is too large to go.
    fn afford(&mut self, bytes: u64) -> bool {
        self.backlog |= self.budget == 0;
        self.budget = self.budget.saturating_sub(bytes.max(ROW_BYTES));
        !self.backlog
    }

    fn pieces(&mut self, dead: Range<u64>) -> Result<(), Fault> {
        if dead.is_empty() {
            return Ok(());
        }
        let mut end = dead.start;
        let mut sizes = self
            .db
            .prepare_cached("SELECT id, length(frame) FROM pieces WHERE id >= ?1 AND id < ?2 ORDER BY id")?;
        let mut rows = sizes.query([key(dead.start), key(dead.end)])?;
        while let Some(row) = rows.next()?
            && self.afford(number(row, 1)?)
        {
            end = number(row, 0)? + 1;
        }
        drop(rows);
        if end > dead.start {
            let mut delete = self.db.prepare_cached("DELETE FROM pieces WHERE id >= ?1 AND id < ?2")?;
            delete.execute([key(dead.start), key(end)])?;
        }
        Ok(())
    }

    fn batches(&mut self, kept: Range<u64>, limit: u64) -> Result<u64, Fault> {
        if limit <= kept.start {
            return Ok(kept.start);
        }
        let mut oldest_seq = kept.start;
        let mut sizes =
            self.db.prepare_cached("SELECT first_seq, length(frame) FROM batches ORDER BY first_seq")?;
        let mut rows = sizes.query_map([], |row| Ok((number(row, 0)?, number(row, 1)?)))?;
        // A batch ends where the next begins, so no payload has to be read.
        let mut batch = rows.next().transpose()?;
        while let Some((_, bytes)) = batch {
            batch = rows.next().transpose()?;
            let end = batch.map_or(kept.end, |(first_seq, _)| first_seq);
            if end > limit || !self.afford(bytes) {
                break;
            }
            oldest_seq = end;
        }
        drop(rows);
        if oldest_seq > kept.start {
            self.db.prepare_cached("DELETE FROM batches WHERE first_seq < ?1")?.execute([key(oldest_seq)])?;
        }
        Ok(oldest_seq)
    }
}
