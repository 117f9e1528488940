//! The load of one node or pool over wall-clock time: what is booked when, and when its allocations end.
//!
//! Times are Unix milliseconds, and a span leaves its end out. What is there now has been since `i64::MIN`. An
//! allocation that was granted out of a booking counts only as far as it exceeds that booking.

use std::collections::BTreeMap;
use std::sync::Arc;

use allotment_resources::Name;

use super::Load;
use crate::records::Site;
use crate::{Allocation, Booking};

#[derive(Clone, Default, PartialEq, Debug)]
pub(crate) struct Timeline {
    /// By how much the load changes at each time.
    changes: BTreeMap<i64, Load>,
    /// What the allocations of each booking hold here.
    members: BTreeMap<Name, Load>,
    /// Of the bookings, sorted. Only then can the load rise.
    pub starts: Vec<i64>,
}

impl Timeline {
    /// `bookings` are sorted by their starts.
    pub fn new<'a>(site: &Site, bookings: impl Iterator<Item = &'a Arc<Booking>>) -> Self {
        let mut timeline = Self::default();
        for booking in bookings {
            timeline.starts.push(booking.start());
            timeline.add(booking.start(), booking.until_unix_ms, &Load::of_booking(booking, site), 1);
        }
        timeline.starts.dedup();
        timeline
    }

    fn add(&mut self, from: i64, until: i64, load: &Load, times: i128) {
        for (time, times) in
            [(from, times), (until, -times)].into_iter().filter(|it| from < until && it.0 < i64::MAX)
        {
            let change = self.changes.entry(time).or_default();
            change.add(load, times);
            if change.is_empty() {
                self.changes.remove(&time);
            }
        }
    }

    /// Puts on an allocation that is gone by `end`, or with -1 takes it off. `booking` is its own, if that is here.
    pub fn count(
        &mut self,
        site: &Site,
        allocation: &Allocation,
        booking: Option<&Booking>,
        end: i64,
        times: i128,
    ) {
        let load = Load::of_allocation(allocation, site);
        let Some(booking) = booking else { return self.add(i64::MIN, end, &load, times) };
        let (share, held) =
            (Load::of_booking(booking, site), self.members.entry(booking.name.clone()).or_default());
        let before = held.beyond(&share);
        held.add(&load, times);
        let mut more = held.beyond(&share);
        more.add(&before, -1);
        if held.is_empty() {
            self.members.remove(&booking.name);
        }
        self.add(i64::MIN, booking.until_unix_ms, &more, 1);
        self.add(booking.until_unix_ms, end, &load, times);
    }

    /// The first start at or after `end`. An end that is moved there changes no peak from any start on, and keeps the
    /// timeline short.
    pub fn rounded(&self, end: i64) -> i64 {
        self.starts.get(self.starts.partition_point(|&start| start < end)).copied().unwrap_or(i64::MAX)
    }

    /// What the allocations of a booking have left of it here.
    pub fn unused(&self, site: &Site, booking: &Booking) -> Load {
        Load::of_booking(booking, site).beyond(self.members.get(&booking.name).unwrap_or(&Load::default()))
    }

    /// The most of everything that is held at any time of the span.
    pub fn peak(&self, from: i64, until: i64) -> Load {
        let mut level = Load::default();
        self.changes.range(..=from).for_each(|(_, change)| level.add(change, 1));
        let mut peak = level.clone();
        for (_, change) in self.changes.range(from.saturating_add(1)..).take_while(|(time, _)| **time < until)
        {
            level.add(change, 1);
            peak.cover(&level);
        }
        peak
    }

    /// The same from now on, as the users of a booking that has started meet it: without what it has left.
    pub fn peak_within(&self, site: &Site, booking: &Booking, until: i64) -> Load {
        let mut without = self.clone();
        without.add(i64::MIN, booking.until_unix_ms, &self.unused(site, booking), -1);
        // Its end is no start, so there the load can only fall.
        without.peak(i64::MIN, until)
    }

    /// The peak of a span of this length, for each later start at which that may change.
    pub fn later_peaks(&self, from: i64, length: i64) -> impl Iterator<Item = (i64, Load)> {
        let mut level = Load::default();
        let levels = self.changes.iter().map(|(&time, change)| {
            level.add(change, 1);
            (time, level.clone())
        });
        let levels: Vec<_> = levels.collect();
        let meets_start = self.starts.iter().map(|start| start.saturating_sub(length - 1));
        let mut times: Vec<i64> =
            self.changes.keys().copied().chain(meets_start).filter(|&it| it > from).collect();
        times.sort_unstable();
        times.dedup();
        times.into_iter().map(move |time| {
            let level = |at: i64| levels[..levels.partition_point(|it| it.0 <= at)].last().map(|it| &it.1);
            let later = &self.starts[self.starts.partition_point(|&start| start <= time)..];
            let within = later.iter().copied().take_while(|&start| start < time.saturating_add(length));
            let mut peak = Load::default();
            [time].into_iter().chain(within).filter_map(level).for_each(|level| peak.cover(level));
            (time, peak)
        })
    }

    /// What a look at it costs.
    pub fn steps(&self) -> usize {
        8 + 2 * self.changes.len()
    }
}
