//! How a request enters the queue, and how it leaves other than by a grant.

mod follow;
mod listing;
mod pass;
mod reserve;

use std::sync::Arc;

use allotment_resources::{Name, ResourceRequest};
pub use listing::{Listed, Listing, QueueSnapshot};

use super::TIMERS_PER_TICK;
use crate::planner::Miss;
use crate::schedule::QueuePosition;
use crate::{
    AllocationId, Change, Decision, DequeueReason, EndReason, Error, Excess, Ledger, Rejection, RequestKey,
    Time, Wait, Waiting, WaitingId,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cancelled {
    Now,
    /// It had left, or its allocation has ended.
    Already,
    /// Its grant has been collected, so work may be running.
    TooLate(AllocationId),
}

impl Ledger {
    /// `miss` is why it could not start just now.
    pub(in crate::commands) fn enqueue(
        &mut self,
        request: ResourceRequest,
        key: RequestKey,
        wait: Wait,
        miss: Option<Miss>,
    ) -> Result<Decision, Error> {
        if self.state.waitlist().len() as u64 >= self.settings.max_waiting {
            return Err(Error::TooManyWaiting(self.settings.max_waiting));
        }
        let most = self.state.tenants().quota(&request.tenant).and_then(|quota| quota.max_waiting);
        if let Some(most) = most.filter(|&most| self.state.waitlist().count_of(&request.tenant) >= most) {
            return Ok(Decision::Rejected(
                self.planner().over_quota(&request, vec![Excess::Waiting { most }]),
            ));
        }
        let id = WaitingId(AllocationId::new(self.id(), self.seq() + 1));
        let waiting = Waiting {
            id,
            request,
            key,
            wait,
            queued_at: self.state.now(),
            queued_unix_ms: self.unix_ms,
            actor: self.actor.clone(),
        };
        self.emit(Change::Queued(Arc::new(waiting)));
        if let Some(Miss::Searched(resume_at)) = miss {
            self.schedule.note_misfit(QueuePosition::Waiting(id.number()), resume_at);
        }
        // It may rank before those that it could not pass as a newcomer.
        Ok(match self.collect(id)? {
            Decision::Repeated(allocation, _) => Decision::Granted(allocation),
            other => other,
        })
    }

    /// Says how a request stands. That shows its client to be there, and hands a grant over.
    pub fn collect(&mut self, id: WaitingId) -> Result<Decision, Error> {
        self.settle();
        if let Some(granted) = self.granted_to(id).map(|allocation| allocation.id) {
            return Ok(self.repeat(granted, false));
        }
        let Some((waiting, dequeue_reason)) = self.waiting(id) else {
            let was_cancelled = self.state.waitlist().was_cancelled(id);
            return Err(if was_cancelled {
                Error::Cancelled(id)
            } else {
                Error::NotWaiting(id.to_string().into())
            });
        };
        let waiting = waiting.clone();
        match dequeue_reason {
            None => {
                *self.schedule.timers.value_mut(id.number()).expect("each has a timer") = self.state.now();
                Ok(self.still_waits(waiting))
            }
            Some(DequeueReason::Cancelled) => Err(Error::Cancelled(id)),
            Some(DequeueReason::Abandoned) => Err(Error::Abandoned(id)),
            Some(DequeueReason::BookingEnded) => {
                Err(Error::BookingEnded { id, booking: waiting.request.booking.clone() })
            }
            Some(DequeueReason::TimedOut) => {
                let why = self
                    .why_not(&waiting.request, QueuePosition::Last)
                    .unwrap_or_else(|| self.planner().not_now());
                Ok(Decision::Rejected(Box::new(Rejection { waited: waiting.wait.timeout, ..*why })))
            }
        }
    }

    /// `None` if it could start.
    fn why_not(&mut self, request: &ResourceRequest, place: QueuePosition) -> Option<Box<Rejection>> {
        let miss = self.admit(request, place, true).unwrap_or(Err(Miss::Room)).err()?;
        Some(self.planner().explain_miss(request, miss))
    }

    pub(in crate::commands) fn still_waits(&mut self, waiting: Arc<Waiting>) -> Decision {
        let why = self.why_not(&waiting.request, QueuePosition::Waiting(waiting.id.number()));
        Decision::Waiting(waiting, why)
    }

    /// Takes a request out of the queue. A grant that it has got and not collected is released.
    pub fn cancel(&mut self, id: WaitingId) -> Result<Cancelled, Error> {
        if let Some(waiting) = self.state.waitlist().get(id).cloned() {
            self.emit(Change::Dequeued(DequeueReason::Cancelled, waiting));
            return Ok(Cancelled::Now);
        }
        match self.granted_to(id) {
            Some(allocation) if !allocation.is_uncollected() => Ok(Cancelled::TooLate(allocation.id)),
            Some(allocation) => {
                self.end(allocation, EndReason::Cancelled);
                Ok(Cancelled::Now)
            }
            None if id.number() <= self.seq() && self.is_of_lineage(id.0) => Ok(Cancelled::Already),
            None => Err(Error::NotWaiting(id.to_string().into())),
        }
    }

    /// Sees to the bookings, ends the waits that have timed out or lost their client, and looks deep into the queue.
    /// `last_attended` tells of the clients who show that they are there without a call.
    pub fn tick_queue(&mut self, last_attended: impl Fn(u64) -> Option<Time>) {
        self.note_date();
        self.tick_bookings();
        for _ in 0..TIMERS_PER_TICK {
            let Some((number, heard)) = self.schedule.timers.due(self.state.now()) else { break };
            let waiting = self.schedule.entries[&number].waiting.clone();
            // A job needs no client.
            let attended = if waiting.request.job == 0 { last_attended(number) } else { Some(self.now()) };
            let heard = heard.max(attended.unwrap_or_default());
            let gone =
                (heard.max(self.leases.grace_from) + self.settings.wait_grace, DequeueReason::Abandoned);
            let over =
                waiting.wait.timeout.map(|timeout| (waiting.queued_at + timeout, DequeueReason::TimedOut));
            match over.filter(|over| over.0 <= gone.0).unwrap_or(gone) {
                (at, _) if !self.schedule.timers.is_due(at, self.state.now()) => {
                    self.schedule.timers.set(number, at, heard)
                }
                (_, why) => self.emit(Change::Dequeued(why, waiting)),
            }
        }
        self.review();
    }

    /// Emits what `act` does in another's name.
    pub fn on_behalf_of<T>(&mut self, actor: &Name, act: impl FnOnce(&mut Self) -> T) -> T {
        let caller = std::mem::replace(&mut self.actor, actor.clone());
        let result = act(self);
        self.actor = caller;
        result
    }
}
