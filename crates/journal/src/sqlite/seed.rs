//! Makes a journal that starts from a state, and a directory that has all of it or none.

use std::path::Path;
use std::{fs, io};

use super::directory::{self, DATABASE, DRAFT, RESTORING};
use super::position::Position;
use super::{SqliteJournal, database, inspect};
use crate::Lock;
use crate::error::Fault;
use crate::{Commit, Error, Journal, Seed, SnapshotPiece};

impl SqliteJournal {
    /// Gives `dir` a new ledger, which `fill` writes. It refuses a directory that has one. Until it
    /// returns, a failure or a crash leaves no ledger there, not even an empty one.
    pub fn create<T>(
        dir: &Path,
        fill: impl FnOnce(&mut dyn Journal) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let storage = |error: io::Error| Fault::from(error).at(dir);
        directory::create(&std::path::absolute(dir).map_err(storage)?).map_err(storage)?;
        let _lock = Lock::take(dir)?;
        if directory::has_ledger(dir).map_err(storage)? {
            return Err(Error::Occupied { dir: dir.to_owned() });
        }
        let draft = dir.join(RESTORING);
        if draft.try_exists().map_err(storage)? {
            fs::remove_dir_all(&draft).map_err(storage)?;
        }
        let made = Self::open(&draft).and_then(|mut journal| {
            let filled = fill(&mut journal)?;
            journal.publish(dir).map_err(|fault| fault.at(dir))?;
            Ok(filled)
        });
        // What is left of it is of no use, and does no harm.
        let _ = fs::remove_dir_all(&draft);
        made
    }

    /// Moves the database to `dir`.
    fn publish(self, dir: &Path) -> Result<(), Fault> {
        // Closing would do this too, but would not tell of a failure.
        database::checkpoint(&self.db)?;
        let (built, Position { state, last_seq, .. }) = (self.dir.clone(), self.position);
        drop(self);
        inspect::inspect(&built, Some(state.ledger_id))?;
        fs::rename(built.join(DATABASE), dir.join(DRAFT))?;
        Ok(directory::publish_draft(dir, &state, last_seq)?)
    }

    pub(super) fn write_seed(&self, seed: Seed<'_>) -> Result<Position, Error> {
        let Seed { seq, epoch, time_ms, pieces, batches } = seed;
        let at = |fault: Fault| fault.at(&self.dir);
        let mut position = self.position;
        (position.oldest_seq, position.last_seq) = (seq + 1, seq);
        position.state.stamp.epoch = position.state.stamp.epoch.max(epoch);
        let transaction = self.db.unchecked_transaction().map_err(|error| at(error.into()))?;
        let mut write = |commit: Commit<'_>| {
            position.check(&commit)?;
            position.advance(&transaction, &commit).map_err(at)
        };
        for piece in SnapshotPiece::all(seq, pieces) {
            write(Commit { time_ms, snapshot: Some(&piece), ..Commit::default() })?;
        }
        write(Commit { time_ms, batches, ..Commit::default() })?;
        if position.state.snapshot.is_none() {
            return Err(Error::OutOfOrder("a seed has no piece of a snapshot".to_owned()));
        }
        transaction.commit().map_err(|error| at(error.into()))?;
        self.log.sync_data().map_err(|error| at(error.into()))?;
        Ok(position)
    }
}
