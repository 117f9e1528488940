//! What a holder knows of one allocation, and when it must stop. It reads no clock.

use std::time::{Duration, Instant};

use crate::pb::{self, RenewalStatus};

/// Two renewals in a row may be lost before a lease runs out.
const RENEWALS_PER_PERIOD: u32 = 3;

/// Why a holder must stop its work.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// An operator or a waiting request wants the resources back. The allocation has the reason.
    #[error("the allocation is revoked")]
    Revoked,
    /// Its walltime is over.
    #[error("the allocation's walltime is over")]
    WalltimeOver,
    /// No renewal was acknowledged in time, so the broker may be about to give the resources away.
    #[error("the lease could not be renewed in time")]
    LeaseExpired,
    /// It is no longer live, and the resources may be someone else's already.
    #[error("the allocation has ended")]
    Ended,
}

impl Stop {
    pub(crate) fn of(renewal: &pb::Renewal) -> Option<Self> {
        match renewal.status() {
            RenewalStatus::Renewed => None,
            RenewalStatus::Revoked => Some(Self::Revoked),
            RenewalStatus::WalltimeOver => Some(Self::WalltimeOver),
            _ => Some(Self::Ended),
        }
    }

    /// What the history is to say of work that stopped for this cause.
    pub(crate) fn end_reason(&self) -> pb::EndReason {
        match self {
            Self::Revoked => pb::EndReason::Revoked,
            Self::WalltimeOver => pb::EndReason::WalltimeOver,
            Self::LeaseExpired => pb::EndReason::LeaseExpired,
            Self::Ended => pb::EndReason::Unspecified,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub allocation: pb::Allocation,
    /// The first cause stays, whatever comes later.
    pub stop: Option<Stop>,
    /// Unset if there is nothing to renew or to learn, or if the broker no longer renews it.
    pub renew_at: Option<Instant>,
    /// When it was asked for.
    pub since: Option<Instant>,
    lease_ends: Option<Instant>,
    walltime_ends: Option<Instant>,
    /// When a longer walltime was seen, until a later renewal has told what is left of it.
    extended_at: Option<Instant>,
}

fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis.unsigned_abs())
}

impl State {
    /// Counts the whole lease and walltime from when the request was sent.
    pub fn new(allocation: pb::Allocation, sent: Instant) -> Self {
        let (ttl_ms, walltime_ms) = (allocation.ttl_ms, allocation.walltime_ms);
        let stop = allocation.revoked.then_some(Stop::Revoked);
        let mut state = Self { allocation, stop, since: Some(sent), ..Self::default() };
        state.count_from(sent, ttl_ms, walltime_ms);
        state
    }

    /// The time between two renewals.
    pub fn interval(&self) -> Duration {
        duration(self.allocation.ttl_ms.unwrap_or_default()) / RENEWALS_PER_PERIOD
    }

    pub fn is_extended(&self) -> bool {
        self.extended_at.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.lease_ends.into_iter().chain(self.walltime_ends).min()
    }

    /// Notes a deadline that has passed, and says whether that is news.
    pub fn advance(&mut self, now: Instant) -> bool {
        let Some(deadline) = self.deadline().filter(|&at| at <= now && self.stop.is_none()) else {
            return false;
        };
        let walltime = self.walltime_ends == Some(deadline);
        self.stop = Some(if walltime { Stop::WalltimeOver } else { Stop::LeaseExpired });
        true
    }

    /// A holder that is late is told to stop, and still renewed, so that nobody gets its busy hardware.
    pub fn renewed(&mut self, renewal: &pb::Renewal, sent: Instant, now: Instant) {
        self.advance(now);
        self.extended_at = self.extended_at.filter(|&seen| sent < seen);
        match Stop::of(renewal) {
            // It may tell of the old walltime, so another follows.
            None if self.is_extended() => self.lease_ends = renewal.ttl_ms.map(|ttl| sent + duration(ttl)),
            None => self.count_from(sent, renewal.ttl_ms, renewal.walltime_left_ms),
            Some(cause) => self.refuse(cause),
        }
    }

    /// A watch may lag behind the answer to a resize.
    pub fn update(&mut self, allocation: pb::Allocation, now: Instant) {
        self.advance(now);
        if allocation.revoked {
            self.refuse(Stop::Revoked);
        } else if allocation.walltime_ms > self.allocation.walltime_ms {
            // Adding the difference would count it twice where a renewal has come first.
            (self.extended_at, self.renew_at) = (Some(now), Some(now));
        }
        if allocation.revision >= self.allocation.revision {
            self.allocation = allocation;
        }
    }

    pub fn judged(&mut self, verdict: pb::Verdict) {
        if let Some(old) = self.allocation.verdicts.iter_mut().find(|old| old.name == verdict.name) {
            *old = verdict;
        }
    }

    pub fn ended(&mut self, now: Instant) {
        self.advance(now);
        self.refuse(Stop::Ended);
    }

    fn refuse(&mut self, cause: Stop) {
        self.stop.get_or_insert(cause);
        (self.renew_at, self.extended_at) = (None, None);
    }

    fn count_from(&mut self, sent: Instant, ttl_ms: Option<i64>, walltime_left_ms: Option<i64>) {
        self.lease_ends = ttl_ms.map(|ttl| sent + duration(ttl));
        self.renew_at = ttl_ms.map(|ttl| sent + duration(ttl) / RENEWALS_PER_PERIOD);
        self.walltime_ends = walltime_left_ms.map(|left| sent + duration(left));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::message;

    fn minute_lease(walltime_ms: Option<i64>) -> (State, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let allocation = message!(Allocation { ttl_ms: Some(60_000), walltime_ms });
        (State::new(allocation, start), move |seconds| start + Duration::from_secs(seconds))
    }

    fn renewal() -> pb::Renewal {
        message!(Renewal { status: RenewalStatus::Renewed.into(), ttl_ms: Some(60_000) })
    }

    #[test]
    fn the_deadline_counts_from_the_sending_of_a_renewal_and_not_from_its_answer() {
        let (mut state, at) = minute_lease(None);
        assert_eq!(state.renew_at, Some(at(20)));
        state.renewed(&renewal(), at(20), at(50));
        assert_eq!((state.deadline(), state.advance(at(79))), (Some(at(80)), false));
        assert!(state.advance(at(80)));
        assert_eq!(state.stop, Some(Stop::LeaseExpired));
    }

    #[test]
    fn a_late_answer_does_not_take_a_stop_back() {
        let (mut state, at) = minute_lease(None);
        state.renewed(&renewal(), at(59), at(61));
        assert_eq!((state.stop, state.renew_at), (Some(Stop::LeaseExpired), Some(at(79))));
    }

    #[test]
    fn the_earliest_cause_is_the_one_that_is_told() {
        let (mut state, at) = minute_lease(Some(30_000));
        state.ended(at(100));
        assert_eq!((state.stop, state.renew_at), (Some(Stop::WalltimeOver), None));
    }

    #[test]
    fn a_longer_walltime_is_renewed_at_once_and_a_renewal_from_before_it_does_not_count() {
        let (mut state, at) = minute_lease(Some(30_000));
        let left = |ms| message!(Renewal { walltime_left_ms: Some(ms), ..renewal() });
        state.update(
            message!(Allocation { walltime_ms: Some(50_000), revision: 1, ..state.allocation.clone() }),
            at(21),
        );
        state.renewed(&left(10_000), at(20), at(22));
        assert_eq!((state.deadline(), state.renew_at), (Some(at(30)), Some(at(21))));
        state.renewed(&left(28_000), at(22), at(23));
        assert_eq!((state.deadline(), state.renew_at), (Some(at(50)), Some(at(42))));
    }

    #[test]
    fn an_older_revision_does_not_replace_a_newer_one() {
        let (mut state, at) = minute_lease(None);
        for revision in [2, 1] {
            state.update(message!(Allocation { revision }), at(1));
        }
        assert_eq!(state.allocation.revision, 2);
    }
}
