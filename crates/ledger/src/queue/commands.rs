//! How a request enters the queue, and how it leaves other than by a grant.

use std::sync::Arc;

use allotment_resources::{Name, ResourceRequest};

use super::{DequeueReason, Wait, Waiting, WaitingId};
use crate::admission::QueuePosition;
use crate::ledger::TIMERS_PER_TICK;
use crate::{Allocation, AllocationId, Change, Decision, EndReason, Error, Excess, Ledger, Rejection, Time};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cancelled {
    Now,
    /// It had left, or its allocation has ended.
    Already,
    /// Its grant has been collected, so work may be running.
    TooLate(AllocationId),
}

impl Ledger {
    /// Lets the policy learn of a user who is willing to wait.
    pub(crate) fn meet_user(&mut self, request: &ResourceRequest) {
        self.queue.habits.meet(request);
    }

    pub(crate) fn enqueue(&mut self, request: ResourceRequest, wait: Wait) -> Result<Decision, Error> {
        if self.queue.waiting.len() as u64 >= self.settings.max_waiting {
            return Err(Error::TooManyWaiting(self.settings.max_waiting));
        }
        let most = self.tenants.quota(&request.tenant).and_then(|quota| quota.max_waiting);
        if let Some(most) = most.filter(|&most| self.queue.count_of(&request.tenant) >= most) {
            return Ok(Decision::Rejected(self.over_quota(&request, vec![Excess::Waiting { most }])));
        }
        let (id, queue) = (WaitingId(AllocationId::new(self.id, self.seq + 1)), &mut self.queue);
        let (patience, still_waits) =
            (queue.pace.patience(self.settings.queue_patience), |number| queue.entries.contains_key(&number));
        let outlook =
            queue.habits.judge(&request, id.number(), patience, self.nodes.table.capacity, still_waits);
        let waiting = Waiting {
            id,
            request,
            wait,
            queued_at: self.now,
            queued_unix_ms: self.unix_ms,
            actor: self.actor.clone(),
            outlook,
        };
        self.emit(Change::Queued(Arc::new(waiting)));
        // It may rank before those that it could not pass as a newcomer.
        Ok(match self.collect(id)? {
            Decision::Repeated(allocation, _) => Decision::Granted(allocation),
            other => other,
        })
    }

    /// The allocation that a request got from the queue, while that is live.
    pub fn granted_to(&self, id: WaitingId) -> Option<&Arc<Allocation>> {
        let allocation = &self.allocations[*self.queue.granted.get(&id.number())?];
        allocation.details.waited.is_some_and(|waited| waited.id == id).then_some(allocation)
    }

    /// The request, while it waits and for a while after it has left without a grant.
    pub fn waiting(&self, id: WaitingId) -> Option<(&Arc<Waiting>, Option<DequeueReason>)> {
        let dequeued = || {
            self.queue
                .dequeued
                .iter()
                .find(|(waiting, _)| waiting.id == id)
                .map(|(waiting, why)| (waiting, Some(*why)))
        };
        self.queue.get(id).map(|waiting| (waiting, None)).or_else(dequeued)
    }

    /// Says how a request stands. That shows its client to be there, and hands a grant over.
    pub fn collect(&mut self, id: WaitingId) -> Result<Decision, Error> {
        self.settle();
        if let Some(granted) = self.granted_to(id).map(|allocation| allocation.id) {
            return Ok(self.repeat(granted, false));
        }
        let Some((waiting, dequeue_reason)) = self.waiting(id) else {
            let was_cancelled = self.queue.cancelled_grants.contains(&id);
            return Err(if was_cancelled {
                Error::Cancelled(id)
            } else {
                Error::NotWaiting(id.to_string().into())
            });
        };
        let waiting = waiting.clone();
        match dequeue_reason {
            None => {
                *self.queue.timers.value_mut(id.number()).expect("each has a timer") = self.now;
                Ok(self.still_waits(waiting))
            }
            Some(DequeueReason::Cancelled) => Err(Error::Cancelled(id)),
            Some(DequeueReason::Abandoned) => Err(Error::Abandoned(id)),
            Some(DequeueReason::TimedOut) => {
                let why =
                    self.why_not(&waiting.request, QueuePosition::Last).unwrap_or_else(|| self.not_now());
                Ok(Decision::Rejected(Box::new(Rejection { waited: waiting.wait.timeout, ..*why })))
            }
        }
    }

    pub(crate) fn still_waits(&mut self, waiting: Arc<Waiting>) -> Decision {
        let why = self.why_not(&waiting.request, QueuePosition::Waiting(waiting.id.number()));
        Decision::Waiting(waiting, why)
    }

    /// Takes a request out of the queue. A grant that it has got and not collected is added back.
    pub fn cancel(&mut self, id: WaitingId) -> Result<Cancelled, Error> {
        if let Some(waiting) = self.queue.get(id).cloned() {
            self.emit(Change::Dequeued(DequeueReason::Cancelled, waiting));
            return Ok(Cancelled::Now);
        }
        match self.granted_to(id).cloned() {
            Some(allocation) if !allocation.is_uncollected() => Ok(Cancelled::TooLate(allocation.id)),
            Some(allocation) => {
                self.end(allocation, EndReason::Cancelled);
                Ok(Cancelled::Now)
            }
            None if id.number() <= self.seq && self.is_of_lineage(id.0) => Ok(Cancelled::Already),
            None => Err(Error::NotWaiting(id.to_string().into())),
        }
    }

    /// Ends the waits that have timed out or lost their client, and looks deep into the queue.
    /// `last_attended` tells of the clients who show that they are there without a call.
    pub fn tick_queue(&mut self, last_attended: impl Fn(u64) -> Option<Time>) {
        self.note_date();
        for _ in 0..TIMERS_PER_TICK {
            let Some((number, heard)) = self.queue.timers.due(self.now) else { break };
            let (waiting, heard) = (
                self.queue.entries[&number].waiting.clone(),
                heard.max(last_attended(number).unwrap_or_default()),
            );
            let gone =
                (heard.max(self.leases.grace_from) + self.settings.wait_grace, DequeueReason::Abandoned);
            let over =
                waiting.wait.timeout.map(|timeout| (waiting.queued_at + timeout, DequeueReason::TimedOut));
            match over.filter(|over| over.0 <= gone.0).unwrap_or(gone) {
                (at, _) if !self.queue.timers.is_due(at, self.now) => {
                    self.queue.timers.set(number, at, heard)
                }
                (_, why) => self.emit(Change::Dequeued(why, waiting)),
            }
        }
        self.review();
    }

    /// Emits what `act` does in another's name.
    pub(super) fn on_behalf_of<T>(&mut self, actor: &Name, act: impl FnOnce(&mut Self) -> T) -> T {
        let caller = std::mem::replace(&mut self.actor, actor.clone());
        let result = act(self);
        self.actor = caller;
        result
    }
}
