//! Whether a booking can be kept on one of its nodes or pools, and what must be preempted for it.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{GpuDevice, NodeCapacity, ResourceAllocated};

use super::Others;
use crate::planner::Planner;
use crate::records::Site;
use crate::schedule::{Load, Timeline, lead, on_node};
use crate::state::Candidate;
use crate::{Allocation, Booking, Node, NodeState};

/// From this long before its start, a process on a card without a grant is in a booking's way. That leaves its owner
/// time to stop it, and most are gone by then.
const INTRUDERS_COUNT_MS: i64 = 5 * 60 * 1000;

#[derive(Default)]
pub(crate) struct Trouble {
    /// Why the booking cannot be kept here.
    pub warning: Option<String>,
    /// The allocations to revoke now. Beside a warning, that is if the booking cannot move.
    pub victims: Vec<u64>,
}

impl Trouble {
    pub fn is_any(&self) -> bool {
        self.warning.is_some() || !self.victims.is_empty()
    }
}

impl Booking {
    pub(crate) fn intruders_count_from(&self) -> i64 {
        self.start().saturating_sub(INTRUDERS_COUNT_MS)
    }
}

impl Planner<'_> {
    /// The time of day, for a booking that has started.
    pub(super) fn start_of(&self, booking: &Booking, unix_ms: i64) -> i64 {
        booking.start().max(unix_ms)
    }

    pub(super) fn capacity_for(&self, booking: &Booking, node: &Node, unix_ms: i64) -> Arc<NodeCapacity> {
        let capacity = node.available.capacity();
        if unix_ms >= booking.intruders_count_from() {
            capacity.clone()
        } else {
            capacity.without_intruders()
        }
    }

    /// With the longest that it would take to preempt an allocation there.
    pub fn check_booking(&self, booking: &Booking, site: &Site, unix_ms: i64) -> (Trouble, Duration) {
        let Others { mut timeline, mut allocations } = self.others(booking, site, self.now);
        let preemptible = allocations.iter().map(|it| &it.0).filter(|it| it.may_be_preempted());
        let longest_lead = preemptible.map(|it| lead(it, it.notice())).max().unwrap_or_default();
        if let Some(warning) = self.fault(booking, site, unix_ms) {
            return (Trouble { warning: Some(warning), victims: Vec::new() }, longest_lead);
        }
        let from = self.start_of(booking, unix_ms);
        let fits = |timeline: &Timeline| {
            self.schedule.budget.spend(timeline.steps());
            self.has_room(booking, site, &timeline.peak(from, booking.until_unix_ms))
        };
        let is_overbooked = !fits(&timeline);
        allocations.retain(|(_, end, own)| *end > from || own.is_some());
        let end_if_revoked = |(it, end, _): &(Arc<Allocation>, i64, _)| {
            let if_revoked = self.now + it.ttl.unwrap_or_default() + it.notice();
            self.schedule.timelines.clock.gone_by(if_revoked).min(*end)
        };
        // Those that could no longer be gone in time, for the most starts, are spared first. Then come the most valued.
        let outlasts =
            |it: &_| Some(end_if_revoked(it)).filter(|&end| end > from).map(|end| timeline.rounded(end));
        allocations.sort_by_key(|it| std::cmp::Reverse((outlasts(it), Candidate::of(&it.0))));
        let (yielding, firm): (Vec<_>, Vec<_>) =
            allocations.iter().partition(|(it, ..)| it.may_be_preempted() && it.details.revoked.is_none());
        let count = |timeline: &mut Timeline,
                     (it, end, own): &(Arc<Allocation>, i64, Option<Arc<Booking>>),
                     times| {
            let end = if *end > from { timeline.rounded(*end) } else { *end };
            timeline.count(site, it, own.as_deref(), end, times);
        };
        firm.iter().for_each(|it| count(&mut timeline, it, 1));
        let number = |it: &(Arc<Allocation>, _, _)| it.0.id.number;
        let (Site::Node(name) | Site::Pool(name)) = site;
        let place = if let Site::Node(_) = site { "node" } else { "pool" };
        let overrun = || format!("work on {place} {name} may run into its time");
        if fits(&timeline) {
            let is_needed = |it: &&_| {
                count(&mut timeline, it, 1);
                !fits(&timeline) && {
                    count(&mut timeline, it, -1);
                    true
                }
            };
            let victims: Vec<_> = yielding.into_iter().filter(is_needed).collect();
            // One may be in the way only once a later booking has started too, and be gone by then.
            let late = victims.iter().filter(|it| end_if_revoked(it) > from);
            late.for_each(|it| count(&mut timeline, &(it.0.clone(), end_if_revoked(it), it.2.clone()), 1));
            let warning = (!fits(&timeline)).then(overrun);
            let victims = victims.into_iter().map(number).collect();
            return (Trouble { warning, victims }, longest_lead);
        }
        if is_overbooked {
            let warning = format!("{place} {name} is to be drained, or has too little for its bookings");
            return (Trouble { warning: Some(warning), victims: Vec::new() }, longest_lead);
        }
        // By the wall clock these were to be over. An outage has lengthened their walltimes, or the clock has stepped.
        let is_late = |it: &Allocation| {
            let end =
                it.walltime.map(|walltime| it.granted_unix_ms + (walltime + it.notice()).as_millis() as i64);
            let is_due = self.schedule.timelines.clock.gone_by(self.now + lead(it, it.notice())) > from;
            booking.drain.is_none() && is_due && end.is_some_and(|end| end <= from)
        };
        let late = firm.into_iter().filter(|it| is_late(&it.0));
        let victims = yielding.into_iter().chain(late).filter(|it| it.1 > from).map(number).collect();
        (Trouble { warning: Some(overrun()), victims }, longest_lead)
    }

    /// Whether a booking would still fit if a live allocation were as `new`, and lasted past its start and past `from`.
    pub(super) fn has_room_beside(
        &self,
        booking: &Booking,
        new: &Allocation,
        site: &Site,
        from: i64,
    ) -> bool {
        let Others { mut timeline, allocations } = self.others(booking, site, self.now);
        for (it, end, own) in allocations.iter().filter(|it| it.0.id != new.id) {
            timeline.count(site, it, own.as_deref(), *end, 1);
        }
        let own = allocations.iter().find(|it| it.0.id == new.id).and_then(|it| it.2.as_deref());
        timeline.count(site, new, own, i64::MAX, 1);
        let at = booking.start().max(from);
        self.has_room(booking, site, &timeline.peak(at, at + 1))
    }

    /// Beside this load.
    fn has_room(&self, booking: &Booking, site: &Site, load: &Load) -> bool {
        match site {
            Site::Pool(pool) => {
                load.count() + Load::of_booking(booking, site).count()
                    <= self.pools.get(pool).stock.capacity.0
            }
            Site::Node(_) if Load::of_booking(booking, site).is_whole() => load.is_empty(),
            Site::Node(name) => self.state.node(name).is_some_and(|node| {
                let mut left = load.taken_from(node.available.capacity().without_intruders());
                on_node(&booking.placements, name).iter().all(|ours| left.subtract(ours).is_ok())
            }),
        }
    }

    /// What is wrong with the hardware itself.
    fn fault(&self, booking: &Booking, site: &Site, unix_ms: i64) -> Option<String> {
        let name = match site {
            _ if booking.drain.is_some() => return None,
            Site::Pool(pool) => {
                return self.pools.get(pool).drained.then(|| format!("pool {pool} is drained"));
            }
            Site::Node(name) => name,
        };
        let Some(node) = self.state.node(name) else { return Some(format!("node {name} is gone")) };
        // The timeline knows when a scheduled drain ends.
        let mut drains = self.schedule.timelines.bookings_at(site).iter().filter_map(|it| it.drain_reason());
        match (node.record.state, &node.record.drained) {
            (NodeState::Suspect, _) => return Some(format!("node {name} is silent")),
            (NodeState::Lost, _) => return Some(format!("node {name} is lost")),
            (_, Some(reason)) if !drains.any(|it| it == *reason) => {
                return Some(format!("node {name} is drained"));
            }
            _ => {}
        }
        let capacity = self.capacity_for(booking, node, unix_ms);
        let cards = on_node(&booking.placements, name).iter().flat_map(|it: &ResourceAllocated| &it.gpus);
        cards.into_iter().find_map(|gpu| {
            let state = match capacity.gpu(&gpu.id) {
                None => "missing",
                Some(GpuDevice { unhealthy: true, .. }) => "unhealthy",
                Some(device) if !device.intruders.is_empty() => "in use without a grant",
                Some(_) => return None,
            };
            Some(format!("GPU {} of node {name} is {state}", gpu.id))
        })
    }
}
