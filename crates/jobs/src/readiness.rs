//! Whether a job, or one of its tasks, may start. It reads only what is stored, so listings give the same reasons.

use allotment_ledger::{Dependency, DependencyKind, Job, JobId, JobState, Jobs, View, Wanted};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Met {
    Yes,
    NotYet,
    Never,
}

/// What keeps a job's pending tasks out of the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Hold,
    Begin(i64),
    Dependency(Dependency),
    MaxRunning(u32),
}

fn by_state(state: JobState, kind: DependencyKind) -> Met {
    match kind {
        _ if !state.has_ended() => Met::NotYet,
        DependencyKind::Any => Met::Yes,
        _ if state.is_failure() == (kind == DependencyKind::Failure) => Met::Yes,
        _ => Met::Never,
    }
}

/// For the job as a whole. One that is forgotten was met before its dependent was retried.
pub(crate) fn of_job(jobs: &Jobs, Dependency { job, kind }: Dependency) -> Met {
    let other = jobs.get(job).filter(|_| kind != DependencyKind::Each);
    other.map_or(Met::Yes, |other| by_state(other.state(), kind))
}

/// A forgotten job that may not have ended as this one needs. If this one has started, the dependencies on whole jobs
/// were met.
pub(crate) fn forgotten_dependency(jobs: &Jobs, job: &Job) -> Option<JobId> {
    let is_in_doubt = |it: &&Dependency| it.kind == DependencyKind::Each || job.started_unix_ms.is_none();
    let doubts = job.spec.dependencies.iter().filter(|it| it.kind != DependencyKind::Any).filter(is_in_doubt);
    doubts.map(|it| it.job).find(|&other| jobs.get(other).is_none())
}

/// By the dependencies that go task by task. Unless they are met, it names a job that stands in the way.
pub(crate) fn of_task(jobs: &Jobs, job: &Job, index: u32) -> (Met, JobId) {
    let each = job.spec.dependencies.iter().filter(|it| it.kind == DependencyKind::Each);
    let verdicts = each.filter_map(|it| jobs.get(it.job)).map(|other| {
        (by_state(other.task_state(index).unwrap_or_else(|| other.state()), DependencyKind::Each), other.id())
    });
    verdicts.max_by_key(|&(met, _)| met as u8).unwrap_or((Met::Yes, 0))
}

/// The job on whose account a task cannot run.
pub fn skipped_for(jobs: &Jobs, job: &Job, index: u32) -> Option<JobId> {
    Some(of_task(jobs, job, index)).filter(|&(met, _)| met == Met::Never).map(|(_, other)| other)
}

/// How many more of its tasks may run at once.
pub(crate) fn room(job: &Job) -> u32 {
    match job.spec.max_running {
        0 => u32::MAX,
        most => most.saturating_sub(job.count(JobState::Running)),
    }
}

pub(crate) fn own_obstacle(job: &Job, unix_ms: i64) -> Option<Obstacle> {
    let begin = job.spec.begin_unix_ms.filter(|&begin| begin > unix_ms);
    job.is_held.then_some(Obstacle::Hold).or(begin.map(Obstacle::Begin))
}

/// `None` if it waits only for resources.
pub fn obstacle(jobs: &Jobs, job: &Job, unix_ms: i64) -> Option<Obstacle> {
    let holds_back = |it: &&Dependency| match it.kind {
        // Roughly: no more of its tasks are left than of the other's.
        DependencyKind::Each => jobs.get(it.job).is_some_and(|other| {
            job.count(JobState::Pending) <= other.count(JobState::Pending) + other.count(JobState::Running)
        }),
        _ => of_job(jobs, **it) != Met::Yes,
    };
    own_obstacle(job, unix_ms)
        .or_else(|| job.spec.dependencies.iter().find(holds_back).map(|&it| Obstacle::Dependency(it)))
        .or((room(job) == 0).then_some(Obstacle::MaxRunning(job.spec.max_running)))
}

/// What waits for nodes, with the tasks that wait for nothing else.
pub fn demand(view: &View, unix_ms: i64, sees_tenant: impl Fn(&str) -> bool) -> Vec<Wanted> {
    let startable = |job: &Job| {
        let pending = job.count(JobState::Pending);
        if pending == 0 || obstacle(&view.jobs, job, unix_ms).is_some() {
            return 0;
        }
        // Each task of the other job that has yet to end holds one of these back.
        let each = job.spec.dependencies.iter().filter(|it| it.kind == DependencyKind::Each);
        let unended = each
            .filter_map(|it| view.jobs.get(it.job))
            .map(|it| it.count(JobState::Pending) + it.count(JobState::Running));
        pending.saturating_sub(unended.max().unwrap_or(0)).min(room(job))
    };
    view.demand(startable, sees_tenant)
}
