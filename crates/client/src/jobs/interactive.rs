//! A job with no command, which holds a grant for as long as its client keeps it.

use std::time::Duration;

use allotment_proto::pb::{self, JobState, job_service_client::JobServiceClient as Stub};

use crate::message::{call, message};
use crate::{Answer, Client, Error, JobAction, Submission, Submitted};

/// For its nodes to report that nothing is left, so that the next command finds the resources free.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// A job in whose grant `allot exec --allocation` runs commands. The broker cancels it after a grace, unless
/// [`grant`](Self::grant) or [`keep`](Self::keep) is being awaited.
#[derive(Debug, Clone)]
pub struct Interactive {
    client: Client,
    id: u32,
}

impl Client {
    /// Submits a job without its command. A rejection says why it could never run.
    #[doc(hidden)]
    pub async fn submit_interactive(&self, submission: &Submission) -> Result<Answer<Interactive>, Error> {
        let mut submission = submission.clone();
        (submission.as_pb_mut().work, submission.as_pb_mut().interactive) = (None, true);
        Ok(match self.submit_job(&submission).await? {
            Answer::Granted(Submitted { job, .. }) => {
                Answer::Granted(Interactive { client: self.clone(), id: job.id })
            }
            Answer::Rejected(rejection) => Answer::Rejected(rejection),
        })
    }
}

impl Interactive {
    /// The job's id.
    pub fn id(&self) -> u32 {
        self.id
    }

    async fn report(
        &self,
        known: JobState,
        ending: Option<pb::Ending>,
    ) -> Result<pb::KeepJobResponse, Error> {
        call!(self.client, keep_job, KeepJobRequest { id: self.id, known: known.into(), ending }).await
    }

    /// Waits for the grant, or else gives the job, which has ended without one. If there is none at once, `waits` sees the job.
    pub async fn grant(
        &self,
        waits: impl AsyncFnOnce(pb::Job),
    ) -> Result<Result<pb::Allocation, pb::Job>, Error> {
        let mut waits = Some(waits);
        loop {
            let known = if waits.is_some() { JobState::Unspecified } else { JobState::Pending };
            let answer = match self.report(known, None).await {
                Err(Error::Unreachable { .. }) => continue,
                answer => answer?,
            };
            match (answer.allocation, answer.job.unwrap_or_default()) {
                (Some(allocation), _) => return Ok(Ok(allocation)),
                (None, job) if job.state() != JobState::Pending => return Ok(Err(job)),
                (None, job) => {
                    if let Some(waits) = waits.take() {
                        waits(job).await;
                    }
                }
            }
        }
    }

    /// Keeps the grant, through any outage of the broker, and returns when it has ended.
    pub async fn keep(&self) {
        loop {
            match self.report(JobState::Running, None).await {
                Ok(answer) if answer.allocation.is_some() => {}
                Err(Error::Unreachable { .. }) => {}
                _ => return,
            }
        }
    }

    /// Keeps the grant until `work` is done, and then [ends](Self::end) the job as that says, or cancels it after an error.
    /// If the grant ends first, the work's steps are stopped, so it is still awaited.
    pub async fn run<T, E>(
        &self,
        work: impl Future<Output = Result<(T, pb::Ending), E>>,
    ) -> Result<(T, pb::Ending), E> {
        let mut work = std::pin::pin!(work);
        let result = tokio::select! {
            result = &mut work => result,
            () = self.keep() => work.await,
        };
        match result {
            Ok((done, ending)) => Ok((done, self.end(ending).await)),
            Err(error) => {
                self.cancel().await;
                Err(error)
            }
        }
    }

    /// Ends it in this way. It gives the ending as the broker has it, which knows why work was stopped.
    pub async fn end(&self, ending: pb::Ending) -> pb::Ending {
        let ending_it = async {
            while self.report(JobState::Running, Some(ending.clone())).await.ok()?.job?.state()
                == JobState::Running
            {}
            let is_unexplained = ending.state() == JobState::Cancelled && ending.reason.is_empty();
            is_unexplained.then_some(())?;
            self.client.task(self.id, 0).await.ok()?.history.pop()?.ending
        };
        tokio::time::timeout(LAST_WAIT, ending_it).await.ok().flatten().unwrap_or(ending)
    }

    /// Cancels it, if the broker answers soon.
    pub async fn cancel(&self) {
        _ = tokio::time::timeout(LAST_WAIT, self.client.change_job(self.id, None, JobAction::Cancel)).await;
    }
}
