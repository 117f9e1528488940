//! Who may call a broker, and with what.

mod browsers;
mod credentials;
mod joining;
mod limits;
mod loopback;
mod network;
mod passes;
mod reload;
mod socket;
mod table;
mod tenants;

use allotment_tests::*;
use tonic::{Code, Status};

async fn status(rpc: &Rpc) -> Result<pb::GetStatusResponse, Status> {
    Ok(rpc.operator().get_status(pb::GetStatusRequest::default()).await?.into_inner())
}

#[track_caller]
fn assert_unauthenticated<T: std::fmt::Debug>(result: Result<T, Status>, cause: &str) {
    assert!(
        result.as_ref().is_err_and(|status| status.message().contains(cause)),
        "{result:?} is not for `{cause}`"
    );
    assert_refused(result, Code::Unauthenticated, pb::ErrorReason::Unauthenticated);
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(result: Result<T, Status>) {
    assert_refused(result, Code::PermissionDenied, pb::ErrorReason::PermissionDenied);
}
