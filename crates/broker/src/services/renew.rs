//! A launcher's renewals, which unary calls and the pipeline share: checked, decided, answered.

use std::time::Duration;

use allotment_api::{IntoProto, Invalid, check, pb};
use allotment_ledger::{Ledger, Renewal};
use allotment_resources::limits::MAX_IDS;

use crate::access::Caller;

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
    pub fn decide(&self, ledger: &mut Ledger, caller: &Caller) -> pb::RenewResponse {
        ledger.act_for(&caller.name);
        let renew = |id: String| {
            let own = id.parse().ok().filter(|&id| caller.may_change_live(ledger, id).is_ok());
            let renewal = own.map_or(Renewal::Unknown, |id| ledger.renew(id, self.ttl));
            (id, renewal).into_proto()
        };
        pb::RenewResponse { renewals: self.ids.iter().cloned().map(renew).collect() }
    }
}
