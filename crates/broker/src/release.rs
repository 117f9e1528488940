//! A release, as a unary call, the pipeline and the end of profiling each make it.

use allotment_api::{Failure, pb};
use allotment_ledger::{AllocationId, EndReason, Ledger, Released};

use crate::access::Caller;

#[derive(Clone, Copy)]
pub(crate) struct Release {
    pub id: AllocationId,
    /// Set by a caller who answers for the work.
    pub reason: Option<EndReason>,
}

impl Release {
    pub fn decide(self, ledger: &mut Ledger, caller: &Caller) -> Result<pb::ReleaseResponse, Failure> {
        caller.may_change_live(ledger, self.id)?;
        let outcome = match self.reason {
            Some(reason) => ledger.finish(self.id, reason),
            None => ledger.release(self.id),
        }?;
        Ok(pb::ReleaseResponse {
            already_ended: outcome == Released::Already,
            stopping: outcome == Released::Stopping,
        })
    }
}
