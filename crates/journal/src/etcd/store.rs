//! What the journal asks of etcd. The simulation supplies its own.

use std::ops::Range;
use std::time::{Duration, Instant};

/// Each call is one attempt. After an error, a write may have happened, or may still happen.
pub trait Store: Send + Sync {
    /// Linearizable, and atomic.
    fn transact(&self, transaction: &Transaction) -> Result<Outcome, StoreError>;
    fn grant_lease(&self, period: Duration) -> Result<i64, StoreError>;
    /// False if it has run out.
    fn renew_lease(&self, lease: i64) -> Result<bool, StoreError>;
    fn revoke_lease(&self, lease: i64) -> Result<(), StoreError>;
    /// Frees what was replaced or deleted before `revision`, in the whole of etcd.
    fn compact(&self, revision: i64) -> Result<(), StoreError>;
    fn now(&self) -> Instant;
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Another attempt may do better.
    #[error("{0}")]
    Unanswered(String),
    #[error("{0}")]
    Refused(String),
}

#[derive(Debug, Clone, Default)]
pub struct Transaction {
    pub conditions: Vec<Condition>,
    pub then: Vec<Operation>,
    pub otherwise: Vec<Operation>,
}

#[derive(Debug, Clone)]
pub enum Condition {
    Holds(String, Vec<u8>),
    /// The revision of the key's last change, which is 0 if there is no such key.
    ChangedAt(String, i64),
}

#[derive(Debug, Clone)]
pub enum Operation {
    /// The key goes when its lease does. 0 is none.
    Put {
        key: String,
        value: Vec<u8>,
        lease: i64,
    },
    Delete(Range<String>),
    /// In order. A limit of 0 is none.
    Get {
        keys: Range<String>,
        limit: i64,
    },
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub succeeded: bool,
    pub revision: i64,
    /// For each `Get` that ran.
    pub found: Vec<Vec<Entry>>,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    pub changed_at: i64,
}

impl Operation {
    pub(super) fn put(key: String, value: Vec<u8>) -> Self {
        Self::Put { key, value, lease: 0 }
    }

    /// That it stores.
    pub(super) fn bytes(&self) -> usize {
        if let Self::Put { value, .. } = self { value.len() } else { 0 }
    }

    pub(super) fn get(key: String) -> Self {
        Self::Get { keys: key.clone()..key + "\0", limit: 0 }
    }
}

impl Outcome {
    /// What the `Get` at this place found.
    pub(super) fn all(&self, place: usize) -> &[Entry] {
        self.found.get(place).map_or(&[], Vec::as_slice)
    }

    pub(super) fn value(&self, place: usize) -> Option<&[u8]> {
        self.all(place).first().map(|entry| &*entry.value)
    }
}
