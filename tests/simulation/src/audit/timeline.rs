//! When things were asked for, acknowledged and seen.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use allotment_api::pb::{
    self, RenewalStatus, event::Subject, request_resources_response::Result as Decision,
};

use super::require;
use crate::history::{Exchange, Outage};
use crate::{Answer, Call, History, Ms, Violation};

/// A kind of call or acknowledgement, and the id, key or name that it is about.
pub(super) type Topic<'a> = (&'static str, &'a str);

pub(super) struct Timeline<'a> {
    /// For each event, the earliest that it or a later one was seen, and decided.
    seen: Vec<Ms>,
    decided: Vec<Ms>,
    pub requests: HashMap<&'a str, &'a pb::RequestResourcesRequest>,
    pub bookings: HashMap<&'a str, &'a pb::BookRequest>,
    /// By name, and by the id of each job that came of one.
    pub submissions: HashMap<&'a str, &'a pb::SubmitRequest>,
    pub jobs: HashMap<u32, &'a pb::SubmitRequest>,
    /// What was ever asked of a job, or of its task.
    pub changes: HashSet<(u32, Option<u32>, pb::JobAction)>,
    pub first_sent: HashMap<Topic<'a>, Ms>,
    /// When each acknowledged call was sent, and answered.
    pub acknowledged: HashMap<Topic<'a>, Vec<(Ms, Ms)>>,
    pub outages: &'a [Outage],
}

impl<'a> Timeline<'a> {
    pub fn of(history: &'a History) -> Result<Self, Violation> {
        let last = history.last_seq();
        require!(
            "Gapless",
            history.events.len() as u64 == last,
            "some of the events up to {last} were never seen"
        );
        let earliest = |time: fn(&(Ms, pb::Event)) -> Ms| {
            let mut times: Vec<_> = history.events.values().map(time).collect();
            (1..times.len()).rev().for_each(|at| times[at - 1] = times[at - 1].min(times[at]));
            times
        };
        let mut timeline = Self {
            seen: earliest(|(seen, _)| *seen),
            decided: earliest(|(_, event)| event.unix_ms),
            requests: HashMap::new(),
            bookings: HashMap::new(),
            submissions: HashMap::new(),
            jobs: HashMap::new(),
            changes: HashSet::new(),
            first_sent: HashMap::new(),
            acknowledged: HashMap::new(),
            outages: &history.outages,
        };
        history.exchanges.iter().for_each(|exchange| timeline.note(exchange));
        for event in history.events() {
            if let Some(Subject::Job(job)) = &event.subject {
                timeline.jobs.extend(timeline.submissions.get(&*job.name).map(|&asked| (job.id, asked)));
            }
            // The broker itself drains a node on which a job's tasks cannot start.
            if let Some(Subject::Booking(drain)) = &event.subject
                && drain.drain_reason.starts_with("tasks of job")
            {
                let first =
                    timeline.first_sent.entry(("schedule", &drain.placements[0].node)).or_insert(Ms::MAX);
                *first = event.unix_ms.min(*first);
            }
        }
        Ok(timeline)
    }

    /// The states of which an answer may tell: none before an event that was seen before the call was sent.
    pub fn window(&self, sent: Ms, answered: Ms) -> RangeInclusive<u64> {
        self.seen.partition_point(|&seen| seen < sent) as u64
            ..=self.decided.partition_point(|&at| at <= answered) as u64
    }

    fn note(&mut self, Exchange { sent, call, answer }: &'a Exchange) {
        let topic: Topic = match call {
            Call::Ask(ask) => {
                let key = &ask.request.as_ref().expect("launchers set it").key;
                self.requests.insert(key, ask);
                ("ask", key)
            }
            Call::Book(book) => {
                self.bookings.insert(&book.request.as_ref().expect("launchers set it").key, book);
                ("book", &book.name)
            }
            Call::Submit(asked) => {
                self.submissions.insert(&asked.name, asked);
                return;
            }
            Call::ChangeJob(it) => {
                self.changes.insert((it.id, it.index, it.action()));
                return;
            }
            Call::Unbook(name) => ("unbook", name),
            Call::ScheduleDrain(drain) => ("schedule", &drain.node),
            Call::Drain { node, drained: false } => ("undrain", node),
            Call::Release(id) => ("release", id),
            Call::Cancel(id) => ("cancel", id),
            Call::Resize(resize) => ("resize", &resize.id),
            Call::Revoke { id, force } => (if *force { "force" } else { "revoke" }, id),
            _ => ("", ""),
        };
        self.first_sent.entry(topic).or_insert(*sent);
        let Some((answered, answer)) = answer else { return };
        let stands = |renewal: &pb::Renewal| renewal.status() == RenewalStatus::Renewed;
        let topic: Topic = match (call, answer) {
            (Call::Beat(node), Answer::Done) => ("beat", &node.name),
            (_, Answer::Renewed(renewal)) if stands(renewal) => ("lease", &renewal.id),
            (_, Answer::Decided(response)) => match &response.result {
                // It was preempted in the very turn that granted it, so its client has no lease.
                Some(Decision::Allocation(held)) if held.revoked && held.uncollected => return,
                Some(Decision::Allocation(held)) if response.renewal.as_ref().is_none_or(stands) => {
                    ("lease", &held.id)
                }
                Some(Decision::Waiting(request)) => ("place", &request.id),
                _ => return,
            },
            _ => return,
        };
        self.acknowledged.entry(topic).or_default().push((*sent, *answered));
    }
}
