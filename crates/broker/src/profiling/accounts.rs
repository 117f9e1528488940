//! Sums samples into each user's used hours, and hands those to the ledger now and then.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use allotment_engine::Permit;
use allotment_ledger::{Hours, Ledger};
use allotment_resources::{Name, Sample, Terms};
use dashmap::DashMap;
use parking_lot::Mutex;

use super::Profiling;

/// A crash loses at most this much of what was measured and never shown.
const RECORD_EVERY: Duration = Duration::from_secs(60);
/// So that asking for usage in a loop cannot flood the journal.
const LEAST_APART: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Unrecorded {
    /// By tenant and user.
    hours: DashMap<(Name, Name), Hours>,
    recorded: Mutex<Option<Instant>>,
}

impl Unrecorded {
    /// The samples share `span` evenly.
    pub fn add(&self, terms: &Terms, samples: &[Sample], span: Duration) {
        let mean = |of: fn(&Sample) -> u64| {
            samples.iter().map(|it| u128::from(of(it))).sum::<u128>() * span.as_millis()
                / samples.len().max(1) as u128
        };
        let used = Hours {
            cpu: mean(|it| it.cpu.map_or(0, |cpu| cpu.0)),
            gpu: mean(|it| it.gpus.iter().filter_map(|gpu| gpu.busy).map(|millis| millis.0).sum()),
        };
        if used != Hours::default() {
            *self.hours.entry((terms.tenant.clone(), terms.user.clone())).or_default() += used;
        }
    }
}

impl Profiling {
    /// Unless it has just been done, and is not `due`. Call it at the start of a turn, as the broker's own doing.
    pub fn record_use(&self, ledger: &mut Ledger, due: bool) {
        let Unrecorded { hours, recorded } = &self.meters.unrecorded;
        let mut recorded = recorded.lock();
        if !hours.is_empty() && (due || recorded.is_none_or(|at| at.elapsed() >= LEAST_APART)) {
            *recorded = Some(Instant::now());
            hours.retain(|(tenant, user), used| {
                ledger.record_use(tenant, user, *used);
                false
            });
        }
    }

    /// If the journal cannot be written, it stays for the next time.
    pub async fn record_use_now(&self) {
        _ = self.engine.decide(Permit::default(), |ledger| self.record_use(ledger, true)).await;
    }

    pub(super) async fn keep_recording(&self) -> Infallible {
        loop {
            tokio::time::sleep(RECORD_EVERY).await;
            self.record_use_now().await;
        }
    }
}
