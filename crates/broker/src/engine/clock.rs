//! Ledger time: it follows the monotonic clock, and stands still while the broker cannot serve.

use std::time::{Duration, Instant, SystemTime};

use allotment_ledger::{Ledger, Time};

/// Several ticks. A longer gap between turns, or a longer commit, has kept holders from renewing.
const PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Clock {
    start: Time,
    run: Duration,
    read_at: Instant,
}

impl Clock {
    pub fn new(start: Time) -> Self {
        Self { start, run: Duration::ZERO, read_at: Instant::now() }
    }

    /// `slowest_commit` is of those that have been in progress since the last call. Says whether there
    /// was a pause.
    pub fn advance(&mut self, ledger: &mut Ledger, slowest_commit: Duration) -> bool {
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut self.read_at, now);
        let paused = gap > PAUSE || slowest_commit > PAUSE;
        if !paused {
            self.run += gap;
        }
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        ledger.advance(self.start + self.run, allotment_api::millis(unix));
        if paused {
            ledger.resume();
        }
        paused
    }
}
