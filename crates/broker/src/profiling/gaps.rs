//! How much of an allocation's life no sample covers, by when its samples arrive.

use std::time::{Duration, Instant};

use super::Source;

/// A busy machine delays a sample by less, and so does an agent's reconnection.
const LEAST_GAP: Duration = Duration::from_secs(5);
const LEAST_PERIODS: u32 = 4;

pub(super) struct Gaps {
    least: Duration,
    total: Duration,
    /// When the agent was last heard. `None` while a launcher pushes, which it may do in rare batches.
    heard: Option<Instant>,
}

impl Gaps {
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { least: LEAST_GAP.max(LEAST_PERIODS * period), total: Duration::ZERO, heard: Some(now) }
    }

    pub fn add(&mut self, gap: Duration) {
        if gap > self.least {
            self.total += gap;
        }
    }

    pub fn hear(&mut self, source: Source, now: Instant) {
        let is_agent = source == Source::Agent;
        if let Some(heard) = std::mem::replace(&mut self.heard, is_agent.then_some(now)).filter(|_| is_agent)
        {
            self.add(now - heard);
        }
    }

    /// With the silence before `end`.
    pub fn total(&mut self, end: Instant) -> Duration {
        self.hear(Source::Agent, end);
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_long_silences_count_and_a_launchers_do_not() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        for (source, expected) in [(Source::Agent, 20 + 30), (Source::Launcher, 0)] {
            let mut gaps = Gaps::new(second / 2, start);
            [1, 5, 25, 26].into_iter().for_each(|at| gaps.hear(source, start + at * second));
            assert_eq!(gaps.total(start + 56 * second), expected * second);
        }
    }
}
