//! Durable storage for the ledger's events and snapshots.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! The journal stores bytes and numbers; what the bytes mean is the ledger's business.

pub mod backup;
mod error;
pub mod etcd;
mod frame;
mod lock;
mod sqlite;

pub use error::Error;
pub use etcd::EtcdJournal;
pub use lock::Lock;
pub use sqlite::SqliteJournal;

/// The stored format that this release writes, and the newest that it opens.
pub const FORMAT_VERSION: u16 = 2;

/// Consecutive events, stored under one checksum.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Batch {
    pub first_seq: u64,
    /// At least 1.
    pub count: u32,
    pub payload: Vec<u8>,
}

/// A piece of the state as of event `seq`. Pieces are written in order, from `index` 0, and the
/// snapshot counts only once its `last` piece is committed. Index 0 abandons an unfinished snapshot,
/// and so do opening and recovering the journal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SnapshotPiece {
    pub seq: u64,
    pub index: u32,
    pub last: bool,
    pub payload: Vec<u8>,
}

impl SnapshotPiece {
    /// Numbers the pieces of the snapshot as of `seq`, and marks the last.
    pub fn all(seq: u64, pieces: impl Iterator<Item = Vec<u8>>) -> impl Iterator<Item = Self> {
        let mut pieces = (0..).zip(pieces).peekable();
        std::iter::from_fn(move || {
            let (index, payload) = pieces.next()?;
            Some(Self { seq, index, last: pieces.peek().is_none(), payload })
        })
    }
}

/// How a restored journal begins: with a state that no event of its own leads to.
pub struct Seed<'a> {
    /// The state stands as of this event, and the journal's first is the next.
    pub seq: u64,
    /// The least that the journal's is to be.
    pub epoch: u64,
    pub time_ms: u64,
    /// The state's snapshot: at least one piece.
    pub pieces: &'a mut dyn Iterator<Item = Vec<u8>>,
    /// The first events.
    pub batches: &'a [Batch],
}

/// What one sync makes durable: all of it or none.
#[derive(Debug, Default)]
pub struct Commit<'a> {
    /// They continue the journal with no gap. With none, the commit still stores the time and syncs.
    pub batches: &'a [Batch],
    /// Ledger time, in milliseconds.
    pub time_ms: u64,
    pub snapshot: Option<&'a SnapshotPiece>,
    /// Events before this number may go, once a complete snapshot covers them.
    pub keep_from: u64,
}

impl Commit<'_> {
    /// Refuses what no reader could accept. `unfinished` is the event and the next piece of a snapshot that is begun.
    fn check(
        &self,
        last_seq: u64,
        earliest_snapshot: u64,
        unfinished: Option<(u64, u32)>,
    ) -> Result<(), Error> {
        let mut next_seq = last_seq + 1;
        for batch in self.batches {
            if batch.first_seq != next_seq || batch.count == 0 {
                return Err(Error::OutOfOrder(format!(
                    "a batch of {} events starts at {}, and the next event is {next_seq}",
                    batch.count, batch.first_seq
                )));
            }
            next_seq += u64::from(batch.count);
        }
        let Some(&SnapshotPiece { seq, index, .. }) = self.snapshot else { return Ok(()) };
        let problem = if seq >= next_seq {
            "is ahead of the last event"
        } else if seq < earliest_snapshot {
            "is behind the newest snapshot"
        } else if index > 0 && unfinished != Some((seq, index)) {
            "does not follow the piece before it"
        } else {
            return Ok(());
        };
        Err(Error::OutOfOrder(format!("piece {index} of the snapshot as of event {seq} {problem}")))
    }
}

/// Where a journal stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Head {
    /// Random, and fixed when the journal is created.
    pub ledger_id: u64,
    /// The writer's term: one more for each new writer, and raised by a seed.
    pub epoch: u64,
    /// The oldest event kept; `last_seq + 1` when there is none.
    pub oldest_seq: u64,
    /// 0 before the first event.
    pub last_seq: u64,
    /// The event as of which the newest complete snapshot stands.
    pub snapshot_seq: Option<u64>,
    pub time_ms: u64,
    /// Whether a backlog of old batches or snapshots remains that further commits would delete.
    /// Without one, small commits leave their trimming to a later commit, or to one with no batches.
    pub untrimmed: bool,
}

/// A ledger's history, which has one writer at a time. The provided methods suit a journal that is not shared.
pub trait Journal: Send {
    /// As of the last commit or `recover` that succeeded.
    fn head(&self) -> Head;

    /// Returns once the commit is on disk. After an error its outcome is unknown: call `recover`.
    fn commit(&mut self, commit: &Commit<'_>) -> Result<(), Error>;

    /// Like `commit`, as the first write of a journal: all of it or none.
    fn seed(&mut self, seed: Seed<'_>) -> Result<(), Error>;

    /// Settles what a failed commit left, and succeeds only once the journal can be written again. A shared one
    /// gives up the lead and reads where it stands, and is settled by the next `claim`.
    fn recover(&mut self) -> Result<(), Error>;

    fn reader(&self) -> Result<Box<dyn Reader>, Error>;

    /// The error for a record that is sound, and makes no sense.
    fn damaged(&self, cause: String) -> Error;

    /// Whether other brokers can take it over.
    fn is_shared(&self) -> bool {
        false
    }

    /// The broker that led, as of the last `recover` or `claim`.
    fn leader(&self) -> Option<&str> {
        None
    }

    /// Becomes the writer, unless another leads or the head has moved since `recover`.
    fn claim(&mut self) -> Result<bool, Error> {
        Ok(true)
    }

    /// Succeeds only if this is still the writer, at some moment during the call. After an error, call `recover`.
    fn confirm(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Lets another lead at once.
    fn resign(&mut self) {}
}

/// Reads what is committed, beside the writer and without holding it up.
pub trait Reader: Send + Sync {
    /// Consecutive batches, from the one that holds `seq`, until about `max_bytes` (always one, if
    /// there is one). Empty when `seq` is past the end, and [`Error::Gone`] when it was trimmed.
    fn batches(&self, seq: u64, max_bytes: usize) -> Result<Vec<Batch>, Error>;

    /// One piece of the complete snapshot as of `seq`.
    fn snapshot_piece(&self, seq: u64, index: u32) -> Result<SnapshotPiece, Error>;
}
