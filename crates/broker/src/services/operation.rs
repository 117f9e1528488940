//! A launcher's requests and renewals, which unary calls and the pipeline share: checked, decided, answered.

use std::time::Duration;

use allotment_api::check::{self, Within};
use allotment_api::{Failure, IntoProto, Invalid, pb};
use allotment_ledger::{Decision, Error, Ledger, Renewal, Wait};
use allotment_resources::ResourceRequest;
use allotment_resources::limits::MAX_IDS;

use crate::access::Caller;
use crate::counters::Counters;
use crate::profiling::Profiling;

/// The usual size of an answer that grants.
pub(super) const GRANT_BYTES: usize = 192;

pub(super) struct Ask {
    request: ResourceRequest,
    dry_run: bool,
    wait: Option<Wait>,
}

impl Ask {
    pub fn check(
        call: &mut pb::RequestResourcesRequest,
        caller: &Caller,
        profiling: &Profiling,
    ) -> Result<Self, Failure> {
        let request = call
            .request
            .as_mut()
            .ok_or_else(|| Invalid::new("request", "must be set; {} asks for one CPU"))?;
        caller.sign(request, call.dry_run)?;
        let mut request = check::request(request).within("request")?;
        profiling.admit(&mut request).within("request")?;
        let wait = call
            .wait
            .as_ref()
            .filter(|_| !call.dry_run)
            .map(|wait| check::wait(wait, &request))
            .transpose()?;
        Ok(Self { request, dry_run: call.dry_run, wait })
    }

    pub fn decide(&self, ledger: &mut Ledger, counters: &Counters) -> Result<Decision, Error> {
        let decision = match self.wait {
            Some(wait) => ledger.request_or_wait(&self.request, wait),
            None => ledger.request(&self.request, self.dry_run),
        };
        decision.inspect(|decision| counters.decided(decision, self.dry_run))
    }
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

    /// Another's allocation is unknown to the caller.
    pub fn decide(self, ledger: &mut Ledger, caller: &Caller) -> pb::RenewResponse {
        ledger.act_for(&caller.name);
        let renew = |id: String| {
            let own = id.parse().ok().filter(|&id| caller.may_change_live(ledger, id).is_ok());
            let renewal = own.map_or(Renewal::Unknown, |id| ledger.renew(id, self.ttl));
            (id, renewal).into_proto()
        };
        pb::RenewResponse { renewals: self.ids.into_iter().map(renew).collect() }
    }
}
