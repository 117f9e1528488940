//! Why a call failed. A rejection is no failure, but an [`Answer`](crate::Answer).

use tonic::{Code, Status};

use crate::{
    Brokers,
    pb::{self, ErrorReason},
};

const NO_SUCH_CALL: &str =
    "it does not know this call. If it is of an earlier release, upgrade it; otherwise check the address";

/// A rejection by its kind, from [`Answer::into_result`](crate::Answer::into_result).
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{}", .0.message)]
#[non_exhaustive]
pub enum Rejected {
    /// It would fit if other grants ended, or if a silent or drained node returned.
    NotNow(Box<pb::Rejection>),
    /// It would not fit even if every registered node were empty, ready and undrained.
    Never(Box<pb::Rejection>),
    /// It has waited until its timeout.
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

/// What is known of an [`Error`] beside its kind.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Details {
    /// For people. It names the cause and the remedy, in words that may change.
    pub message: String,
}

impl From<String> for Details {
    fn from(message: String) -> Self {
        Self { message }
    }
}

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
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
    /// The broker did not prove itself, so neither the call nor a token was sent.
    #[error("cannot trust the broker at {brokers}: {cause}")]
    #[non_exhaustive]
    Untrusted {
        /// The addresses that were tried.
        brokers: Brokers,
        /// How the last attempt failed, and what to do.
        cause: String,
    },
    /// The call has no credential, or one that is unknown, expired or revoked.
    Unauthenticated(Details),
    /// The caller's role does not allow the call, or the allocation is another's.
    PermissionDenied(Details),
    /// The caller stayed over its rate for as long as the client tried.
    RateLimited(Details),
    /// The broker's settings do not provide for the call.
    NotConfigured(Details),
    /// Another token or booking has the name.
    NameTaken(Details),
    /// A value is out of range or contradicts another. Nothing changed.
    Invalid(Details),
    /// The request's key was used with another body.
    KeyConflict(Details),
    /// The request's key belongs to an allocation that has ended.
    AlreadyEnded(Details),
    /// There is no such allocation.
    UnknownAllocation(Details),
    /// There is no such node.
    UnknownNode(Details),
    /// There is no such pool.
    UnknownPool(Details),
    /// There is no such booking, or the one for which the request waited has ended.
    UnknownBooking(Details),
    /// There is no such job or task, or the job has been forgotten.
    UnknownJob(Details),
    /// The work cannot be reached: it has not started, its node has deleted its log, or it is ending.
    NoLogOrStep(Details),
    /// The agent of the work's node is not in touch. Try again when it is back.
    NodeAway(Details),
    /// The node or pool has grants, or another machine has the name that was to join.
    InUse(Details),
    /// One of the broker's limits is reached.
    LimitReached(Details),
    /// The event to watch from is no longer kept. Start again from a snapshot.
    SeqGone(Details),
    /// The event to watch from is further on than the ledger's next.
    SeqInFuture(Details),
    /// The broker holds another ledger than the one that was watched. Start again from a snapshot.
    OtherLedger(Details),
    /// The allocation was resized since you saw it. Look again.
    StaleRevision(Details),
    /// The allocation is revoked, so it cannot grow or be acquired again.
    Revoked(Details),
    /// The allocation has no rules, or ended too long ago.
    NoReport(Details),
    /// Someone else cancelled the waiting request.
    Cancelled(Details),
    /// The request lost its place while its client was away. A [`Ticket`](crate::Ticket) then asks again.
    Abandoned(Details),
    /// No request waits under that id, and it has no live grant.
    NotWaiting(Details),
    /// This process lacks something, such as a thread.
    Local(Details),
    /// An answer that this release of the client does not know. A later one may give it a variant.
    #[error("unexpected answer from the broker: {0}")]
    Unexpected(Details),
}

impl Error {
    /// For an answer without a field that the broker always sets.
    pub(crate) fn lacks(field: &str) -> Self {
        Self::Unexpected(format!("it has no {field}").into())
    }

    /// Reads a status that a broker sent.
    pub(crate) fn from_status(status: &Status) -> Self {
        let message = status.message().to_owned().into();
        match allotment_proto::error_reason(status) {
            ErrorReason::KeyConflict => Self::KeyConflict(message),
            ErrorReason::AlreadyEnded => Self::AlreadyEnded(message),
            ErrorReason::UnknownAllocation => Self::UnknownAllocation(message),
            ErrorReason::UnknownNode => Self::UnknownNode(message),
            ErrorReason::UnknownPool => Self::UnknownPool(message),
            ErrorReason::UnknownBooking => Self::UnknownBooking(message),
            ErrorReason::UnknownJob => Self::UnknownJob(message),
            ErrorReason::NoLogOrStep => Self::NoLogOrStep(message),
            ErrorReason::NodeAway => Self::NodeAway(message),
            ErrorReason::InUse => Self::InUse(message),
            ErrorReason::LimitReached => Self::LimitReached(message),
            ErrorReason::SeqGone => Self::SeqGone(message),
            ErrorReason::SeqInFuture => Self::SeqInFuture(message),
            ErrorReason::OtherLedger => Self::OtherLedger(message),
            ErrorReason::StaleRevision => Self::StaleRevision(message),
            ErrorReason::Revoked => Self::Revoked(message),
            ErrorReason::Cancelled => Self::Cancelled(message),
            ErrorReason::NotWaiting => Self::NotWaiting(message),
            ErrorReason::Abandoned => Self::Abandoned(message),
            ErrorReason::NoReport => Self::NoReport(message),
            ErrorReason::Unauthenticated => Self::Unauthenticated(message),
            ErrorReason::PermissionDenied => Self::PermissionDenied(message),
            ErrorReason::RateLimited => Self::RateLimited(message),
            ErrorReason::NotConfigured => Self::NotConfigured(message),
            ErrorReason::NameTaken => Self::NameTaken(message),
            _ if status.code() == Code::InvalidArgument => Self::Invalid(message),
            // For a plain page, tonic has only words.
            _ if status.code() == Code::Unimplemented || status.message().ends_with("404 Not Found") => {
                Self::Unexpected(NO_SUCH_CALL.to_owned().into())
            }
            _ => Self::Unexpected(format!("{:?} {message}", status.code()).trim_end().to_owned().into()),
        }
    }
}

/// Unwraps a field that the broker always sets.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T, Error> {
    field.ok_or_else(|| Error::lacks(name))
}
