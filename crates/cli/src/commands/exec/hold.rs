//! The interactive job that holds a grant for as long as this process attends it.

use std::convert::Infallible;
use std::time::Duration;

use allotment_api::pb::{self, JobState};
use allotment_client::{Client, Error, Filter, JobAction};
use anyhow::anyhow;

use crate::print::{output, waiting};

/// For its nodes to report that nothing is left, so that the next command finds the resources free.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct Hold {
    pub client: Client,
    pub id: u32,
}

impl Hold {
    async fn attend(
        &self,
        known: JobState,
        ending: Option<pb::Ending>,
    ) -> Result<pb::AttendJobResponse, Error> {
        self.client.attend_job(pb::AttendJobRequest { id: self.id, known: known.into(), ending }).await
    }

    /// Or else the job, which has ended without one.
    pub async fn grant(&self) -> anyhow::Result<Result<pb::Allocation, pb::Job>> {
        let mut has_told = false;
        loop {
            match self.attend(JobState::Pending, None).await {
                Ok(pb::AttendJobResponse { allocation: Some(allocation), .. }) => return Ok(Ok(allocation)),
                Ok(pb::AttendJobResponse { job: Some(job), .. }) if job.state() != JobState::Pending => {
                    return Ok(Err(job));
                }
                Ok(pb::AttendJobResponse { job, .. }) if !std::mem::replace(&mut has_told, true) => {
                    let job = job.unwrap_or_default();
                    let queue = self
                        .client
                        .queue(&Filter::new().tenant(job.tenant).user(job.user))
                        .await
                        .unwrap_or_default();
                    let why = queue.iter().find(|it| it.job_id == self.id).map_or(job.reason, waiting::why);
                    output::tell(&format!("waiting as job {}: {why}", self.id));
                }
                Ok(_) | Err(Error::Unreachable { .. }) => {}
                Err(error) => return Err(anyhow!(error)),
            }
        }
    }

    pub async fn keep(&self) -> Infallible {
        while matches!(
            self.attend(JobState::Running, None).await,
            Ok(pb::AttendJobResponse { allocation: Some(_), .. }) | Err(Error::Unreachable { .. })
        ) {}
        // Its steps are being stopped, and say so themselves.
        std::future::pending().await
    }

    /// Gives the ending as the broker has it, which knows why the work was stopped.
    pub async fn end(&self, ending: pb::Ending) -> pb::Ending {
        let ending_it = async {
            while self.attend(JobState::Running, Some(ending.clone())).await.ok()?.job?.state()
                == JobState::Running
            {}
            let is_unexplained = ending.state() == JobState::Cancelled && ending.reason.is_empty();
            is_unexplained.then_some(())?;
            self.client.task(self.id, 0).await.ok()?.tasks.pop()?.history.pop()?.ending
        };
        tokio::time::timeout(LAST_WAIT, ending_it).await.ok().flatten().unwrap_or(ending)
    }

    pub async fn cancel(&self) {
        _ = tokio::time::timeout(LAST_WAIT, self.client.change_job(self.id, None, JobAction::Cancel)).await;
    }
}
