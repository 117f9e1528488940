//! Requests beside the bookings, and out of them.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Count, NameMap, Need, ResourceAllocated, ResourceRequest, Terms};

use crate::RejectionKind::{self, Never, NotNow};
use crate::planner::placement::{self, Misfit};
use crate::planner::{Cluster, Miss, Offer, Planner};
use crate::records::Site;
use crate::schedule::{Load, QueuePosition, Window, lead, sites_of};
use crate::{Allocation, Booked, BookedCause, Booking, Error, Excess, Holdings, Rejection, Time};

impl<'a> Planner<'a> {
    fn window(&self, end: i64, within: Option<&'a Booking>) -> Window<'a> {
        // A timeline counts what a booking's allocations take beyond it until the booking ends.
        let end = within.map_or(end, |booking| end.max(booking.until_unix_ms));
        Window { state: self.state, schedule: self.schedule, end, within }
    }

    /// By when work on these terms is gone, if it starts then.
    fn end_from(&self, time: Time, terms: &Terms) -> i64 {
        self.schedule.timelines.clock.end_of(
            terms,
            self.notice(terms),
            time,
            terms.preemptible.then_some(time),
        )
    }

    /// For work that starts then. `None` if nothing is booked.
    #[inline]
    pub(in crate::planner) fn window_from(&self, time: Time, terms: &Terms) -> Option<Window<'a>> {
        let within =
            || self.state.booking(&terms.booking).map(|it| &**it).filter(|it| it.started_at.is_some());
        (!self.schedule.timelines.is_empty()).then(|| self.window(self.end_from(time, terms), within()))
    }

    /// As the bookings leave it to a request that starts now.
    #[inline]
    pub(in crate::planner) fn cluster_for(&self, request: &ResourceRequest) -> Cluster<'a> {
        match self.window_from(self.now, request) {
            Some(window) => self.cluster().within(window, &request.pools),
            None => self.cluster(),
        }
    }

    /// The same for a live allocation.
    pub(in crate::planner) fn window_of(&self, allocation: &Allocation) -> Option<Window<'a>> {
        let (timelines, own) = (&self.schedule.timelines, self.booking_of(allocation));
        (!timelines.is_empty())
            .then(|| self.window(timelines.clock.end_of_allocation(allocation, self.now), own))
    }

    pub(in crate::planner) fn booking_of(&self, allocation: &Allocation) -> Option<&'a Booking> {
        self.state.booking(&allocation.booking).map(|it| &**it).filter(|it| it.has_member(allocation))
    }

    fn time_until(&self, unix_ms: i64) -> Duration {
        self.now.until(self.schedule.timelines.clock.ledger_time(unix_ms))
    }

    /// The longest walltime from now that is over before then, in whole seconds.
    fn longest_before(&self, unix_ms: i64, terms: &Terms) -> Option<Duration> {
        let left = self.now.until(self.schedule.timelines.clock.last_end_before(unix_ms));
        Some(Duration::from_secs(left.checked_sub(self.notice(terms))?.as_secs())).filter(|it| !it.is_zero())
    }

    pub(super) fn about_booking(
        &self,
        kind: RejectionKind,
        booking: &Booking,
        cause: BookedCause,
    ) -> Box<Rejection> {
        let booked = Some(Booked { name: booking.name.clone(), cause });
        Box::new(Rejection { booked, ..Rejection::new(kind, self.nodes.len()) })
    }

    fn in_the_way(&self, booking: &Booking, longest_walltime: Option<Duration>) -> Box<Rejection> {
        let ends_in = (booking.until_unix_ms < i64::MAX).then(|| self.time_until(booking.until_unix_ms));
        let drained = booking.drain.as_ref().and(booking.nodes().next()).cloned();
        let starts_in = self.time_until(booking.start());
        let cause = BookedCause::InTheWay { starts_in, ends_in, longest_walltime, drained };
        self.about_booking(NotNow, booking, cause)
    }

    /// For a request that does not fit. `None` unless it would without the bookings.
    pub(in crate::planner) fn explain_bookings(&self, request: &ResourceRequest) -> Option<Box<Rejection>> {
        let (timelines, window) = (&self.schedule.timelines, self.window_from(self.now, request)?);
        let fit = |cluster: &Cluster<'_>| self.fit(cluster, request, &request.need).ok()?;
        let (mut stops_at, mut offer) = (timelines.start_before(window.end)?, fit(&self.cluster())?);
        // It fits past every start up to `passes`, and not past `stops_at`.
        let mut passes = i128::from(i64::MIN) - 1;
        loop {
            let middle = passes.midpoint(stops_at.into()).min(i128::from(stops_at) - 1);
            if middle <= passes {
                break;
            }
            let Some(start) = timelines.start_before(middle as i64 + 1).filter(|&it| i128::from(it) > passes)
            else {
                passes = middle;
                continue;
            };
            match fit(&self.cluster().within(self.window(start + 1, None), &request.pools)) {
                Some(found) => (passes, offer) = (middle, found),
                None => stops_at = start,
            }
        }
        Some(self.kept_for_booking(offer.all_placements(), &request.pools, Some((stops_at, request))))
    }

    /// Names a booking of these nodes and pools: one with this `start`, which work on those terms would meet, or else the first.
    pub(in crate::planner) fn kept_for_booking<'p>(
        &self,
        placements: impl Iterator<Item = &'p ResourceAllocated>,
        pools: &NameMap<Count>,
        start: Option<(i64, &Terms)>,
    ) -> Box<Rejection> {
        let pools = pools.iter().map(|(pool, _)| Site::Pool(pool.clone()));
        let sites = placements.map(|it| Site::Node(it.node.clone())).chain(pools);
        let bookings = sites.flat_map(|site| self.schedule.timelines.bookings_at(&site));
        let booking = bookings.min_by_key(|it| (Some(it.start()) != start.map(|it| it.0), it.start()));
        booking.map_or_else(
            || self.not_now(),
            |it| self.in_the_way(it, start.and_then(|(at, terms)| self.longest_before(at, terms))),
        )
    }

    pub(in crate::planner) fn full(&self, booking: &Booking) -> Box<Rejection> {
        self.about_booking(NotNow, booking, BookedCause::Full { warning: booking.warning.clone() })
    }

    /// It goes before the queue, and its walltime ends with the booking at the latest.
    pub(in crate::planner) fn admit_within_booking(
        &self,
        request: &ResourceRequest,
    ) -> Result<Result<Offer, Miss>, Error> {
        let booking = self
            .state
            .booking(&request.booking)
            .ok_or_else(|| Error::UnknownBooking(request.booking.clone()))?;
        if !booking.admits(request) {
            let Terms { booking, tenant, user, .. } = Terms::clone(request);
            return Err(Error::NotBookedFor { booking, tenant, user });
        }
        let refuse = |kind, cause| Ok(Err(Miss::Explained(self.about_booking(kind, booking, cause))));
        if request.walltime > Some(booking.length()) {
            return refuse(Never, BookedCause::TooShort { length: booking.length() });
        }
        let quota = self.tenants.quota(&request.tenant);
        let asked = request.walltime.or(quota.and_then(|quota| quota.usual_walltime()));
        let need = self.need_within(booking, &request.need);
        let left = self.time_until(booking.until_unix_ms).max(Duration::from_millis(1));
        // Where another booking follows at once, its notice too must be over by then.
        let walltimes =
            [Some(left), self.longest_before(booking.until_unix_ms, request)].into_iter().flatten();
        for walltime in walltimes.filter(|_| booking.started_at.is_some()) {
            let walltime = Some(asked.map_or(walltime, |asked| asked.min(walltime)));
            let cut = ResourceRequest {
                terms: Arc::new(Terms { walltime, ..Terms::clone(request) }),
                ..request.clone()
            };
            let mut cluster = self.cluster_for(&cut);
            if booking.placements.is_empty() && need != Need::NoNode {
                // Only its pools are booked, so it takes its turn for nodes.
                if self.lacks_plans_before(QueuePosition::Last, cut.priority) {
                    return Ok(Err(Miss::Unplanned));
                }
                let (claim, pools) = (self.claim_from(self.now, &cut, cut.priority), cluster.pools.clone());
                cluster.withhold(&self.binding(QueuePosition::Last, claim).collect::<Vec<_>>());
                cluster.pools = pools;
            }
            if let Some(offer) = self.fit(&cluster, &cut, &need)? {
                let takes = Holdings::of_parts(offer.all_placements(), &request.pools);
                let mut excesses = quota
                    .map(|it| it.excesses(&request.user, &self.own(request), &takes))
                    .unwrap_or_default();
                // What is booked has passed the quota on bookings, and a colleague's work must not take it away.
                let booked = Holdings::of_parts(booking.placements.iter(), &booking.request.pools);
                excesses.retain(|it| !matches!(it, Excess::Amount { resource, user: None, .. } if booked.get(resource) > 0));
                return Ok(match excesses.is_empty() {
                    true => Ok(Offer { terms: Some(cut.terms), ..offer }),
                    false => Err(Miss::Quota(excesses, None)),
                });
            }
        }
        // One that has a warning may yet move.
        if booking.warning.is_none() && !self.could_fit_within(booking, request, &need) {
            refuse(Never, BookedCause::TooSmall { nodes: booking.nodes().cloned().collect() })
        } else if booking.started_at.is_none() {
            refuse(NotNow, BookedCause::NotStarted { starts_in: self.time_until(booking.from_unix_ms) })
        } else {
            Ok(Err(Miss::Explained(self.full(booking))))
        }
    }

    pub(in crate::planner) fn need_within(&self, booking: &Booking, need: &Need) -> Need {
        self.schedule.budget.spend(booking.placements.len());
        if booking.placements.is_empty() {
            need.clone()
        } else {
            need.only_on(booking.nodes().cloned().collect())
        }
    }

    fn could_fit_within(&self, booking: &'a Booking, request: &ResourceRequest, need: &Need) -> bool {
        let mut cluster = self.cluster();
        cluster.window = Some(self.window(booking.until_unix_ms, Some(booking)));
        self.could_have_pools(&cluster, &request.pools)
            && match need {
                Need::NoNode => true,
                Need::Node(demand) => placement::fits(&cluster, demand, Never),
                Need::Parts(set) => {
                    matches!(placement::fit_set(&cluster, set, Never), Ok(_) | Err(Misfit::SearchLimit))
                }
            }
    }

    /// Why an allocation may not take its `new` form, if that lasts longer or holds more than a booking leaves it.
    pub(in crate::planner) fn resize_beside_bookings(
        &self,
        old: &Allocation,
        new: &Allocation,
    ) -> Option<Box<Rejection>> {
        let (timelines, own) = (&self.schedule.timelines, self.booking_of(old));
        let longest = |left: Option<Duration>| left.map(|left| old.granted_at.until(self.now) + left);
        if let Some(own) = own.filter(|own| {
            new.walltime != old.walltime
                && new.walltime_left(self.now) > Some(self.time_until(own.until_unix_ms))
        }) {
            let length = longest(Some(self.time_until(own.until_unix_ms)))?;
            return Some(self.about_booking(Never, own, BookedCause::TooShort { length }));
        }
        let [old_end, new_end] = [old, new].map(|it| timelines.clock.end_of_allocation(it, self.now));
        sites_of(new).find_map(|site| {
            let (had, has) = (Load::of_allocation(old, &site), Load::of_allocation(new, &site));
            // Its own booking covers it until that ends.
            let from = if has.beyond(&had).is_empty() { old_end } else { i64::MIN };
            let from = own
                .filter(|own| !Load::of_booking(own, &site).is_empty())
                .map_or(from, |own| from.max(own.until_unix_ms));
            // After an outage, it may already run into one.
            let overlaps = |it: &&Arc<Booking>| it.start().max(from) < it.until_unix_ms.min(new_end);
            let mut others = timelines.bookings_at(&site).iter().filter(overlaps);
            let met = others.find(|other| !self.has_room_beside(other, new, &site, from))?;
            Some(self.in_the_way(met, longest(self.longest_before(met.start(), old))))
        })
    }

    /// Whether a longer lease could keep a preemptible allocation past the start of a booking.
    pub fn lease_meets_booking(&self, allocation: &Allocation, ttl: Duration) -> bool {
        let timelines = &self.schedule.timelines;
        let longer = Terms { ttl: Some(ttl), ..Terms::default() };
        let end = timelines.clock.gone_by(self.now + lead(&longer, allocation.notice()));
        let meets = |it: &Arc<Booking>| it.started_at.is_none() && it.from_unix_ms < end;
        allocation.may_be_preempted()
            && sites_of(allocation).any(|site| timelines.bookings_at(&site).iter().any(meets))
    }
}
