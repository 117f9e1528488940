//! What a broker answers while another leads.

use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use allotment_engine::{Engine, Health};
use tonic::Code;

use crate::access::table::Need;

/// Whether a standby serves the path too. These tell of the broker, and not of the ledger.
pub(crate) fn serves(path: &str, need: Need) -> bool {
    need == Need::Nothing
        || path.starts_with("/grpc.reflection.")
        || ["/metrics", "/allot.v1.OperatorService/GetStatus"].contains(&path)
}

pub(crate) fn leader(engine: &Engine) -> Option<String> {
    if let Health::StandingBy(leader) = &*engine.health().borrow() { leader.clone() } else { None }
}

/// Only a caller who `is_known` is told where the leader is.
pub(crate) fn refusal(engine: &Engine, is_known: bool) -> Failure {
    let message = match leader(engine).filter(|_| is_known) {
        _ if !engine.is_healthy() => {
            "this broker cannot use etcd, and serves nothing; its log says why".to_owned()
        }
        Some(leader) => {
            format!("this broker stands by, and the leader is at {leader}; give every broker's address")
        }
        None => "this broker stands by; give every broker's address".to_owned(),
    };
    Failure::new(Code::Unavailable, ErrorReason::NotLeader, message)
}
