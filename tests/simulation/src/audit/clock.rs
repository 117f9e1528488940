//! What the history shows of the broker's clocks at each event.

use crate::{History, Ms};

/// Ledger time stands still only in a gap or a commit of over 500 ms. Wherever an event falls in that, it comes this
/// long after the last one, or is seen this late.
const STALL: Ms = 200;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Moment {
    /// The true time, and the broker's wall clock.
    pub now: Ms,
    pub unix_ms: Ms,
    /// Since the last event.
    pub gap: Ms,
    /// The broker has surely served for all of the gap, and its wall clock has not stepped.
    pub is_calm: bool,
}

impl Moment {
    /// The least ledger time that has passed since the last event.
    pub fn served(self) -> Ms {
        if self.is_calm { self.gap } else { 0 }
    }

    /// A true time, as the wall clock now counts it.
    pub fn on_wall(self, time: Ms) -> Ms {
        time.saturating_add(self.unix_ms - self.now)
    }
}

/// One for each event.
pub(super) fn moments(history: &History) -> impl Iterator<Item = Moment> {
    let (mut last, mut doubt_until) = (Moment::default(), Ms::MIN);
    history.events.values().map(move |(seen, event)| {
        let (now, unix_ms) = (event.unix_ms, *history.wall_clock.get(&event.seq).unwrap_or(&event.unix_ms));
        let had_outage = history.outages.iter().any(|it| (last.now..=now + STALL).contains(&it.after));
        if had_outage || now - last.now >= STALL || seen - now >= STALL {
            doubt_until = doubt_until.max(seen + STALL);
        }
        let is_calm = last.now > doubt_until && last.on_wall(now) == unix_ms;
        last = Moment { now, unix_ms, gap: now - last.now, is_calm };
        last
    })
}
