//! A copy of the ledger, for `allot restore`.

use std::sync::Arc;

use allotment_api::pb;
use tonic::Status;

use super::Outlet;
use crate::engine::Engine;

pub(super) async fn run(_engine: Arc<Engine>, _outlet: Outlet<pb::BackupResponse>) -> Result<(), Status> {
    Err(Status::unimplemented("no backups yet"))
}
