//! The engine's refusals, as gRPC carries them.

use allotment_engine::Unavailable;
use tonic::Status;

pub(crate) fn unavailable(cause: Unavailable) -> Status {
    Status::unavailable(cause.to_string())
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|_| unavailable(Unavailable::Stopping))
}
