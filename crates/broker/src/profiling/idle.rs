//! The sweep over the meters, which forgets stale ones and, if the operator opts in, warns and revokes
//! allocations that stay idle.
//!
//! Only time that samples cover counts, so a missing sample can delay a revocation and never cause one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_engine::{Permit, Unavailable};
use allotment_ledger::{AlertKind, Allocation, Ledger};
use allotment_resources::text::format_duration;

use super::Profiling;
use super::meters::Meter;

/// Allocations to a turn at the ledger: under a millisecond's work.
const TURN: usize = 128;
/// Sweeps within a warning's time, so that it comes and clears promptly.
const SWEEPS_PER_WARNING: u32 = 10;

#[derive(Clone, Copy)]
pub(crate) struct IdlePolicy {
    pub revoke_after: Duration,
    /// How long before that the alert is raised.
    pub warning: Duration,
}

/// How an allocation's idle alert stands in the ledger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Warning {
    None,
    /// It is from before a restart, and so counts for nothing.
    Old,
    /// On disk since then.
    Since(Instant),
    /// It has been carried out.
    Spent,
}

#[derive(Clone, Copy)]
enum Step {
    Warn,
    Clear,
    Revoke,
}

pub(super) fn is_warned(allocation: &Allocation) -> bool {
    allocation.details.alerts.iter().any(|alert| alert.kind == AlertKind::Idle)
}

/// `resumed` is when the broker last started or came out of a pause.
fn next_step(meter: &Meter, policy: Option<IdlePolicy>, resumed: Instant, now: Instant) -> Option<Step> {
    let Some((policy, idle)) = policy.and_then(|policy| Some((policy, meter.idle(now)?))) else {
        return (meter.warning != Warning::None).then_some(Step::Clear);
    };
    let (since, until) = (resumed.max(*idle.start()), *idle.end());
    match meter.warning {
        Warning::None => (until >= since + (policy.revoke_after - policy.warning)).then_some(Step::Warn),
        Warning::Since(warned) if warned >= since => {
            (until >= (warned + policy.warning).max(since + policy.revoke_after)).then_some(Step::Revoke)
        }
        Warning::Since(_) | Warning::Old => Some(Step::Clear),
        Warning::Spent => None,
    }
}

impl Profiling {
    pub(super) async fn keep_sweeping(self: &Arc<Self>) -> Infallible {
        loop {
            let period = match self.settings().idle {
                Some(policy) => self.settings().report_period.min(policy.warning / SWEEPS_PER_WARNING),
                None => self.meters.fresh,
            };
            let profiling = self.clone();
            let due = tokio::task::spawn_blocking(move || profiling.sweep()).await.unwrap_or_default();
            for some in due.chunks(TURN) {
                // The next sweep finds them again.
                if self.take_steps(some).await.is_err() {
                    break;
                }
            }
            tokio::time::sleep(period).await;
        }
    }

    /// Gives the numbers of the allocations for which a step is due.
    fn sweep(&self) -> Vec<u64> {
        let (resumed, now, mut due) = (self.engine.resumed(), Instant::now(), Vec::new());
        self.meters.by_number.retain(|&number, meter| {
            let step = next_step(meter, self.settings().idle, resumed, now);
            due.extend(step.map(|_| number));
            step.is_some() || !meter.is_stale(now)
        });
        due
    }

    async fn take_steps(&self, numbers: &[u64]) -> Result<(), Unavailable> {
        let take = |ledger: &mut Ledger| -> Vec<_> {
            numbers.iter().filter_map(|&number| Some((number, self.take_step(ledger, number)?))).collect()
        };
        for (number, step) in self.engine.call_in(Permit::default(), take).await? {
            if let Some(mut meter) = self.meters.by_number.get_mut(&number) {
                meter.warning = match step {
                    Step::Warn => Warning::Since(Instant::now()),
                    Step::Clear => Warning::None,
                    Step::Revoke => Warning::Spent,
                };
            }
        }
        Ok(())
    }

    /// Looks again, since work or a pause may have come after the sweep.
    fn take_step(&self, ledger: &mut Ledger, number: u64) -> Option<Step> {
        let (id, revision, step) = {
            let meter = self.meters.by_number.get(&number)?;
            let step = next_step(&meter, self.settings().idle, self.engine.resumed(), Instant::now())?;
            (meter.id, meter.revision, step)
        };
        let Some(allocation) = ledger.allocation(id) else {
            self.meters.by_number.remove(&number);
            return None;
        };
        let step = if allocation.revision() == revision { step } else { Step::Clear };
        match step {
            Step::Warn => ledger.set_idle(id, true),
            Step::Clear => ledger.set_idle(id, false),
            Step::Revoke => {
                let idle = format_duration(self.settings().idle?.revoke_after);
                ledger.revoke(id, &format!("idle for {idle}").into(), false).ok()?;
                tracing::info!(allocation = %id, "an idle allocation is revoked");
            }
        }
        Some(step)
    }
}
