//! Why a call failed. A rejection is no failure, but an [`Answer`](crate::Answer).

use tonic::{Code, Status};

use crate::{
    Brokers,
    pb::{self, ErrorReason},
};

/// A rejection by its kind, from [`Answer::into_result`](crate::Answer::into_result).
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejected {
    /// It would fit if other grants ended, or if a silent or drained node returned.
    #[error("{}", .0.message)]
    NotNow(Box<pb::Rejection>),
    /// It would not fit even if every registered node were empty, ready and undrained.
    #[error("{}", .0.message)]
    Never(Box<pb::Rejection>),
    /// It has waited until its timeout.
    #[error("{}", .0.message)]
    TimedOut(Box<pb::Rejection>),
}

impl From<pb::Rejection> for Rejected {
    fn from(rejection: pb::Rejection) -> Self {
        match rejection.kind() {
            _ if rejection.timed_out => Self::TimedOut(rejection.into()),
            pb::RejectionKind::Never => Self::Never(rejection.into()),
            _ => Self::NotNow(rejection.into()),
        }
    }
}

/// Why a call failed. Each `String` is the broker's message, which names the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No broker answered in time.
    #[error("cannot reach a broker at {brokers}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The addresses that were tried.
        brokers: Brokers,
        /// How the last attempt failed.
        cause: String,
        /// A broker may have acted on the call. Repeat it, a request with the same key, to find out.
        outcome_unknown: bool,
    },
    /// The TLS handshake failed, so nothing was sent.
    #[error("cannot trust the broker at {brokers}: {cause}")]
    #[non_exhaustive]
    Tls {
        /// The addresses that were tried.
        brokers: Brokers,
        /// How the last attempt failed, and what to do.
        cause: String,
    },
    /// The call has no credential, or one that is unknown, expired or revoked.
    #[error("{0}")]
    Unauthenticated(String),
    /// The caller's role does not allow the call, or the allocation is another's.
    #[error("{0}")]
    PermissionDenied(String),
    /// The caller stayed over its rate for as long as the client tried.
    #[error("{0}")]
    RateLimited(String),
    /// The broker's settings do not provide for the call.
    #[error("{0}")]
    NotConfigured(String),
    /// Another token has the name.
    #[error("{0}")]
    NameTaken(String),
    /// A value is out of range or contradicts another. Nothing changed.
    #[error("{0}")]
    Invalid(String),
    /// The request's key was used with another body.
    #[error("{0}")]
    KeyConflict(String),
    /// The request's key belongs to an allocation that has ended.
    #[error("{0}")]
    AlreadyEnded(String),
    /// There is no such allocation.
    #[error("{0}")]
    UnknownAllocation(String),
    /// There is no such node.
    #[error("{0}")]
    UnknownNode(String),
    /// There is no such pool.
    #[error("{0}")]
    UnknownPool(String),
    /// The node or pool has grants, or another machine has the name that was to join.
    #[error("{0}")]
    InUse(String),
    /// One of the broker's limits is reached.
    #[error("{0}")]
    LimitReached(String),
    /// The event to watch from is no longer kept. Start again from a snapshot.
    #[error("{0}")]
    SeqGone(String),
    /// The event to watch from is further on than the ledger's next.
    #[error("{0}")]
    SeqInFuture(String),
    /// The broker holds another ledger than the one that was watched. Start again from a snapshot.
    #[error("{0}")]
    OtherLedger(String),
    /// The allocation was resized since you saw it. Look again.
    #[error("{0}")]
    StaleRevision(String),
    /// The allocation is revoked, so it cannot grow or be acquired again.
    #[error("{0}")]
    Revoked(String),
    /// The allocation has no rules, or ended too long ago.
    #[error("{0}")]
    NoReport(String),
    /// Someone else cancelled the waiting request.
    #[error("{0}")]
    Cancelled(String),
    /// No request waits under that id, and it has no live grant.
    #[error("{0}")]
    NotWaiting(String),
    /// This process lacks something, such as a thread. The message is the client's own.
    #[error("{0}")]
    Local(String),
    /// An answer that this release of the client does not know.
    #[error("unexpected answer from the broker: {0}")]
    Unexpected(String),
}

impl Error {
    /// Reads a status that a broker sent.
    pub(crate) fn from_status(status: &Status) -> Self {
        let message = status.message().to_owned();
        match allotment_api::error_reason(status) {
            ErrorReason::KeyConflict => Self::KeyConflict(message),
            ErrorReason::AlreadyEnded => Self::AlreadyEnded(message),
            ErrorReason::UnknownAllocation => Self::UnknownAllocation(message),
            ErrorReason::UnknownNode => Self::UnknownNode(message),
            ErrorReason::UnknownPool => Self::UnknownPool(message),
            ErrorReason::InUse => Self::InUse(message),
            ErrorReason::LimitReached => Self::LimitReached(message),
            ErrorReason::SeqGone => Self::SeqGone(message),
            ErrorReason::SeqInFuture => Self::SeqInFuture(message),
            ErrorReason::OtherLedger => Self::OtherLedger(message),
            ErrorReason::StaleRevision => Self::StaleRevision(message),
            ErrorReason::Revoked => Self::Revoked(message),
            ErrorReason::Cancelled => Self::Cancelled(message),
            ErrorReason::NotWaiting | ErrorReason::Abandoned => Self::NotWaiting(message),
            ErrorReason::NoReport => Self::NoReport(message),
            ErrorReason::Unauthenticated => Self::Unauthenticated(message),
            ErrorReason::PermissionDenied => Self::PermissionDenied(message),
            ErrorReason::RateLimited => Self::RateLimited(message),
            ErrorReason::NotConfigured => Self::NotConfigured(message),
            ErrorReason::NameTaken => Self::NameTaken(message),
            _ if status.code() == Code::InvalidArgument => Self::Invalid(message),
            _ => Self::Unexpected(format!("{:?} {message}", status.code()).trim_end().to_owned()),
        }
    }
}

/// Unwraps a field that the broker always sets.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T, Error> {
    field.ok_or_else(|| Error::Unexpected(format!("it has no {name}")))
}
