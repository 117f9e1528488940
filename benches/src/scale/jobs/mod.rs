//! Jobs: real tasks on a real agent, and arrays and chains on made-up nodes.

pub mod arrays;
pub mod chains;
mod nodes;
pub mod tasks;

use allotment_client::{Client, Submission, pb};
use anyhow::{Result, ensure};

/// Returns the job's id.
async fn submit(client: &Client, submission: &Submission) -> Result<u32> {
    Ok(client.submit_job(submission).await?.into_result()?.job.id)
}

/// Waits for the job's end, and fails unless all of its tasks have succeeded.
async fn wait_for_success(client: &Client, id: u32) -> Result<()> {
    let job = client.wait_for_job(id, |_| {}).await?;
    ensure!(job.state() == pb::JobState::Succeeded, "job {id} has ended with {:?}", job.counts);
    Ok(())
}
