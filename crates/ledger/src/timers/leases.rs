//! Leases and walltimes: when an allocation runs out.
//!
//! A lease's period is stored and its deadline is not, so a renewal costs no write. That is safe
//! because every start of a broker gives each lease a whole period.

use std::time::Duration;

use crate::timers::Timers;
use crate::{Allocation, AllocationChange, EndReason, Time};

#[derive(Default)]
pub(crate) struct Leases {
    /// By allocation number. The value is the time up to which the lease was renewed.
    pub timers: Timers<Time>,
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

    pub fn follow(&mut self, change: AllocationChange, allocation: &Allocation, now: Time) {
        match change {
            AllocationChange::Granted | AllocationChange::LeaseExtended => self.start(allocation, now),
            AllocationChange::Ended(_) if allocation.is_timed() => self.timers.remove(allocation.id.number),
            AllocationChange::Collected => {
                self.timers.remove(allocation.id.number);
                self.start(allocation, now);
            }
            _ => {}
        }
    }

    /// When its resources return at the latest. A lease counts only once it cannot be renewed.
    pub fn ends_by(&self, allocation: &Allocation) -> Option<Time> {
        if allocation.details.revoked.is_some() {
            return Some(self.ending(allocation, self.timers.value(allocation.id.number)?)?.0);
        }
        let end = |walltime| allocation.granted_at + walltime + allocation.notice();
        allocation.walltime.map(end)
    }

    pub fn extend(&mut self, number: u64, to: Time) {
        if let Some(renewed_to) = self.timers.value_mut(number) {
            *renewed_to = to.max(*renewed_to);
        }
    }

    /// When the resources return, and why.
    pub fn ending(&self, allocation: &Allocation, renewed_to: Time) -> Option<(Time, EndReason)> {
        let walltime =
            allocation.walltime.map(|time| (allocation.granted_at + time, EndReason::WalltimeOver));
        let with_notice = |(at, reason): (Time, _)| (at + allocation.notice(), reason);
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
