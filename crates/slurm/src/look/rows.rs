//! Slurm's view of jobs: a row for each task that has started, and one for the rest of an array.

use std::collections::HashMap;

use allotment_client::pb::{self, JobState};
use allotment_client::{Client, Error, FIRST_TASK_NUMBER, JobFilter};
use anyhow::Context as _;
use itertools::Itertools;

use crate::DEFAULT_PARTITION;
use crate::launch::shim::Script;
use crate::launch::{Context, TAG};
use crate::text::options::Options;
use crate::text::values::{self, Range};
use crate::text::{hostlist, time};

const STATES: [(JobState, &str, &str); 9] = [
    (JobState::Pending, "PENDING", "PD"),
    (JobState::Running, "RUNNING", "R"),
    (JobState::Succeeded, "COMPLETED", "CD"),
    (JobState::Failed, "FAILED", "F"),
    (JobState::Cancelled, "CANCELLED", "CA"),
    (JobState::TimedOut, "TIMEOUT", "TO"),
    (JobState::OutOfMemory, "OUT_OF_MEMORY", "OOM"),
    (JobState::Preempted, "PREEMPTED", "PR"),
    (JobState::NodeFailed, "NODE_FAIL", "NF"),
];
/// No job is ever in one of these.
const OTHER_STATES: &str =
    "BOOT_FAIL BF CONFIGURING CF COMPLETING CG DEADLINE DL RESV_DEL_HOLD RD REQUEUE_FED RF REQUEUE_HOLD RH
    REQUEUED RQ RESIZING RS REVOKED RV SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST SUSPENDED S";

/// Those that an option lists, if it is given.
pub fn states(options: &Options, option: &str) -> anyhow::Result<Option<Vec<JobState>>> {
    let mut states = Vec::new();
    for given in options.list(option) {
        let word = given.to_uppercase();
        let known =
            STATES.iter().filter(|it| ["ALL", it.1, it.2].contains(&&*word)).map(|it| it.0).collect_vec();
        anyhow::ensure!(
            !known.is_empty() || OTHER_STATES.split_ascii_whitespace().contains(&&*word),
            "Invalid job state specified: {given}\nValid job states include: {}",
            STATES.iter().map(|it| it.1).join(",")
        );
        states.extend(known);
    }
    Ok(options.has(option).then(|| states.into_iter().unique().collect()))
}

/// `12`, `12_3`, `12_[3-5]` or `12.batch`.
#[derive(Clone)]
pub struct Target {
    pub id: u32,
    pub indexes: Option<Vec<Range>>,
    pub step: Option<String>,
}

impl Target {
    pub fn read(text: &str) -> anyhow::Result<Self> {
        let (task, step) =
            text.split_once('.').map_or((text, None), |(task, step)| (task, Some(step.to_owned())));
        let (id, indexes) = task.split_once('_').unwrap_or((task, "*"));
        let indexes =
            if indexes == "*" { Some(None) } else { values::array(indexes).ok().map(|it| Some(it.0)) };
        let (id, indexes) =
            id.parse().ok().zip(indexes).with_context(|| format!("Invalid job id: {text}"))?;
        // Finding a task by its own id otherwise takes a look at every job.
        Ok(match (id >= FIRST_TASK_NUMBER).then(Context::enclosing).flatten().filter(|own| own.id == id) {
            Some(own) => Self { id: own.job, indexes: own.index.map(|it| vec![(it, it, 1)]), step },
            None => Self { id, indexes, step },
        })
    }

    /// Between commas or spaces.
    pub fn read_all<'a>(lists: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Vec<Self>> {
        lists.into_iter().flat_map(hostlist::split).map(Self::read).collect()
    }

    pub fn is_whole_job(&self) -> bool {
        self.id < FIRST_TASK_NUMBER && self.indexes.is_none()
    }
}

/// With no targets, all that pass the filter.
pub async fn fetch(
    client: &Client,
    filter: JobFilter,
    targets: &[Target],
    states: &[JobState],
) -> Result<Vec<pb::GetJobResponse>, Error> {
    /// That the broker takes in one call.
    const MOST_IDS: usize = 10_000;
    let ids = targets.iter().map(|it| it.id).unique().collect_vec();
    let is_narrow = ids.len() <= MOST_IDS && ids.iter().all(|&id| id < FIRST_TASK_NUMBER);
    client.job_details(&ids.into_iter().filter(|_| is_narrow).fold(filter, JobFilter::id), states).await
}

#[derive(Clone)]
pub struct Row<'a> {
    pub job: &'a pb::Job,
    pub request: &'a pb::TaskRequest,
    pub work: Option<&'a pb::Work>,
    pub task: &'a pb::Task,
    /// The tasks of an array that it stands for.
    pub indexes: Vec<Range>,
    pub is_folded: bool,
    /// Its job's place in the broker's queue.
    pub queued: Option<&'a pb::WaitingRequest>,
    /// It is the row of the script's step.
    pub is_step: bool,
}

/// The `count` indexes of an array from `first` on.
fn span(array: &[pb::IndexRange], first: u32, mut count: u32) -> Vec<Range> {
    let rest = &array[array.partition_point(|it| it.last < first)..];
    let take = |range: &pb::IndexRange| {
        let (first, step) = (range.first.max(first), range.step.max(1));
        let taken = count.min((range.last - first) / step + 1);
        count -= taken;
        Some((first, first + taken.checked_sub(1)? * step, step))
    };
    rest.iter().map_while(take).collect()
}

fn contains(ranges: &[Range], index: u32) -> bool {
    ranges
        .get(ranges.partition_point(|it| it.1 < index))
        .is_some_and(|&(first, _, step)| index >= first && (index - first).is_multiple_of(step))
}

/// Those that the targets name, or all if there are none. If it `unfolds`, each task has its own.
pub fn of<'a>(jobs: &'a [pb::GetJobResponse], targets: &[Target], unfolds: bool) -> Vec<Row<'a>> {
    let (by_id, mut rows): (HashMap<_, _>, _) =
        (targets.iter().into_group_map_by(|it| it.id), Vec::<Row>::new());
    for details in jobs {
        let Some((job, request)) = details.job.as_ref().zip(details.request.as_ref()) else { continue };
        let own = by_id.get(&job.id).map_or(&[][..], Vec::as_slice);
        let is_whole = targets.is_empty() || own.iter().any(|it| it.indexes.is_none());
        let named = own.iter().filter_map(|it| it.indexes.as_deref()).collect_vec();
        let mut folded = Vec::<Row>::new();
        for task in &details.tasks {
            let (indexes, work) = (span(&job.array, task.index, task.alike + 1), details.work.as_ref());
            let row =
                Row { job, request, work, task, indexes, is_folded: false, queued: None, is_step: false };
            if job.array.is_empty() || (task.attempts > 0 && (is_whole || by_id.contains_key(&task.number))) {
                rows.extend((is_whole || !job.array.is_empty()).then_some(row));
            } else if is_whole && !unfolds {
                match folded.iter_mut().find(|it| it.task.state == task.state) {
                    Some(earlier) => earlier.indexes.extend(row.indexes),
                    None => folded.push(Row { is_folded: true, ..row }),
                }
            } else if is_whole || !named.is_empty() {
                let each = row.indexes.iter().flat_map(|&range| values::indexes(range));
                let wanted =
                    each.filter(|&index| is_whole || named.iter().any(|ranges| contains(ranges, index)));
                rows.extend(wanted.map(|index| Row { indexes: vec![(index, index, 1)], ..row.clone() }));
            }
        }
        rows.append(&mut folded);
    }
    rows
}

impl Row<'_> {
    pub fn index(&self) -> Option<u32> {
        self.indexes.first().filter(|_| !self.is_folded).map(|it| it.0)
    }

    pub fn index_text(&self) -> String {
        let shows_limit = self.is_folded && self.is(JobState::Pending);
        values::show_array(&self.indexes, if shows_limit { self.job.max_running } else { 0 })
    }

    pub fn id(&self) -> String {
        match (self.indexes.is_empty(), self.is_folded) {
            (true, _) => self.job.id.to_string(),
            (_, true) => format!("{}_[{}]", self.job.id, self.index_text()),
            _ => format!("{}_{}", self.job.id, self.index_text()),
        }
    }

    pub fn raw_id(&self) -> u32 {
        if self.task.number == 0 { self.job.id } else { self.task.number }
    }

    /// In full, and in short.
    pub fn state(&self) -> (&'static str, &'static str) {
        let is_cut_off = self.is_step
            && [JobState::TimedOut, JobState::Preempted, JobState::NodeFailed].contains(&self.task.state());
        let state = if is_cut_off { JobState::Cancelled } else { self.task.state() };
        // Clients take UNKNOWN for success.
        STATES.iter().find(|it| it.0 == state).map_or(("PENDING", "PD"), |it| (it.1, it.2))
    }

    pub fn is(&self, state: JobState) -> bool {
        self.task.state() == state
    }

    /// The one that runs or has ended the task.
    pub fn attempt(&self) -> Option<&pb::Attempt> {
        self.task.history.last().filter(|_| !self.is(JobState::Pending))
    }

    pub fn ending(&self) -> Option<&pb::Ending> {
        self.attempt()?.ending.as_ref()
    }

    pub fn tag(&self, name: &str) -> Option<&str> {
        self.job.tags.iter().find(|it| it.0.strip_prefix(TAG) == Some(name)).map(|it| &**it.1)
    }

    pub fn count(&self, tag: &str) -> Option<i64> {
        self.tag(tag)?.parse().ok()
    }

    pub fn script(&self) -> Option<Script> {
        Script::from_words(&self.work?.wrapper)
    }

    pub fn partition(&self) -> &str {
        self.tag("partition").unwrap_or(DEFAULT_PARTITION)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        let all = self.attempt().into_iter().flat_map(|it| [&it.node].into_iter().chain(&it.other_nodes));
        all.map(|it| &**it).take(if self.is_step { 1 } else { usize::MAX })
    }

    pub fn node_list(&self) -> String {
        hostlist::compress(self.nodes().sorted_by_key(|it| hostlist::key(it)))
    }

    pub fn node_count(&self) -> i64 {
        if self.attempt().is_some() { self.nodes().count() as i64 } else { self.count("nodes").unwrap_or(1) }
    }

    /// The script's step has one node's part of the job.
    fn parts(&self) -> i64 {
        self.attempt().filter(|_| self.is_step).map_or(1, |it| it.other_nodes.len() as i64 + 1)
    }

    /// Of what it asks for.
    pub fn amount(&self, which: fn(&pb::Amounts) -> i64) -> i64 {
        self.request.asked.as_ref().map_or(0, which) / self.parts()
    }

    pub fn cpus(&self) -> i64 {
        let held = self.attempt().and_then(|it| Some(it.granted_cpu_millis? / self.parts()));
        (held.unwrap_or_else(|| self.amount(|it| it.cpu_millis)) + 999) / 1000
    }

    pub fn start_ms(&self) -> Option<i64> {
        self.attempt().map(|it| it.started_unix_ms)
    }

    pub fn end_ms(&self) -> Option<i64> {
        match self.task.state() {
            JobState::Pending | JobState::Running => None,
            _ => self
                .start_ms()
                .zip(self.ending())
                .map(|(start, it)| start + it.took_ms)
                .or(self.job.ended_unix_ms)
                .or(Some(self.job.submitted_unix_ms)),
        }
    }

    pub fn elapsed(&self) -> u64 {
        self.start_ms()
            .map_or(0, |start| (self.end_ms().unwrap_or_else(time::now_ms) - start).max(0) as u64 / 1000)
    }

    pub fn limit(&self) -> Option<u64> {
        self.attempt()
            .and_then(|it| it.walltime_ms)
            .or(self.request.walltime_ms)
            .map(|ms| ms.unsigned_abs() / 1000)
    }

    /// By the filters that `squeue`, `sacct` and `scancel` have in common.
    pub fn passes(&self, options: &Options, users: &[String], nodes: &[String]) -> bool {
        (users.is_empty() || users.contains(&self.job.user))
            && (nodes.is_empty() || self.nodes().any(|node| nodes.iter().any(|it| it == node)))
            && self.partition().split(',').any(|it| options.passes("partition", it))
            && options.passes("name", &self.job.name)
            && options.passes("account", &self.job.tenant)
            && options.passes("reservation", &self.request.booking)
            && options.passes("qos", "normal")
            && options.passes("wckey", self.tag("wckey").unwrap_or_default())
    }
}

/// What the broker can do of those filters.
pub fn filter(options: &Options, users: &[String]) -> JobFilter {
    let filter = options.list("name").into_iter().fold(JobFilter::new(), JobFilter::name);
    if let [user] = users { filter.user(user) } else { filter }
}
