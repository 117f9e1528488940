//! How many operations each caller may ask for in a second.

use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use allotment_access::Rights;
use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use allotment_resources::Name;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use tonic::Code;

use super::Identity;

/// Without a setting. It is a fifth of what two cores can do, and far more than a launcher brings.
const USUAL: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// Callers that have been quiet for a second are forgotten once in this many calls.
const FORGET_EVERY: u32 = 1 << 16;
const LOG_LINES_A_MINUTE: NonZeroU32 = NonZeroU32::new(30).unwrap();

/// Each has the whole rate, so that a caller's own flood costs it no lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Calls,
    /// Renewals and heartbeats.
    Upkeep,
}

pub(super) struct Rates {
    rate: NonZeroU32,
    binds_operators: bool,
    limiter: DefaultKeyedRateLimiter<(Name, Lane)>,
    calls: AtomicU32,
}

impl Rates {
    pub fn new(setting: Option<NonZeroU32>) -> Self {
        let rate = setting.unwrap_or(USUAL);
        let limiter = RateLimiter::keyed(Quota::per_second(rate));
        Self { rate, binds_operators: setting.is_some(), limiter, calls: AtomicU32::new(0) }
    }

    fn key(&self, caller: &Identity, lane: Lane) -> Option<(Name, Lane)> {
        if !self.binds_operators && caller.rights == Some(Rights::Operator) {
            return None;
        }
        if self.calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(FORGET_EVERY) {
            self.limiter.retain_recent();
        }
        Some((caller.name.clone(), lane))
    }

    pub fn take(&self, caller: &Identity, lane: Lane) -> Result<(), Failure> {
        if self.key(caller, lane).is_none_or(|key| self.limiter.check_key(&key).is_ok()) {
            return Ok(());
        }
        let message = format!(
            "{} is over its {} calls a second; slow down, or raise `rate_limit`",
            caller.name, self.rate
        );
        Err(Failure::new(Code::ResourceExhausted, ErrorReason::RateLimited, message))
    }

    pub async fn wait(&self, caller: &Identity, lane: Lane, operations: usize) {
        let Some(key) = self.key(caller, lane) else { return };
        let mut left = u32::try_from(operations).unwrap_or(u32::MAX);
        while let Some(some) = NonZeroU32::new(left.min(self.rate.get())) {
            match self.limiter.check_key_n(&key, some) {
                Ok(Err(later)) => tokio::time::sleep(later.wait_time_from(self.limiter.clock().now())).await,
                _ => left -= some.get(),
            }
        }
    }
}

/// Whether a stranger's doing may go into the log, which it must not be able to flood.
pub(crate) fn may_log() -> bool {
    static LINES: LazyLock<DefaultDirectRateLimiter> =
        LazyLock::new(|| RateLimiter::direct(Quota::per_minute(LOG_LINES_A_MINUTE)));
    LINES.check().is_ok()
}
