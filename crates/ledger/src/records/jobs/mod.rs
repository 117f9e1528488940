//! Jobs, as far as they are stored. The ledger keeps them beside its allocations, so that a grant and its attempt commit
//! together, and decides nothing about them: `allotment-jobs` does.

mod indexes;
mod job;

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Name, ResourceRequest, Terms};
pub use indexes::{IndexRange, Indexes};
pub(crate) use job::Page;
pub use job::{Closure, Job, JobStatus};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use smallvec::SmallVec;

use crate::{AllocationId, Wait};

/// From 1.
pub type JobId = u32;

/// What was submitted. Only its walltime may change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSpec {
    /// Of each task. Its `job` is the job's id, and its `user` the Unix user that the job runs as.
    pub request: ResourceRequest,
    /// The same for jobs whose requests fare alike in the queue.
    pub shape: u64,
    pub wait: Wait,
    pub name: Name,
    pub key: Name,
    pub fingerprint: u64,
    pub actor: Name,
    pub submitted_unix_ms: i64,
    pub indexes: Indexes,
    pub is_array: bool,
    /// 0 for any number.
    pub max_running: u32,
    pub dependencies: Box<[Dependency]>,
    pub retries: u8,
    pub requeues: bool,
    pub begin_unix_ms: Option<i64>,
    /// It has no command, and its client starts steps.
    pub is_interactive: bool,
    /// What nodes are told to run, as they get it.
    pub work: ByteBuf,
    /// The rest of that. Many jobs share one, so it is stored apart.
    #[serde(skip)]
    pub environment: Arc<ByteBuf>,
    pub lines: Lines,
}

impl JobSpec {
    /// Of its work and its lines, without the environment that it may share.
    pub fn own_bytes(&self) -> usize {
        self.work.len() + self.lines.text.len() + size_of_val(&*self.lines.ends)
    }
}

/// One for each task of an array, by index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lines {
    text: String,
    ends: Vec<u32>,
}

impl Lines {
    pub fn new(lines: &[String]) -> Self {
        let ends = lines.iter().scan(0, |end, line| {
            *end += line.len() as u32;
            Some(*end)
        });
        Self { text: lines.concat(), ends: ends.collect() }
    }

    pub fn get(&self, index: u32) -> Option<&str> {
        let (end, before) = (*self.ends.get(index as usize)?, self.ends[..index as usize].last());
        self.text.get(before.map_or(0, |&start| start as usize)..end as usize)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dependency {
    pub job: JobId,
    pub kind: DependencyKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DependencyKind {
    Success,
    Any,
    Failure,
    Each,
}

/// Of a job, a task or an attempt. Counts are stored in this order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    OutOfMemory,
    Preempted,
    NodeFailed,
}

impl JobState {
    /// The endings that are no success.
    pub const FAILURES: [Self; 6] =
        [Self::Failed, Self::Cancelled, Self::TimedOut, Self::OutOfMemory, Self::Preempted, Self::NodeFailed];

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }

    pub fn is_failure(self) -> bool {
        self.has_ended() && self != Self::Succeeded
    }
}

/// How an attempt has ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub state: JobState,
    pub exit_code: Option<u8>,
    /// 0 for none.
    pub signal: u8,
    pub peak_memory_kib: u32,
    pub took_ms: u64,
    pub cpu_ms: u64,
    /// A thin pointer, since few have one.
    pub reason: Option<Arc<String>>,
}

impl Ending {
    pub fn because(state: JobState, reason: impl Into<String>) -> Self {
        Self { state, reason: Some(Arc::new(reason.into())), ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredAttempt", into = "StoredAttempt")]
pub struct Attempt {
    /// Its number.
    pub allocation: u64,
    /// One to a line, and after a tab its `cpu_millis`. For most that takes no memory of its own.
    nodes: Name,
    pub started_unix_ms: i64,
    /// Its state is `Running` until it has ended.
    pub ending: Ending,
}

#[derive(Serialize, Deserialize)]
struct StoredAttempt {
    allocation: u64,
    nodes: SmallVec<[Name; 1]>,
    cpu_millis: Option<u64>,
    started_unix_ms: i64,
    ending: Ending,
}

impl From<StoredAttempt> for Attempt {
    fn from(StoredAttempt { allocation, nodes, cpu_millis, started_unix_ms, ending }: StoredAttempt) -> Self {
        let nodes = match (&*nodes, cpu_millis) {
            ([only], None) => only.clone(),
            (all, None) => all.join("\n").into(),
            (all, Some(millis)) => format!("{}\t{millis}", all.join("\n")).into(),
        };
        Self { allocation, nodes, started_unix_ms, ending }
    }
}

impl From<Attempt> for StoredAttempt {
    fn from(attempt: Attempt) -> Self {
        let (nodes, cpu_millis) = (attempt.nodes().map(Name::from).collect(), attempt.cpu_millis());
        let Attempt { allocation, started_unix_ms, ending, .. } = attempt;
        Self { allocation, nodes, cpu_millis, started_unix_ms, ending }
    }
}

impl Attempt {
    /// The first runs its command.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.nodes.split('\t').take(1).flat_map(|nodes| nodes.split('\n'))
    }

    /// As in [`LiveAttempt`].
    pub fn cpu_millis(&self) -> Option<u64> {
        self.nodes.split_once('\t')?.1.parse().ok()
    }

    pub fn node(&self) -> &str {
        self.nodes().next().unwrap_or_default()
    }
}

/// One that has started, or was cancelled or retried by itself. [`Job::state_of`] gives its state.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    index: u32,
    state: JobState,
    /// The job's, when this was last written.
    round: u16,
    /// How many of its retries it has used.
    failures: u8,
    last: Option<Attempt>,
    earlier: Option<Arc<Vec<Attempt>>>,
}

// A million ended tasks are to take under 100 MB.
const _: () = assert!(size_of::<Task>() <= 88);

impl Task {
    /// Oldest first.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.earlier.iter().flat_map(|earlier| earlier.iter()).chain(&self.last)
    }

    pub fn last(&self) -> Option<&Attempt> {
        self.last.as_ref()
    }
}

/// An attempt that is not known to have stopped on all of its nodes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveAttempt {
    pub job: JobId,
    pub index: u32,
    /// From 1.
    pub number: u32,
    pub allocation: AllocationId,
    pub started_unix_ms: i64,
    /// The first runs the command.
    pub hosts: Box<[Host]>,
    /// What it was granted, where its request may not tell: with whole nodes, or beside GPUs.
    pub cpu_millis: Option<u64>,
    /// Why the broker has it stopped.
    pub stop: Option<Ending>,
    /// Of its command, while its other nodes stop.
    pub ending: Option<Ending>,
}

/// A node, with hashes of the machine that was it when an attempt started, and of that machine's boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub node: Name,
    pub machine: u64,
    pub boot: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JobEvent {
    /// The job's, which have its id.
    pub terms: Arc<Terms>,
    pub change: JobChange,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobChange {
    Submitted(Arc<JobSpec>),
    Held(bool),
    /// The walltime of the attempts that have yet to start, and the job's shape with that.
    Walltime(Option<Duration>, u64),
    /// Its pending tasks end in this state, and those that run are not tried again.
    Closed(JobState, Name),
    /// The tasks that have ended without success become pending.
    Retried,
    /// Its last task has.
    Ended(JobState),
    Forgotten,
    Started(Arc<LiveAttempt>),
    Stopping(Arc<LiveAttempt>),
    /// `next` is the task's state afterwards.
    AttemptEnded {
        index: u32,
        number: u32,
        allocation: AllocationId,
        attempt: Attempt,
        next: JobState,
        failures: u8,
    },
    /// One that does not run is cancelled, or becomes pending.
    TaskSet(u32, JobState),
}

impl JobEvent {
    /// About how many bytes it keeps in memory.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.change {
                JobChange::Submitted(spec) => spec.own_bytes() + spec.environment.len(),
                JobChange::Started(live) | JobChange::Stopping(live) => size_of_val(&*live.hosts),
                _ => 0,
            }
    }
}
