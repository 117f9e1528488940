//! What users ask of jobs. Who may ask it is for the caller to check.

use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::{
    Allocation, Decision, Ending, Error, Job, JobChange, JobId, JobSpec, JobState, Ledger, Rejection,
    RequestKey, Wait,
};
use allotment_resources::{Name, ResourceRequest};

use crate::history::MAX_WORK_BYTES;
use crate::queueing::cancelled_by;
use crate::readiness::forgotten_dependency;
use crate::{Dispatcher, key_of};

pub enum Submitted {
    /// In a dry run, its id is 0.
    Job(Arc<Job>),
    /// Its key is known.
    Repeated(Arc<Job>),
    /// It could never run.
    Rejected(Box<Rejection>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Cancel,
    Hold,
    Resume,
    Retry,
    Requeue,
    Signal(Signal),
    Walltime(Option<Duration>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Signal {
    /// 0 for none.
    pub number: i32,
    /// Which processes get it, in the terms of the nodes.
    pub target: i32,
    /// Or else only to the node of the command.
    pub goes_to_all_nodes: bool,
}

fn known(ledger: &Ledger, id: JobId) -> Result<&Arc<Job>, Error> {
    ledger.jobs().get(id).ok_or(Error::UnknownJob(id))
}

fn why_never(
    ledger: &mut Ledger,
    request: &ResourceRequest,
    wait: Wait,
) -> Result<Option<Box<Rejection>>, Error> {
    let rejection = match ledger.request(request, &RequestKey::default(), true) {
        Ok(Decision::Rejected(rejection)) => rejection,
        // Its tasks wait until the ledger has room.
        Ok(_) | Err(Error::TooManyAllocations(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    Ok(Some(rejection).filter(|it| !ledger.may_wait(request, wait, it)))
}

impl Dispatcher {
    /// It gives `spec` its id and its time.
    pub fn submit(
        &mut self,
        ledger: &mut Ledger,
        mut spec: JobSpec,
        is_held: bool,
        dry_run: bool,
    ) -> Result<Submitted, Error> {
        if let Some(&id) = key_of(&spec).and_then(|key| self.keys.get(&key)) {
            let job = known(ledger, id)?.clone();
            let is_same = job.spec.fingerprint == spec.fingerprint;
            return if is_same {
                Ok(Submitted::Repeated(job))
            } else {
                Err(Error::KeyOfJob { key: spec.key, id })
            };
        }
        spec.dependencies.iter().try_for_each(|dependency| known(ledger, dependency.job).map(drop))?;
        let most = ledger.settings().max_jobs;
        let id = ledger.jobs().last_id().checked_add(1).filter(|_| (self.active.len() as u64) < most);
        let id = id.ok_or(Error::TooManyJobs(most))?;
        if self.work_bytes.total > 2 * MAX_WORK_BYTES {
            return Err(Error::TooMuchWork);
        }
        if let Some(rejection) = why_never(ledger, &spec.request, spec.wait)? {
            return Ok(Submitted::Rejected(rejection));
        }
        spec.submitted_unix_ms = ledger.unix_ms();
        if dry_run {
            return Ok(Submitted::Job(Arc::new(Job::new(Arc::new(spec), None))));
        }
        spec.request.terms_mut().job = id;
        let spec = Arc::new(spec);
        self.record(ledger, &spec, JobChange::Submitted(spec.clone()));
        if is_held {
            self.record(ledger, &spec, JobChange::Held(true));
        }
        self.submitted += 1;
        known(ledger, id).cloned().map(Submitted::Job)
    }

    /// Of a job, or of its task at `index`. It says how many tasks that concerned. A retry or a signal with the `key` of
    /// the last does nothing.
    pub fn change(
        &mut self,
        ledger: &mut Ledger,
        (id, index): (JobId, Option<u32>),
        action: Action,
        key: u64,
        actor: &Name,
    ) -> Result<u32, Error> {
        let has_key = key != 0 && matches!(action, Action::Retry | Action::Requeue | Action::Signal(_));
        if has_key && self.last_keys.get(&id) == Some(&key) {
            return Ok(0);
        }
        let tasks = self.act(ledger, (id, index), action, actor)?;
        self.last_keys.extend(has_key.then_some((id, key)));
        Ok(tasks)
    }

    fn act(
        &mut self,
        ledger: &mut Ledger,
        (id, index): (JobId, Option<u32>),
        action: Action,
        actor: &Name,
    ) -> Result<u32, Error> {
        let job = known(ledger, id)?;
        let task =
            index.map(|it| job.task_state(it).map(|state| (it, state)).ok_or(Error::UnknownTask(id, it)));
        let (task, spec) = (task.transpose()?, job.spec.clone());
        let unfit = |problem: &str| Err(Error::Unfit { field: "action".into(), problem: problem.into() });
        let live = self.active.get(&id).into_iter().flat_map(|active| &active.live);
        let mut live = live
            .filter_map(|&it| ledger.jobs().attempt(it))
            .filter(|it| index.is_none_or(|at| at == it.index));
        let (pending, running) = (job.count(JobState::Pending), job.count(JobState::Running));
        let (change, tasks) = match (action, task) {
            (Action::Signal(signal), _) => {
                let reached = live.filter(|it| {
                    let hosts = if signal.goes_to_all_nodes { &it.hosts[..] } else { &it.hosts[..1] };
                    hosts
                        .iter()
                        .filter(|host| self.nodes.signal(it.allocation.number, &host.node, signal))
                        .count()
                        > 0
                });
                return Ok(reached.count() as u32);
            }
            (Action::Hold | Action::Resume | Action::Walltime(_), Some(_)) => {
                return unfit("is for a whole job; leave the task's index out");
            }
            (Action::Walltime(walltime), None)
                if spec.request.walltime == walltime || pending + running == 0 =>
            {
                (None, pending)
            }
            (Action::Walltime(walltime), None) => {
                let mut request = spec.request.clone();
                request.terms_mut().walltime = walltime;
                if let Some(rejection) = why_never(ledger, &request, spec.wait)? {
                    return unfit(&format!("would leave a job that could never run: {rejection}"));
                }
                self.withdraw(ledger, id, 0);
                self.leave_line(spec.shape, id);
                let of = |it: Option<Duration>| it.map_or(0, |it| it.as_millis() as u64);
                (
                    Some(JobChange::Walltime(
                        walltime,
                        spec.shape ^ of(spec.request.walltime) ^ of(walltime),
                    )),
                    pending,
                )
            }
            (Action::Hold | Action::Resume, None) => {
                let is_held = action == Action::Hold;
                let is_new = job.is_held != is_held && (!is_held || pending + running > 0);
                (is_new.then_some(JobChange::Held(is_held)), pending)
            }
            (Action::Cancel, None) => {
                // A repeat changes nothing, and must not use up the job's rounds.
                let closure = |index| job.closure_of(job.task(index)?).map(|it| it.state);
                let is_new = pending > 0 || live.any(|it| closure(it.index) != Some(JobState::Cancelled));
                (
                    is_new.then(|| JobChange::Closed(JobState::Cancelled, cancelled_by(actor))),
                    pending + running,
                )
            }
            (Action::Cancel, Some((index, JobState::Pending))) => {
                (Some(JobChange::TaskSet(index, JobState::Cancelled)), 1)
            }
            (Action::Cancel, Some(_)) => {
                let Some(number) = live.next().map(|it| it.allocation.number) else { return Ok(0) };
                self.stop(ledger, number, Ending::because(JobState::Cancelled, cancelled_by(actor)));
                (None, 1)
            }
            (Action::Retry | Action::Requeue, _) if spec.is_interactive => {
                return unfit("cannot retry an interactive job; start another");
            }
            (Action::Requeue, None) => return unfit("is for one task; give its index"),
            (Action::Requeue, Some((_, JobState::Pending))) => (None, 0),
            (Action::Requeue, Some((_, JobState::Running))) => {
                let Some(number) = live.next().map(|it| it.allocation.number) else { return Ok(0) };
                self.stop(ledger, number, Ending::because(JobState::Pending, format!("requeued by {actor}")));
                (None, 1)
            }
            (Action::Retry, _) if !job.has_rounds_left() => {
                return unfit("cannot retry the job any more; submit it anew");
            }
            (Action::Retry | Action::Requeue, _)
                if let Some(other) = forgotten_dependency(ledger.jobs(), job) =>
            {
                return unfit(&format!(
                    "cannot retry a job that depends on job {other}, whose outcome is forgotten; submit it anew"
                ));
            }
            (Action::Requeue, Some((index, _))) => (Some(JobChange::TaskSet(index, JobState::Pending)), 1),
            (Action::Retry, None) => {
                let failed: u32 = JobState::FAILURES.into_iter().map(|state| job.count(state)).sum();
                ((failed > 0).then_some(JobChange::Retried), failed)
            }
            (Action::Retry, Some((index, state))) => (
                state.is_failure().then_some(JobChange::TaskSet(index, JobState::Pending)),
                state.is_failure().into(),
            ),
        };
        change.into_iter().for_each(|change| self.record(ledger, &spec, change));
        self.settle(ledger);
        Ok(tasks)
    }

    /// The client of an interactive job is there, and may say how its command has ended. This gives the job's grant.
    pub fn keep(
        &mut self,
        ledger: &mut Ledger,
        id: JobId,
        ending: Option<Ending>,
    ) -> Option<Arc<Allocation>> {
        *self.client_heard_at.get_mut(&id)? = ledger.now();
        let number = *self.active.get(&id)?.live.first()?;
        if ending.is_some() {
            self.amend(ledger, number, |live| live.ending = live.ending.take().or(ending));
        }
        ledger.allocation(ledger.jobs().attempt(number)?.allocation)
    }

    pub(crate) fn cancel_unattended(&mut self, ledger: &mut Ledger) {
        let (grace, now) = (ledger.settings().session_grace(), ledger.now());
        let gone: Vec<_> =
            self.client_heard_at.extract_if(.., |_, heard| *heard + grace < now).map(|(id, _)| id).collect();
        for id in gone {
            let Some(spec) =
                ledger.jobs().get(id).filter(|job| job.closure.is_none()).map(|job| job.spec.clone())
            else {
                continue;
            };
            self.record(ledger, &spec, JobChange::Closed(JobState::Cancelled, "its client is gone".into()));
        }
    }
}
