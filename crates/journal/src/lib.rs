//! Durable storage for the ledger's events and snapshots.
//!
//! The journal stores bytes and numbers; what the bytes mean is the ledger's business.

pub mod backup;
mod error;
mod frame;
mod sqlite;

pub use error::Error;
pub use sqlite::SqliteJournal;

/// The stored format that this release writes, and the newest that it opens.
pub const FORMAT_VERSION: u16 = 1;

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
pub struct SnapshotChunk {
    pub seq: u64,
    pub index: u32,
    pub last: bool,
    pub payload: Vec<u8>,
}

impl SnapshotChunk {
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
    pub snapshot: Option<&'a SnapshotChunk>,
    /// Events before this number may go, once a complete snapshot covers them.
    pub keep_from: u64,
}

/// Where a journal stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Head {
    /// Random, and fixed when the journal is created.
    pub ledger_id: u64,
    /// The writer's term: one more at each opening, and raised by a seed.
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

/// The one writer of a ledger's history.
pub trait Journal: Send {
    /// As of the last commit or `recover` that succeeded.
    fn head(&self) -> Head;

    /// Returns once the commit is on disk. After an error its outcome is unknown: call `recover`.
    fn commit(&mut self, commit: &Commit<'_>) -> Result<(), Error>;

    /// Like `commit`, as the first write of a journal: all of it or none.
    fn seed(&mut self, seed: Seed<'_>) -> Result<(), Error>;

    /// Settles what a failed commit left, and succeeds only once the journal can be written again.
    fn recover(&mut self) -> Result<(), Error>;

    fn reader(&self) -> Result<Box<dyn Reader>, Error>;
}

/// Reads what is committed, beside the writer and without holding it up.
pub trait Reader: Send + Sync {
    /// Consecutive batches, from the one that holds `seq`, until about `max_bytes` (always one, if
    /// there is one). Empty when `seq` is past the end, and [`Error::Gone`] when it was trimmed.
    fn batches(&self, seq: u64, max_bytes: usize) -> Result<Vec<Batch>, Error>;

    /// One piece of the complete snapshot as of `seq`.
    fn snapshot_chunk(&self, seq: u64, index: u32) -> Result<SnapshotChunk, Error>;
}
