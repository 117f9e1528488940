//! The journal in a directory: a SQLite database in WAL mode, with a row for each batch.
//!
//! A commit is one transaction and one sync of the log. Every few megabytes, one also copies the log
//! into the database and syncs that.

mod database;
mod directory;
mod inspect;
mod position;
mod reader;
mod seed;
mod state;
mod trim;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::Connection;

use self::database::{CHECKPOINT_BYTES, LOG_LIMIT, PAGE_SIZE};
use self::directory::HighWater;
use self::position::Position;
use self::reader::Readers;
use crate::Lock;
use crate::error::Fault;
use crate::{Commit, Error, FORMAT_VERSION, Head, Journal, Reader, Seed};

/// The writer of one data directory. Dropping it closes its readers and releases the directory.
#[derive(Debug)]
pub struct SqliteJournal {
    dir: PathBuf,
    db: Connection,
    log: File,
    position: Position,
    /// A commit has failed, and `recover` has not succeeded since.
    unsettled: bool,
    /// Roughly what the log has taken since its size was last looked at.
    logged: u64,
    high_water: HighWater,
    readers: Arc<Readers>,
    /// Last, so that it is released after the database is closed.
    _lock: Lock,
}

impl SqliteJournal {
    /// Locks `dir`, creating it and a new ledger if there is none, and raises the epoch. All that it
    /// finds is on disk by the time it returns. A directory that it refuses is left unchanged.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        // SQLite would read a relative path that starts with `file:` as a URI.
        let dir = &std::path::absolute(dir).map_err(|error| Fault::from(error).at(dir))?;
        directory::create(dir).map_err(|error| Fault::from(error).at(dir))?;
        let lock = Lock::take(dir)?;
        match admit(dir) {
            Ok(is_marked) => Self::open_admitted(dir, lock, is_marked).map_err(|fault| fault.at(dir)),
            Err(refusal) => {
                lock.undo();
                Err(refusal)
            }
        }
    }

    /// Whether `dir` has, or has had, a ledger.
    pub fn is_in(dir: &Path) -> Result<bool, Error> {
        directory::has_ledger(dir).map_err(|error| Fault::from(error).at(dir))
    }

    fn open_admitted(dir: &Path, lock: Lock, is_marked: bool) -> Result<Self, Fault> {
        let (db, log) = database::writer(dir)?;
        let mut position = settle(&db)?;
        position.state.stamp.epoch += 1;
        let high_water = HighWater::open(dir, position.state.stamp, position.last_seq)?;
        // An upgrade is only these two marks, which shut earlier releases out. Records stay as they are, and each
        // says which format it has, so a crash at any point leaves a directory that opens.
        if !is_marked {
            directory::write_marker(dir, position.state.ledger_id)?;
        }
        if db.pragma_query_one::<u16>(None, "user_version")? < FORMAT_VERSION {
            db.pragma_update(None, "user_version", FORMAT_VERSION)?;
        }
        position.state.store(&db)?;
        // The database alone then shows that it has been served.
        database::checkpoint(&db)?;

        let readers = Arc::new(Readers::new(dir.to_owned(), database::reader(dir)?, position.last_seq));
        let dir = dir.to_owned();
        Ok(Self { dir, db, log, position, unsettled: false, logged: 0, high_water, readers, _lock: lock })
    }

    fn write(&self, commit: &Commit<'_>) -> Result<Position, Fault> {
        let mut position = self.position;
        self.db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        position.advance(&self.db, commit)?;
        self.db.prepare_cached("COMMIT")?.execute([])?;
        self.log.sync_data()?;
        Ok(position)
    }

    fn reopen(&mut self) -> Result<Position, Fault> {
        // A new connection has no cached page and no transaction left from the failure.
        (self.db, self.log) = database::writer(&self.dir)?;
        let mut position = self.readers.pause(|| settle(&self.db))?;
        if position.last_seq < self.position.last_seq {
            return Err(Fault::Damaged(format!(
                "event {} was committed, but the journal ends at event {}",
                self.position.last_seq, position.last_seq
            )));
        }
        position.state.store(&self.db)?;
        self.log.sync_data()?;
        Ok(position)
    }

    /// Takes note of a position that is on disk.
    fn reach(&mut self, position: Position) {
        if position.last_seq > self.position.last_seq {
            self.readers.publish(position.last_seq);
            // The commit stands either way, and a mark that lags is safe.
            if let Err(error) = self.high_water.raise(position.state.stamp, position.last_seq) {
                tracing::debug!(%error, "cannot raise the journal's high-water mark");
            }
        }
        self.position = position;
        self.unsettled = false;
    }

    /// SQLite starts its log over only at a moment when nobody reads it. If readers leave no such
    /// moment, this makes one, at the cost of waiting for the reads that have begun.
    fn bound_log(&mut self, commit: &Commit<'_>) -> Result<(), Fault> {
        let payloads = commit.batches.iter().map(|batch| &batch.payload);
        let bytes: usize = payloads.chain(commit.snapshot.map(|piece| &piece.payload)).map(Vec::len).sum();
        self.logged += bytes as u64 + PAGE_SIZE;
        if self.logged < CHECKPOINT_BYTES {
            return Ok(());
        }
        self.logged = 0;
        if self.dir.join(directory::LOG).metadata()?.len() > LOG_LIMIT {
            self.readers.pause(|| self.db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)"))?;
        }
        Ok(())
    }
}

/// Creates the database of a new directory, refuses a damaged one, and says whether it is marked with
/// this format.
fn admit(dir: &Path) -> Result<bool, Error> {
    let at = |fault: Fault| fault.at(dir);
    if directory::is_half_restored(dir).map_err(|error| at(error.into()))? {
        return Err(Error::Restoring { dir: dir.to_owned() });
    }
    directory::create_database_if_new(dir).map_err(at)?;
    let marked = directory::read_marker(dir).map_err(at)?;
    inspect::inspect(dir, marked.map(|(ledger_id, _)| ledger_id)).map_err(at)?;
    Ok(marked.is_some_and(|(_, format)| format == u32::from(FORMAT_VERSION)))
}

/// Puts all that the log holds on disk, and reads where that leaves the journal. Syncing the log would
/// not do: after a failed sync the kernel counts pages as clean that it never wrote, so they are
/// written again, into the database.
fn settle(db: &Connection) -> Result<Position, Fault> {
    database::checkpoint(db)?;
    Position::load(db)
}

impl Journal for SqliteJournal {
    fn head(&self) -> Head {
        self.position.head()
    }

    fn commit(&mut self, commit: &Commit<'_>) -> Result<(), Error> {
        if self.unsettled {
            return Err(Error::Unsettled);
        }
        self.position.check(commit)?;
        self.unsettled = true;
        let position =
            self.bound_log(commit).and_then(|()| self.write(commit)).map_err(|fault| fault.at(&self.dir))?;
        self.reach(position);
        Ok(())
    }

    fn seed(&mut self, seed: Seed<'_>) -> Result<(), Error> {
        if self.unsettled {
            return Err(Error::Unsettled);
        }
        if self.position.last_seq > 0 || self.position.state.snapshot.is_some() {
            return Err(Error::Occupied { dir: self.dir.clone() });
        }
        self.unsettled = true;
        self.write_seed(seed).map(|position| self.reach(position))
    }

    fn recover(&mut self) -> Result<(), Error> {
        self.unsettled = true;
        let position = self.reopen().map_err(|fault| fault.at(&self.dir))?;
        self.reach(position);
        Ok(())
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(Box::new(Arc::clone(&self.readers)))
    }

    fn damaged(&self, cause: String) -> Error {
        Fault::Damaged(cause).at(&self.dir)
    }
}

impl Drop for SqliteJournal {
    fn drop(&mut self) {
        // The last connection to close folds the log into the database, and only the writer can.
        self.readers.close();
    }
}
