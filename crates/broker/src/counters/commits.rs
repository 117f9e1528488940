//! What the writer has committed since the broker started.

use std::fmt;
use std::time::Duration;

use allotment_api::{FromInternal, event_type, pb};
use allotment_ledger::{AllocationChange, Change, Event, JobChange};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::page::Page;

/// From a sync on flash to the time at which a disk counts as hung.
const SECONDS: [f64; 14] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
/// Up to all that may be in flight. A commit with none stores the time, or a part of a snapshot.
const EVENTS: [f64; 10] = [0.0, 1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16_384.0, 65_536.0];
/// From a turn that comes at once to a week.
const WAITS: [f64; 12] =
    [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 10_800.0, 28_800.0, 86_400.0, 259_200.0, 604_800.0];
/// More than the highest number of an event type, an end reason or a dequeue reason in the API.
const KINDS: usize = 128;

pub(crate) struct Commits {
    seconds: Histogram,
    events: Histogram,
    waits: Histogram,
    totals: Mutex<Totals>,
}

#[derive(Clone)]
struct Totals {
    bytes: u64,
    /// By their numbers in the API.
    by_type: [u64; KINDS],
    by_end_reason: [u64; KINDS],
    by_dequeue_reason: [u64; KINDS],
    by_attempt_state: [u64; KINDS],
}

impl Default for Commits {
    fn default() -> Self {
        let totals = Mutex::new(Totals {
            bytes: 0,
            by_type: [0; KINDS],
            by_end_reason: [0; KINDS],
            by_dequeue_reason: [0; KINDS],
            by_attempt_state: [0; KINDS],
        });
        Self {
            seconds: Histogram::new(SECONDS),
            events: Histogram::new(EVENTS),
            waits: Histogram::new(WAITS),
            totals,
        }
    }
}

impl Commits {
    /// It takes its locks once for a commit, however many events that has, and one more for a grant from the queue.
    pub fn note(&self, events: &[Event], bytes: usize, took: Duration) {
        self.seconds.observe(took.as_secs_f64());
        self.events.observe(events.len() as f64);
        let mut totals = self.totals.lock();
        totals.bytes += bytes as u64;
        for Event { change, .. } in events {
            totals.by_type[event_type(change) as usize] += 1;
            match change {
                Change::Allocation(AllocationChange::Ended(reason), _) => {
                    totals.by_end_reason[pb::EndReason::from_internal(*reason) as usize] += 1;
                }
                Change::Allocation(AllocationChange::Granted, allocation) => {
                    if let Some(waited) = allocation.details.waited {
                        self.waits.observe(waited.queued_at.until(allocation.granted_at).as_secs_f64());
                    }
                }
                Change::Dequeued(why, _) => {
                    totals.by_dequeue_reason[pb::DequeueReason::from_internal(*why) as usize] += 1
                }
                Change::Job(job) => {
                    if let JobChange::AttemptEnded { attempt, .. } = &job.change {
                        totals.by_attempt_state
                            [pb::JobState::from_internal(attempt.ending.state) as usize] += 1;
                    }
                }
                _ => {}
            }
        }
    }

    pub(crate) fn write(&self, page: &mut Page) -> fmt::Result {
        let totals = self.totals.lock().clone();
        let types = named(&totals.by_type, "EVENT_TYPE_", pb::EventType::as_str_name);
        page.counters("allot_events", "type", "Events committed.", types)?;
        let reasons = named(&totals.by_end_reason, "END_REASON_", pb::EndReason::as_str_name);
        page.counters("allot_allocations_ended", "reason", "Allocations that have ended.", reasons)?;
        let dequeued = named(&totals.by_dequeue_reason, "DEQUEUE_REASON_", pb::DequeueReason::as_str_name);
        let help = "Requests that have left the queue without a grant.";
        page.counters("allot_dequeues", "reason", help, dequeued)?;
        let states = named(&totals.by_attempt_state, "JOB_STATE_", pb::JobState::as_str_name);
        let endings = states.filter(|(state, _)| state != "pending" && state != "running");
        page.counters("allot_attempts_ended", "state", "Attempts of jobs' tasks that have ended.", endings)?;
        page.metric("allot_queue_wait_seconds", "How long grants from the queue waited.", &self.waits)?;
        page.metric(
            "allot_journal_commit_seconds",
            "How long commits took, with their sync.",
            &self.seconds,
        )?;
        page.metric("allot_journal_commit_events", "How many events shared a commit.", &self.events)?;
        page.counter("allot_journal_event_bytes", "The size of the events, before packing.", totals.bytes)
    }
}

/// Every kind that the API knows, also at zero: a rate needs a series to be there before it first moves.
fn named<Kind: TryFrom<i32>>(
    counts: &[u64; KINDS],
    prefix: &str,
    name: fn(&Kind) -> &'static str,
) -> impl Iterator<Item = (String, u64)> {
    (0..).zip(counts).skip(1).filter_map(move |(number, &count)| {
        Some((name(&number.try_into().ok()?).strip_prefix(prefix)?.to_ascii_lowercase(), count))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_in_the_api_has_a_place() {
        let is_known = |number| {
            pb::EventType::try_from(number).is_ok()
                || pb::EndReason::try_from(number).is_ok()
                || pb::DequeueReason::try_from(number).is_ok()
        };
        assert_eq!((KINDS as i32..10_000).find(|&number| is_known(number)), None);
    }
}
