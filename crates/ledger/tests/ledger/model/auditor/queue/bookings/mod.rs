//! *Booked*: each booking's life, and that it can be kept unless it has a warning.
//!
//! A warning excuses everything, so it must itself have a cause: a change to the booking's hardware, a drain, a step
//! of the clock or a restart.

mod grants;
mod load;

use std::collections::BTreeSet;

use allotment_ledger::RejectionKind::{Never, NotNow};
use allotment_ledger::*;
use allotment_resources::{Name, ResourceRequest};

use super::super::clocks::ms;
use super::super::fit::{Offer, needs};
use super::tenants::{asks, sum};
use super::{Answer, Command, QueueAuditor, check_amounts, turns};
use load::{Item, Load};

pub struct Booked {
    pub booking: Booking,
    /// The numbers of all that were granted out of it.
    members: BTreeSet<u64>,
    /// The number of the event that booked it.
    seq: u64,
    /// Whether anything has happened since it was placed, that may keep it from having its place.
    is_disturbed: bool,
}

impl Booked {
    /// A clock that steps back undoes no start.
    fn covers(&self, unix_ms: i64) -> bool {
        let it = &self.booking;
        (it.started_at.is_some() || it.from_unix_ms <= unix_ms) && unix_ms < it.until_unix_ms
    }
}

fn holds(booking: &Booking, resource: &Resource) -> u64 {
    sum(booking.placements.iter(), &booking.request.pools, resource)
}

/// What its node shows.
fn drain_reason(drain: &Booking) -> Option<Name> {
    drain.drain.as_ref().map(|reason| format!("{reason} ({})", drain.name).into())
}

impl QueueAuditor {
    pub(super) fn follow_clocks_for_bookings(&mut self, command: &Command) {
        let has_stepped =
            matches!(*command, Command::Advance { to, unix_ms } if unix_ms != self.on_wall(to.0));
        // A restart gives each lease a new period.
        if has_stepped || matches!(command, Command::Restart { .. }) {
            self.bookings.values_mut().for_each(|it| it.is_disturbed = true);
        }
    }

    pub(super) fn follow_in_bookings(&mut self, change: &Change) {
        match change {
            Change::Node(_, record) => self.disturb(&record.capacity.name, Item::Node),
            Change::PoolSet(pool, _) | Change::PoolRemoved(pool, _) => self.disturb(pool, Item::Pool),
            Change::Allocation(AllocationChange::Granted, it) => {
                if let Some(own) = self.bookings.get_mut(&it.booking) {
                    own.members.insert(it.id.number);
                    own.booking.is_used = true;
                }
            }
            Change::Booking(BookingChange::Ended(_), it) => {
                self.bookings.remove(&it.name);
                self.past_drains.extend(drain_reason(it).filter(|_| it.until_unix_ms < i64::MAX));
            }
            Change::Booking(change, it) => {
                let (booking, seq) = (Booking::clone(it), self.books.seq);
                let new = || Booked {
                    booking: booking.clone(),
                    members: BTreeSet::new(),
                    seq,
                    is_disturbed: false,
                };
                self.bookings.entry(it.name.clone()).or_insert_with(new).booking = booking.clone();
                match (change, drain_reason(it)) {
                    (BookingChange::Booked, Some(reason)) => {
                        self.past_drains.remove(&reason);
                        self.disturb(&it.placements[0].node, Item::Node);
                    }
                    (BookingChange::Booked | BookingChange::Moved, None) => {
                        self.bookings.entry(it.name.clone()).and_modify(|it| it.is_disturbed = false);
                        self.check_place(it);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn disturb(&mut self, site: &Name, item: Item) {
        for it in self.bookings.values_mut() {
            it.is_disturbed |= Load::of_booking(&it.booking).of(site, item.clone()) > 0;
        }
    }

    pub(super) fn accepts_booking(
        &mut self,
        command: &Command,
        change: BookingChange,
        new: &Booking,
    ) -> bool {
        let Some(Booked { booking: old, is_disturbed, .. }) = self.bookings.get(&new.name) else {
            return change == BookingChange::Booked && self.is_asked_for(command, new);
        };
        let (mut expected, is_drain, now) = (old.clone(), old.drain.is_some(), Time(self.books.now));
        let (has_cause, name) = match change {
            BookingChange::Booked => return false,
            BookingChange::Started => {
                expected.started_at = Some(now);
                expected.warning.take_if(|_| is_drain);
                let is_due = old.started_at.is_none() && old.from_unix_ms <= self.unix_ms;
                (is_due, if is_drain { "drain-started" } else { "started" })
            }
            BookingChange::Moved => {
                (expected.placements, expected.warning) = (new.placements.clone(), None);
                self.check_booking_quota(Some(old), new);
                (*is_disturbed && !is_drain, "moved")
            }
            BookingChange::Warned => {
                expected.warning = new.warning.clone();
                let name = if is_drain { "drain-warned" } else { "warned" };
                (
                    *is_disturbed && new.warning != old.warning,
                    new.warning.as_ref().map_or("warning-cleared", |_| name),
                )
            }
            BookingChange::Ended(BookingEnd::Over) => {
                let is_endless = old.until_unix_ms == i64::MAX && old.started_at.is_some();
                (is_endless || old.until_unix_ms <= self.unix_ms, "booking-over")
            }
            BookingChange::Ended(BookingEnd::Cancelled) => {
                let is_on = |node: &Name| is_drain && old.placements[0].node == *node;
                let is_asked = match command {
                    Command::Unbook(name) => *name == old.name,
                    Command::Undrain(node) => is_on(node) && old.started_at.is_some(),
                    Command::ScheduleDrain { node, from, .. } => {
                        is_on(node) && from.unwrap_or(self.unix_ms) / 1000 == old.from_unix_ms / 1000
                    }
                    _ => false,
                };
                (is_asked, "booking-cancelled")
            }
            BookingChange::Ended(BookingEnd::Unused) => {
                let is_wanted = old.is_used || self.waiting.values().any(|it| it.request.booking == old.name);
                let is_due = old.started_at.is_some_and(|start| start + old.unused_after <= now);
                (is_due && !is_wanted && !is_drain, "booking-unused")
            }
        };
        self.judged.insert(name);
        has_cause && *new == expected
    }

    fn is_asked_for(&mut self, command: &Command, new: &Booking) -> bool {
        let (asked, from, length) = match command {
            Command::Book { booking, from, length, dry_run: false } => {
                self.check_booking_quota(None, new);
                let placements = &new.placements;
                self.note_if(holds(new, &Resource::Gpu) > 0, "booked-cards");
                self.note_if(placements.len() > 1, "booked-gang");
                self.note_if(!new.request.pools.is_empty(), "booked-pools");
                self.note_if(placements.iter().any(|it| it.exclusive), "booked-whole-node");
                (Booking::clone(booking), from, Some(*length))
            }
            Command::ScheduleDrain { node, reason, from, length } => {
                assert!(matches!(&*new.placements, [it] if it.exclusive && it.node == *node));
                self.note_if(new.warning.is_some(), "drain-warned");
                let (name, warning) = (new.name.clone(), new.warning.clone());
                (Booking { name, drain: Some(reason.clone()), warning, ..Booking::default() }, from, *length)
            }
            _ => return false,
        };
        let from_unix_ms = from.unwrap_or(self.unix_ms);
        let until_unix_ms = length.map_or(i64::MAX, |length| from_unix_ms + ms(length) as i64);
        let (placements, first_grant) = (new.placements.clone(), new.first_grant);
        *new == Booking { from_unix_ms, until_unix_ms, placements, first_grant, ..asked }
    }

    /// Of a new booking, or of one that moves from `old`.
    fn check_booking_quota(&self, old: Option<&Booking>, new: &Booking) {
        let Some(quota) = self.quotas.get(&new.request.tenant) else { return };
        let others = self.bookings.values().map(|it| &it.booking);
        let others: Vec<_> =
            others.filter(|it| it.request.tenant == new.request.tenant && it.name != new.name).collect();
        let usual = quota.limits.iter().filter(|it| !quota.booked_limits.contains_key(it.0));
        let in_sum = quota.booked_limits.iter().chain(usual).map(|limit| (limit, &others[..]));
        let of_user = quota.user_limits.iter().filter(|_| new.users.is_empty() && !new.whole_tenant);
        let alone = quota.limits.iter().chain(of_user).map(|limit| (limit, &[][..]));
        for ((resource, &most), others) in in_sum.chain(alone) {
            let (own, rest) =
                (holds(new, resource), others.iter().map(|it| holds(it, resource)).sum::<u64>());
            assert!(
                own <= old.map_or(0, |old| holds(old, resource)) || own + rest <= most,
                "{new:?} passes {quota:?}"
            );
        }
        let longest = quota.max_booking.or(quota.max_walltime).filter(|_| old.is_none());
        assert!(
            longest.is_none_or(|it| new.until_unix_ms - new.from_unix_ms <= ms(it) as i64),
            "{new:?} passes {quota:?}"
        );
    }

    /// Where it has just been put.
    fn check_place(&mut self, it: &Booking) {
        check_amounts(&it.request.need, &it.placements);
        assert!(holds(it, &Resource::Gpu) >= asks(&it.request, &Resource::Gpu).0, "Atomic: {it:?}");
        for placed in &it.placements {
            let (demand, _) = it.request.need.demands().nth(placed.part as usize).unwrap();
            let offer = Offer::new(&self.books.nodes[&placed.node], Never);
            assert!(offer.meets(&needs(demand, Never), demand), "{} will not do for {it:?}", placed.node);
        }
        self.check_can_be_kept(&self.bookings[&it.name]);
        let is_beside = |other: &Booked| {
            other.booking.name != it.name && Load::of_booking(&other.booking).meets(&Load::of_booking(it))
        };
        let is_beside_another = self.bookings_at(it.from_unix_ms).any(is_beside);
        self.note_if(is_beside_another, "booked-beside-another");
    }

    /// Its hardware is sound, and at no instant of its span is any of it booked or held twice.
    fn check_can_be_kept(&self, booked: &Booked) {
        let it = &booked.booking;
        for placed in &it.placements {
            let node = self.books.nodes.get(&placed.node).map(|node| &node.record);
            let node = node.filter(|node| node.state == NodeState::Ready);
            let node = node.unwrap_or_else(|| panic!("Booked: {} is not ready for {it:?}", placed.node));
            // A scheduled drain counts as load, for as long as it lasts.
            let is_scheduled = self.bookings.values().any(|it| drain_reason(&it.booking) == node.drained);
            assert!(
                node.drained.is_none() || is_scheduled,
                "Booked: {} is drained under {it:?}",
                placed.node
            );
            for gpu in &placed.gpus {
                let mut sound =
                    node.capacity.gpus.iter().filter(|it| !it.unhealthy && it.intruders.is_empty());
                assert!(sound.any(|card| card.id == gpu.id), "Booked: {} is of no use to {it:?}", gpu.id);
            }
        }
        for at in self.instants().filter(|&at| booked.covers(at)) {
            let mut others = self.live_at(at);
            others.retain(|it| !booked.members.contains(&it.id.number));
            let (of_bookings, of_all) = (self.load_at(at, Vec::new()), self.load_at(at, others));
            for key @ (site, item) in Load::of_booking(it).0.keys() {
                let capacity = self.capacity(site, item);
                assert!(
                    of_bookings.0[key] <= capacity,
                    "Booked: {key:?} is booked twice at {at}, once by {it:?}"
                );
                assert!(of_all.0[key] <= capacity, "Booked: {key:?} is not free at {at} for {it:?}");
            }
        }
    }

    /// After a tick, which leaves nothing undone.
    pub(super) fn check_bookings_are_kept(&mut self) {
        let mut any_started = false;
        for booked in self.bookings.values() {
            let it = &booked.booking;
            let is_late = it.until_unix_ms <= self.unix_ms
                || (it.started_at.is_none() && it.from_unix_ms <= self.unix_ms);
            assert!(!is_late, "{it:?} should have started or ended");
            if it.drain.is_some() {
                self.check_drain(it);
            } else if it.warning.is_none() {
                self.check_can_be_kept(booked);
                any_started |= it.started_at.is_some();
            }
        }
        self.note_if(any_started, "kept-when-started");
        for (name, node) in &self.books.nodes {
            let is_over = node.record.drained.as_ref().is_some_and(|it| self.past_drains.contains(it));
            assert!(!is_over, "{name} should be undrained");
        }
        for waiting in self.waiting.values() {
            assert!(!self.has_lost_booking(waiting), "{waiting:?} should have left");
            // Room in a quota may go unnoticed for a second.
            let is_owed = self.is_owed(&waiting.request) && !self.has_limits(&waiting.request.tenant);
            assert!(!is_owed, "Booked: {waiting:?} should have started");
        }
    }

    fn check_drain(&self, drain: &Booking) {
        let name = &drain.placements[0].node;
        if drain.started_at.is_some() {
            let node = self.books.nodes.get(name);
            assert!(node.is_none_or(|node| node.record.drained.is_some()), "{name} should be drained");
        } else if drain.warning.is_none() {
            let work = load::total(self.live_at(drain.from_unix_ms));
            assert_eq!(work.of(name, Item::Node), 0, "work runs into {drain:?}");
        }
    }

    pub(super) fn is_for_scheduled_drain(&mut self, change: NodeChange, new: &NodeRecord) -> bool {
        let Some(old) = self.books.nodes.get(&new.capacity.name).map(|node| node.record.clone()) else {
            return false;
        };
        let was_over = old.drained.as_ref().is_some_and(|it| self.past_drains.contains(it));
        let mut started = self.bookings.values().map(|it| &it.booking).filter(|it| {
            it.drain.is_some() && it.started_at.is_some() && it.placements[0].node == new.capacity.name
        });
        let has_cause = match change {
            NodeChange::Drained => started.any(|it| drain_reason(it) == new.drained),
            NodeChange::Undrained => was_over && new.drained.is_none() && started.next().is_none(),
            _ => false,
        };
        self.note_if(has_cause && change == NodeChange::Undrained, "drain-undone");
        has_cause && *old == NodeRecord { drained: old.drained.clone(), ..new.clone() }
    }

    /// Whether the booking for which it came to wait has ended. Another may have that name now.
    pub(super) fn has_lost_booking(&self, waiting: &Waiting) -> bool {
        let name = &waiting.request.booking;
        !name.is_empty() && self.bookings.get(name).is_none_or(|it| it.seq > waiting.id.number())
    }

    /// By the books as the command's events have left them.
    pub(super) fn check_answer_about_booking(&mut self, command: &Command, answer: &Answer) {
        let is_past = |from: &Option<i64>| from.is_some_and(|from| from < self.unix_ms);
        let is_right = match (command, answer) {
            (Command::Request { request, .. } | Command::Wait(request, _), _)
                if !request.booking.is_empty() =>
            {
                return self.check_answer_to_member(request, answer);
            }
            (Command::Book { booking, .. }, Answer::Booking(BookingDecision::Rejected(rejection))) => {
                return self.check_not_booked(&booking.request, rejection);
            }
            (Command::Book { booking, dry_run, .. }, Answer::Booking(BookingDecision::Booked(_))) => {
                self.bookings.contains_key(&booking.name) != *dry_run
            }
            (Command::Book { booking, .. }, Answer::Failed(Error::BookingExists(_))) => {
                self.bookings.contains_key(&booking.name)
            }
            (
                Command::Book { from, .. } | Command::ScheduleDrain { from, .. },
                Answer::Failed(Error::Unfit { .. }),
            ) => is_past(from),
            (Command::Book { .. }, _) => false,
            (Command::Unbook(name), _) => !self.bookings.contains_key(name),
            (Command::ScheduleDrain { node, .. }, _) => self.books.nodes.get(node).is_none_or(|seen| {
                let is_drain =
                    |it: &Booked| it.booking.drain.is_some() && it.booking.placements[0].node == *node;
                seen.record.drained.is_some() || self.bookings.values().any(is_drain)
            }),
            _ => true,
        };
        assert!(is_right, "the answer is {answer:?}");
    }

    /// *Complete*, as far as that what is free now and in no booking can be booked.
    fn check_not_booked(&mut self, request: &ResourceRequest, rejection: &Rejection) {
        if rejection.quota.is_some() {
            assert!(self.quotas.contains_key(&request.tenant), "{rejection}");
            self.judged.insert("booking-over-quota");
        } else if self.bookings.is_empty() && turns::is_plain(request) {
            assert!(!self.books.fits(request, NotNow), "Complete: {rejection}");
            self.judged.insert("no-room");
        }
    }
}
