//! The jobs that are remembered, and their live attempts.

use std::hash::BuildHasher;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde_bytes::ByteBuf;

use super::Record;
use crate::{Job, JobChange, JobEvent, JobId, JobSpec, JobStatus, LiveAttempt, ReplayError, Task};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Jobs {
    by_id: imbl::OrdMap<JobId, Arc<Job>>,
    /// By the number of the allocation.
    live: imbl::OrdMap<u64, Arc<LiveAttempt>>,
    last_id: JobId,
    task_records: u64,
}

/// Some that were lately submitted. A workflow submits thousands of jobs with the same kilobytes.
pub(super) struct Environments([Arc<ByteBuf>; 256]);

impl Default for Environments {
    fn default() -> Self {
        let empty = Arc::<ByteBuf>::default();
        Self(std::array::from_fn(|_| empty.clone()))
    }
}

impl Environments {
    fn share(&mut self, spec: &Arc<JobSpec>) -> Arc<JobSpec> {
        let known = &mut self.0[usize::from(FixedState::default().hash_one(&spec.environment) as u8)];
        // A copy of an array's lines would cost more than it saves.
        if !Arc::ptr_eq(known, &spec.environment) && *known == spec.environment && !spec.is_array {
            return Arc::new(JobSpec { environment: known.clone(), ..JobSpec::clone(spec) });
        }
        known.clone_from(&spec.environment);
        spec.clone()
    }
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Arc<Job>> {
        self.by_id.get(&id)
    }

    /// Oldest first.
    pub fn after(&self, id: JobId) -> impl DoubleEndedIterator<Item = &Arc<Job>> {
        self.by_id.range((Bound::Excluded(id), Bound::Unbounded)).map(|(_, job)| job)
    }

    /// Newest first.
    pub fn before(&self, id: JobId) -> impl Iterator<Item = &Arc<Job>> {
        self.by_id.range(..id).rev().map(|(_, job)| job)
    }

    pub fn last_id(&self) -> JobId {
        self.last_id
    }

    /// By the number of its allocation.
    pub fn attempt(&self, allocation: u64) -> Option<&Arc<LiveAttempt>> {
        self.live.get(&allocation)
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Arc<LiveAttempt>> {
        self.live.values()
    }

    /// How many tasks of all jobs have a record.
    pub fn task_records(&self) -> u64 {
        self.task_records
    }

    pub(super) fn records(&self) -> u64 {
        (self.by_id.len() + self.live.len()) as u64 + self.task_records
    }

    pub(super) fn apply(
        &mut self,
        JobEvent { terms, change }: &JobEvent,
        unix_ms: i64,
        environments: &mut Environments,
    ) -> Result<(), ReplayError> {
        let unknown = || ReplayError::UnknownJob(terms.job);
        match change {
            JobChange::Submitted(spec) => self.insert(spec, None, environments),
            JobChange::Forgotten => {
                self.task_records -= u64::from(self.by_id.remove(&terms.job).ok_or_else(unknown)?.records);
                return Ok(());
            }
            JobChange::Started(live) | JobChange::Stopping(live) => self.insert_attempt(live.clone()),
            JobChange::AttemptEnded { allocation, .. } => {
                self.live.remove(&allocation.number).ok_or_else(unknown)?;
            }
            _ => {}
        }
        let job = Arc::make_mut(self.by_id.get_mut(&terms.job).ok_or_else(unknown)?);
        let before = job.records;
        job.apply(change, unix_ms).ok_or_else(unknown)?;
        self.task_records += u64::from(job.records - before);
        Ok(())
    }

    pub(super) fn insert(
        &mut self,
        spec: &Arc<JobSpec>,
        status: Option<JobStatus>,
        known: &mut Environments,
    ) {
        let job = Job::new(known.share(spec), status);
        self.note_id(job.id());
        self.task_records += u64::from(job.records);
        self.by_id.insert(job.id(), Arc::new(job));
    }

    pub(super) fn note_id(&mut self, id: JobId) {
        self.last_id = self.last_id.max(id);
    }

    pub(super) fn insert_attempt(&mut self, live: Arc<LiveAttempt>) {
        self.live.insert(live.allocation.number, live);
    }

    pub(super) fn restore_tasks(&mut self, id: JobId, tasks: &[Task]) -> Result<(), ReplayError> {
        let job = self.by_id.get_mut(&id).ok_or(ReplayError::UnknownJob(id))?;
        Arc::make_mut(job).restore_tasks(tasks).ok_or(ReplayError::UnknownJob(id))
    }

    pub(super) fn into_records(self) -> impl Iterator<Item = Record> {
        let jobs = self.by_id.into_iter().flat_map(|(id, job)| {
            let (spec, status, pages) = Arc::unwrap_or_clone(job).into_parts();
            let pages = pages.map(move |page| Record::Tasks(id, page));
            std::iter::once(Record::Job(spec, Box::new(status))).chain(pages)
        });
        let last = (self.last_id > 0).then_some(Record::LastJob(self.last_id));
        jobs.chain(self.live.into_iter().map(|(_, live)| Record::LiveAttempt(live))).chain(last)
    }
}
