//! All that clients and watchers saw, in the API's own messages.

use std::collections::BTreeMap;

use allotment_api::pb;

use crate::Violation;

/// A moment, on the clock that stamps events.
pub type Ms = i64;

#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    Ask(Box<pb::RequestResourcesRequest>),
    Collect(String),
    Cancel(String),
    Release(String),
    Renew(String),
    Resize(Box<pb::ResizeRequest>),
    Revoke {
        id: String,
        force: bool,
    },
    Drain {
        node: String,
        drained: bool,
    },
    SetPool(pb::SetPoolRequest),
    SetQuota(Box<pb::SetQuotaRequest>),
    Book(Box<pb::BookRequest>),
    Unbook(String),
    ScheduleDrain(pb::ScheduleDrainRequest),
    Usage {
        by_user: bool,
    },
    Beat(Box<pb::NodeCapacity>),
    List,
    Submit(Box<pb::SubmitRequest>),
    ChangeJob(pb::ChangeJobRequest),
    GetJob(u32),
    /// Also those that have ended.
    ListJobs,
}

impl Call {
    pub(crate) fn is_about_jobs(&self) -> bool {
        matches!(self, Self::Submit(_) | Self::ChangeJob(_) | Self::GetJob(_) | Self::ListJobs)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Decided(Box<pb::RequestResourcesResponse>),
    Renewed(pb::Renewal),
    Resized(Box<pb::ResizeResponse>),
    /// The whole ledger, as one part.
    Listed(Box<pb::SnapshotPart>),
    /// Also for a scheduled drain.
    Booked(Box<pb::BookResponse>),
    /// Over all days. Beside the records that were asked for, it may have the other kind as of the same moment.
    Usage(Vec<pb::UsageRecord>),
    /// Only `GetJob` gives its tasks.
    Job(Box<pb::Job>, Vec<pb::Task>),
    Jobs(Vec<pb::Job>),
    /// A job is not taken, since it could never run.
    NeverFits,
    Done,
    Refused(pb::ErrorReason),
}

impl Answer {
    pub fn of_drain(drain: pb::Booking) -> Self {
        let result = Some(pb::book_response::Result::Booking(drain));
        Self::Booked(Box::new(pb::BookResponse { result, repeated: false }))
    }
}

/// One attempt at a call. Without an answer, it may have taken effect at any later time.
#[derive(Debug)]
pub(crate) struct Exchange {
    pub sent: Ms,
    pub call: Call,
    pub answer: Option<(Ms, Answer)>,
}

/// A task's command, as its node saw it.
#[derive(Debug, Clone)]
pub struct Run {
    pub allocation_id: String,
    pub node: String,
    pub user: String,
    pub job: u32,
    pub index: u32,
    pub attempt: u32,
    /// From its command, and from its environment.
    pub secrets: [String; 2],
    pub started: Ms,
    pub last_alive: Ms,
    /// If it came to its own end.
    pub exit_code: Option<i32>,
    /// Otherwise the command gave its exit code itself, and may have been stopped before it could exit.
    pub is_exact: bool,
}

/// The broker's settings that the promises speak of.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub suspect_after: Ms,
    pub wait_grace: Ms,
    /// How long a broker that serves may take to start, end, move or warn of a booking.
    pub review_within: Ms,
    pub max_allocations: usize,
    pub max_waiting: usize,
}

/// Whatever expires `after` the broker was interrupted has had a whole period since it `resumed`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outage {
    pub after: Ms,
    pub resumed: Ms,
}

#[derive(Debug, Default)]
pub struct History {
    pub(crate) exchanges: Vec<Exchange>,
    /// Each with the moment at which it was first seen.
    pub(crate) events: BTreeMap<u64, (Ms, pb::Event)>,
    /// The broker's own stamps of events, where `events` has the true time in their place.
    pub(crate) wall_clock: BTreeMap<u64, Ms>,
    pub(crate) outages: Vec<Outage>,
    pub runs: Vec<Run>,
    pub(crate) violations: Vec<Violation>,
}

impl History {
    /// Gives the number by which to answer it.
    pub fn send(&mut self, now: Ms, call: Call) -> usize {
        self.exchanges.push(Exchange { sent: now, call, answer: None });
        self.exchanges.len() - 1
    }

    pub fn answer(&mut self, exchange: usize, now: Ms, answer: Answer) {
        self.exchanges[exchange].answer.get_or_insert((now, answer));
    }

    /// `cursor` is the number that this watcher expects.
    pub fn see(&mut self, cursor: &mut u64, now: Ms, event: pb::Event) {
        let expected = std::mem::replace(cursor, event.seq + 1);
        if event.seq != expected {
            self.blame("Gapless", format!("a watcher got event {} in place of {expected}", event.seq));
        }
        let (_, first) = self.events.entry(event.seq).or_insert_with(|| (now, event.clone()));
        if *first != event {
            let what = format!("an event was seen as {first:?}, and then as {event:?}");
            self.blame("Durable", what);
        }
    }

    pub fn note_outage(&mut self, after: Ms, resumed: Ms) {
        self.outages.push(Outage { after, resumed });
    }

    pub fn blame(&mut self, promise: &'static str, what: String) {
        self.violations.push(Violation { promise, what });
    }

    pub fn events(&self) -> impl DoubleEndedIterator<Item = &pb::Event> {
        self.events.values().map(|(_, event)| event)
    }

    pub fn last_seq(&self) -> u64 {
        self.events().next_back().map_or(0, |event| event.seq)
    }
}
