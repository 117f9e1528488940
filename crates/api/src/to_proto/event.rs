//! Events.

use allotment_ledger::{AllocationChange, BookingChange, Change, Event, NodeChange, Totals};

use super::grant::is_new;
use super::{int, string};
use crate::field::event;
use crate::pb::{self, EventType, event::Subject};
use crate::{Fields, FromInternal, IntoProto};

pub fn event_type(change: &Change) -> EventType {
    match change {
        Change::Allocation(AllocationChange::Granted, _) => EventType::Granted,
        Change::Allocation(AllocationChange::Ended(_), _) => EventType::Ended,
        Change::Allocation(AllocationChange::Revoked, _) => EventType::Revoked,
        Change::Allocation(AllocationChange::LeaseExtended, _) => EventType::LeaseExtended,
        Change::Allocation(AllocationChange::Alerted, _) => EventType::Alerted,
        Change::Allocation(AllocationChange::Resized, _) => EventType::Resized,
        Change::Judged(..) => EventType::Judged,
        Change::Allocation(AllocationChange::Collected, _) => EventType::Collected,
        Change::Queued(_) => EventType::Queued,
        Change::Dequeued(..) => EventType::Dequeued,
        Change::Quota(_, Some(_)) => EventType::QuotaSet,
        Change::Quota(_, None) => EventType::QuotaRemoved,
        Change::Used(..) => EventType::UsageRecorded,
        Change::Node(NodeChange::Joined, _) => EventType::NodeJoined,
        Change::Node(NodeChange::Updated, _) => EventType::NodeUpdated,
        Change::Node(NodeChange::Rebooted, _) => EventType::NodeRebooted,
        Change::Node(NodeChange::Ready, _) => EventType::NodeReady,
        Change::Node(NodeChange::Suspect, _) => EventType::NodeSuspect,
        Change::Node(NodeChange::Lost, _) => EventType::NodeLost,
        Change::Node(NodeChange::Drained, _) => EventType::NodeDrained,
        Change::Node(NodeChange::Undrained, _) => EventType::NodeUndrained,
        Change::Node(NodeChange::Removed, _) => EventType::NodeRemoved,
        Change::Booking(BookingChange::Booked, _) => EventType::Booked,
        Change::Booking(BookingChange::Started, _) => EventType::BookingStarted,
        Change::Booking(BookingChange::Moved, _) => EventType::BookingMoved,
        Change::Booking(BookingChange::Warned, _) => EventType::BookingWarned,
        Change::Booking(BookingChange::Ended(_), _) => EventType::BookingEnded,
        Change::Job(event) => super::job::event_type(&event.change),
        Change::PoolSet(..) => EventType::PoolSet,
        Change::PoolRemoved(..) => EventType::PoolRemoved,
        Change::MassSilence(true) => EventType::MassSilenceBegan,
        Change::MassSilence(false) => EventType::MassSilenceEnded,
    }
}

fn end_reason(change: &Change) -> pb::EndReason {
    match *change {
        Change::Allocation(AllocationChange::Ended(reason), _) => reason.into_proto(),
        _ => pb::EndReason::Unspecified,
    }
}

fn actor(event: &Event) -> &str {
    if event.actor.is_empty() { "broker" } else { &event.actor }
}

impl Fields {
    /// The fields of an `Event`. Most are a plain grant or its ending, and those are written with nothing built first.
    pub fn event(&mut self, event: &Event) {
        match &event.change {
            Change::Allocation(_, allocation) if is_new(allocation) => {
                self.number(event::SEQ, event.seq);
                self.number(event::TYPE, event_type(&event.change) as u64);
                self.number(event::UNIX_MS, event.unix_ms as u64);
                self.nested(event::ALLOCATION, |fields| fields.grant(allocation));
                self.number(event::END_REASON, end_reason(&event.change) as u64);
                self.text(event::ACTOR, actor(event));
            }
            _ => self.all_of(&pb::Event::from_internal(event)),
        }
    }
}

impl FromInternal<&Event> for pb::Event {
    fn from_internal(event: &Event) -> Self {
        let subject = match &event.change {
            Change::Allocation(_, allocation) => Some(Subject::Allocation(allocation.as_ref().into_proto())),
            Change::Judged(at, allocation) => Some(Subject::Judgement(pb::Judgement {
                allocation_id: allocation.id.to_string(),
                verdict: allocation
                    .details
                    .rules
                    .get(usize::from(*at))
                    .map(|rule| (&rule.verdict).into_proto()),
            })),
            Change::Node(_, record) => Some(Subject::Node(record.as_ref().into_proto())),
            Change::PoolSet(name, capacity) | Change::PoolRemoved(name, capacity) => {
                Some(Subject::Pool(pb::Pool {
                    name: string(name),
                    capacity: int(capacity.0),
                    ..pb::Pool::default()
                }))
            }
            Change::MassSilence(_) => None,
            Change::Job(event) => Some(Subject::Job(event.as_ref().into_proto())),
            Change::Booking(_, booking) => Some(Subject::Booking(booking.as_ref().into_proto())),
            Change::Queued(waiting) | Change::Dequeued(_, waiting) => {
                Some(Subject::Waiting(waiting.as_ref().into_proto()))
            }
            Change::Quota(tenant, quota) => Some(Subject::Tenant(super::quota_of(tenant, quota.as_deref()))),
            Change::Used(tenant, used) => Some(Subject::Usage(pb::UsageRecord {
                user: string(&used.user),
                ..(&**tenant, Totals { used: used.hours, ..Totals::default() }).into_proto()
            })),
        };
        Self {
            seq: event.seq,
            r#type: event_type(&event.change).into(),
            unix_ms: event.unix_ms,
            subject,
            end_reason: end_reason(&event.change).into(),
            dequeue_reason: if let Change::Dequeued(why, _) = event.change {
                pb::DequeueReason::from_internal(why).into()
            } else {
                0
            },
            booking_end: match event.change {
                Change::Booking(BookingChange::Ended(why), _) => pb::BookingEnd::from_internal(why).into(),
                _ => 0,
            },
            actor: actor(event).to_owned(),
        }
    }
}
