//! Renews leases, and ends what has run out.

use std::sync::Arc;
use std::time::Duration;

use crate::{AllocationChange, AllocationId, Change, Ledger, Renewal};

impl Ledger {
    /// Renews a lease for `ttl`, or for its period. A longer `ttl` becomes the period, unless a booking could then not preempt it in time. It collects a grant
    /// from the queue, whose lease starts only then.
    pub fn renew(&mut self, id: AllocationId, ttl: Option<Duration>) -> Renewal {
        let standing = self.planner().standing(id);
        if matches!(standing, Renewal::Renewed { .. })
            && self.state.allocations().live(id.number).is_uncollected()
        {
            let collected = self
                .state
                .allocations()
                .live(id.number)
                .with(|details| details.waited.iter_mut().for_each(|waited| waited.collected = true));
            self.emit(Change::Allocation(AllocationChange::Collected, Arc::new(collected)));
        }
        let Renewal::Renewed { ttl: Some(period), walltime_left } = standing else { return standing };
        let meets_booking = |&ttl: &Duration| {
            ttl > period && self.planner().lease_meets_booking(&self.state.allocations().live(id.number), ttl)
        };
        let ttl = ttl.filter(|ttl| !meets_booking(ttl)).unwrap_or(period);
        if ttl > period {
            let extended = self.state.allocations().live(id.number).with_terms(|terms| terms.ttl = Some(ttl));
            self.emit(Change::Allocation(AllocationChange::LeaseExtended, Arc::new(extended)));
        }
        self.leases.extend(id.number, self.state.now() + ttl);
        Renewal::Renewed { ttl: Some(ttl), walltime_left }
    }

    /// For allocations that are about to end.
    pub fn prefetch_endings(&mut self, ids: impl Iterator<Item = AllocationId>) {
        let mut numbers = Vec::with_capacity(ids.size_hint().1.unwrap_or(0));
        numbers.extend(ids.map(|id| id.number));
        self.state.prefetch_allocations(&numbers);
        self.leases.timers.prefetch(&numbers);
    }

    /// Handles the earliest timer, and says whether one was due.
    pub(super) fn check_next_lease(&mut self) -> bool {
        let Some((number, renewed_to)) = self.leases.timers.due(self.state.now()) else { return false };
        let allocation = self.state.allocations().live(number);
        match self.leases.ending(&allocation, renewed_to) {
            Some((at, reason)) if self.leases.timers.is_due(at, self.state.now()) => {
                self.end(allocation, reason)
            }
            Some((at, _)) => self.leases.timers.set(number, at, renewed_to),
            None => self.leases.timers.remove(number),
        }
        true
    }
}
