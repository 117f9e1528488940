//! Jobs, their tasks and their events.

use allotment_jobs::{Obstacle, obstacle, skipped_for};
use allotment_ledger::{
    AllocationId, Attempt, Dependency, DependencyKind, Ending, Job, JobChange, JobEvent, JobState, Jobs,
    LiveAttempt, Task, View,
};
use allotment_resources::text::format_time;

use super::{int, string, texts};
use crate::pb::{self, EventType};
use crate::{FromInternal, IntoProto};

/// A listing has a thousand jobs to a message.
const LISTED: usize = 16;

fn state(state: JobState) -> i32 {
    pb::JobState::from_internal(state).into()
}

/// Unless it is to be `whole`, it has only the first of its ranges and dependencies.
pub fn job(jobs: &Jobs, job: &Job, unix_ms: i64, whole: bool) -> pb::Job {
    let (spec, most) = (&job.spec, if whole { usize::MAX } else { LISTED });
    let (waits_for, reason) = match (job.count(JobState::Pending) > 0).then(|| obstacle(jobs, job, unix_ms)) {
        None => {
            (pb::JobWait::Unspecified, job.closure.as_ref().map(|it| string(&it.reason)).unwrap_or_default())
        }
        Some(None) => (pb::JobWait::Resources, "waits in the queue".to_owned()),
        Some(Some(Obstacle::Hold)) => (pb::JobWait::Hold, "held".to_owned()),
        Some(Some(Obstacle::Begin(at))) => (pb::JobWait::Begin, format!("begins at {}", format_time(at))),
        Some(Some(Obstacle::MaxRunning(most))) => {
            (pb::JobWait::MaxRunning, format!("may run only {most} at once"))
        }
        Some(Some(Obstacle::Dependency(it))) => {
            (pb::JobWait::Dependency, format!("waits for job {}", it.job))
        }
    };
    let ranges = spec.indexes.ranges().take(if spec.is_array { most } else { 0 });
    let only = job.task(0).filter(|_| !spec.is_array).and_then(Task::last);
    let dependency = |&Dependency { job, kind }| pb::Dependency {
        job,
        kind: pb::DependencyKind::from_internal(kind).into(),
    };
    pb::Job {
        id: job.id(),
        name: string(&spec.name),
        user: string(&spec.request.user),
        tenant: string(&spec.request.tenant),
        state: state(job.state()),
        counts: Some(pb::TaskCounts {
            total: spec.indexes.count(),
            pending: job.count(JobState::Pending),
            running: job.count(JobState::Running),
            succeeded: job.count(JobState::Succeeded),
            failed: job.count(JobState::Failed),
            cancelled: job.count(JobState::Cancelled),
            timed_out: job.count(JobState::TimedOut),
            out_of_memory: job.count(JobState::OutOfMemory),
            preempted: job.count(JobState::Preempted),
            node_failed: job.count(JobState::NodeFailed),
        }),
        waits_for: waits_for.into(),
        reason,
        submitted_unix_ms: spec.submitted_unix_ms,
        started_unix_ms: job.started_unix_ms,
        ended_unix_ms: job.ended_unix_ms,
        array: ranges.map(|it| pb::IndexRange { first: it.first, last: it.last, step: it.step }).collect(),
        max_running: spec.max_running,
        dependencies: spec.dependencies.iter().take(most).map(dependency).collect(),
        retries: spec.retries.into(),
        begin_unix_ms: spec.begin_unix_ms,
        held: job.is_held,
        interactive: spec.is_interactive,
        tags: texts(&spec.request.tags),
        node: only.map(|attempt| attempt.node().to_owned()).unwrap_or_default(),
    }
}

/// What may quote the job's work is left out, unless the reader `is_trusted` with that.
pub fn task(view: &View, job: &Job, index: u32, is_trusted: bool) -> pb::Task {
    let record = job.task(index);
    let (now, last) = (job.state_of(record), record.and_then(Task::last));
    let numbered = (1..).zip(record.into_iter().flat_map(Task::attempts));
    let mut history: Vec<_> =
        numbered.map(|(at, it)| attempt(at, view.id_of(it.allocation), it, is_trusted)).collect();
    let live = last.filter(|_| now == JobState::Running).and_then(|it| view.allocation(it.allocation));
    if let Some((shown, live)) = history.last_mut().zip(live) {
        shown.walltime_ms = live.walltime.map(crate::millis);
    }
    let reason = match (&job.closure, last.filter(|last| last.ending.state == now)) {
        (Some(closure), _) if job.is_closed(record) => Some(string(&closure.reason)),
        (_, Some(last)) => last.ending.reason.as_deref().filter(|_| is_trusted).cloned(),
        _ if now != JobState::Cancelled => None,
        _ => skipped_for(&view.jobs, job, index)
            .map(|other| format!("its task of job {other} did not succeed")),
    };
    pb::Task {
        index,
        number: job.task_number(index),
        alike: 0,
        state: state(now),
        exit_code: last.and_then(|last| last.ending.exit_code).map(i32::from),
        node: last.map(|last| last.node().to_owned()).unwrap_or_default(),
        attempts: history.len() as u32,
        history,
        reason: reason.unwrap_or_default(),
        line: job.spec.lines.get(index).filter(|_| is_trusted).unwrap_or_default().to_owned(),
    }
}

fn attempt(number: u32, id: Option<AllocationId>, attempt: &Attempt, is_trusted: bool) -> pb::Attempt {
    let Ending { state: its_state, exit_code, signal, peak_memory_kib, took_ms, cpu_ms, reason } =
        &attempt.ending;
    pb::Attempt {
        number,
        allocation_id: id.map(|id| id.to_string()).unwrap_or_default(),
        node: attempt.node().to_owned(),
        granted_cpu_millis: attempt.cpu_millis().map(int),
        other_nodes: attempt.nodes().skip(1).map(str::to_owned).collect(),
        started_unix_ms: attempt.started_unix_ms,
        ending: its_state.has_ended().then(|| pb::Ending {
            state: state(*its_state),
            exit_code: exit_code.map(i32::from),
            signal: Some(i32::from(*signal)).filter(|&signal| signal != 0),
            reason: reason.as_deref().filter(|_| is_trusted).cloned().unwrap_or_default(),
            took_ms: int(*took_ms),
            cpu_time_ms: int(*cpu_ms),
            peak_memory_bytes: i64::from(*peak_memory_kib) << 10,
        }),
        ..Default::default()
    }
}

impl FromInternal<&LiveAttempt> for pb::Attempt {
    fn from_internal(live: &LiveAttempt) -> Self {
        Self {
            number: live.number,
            allocation_id: live.allocation.to_string(),
            node: string(&live.hosts[0].node),
            granted_cpu_millis: live.cpu_millis.map(int),
            other_nodes: live.hosts[1..].iter().map(|host| string(&host.node)).collect(),
            started_unix_ms: live.started_unix_ms,
            ..Self::default()
        }
    }
}

pub(super) fn event_type(change: &JobChange) -> EventType {
    match change {
        JobChange::Submitted(_) => EventType::JobSubmitted,
        JobChange::Held(true) => EventType::JobHeld,
        JobChange::Held(false) => EventType::JobResumed,
        JobChange::Walltime(..) => EventType::JobWalltimeSet,
        JobChange::Closed(..) => EventType::JobClosed,
        JobChange::Retried => EventType::JobRetried,
        JobChange::Ended(_) => EventType::JobEnded,
        JobChange::Forgotten => EventType::JobForgotten,
        JobChange::Started(_) => EventType::AttemptStarted,
        JobChange::Stopping(_) => EventType::AttemptStopping,
        JobChange::AttemptEnded { .. } => EventType::AttemptEnded,
        JobChange::TaskSet(..) => EventType::TaskChanged,
    }
}

impl FromInternal<&JobEvent> for pb::JobEvent {
    fn from_internal(JobEvent { terms, change }: &JobEvent) -> Self {
        let of_job = Self {
            id: terms.job,
            tenant: string(&terms.tenant),
            user: string(&terms.user),
            ..Self::default()
        };
        let of_task =
            |index, now, attempt| Self { index: Some(index), state: state(now), attempt, ..of_job.clone() };
        match change {
            JobChange::Submitted(spec) => {
                Self { name: string(&spec.name), tasks: spec.indexes.count(), ..of_job }
            }
            JobChange::Closed(now, _) | JobChange::Ended(now) => Self { state: state(*now), ..of_job },
            JobChange::Held(_) | JobChange::Walltime(..) | JobChange::Retried | JobChange::Forgotten => {
                of_job
            }
            JobChange::Started(live) | JobChange::Stopping(live) => {
                of_task(live.index, JobState::Running, Some(live.as_ref().into_proto()))
            }
            JobChange::AttemptEnded { index, number, allocation, attempt: ended, next, .. } => {
                of_task(*index, *next, Some(attempt(*number, Some(*allocation), ended, false)))
            }
            JobChange::TaskSet(index, now) => of_task(*index, *now, None),
        }
    }
}

super::same_variants! {
    DependencyKind: Success, Any, Failure, Each;
    JobState: Pending, Running, Succeeded, Failed, Cancelled, TimedOut, OutOfMemory, Preempted, NodeFailed;
}
