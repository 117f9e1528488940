//! The promise Booked: each booking is as asked, keeps its times, and has its room unless it warns for a reason.

use std::collections::BTreeMap;

use allotment_api::pb::{self, BookingEnd, EventType, event::Subject};

use super::books::{Books, Shape, Stock};
use super::clock::Moment;
use super::room::{Holders, Room, until};
use super::timeline::Timeline;
use super::{Coverage, Verdict, count, require};
use crate::booker::KEY_TAG;
use crate::{Ms, Rules};

/// The broker lets its two clocks drift 100 ms apart before it takes notice.
const DRIFT: Ms = 110;
/// Of the time that the broker has served. A look at all bookings after each event would slow the auditor down.
const LOOK_EVERY: Ms = 50;

/// What the auditor has seen of one booking.
#[derive(Default)]
struct Notes {
    /// Since it was made, the broker was interrupted or one of its nodes or pools changed. Nothing else excuses it.
    is_disturbed: bool,
    started: Ms,
    /// When the broker first had something to do about it, in the time served.
    due_since: Option<Ms>,
}

#[derive(Default)]
pub(super) struct Booked {
    notes: BTreeMap<String, Notes>,
    holders: Holders,
    served: Ms,
    looked: Ms,
}

impl Booked {
    /// `books` has applied the event.
    pub fn judge(
        &mut self,
        (event, moment): (&pb::Event, Moment),
        books: &Books,
        timeline: &Timeline,
        coverage: &mut Coverage,
    ) -> Verdict {
        let before = match &event.subject {
            Some(Subject::Allocation(held)) => self.holders.0.get(&held.id).map(|it| it.takes.clone()),
            _ => None,
        };
        self.holders.apply(event, moment.now);
        self.served += moment.served();
        for (name, booking) in &books.bookings {
            self.notes.entry(name.clone()).or_default().is_disturbed |=
                !moment.is_calm || disturbs(event, booking);
        }
        let room = Room { books, holders: &self.holders, moment };
        match (event.r#type(), &event.subject) {
            (EventType::BookingEnded, Some(Subject::Booking(booking))) => may_end(
                event,
                booking,
                &self.notes.remove(&booking.name).unwrap_or_default(),
                &room,
                timeline,
            ),
            (_, Some(Subject::Booking(booking))) => {
                let notes = self.notes.get_mut(&booking.name).expect("the books have it");
                if event.r#type() == EventType::BookingStarted && !booking.drain && !notes.is_disturbed {
                    count(coverage, "a booking started undisturbed");
                }
                may_change(event, booking, notes, &room, timeline)
            }
            (EventType::Granted | EventType::Resized, Some(Subject::Allocation(held))) => {
                let (holder, before) = (&self.holders.0[&held.id], before.unwrap_or_default());
                let grown = holder.takes.iter().filter(|(stock, has)| before.get(stock) < Some(has));
                grown.map(|it| it.0).try_for_each(|stock| may_take(event, held, stock, &room))
            }
            (EventType::Revoked | EventType::Ended, Some(Subject::Allocation(held))) => {
                may_preempt(event, held, &room)
            }
            (EventType::Dequeued, Some(Subject::Waiting(request)))
                if event.dequeue_reason() == pb::DequeueReason::BookingEnded =>
            {
                let has_ended = !request.booking.is_empty() && !books.bookings.contains_key(&request.booking);
                require!("Booked", has_ended, "{event:?} is of no booking that has ended");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Starts, ends, moves and warnings come with a tick, so the broker has a little time for each.
    pub fn look_for_delays(&mut self, moment: Moment, books: &Books, rules: &Rules) -> Verdict {
        if self.served < self.looked + LOOK_EVERY {
            return Ok(());
        }
        self.looked = self.served;
        let room = Room { books, holders: &self.holders, moment };
        for (name, notes) in &mut self.notes {
            let booking = &books.bookings[name];
            let due = if moment.unix_ms >= if booking.started { until(booking) } else { booking.from_unix_ms }
            {
                Some("its time has come".to_owned())
            } else if booking.drain && booking.started && !books.nodes[&booking.placements[0].node].drained {
                Some("its node is not drained".to_owned())
            } else {
                booking.warning.is_empty().then(|| room.obstacle(booking)).flatten()
            };
            notes.due_since = due.as_ref().map(|_| notes.due_since.unwrap_or(self.served));
            let is_late = notes.due_since.is_some_and(|since| self.served - since > rules.review_within);
            require!(
                "Booked",
                !is_late,
                "at event {}, {booking:?} is left as it is, although {due:?}",
                books.seq
            );
        }
        Ok(())
    }
}

fn disturbs(event: &pb::Event, booking: &pb::Booking) -> bool {
    let has = |node: &String| booking.placements.iter().any(|it| it.node == *node);
    match &event.subject {
        Some(Subject::Node(node)) => has(&node.name),
        Some(Subject::Pool(pool)) => booking.pools.contains_key(&pool.name),
        Some(Subject::Booking(other)) => other.drain && has(&other.placements[0].node),
        _ => false,
    }
}

fn may_change(
    event: &pb::Event,
    booking: &pb::Booking,
    notes: &mut Notes,
    room: &Room,
    timeline: &Timeline,
) -> Verdict {
    let kind = event.r#type();
    if kind == EventType::BookingStarted {
        require!("Booked", room.moment.unix_ms >= booking.from_unix_ms, "{event:?} is early");
        notes.started = room.moment.now;
    }
    notes.due_since = None;
    if booking.drain {
        let is_called = timeline.first_sent.contains_key(&("schedule", &*booking.placements[0].node));
        require!("Booked", is_called, "nobody asked for {event:?}");
        return Ok(());
    }
    let call = booking.tags.get(KEY_TAG).and_then(|key| timeline.bookings.get(&**key));
    require!(
        "Booked",
        call.is_some_and(|call| is_as_asked(booking, call)),
        "{event:?} is not as in {call:?}"
    );
    let is_troubled = kind == EventType::BookingMoved || !booking.warning.is_empty();
    require!("Booked", notes.is_disturbed || !is_troubled, "nothing has failed, and yet there is {event:?}");
    if matches!(kind, EventType::Booked | EventType::BookingMoved) || !notes.is_disturbed {
        let obstacle = room.obstacle(booking);
        require!("Booked", obstacle.is_none(), "{obstacle:?} at {event:?}");
    }
    Ok(())
}

fn is_as_asked(booking: &pb::Booking, call: &pb::BookRequest) -> bool {
    let request = call.request.as_ref().expect("launchers set it");
    Shape::of(request).is_met_by(&booking.placements)
        && (&booking.name, &booking.pools) == (&call.name, &request.pools)
        && (&booking.tenant, &booking.user) == (&request.tenant, &request.user)
        && (&booking.users, booking.whole_tenant) == (&call.users, call.whole_tenant)
        && call.from_unix_ms.is_none_or(|from| from == booking.from_unix_ms)
        && call.unused_after_ms.is_none_or(|after| after == booking.unused_after_ms)
        && until(booking) == booking.from_unix_ms + call.length_ms
}

fn may_end(
    event: &pb::Event,
    booking: &pb::Booking,
    notes: &Notes,
    room: &Room,
    timeline: &Timeline,
) -> Verdict {
    let (now, node) = (room.moment.now, &*booking.placements[0].node);
    let was_called = |topic| timeline.first_sent.get(&topic).is_some_and(|&sent| sent <= now);
    let has_cause = match event.booking_end() {
        BookingEnd::Over => booking.until_unix_ms.map_or(booking.started, |it| it <= room.moment.unix_ms),
        BookingEnd::Unused => {
            let is_wanted = booking.used || room.books.waiting.values().any(|it| it.booking == booking.name);
            booking.started && !is_wanted && now + DRIFT >= notes.started + booking.unused_after_ms
        }
        // A drain is also replaced by one with the same start.
        _ => {
            was_called(("unbook", &booking.name))
                || (booking.drain && (was_called(("schedule", node)) || was_called(("undrain", node))))
        }
    };
    require!("Booked", has_cause, "{event:?} has no cause");
    Ok(())
}

pub(super) fn admits(booking: &pb::Booking, tenant: &String, user: &String) -> bool {
    let is_named = *user == booking.user || booking.users.contains(user);
    !booking.drain && *tenant == booking.tenant && (booking.whole_tenant || is_named)
}

/// For a stock of which an allocation has just got more.
fn may_take(event: &pb::Event, held: &pb::Allocation, stock: &Stock, room: &Room) -> Verdict {
    let at = room.trespass(held, stock);
    require!("Booked", at.is_none(), "{event:?} takes {stock:?}, which is booked at {at:?}");
    let name = &room.holders.0[&held.id].booking;
    if name.is_empty() {
        return Ok(());
    }
    let booking = &room.books.bookings[name];
    let is_on_its_nodes =
        stock.node().is_none_or(|node| booking.placements.iter().any(|it| it.node == *node));
    if event.r#type() == EventType::Granted {
        let ends = held.walltime_ms.map_or(Ms::MAX, |it| room.moment.unix_ms + it);
        let is_within =
            is_on_its_nodes && room.moment.unix_ms < until(booking) && ends <= until(booking) + DRIFT;
        require!(
            "Booked",
            is_within && admits(booking, &held.tenant, &held.user),
            "{event:?} is not of {booking:?}"
        );
    }
    // Members may take memory and pools that are not booked, and share a card out. The booking may also have moved away.
    let most = match (stock, room.books.booked[name].get(stock)) {
        (Stock::Gpu(..), None) if is_on_its_nodes => 0,
        (Stock::Slots(..), _) | (_, None) => i64::MAX,
        (_, Some(&booked)) => booked,
    };
    let all = room.holders.held_within(name, stock);
    require!("Booked", all <= most, "with {event:?}, the members of {booking:?} hold {all} of {stock:?}");
    Ok(())
}

/// The booking for which an allocation was revoked.
pub(super) fn preempted_for(held: &pb::Allocation) -> Option<&str> {
    held.revoke_reason.strip_prefix("preempted for the booking ")
}

/// Work that is not preemptible gives way only if, by the wall clock, it was to be over when the booking starts.
fn may_preempt(event: &pb::Event, held: &pb::Allocation, room: &Room) -> Verdict {
    let name = preempted_for(held);
    let is_preempted = match event.r#type() {
        EventType::Revoked => name.is_some(),
        _ => event.end_reason() == pb::EndReason::Preempted && !held.revoked,
    };
    let was_to_end = held.walltime_ms.map_or(Ms::MAX, |it| held.granted_unix_ms + it + held.notice_ms);
    let is_entitled = |it: &pb::Booking| {
        let is_late =
            !it.drain && !it.warning.is_empty() && was_to_end <= it.from_unix_ms.max(room.moment.unix_ms);
        name.is_none_or(|name| name == it.name) && (held.preemptible || held.borrowed || is_late)
    };
    let has_cause = !is_preempted || room.books.bookings.values().any(is_entitled);
    require!("Leased", has_cause, "no booking is entitled to {event:?}");
    Ok(())
}
