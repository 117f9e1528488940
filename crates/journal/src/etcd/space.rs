//! The keys under one prefix, and calls on them that are repeated until etcd answers.
//!
//! | Key | Holds |
//! |---|---|
//! | `head` | The [`State`](super::state::State). Nothing else counts until it says so. |
//! | `leader` | The leader's name, for as long as its lease lasts |
//! | `cluster` | A random number, by which a [`Client`](super::Client) knows the members of one cluster |
//! | `batch/LAST/PART` | A batch, by the number of its last event |
//! | `snapshot/SEQ/INDEX/PART` | A piece of the snapshot as of an event |
//! | `document/NAME` | A [`Document`](super::Document) |
//!
//! A record is cut into parts, such as `0002-0003`, since etcd takes no large request.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::store::{Entry, Operation, Outcome, Store, StoreError, Transaction};
use crate::error::Fault;
use crate::{Error, FORMAT_VERSION};

/// Where a ledger is in etcd. Clones share the connection.
#[derive(Clone)]
pub struct Space {
    pub(super) store: Arc<dyn Store>,
    prefix: String,
    patience: Duration,
    pub(super) meter: Arc<Meter>,
}

/// What this broker has written and the leader has yet to count, and the latest revision that it has met.
#[derive(Default)]
pub(super) struct Meter {
    pub written: AtomicU64,
    pub revision: AtomicI64,
}

/// A revision costs etcd about this much beside its values.
const REVISION_BYTES: usize = 1024;

impl Space {
    /// A call is given up after `patience`.
    pub fn new(store: Arc<dyn Store>, prefix: &str, patience: Duration) -> Self {
        Self { store, prefix: format!("{}/", prefix.trim_end_matches('/')), patience, meter: Arc::default() }
    }

    pub(super) fn persist<T>(&self, call: impl Fn(&dyn Store) -> Result<T, StoreError>) -> Result<T, Error> {
        let deadline = self.store.now() + self.patience;
        loop {
            match call(&*self.store) {
                Ok(answer) => return Ok(answer),
                Err(StoreError::Unanswered(_)) if self.store.now() < deadline => {}
                Err(error) => return Err(Error::Etcd(error)),
            }
        }
    }

    pub(super) fn transact(&self, transaction: &Transaction) -> Result<Outcome, Error> {
        let outcome = self.persist(|store| store.transact(transaction))?;
        if let bytes @ 1.. = transaction.then.iter().map(Operation::bytes).sum::<usize>() {
            self.meter.written.fetch_add((bytes + REVISION_BYTES) as u64, Relaxed);
        }
        self.meter.revision.fetch_max(outcome.revision, Relaxed);
        Ok(outcome)
    }

    /// All as of one moment.
    pub(super) fn read(&self, gets: impl Into<Vec<Operation>>) -> Result<Outcome, Error> {
        self.transact(&Transaction { then: gets.into(), ..Transaction::default() })
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn head(&self) -> String {
        self.key("head")
    }

    pub(super) fn leader(&self) -> String {
        self.key("leader")
    }

    pub(super) fn batch(&self, last_seq: u64) -> String {
        self.key(&format!("batch/{last_seq:020}/"))
    }

    /// Those whose last event is among `seqs`.
    pub(super) fn batches(&self, seqs: Range<u64>) -> Range<String> {
        self.batch(seqs.start)..self.batch(seqs.end)
    }

    pub(super) fn piece(&self, seq: u64, index: u32) -> String {
        self.key(&format!("snapshot/{seq:020}/{index:010}/"))
    }

    pub(super) fn snapshots(&self, seqs: Range<u64>) -> Range<String> {
        self.piece(seqs.start, 0)..self.piece(seqs.end, 0)
    }

    pub(super) fn unusable(&self, problem: impl ToString) -> Error {
        Error::EtcdLedger { prefix: self.prefix.clone(), problem: problem.to_string() }
    }

    pub(super) fn faulty(&self, fault: Fault) -> Error {
        match fault {
            Fault::Newer(found) => self.unusable(format_args!(
                "has the newer format {found}, and this release reads up to format {FORMAT_VERSION}; run the \
                 release that wrote it, or a later one"
            )),
            Fault::Damaged(cause) | Fault::Storage(cause) => self.unusable(format_args!(
                "is damaged: {cause}; it is left as it is, so `allot restore` a backup under another \
                 --etcd-prefix"
            )),
        }
    }
}

/// The puts that store `record` at `place`.
pub(super) fn cut(place: &str, record: &[u8], part_bytes: usize) -> Vec<Operation> {
    let parts = record.chunks(part_bytes);
    let count = parts.len();
    (1..)
        .zip(parts)
        .map(|(at, part)| Operation::put(format!("{place}{at:04}-{count:04}"), part.into()))
        .collect()
}

/// Every part of the record at `place`.
pub(super) fn parts(place: &str) -> Operation {
    Operation::Get { keys: format!("{place}0")..format!("{place}:"), limit: 0 }
}

/// Each record, if its last part is there. The checksum finds any other gap.
pub(super) fn join(entries: &[Entry]) -> impl Iterator<Item = Option<Vec<u8>>> {
    fn split(entry: &Entry) -> (&str, &str) {
        entry.key.split_at(entry.key.rfind('/').map_or(0, |at| at + 1))
    }
    entries.chunk_by(|a, b| split(a).0 == split(b).0).map(|parts| {
        let (_, last) = split(&parts[parts.len() - 1]);
        let is_whole = last.split_once('-').is_some_and(|(at, count)| at == count);
        is_whole.then(|| parts.iter().map(|part| &*part.value).collect::<Vec<_>>().concat())
    })
}
