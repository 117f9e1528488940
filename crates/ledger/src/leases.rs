//! Leases and walltimes: when an allocation runs out.
//!
//! A lease's period is stored and its deadline is not, so a renewal costs no write. That is safe
//! because every start of a broker gives each lease a whole period.

use std::sync::Arc;
use std::time::Duration;

use crate::time::Timers;
use crate::{Allocation, AllocationChange, AllocationId, Change, EndReason, Ledger, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    /// `ttl` is `None` for an allocation that has no lease.
    Renewed {
        ttl: Option<Duration>,
        walltime_left: Option<Duration>,
    },
    Revoked,
    WalltimeOver,
    Unknown,
}

#[derive(Default)]
pub(crate) struct Leases {
    /// By allocation number. The value is the time up to which the lease was renewed.
    pub timers: Timers<u64, Time>,
    pub grace_from: Time,
    /// How long a grant from the queue waits to be collected.
    pub wait_grace: Duration,
}

impl Leases {
    pub fn start(&mut self, allocation: &Allocation, now: Time) {
        let renewed_to = now + allocation.ttl.unwrap_or_default();
        if let Some((at, _)) = self.ending(allocation, renewed_to) {
            self.timers.set(allocation.id.number, at, renewed_to);
        }
    }

    pub fn stop(&mut self, allocation: &Allocation) {
        if is_timed(allocation) {
            self.timers.remove(allocation.id.number);
        }
    }

    fn extend(&mut self, number: u64, to: Time) {
        if let Some(renewed_to) = self.timers.value_mut(number) {
            *renewed_to = to.max(*renewed_to);
        }
    }

    /// When the resources return, and why.
    fn ending(&self, allocation: &Allocation, renewed_to: Time) -> Option<(Time, EndReason)> {
        let walltime =
            allocation.walltime.map(|time| (allocation.granted_at + time, EndReason::WalltimeOver));
        let with_notice =
            |(at, reason): (Time, _)| (at + Duration::from_millis(allocation.notice_ms), reason);
        let lease = match allocation.is_uncollected() {
            true => {
                Some((allocation.granted_at.max(self.grace_from) + self.wait_grace, EndReason::NotCollected))
            }
            false => allocation
                .ttl
                .map(|ttl| (renewed_to.max(self.grace_from + ttl), EndReason::LeaseExpired))
                .map(with_notice),
        };
        walltime.map(with_notice).into_iter().chain(lease).min_by_key(|&(at, _)| at)
    }
}

pub(crate) fn is_timed(allocation: &Allocation) -> bool {
    allocation.ttl.is_some() || allocation.walltime.is_some() || allocation.is_uncollected()
}

impl Ledger {
    /// When its resources return at the latest. A lease counts only once it cannot be renewed.
    pub(crate) fn ends_by(&self, allocation: &Allocation) -> Option<Time> {
        if allocation.details.revoked.is_some() {
            return Some(self.leases.ending(allocation, self.leases.timers.value(allocation.id.number)?)?.0);
        }
        allocation
            .walltime
            .map(|walltime| allocation.granted_at + walltime + Duration::from_millis(allocation.notice_ms))
    }

    /// What a renewal for the lease's period would answer.
    pub(crate) fn standing(&self, id: AllocationId) -> Renewal {
        let Some(allocation) = self.allocation(id) else { return Renewal::Unknown };
        match allocation.walltime_left(self.now) {
            _ if allocation.details.revoked.is_some() => Renewal::Revoked,
            Some(Duration::ZERO) => Renewal::WalltimeOver,
            walltime_left => Renewal::Renewed { ttl: allocation.ttl, walltime_left },
        }
    }

    /// Renews a lease for `ttl`, or for its period. A longer `ttl` becomes the period. It collects a grant
    /// from the queue, whose lease starts only then.
    pub fn renew(&mut self, id: AllocationId, ttl: Option<Duration>) -> Renewal {
        let standing = self.standing(id);
        if matches!(standing, Renewal::Renewed { .. }) && self.allocations[id.number].is_uncollected() {
            let collected = self.allocations[id.number]
                .with(|details| details.waited.iter_mut().for_each(|waited| waited.collected = true));
            self.emit(Change::Allocation(AllocationChange::Collected, Arc::new(collected)));
        }
        let Renewal::Renewed { ttl: Some(period), walltime_left } = standing else { return standing };
        let ttl = ttl.unwrap_or(period);
        if ttl > period {
            let extended = Allocation { ttl: Some(ttl), ..Allocation::clone(&self.allocations[id.number]) };
            self.emit(Change::Allocation(AllocationChange::LeaseExtended, Arc::new(extended)));
        }
        self.leases.extend(id.number, self.now + ttl);
        Renewal::Renewed { ttl: Some(ttl), walltime_left }
    }

    /// Handles the earliest timer, and says whether one was due.
    pub(crate) fn check_next_lease(&mut self) -> bool {
        let Some((number, renewed_to)) = self.leases.timers.due(self.now) else { return false };
        let allocation = self.allocations[number].clone();
        match self.leases.ending(&allocation, renewed_to) {
            Some((at, reason)) if self.leases.timers.is_due(at, self.now) => self.end(allocation, reason),
            Some((at, _)) => self.leases.timers.set(number, at, renewed_to),
            None => self.leases.timers.remove(number),
        }
        true
    }
}
