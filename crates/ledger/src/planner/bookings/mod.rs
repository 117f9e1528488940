//! Bookings: what they leave to other requests, what they give their own, where a new one goes, and whether one can
//! still be kept.

mod check;
mod requests;
mod search;

use std::sync::Arc;

pub(crate) use check::Trouble;
pub(crate) use search::Placed;
pub use search::{BookingDecision, BookingSearch};

use super::Planner;
use crate::records::Site;
use crate::schedule::{Timeline, allocations_at};
use crate::{Allocation, Booking, Time};

/// A node or a pool as one booking meets it: without that booking and its allocations.
struct Others {
    /// Of the other bookings alone.
    timeline: Timeline,
    /// Each with the time by which it can be gone, and with its booking if that is here.
    allocations: Vec<(Arc<Allocation>, i64, Option<Arc<Booking>>)>,
}

impl Planner<'_> {
    /// What is preemptible is taken to be revoked at `as_of`.
    fn others(&self, booking: &Booking, site: &Site, as_of: Time) -> Others {
        let timelines = &self.schedule.timelines;
        // A drain yields to no booking.
        let bookings = timelines
            .bookings_at(site)
            .iter()
            .filter(|it| it.name != booking.name && booking.drain.is_none());
        let allocations = allocations_at(self.state, site, &self.schedule.budget).into_iter();
        let allocations = allocations.filter(|it| !booking.has_member(it)).map(|it| {
            let by_lease = self.ends_by(&it).map_or(i64::MAX, |end| timelines.clock.gone_by(end));
            let end = by_lease.min(timelines.clock.end_of_allocation(&it, as_of));
            let own =
                bookings.clone().take_while(|it| it.started_at.is_some()).find(|own| own.has_member(&it));
            (it, end, own.cloned())
        });
        Others { allocations: allocations.collect(), timeline: Timeline::new(site, bookings.clone()) }
    }
}
