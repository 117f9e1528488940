//! A launcher's three operations, which unary calls and the pipeline share: checked, decided, answered.

use std::time::Duration;

use allotment_api::check::{self, Within};
use allotment_api::{Failure, Invalid, pb};
use allotment_ledger::{Error, Ledger, Released, Renewal};
use allotment_resources::ResourceRequest;
use allotment_resources::limits::MAX_IDS;

use crate::profiling::Profiling;

/// The usual size of an answer that grants.
pub(super) const GRANT_BYTES: usize = 192;

pub(super) fn check_request(
    call: &pb::RequestResourcesRequest,
    profiling: &Profiling,
) -> Result<ResourceRequest, Invalid> {
    let request =
        call.request.as_ref().ok_or_else(|| Invalid::new("request", "must be set; {} asks for one CPU"))?;
    let mut request = check::request(request).within("request")?;
    profiling.admit(&mut request).within("request")?;
    Ok(request)
}

pub(super) fn released(outcome: Result<Released, Error>) -> Result<pb::ReleaseResponse, Failure> {
    Ok(pb::ReleaseResponse { already_ended: outcome? == Released::Already })
}

pub(super) struct Renew {
    ids: Vec<String>,
    ttl: Option<Duration>,
}

impl Renew {
    pub fn check(call: pb::RenewRequest) -> Result<Self, Invalid> {
        if check::names("ids", &call.ids, MAX_IDS)?.is_empty() {
            return Err(Invalid::new("ids", "must name at least one allocation"));
        }
        Ok(Self { ids: call.ids, ttl: check::duration("ttl_ms", call.ttl_ms)? })
    }

    pub fn count(&self) -> usize {
        self.ids.len()
    }

    pub fn decide(self, ledger: &mut Ledger) -> pb::RenewResponse {
        let renew = |id: String| {
            let renewal = id.parse().map_or(Renewal::Unknown, |id| ledger.renew(id, self.ttl));
            (id, renewal).into()
        };
        pb::RenewResponse { renewals: self.ids.into_iter().map(renew).collect() }
    }
}
