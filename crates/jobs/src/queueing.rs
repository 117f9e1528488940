//! Keeps a few requests in the ledger's queue for the tasks that may start.
//!
//! A request is for whichever task of its job is next when it is granted. Jobs of one user that ask for the same stand in
//! one *line*, oldest first, and only its front is in the queue. So neither a million tasks nor a million jobs fill it.

use std::collections::BTreeSet;
use std::time::Duration;

use allotment_ledger::{
    Decision, Dependency, DependencyKind, DequeueReason, Ending, Error, Job, JobChange, JobId, JobState,
    Ledger, RejectionKind, RequestKey, Time, Wait, Waiting, WaitingId,
};
use allotment_resources::Name;

use crate::Dispatcher;
use crate::readiness::{self, Met, Obstacle};

/// Of one line. Each that is granted is replaced in the same turn, so more would only let it preempt more at once.
const IN_QUEUE: usize = 4;
/// Tasks or dependencies that are looked at in the time of one step.
const LOOKS_PER_STEP: usize = 32;
/// In one review.
const MAX_LOOKS: usize = 64 * LOOKS_PER_STEP;
/// Before a line that met a full queue asks again, unless one of its requests leaves.
const REST: Duration = Duration::from_secs(1);
const TIMED_OUT: &str = "it waited in the queue until its timeout";

#[derive(Default)]
pub(crate) struct ShapeQueue {
    /// How many requests it has in the queue.
    waiting: usize,
    /// The jobs that have more tasks ready than requests.
    wanting: BTreeSet<JobId>,
    rests_until: Option<Time>,
}

impl Dispatcher {
    pub(crate) fn note_queued(&mut self, waiting: &Waiting) {
        if let Some(active) = self.active.get_mut(&waiting.request.job) {
            active.waiting.push(waiting.id);
            self.lines.entry(active.shape).or_default().waiting += 1;
        }
    }

    /// Says whether the job still counted on that request.
    pub(crate) fn note_left(&mut self, id: JobId, left: WaitingId) -> bool {
        let Some(active) = self.active.get_mut(&id).filter(|it| it.waiting.contains(&left)) else {
            return false;
        };
        active.waiting.retain(|it| *it != left);
        let line = self.lines.entry(active.shape).or_default();
        (line.waiting, line.rests_until) = (line.waiting - 1, None);
        self.to_feed.insert(active.shape);
        true
    }

    pub(crate) fn leave_line(&mut self, shape: u64, id: JobId) {
        if self.lines.get_mut(&shape).is_some_and(|line| line.wanting.remove(&id)) {
            self.to_feed.insert(shape);
        }
    }

    pub(crate) fn end_rests(&mut self, now: Time) {
        while let Some((_, shape)) = self.resting.pop_front_if(|(until, _)| *until <= now) {
            let line = self.lines.get_mut(&shape);
            if line.and_then(|line| line.rests_until.take_if(|until| *until <= now)).is_some() {
                self.to_feed.insert(shape);
            }
        }
    }

    pub(crate) fn clear_timeout(&mut self, id: JobId) {
        if let Some(at) = self.active.get_mut(&id).and_then(|active| active.times_out_at.take()) {
            self.timeouts.remove(&(at, id));
        }
    }

    /// Takes the job's newest requests out of the queue, until it has at most so many.
    pub(crate) fn withdraw(&mut self, ledger: &mut Ledger, id: JobId, most: usize) {
        while let Some(&last) = self.active[&id].waiting.get(most..).and_then(<[_]>::last) {
            self.note_left(id, last);
            _ = ledger.cancel(last);
        }
    }

    /// Works out what a job is to do next, and gives the steps that this took.
    pub(crate) fn review(&mut self, ledger: &mut Ledger, id: JobId) -> usize {
        let Some(job) = ledger.jobs().get(id).filter(|_| self.active.contains_key(&id)) else { return 1 };
        let (spec, state) = (job.spec.clone(), job.state());
        if state.has_ended() {
            self.withdraw(ledger, id, 0);
            self.record(ledger, &spec, JobChange::Ended(state));
            return 1;
        }
        if let Some(number) = self.active.get_mut(&id).and_then(|active| active.to_stop.pop()) {
            let task = ledger.jobs().attempt(number).and_then(|live| job.task(live.index));
            let closure =
                task.and_then(|task| job.closure_of(task)).filter(|it| it.state == JobState::Cancelled);
            if let Some(stop) = closure.map(|it| Ending::because(it.state, it.reason.as_str())) {
                self.stop(ledger, number, stop);
            }
            self.to_review.insert(id);
            return 1;
        }
        let mut looks = 0;
        let wanted = match self.find_ready(ledger, job, &mut looks) {
            Ok(wanted) => wanted,
            Err(change) => {
                self.record(ledger, &spec, change);
                return 1 + looks / LOOKS_PER_STEP;
            }
        };
        if let Some((timeout, active)) =
            spec.wait.timeout.filter(|_| wanted > 0).zip(self.active.get_mut(&id))
        {
            let at = *active.times_out_at.get_or_insert(ledger.now() + timeout);
            if at <= ledger.now() {
                self.record(ledger, &spec, JobChange::Closed(JobState::Failed, TIMED_OUT.into()));
                return 1 + looks / LOOKS_PER_STEP;
            }
            self.timeouts.insert((at, id));
        } else {
            self.clear_timeout(id);
        }
        self.withdraw(ledger, id, wanted);
        if wanted > self.active[&id].waiting.len() {
            self.lines.entry(spec.shape).or_default().wanting.insert(id);
            self.to_feed.insert(spec.shape);
        } else {
            self.leave_line(spec.shape, id);
        }
        1 + looks / LOOKS_PER_STEP
    }

    /// How many of its tasks could start now, of the first few. Or else what follows from a dependency that has failed.
    pub(crate) fn find_ready(
        &mut self,
        ledger: &Ledger,
        job: &Job,
        looks: &mut usize,
    ) -> Result<usize, JobChange> {
        let (jobs, spec, id) = (ledger.jobs(), &job.spec, job.id());
        let Some(active) = self.active.get_mut(&id).filter(|_| job.count(JobState::Pending) > 0) else {
            return Ok(0);
        };
        if active.met < spec.dependencies.len() {
            let met = |it: &&Dependency| readiness::of_job(jobs, **it) == Met::Yes;
            let from = active.met;
            active.met += spec.dependencies[from..].iter().take_while(met).count();
            // All of them at the start and at the end, since one that was met may have been retried meanwhile.
            let is_thorough = from == 0 || active.met == spec.dependencies.len();
            let looked_at =
                if is_thorough { &spec.dependencies[..] } else { &spec.dependencies[active.met..][..1] };
            *looks += looked_at.len();
            if let Some(failed) = looked_at.iter().find(|it| readiness::of_job(jobs, **it) == Met::Never) {
                return Err(JobChange::Closed(JobState::Cancelled, never_met(*failed)));
            }
            if is_thorough {
                active.met = spec.dependencies.iter().take_while(met).count();
            }
            if active.met < spec.dependencies.len() {
                return Ok(0);
            }
        }
        if let Some(obstacle) = readiness::own_obstacle(job, ledger.unix_ms()) {
            if let Obstacle::Begin(at) = obstacle {
                self.begin_times.insert((at, id));
            }
            return Ok(0);
        }
        while active.ready.len() < IN_QUEUE.min(job.count(JobState::Pending) as usize) {
            if *looks >= MAX_LOOKS {
                self.to_review.insert(id);
                break;
            }
            let index = match active.recheck.pop_first() {
                Some(index) => index,
                None if active.next == spec.indexes.count() => break,
                None => {
                    active.next += 1;
                    spec.indexes.at(active.next - 1)
                }
            };
            *looks += 1 + spec.dependencies.len() / LOOKS_PER_STEP;
            if job.task_state(index) == Some(JobState::Pending) {
                match readiness::of_task(jobs, job, index).0 {
                    Met::Yes => _ = active.ready.insert(index),
                    Met::NotYet => {}
                    Met::Never => return Err(JobChange::TaskSet(index, JobState::Cancelled)),
                }
            }
        }
        Ok(active.ready.len().min(readiness::room(job) as usize))
    }

    /// Makes one request for the front of a line, if the line has room in the queue.
    pub(crate) fn feed(&mut self, ledger: &mut Ledger, shape: u64) {
        let Some(line) = self.lines.get_mut(&shape) else { return };
        if line.waiting == 0 && line.wanting.is_empty() {
            self.lines.remove(&shape);
            return;
        }
        let has_room = line.waiting < IN_QUEUE && line.rests_until.is_none();
        let Some(id) = has_room.then(|| line.wanting.pop_first()).flatten() else { return };
        self.to_feed.insert(shape);
        let Some(spec) = ledger.jobs().get(id).map(|job| job.spec.clone()) else { return };
        let narrowed = self.away_from_black_holes(ledger, &spec);
        // Its nodes may have gone since it was submitted, and may come back.
        let (request, wait) =
            (narrowed.as_ref().unwrap_or(&spec.request), Wait { for_nodes: true, ..spec.wait });
        let ask = |ledger: &mut Ledger| ledger.request_or_wait(request, &RequestKey::default(), wait);
        let refusal = match ledger.on_behalf_of(&spec.actor, ask) {
            Ok(Decision::Rejected(rejection)) if rejection.kind == RejectionKind::Never => {
                rejection.to_string()
            }
            Ok(Decision::Rejected(_))
            | Err(Error::TooManyWaiting(_) | Error::TooManyAllocations(_) | Error::TooManyTenants) => {
                let (line, until) = (self.lines.entry(shape).or_default(), ledger.now() + REST);
                line.wanting.insert(id);
                line.rests_until = Some(until);
                self.resting.push_back((until, shape));
                return;
            }
            Ok(_) => {
                self.to_review.insert(id);
                return;
            }
            Err(error) => error.to_string(),
        };
        self.record(ledger, &spec, JobChange::Closed(JobState::Failed, refusal.into()));
    }

    /// One of a job's requests has left the queue, and not at the job's wish.
    pub(crate) fn on_dequeued(
        &mut self,
        ledger: &mut Ledger,
        waiting: &Waiting,
        why: DequeueReason,
        actor: &Name,
    ) {
        let job = ledger.jobs().get(waiting.request.job).filter(|job| job.count(JobState::Pending) > 0);
        let Some(spec) = job.map(|job| job.spec.clone()) else { return };
        let (state, reason) = match why {
            DequeueReason::Cancelled | DequeueReason::Abandoned => (JobState::Cancelled, cancelled_by(actor)),
            DequeueReason::TimedOut => (JobState::Failed, TIMED_OUT.into()),
            DequeueReason::BookingEnded => {
                (JobState::Failed, format!("the booking {:?} has ended", waiting.request.booking).into())
            }
        };
        self.record(ledger, &spec, JobChange::Closed(state, reason));
    }
}

pub(crate) fn cancelled_by(actor: &Name) -> Name {
    format!("cancelled by {actor}").into()
}

fn never_met(Dependency { job, kind }: Dependency) -> Name {
    let (awaited, outcome) =
        if kind == DependencyKind::Failure { ("fail", "it succeeded") } else { ("succeed", "it did not") };
    format!("it waited for job {job} to {awaited}, and {outcome}").into()
}
