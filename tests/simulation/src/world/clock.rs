//! Virtual time, and each broker's view of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::World;
use crate::Ms;

/// Wall clocks jump by whole hours, and a run is shorter. So an event's stamp still gives its true time.
pub(super) const HOUR: Ms = 3_600_000;
/// How long a frozen broker takes to get to everything.
pub(super) const WAKING: Ms = 8;
pub(super) const SOME_DAY: Ms = 20_000 * 24 * HOUR;

pub(super) struct Time {
    zero: Instant,
    ms: AtomicI64,
}

impl Default for Time {
    fn default() -> Self {
        Self { zero: Instant::now(), ms: AtomicI64::new(0) }
    }
}

impl Time {
    pub fn ms(&self) -> Ms {
        self.ms.load(Relaxed)
    }

    pub fn advance_to(&self, ms: Ms) {
        self.ms.fetch_max(ms, Relaxed);
    }
}

/// One run of a broker, as its engine and its journal meet it.
pub(super) struct Life {
    pub time: Arc<Time>,
    pub machine: usize,
    pub hours_off: AtomicI64,
    pub is_over: AtomicBool,
    pub frozen_until: AtomicI64,
}

impl Life {
    pub fn new(time: Arc<Time>, machine: usize) -> Self {
        Self {
            time,
            machine,
            hours_off: AtomicI64::new(0),
            is_over: AtomicBool::new(false),
            frozen_until: AtomicI64::new(0),
        }
    }

    pub fn goes_on(&self) -> bool {
        !self.is_over.load(Relaxed)
    }

    pub fn frozen_for(&self) -> Ms {
        (self.frozen_until.load(Relaxed) - self.time.ms()).max(0)
    }

    /// Lets the world run meanwhile, and says whether this broker still does.
    pub fn wait(&self, mut ms: Ms) -> bool {
        while let Some(world) = World::current().filter(|_| ms > 0 && self.goes_on()) {
            world.run_until(world.now() + ms);
            ms = self.frozen_for();
            ms += if ms > 0 { world.between(0..WAKING) } else { 0 };
        }
        self.goes_on()
    }
}

impl allotment_engine::Clocks for Life {
    fn now(&self) -> Instant {
        self.time.zero + Duration::from_millis(self.time.ms() as u64)
    }

    fn unix_ms(&self) -> i64 {
        SOME_DAY + self.hours_off.load(Relaxed) * HOUR + self.time.ms()
    }
}
