//! Ledger time: it follows the monotonic clock, and stands still while the broker cannot serve.

use std::time::{Duration, Instant};

use allotment_ledger::{Ledger, Time};

/// Several ticks. A longer gap between turns, or a longer commit, has kept holders from renewing.
const PAUSE: Duration = Duration::from_millis(500);

/// The machine's two clocks. The simulation supplies its own.
pub trait Clocks: Send + Sync {
    fn now(&self) -> Instant;
    fn unix_ms(&self) -> i64;
}

pub struct SystemClocks;

impl Clocks for SystemClocks {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn unix_ms(&self) -> i64 {
        jiff::Timestamp::now().as_millisecond()
    }
}

pub(crate) struct LedgerClock {
    start: Time,
    run: Duration,
    read_at: Instant,
}

impl LedgerClock {
    pub fn new(start: Time, clocks: &dyn Clocks) -> Self {
        Self { start, run: Duration::ZERO, read_at: clocks.now() }
    }

    /// `slowest_commit` is of those that have been in progress since the last call. Says whether there
    /// was a pause.
    pub fn advance(&mut self, ledger: &mut Ledger, clocks: &dyn Clocks, slowest_commit: Duration) -> bool {
        let now = clocks.now();
        let gap = now - std::mem::replace(&mut self.read_at, now);
        let paused = gap > PAUSE || slowest_commit > PAUSE;
        if !paused {
            self.run += gap;
        }
        ledger.advance(self.start + self.run, clocks.unix_ms());
        if paused {
            ledger.resume();
        }
        paused
    }
}
