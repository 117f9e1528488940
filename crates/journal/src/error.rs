//! What can go wrong, in words that name the directory or the prefix, the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;
use crate::etcd::store::StoreError;

/// Why a journal could not be opened, written or read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the data directory {} is in use by {}; stop that broker, or give this one another --data-dir",
        dir.display(),
        pid.map_or_else(|| "another process".to_owned(), |pid| format!("process {pid}"))
    )]
    Locked { dir: PathBuf, pid: Option<u32> },

    #[error(
        "the data directory {} is damaged: {cause}; it is left as it is, so put back its own files, \
         or move it away and `allot restore` a backup; a new, empty ledger would know none of its grants",
        dir.display()
    )]
    Damaged { dir: PathBuf, cause: String },

    #[error(
        "the data directory {} has the newer format {found}, and this release reads up to format \
         {FORMAT_VERSION}; run the release that wrote it, or a later one",
        dir.display()
    )]
    Newer { dir: PathBuf, found: u32 },

    #[error(
        "the data directory {} already holds a ledger, which is left as it is; move the directory away, or \
         give another --data-dir",
        dir.display()
    )]
    Occupied { dir: PathBuf },

    #[error(
        "the data directory {} holds a restore that did not end; run `allot restore` again, or move the \
         directory away to start an empty ledger",
        dir.display()
    )]
    Restoring { dir: PathBuf },

    /// The disk or the operating system refused, which says nothing against what is stored.
    #[error(
        "cannot use the data directory {}: {cause}; check its free space, its permissions and its disk",
        dir.display()
    )]
    Storage { dir: PathBuf, cause: String },

    /// It says nothing against what is stored.
    #[error("cannot use etcd at {0}")]
    Etcd(StoreError),

    #[error("the ledger in etcd under {prefix:?} {problem}")]
    EtcdLedger { prefix: String, problem: String },

    #[error("this broker's lease in etcd has run out, or another has taken over")]
    Deposed,

    /// Starting an empty ledger would forget the grants of that one.
    #[error("{0}")]
    Elsewhere(String),

    #[error("events before number {oldest_seq} are no longer kept; start from a snapshot")]
    Gone { oldest_seq: u64 },

    #[error("no piece {index} of a snapshot as of event {seq} is kept; read the newest snapshot")]
    NoSnapshot { seq: u64, index: u32 },

    /// The caller broke a rule of [`Commit`](crate::Commit). Nothing was written.
    #[error("the commit does not continue the journal: {0}")]
    OutOfOrder(String),

    #[error("the outcome of a failed commit is unknown; recover the journal before the next one")]
    Unsettled,

    #[error("the journal is closed")]
    Closed,
}

/// An [`Error`] that does not know its directory yet.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Damaged(String),
    Newer(u32),
    Storage(String),
}

impl Fault {
    pub(crate) fn at(self, dir: &Path) -> Error {
        let dir = dir.to_owned();
        match self {
            Self::Damaged(cause) => Error::Damaged { dir, cause },
            Self::Newer(found) => Error::Newer { dir, found },
            Self::Storage(cause) => Error::Storage { dir, cause },
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Storage(error.to_string())
    }
}
