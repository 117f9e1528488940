//! How far the passes through the queue have come.

use crate::Time;

/// What is left to do.
#[derive(Default)]
pub(crate) struct Progress {
    /// Something has changed since the last pass; and since the last deep one.
    pub dirty: bool,
    pub unreviewed: bool,
    /// The last pass left work for another.
    pub unfinished: bool,
    /// Reservations are being sought, or their victims told.
    pub is_planning: bool,
    /// The sweep, or the search for a set, ran out of its slice.
    pub is_sweeping: bool,
    /// The last pass met requests that could borrow whatever comes free.
    pub has_borrowers: bool,
    pub reviewed_at: Time,
    /// The first that a pass left out for having granted so many.
    pub cut_at: Option<u64>,
    /// Those that got a reservation in the last deep pass, and that a short one does not reach.
    pub deep_reservations: Vec<u64>,
    pub sweep: Cursor,
    pub parked: Cursor,
}

/// A walk by number, in steps, that starts again if it was asked for meanwhile.
#[derive(Default)]
pub(crate) struct Cursor {
    pub next: Option<u64>,
    pub again: bool,
}

impl Cursor {
    pub fn step<I: Iterator<Item = u64>>(&mut self, most: usize, from: impl FnOnce(u64) -> I) -> Vec<u64> {
        let Some(start) = self.next.or_else(|| std::mem::take(&mut self.again).then_some(0)) else {
            return Vec::new();
        };
        let mut numbers = from(start);
        let step = numbers.by_ref().take(most).collect();
        self.next = numbers.next();
        step
    }
}

impl Progress {
    pub fn mark_dirty(&mut self) {
        self.dirty = true;
        self.mark_unreviewed();
    }

    /// It can wait for the next tick.
    pub fn mark_unreviewed(&mut self) {
        (self.unreviewed, self.sweep.again) = (true, true);
    }

    pub fn pass_again(&mut self) {
        self.unfinished = true;
        self.mark_dirty();
    }

    pub fn look_at_parked(&mut self) {
        self.parked.again = true;
        self.mark_dirty();
    }
}
