//! Making and ending bookings and scheduled drains.

mod review;

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::format_time;
use allotment_resources::{Name, ResourceAllocated};
pub(super) use review::Reviews;

use crate::planner::Placed;
use crate::records::Site;
use crate::schedule::SLICE;
use crate::{
    Allocation, AllocationChange, Booking, BookingChange, BookingDecision, BookingEnd, BookingSearch, Change,
    DRAIN_PREFIX, Error, Excess, Holdings, Ledger, MAX_BOOKINGS, MAX_BOOKINGS_OF_ONE, NodeChange, NodeRecord,
    Rejection,
};

impl Ledger {
    /// Checks what does not depend on the nodes. Without a `from`, it starts now. `booking` has what the caller gives, but
    /// for its times.
    pub fn begin_booking(
        &self,
        booking: Booking,
        from: Option<i64>,
        length: Duration,
    ) -> Result<BookingSearch, Error> {
        let (from_unix_ms, quota) =
            (from.unwrap_or(self.unix_ms), self.tenants().quota(&booking.request.tenant));
        if self.booking(&booking.name).is_none() {
            self.check_start(from_unix_ms)?;
        }
        let mut request =
            quota.map_or(booking.request.clone(), |quota| quota.complete(&booking.request).into_owned());
        request.terms_mut().walltime = None;
        let until_unix_ms = from_unix_ms.saturating_add(length.as_millis() as i64);
        Ok(BookingSearch::new(Booking {
            request,
            from_unix_ms,
            until_unix_ms,
            first_grant: u64::MAX,
            ..booking
        }))
    }

    fn check_start(&self, from_unix_ms: i64) -> Result<(), Error> {
        let (from, now) = (format_time(from_unix_ms), format_time(self.unix_ms / 1000 * 1000));
        let problem = match from_unix_ms.saturating_sub(self.unix_ms) {
            ..0 => {
                format!("is {from}, which is in the past, as the broker's time is {now}; give a later one")
            }
            ahead if ahead > MAX_DURATION.as_millis() as i64 => {
                format!("is {from}, which is over ten years ahead")
            }
            _ => return Ok(()),
        };
        Err(Error::Unfit { field: "from_unix_ms".to_owned(), problem })
    }

    /// Does a slice of the work. Call it again in a later turn, for as long as it gives `None`.
    pub fn book(
        &mut self,
        search: &mut BookingSearch,
        dry_run: bool,
    ) -> Result<Option<BookingDecision>, Error> {
        self.start_and_end_bookings();
        // Those who waited for an earlier one of this name must leave first.
        self.settle();
        let draft = &search.booking;
        if let Some(known) = self.booking(&draft.name) {
            let owner = |it: &Booking| (it.request.tenant.clone(), it.request.user.clone(), it.key.clone());
            let is_retry = !draft.key.is_empty()
                && owner(known) == owner(draft)
                && known.fingerprint == draft.fingerprint;
            let repeated = is_retry.then(|| Some(BookingDecision::Repeated(known.clone())));
            return repeated.ok_or_else(|| Error::BookingExists(draft.name.clone()));
        }
        let least =
            (search.cost == 0).then(|| self.booking_over_quota(draft, &Holdings::least(&draft.request)));
        if let Some(rejection) = least.flatten() {
            return Ok(Some(BookingDecision::Rejected(rejection)));
        }
        let booking = match self.planner().place_booking(search, self.unix_ms, self.steps() + SLICE) {
            None => return Ok(None),
            Some(Placed::Not { earliest_unix_ms }) => {
                let rejection = self.planner().explain_no_room(&search.booking, earliest_unix_ms);
                return Ok(Some(BookingDecision::Rejected(rejection)));
            }
            Some(Placed::At(booking)) => Booking { first_grant: self.next_grant(), ..*booking },
        };
        if let Some(rejection) = self.booking_over_quota(&booking, &booking.holdings()) {
            return Ok(Some(BookingDecision::Rejected(rejection)));
        }
        Allocation { placements: booking.placements.to_vec().into(), ..Allocation::default() }
            .check_size()?;
        let booking = if dry_run { Arc::new(booking) } else { self.add_booking(booking)? };
        Ok(Some(BookingDecision::Booked(booking)))
    }

    fn booking_over_quota(&self, booking: &Booking, more: &Holdings) -> Option<Box<Rejection>> {
        let tenant = &booking.request.tenant;
        let quota = self.tenants().quota(tenant)?;
        let own = self.bookings().filter(|it| it.request.tenant == *tenant && it.name != booking.name);
        let excesses =
            Some(quota.booking_excesses(booking, own.map(|it| &**it), more)).filter(|it| !it.is_empty())?;
        let mut rejection = self.planner().over_quota(&booking.request, excesses);
        rejection.quota.iter_mut().for_each(|quota| quota.could_borrow = false);
        Some(rejection)
    }

    /// A whole node, a range of CPUs or a share of a card may be more in another place.
    fn outgrows_quota(&self, old: &Booking, moved: &Booking) -> bool {
        let (had, over) = (old.holdings(), self.booking_over_quota(moved, &moved.holdings()));
        over.and_then(|it| it.quota).into_iter().flat_map(|it| it.excesses).any(|excess| match excess {
            Excess::Amount { resource, asked, .. } | Excess::Booked { resource, asked, .. } => {
                asked > had.get(&resource)
            }
            _ => false,
        })
    }

    /// Gives it as it is afterwards, which is started if its time has come.
    fn add_booking(&mut self, booking: Booking) -> Result<Arc<Booking>, Error> {
        let is_full = |site| self.schedule.timelines.bookings_at(&site).len() >= MAX_BOOKINGS_OF_ONE;
        if self.bookings().len() >= MAX_BOOKINGS || booking.sites().any(is_full) {
            return Err(Error::TooManyBookings);
        }
        let booking = Arc::new(booking);
        self.emit(Change::Booking(BookingChange::Booked, booking.clone()));
        self.start_and_end_bookings();
        Ok(self.booking(&booking.name).cloned().unwrap_or(booking))
    }

    /// Drains a node from then on, for that long or until it is undrained. It is never refused for what runs there: its
    /// warning tells of that. Repeating it for the same start replaces it.
    pub fn schedule_drain(
        &mut self,
        node: &Name,
        reason: &Name,
        from: Option<i64>,
        length: Option<Duration>,
    ) -> Result<Arc<Booking>, Error> {
        self.nodes().known_to_caller(node)?;
        let from_unix_ms = from.unwrap_or(self.unix_ms);
        let name = Name::from(format!("{DRAIN_PREFIX}{node}:{}", format_time(from_unix_ms / 1000 * 1000)));
        let whole = ResourceAllocated { node: node.clone(), exclusive: true, ..ResourceAllocated::default() };
        let mut drain = Booking {
            name,
            drain: Some(reason.clone()),
            from_unix_ms,
            until_unix_ms: length.map_or(i64::MAX, |it| from_unix_ms.saturating_add(it.as_millis() as i64)),
            placements: [whole].into(),
            first_grant: u64::MAX,
            ..Booking::default()
        };
        match self.booking(&drain.name).cloned() {
            Some(same) if (&same.drain, same.until_unix_ms) == (&drain.drain, drain.until_unix_ms) => {
                return Ok(same);
            }
            Some(earlier) => self.end_booking(earlier, BookingEnd::Cancelled),
            None => self.check_start(from_unix_ms)?,
        }
        let (trouble, _) = self.planner().check_booking(&drain, &Site::Node(node.clone()), self.unix_ms);
        drain.warning = trouble.warning.map(Name::from);
        self.add_booking(drain)
    }

    /// The allocations that were granted out of it stand, until their walltimes end.
    pub fn unbook(&mut self, name: &Name) -> Result<Arc<Booking>, Error> {
        let booking = self.booking(name).cloned().ok_or_else(|| Error::UnknownBooking(name.clone()))?;
        self.end_booking(booking.clone(), BookingEnd::Cancelled);
        Ok(booking)
    }

    /// A drain that has started takes its node with it, to another drain that has started or back into use.
    fn end_booking(&mut self, booking: Arc<Booking>, why: BookingEnd) {
        self.emit(Change::Booking(BookingChange::Ended(why), booking.clone()));
        let node = booking.nodes().next().and_then(|name| self.node(name)).map(|node| node.record.clone());
        if let Some(record) = node.filter(|it| it.drained.is_some() && it.drained == booking.drain_reason()) {
            let drained = self.started_drains(record.name()).next().and_then(|it| it.drain_reason());
            let change = if drained.is_some() { NodeChange::Drained } else { NodeChange::Undrained };
            self.emit_node(change, NodeRecord { drained, ..NodeRecord::clone(&record) });
        }
    }

    fn started_drains(&self, node: &Name) -> impl Iterator<Item = &Arc<Booking>> + use<'_> {
        let bookings = self.schedule.timelines.bookings_at(&Site::Node(node.clone()));
        bookings.iter().filter(|it| it.drain.is_some() && it.started_at.is_some())
    }

    /// Whether a node's reason for being drained is that of a scheduled drain, which will end.
    pub(super) fn is_scheduled(&self, node: &Name, reason: &Name) -> bool {
        self.started_drains(node).any(|drain| drain.drain_reason().as_ref() == Some(reason))
    }

    /// For an operator who undrains the node before they are over.
    pub(super) fn cancel_started_drains(&mut self, node: &Name) {
        for drain in self.started_drains(node).cloned().collect::<Vec<_>>() {
            self.emit(Change::Booking(BookingChange::Ended(BookingEnd::Cancelled), drain));
        }
    }

    /// Brings the timelines along, after the state has applied the change. `old` is what it replaced.
    pub(super) fn follow_booking(
        &mut self,
        change: BookingChange,
        old: Option<&Booking>,
        new: &Arc<Booking>,
    ) {
        let timelines = &mut self.schedule.timelines;
        if change != BookingChange::Warned {
            old.inspect(|old| timelines.remove(&self.state, old));
            if !matches!(change, BookingChange::Ended(_)) {
                timelines.insert(&self.state, new);
            }
            // The bookings of a node that is to be drained must move.
            new.sites().filter(|_| new.drain.is_some()).for_each(|site| timelines.follow_site(&site, None));
            self.reviews.forget(&new.name);
            self.searches.clear();
            self.schedule.cluster_changed();
        }
        self.schedule.serve(&new.name);
    }

    /// The same for a change to an allocation.
    pub(super) fn follow_in_timelines(
        &mut self,
        change: AllocationChange,
        old: Option<&Allocation>,
        new: &Allocation,
    ) {
        let timelines = &mut self.schedule.timelines;
        match (change, old) {
            (AllocationChange::Granted, _) => timelines.follow(new, 1),
            (AllocationChange::Ended(_), _) => timelines.follow(new, -1),
            (_, Some(old)) => {
                [(old, -1), (new, 1)].into_iter().for_each(|(it, times)| timelines.follow(it, times))
            }
            _ => {}
        }
    }
}
