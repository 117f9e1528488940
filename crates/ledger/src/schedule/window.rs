//! What the bookings leave of each node and pool to work that lasts from now until some time.

use allotment_resources::{Amount, Name};

use super::timelines::Booked;
use super::{Load, Schedule, Timeline};
use crate::RejectionKind::{self, Never, NotNow};
use crate::records::{NodeId, Site};
use crate::state::State;
use crate::{Booking, Node};

/// How many of a node's bookings start within the window; the one that it is within; and whether the node is taken to
/// have no allocations. Windows that agree in these see the same.
pub(super) type ViewKey = (usize, Option<Name>, bool);

#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    pub state: &'a State,
    pub schedule: &'a Schedule,
    /// In Unix milliseconds.
    pub end: i64,
    /// Set for work that is granted out of it.
    pub within: Option<&'a Booking>,
}

impl<'a> Window<'a> {
    #[inline]
    pub fn is_booked(&self, id: NodeId) -> bool {
        self.schedule.timelines.firsts(id)[0] < self.end
    }

    /// A quick way to know that nothing is left of it.
    #[inline]
    pub fn is_closed(&self, id: NodeId) -> bool {
        self.schedule.timelines.firsts(id)[1] < self.end && self.within.is_none()
    }

    /// `None` if no booking of it matters.
    pub fn node(&self, id: NodeId, kind: RejectionKind) -> Option<&'a Node> {
        let real = self.is_booked(id).then(|| &self.state.nodes()[id])?;
        let site = Site::Node(real.record.name().clone());
        let booked = self.schedule.timelines.at(&site)?;
        let within = self.within_at(&site);
        let started = booked.bookings.partition_point(|it| it.start() < self.end);
        let key = (started, within.as_ref().map(|(it, _)| it.name.clone()), kind == Never);
        self.schedule.budget.spend(2);
        booked.views.get(&key).or_else(|| {
            let capacity = if kind == Never {
                real.record.capacity.without_intruders()
            } else {
                real.available.capacity().clone()
            };
            let (mut load, unused) = self.load(&site, booked, kind);
            if let Some((booking, share)) = within.filter(|(_, share)| !share.is_whole()) {
                // One CPU stands in where none were asked for, and is no limit that anyone meant.
                let (share, has_cpu) = (share.as_placement().amounts, booking.request.omits_cpu == 0);
                let is_booked = |amount| share[amount] > 0 && (has_cpu || amount != Amount::Cpu);
                load.cover(&unused.complement(&capacity, is_booked));
            }
            Some(
                booked
                    .views
                    .insert(key, Box::new(Node { available: load.taken_from(capacity), ..real.clone() })),
            )
        })
    }

    /// How much of a pool is left, if any booking of it matters.
    pub fn pool(&self, name: &Name, kind: RejectionKind) -> Option<u64> {
        let site = Site::Pool(name.clone());
        let (load, unused) = self.load(&site, self.schedule.timelines.at(&site)?, kind);
        let left = self.state.pools().get(name).stock.capacity.0.saturating_sub(load.count());
        Some(if self.within_at(&site).is_some() { left.min(unused.count()) } else { left })
    }

    /// With its share, if it has one here.
    fn within_at(&self, site: &Site) -> Option<(&'a Booking, Load)> {
        self.within.map(|it| (it, Load::of_booking(it, site))).filter(|(_, share)| !share.is_empty())
    }

    /// What others hold, and what is left of the booking that the window is within.
    fn load(&self, site: &Site, booked: &Booked, kind: RejectionKind) -> (Load, Load) {
        let Schedule { timelines, budget, .. } = self.schedule;
        let timeline = match (kind, self.within_at(site)) {
            (Never, Some((_, share))) => return (Load::default(), share),
            (Never, None) if self.within.is_some() => return Default::default(),
            (Never, None) => &Timeline::new(site, booked.bookings.iter()),
            _ => timelines.timeline(site, booked, self.state, budget),
        };
        budget.spend(timeline.steps());
        match self.within_at(site) {
            Some((booking, _)) => {
                (timeline.peak_within(site, booking, self.end), timeline.unused(site, booking))
            }
            None => (timeline.peak(i64::MIN, self.end), Load::default()),
        }
    }

    /// The most that bookings alone hold from a later time until its end.
    pub fn booked_from(&self, site: &Site, from: i64) -> Load {
        let timeline = Timeline::new(site, self.schedule.timelines.bookings_at(site).iter());
        self.schedule.budget.spend(timeline.steps());
        timeline.peak(from, self.end)
    }
}

impl Schedule {
    /// Works out now how a node looks to work that meets this booking. One search would otherwise do so for thousands.
    pub fn prepare_views(&self, state: &State, site: &Site, booking: &Booking) {
        let window = Window { state, schedule: self, end: booking.start().saturating_add(1), within: None };
        if let Site::Node(name) = site
            && let Some(id) = state.nodes().find(name)
        {
            _ = [NotNow, Never].map(|kind| window.node(id, kind));
        }
    }
}
