//! Why a broker did not start, or stopped.

use std::path::PathBuf;

use crate::access::AccessError;
use crate::config::{ConfigError, EtcdError};
use crate::reports::ReportsError;

/// Why a ledger cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Journal(#[from] allotment_journal::Error),
    #[error("the broker met a fault of its own, and stopped; nothing that it acknowledged is lost")]
    Panicked,
}

/// Why a broker did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(
        "cannot listen on the socket {path:?}: {cause}; check its directory, and that no other broker uses it"
    )]
    Socket { path: PathBuf, cause: std::io::Error },
    #[error("cannot listen on {address:?}: {cause}; give --listen a host and a port, such as 127.0.0.1:7411")]
    Address { address: String, cause: std::io::Error },
    #[error(
        "cannot listen on {address}: {cause}; if another broker runs there, use it, or choose another --listen"
    )]
    Listen { address: String, cause: std::io::Error },
    #[error("cannot start a thread: {0}; raise the limit on processes or on open files")]
    Thread(std::io::Error),
    #[error(transparent)]
    Ledger(#[from] RunError),
    #[error(transparent)]
    Reports(#[from] ReportsError),
    #[error(transparent)]
    File(#[from] allotment_access::FileError),
}

impl From<allotment_journal::Error> for StartError {
    fn from(error: allotment_journal::Error) -> Self {
        Self::Ledger(error.into())
    }
}

impl StartError {
    /// Whether the fault is in the settings, and not in the machine or the data.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Reports(error) => error.is_bad_input(),
            _ => matches!(self, Self::Config(_) | Self::Access(_) | Self::Address { .. }),
        }
    }
}

impl From<EtcdError> for StartError {
    fn from(error: EtcdError) -> Self {
        match error {
            EtcdError::Config(error) => Self::Config(error),
            EtcdError::Access(error) => Self::Access(error),
            EtcdError::Thread(error) => Self::Thread(error),
        }
    }
}
