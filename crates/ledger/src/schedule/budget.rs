//! Counts the planner's work, and says how much more of it the queue may have before other calls get a turn.
//!
//! A step is about one look at a node, or 50 ns. Counting steps, and not time, keeps a simulation exact.

use std::cell::Cell;
use std::time::Duration;

use crate::Time;

/// Under half a millisecond. A tick gives one each to the pass, the reservations and the sweep.
pub(crate) const SLICE: u64 = 8000;
/// What calls may spend on the queue between ticks: about a fifth of the time.
const STEPS_PER_MS: u64 = 4000;

#[derive(Default)]
pub(crate) struct Budget {
    spent: Cell<u64>,
    /// The count at which it is used up.
    pub limit: u64,
    earned_at: Time,
}

impl Budget {
    #[inline]
    pub fn spend(&self, steps: usize) {
        self.spent.set(self.spent.get() + steps as u64);
    }

    /// Since the ledger was built.
    pub fn spent(&self) -> u64 {
        self.spent.get()
    }

    pub fn left(&self) -> u64 {
        self.limit.saturating_sub(self.spent())
    }

    pub fn refill(&mut self) {
        self.limit = self.spent() + SLICE;
    }

    pub fn earn(&mut self, now: Time) {
        let earned = now.0.saturating_sub(std::mem::replace(&mut self.earned_at, now).0);
        self.limit = self.limit.saturating_add(earned.saturating_mul(STEPS_PER_MS)).min(self.spent() + SLICE);
    }

    /// After so many steps of work that can wait, how long before it is done again.
    pub fn rest_after(steps: u64) -> Duration {
        Duration::from_millis(4 * steps / STEPS_PER_MS)
    }
}
