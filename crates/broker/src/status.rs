//! The engine's refusals, as gRPC carries them.

use allotment_engine::Unavailable;
use tonic::Status;

pub(crate) fn unavailable(cause: Unavailable) -> Status {
    Status::unavailable(cause.to_string())
}
