//! Releasing and revoking allocations, and the reason with which each ends.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::Name;

use crate::{Allocation, AllocationChange, AllocationId, Change, EndReason, Error, Ledger, WaitingId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Released {
    Now,
    Already,
    /// It is revoked, and ends when its supervisor has stopped the work.
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Revocation {
    /// It holds its resources until it ends.
    Revoked(Arc<Allocation>),
    Ended(Released),
}

impl Ledger {
    /// Releases an allocation, unless supervised work may run in it: that is told to stop first.
    pub fn release(&mut self, id: AllocationId) -> Result<Released, Error> {
        let Some(live) = self.allocation(id) else { return self.not_live(id) };
        if live.is_supervised() {
            self.stop_work(id);
            return Ok(Released::Stopping);
        }
        let reason = self.cut_off_by(&live).unwrap_or(EndReason::Released);
        self.end(live, reason);
        Ok(Released::Now)
    }

    /// Revokes a live allocation that is being released while work runs in it.
    pub fn stop_work(&mut self, id: AllocationId) {
        let by = if self.actor.is_empty() { "" } else { " by " };
        self.mark_revoked(id.number, &format!("released{by}{}", self.actor).into(), None);
    }

    /// Ends an allocation now, for a caller who answers for its work.
    pub fn finish(&mut self, id: AllocationId, reason: EndReason) -> Result<Released, Error> {
        let Some(live) = self.allocation(id) else { return self.not_live(id) };
        // Only the ledger knows a preemption from another revocation.
        let revocation = live.revocation().filter(|_| reason == EndReason::Revoked);
        self.end(live, revocation.unwrap_or(reason));
        Ok(Released::Now)
    }

    /// What has told its work to stop, if anything has.
    fn cut_off_by(&self, allocation: &Allocation) -> Option<EndReason> {
        let is_over = allocation.walltime_left(self.state.now()) == Some(Duration::ZERO);
        allocation.revocation().or(is_over.then_some(EndReason::WalltimeOver))
    }

    /// Why an allocation ends whose processes an agent saw end, or `killed`. `None` unless it `speaks_for` their
    /// node.
    pub fn seen_to_end(
        &self,
        id: AllocationId,
        killed: bool,
        speaks_for: impl Fn(&Name) -> bool,
    ) -> Option<EndReason> {
        let live = self.allocation(id)?;
        let seen = if killed { EndReason::Killed } else { EndReason::ProcessesEnded };
        speaks_for(&live.holder.as_ref()?.node).then(|| self.cut_off_by(&live).unwrap_or(seen))
    }

    /// Tells the holder to stop and refuses its renewals or, with `force`, ends the allocation now.
    pub fn revoke(&mut self, id: AllocationId, reason: &Name, force: bool) -> Result<Revocation, Error> {
        if force || self.allocation(id).is_none() {
            return self.finish(id, EndReason::Forced).map(Revocation::Ended);
        }
        self.mark_revoked(id.number, reason, None);
        Ok(Revocation::Revoked(self.state.allocations().live(id.number)))
    }

    pub(super) fn mark_revoked(&mut self, number: u64, reason: &Name, preempted_for: Option<WaitingId>) {
        let live = self.state.allocations().live(number);
        if live.details.revoked.is_none() {
            let revoked = live.with(|details| {
                (details.revoked, details.preempted_for) = (Some(reason.clone()), preempted_for)
            });
            self.emit(Change::Allocation(AllocationChange::Revoked, Arc::new(revoked)));
        }
    }

    fn not_live(&self, id: AllocationId) -> Result<Released, Error> {
        if self.has_granted(id) {
            Ok(Released::Already)
        } else {
            Err(Error::UnknownAllocation(id.to_string().into()))
        }
    }

    pub(super) fn end(&mut self, allocation: Arc<Allocation>, reason: EndReason) {
        // A departed node is lost, and so every allocation on it has an alert.
        let alerted: Vec<Name> = allocation.details.alerts.iter().map(|alert| alert.node.clone()).collect();
        self.emit(Change::Allocation(AllocationChange::Ended(reason), allocation));
        alerted.iter().for_each(|node| self.remove_if_departed(node));
    }
}
