//! Errors, as a unary call and as the pipeline carry them.

use allotment_ledger::Error;
use tonic::{Code, Status};

use crate::Invalid;
use crate::pb::{self, ErrorReason};

/// A call that was refused and changed nothing.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    code: Code,
    reason: ErrorReason,
    message: String,
    invalid: Option<Invalid>,
}

impl Failure {
    pub fn new(code: Code, reason: ErrorReason, message: String) -> Self {
        Self { code, reason, message, invalid: None }
    }

    pub fn code(&self) -> Code {
        self.code
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        let failure = Self::new(Code::InvalidArgument, ErrorReason::InvalidField, invalid.to_string());
        Self { invalid: Some(invalid), ..failure }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (code, reason) = match error {
            Error::KeyConflict { .. } | Error::KeyWaits { .. } | Error::KeyOfJob { .. } => {
                (Code::AlreadyExists, ErrorReason::KeyConflict)
            }
            Error::TooManyKeys => (Code::ResourceExhausted, ErrorReason::RateLimited),
            Error::AlreadyEnded { .. } | Error::KeyUsed(_) => {
                (Code::FailedPrecondition, ErrorReason::AlreadyEnded)
            }
            Error::UnknownAllocation(_) => (Code::NotFound, ErrorReason::UnknownAllocation),
            Error::UnknownNode(_) => (Code::NotFound, ErrorReason::UnknownNode),
            Error::UnknownJob(_) | Error::UnknownTask(..) => (Code::NotFound, ErrorReason::UnknownJob),
            Error::UnknownPool(_) => (Code::NotFound, ErrorReason::UnknownPool),
            Error::NodeInUse { .. } | Error::PoolInUse { .. } => {
                (Code::FailedPrecondition, ErrorReason::InUse)
            }
            Error::NotWaiting(_) => (Code::NotFound, ErrorReason::NotWaiting),
            Error::Cancelled(_) => (Code::Aborted, ErrorReason::Cancelled),
            Error::Abandoned(_) => (Code::Aborted, ErrorReason::Abandoned),
            Error::UnknownBooking(_) | Error::BookingEnded { .. } => {
                (Code::NotFound, ErrorReason::UnknownBooking)
            }
            Error::BookingExists(_) => (Code::AlreadyExists, ErrorReason::NameTaken),
            Error::NotBookedFor { .. } => (Code::PermissionDenied, ErrorReason::PermissionDenied),
            Error::NoReport(_) => (Code::NotFound, ErrorReason::NoReport),
            Error::Unfit { field, problem } => return Invalid { field, problem }.into(),
            Error::StaleRevision { .. } => (Code::Aborted, ErrorReason::StaleRevision),
            Error::Revoked(_) => (Code::FailedPrecondition, ErrorReason::Revoked),
            Error::TooManyAllocations(_)
            | Error::TooManyBookings
            | Error::TooManyJobs(_)
            | Error::TooMuchWork
            | Error::TooManyPools
            | Error::TooManyWaiting(_)
            | Error::TooManyTenants
            | Error::TooLarge => (Code::ResourceExhausted, ErrorReason::LimitReached),
        };
        Self::new(code, reason, error.to_string())
    }
}

impl From<Failure> for Status {
    fn from(Failure { code, reason, message, invalid }: Failure) -> Self {
        allotment_proto::status(code, reason, message, invalid)
    }
}

impl From<Failure> for pb::Failure {
    fn from(failure: Failure) -> Self {
        Self { code: failure.code.into(), message: failure.message, reason: failure.reason.into() }
    }
}
