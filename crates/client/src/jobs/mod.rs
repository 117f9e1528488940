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
        /// Has [`Client::job_details`] give each job's work too, less its script.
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
    /// Sends the signal of this number to the running tasks.
    Signal(i32),
    /// The same, to some of their processes.
    SignalTo(i32, pb::SignalTarget),
    /// Sets the walltime of the attempts that have yet to start. It is for a whole job.
    Walltime(Option<Duration>),
}

/// What an attempt has printed, as it arrives.
#[derive(Debug)]
pub struct Log {
    client: Client,
    call: pb::ReadLogRequest,
    stream: Option<Streaming<pb::LogPiece>>,
}

impl Log {
    /// The next piece, or `None` at the end. A piece whose offset is past the end of the last follows output that the node
    /// has dropped. It resumes where it was when the broker or the agent restarts.
    pub async fn next(&mut self) -> Result<Option<pb::LogPiece>, Error> {
        // One that follows waits for as long as the task may run on.
        let mut patience =
            if self.call.follow { Duration::MAX } else { self.client.timeout().min(LOG_PATIENCE) };
        // Or else a retry that starts meanwhile would be taken for the rest of this one.
        if self.call.attempt == 0 {
            self.call.attempt = self
                .client
                .task(self.call.id, self.call.index)
                .await?
                .tasks
                .pop()
                .map_or(0, |it| it.attempts);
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
    pub async fn submit_job(&self, submission: &Submission) -> Result<Answer<pb::Job>, Error> {
        let call = submission.to_call()?;
        let answer = self.retry(self.timeout(), |to| to.submit(&call)).await?;
        match required(answer.result, "result")? {
            Response::Job(job) => Ok(Answer::Granted(job)),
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

    /// A job with its first tasks in any of `states`, or in all if there are none, up to `most`. Its `next_page_token` is
    /// empty unless there may be more.
    pub async fn job(
        &self,
        id: u32,
        states: &[pb::JobState],
        most: usize,
    ) -> Result<pb::GetJobResponse, Error> {
        let page = |page_token, left: usize| {
            let (states, page_size) =
                (states.iter().map(|&it| it.into()).collect(), left.clamp(1, 1000) as i32);
            call!(self, get_job, GetJobRequest { id, states, page_size, page_token })
        };
        let mut whole = page(String::new(), most).await?;
        while whole.tasks.len() < most && !whole.next_page_token.is_empty() {
            let next = page(whole.next_page_token, most - whole.tasks.len()).await?;
            whole.tasks.extend(next.tasks);
            whole.next_page_token = next.next_page_token;
        }
        Ok(whole)
    }

    /// A job with one of its tasks.
    pub async fn task(&self, id: u32, index: u32) -> Result<pb::GetJobResponse, Error> {
        call!(self, get_job, GetJobRequest { id, index: Some(index) }).await
    }

    /// Waits until a job has ended, through any outage of the broker. `progress` sees it about once a second until then.
    pub async fn wait_for_job(&self, id: u32, mut progress: impl FnMut(&pb::Job)) -> Result<pb::Job, Error> {
        loop {
            let wait =
                async |to| Ok(Stub::new(to).wait_job(message!(WaitJobRequest { id })).await?.into_inner());
            let job = self.retry(Duration::MAX, wait).await?;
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
            JobAction::Signal(signal) => {
                call.signal = signal;
                pb::JobAction::Signal
            }
            JobAction::SignalTo(signal, target) => {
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

    /// The log of a task's `attempt`, which counts from 1, or of its last. With `follow` it goes on until that has ended.
    pub fn log(&self, id: u32, index: u32, attempt: Option<u32>, follow: bool) -> Log {
        let call = message!(ReadLogRequest { id, index, attempt: attempt.unwrap_or(0), follow });
        Log { client: self.clone(), call, stream: None }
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
