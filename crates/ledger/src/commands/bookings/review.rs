//! Starts and ends bookings on time, clears their nodes for them, and moves those that cannot be kept where they are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::Name;
use foldhash::HashMap;

use crate::planner::{Placed, Trouble};
use crate::records::Site;
use crate::schedule::{Budget, SLICE};
use crate::{
    Booking, BookingChange, BookingEnd, BookingSearch, Change, EndReason, Ledger, NodeChange, NodeRecord,
    Time, WaitingId,
};

/// While preemptible work may have to go. It is well within the time that a revocation is allowed to be late.
const CLEAR_EVERY_MS: i64 = 250;
/// How soon one that has a warning, or is unused, gets another look.
const RETRY: Duration = Duration::from_secs(2);
/// In one turn. Each may touch thousands of nodes.
const STARTS_AND_ENDS: usize = 256;

/// The work on bookings that has yet to be done. None of it is stored.
#[derive(Default)]
pub(in crate::commands) struct Reviews {
    checking: Option<Check>,
    /// Those that cannot be kept where they are, in the order in which that was found.
    troubled: VecDeque<Name>,
    troubles: HashMap<Name, Trouble>,
    moving: Option<BookingSearch>,
}

struct Check {
    name: Name,
    unseen: Vec<Site>,
    trouble: Trouble,
    longest_lead: Duration,
}

impl Reviews {
    /// For a booking that has changed.
    pub fn forget(&mut self, name: &Name) {
        self.checking.take_if(|check| check.name == *name);
        self.moving.take_if(|search| search.booking.name == *name);
        self.troubles.remove(name);
    }
}

impl Ledger {
    /// When the next booking starts or ends.
    pub(in crate::commands) fn next_start_or_end(&self) -> Option<Time> {
        let timelines = &self.schedule.timelines;
        let next = timelines.next_start().into_iter().chain(timelines.next_end()).map(|it| it.0).min();
        next.map(|unix_ms| self.time_of(unix_ms))
    }

    /// When [`tick_bookings`](Self::tick_bookings) next has work.
    pub(in crate::commands) fn next_for_bookings(&self) -> Option<Time> {
        let Reviews { checking, troubled, moving, .. } = &self.reviews;
        let unfinished =
            (checking.is_some() || moving.is_some() || !troubled.is_empty()).then_some(self.now());
        let review = self.schedule.timelines.next_review().map(|unix_ms| self.time_of(unix_ms));
        [unfinished, review, self.next_start_or_end()].into_iter().flatten().min()
    }

    fn time_of(&self, unix_ms: i64) -> Time {
        self.now() + Duration::from_millis(unix_ms.saturating_sub(self.unix_ms).max(0) as u64)
    }

    pub(in crate::commands) fn tick_bookings(&mut self) {
        self.start_and_end_bookings();
        let limit = self.steps() + SLICE;
        while self.steps() < limit && self.check_next_site() {}
        let limit = self.steps() + SLICE;
        while self.steps() < limit && self.move_next_booking(limit) {}
    }

    /// Ends come first, since a booking may follow another at once.
    pub(in crate::commands) fn start_and_end_bookings(&mut self) {
        for _ in 0..STARTS_AND_ENDS {
            let timelines = &self.schedule.timelines;
            let due = |next: Option<&(i64, Name)>| {
                self.booking(&next.filter(|it| it.0 <= self.unix_ms)?.1).cloned()
            };
            let (ending, starting) = (due(timelines.next_end()), due(timelines.next_start()));
            if ending.is_none() && starting.is_none() {
                return;
            }
            self.on_behalf_of(&Name::default(), |ledger| match ending {
                Some(booking) => ledger.end_booking(booking, BookingEnd::Over),
                None => starting.into_iter().for_each(|booking| ledger.start_booking(&booking)),
            });
        }
    }

    fn start_booking(&mut self, booking: &Booking) {
        let warning = booking.warning.clone().filter(|_| booking.drain.is_none());
        let started = Arc::new(Booking { started_at: Some(self.now()), warning, ..booking.clone() });
        self.emit(Change::Booking(BookingChange::Started, started.clone()));
        self.keep_drained(&started);
        // From here on it is a drain like any other.
        if started.until_unix_ms == i64::MAX {
            self.emit(Change::Booking(BookingChange::Ended(BookingEnd::Over), started));
        }
    }

    /// If the booking is a drain that has started. One without an end takes over from those that have one.
    fn keep_drained(&mut self, booking: &Booking) {
        let Some(reason) = booking.drain_reason() else { return };
        let Some(record) = self.node(&booking.placements[0].node).map(|node| node.record.clone()) else {
            return;
        };
        if record
            .drained
            .as_ref()
            .is_none_or(|old| booking.until_unix_ms == i64::MAX && self.is_scheduled(record.name(), old))
        {
            self.emit_node(
                NodeChange::Drained,
                NodeRecord { drained: Some(reason), ..NodeRecord::clone(&record) },
            );
        }
    }

    /// Says whether there was anything to do.
    fn check_next_site(&mut self) -> bool {
        self.schedule.budget.spend(20);
        let next = || {
            let booking = self.state.booking(&self.schedule.timelines.take_review(self.unix_ms)?)?;
            let (name, unseen) = (booking.name.clone(), booking.sites().collect());
            Some(Check { name, unseen, trouble: Trouble::default(), longest_lead: Duration::ZERO })
        };
        let Some(mut check) = self.reviews.checking.take().or_else(next) else { return false };
        let booking = self.booking(&check.name).expect("a change would have dropped its check").clone();
        if booking.drain.is_some() && booking.started_at.is_some() {
            // Its node may have been removed, and have joined again.
            self.keep_drained(&booking);
            return true;
        }
        let Some(site) = check.unseen.pop() else {
            self.conclude(&booking, check);
            return true;
        };
        let (Trouble { warning, victims }, lead) =
            self.planner().check_booking(&booking, &site, self.unix_ms);
        self.schedule.timelines.set_longest_lead(&site, lead);
        check.longest_lead = check.longest_lead.max(lead);
        if lead.is_zero() {
            self.schedule.prepare_views(&self.state, &site, &booking);
        } else {
            // It has counted on preempting what is now spared.
            self.schedule.timelines.forget(&site);
        }
        if warning.is_none() {
            if !victims.is_empty() {
                // After an outage or a failure they may not be gone in time, which the next look finds.
                self.schedule.timelines.review_by(&booking.name, self.unix_ms);
            }
            self.revoke_for(&booking, victims);
        } else {
            check.trouble.victims.extend(victims);
            check.trouble.warning = warning;
        }
        self.reviews.checking = Some(check);
        true
    }

    fn conclude(&mut self, booking: &Arc<Booking>, Check { name, trouble, longest_lead, .. }: Check) {
        let unused_at =
            booking.started_at.filter(|_| !booking.is_used).map(|start| start + booking.unused_after);
        let is_wanted = trouble.warning.is_some() || self.schedule.booked.contains_key(&name);
        if unused_at.is_some_and(|at| at <= self.now()) && !is_wanted {
            return self.end_booking(booking.clone(), BookingEnd::Unused);
        }
        let unused_in =
            unused_at.map(|at| Some(self.now().until(at)).filter(|it| !it.is_zero()).unwrap_or(RETRY));
        // An end is rounded up to a second, and has a margin.
        let clears_from = booking.from_unix_ms - longest_lead.as_millis() as i64 - 2000;
        let clears = booking.started_at.is_none() && !longest_lead.is_zero();
        let times = [
            unused_in.map(|it| self.unix_ms + it.as_millis() as i64),
            clears.then(|| clears_from.max(self.unix_ms + CLEAR_EVERY_MS)),
            Some(booking.intruders_count_from()).filter(|&from| from > self.unix_ms),
        ];
        times.into_iter().flatten().for_each(|at| self.schedule.timelines.review_by(&name, at));
        if trouble.warning.is_none() {
            self.reviews.forget(&name);
            self.warn(booking, None);
        } else if booking.drain.is_some() {
            self.stay(booking, trouble, Duration::ZERO);
        } else if self.reviews.troubles.insert(name.clone(), trouble).is_none() {
            self.reviews.troubled.push_back(name);
        }
    }

    /// Says whether there was anything to do.
    fn move_next_booking(&mut self, limit: u64) -> bool {
        let mut search = match self.reviews.moving.take() {
            Some(search) => search,
            None => {
                let Some(name) = self.reviews.troubled.pop_front() else { return false };
                let booking = self.booking(&name).filter(|_| self.reviews.troubles.contains_key(&name));
                let Some(booking) = booking else { return true };
                BookingSearch::new(Booking::clone(booking))
            }
        };
        let Some(placed) = self.planner().place_booking(&mut search, self.unix_ms, limit) else {
            self.reviews.moving = Some(search);
            return true;
        };
        let name = &search.booking.name;
        let booking = self.booking(name).expect("a change would have dropped its search").clone();
        let trouble = self.reviews.troubles.remove(name).unwrap_or_default();
        match placed {
            Placed::At(placed)
                if placed.placements != booking.placements && !self.outgrows_quota(&booking, &placed) =>
            {
                let moved =
                    Booking { placements: placed.placements, warning: None, ..Booking::clone(&booking) };
                self.emit(Change::Booking(BookingChange::Moved, Arc::new(moved)));
            }
            _ => self.stay(&booking, trouble, Budget::rest_after(search.cost)),
        }
        true
    }

    /// For one that cannot be kept where it is, and cannot move.
    fn stay(&mut self, booking: &Arc<Booking>, Trouble { warning, victims }: Trouble, rest: Duration) {
        self.warn(booking, warning.map(Name::from));
        self.revoke_for(booking, victims);
        self.schedule.timelines.review_by(&booking.name, self.unix_ms + (RETRY + rest).as_millis() as i64);
    }

    fn warn(&mut self, booking: &Booking, warning: Option<Name>) {
        if warning != booking.warning {
            self.emit(Change::Booking(
                BookingChange::Warned,
                Arc::new(Booking { warning, ..booking.clone() }),
            ));
        }
    }

    fn revoke_for(&mut self, booking: &Booking, victims: Vec<u64>) {
        let reason = Name::from(format!("preempted for the booking {}", booking.name));
        for number in victims {
            match self.allocations().get(number) {
                // Nobody has been told of it, so no work has started.
                Some(victim) if victim.is_uncollected() => self.end(victim, EndReason::Preempted),
                Some(_) => self.mark_revoked(number, &reason, Some(WaitingId::default())),
                None => {}
            }
        }
    }
}
