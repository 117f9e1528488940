//! What the bookings and the live allocations leave of each node, card and pool, now and later.
//!
//! Each allocation is taken to end as soon as the broker may count on, so the broker never has more room than this.

use std::collections::BTreeMap;

use allotment_api::pb::{self, EventType, event::Subject};

use super::books::{Books, Stock, Takings, takings};
use super::clock::Moment;
use crate::Ms;

pub(super) struct Holder {
    pub takes: Takings,
    /// Empty once that has ended, since another may get its name.
    pub booking: String,
    /// These two are true times. Without an outage, its walltime and notice end at the second.
    granted: Ms,
    ends: Ms,
    /// It is revoked, or can be.
    yields: bool,
}

/// The live allocations, by id.
#[derive(Default)]
pub(super) struct Holders(pub BTreeMap<String, Holder>);

impl Holders {
    pub fn apply(&mut self, event: &pb::Event, now: Ms) {
        match (event.r#type(), &event.subject) {
            (EventType::Ended, Some(Subject::Allocation(held))) => _ = self.0.remove(&held.id),
            (_, Some(Subject::Allocation(held))) => {
                let (booking, granted) = self
                    .0
                    .remove(&held.id)
                    .map_or((held.booking.clone(), now), |it| (it.booking, it.granted));
                let holder = Holder {
                    takes: takings(&held.placements, &held.pools),
                    booking,
                    granted,
                    ends: held.walltime_ms.map_or(Ms::MAX, |it| granted + it + held.notice_ms),
                    yields: held.preemptible || held.borrowed || held.revoked,
                };
                self.0.insert(held.id.clone(), holder);
            }
            (EventType::BookingEnded, Some(Subject::Booking(booking))) => {
                self.0.values_mut().filter(|it| it.booking == booking.name).for_each(|it| it.booking.clear());
            }
            _ => {}
        }
    }

    /// What the members of a booking hold.
    pub fn held_within(&self, booking: &str, stock: &Stock) -> i64 {
        self.0.values().filter(|it| it.booking == booking).filter_map(|it| it.takes.get(stock)).sum()
    }
}

/// The state just after an event. Its times are on the broker's wall clock.
pub(super) struct Room<'a> {
    pub books: &'a Books,
    pub holders: &'a Holders,
    pub moment: Moment,
}

impl Room<'_> {
    fn start(&self, booking: &pb::Booking) -> Ms {
        if booking.started { self.moment.unix_ms } else { booking.from_unix_ms.max(self.moment.unix_ms) }
    }

    /// The times of a span at which the load can rise.
    fn peaks(&self, from: Ms, until: Ms) -> Vec<Ms> {
        let starts = self.books.bookings.values().map(|it| self.start(it)).filter(|&it| it > from);
        [from].into_iter().chain(starts).filter(|&it| it < until).collect()
    }

    /// After an outage, one that is live may be overdue, and so count as gone.
    fn lasts(&self, holder: &Holder, at: Ms) -> bool {
        (at == self.moment.unix_ms && self.moment.is_calm)
            || (!holder.yields && self.moment.on_wall(holder.ends) > at)
    }

    /// The allocation `new` counts in any case, and its own booking keeps nothing from it.
    fn left(&self, stock: &Stock, at: Ms, new: Option<&Holder>) -> i64 {
        let is_there = |it: &&Holder| self.lasts(it, at) || new.is_some_and(|new| std::ptr::eq(new, *it));
        let holders = self.holders.0.values().filter(is_there);
        let held: Vec<_> = holders.filter_map(|it| Some((&it.booking, *it.takes.get(stock)?))).collect();
        let (mut capacity, mut taken) =
            (self.books.left(stock, true), held.iter().map(|it| it.1).sum::<i64>());
        for (name, booking) in &self.books.bookings {
            if !(self.start(booking)..until(booking)).contains(&at)
                || new.is_some_and(|it| it.booking == *name)
            {
                continue;
            }
            if booking.drain && stock.node() == Some(&booking.placements[0].node) {
                capacity = 0;
            }
            let used: i64 = held.iter().filter(|it| it.0 == name).map(|it| it.1).sum();
            taken += self.books.booked[name].get(stock).map_or(0, |booked| (booked - used).max(0));
        }
        capacity - taken
    }

    /// The first time at which an allocation's part of this stock is another's.
    pub fn trespass(&self, held: &pb::Allocation, stock: &Stock) -> Option<Ms> {
        let (holder, now) = (&self.holders.0[&held.id], self.moment.unix_ms);
        let if_revoked =
            held.ttl_ms.filter(|_| holder.yields).map_or(Ms::MAX, |ttl| now + ttl + held.notice_ms);
        let peaks = self.peaks(now, self.moment.on_wall(holder.ends).min(if_revoked));
        peaks.into_iter().find(|&at| self.left(stock, at, Some(holder)) < 0)
    }

    /// Why a booking cannot have all that it has booked, or a drain its node.
    pub fn obstacle(&self, booking: &pb::Booking) -> Option<String> {
        let start = self.start(booking);
        if booking.drain {
            let node = Some(&booking.placements[0].node);
            let runs_into =
                |it: &Holder| self.lasts(it, start) && it.takes.keys().any(|it| it.node() == node);
            let mut holders = self.holders.0.iter().filter(|_| !booking.started);
            return holders.find(|(_, it)| runs_into(it)).map(|(id, _)| format!("{id} runs into it"));
        }
        let has_failed = |it: &&pb::ResourceAllocated| {
            let node = &self.books.nodes[&it.node];
            node.state() != pb::NodeState::Ready || (node.drained && !self.books.is_in_drain(&it.node))
        };
        if let Some(placement) = booking.placements.iter().find(has_failed) {
            return Some(format!("{} is out of use", placement.node));
        }
        self.peaks(start, until(booking)).into_iter().find_map(|at| {
            // After a move its own allocations may hold more of a node than it has there, which takes nothing from it.
            let is_short = |(stock, booked): &(&Stock, &i64)| {
                let own =
                    self.holders.0.values().filter(|it| it.booking == booking.name && self.lasts(it, at));
                let held: i64 = own.filter_map(|it| it.takes.get(stock)).sum();
                self.left(stock, at, None) + (held - *booked).max(0) < 0
            };
            let short = self.books.booked[&booking.name].iter().find(is_short);
            short.map(|(stock, _)| format!("{stock:?} is taken twice at {at}"))
        })
    }
}

pub(super) fn until(booking: &pb::Booking) -> Ms {
    booking.until_unix_ms.unwrap_or(Ms::MAX)
}
