//! `allot hold`, `allot resume` and `allot retry`, and `allot cancel` of a job.

use std::process::ExitCode;

use allotment_client::{Client, Error, JobAction};

use super::each::{self, Report};
use crate::{
    args::{connect::ClientArgs, flags, job::Target},
    print::{human, job},
};

pub const HOLD: &str = "\
Tasks that run go on.

Examples:
  allot hold 17";

pub const RESUME: &str = "\
Examples:
  allot resume 17 18";

pub const RETRY: &str = "\
Tasks that have succeeded do not run again, and the others get their --retries anew. A job that was cancelled because
one of these failed stays so: name it too, after them.

Examples:
  allot retry 17
  allot retry 17_3 17_9";

#[derive(clap::Args)]
pub struct Args {
    /// The jobs
    #[arg(value_name = "ID", required = true, value_parser = flags::text)]
    ids: Vec<String>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
pub struct Changed {
    /// How many it concerned.
    pub tasks: u32,
}

pub async fn run(Args { ids, connection }: Args, action: JobAction) -> anyhow::Result<ExitCode> {
    // One by one, since a retried job's dependents must find it pending.
    let (client, turn) = (connection.client(), tokio::sync::Mutex::new(()));
    let change = async |id: &str| {
        let _turn = turn.lock().await;
        one(&client, id, action).await
    };
    each::run(&ids, connection.json, change).await
}

pub async fn one(client: &Client, id: &str, action: JobAction) -> Result<Report<Changed>, Error> {
    let target: Target = id.parse().map_err(|problem: &str| Error::Invalid(problem.to_owned().into()))?;
    if let (Some(index), JobAction::Hold | JobAction::Resume) = (target.index, action) {
        let verb = if action == JobAction::Hold { "hold" } else { "resume" };
        return Err(Error::Invalid(format!("{verb} is for a whole job; leave out _{index}").into()));
    }
    let changed = client.change_job(target.id, target.index, action).await?;
    let (it, tasks) = (changed.job.unwrap_or_default(), changed.tasks);
    let counted = human::when(
        job::is_array(&it) && target.index.is_none(),
        &format!(": {}", human::plural(tasks, "task")),
    );
    let (status, outcome) = match action {
        JobAction::Signal(..) if tasks == 0 => {
            ("not_running", Err(format!("{id} has no running task whose node is in touch")))
        }
        JobAction::Signal(..) => ("signalled", Ok(format!("Signalled {id}{counted}"))),
        JobAction::Retry if tasks == 0 => {
            ("unchanged", Ok(format!("{id} has no task that ended without success")))
        }
        JobAction::Retry if it.ended_unix_ms.is_some() => {
            ("unchanged", Err(format!("{id} has ended again at once: {}", job::standing(&it))))
        }
        JobAction::Retry => ("retried", Ok(format!("Retrying {id}{counted}"))),
        JobAction::Cancel if tasks == 0 => ("already_ended", Ok(format!("{id} has already ended"))),
        JobAction::Cancel => ("cancelled", Ok(format!("Cancelled {id}{counted}"))),
        _ if it.ended_unix_ms.is_some() => ("already_ended", Ok(format!("{id} has already ended"))),
        JobAction::Hold => ("held", Ok(format!("Held {id}{counted}"))),
        _ => ("resumed", Ok(format!("Resumed {id}{counted}"))),
    };
    Ok(Report::new(id, status, outcome, Changed { tasks }))
}
