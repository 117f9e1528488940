//! Jobs: a launcher that lives inside the broker.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! The [`Dispatcher`] asks the ledger for resources as any launcher would, and has it store what becomes of each task.
//! It does no I/O and reads no clock, and stores nothing itself. A new leader builds it from the ledger's state, and
//! loses only its timers and the keys of the last changes.
//!
//! | Module | Its job |
//! |---|---|
//! | `commands` | What users ask: submit, cancel, hold and retry |
//! | `readiness` | Whether a job or a task may start |
//! | `queueing` | Keeps a few requests in the ledger's queue for the tasks that may |
//! | `attempts` | Starts an attempt in each grant, and ends it when its nodes are clear |
//! | `nodes` | What each agent is told, and what it reports |
//! | `black_holes` | Keeps a job from a node that fails its every task |
//! | `history` | Forgets the oldest ended jobs |

mod attempts;
mod black_holes;
mod commands;
mod history;
mod nodes;
mod queueing;
mod readiness;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use allotment_ledger::{
    Allocation, AllocationChange, Change, DependencyKind, DequeueReason, EndReason, Job, JobChange, JobId,
    JobSpec, JobState, Ledger, Time, Waiting, WaitingId,
};
use allotment_resources::Name;
use black_holes::Streaks;
pub use commands::{Action, Signal, Submitted};
use foldhash::HashMap;
use history::WorkBytes;
use nodes::Nodes;
pub use nodes::{Order, SessionId, Stop};
use queueing::ShapeQueue;
pub use readiness::{Obstacle, demand, obstacle, skipped_for};
use smallvec::SmallVec;

/// Jobs looked at, and requests made, in one turn: about a millisecond's work. The rest is left to ticks.
const STEPS_PER_TURN: usize = 256;
/// They start one task. A submitter does not wait while an array fills the cluster.
const STEPS_AT_SUBMISSION: usize = 4;

#[derive(Default)]
pub struct Dispatcher {
    /// The last event that it has followed.
    seen: u64,
    /// How many jobs have been submitted in this turn.
    submitted: usize,
    news: VecDeque<News>,
    /// The jobs that have not ended.
    active: HashMap<JobId, Active>,
    to_review: BTreeSet<JobId>,
    /// By the shape of their jobs.
    lines: HashMap<u64, ShapeQueue>,
    to_feed: BTreeSet<u64>,
    /// Jobs to review at a time of day.
    begin_times: BTreeSet<(i64, JobId)>,
    /// Jobs to review when they have waited for their timeout.
    timeouts: BTreeSet<(Time, JobId)>,
    /// Lines to feed after a rest, which a step of the wall clock must not lengthen.
    resting: VecDeque<(Time, u64)>,
    /// Of each job, the active ones that depend on it, each after whether it does so task by task.
    dependents: HashMap<JobId, BTreeSet<(bool, JobId)>>,
    /// Of the remembered jobs, by tenant, user and key.
    keys: HashMap<[Name; 3], JobId>,
    work_bytes: WorkBytes,
    /// The ended jobs, by when.
    history: BTreeSet<(i64, JobId)>,
    /// When the client of each interactive job was last heard.
    client_heard_at: std::collections::BTreeMap<JobId, Time>,
    /// The live attempts whose allocation has ended.
    without_allocation: BTreeSet<u64>,
    /// The key of each job's last retry or signal.
    last_keys: HashMap<JobId, u64>,
    nodes: Nodes,
}

/// What the ledger has done, and must be answered in the same turn.
enum News {
    Granted(Arc<Allocation>),
    Ended(Arc<Allocation>, EndReason),
    Dequeued(Arc<Waiting>, DequeueReason, Name),
}

#[derive(Default)]
struct Active {
    shape: u64,
    /// How many of its dependencies are met, from the first.
    met: usize,
    /// The position from which its tasks have yet to be looked at.
    next: u32,
    /// The indexes before that which need another look.
    recheck: BTreeSet<u32>,
    /// The indexes of a few tasks that may start.
    ready: BTreeSet<u32>,
    /// Its requests in the ledger's queue.
    waiting: SmallVec<[WaitingId; 2]>,
    /// Its entry in `timeouts`. The ledger cannot time a job that stands behind others of its line.
    times_out_at: Option<Time>,
    /// The numbers of its live attempts' allocations, and of those that are yet to be told that it is cancelled.
    live: BTreeSet<u64>,
    to_stop: Vec<u64>,
    streaks: Option<Box<Streaks>>,
}

impl Active {
    fn look_at_all_again(&mut self) {
        (self.met, self.next) = (0, 0);
        self.recheck.clear();
        self.ready.clear();
    }
}

impl Dispatcher {
    /// For a broker that begins to lead. Each interactive job's client gets a whole grace.
    pub fn new(ledger: &Ledger) -> Self {
        let mut dispatcher = Self { seen: ledger.seq(), ..Self::default() };
        for job in ledger.jobs().after(0) {
            dispatcher.remember(&job.spec);
            match job.ended_unix_ms {
                Some(at) => _ = dispatcher.history.insert((at, job.id())),
                None => dispatcher.activate(job, ledger.now()),
            }
        }
        for waiting in ledger.view().waiting_after(0) {
            dispatcher.note_queued(waiting);
        }
        for live in ledger.jobs().attempts() {
            let (number, active) = (live.allocation.number, dispatcher.active.entry(live.job).or_default());
            active.live.insert(number);
            active.to_stop.push(number);
            dispatcher.nodes.occupy(live.allocation, live.hosts.iter().map(|host| &host.node));
            if ledger.allocation(live.allocation).is_none() {
                dispatcher.without_allocation.insert(number);
            }
        }
        dispatcher
    }

    /// Settles the ledger's queue, and answers what the ledger has done since the last call. Call it before the events
    /// are taken.
    #[inline]
    pub fn settle(&mut self, ledger: &mut Ledger) {
        ledger.settle();
        if self.active.is_empty() && self.nodes.is_idle() {
            self.seen = ledger.seq();
        } else {
            self.work(ledger);
        }
    }

    fn work(&mut self, ledger: &mut Ledger) {
        let mut steps = match std::mem::take(&mut self.submitted) {
            0 => STEPS_PER_TURN,
            jobs => STEPS_PER_TURN.min(jobs * STEPS_AT_SUBMISSION),
        };
        loop {
            self.follow(ledger);
            if let Some(news) = self.news.pop_front() {
                match news {
                    News::Granted(allocation) => self.start(ledger, &allocation),
                    News::Ended(allocation, reason) => self.lose_allocation(ledger, &allocation, reason),
                    News::Dequeued(waiting, why, actor) => self.on_dequeued(ledger, &waiting, why, &actor),
                }
            } else if let Some(id) = (steps > 0).then(|| self.to_review.pop_first()).flatten() {
                steps = steps.saturating_sub(self.review(ledger, id));
            } else if let Some(shape) = (steps > 0).then(|| self.to_feed.pop_first()).flatten() {
                steps -= 1;
                self.feed(ledger, shape);
            } else {
                ledger.settle();
                if self.seen == ledger.seq() {
                    return;
                }
            }
        }
    }

    /// Gives each interactive job's client a fresh grace, after a time in which nobody could be heard.
    pub fn resume(&mut self, now: Time) {
        self.client_heard_at.values_mut().for_each(|heard| *heard = now);
    }

    /// Whether the last turn has left work for a tick.
    pub fn is_behind(&self) -> bool {
        !self.to_review.is_empty() || !self.to_feed.is_empty()
    }

    /// Sees to what time brings about.
    pub fn tick(&mut self, ledger: &mut Ledger) {
        self.settle(ledger);
        while let Some(&(at, id)) = self.begin_times.first()
            && at <= ledger.unix_ms()
        {
            self.begin_times.pop_first();
            self.to_review.insert(id);
        }
        self.to_review
            .extend(self.timeouts.extract_if(..=(ledger.now(), JobId::MAX), |_| true).map(|it| it.1));
        self.end_rests(ledger.now());
        for number in self.without_allocation.clone() {
            self.end_if_clear(ledger, number);
        }
        self.cancel_unattended(ledger);
        self.forget_oldest(ledger);
    }

    fn record(&mut self, ledger: &mut Ledger, spec: &JobSpec, change: JobChange) {
        ledger.record_job(spec.request.terms.clone(), change);
        self.follow(ledger);
    }

    /// Brings the indexes along with the events, and changes nothing that is stored.
    fn follow(&mut self, ledger: &Ledger) {
        for event in ledger.events_after(std::mem::replace(&mut self.seen, ledger.seq())) {
            match &event.change {
                Change::Job(event) => {
                    if let Some(job) = ledger.jobs().get(event.terms.job) {
                        self.follow_job(job, &event.change, ledger.now());
                    }
                }
                Change::Queued(waiting) => self.note_queued(waiting),
                Change::Dequeued(why, waiting) if self.note_left(waiting.request.job, waiting.id) => {
                    self.news.push_back(News::Dequeued(waiting.clone(), *why, event.actor.clone()));
                }
                Change::Allocation(AllocationChange::Granted, allocation) if allocation.job != 0 => {
                    allocation.details.waited.inspect(|waited| _ = self.note_left(allocation.job, waited.id));
                    self.news.push_back(News::Granted(allocation.clone()));
                }
                Change::Allocation(AllocationChange::Granted, _) => {}
                Change::Allocation(change, allocation) => {
                    self.nodes.note_change(allocation.id.number);
                    if let AllocationChange::Ended(reason) = change
                        && allocation.job != 0
                        && ledger.jobs().attempt(allocation.id.number).is_some()
                    {
                        self.news.push_back(News::Ended(allocation.clone(), *reason));
                    }
                }
                _ => {}
            }
        }
    }

    fn follow_job(&mut self, job: &Job, change: &JobChange, now: Time) {
        let id = job.id();
        if job.ended_unix_ms.is_none() {
            self.activate(job, now);
        }
        if matches!(change, JobChange::Started(_) | JobChange::Closed(..) | JobChange::Ended(_)) {
            self.clear_timeout(id);
        }
        let Some(active) = self.active.get_mut(&id) else { return };
        self.to_review.insert(id);
        match change {
            JobChange::Submitted(_) => self.remember(&job.spec),
            JobChange::Held(_) | JobChange::Forgotten => {}
            JobChange::Walltime(_, shape) => active.shape = *shape,
            JobChange::Closed(..) | JobChange::Retried => {
                active.look_at_all_again();
                active.to_stop = active.live.iter().copied().collect();
                self.tell_dependents(job, None);
            }
            JobChange::Ended(_) => {
                self.deactivate(job);
                self.tell_dependents(job, None);
            }
            JobChange::Started(live) => {
                active.ready.remove(&live.index);
                active.live.insert(live.allocation.number);
                self.nodes.occupy(live.allocation, live.hosts.iter().map(|host| &host.node));
            }
            JobChange::Stopping(live) => self.nodes.note_change(live.allocation.number),
            &JobChange::AttemptEnded { index, next: state, .. } | &JobChange::TaskSet(index, state) => {
                active.ready.remove(&index);
                if state == JobState::Pending {
                    active.recheck.insert(index);
                }
                if let JobChange::AttemptEnded { allocation, .. } = change {
                    active.live.remove(&allocation.number);
                    self.without_allocation.remove(&allocation.number);
                    self.nodes.vacate_all(allocation.number);
                }
                self.tell_dependents(job, Some(index));
            }
        }
    }

    fn remember(&mut self, spec: &JobSpec) {
        self.work_bytes.add(spec);
        self.keys.extend(key_of(spec).map(|key| (key, spec.request.job)));
    }

    fn activate(&mut self, job: &Job, now: Time) {
        let id = job.id();
        if self.active.contains_key(&id) {
            return;
        }
        self.active.insert(id, Active { shape: job.spec.shape, ..Active::default() });
        self.to_review.insert(id);
        for dependency in &job.spec.dependencies {
            let is_each = dependency.kind == DependencyKind::Each;
            self.dependents.entry(dependency.job).or_default().insert((is_each, id));
        }
        if job.spec.is_interactive {
            self.client_heard_at.insert(id, now);
        }
    }

    fn deactivate(&mut self, job: &Job) {
        let id = job.id();
        self.leave_line(job.spec.shape, id);
        self.active.remove(&id);
        self.client_heard_at.remove(&id);
        job.spec.begin_unix_ms.inspect(|&at| _ = self.begin_times.remove(&(at, id)));
        self.to_review.remove(&id);
        self.history.extend(job.ended_unix_ms.map(|at| (at, id)));
        for dependency in &job.spec.dependencies {
            let Some(dependents) = self.dependents.get_mut(&dependency.job) else { continue };
            dependents.remove(&(dependency.kind == DependencyKind::Each, id));
            if dependents.is_empty() {
                self.dependents.remove(&dependency.job);
            }
        }
    }

    /// Of a change of one task, or of the whole job.
    fn tell_dependents(&mut self, job: &Job, index: Option<u32>) {
        let dependents = self.dependents.get(&job.id()).into_iter();
        for &(is_each, id) in dependents.flat_map(|all| all.range((index.is_some(), 0)..)) {
            let Some(active) = self.active.get_mut(&id) else { continue };
            match index {
                Some(index) => _ = active.recheck.insert(index),
                None if is_each => active.look_at_all_again(),
                // One that can never be met may stand behind one that is not met yet.
                None if job.state() != JobState::Succeeded => active.met = 0,
                None => {}
            }
            self.to_review.insert(id);
        }
    }
}

fn key_of(JobSpec { request, key, .. }: &JobSpec) -> Option<[Name; 3]> {
    (!key.is_empty()).then(|| [request.tenant.clone(), request.user.clone(), key.clone()])
}
