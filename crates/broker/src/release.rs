//! A release, as a unary call, the pipeline and the end of profiling each make it.

use allotment_api::{Failure, pb};
use allotment_ledger::{AllocationId, EndReason, Ledger, Released};

use crate::access::Caller;
use crate::joiners::Joiners;

#[derive(Clone, Copy)]
pub(crate) struct Release {
    pub id: AllocationId,
    /// Set by a caller who answers for the work.
    pub reason: Option<EndReason>,
}

impl Release {
    /// Whether it waits for commands that have joined the allocation.
    pub fn heeds_joiners(self) -> bool {
        self.reason != Some(EndReason::Forced)
    }

    pub fn decide(
        self,
        ledger: &mut Ledger,
        caller: &Caller,
        joiners: &Joiners,
    ) -> Result<pb::ReleaseResponse, Failure> {
        caller.may_change_live(ledger, self.id)?;
        let waits = |ledger: &mut Ledger| {
            // A supervisor releases when its own work has stopped, and that release waits for the others.
            let is_for_supervisor =
                self.reason.is_none() && ledger.allocation(self.id).is_some_and(|it| it.is_supervised());
            !is_for_supervisor
                && joiners.defer(ledger, self.id, self.reason.unwrap_or(EndReason::Revoked), &caller.name)
        };
        let outcome = match self.reason {
            _ if self.heeds_joiners() && joiners.any_in(self.id) && waits(ledger) => Ok(Released::Stopping),
            Some(reason) => ledger.finish(self.id, reason),
            None => ledger.release(self.id),
        }?;
        Ok(pb::ReleaseResponse {
            already_ended: outcome == Released::Already,
            stopping: outcome == Released::Stopping,
        })
    }
}
