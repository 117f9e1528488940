//! Whether each event had a cause, and came no sooner than was promised.

use allotment_api::pb::{self, DequeueReason, EndReason, EventType, event::Subject};

use super::booked::preempted_for;
use super::books::Shape;
use super::timeline::{Timeline, Topic};
use super::{Verdict, require};
use crate::{Ms, Rules};

/// For the rounding of two clocks.
pub(super) const ROUNDING: Ms = 10;
/// A heartbeat is stamped with the time of the broker's last turn, which is at most a pause ago.
const BEAT_SLACK: Ms = 500;

pub(super) fn kind(event: &pb::Event) -> String {
    match (event.r#type(), &event.subject) {
        (EventType::Ended, _) => format!("ended {:?}", event.end_reason()),
        (EventType::Dequeued, _) => format!("dequeued {:?}", event.dequeue_reason()),
        (EventType::BookingEnded, Some(Subject::Booking(it))) => {
            format!("{} ended {:?}", if it.drain { "drain" } else { "booking" }, event.booking_end())
        }
        (kind, Some(Subject::Booking(it))) if it.drain => format!("drain {kind:?}"),
        (EventType::Revoked, Some(Subject::Allocation(it))) if preempted_for(it).is_some() => {
            if it.preemptible || it.borrowed { "preempted for a booking" } else { "revoked as overdue" }
                .into()
        }
        (EventType::Revoked, Some(Subject::Allocation(it))) if it.revoke_reason.contains("preempted") => {
            "preempted".into()
        }
        (EventType::Granted, Some(Subject::Allocation(it))) => {
            let is_fraction = it.placements[0].gpus.iter().any(|card| card.millis < 1000);
            let traits = [
                ("out of a booking", !it.booking.is_empty()),
                ("borrowed", it.borrowed),
                ("waited", it.uncollected),
                ("gang", it.placements.len() > 1),
                ("fraction", is_fraction),
            ];
            format!("granted {}", traits.into_iter().find(|(_, has)| *has).map_or("plain", |(name, _)| name))
        }
        (other, _) => format!("{other:?}"),
    }
}

impl Timeline<'_> {
    pub fn justify(&self, event: &pb::Event, rules: &Rules) -> Verdict {
        match (event.r#type(), &event.subject) {
            (EventType::Granted, Some(Subject::Allocation(held))) => self.is_as_asked(held),
            // The broker itself ends what it has asked for on a job's behalf.
            (EventType::Ended, Some(Subject::Allocation(held))) if held.job_id != 0 => {
                match event.end_reason() {
                    EndReason::LeaseExpired => self.had_grace(event, held.ttl_ms.unwrap_or(Ms::MAX)),
                    _ => Ok(()),
                }
            }
            (EventType::Dequeued, Some(Subject::Waiting(request))) if request.job_id != 0 => Ok(()),
            (EventType::Ended, Some(Subject::Allocation(held))) => self.may_end(event, held, rules),
            (EventType::Resized, Some(Subject::Allocation(held))) => {
                self.was_called(event, ("resize", &held.id), 0)
            }
            (EventType::Revoked, Some(Subject::Allocation(held)))
                if !held.preemptible && !held.borrowed && preempted_for(held).is_none() =>
            {
                self.was_called(event, ("revoke", &held.id), 0)
            }
            (EventType::Dequeued, Some(Subject::Waiting(request))) => match event.dequeue_reason() {
                DequeueReason::Cancelled => self.was_called(event, ("cancel", &request.id), 0),
                DequeueReason::BookingEnded => Ok(()),
                DequeueReason::TimedOut => {
                    let timeout = request.wait.and_then(|wait| wait.timeout_ms).unwrap_or(Ms::MAX);
                    self.was_called(event, ("ask", &request.key), timeout)
                }
                _ => self.has_run_out(event, ("place", &request.id), rules.wait_grace),
            },
            (EventType::NodeSuspect, Some(Subject::Node(node))) => {
                let beats = self.acknowledged.get(&("beat", &*node.name)).into_iter().flatten();
                let heard =
                    beats.filter(|(_, answered)| *answered < event.unix_ms).map(|(sent, _)| *sent).max();
                let is_silent =
                    heard.is_none_or(|heard| event.unix_ms + BEAT_SLACK >= heard + rules.suspect_after);
                require!("Calm", is_silent, "{event:?} is of a node that was heard at {heard:?}");
                self.had_grace(event, rules.suspect_after)
            }
            _ => Ok(()),
        }
    }

    fn is_as_asked(&self, held: &pb::Allocation) -> Verdict {
        let request = self.requests.get(&*held.key).and_then(|ask| ask.request.as_ref());
        let request = request.or_else(|| self.jobs.get(&held.job_id)?.request.as_ref());
        let is_whole = request.is_some_and(|request| {
            // A booking's end may cut it.
            let is_cut =
                !held.booking.is_empty() && held.walltime_ms <= request.walltime_ms.or(Some(Ms::MAX));
            Shape::of(request).is_met_by(&held.placements)
                && (&held.pools, held.ttl_ms, &held.booking)
                    == (&request.pools, request.ttl_ms, &request.booking)
                && (&held.tenant, &held.user) == (&request.tenant, &request.user)
                && (held.walltime_ms == request.walltime_ms || is_cut)
        });
        require!("Atomic", is_whole, "{held:?} is not what {request:?} asks for");
        Ok(())
    }

    fn may_end(&self, event: &pb::Event, held: &pb::Allocation, rules: &Rules) -> Verdict {
        let with_notice = |period: Option<Ms>| period.map_or(Ms::MAX, |period| period + held.notice_ms);
        let lease = ("lease", &*held.id);
        match event.end_reason() {
            EndReason::Released => self.was_called(event, ("release", &held.id), 0),
            EndReason::Forced => self.was_called(event, ("force", &held.id), 0),
            // A booking ends at once a grant that no client has, also if it was revoked before.
            reason @ (EndReason::Revoked | EndReason::Preempted)
                if reason == EndReason::Revoked || !held.uncollected =>
            {
                require!("Leased", held.revoked, "{event:?} is of a grant that was not revoked");
                self.was_called(event, ("release", &held.id), 0)
            }
            // Its holder may release it during the notice.
            EndReason::WalltimeOver => {
                let notice = self.was_called(event, ("release", &held.id), 0).map_or(held.notice_ms, |()| 0);
                self.was_called(event, ("ask", &held.key), held.walltime_ms.map_or(Ms::MAX, |it| it + notice))
            }
            EndReason::LeaseExpired => {
                self.was_called(event, ("ask", &held.key), with_notice(held.ttl_ms))?;
                self.has_run_out(event, lease, with_notice(held.ttl_ms))
            }
            reason => {
                require!(
                    "Leased",
                    !self.acknowledged.contains_key(&lease),
                    "{event:?} is of a grant that a client had"
                );
                match reason {
                    EndReason::NotCollected => self.had_grace(event, rules.wait_grace),
                    EndReason::Preempted => Ok(()),
                    _ => self.was_called(event, ("cancel", &held.waiting_id), 0),
                }
            }
        }
    }

    /// At least `period` before.
    fn was_called(&self, event: &pb::Event, topic: Topic, period: Ms) -> Verdict {
        let sent = self.first_sent.get(&topic);
        let is_due = sent.is_some_and(|sent| event.unix_ms + ROUNDING - sent >= period);
        require!(
            "Leased",
            is_due,
            "{topic:?} was sent at {sent:?}, which is not {period} ms before {event:?}"
        );
        Ok(())
    }

    /// Every acknowledgement counts, also one that came after the event.
    fn has_run_out(&self, event: &pb::Event, topic: Topic, period: Ms) -> Verdict {
        let renewed = self.acknowledged.get(&topic).into_iter().flatten().map(|(sent, _)| *sent).max();
        let is_over = renewed.is_none_or(|sent| event.unix_ms + ROUNDING - sent >= period);
        require!(
            "Leased",
            is_over,
            "{topic:?} was renewed at {renewed:?} for {period} ms, and then came {event:?}"
        );
        self.had_grace(event, period)
    }

    fn had_grace(&self, event: &pb::Event, period: Ms) -> Verdict {
        let resumed = self.outages.iter().filter(|it| it.after < event.unix_ms).map(|it| it.resumed).max();
        let is_over = resumed.is_none_or(|resumed| event.unix_ms + ROUNDING - resumed >= period);
        require!(
            "Calm",
            is_over,
            "the broker resumed at {resumed:?}, which is not {period} ms before {event:?}"
        );
        Ok(())
    }
}
