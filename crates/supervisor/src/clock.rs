//! A clock that all processes of a machine share, and that runs on while it is suspended, as the broker's does.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Timers stand still in a suspend, so no wait for a moment is longer than this. It is small beside a notice.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(Duration);

impl Moment {
    pub fn now() -> Self {
        Self(clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into())
    }

    /// As the broker gives an agent its deadlines.
    pub fn from_ms(ms: i64) -> Self {
        Self(Duration::from_millis(ms.try_into().unwrap_or(0)))
    }

    pub fn ms(self) -> i64 {
        self.0.as_millis() as i64
    }

    pub fn has_passed(self) -> bool {
        Self::now() >= self
    }

    /// How long to wait before looking at the clock again.
    pub(crate) fn next_wait(self) -> Duration {
        self.0.saturating_sub(Self::now().0).min(LONGEST_WAIT)
    }

    pub async fn arrival(self) {
        while !self.has_passed() {
            tokio::time::sleep(self.next_wait()).await;
        }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, time: Duration) -> Self {
        Self(self.0.saturating_sub(time))
    }
}

/// Up to twice the pause, so that callers who were cut off together do not return together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(rand::random_range(1.0..2.0))
}
