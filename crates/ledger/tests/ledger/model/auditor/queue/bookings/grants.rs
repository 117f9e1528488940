//! What a booking gives its members, what it leaves to others, and whom it preempts.

use allotment_ledger::*;
use allotment_resources::{Amount, Amounts, Demand, Need, ResourceRequest, Terms};

use super::load::{Item, Load, WHOLE, is_preemptible, total};
use super::{Answer, Booked, QueueAuditor, ms, turns};

/// The ledger overlooks a step of the clock that is no greater.
const DRIFT_MS: i64 = 100;
/// Work is revoked "a second or two" before its lease and notice make it necessary.
const MARGIN_MS: u64 = 2500;

fn permits(booking: &Booking, terms: &Terms) -> bool {
    let is_named = terms.user == booking.request.user || booking.users.contains(&terms.user);
    booking.drain.is_none() && terms.tenant == booking.request.tenant && (is_named || booking.whole_tenant)
}

impl QueueAuditor {
    fn held_by_members(&self, booked: &Booked, but: Option<u64>) -> Load {
        let members = booked.members.iter().filter(|&&number| Some(number) != but);
        total(members.filter_map(|number| self.books.live.get(number)).map(|it| &**it))
    }

    pub(in super::super) fn check_new_member(&mut self, request: &ResourceRequest, it: &Allocation) {
        let booking = &self.bookings.get(&it.booking).expect("a member has a booking").booking;
        assert!(booking.started_at.is_some() && permits(booking, it), "{it:?} may not use {booking:?}");
        assert!(self.unix_ms < booking.until_unix_ms, "{it:?} comes after {booking:?}");
        assert!(
            request.walltime.is_none_or(|asked| it.walltime <= Some(asked)),
            "{it:?} asked for less time"
        );
        self.note_if(it.user != booking.request.user, "member-not-owner");
        self.note_if(it.details.waited.is_some(), "member-from-queue");
    }

    /// Of a grant, or of a resize from `old`.
    pub(in super::super) fn check_beside_bookings(&mut self, old: Option<&Allocation>, new: &Allocation) {
        let number = new.id.number;
        let own =
            self.bookings.get_mut(&new.booking).filter(|it| old.is_none() || it.members.contains(&number));
        if let Some(own) = own {
            own.members.insert(number);
            self.check_within_booking(old, new);
            self.judged.insert(if old.is_none() { "member" } else { "member-resized" });
        }
        let (takes, mut is_in_time) = (Load::of_allocation(new), false);
        for at in self.instants() {
            let mut others = self.live_at(at);
            others.retain(|it| it.id != new.id);
            let [before, after] = [old, Some(new)].map(|it| {
                self.load_at(
                    at,
                    others.iter().copied().chain(it.filter(|it| self.lasts_past(it, at))).collect(),
                )
            });
            for booking in self.bookings_at(at).map(|it| &it.booking) {
                let share = Load::of_booking(booking);
                is_in_time |= share.meets(&takes) && !self.lasts_past(new, at);
                for key @ (site, item) in share.0.keys() {
                    let most = self.capacity(site, item).max(before.0[key]);
                    assert!(after.0[key] <= most, "Booked: {new:?} takes {key:?} at {at} from {booking:?}");
                }
            }
        }
        self.note_if(is_in_time, "ends-before-booking");
    }

    /// It may keep its walltime after a step of the clock, and is as any other work on a node that the booking has left.
    fn check_within_booking(&self, old: Option<&Allocation>, new: &Allocation) {
        let booked = &self.bookings[&new.booking];
        let (booking, share) = (&booked.booking, Load::of_booking(&booked.booking));
        if old.is_none_or(|old| old.walltime != new.walltime) {
            let end = new.walltime.map_or(i64::MAX, |walltime| self.on_wall(new.granted_at.0 + ms(walltime)));
            assert!(end <= booking.until_unix_ms + DRIFT_MS, "{new:?} outlives {booking:?}");
        }
        let (had, others) = (total(old), self.held_by_members(booked, Some(new.id.number)));
        // Its companions may go anywhere.
        let work = Load::of_allocation(&new.with(|details| details.rules = Box::default()));
        for ((site, item), units) in Load::of_allocation(new).0 {
            let of = |load: &Load| load.of(&site, item.clone());
            let is_limited = match (&item, share.of(&site, Item::Node)) {
                (Item::Pool, _) => of(&share) > 0,
                _ if booking.placements.is_empty() => false,
                (_, 0) => of(&work) > 0 && had.of(&site, Item::Node) == 0,
                (_, WHOLE) | (Item::Slots(_), _) => false,
                (Item::Node, _) => units == WHOLE,
                (Item::Amount(Amount::Cpu), _) if booking.request.omits_cpu != 0 => false,
                (Item::Amount(_), _) => of(&share) > 0,
                (Item::Card(_) | Item::Named(_), _) => true,
            };
            assert!(
                !is_limited || units <= of(&had) || units + of(&others) <= of(&share),
                "with {new:?}, the members hold more of {site}'s {item:?} than {booking:?}"
            );
        }
    }

    /// Whether a booking surely has room for the request: for its own request while it has no members, or for CPUs.
    pub(super) fn is_owed(&self, request: &ResourceRequest) -> bool {
        let Some(booked) = self.bookings.get(&request.booking) else { return false };
        let (booking, held) = (&booked.booking, self.held_by_members(booked, None));
        let request = &self.completed(request);
        let has_time = self.on_wall(self.books.now + self.books.notice(request) + MARGIN_MS)
            < booking.until_unix_ms
            && request
                .walltime
                .is_none_or(|it| ms(it) as i64 <= booking.until_unix_ms - booking.from_unix_ms);
        let is_own = (&request.need, &request.pools) == (&booking.request.need, &booking.request.pools);
        let cpu = request.need.demands().map(|(it, _)| it.amounts[Amount::Cpu]).sum();
        let is_of_cpus = request.pools.is_empty()
            && request.need == Need::Node(Demand::of(Amounts::default().with(Amount::Cpu, cpu)));
        let has_cpus = booking.placements.iter().any(|it| {
            cpu + held.of(&it.node, Item::Amount(Amount::Cpu)) <= it.amounts[Amount::Cpu]
                && held.of(&it.node, Item::Node) < WHOLE
        });
        booking.started_at.is_some()
            && !booked.is_disturbed
            && permits(booking, request)
            && turns::is_plain(request)
            && self.is_within_quota(request) == Some(true)
            && has_time
            && ((is_own && held.0.is_empty()) || (is_of_cpus && has_cpus))
    }

    pub(super) fn check_answer_to_member(&mut self, request: &ResourceRequest, answer: &Answer) {
        let booking = self.bookings.get(&request.booking).map(|it| &it.booking);
        let is_permitted = booking.map(|it| permits(it, request));
        match answer {
            Answer::Failed(Error::UnknownBooking(_)) => assert_eq!(is_permitted, None),
            Answer::Failed(Error::NotBookedFor { .. }) => {
                assert_eq!(is_permitted, Some(false));
                self.judged.insert("not-permitted");
            }
            Answer::Decision(decision @ (Decision::Waiting(..) | Decision::Rejected(_))) => {
                let is_waiting = matches!(decision, Decision::Waiting(..));
                assert!(
                    !is_waiting || is_permitted == Some(true),
                    "it waits for a booking that it may not use"
                );
                assert!(!self.is_owed(request), "Booked: {booking:?} has room, and the answer is {answer:?}");
            }
            _ => {}
        }
    }

    /// Whether some booking had a right to preempt it now.
    pub(in super::super) fn yields_to_booking(&mut self, victim: &Allocation) -> bool {
        let notice = victim.notice_ms;
        let gone_by = self.on_wall(self.books.now + victim.ttl.map_or(0, ms) + notice + MARGIN_MS);
        let was_to_end =
            victim.walltime.map_or(i64::MAX, |it| victim.granted_unix_ms + (ms(it) + notice) as i64);
        self.judged.insert(if is_preemptible(victim) { "preempted-for-booking" } else { "late-for-booking" });
        self.bookings.values().any(|Booked { booking, members, .. }| {
            let start = if booking.started_at.is_some() {
                self.unix_ms
            } else {
                booking.from_unix_ms.max(self.unix_ms)
            };
            let is_late = booking.drain.is_none() && booking.warning.is_some() && was_to_end <= start;
            (victim.is_uncollected()
                || victim.details.revoked.as_ref().is_some_and(|it| it.ends_with(booking.name.as_str())))
                && !members.contains(&victim.id.number)
                && Load::of_booking(booking).meets(&Load::of_allocation(victim))
                && gone_by > start
                && (is_preemptible(victim) || is_late)
        })
    }
}
