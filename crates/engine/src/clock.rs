//! Ledger time: it follows the monotonic clock, and stands still while the broker cannot serve.
//!
//! Every turn reads the clock, and so does a thread that does nothing else. A gap between two readings therefore
//! means that the whole process stood still, and never that it was busy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allotment_ledger::Time;
use allotment_resources::text::format_duration;

/// Several ticks. A longer gap between readings, or a longer commit, has kept holders from renewing.
pub(crate) const PAUSE: Duration = Duration::from_millis(500);
/// Between two warnings of one kind, since each cause tends to last.
const WARN_EVERY: Duration = Duration::from_secs(10);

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

#[derive(Clone, Copy)]
enum Delay {
    Pause,
    SlowCommit,
    LongTurn,
}

struct State {
    start: Time,
    run: Duration,
    read_at: Instant,
    /// Since the last turn.
    paused: bool,
    /// By [`Delay`].
    warned_at: [Option<Instant>; 3],
}

pub(crate) struct LedgerClock {
    clocks: Arc<dyn Clocks>,
    state: Mutex<State>,
}

pub(crate) struct Reading {
    pub time: Time,
    pub at: Instant,
}

impl LedgerClock {
    pub fn new(clocks: Arc<dyn Clocks>) -> Self {
        Self { state: Mutex::new(State::new(Time(0), clocks.now())), clocks }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn restart(&self, start: Time) {
        *self.state() = State::new(start, self.clocks.now());
    }

    /// `slowest_commit` is of those that have been in progress since the last reading. `publish` gets the
    /// readings in their order, with whether there has been a pause, which it may take note of by clearing.
    pub fn read(&self, slowest_commit: Duration, publish: impl FnOnce(Time, &mut bool)) -> Reading {
        let mut state = self.state();
        let at = self.clocks.now();
        let gap = at - std::mem::replace(&mut state.read_at, at);
        let delay = [(Delay::Pause, gap), (Delay::SlowCommit, slowest_commit)];
        let delay = delay.into_iter().find(|&(_, length)| length > PAUSE);
        match delay {
            Some(_) => state.paused = true,
            None => state.run += gap,
        }
        let time = state.start + state.run;
        publish(time, &mut state.paused);
        drop(state);
        delay.inspect(|&(kind, length)| self.warn(kind, length));
        Reading { time, at }
    }

    /// Warns of a turn that has kept other calls waiting.
    pub fn end_turn(&self, began: &Reading) {
        if self.clocks.now() - began.at > PAUSE {
            // In ledger time, which leaves out a pause in the middle of it.
            let length = began.time.until(self.read(Duration::ZERO, |_, _| {}).time);
            if length > PAUSE {
                self.warn(Delay::LongTurn, length);
            }
        }
    }

    fn warn(&self, kind: Delay, length: Duration) {
        const FRESH: &str =
            "that time does not count, and every lease, node and waiting request gets a fresh period";
        let now = self.clocks.now();
        {
            let last = &mut self.state().warned_at[kind as usize];
            if last.is_some_and(|at| now - at < WARN_EVERY) {
                return;
            }
            *last = Some(now);
        }
        let length = format_duration(Duration::from_millis(length.as_millis() as u64));
        match kind {
            Delay::Pause => tracing::warn!("the broker was paused for {length}; {FRESH}"),
            Delay::SlowCommit => tracing::warn!("a write to the journal has taken {length} so far; {FRESH}"),
            Delay::LongTurn => tracing::warn!(
                "one decision took {length}, and other calls waited for it; \
                 large gangs or sets in the queue are the usual cause"
            ),
        }
    }
}

impl State {
    fn new(start: Time, read_at: Instant) -> Self {
        Self { start, run: Duration::ZERO, read_at, paused: false, warned_at: [None; 3] }
    }
}
