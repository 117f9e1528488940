//! The promises Kept, Single and Own: the jobs that the events lead to, and whether each event may follow the last.

mod answers;
mod runs;

use std::collections::{BTreeMap, HashSet};

use allotment_api::jobs::{ANY_USER, ROOT_LABEL, USER_LABEL};
use allotment_api::pb::{self, DependencyKind, EndReason, EventType, JobAction, JobState, event::Subject};
use prost::Message;

use super::books::Books;
use super::timeline::Timeline;
use super::{Coverage, Verdict, count, require};
use crate::{Ms, SECRET};

struct Attempt {
    /// As its last event shows it.
    shown: pb::Attempt,
    started: Ms,
    ended: Option<Ms>,
    /// It ended with its allocation gone and a node lost, so the broker may not have heard how its command did.
    is_given_up: bool,
}

#[derive(Default)]
struct Task {
    state: JobState,
    /// It was ended by the closing of its job, or will not be tried again because of that.
    is_closed: bool,
    attempts: Vec<Attempt>,
    /// Since it was last retried by hand.
    failures: u32,
}

struct Job<'a> {
    asked: &'a pb::SubmitRequest,
    tasks: BTreeMap<u32, Task>,
    is_held: bool,
    has_ended: bool,
    is_forgotten: bool,
    /// The last events at which it had ended in success, and otherwise. A retry may undo the second.
    succeeded: Option<u64>,
    failed: Option<u64>,
    submitted: u64,
}

#[derive(Default)]
pub(super) struct Jobs<'a> {
    by_id: BTreeMap<u32, Job<'a>>,
    /// The allocations of the attempts that have not ended.
    live: HashSet<String>,
    /// The nodes of each attempt's allocation.
    nodes: BTreeMap<String, Vec<String>>,
}

fn is_failure(state: JobState) -> bool {
    !matches!(state, JobState::Pending | JobState::Running | JobState::Succeeded)
}

fn request(asked: &pb::SubmitRequest) -> &pb::ResourceRequest {
    asked.request.as_ref().expect("submitters set it")
}

/// A key is its user's own.
fn key(asked: &pb::SubmitRequest) -> [&String; 3] {
    [&request(asked).tenant, &request(asked).user, &request(asked).key]
}

impl<'a> Job<'a> {
    fn new(asked: &'a pb::SubmitRequest, submitted: u64) -> Self {
        let indexes = asked.array.iter().flat_map(|it| (it.first..=it.last).step_by(it.step as usize));
        let indexes = indexes.chain(asked.array.is_empty().then_some(0));
        let tasks =
            indexes.map(|index| (index, Task { state: JobState::Pending, ..Task::default() })).collect();
        let (is_held, has_ended, is_forgotten) = (false, false, false);
        Self { asked, tasks, is_held, has_ended, is_forgotten, succeeded: None, failed: None, submitted }
    }

    fn count(&self, state: JobState) -> u32 {
        self.tasks.values().filter(|task| task.state == state).count() as u32
    }

    fn is_over(&self) -> bool {
        self.count(JobState::Pending) + self.count(JobState::Running) == 0
    }

    fn has_succeeded(&self) -> bool {
        self.tasks.values().all(|task| task.state == JobState::Succeeded)
    }

    /// Call it before and after each of its events.
    fn note_outcome(&mut self, seq: u64) {
        if self.is_over() {
            *if self.has_succeeded() { &mut self.succeeded } else { &mut self.failed } = Some(seq);
        }
    }

    /// Whether it stands as failed, or has at some time since that event.
    fn has_failed_since(&self, seq: u64) -> bool {
        self.failed > Some(seq) || (self.is_over() && !self.has_succeeded())
    }
}

impl<'a> Jobs<'a> {
    /// `books` has applied the event.
    pub fn apply(
        &mut self,
        event: &pb::Event,
        books: &Books,
        timeline: &Timeline<'a>,
        coverage: &mut Coverage,
    ) -> Verdict {
        if timeline.submissions.is_empty() {
            return Ok(());
        }
        let tells = event.encode_to_vec().windows(SECRET.len()).any(|it| it == SECRET.as_bytes());
        require!("Own", !tells, "{event:?} shows a job's command or environment");
        match &event.subject {
            Some(Subject::Allocation(held))
                if event.r#type() == EventType::Ended && self.live.contains(&held.id) =>
            {
                let has_run_out =
                    matches!(event.end_reason(), EndReason::LeaseExpired | EndReason::WalltimeOver);
                require!("Single", has_run_out, "{event:?} frees what an attempt may still use");
                Ok(())
            }
            Some(Subject::Job(it)) if event.r#type() == EventType::JobSubmitted => {
                self.submit(event, it, timeline)
            }
            Some(Subject::Job(it)) => {
                let job = self.by_id.remove(&it.id).filter(|job| !job.is_forgotten);
                require!("Kept", job.is_some(), "{event:?} is of no job");
                let mut job = job.expect("it is checked");
                job.note_outcome(event.seq);
                match it.index {
                    Some(index) => {
                        self.change_task(event, (it, index), &mut job, (books, timeline), coverage)?
                    }
                    None => self.change_job(event, it, &mut job, (books, timeline))?,
                }
                job.has_ended &= job.is_over();
                job.note_outcome(event.seq);
                self.by_id.insert(it.id, job);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn remembered(&self) -> impl Iterator<Item = &Job<'a>> {
        self.by_id.values().filter(|job| !job.is_forgotten)
    }

    fn submit(&mut self, event: &pb::Event, new: &pb::JobEvent, timeline: &Timeline<'a>) -> Verdict {
        let asked = timeline.jobs.get(&new.id);
        require!("Kept", asked.is_some() && !self.by_id.contains_key(&new.id), "nobody asked for {event:?}");
        let job = Job::new(asked.expect("it is checked"), event.seq);
        require!("Kept", new.tasks as usize == job.tasks.len(), "{event:?} is not {:?}", job.asked);
        require!("Own", [&new.tenant, &new.user] == key(job.asked)[..2], "{event:?} is not {:?}", job.asked);
        let is_new = self.remembered().all(|other| key(other.asked) != key(job.asked));
        require!("Single", is_new, "{event:?} has the key of another job");
        self.by_id.insert(new.id, job);
        Ok(())
    }

    fn change_job(
        &self,
        event: &pb::Event,
        it: &pb::JobEvent,
        job: &mut Job,
        (books, timeline): (&Books, &Timeline),
    ) -> Verdict {
        let was_asked = |action| timeline.changes.contains(&(it.id, None, action));
        let has_cause = match event.r#type() {
            EventType::JobHeld | EventType::JobResumed => {
                job.is_held = event.r#type() == EventType::JobHeld;
                was_asked(if job.is_held { JobAction::Hold } else { JobAction::Resume })
                    || (job.asked.hold && event.seq == job.submitted + 1)
            }
            EventType::JobClosed => {
                for task in job.tasks.values_mut() {
                    if task.state == JobState::Pending || (task.is_closed && task.state != JobState::Running)
                    {
                        (task.state, task.is_closed) = (it.state(), true);
                    }
                    task.is_closed |= task.state == JobState::Running;
                }
                let is_hopeless = |on: &pb::Dependency| match on.kind() {
                    DependencyKind::Success => self.by_id[&on.job].has_failed_since(job.submitted),
                    DependencyKind::Failure => self.by_id[&on.job].succeeded.is_some(),
                    _ => false,
                };
                match it.state() {
                    JobState::Cancelled => {
                        was_asked(JobAction::Cancel) || job.asked.dependencies.iter().any(is_hopeless)
                    }
                    // A quota may have become too small for it.
                    state => state == JobState::Failed && books.quotas.contains_key(&it.tenant),
                }
            }
            EventType::JobRetried => {
                for task in job.tasks.values_mut() {
                    task.state = if is_failure(task.state) { JobState::Pending } else { task.state };
                    (task.is_closed, task.failures) = (false, 0);
                }
                was_asked(JobAction::Retry)
            }
            EventType::JobEnded => {
                job.has_ended = true;
                job.is_over() && job.may_be(it.state())
            }
            _ => {
                job.is_forgotten = true;
                job.has_ended
            }
        };
        require!("Kept", has_cause, "{event:?} has no cause");
        Ok(())
    }

    fn change_task(
        &mut self,
        event: &pb::Event,
        (it, index): (&pb::JobEvent, u32),
        job: &mut Job,
        (books, timeline): (&Books, &Timeline),
        coverage: &mut Coverage,
    ) -> Verdict {
        require!("Kept", job.tasks.contains_key(&index), "{event:?} is of no task");
        let (kind, shown) = (event.r#type(), it.attempt.clone().unwrap_or_default());
        if kind == EventType::AttemptStarted {
            self.may_start(event, (it, index), job, books, coverage)?;
        }
        let was_asked = |index, action| timeline.changes.contains(&(it.id, index, action));
        let task = job.tasks.get_mut(&index).expect("it is checked");
        let before = std::mem::replace(&mut task.state, it.state());
        match kind {
            EventType::AttemptStarted => {
                let is_next = before == JobState::Pending && shown.number as usize == task.attempts.len() + 1;
                require!("Single", is_next, "{event:?} is of a task that is {before:?}");
                task.is_closed = false;
                task.attempts.push(Attempt {
                    shown,
                    started: event.unix_ms,
                    ended: None,
                    is_given_up: false,
                });
            }
            EventType::TaskChanged => {
                let is_hopeless = |on: &pb::Dependency| {
                    let other = &self.by_id[&on.job];
                    let has_failed = |task: &Task| is_failure(task.state);
                    on.kind() == DependencyKind::Each
                        && other.tasks.get(&index).map_or(other.has_failed_since(job.submitted), has_failed)
                };
                let has_cause = match (before, it.state()) {
                    (JobState::Pending, JobState::Cancelled) => {
                        was_asked(Some(index), JobAction::Cancel)
                            || job.asked.dependencies.iter().any(is_hopeless)
                    }
                    (_, next) => {
                        is_failure(before)
                            && next == JobState::Pending
                            && was_asked(Some(index), JobAction::Retry)
                    }
                };
                require!("Kept", has_cause, "{event:?} has no cause, for a task that is {before:?}");
                (task.is_closed, task.failures) = (false, 0);
            }
            _ => {
                let live =
                    task.attempts.last_mut().filter(|live| live.shown.allocation_id == shown.allocation_id);
                require!(
                    "Single",
                    before == JobState::Running && live.is_some(),
                    "{event:?} is of no live attempt"
                );
                let Some((live, ending)) = live.zip(shown.ending.clone()) else { return Ok(()) };
                let (id, state) = (&shown.allocation_id, ending.state());
                let is_lost = |node: &String| books.nodes[node].state() == pb::NodeState::Lost;
                live.is_given_up = books.ended.contains(id) && self.nodes[id].iter().any(is_lost);
                count(
                    coverage,
                    &format!(
                        "attempt {}",
                        if live.is_given_up { "given up".into() } else { format!("{state:?}") }
                    ),
                );
                self.live.remove(id);
                (live.shown, live.ended) = (shown, Some(event.unix_ms));

                let is_own_fault = matches!(state, JobState::Failed | JobState::TimedOut);
                task.failures += u32::from(is_own_fault);
                let is_owed = !std::mem::take(&mut task.is_closed)
                    && match state {
                        JobState::Preempted | JobState::NodeFailed => !job.asked.no_requeue,
                        _ => is_own_fault && task.failures <= job.asked.retries,
                    };
                if it.state() == JobState::Pending {
                    require!("Single", is_owed, "{event:?} lets a task of {:?} run again", job.asked);
                    count(coverage, if is_own_fault { "a task tried again" } else { "a task requeued" });
                } else {
                    // The broker gives up a task that has met ten failures of nodes in a row.
                    let is_excused =
                        [None, Some(index)].into_iter().any(|it| was_asked(it, JobAction::Cancel))
                            || (state == JobState::NodeFailed && task.attempts.len() >= 10);
                    let is_right = it.state() == state && (!is_owed || is_excused);
                    require!("Kept", is_right, "{event:?} gives up a task of {:?}", job.asked);
                }
            }
        }
        Ok(())
    }

    fn may_start(
        &mut self,
        event: &pb::Event,
        (it, index): (&pb::JobEvent, u32),
        job: &Job,
        books: &Books,
        coverage: &mut Coverage,
    ) -> Verdict {
        let (attempt, asked) = (it.attempt.clone().unwrap_or_default(), job.asked);
        let held = books.live.get(&attempt.allocation_id).filter(|held| held.job_id == it.id);
        let nodes: Vec<_> = held.iter().flat_map(|it| &it.placements).map(|it| it.node.clone()).collect();
        let is_new =
            held.is_some() && self.nodes.insert(attempt.allocation_id.clone(), nodes.clone()).is_none();
        require!("Single", is_new, "{event:?} has no allocation of its own");
        self.live.insert(attempt.allocation_id);

        let runs_its_user = |node: &String| match (&*request(asked).user, &books.nodes[node].labels) {
            ("root", labels) => labels.contains_key(ROOT_LABEL),
            (user, labels) => labels.get(USER_LABEL).is_some_and(|it| it == ANY_USER || it == user),
        };
        let is_welcome = nodes[0] == attempt.node && nodes.iter().all(runs_its_user);
        require!("Own", is_welcome, "{event:?} is on {nodes:?}, which are not for {asked:?}");

        let running = job.count(JobState::Running) + 1;
        let has_room = asked.max_running == 0 || running <= asked.max_running;
        require!(
            "Single",
            has_room && !job.is_held,
            "{event:?} is of {asked:?}, which is held or at its cap"
        );
        for on in &asked.dependencies {
            let other = &self.by_id[&on.job];
            let (succeeded, failed) = (other.succeeded.is_some(), other.has_failed_since(job.submitted));
            let is_met = match on.kind() {
                DependencyKind::Success => succeeded,
                DependencyKind::Failure => failed,
                DependencyKind::Each => {
                    other.tasks.get(&index).map_or(succeeded, |it| it.state == JobState::Succeeded)
                }
                _ => succeeded || failed,
            };
            require!("Single", is_met, "{event:?} comes although {on:?} is not met");
            count(coverage, &format!("started after {:?}", on.kind()));
        }
        let traits = [
            ("started on several nodes", nodes.len() > 1),
            ("started up to a cap", running == asked.max_running),
        ];
        traits.into_iter().filter(|(_, has)| *has).for_each(|(name, _)| count(coverage, name));
        Ok(())
    }
}
