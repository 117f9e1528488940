//! Submitting jobs, and following them.

mod interactive;
mod submission;

use std::time::{Duration, SystemTime};

use allotment_proto::pb::{
    self, job_service_client::JobServiceClient as Stub, submit_response::Result as Response,
};
pub use interactive::Interactive;
pub use submission::Submission;
use tokio::sync::mpsc::{Sender, channel};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::bookings::unix_ms;
use crate::error::required;
use crate::message::{call, message, millis, setters};
use crate::retry::{Miss, reopen_pause};
use crate::{Answer, Channel, Client, Error};

/// Which jobs to list. By default, those of every user that have not ended.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct JobFilter(pb::ListJobsRequest);

impl JobFilter {
    /// One that passes all that have not ended.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Also those that have ended.
        pub fn all(all: bool) => all;
        /// Also those that have ended since then.
        pub fn since(time: SystemTime) => since_unix_ms through unix_ms;
        /// Only this tenant's.
        pub fn tenant(tenant: impl Into<String>) => tenant;
        /// Only this user's.
        pub fn user(user: impl Into<String>) => user;
        /// Only those of the Unix user that the credential proves.
        pub fn own(own: bool) => own;
        /// Has `job_details` give each job's work too, less its script.
        #[doc(hidden)]
        pub fn with_work(with_work: bool) => with_work;
    }

    /// Only the job of this id if it is known, or of another that is added.
    pub fn id(mut self, id: u32) -> Self {
        self.0.ids.push(id);
        self
    }

    /// Only those of this name, or of another that is added.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.names.push(name.into());
        self
    }

    /// Only those in this state, or in another that is added, ended or not.
    pub fn state(mut self, state: pb::JobState) -> Self {
        self.0.states.push(state.into());
        self
    }
}

/// Which tasks of a job to get. By default, its first 1,000.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct TaskFilter(pb::GetJobRequest, Option<usize>);

impl TaskFilter {
    /// One that passes the first 1,000.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Goes on from an earlier answer's `next_page_token`.
        pub fn page_token(token: impl Into<String>) => page_token;
    }

    /// Only those in this state, or in another that is added.
    pub fn state(mut self, state: pb::JobState) -> Self {
        self.0.states.push(state.into());
        self
    }

    /// Up to so many, and at least 1.
    pub fn max_tasks(self, tasks: usize) -> Self {
        Self(self.0, Some(tasks))
    }
}

/// A job that is accepted.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Submitted {
    /// As it stands.
    pub job: pb::Job,
    /// The broker knew the key that you gave, so this is the job that it made earlier.
    pub repeated: bool,
}

/// What to do with a job or a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobAction {
    /// Pending tasks never start, and running ones are stopped.
    Cancel,
    /// No more tasks start. It is for a whole job.
    Hold,
    /// Undoes a hold.
    Resume,
    /// The tasks that have ended without success run again.
    Retry,
    /// One task is stopped if it runs, and runs again.
    Requeue,
    /// Sends the signal of this number to those processes of the running tasks.
    Signal(i32, pb::SignalTarget),
    /// Sets the walltime of the attempts that have yet to start. It is for a whole job.
    Walltime(Option<Duration>),
}

/// What an attempt has printed, as it arrives.
#[derive(Debug)]
#[must_use]
pub struct Log {
    client: Client,
    call: pb::ReadLogRequest,
    stream: Option<Streaming<pb::LogPiece>>,
}

impl Log {
    /// That of this attempt, from 1, and not of the last.
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.call.attempt = attempt;
        self
    }

    /// Waits for a pending task to start, and goes on until the attempt has ended.
    pub fn follow(mut self, follow: bool) -> Self {
        self.call.follow = follow;
        self
    }

    /// Starts at this byte.
    pub fn offset(mut self, offset: u64) -> Self {
        self.call.offset = offset;
        self
    }

    /// Settles on an attempt, or else a retry that starts meanwhile would be taken for the rest of this one.
    async fn find_attempt(&mut self) -> Result<(), Error> {
        let pb::ReadLogRequest { id, index, attempt, follow, .. } = self.call;
        loop {
            let task = match self.client.task(id, index).await {
                Err(Error::Unreachable { .. }) if follow => continue,
                found => found?,
            };
            if !follow || task.state() != pb::JobState::Pending || (1..=task.attempts).contains(&attempt) {
                self.call.attempt = if attempt == 0 { task.attempts } else { attempt };
                return Ok(());
            }
            tokio::time::sleep(reopen_pause()).await;
        }
    }

    /// The next piece, or `None` at the end. A piece whose offset is past the end of the last follows output that the node
    /// has dropped. It resumes where it was when the broker or the agent restarts.
    pub async fn next(&mut self) -> Result<Option<pb::LogPiece>, Error> {
        // One that follows waits for as long as the task may run on.
        let mut patience =
            if self.call.follow { Duration::MAX } else { self.client.timeout().min(LOG_PATIENCE) };
        if self.stream.is_none() && (self.call.attempt == 0 || self.call.follow) {
            self.find_attempt().await?;
        }
        loop {
            let open = async |to| match Stub::new(to).read_log(self.call).await {
                // The broker is there, so another would do no better.
                Err(status) if is_of_node(&status) => Ok(Err(status)),
                opened => Ok(Ok(opened?.into_inner())),
            };
            let piece = match &mut self.stream {
                Some(stream) => stream.message().await,
                none => match self.client.retry(patience.max(self.client.timeout()), open).await? {
                    Ok(stream) => none.insert(stream).message().await,
                    Err(status) => Err(status),
                },
            };
            match piece {
                Ok(piece) => {
                    return Ok(piece.inspect(|it| self.call.offset = it.offset + it.data.len() as u64));
                }
                Err(status) if Miss::of(&status).is_none() || patience.is_zero() => {
                    let is_of_node = is_of_node(&status);
                    return Err(if is_of_node {
                        Error::from_status(&status)
                    } else {
                        self.client.broken(&status)
                    });
                }
                Err(_) => self.stream = None,
            }
            let pause = reopen_pause();
            patience = patience.saturating_sub(pause);
            tokio::time::sleep(pause).await;
        }
    }
}

fn is_of_node(status: &Status) -> bool {
    allotment_proto::error_reason(status) == pb::ErrorReason::NodeAway
}

/// For the agent of a log's node to come back.
const LOG_PATIENCE: Duration = Duration::from_secs(3);

impl Client {
    /// Submits a job, which is on disk when this returns. A rejection says why it could never run.
    pub async fn submit_job(&self, submission: &Submission) -> Result<Answer<Submitted>, Error> {
        let call = submission.to_call()?;
        let answer = self.retry(self.timeout(), |to| to.submit(&call)).await?;
        // A retry of this call is no repeat to its caller.
        let repeated = answer.repeated && submission.has_key();
        match required(answer.result, "result")? {
            Response::Job(job) => Ok(Answer::Granted(Submitted { job, repeated })),
            Response::Rejection(rejection) => Ok(Answer::Rejected(rejection)),
            _ => Err(Error::lacks("job")),
        }
    }

    /// The jobs that pass the filter, oldest first.
    pub async fn jobs(&self, JobFilter(filter): &JobFilter) -> Result<Vec<pb::Job>, Error> {
        let (mut jobs, mut page_token) = (Vec::new(), String::new());
        loop {
            let page = call!(self, list_jobs, ListJobsRequest { page_token, ..filter.clone() }).await?;
            jobs.extend(page.jobs);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(jobs);
            }
        }
    }

    /// The same, each with its request and its tasks in any of `task_states`, or in all if there
    /// are none. Of a run of tasks that have never started it has the first, which counts the others as `alike`.
    #[doc(hidden)]
    pub async fn job_details(
        &self,
        JobFilter(filter): &JobFilter,
        task_states: &[pb::JobState],
    ) -> Result<Vec<pb::GetJobResponse>, Error> {
        let states: Vec<i32> = task_states.iter().map(|&it| it.into()).collect();
        let (mut all, mut page_token) = (Vec::new(), String::new());
        loop {
            let task_states = states.clone();
            let page = call!(
                self,
                list_jobs,
                ListJobsRequest { page_token, details: true, task_states, ..filter.clone() }
            )
            .await?;
            for mut job in page.details {
                let id = job.job.as_ref().map_or(0, |job| job.id);
                while !job.next_page_token.is_empty() {
                    let (page_token, states) = (job.next_page_token, states.clone());
                    let next =
                        call!(self, get_job, GetJobRequest { id, states, page_token, fold: true }).await?;
                    job.tasks.extend(next.tasks);
                    job.next_page_token = next.next_page_token;
                }
                all.push(job);
            }
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(all);
            }
        }
    }

    /// A job with the tasks that pass the filter. Its `next_page_token` is empty unless there may be more.
    pub async fn job(
        &self,
        id: u32,
        TaskFilter(filter, most): &TaskFilter,
    ) -> Result<pb::GetJobResponse, Error> {
        const PAGE: usize = 1000;
        let page = |page_token, left: usize| {
            let page_size = left.clamp(1, PAGE) as i32;
            call!(self, get_job, GetJobRequest { id, page_size, page_token, ..filter.clone() })
        };
        let most = most.unwrap_or(PAGE);
        let mut whole = page(filter.page_token.clone(), most).await?;
        while whole.tasks.len() < most && !whole.next_page_token.is_empty() {
            let next = page(whole.next_page_token, most - whole.tasks.len()).await?;
            whole.tasks.extend(next.tasks);
            whole.next_page_token = next.next_page_token;
        }
        Ok(whole)
    }

    /// One task, with its attempts. A job that is no array has only the index 0.
    pub async fn task(&self, id: u32, index: u32) -> Result<pb::Task, Error> {
        required(self.job_with_task(id, index).await?.tasks.pop(), "task")
    }

    #[doc(hidden)]
    pub async fn job_with_task(&self, id: u32, index: u32) -> Result<pb::GetJobResponse, Error> {
        call!(self, get_job, GetJobRequest { id, index: Some(index) }).await
    }

    /// Waits until a job has ended, through any outage of the broker. `progress` sees it about once a second until then.
    pub async fn wait_for_job(&self, id: u32, mut progress: impl FnMut(&pb::Job)) -> Result<pb::Job, Error> {
        loop {
            let wait =
                async |to| Ok(Stub::new(to).wait_job(message!(WaitJobRequest { id })).await?.into_inner());
            let job = required(self.retry(Duration::MAX, wait).await?.job, "job")?;
            if job.ended_unix_ms.is_some() {
                return Ok(job);
            }
            progress(&job);
        }
    }

    /// Acts on a job, or on its task of that `index`.
    pub async fn change_job(
        &self,
        id: u32,
        index: Option<u32>,
        action: JobAction,
    ) -> Result<pb::ChangeJobResponse, Error> {
        let mut call = message!(ChangeJobRequest { id, index, key: rand::random() });
        let kind = match action {
            JobAction::Cancel => pb::JobAction::Cancel,
            JobAction::Hold => pb::JobAction::Hold,
            JobAction::Resume => pb::JobAction::Resume,
            JobAction::Retry => pb::JobAction::Retry,
            JobAction::Requeue => pb::JobAction::Requeue,
            JobAction::Signal(signal, target) => {
                (call.signal, call.target) = (signal, target.into());
                pb::JobAction::Signal
            }
            JobAction::Walltime(walltime) => {
                call.walltime_ms = walltime.map(millis);
                pb::JobAction::SetWalltime
            }
        };
        call!(self, change_job, ChangeJobRequest { action: kind.into(), ..call }).await
    }

    /// What a task has printed to standard output and error, in its last attempt.
    pub fn log(&self, id: u32, index: u32) -> Log {
        Log { client: self.clone(), call: message!(ReadLogRequest { id, index }), stream: None }
    }

    /// Opens a stream in both directions, whose first message is `first`.
    #[doc(hidden)]
    pub async fn open_streams<M: Clone, R, F>(
        &self,
        first: M,
        call: impl Fn(Channel, ReceiverStream<M>) -> F,
    ) -> Result<(Sender<M>, Streaming<R>), Error>
    where
        F: Future<Output = Result<tonic::Response<Streaming<R>>, Status>>,
    {
        let open = |to| {
            let (sender, receiver) = channel(1);
            _ = sender.try_send(first.clone());
            let calling = call(to, receiver.into());
            async move { Ok((sender, calling.await?.into_inner())) }
        };
        self.retry(self.timeout(), open).await
    }

    /// What has ended such a stream. It is [`Error::Unreachable`] if another may do better.
    #[doc(hidden)]
    pub fn stream_error(&self, status: &Status) -> Error {
        self.broken(status)
    }
}
