//! Everything that can be done to a ledger, as data.

use std::{collections::BTreeMap, time::Duration};

use allotment_ledger::*;
use allotment_resources::{Count, Name, Verdict};

use crate::keyed::Keyed;

#[derive(Debug)]
pub enum Command {
    Request {
        request: Box<Keyed>,
        dry_run: bool,
    },
    Wait(Box<Keyed>, Wait),
    Collect(WaitingId),
    Cancel(WaitingId),
    SetQuota(Name, Quota),
    /// By tenant and user.
    Use(Name, Name, Hours),
    TickQueue,
    Book {
        booking: Box<Booking>,
        from: Option<i64>,
        length: Duration,
        dry_run: bool,
    },
    Unbook(Name),
    ScheduleDrain {
        node: Name,
        reason: Name,
        from: Option<i64>,
        length: Option<Duration>,
    },
    Resize(AllocationId, Box<Resize>),
    Release(AllocationId),
    /// The agent of `node` saw the holder's processes end.
    ProcessesEnded {
        id: AllocationId,
        node: Name,
    },
    Renew(AllocationId, Option<Duration>),
    Revoke {
        id: AllocationId,
        force: bool,
    },
    Judge {
        number: u64,
        rule: usize,
        verdict: Verdict,
    },
    SetIdle(AllocationId, bool),
    Report(NodeReport),
    /// Unchanged heartbeats, which the ledger learns of only when it asks.
    Beat(Vec<Name>),
    Leave(Name),
    Drain(Name),
    Undrain(Name),
    RemoveNode {
        name: Name,
        force: bool,
    },
    SetPool(Name, u64),
    RemovePool(Name),
    Advance {
        to: Time,
        unix_ms: i64,
    },
    Tick,
    /// The broker was paused, or could not commit.
    Resume,
    Snapshot,
    Restart {
        from_snapshot: bool,
    },
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Done,
    Decision(Decision),
    Booking(BookingDecision),
    Cancelled(Cancelled),
    Released(Released),
    Renewal(Renewal),
    Revocation(Revocation),
    Removed { ended: usize },
    Refused(Refusal),
    Failed(Error),
}

impl Command {
    pub fn perform(&self, ledger: &mut Ledger, liveness: &BTreeMap<Name, Time>) -> Answer {
        let reason = Name::from("maintenance");
        let answer = match self {
            Self::Request { request, dry_run } => {
                ledger.request(request, &request.request_key(), *dry_run).map(Answer::Decision)
            }
            Self::Wait(request, wait) => {
                ledger.request_or_wait(request, &request.request_key(), *wait).map(Answer::Decision)
            }
            Self::Collect(id) => ledger.collect(*id).map(Answer::Decision),
            Self::Cancel(id) => ledger.cancel(*id).map(Answer::Cancelled),
            Self::SetQuota(tenant, quota) => ledger.set_quota(tenant, quota.clone()).map(done),
            Self::Use(tenant, user, used) => {
                ledger.record_use(tenant, user, *used);
                Ok(Answer::Done)
            }
            Self::TickQueue => {
                let now = ledger.now();
                // A pass may leave work for the next, but must come to rest.
                let rests = (0..100).any(|_| {
                    ledger.tick_queue(|number| is_attended(number).then_some(now));
                    ledger.settle();
                    ledger.next_tick().is_none_or(|next| next > now)
                });
                assert!(rests);
                Ok(Answer::Done)
            }
            Self::Book { booking, from, length, dry_run } => {
                ledger.begin_booking(Booking::clone(booking), *from, *length).and_then(|mut search| {
                    let decision = (0..100).find_map(|_| ledger.book(&mut search, *dry_run).transpose());
                    decision.expect("a search ends").map(Answer::Booking)
                })
            }
            Self::Unbook(name) => ledger.unbook(name).map(done),
            Self::ScheduleDrain { node, reason, from, length } => {
                ledger.schedule_drain(node, reason, *from, *length).map(done)
            }
            Self::Resize(id, resize) => ledger.resize(*id, resize).map(Answer::Decision),
            Self::Release(id) => ledger.release(*id).map(Answer::Released),
            Self::Renew(id, ttl) => Ok(Answer::Renewal(ledger.renew(*id, *ttl))),
            Self::Revoke { id, force } => ledger.revoke(*id, &reason, *force).map(Answer::Revocation),
            Self::Report(report) => Ok(ledger.report(report.clone()).map_or_else(Answer::Refused, done)),
            Self::Drain(name) => ledger.drain(name, &reason).map(done),
            Self::Undrain(name) => ledger.undrain(name).map(done),
            Self::RemoveNode { name, force } => {
                ledger.remove_node(name, *force).map(|ended| Answer::Removed { ended })
            }
            Self::SetPool(name, capacity) => ledger.set_pool(name, Count(*capacity)).map(done),
            Self::RemovePool(name) => ledger.remove_pool(name).map(done),
            Self::ProcessesEnded { id, node } => {
                ledger.seen_to_end(*id, false, |name| name == node).map(|reason| ledger.finish(*id, reason));
                Ok(Answer::Done)
            }
            Self::Judge { number, rule, verdict } => {
                ledger.judge(*number, *rule, verdict.clone());
                Ok(Answer::Done)
            }
            Self::SetIdle(id, idle) => {
                ledger.set_idle(*id, *idle);
                Ok(Answer::Done)
            }
            Self::Leave(name) => {
                ledger.leave(name);
                Ok(Answer::Done)
            }
            Self::Advance { to, unix_ms } => {
                ledger.advance(*to, *unix_ms);
                Ok(Answer::Done)
            }
            Self::Tick => {
                // Twice, as one does a bounded amount. What is due for the queue is left to `TickQueue`.
                (0..2).for_each(|_| ledger.tick(|name| liveness.get(name).copied()));
                Ok(Answer::Done)
            }
            Self::Resume | Self::Restart { .. } => {
                ledger.resume();
                Ok(Answer::Done)
            }
            Self::Beat(_) | Self::Snapshot => Ok(Answer::Done),
        };
        answer.unwrap_or_else(Answer::Failed)
    }
}

/// Whether the client of this waiting request keeps a stream open. The others are there only when they call.
pub fn is_attended(number: u64) -> bool {
    !number.is_multiple_of(4)
}

fn done<T>(_: T) -> Answer {
    Answer::Done
}
