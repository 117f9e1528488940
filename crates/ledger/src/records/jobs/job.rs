//! A job with its tasks.
//!
//! Cancelling or retrying a whole job touches no task, so it costs the same for a million. It begins a new *round*
//! instead, and a task's state follows from its record and the round in which that was written.

use std::sync::Arc;

use allotment_resources::Name;
use allotment_resources::limits::FIRST_TASK_NUMBER;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Attempt, Ending, JobChange, JobId, JobSpec, JobState, StoredAttempt, Task};

/// Positions to a page. A frozen view makes a change copy one.
const PAGE: u32 = 64;

/// Those of its positions that have a record, by index.
pub(crate) type Page = Arc<Vec<Task>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Job {
    pub spec: Arc<JobSpec>,
    status: JobStatus,
    pages: imbl::OrdMap<u32, Page>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobStatus {
    pub is_held: bool,
    pub closure: Option<Closure>,
    pub started_unix_ms: Option<i64>,
    pub ended_unix_ms: Option<i64>,
    /// How many tasks have a record.
    pub records: u32,
    /// Of its tasks, by state.
    #[serde(deserialize_with = "leading")]
    counts: [u32; 9],
    round: u16,
    retried_in: u16,
}

/// From a list that may be shorter, so that a later release can add a state.
fn leading<'de, D: Deserializer<'de>, const N: usize>(from: D) -> Result<[u32; N], D::Error> {
    let counts = Vec::<u32>::deserialize(from)?;
    Ok(std::array::from_fn(|state| counts.get(state).copied().unwrap_or(0)))
}

/// Why the tasks that were pending never ran.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closure {
    pub state: JobState,
    pub reason: Name,
    /// How many it has ended.
    tasks: u32,
    round: u16,
}

impl std::ops::Deref for Job {
    type Target = JobStatus;

    fn deref(&self) -> &JobStatus {
        &self.status
    }
}

impl Job {
    /// With no status, all of its tasks are pending.
    pub fn new(spec: Arc<JobSpec>, status: Option<JobStatus>) -> Self {
        let all_pending = std::array::from_fn(|state| if state == 0 { spec.indexes.count() } else { 0 });
        let status = status.unwrap_or(JobStatus { counts: all_pending, ..JobStatus::default() });
        Self { spec, status, pages: imbl::OrdMap::new() }
    }

    pub fn id(&self) -> JobId {
        self.spec.request.job
    }

    /// Of its tasks.
    pub fn count(&self, state: JobState) -> u32 {
        self.counts[state as usize]
    }

    pub fn state(&self) -> JobState {
        let mut failures = JobState::FAILURES.into_iter().filter(|&state| self.count(state) > 0);
        match (failures.next(), failures.next()) {
            _ if self.count(JobState::Running) > 0 => JobState::Running,
            _ if self.count(JobState::Pending) > 0 => JobState::Pending,
            (None, _) => JobState::Succeeded,
            (Some(only), None) => only,
            _ => self.closure.as_ref().map_or(JobState::Failed, |closure| closure.state),
        }
    }

    /// Whether it can be cancelled, and retried, once more.
    pub fn has_rounds_left(&self) -> bool {
        self.round < u16::MAX - 2
    }

    pub fn task(&self, index: u32) -> Option<&Task> {
        let page = self.pages.get(&(self.spec.indexes.position(index)? / PAGE))?;
        page.binary_search_by_key(&index, |task| task.index).ok().map(|at| &page[at])
    }

    /// The first position from this one on whose task has a record, or else the number of tasks.
    pub fn next_recorded(&self, position: u32) -> u32 {
        let tasks = self.pages.range(position / PAGE..).flat_map(|(_, page)| page.iter());
        let mut positions = tasks.filter_map(|task| self.spec.indexes.position(task.index));
        positions.find(|&at| at >= position).unwrap_or_else(|| self.spec.indexes.count())
    }

    /// One number for a task. In an array it comes from its first grant, so that no ids are set aside for a million
    /// tasks that may never start.
    pub fn task_number(&self, index: u32) -> u32 {
        let first = || self.task(index)?.attempts().next();
        match self.spec.is_array {
            true => first()
                .map_or(0, |it| FIRST_TASK_NUMBER + (it.allocation % u64::from(FIRST_TASK_NUMBER)) as u32),
            false => self.id(),
        }
    }

    /// Of the task whose record that is.
    pub fn state_of(&self, task: Option<&Task>) -> JobState {
        self.closure
            .as_ref()
            .filter(|_| self.is_closed(task))
            .map_or_else(|| self.own_state(task), |it| it.state)
    }

    /// Whether the closure is what has ended it.
    pub fn is_closed(&self, task: Option<&Task>) -> bool {
        self.own_state(task) == JobState::Pending
            && task.map_or(self.closure.as_ref(), |task| self.closure_of(task)).is_some()
    }

    fn own_state(&self, task: Option<&Task>) -> JobState {
        let stands = |task: &&Task| !task.state.is_failure() || task.round >= self.retried_in;
        task.filter(stands).map_or(JobState::Pending, |task| task.state)
    }

    /// The closure that has come since the task's record was written.
    pub fn closure_of(&self, task: &Task) -> Option<&Closure> {
        self.closure.as_ref().filter(|closure| task.round < closure.round)
    }

    /// `None` for an index that it does not have.
    pub fn task_state(&self, index: u32) -> Option<JobState> {
        self.spec.indexes.position(index).map(|_| self.state_of(self.task(index)))
    }

    /// How many of its retries a task has used since it was last retried by hand.
    pub fn failures(&self, task: &Task) -> u8 {
        if task.round < self.retried_in { 0 } else { task.failures }
    }

    pub(crate) fn into_parts(self) -> (Arc<JobSpec>, JobStatus, impl Iterator<Item = Page>) {
        (self.spec, self.status, self.pages.into_iter().map(|(_, page)| page))
    }

    /// They come in order, and their pages may have had another size. `None` if it lacks one of them.
    pub(crate) fn restore_tasks(&mut self, tasks: &[Task]) -> Option<()> {
        let number = |task: &Task| Some(self.spec.indexes.position(task.index)? / PAGE);
        for some in tasks.chunk_by(|one, next| number(one) == number(next)) {
            let page = Arc::make_mut(self.pages.entry(number(&some[0])?).or_default());
            page.reserve_exact(some.len());
            page.extend_from_slice(some);
        }
        Some(())
    }

    /// `None` if the change is of a task that it does not have.
    pub(crate) fn apply(&mut self, change: &JobChange, unix_ms: i64) -> Option<()> {
        let status = &mut self.status;
        match change {
            JobChange::Submitted(_) | JobChange::Forgotten | JobChange::Stopping(_) => {}
            JobChange::Held(is_held) => status.is_held = *is_held,
            &JobChange::Walltime(walltime, shape) => {
                let spec = Arc::make_mut(&mut self.spec);
                (spec.request.terms_mut().walltime, spec.shape) = (walltime, shape);
            }
            JobChange::Ended(_) => status.ended_unix_ms = Some(unix_ms),
            JobChange::Closed(state, reason) => {
                status.round = status.round.saturating_add(1);
                // It takes the place of an earlier one, also for the tasks that that has ended.
                let earlier = status.closure.take().map_or(0, |it| {
                    status.counts[it.state as usize] -= it.tasks;
                    it.tasks
                });
                let tasks = earlier + std::mem::take(&mut status.counts[0]);
                status.counts[*state as usize] += tasks;
                status.closure =
                    Some(Closure { state: *state, reason: reason.clone(), tasks, round: status.round });
            }
            JobChange::Retried => {
                status.round = status.round.saturating_add(1);
                (status.retried_in, status.closure) = (status.round, None);
                for state in JobState::FAILURES {
                    status.counts[0] += std::mem::take(&mut status.counts[state as usize]);
                }
            }
            JobChange::Started(live) => {
                status.started_unix_ms.get_or_insert(live.started_unix_ms);
                let failures = self.task(live.index).map_or(0, |task| self.failures(task));
                let task = self.set(live.index, JobState::Running, failures)?;
                let attempt = Attempt::from(StoredAttempt {
                    allocation: live.allocation.number,
                    nodes: live.hosts.iter().map(|host| host.node.clone()).collect(),
                    cpu_millis: live.cpu_millis,
                    started_unix_ms: live.started_unix_ms,
                    ending: Ending { state: JobState::Running, ..Ending::default() },
                });
                if let Some(before) = task.last.replace(attempt) {
                    Arc::make_mut(task.earlier.get_or_insert_default()).push(before);
                }
            }
            JobChange::AttemptEnded { index, attempt, next, failures, .. } => {
                self.set(*index, *next, *failures)?.last = Some(attempt.clone());
            }
            JobChange::TaskSet(index, state) => _ = self.set(*index, *state, 0)?,
        }
        if self.count(JobState::Pending) > 0 {
            self.status.ended_unix_ms = None;
        }
        Some(())
    }

    fn set(&mut self, index: u32, state: JobState, failures: u8) -> Option<&mut Task> {
        let (position, task) = (self.spec.indexes.position(index)?, self.task(index));
        let (before, is_closed) = (self.state_of(task), self.is_closed(task));
        self.status.closure.iter_mut().for_each(|closure| closure.tasks -= u32::from(is_closed));
        self.status.counts[before as usize] -= 1;
        self.status.counts[state as usize] += 1;
        let page = Arc::make_mut(self.pages.entry(position / PAGE).or_default());
        let at = page.binary_search_by_key(&index, |task| task.index).unwrap_or_else(|at| {
            // Doubling from one, and never past a page, also after a copy has left no room.
            if page.len() == page.capacity() {
                page.reserve_exact((page.len() + 1).next_power_of_two() - page.len());
            }
            page.insert(at, Task { index, ..Task::default() });
            self.status.records += 1;
            at
        });
        let task = &mut page[at];
        (task.state, task.round, task.failures) = (state, self.status.round, failures);
        Some(task)
    }
}
