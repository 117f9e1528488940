//! `allot wait`: until jobs have ended.

use std::{process::ExitCode, time::Duration};

use allotment_client::{
    Client, TaskFilter,
    pb::{self, JobState},
};
use allotment_resources::text::printable;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::{
    args::{connect::ClientArgs, job::Target},
    print::{hint, job, json::Json, output},
};

const EXAMPLES: &str = "\
It shows progress on a terminal, and outlasts any outage of the broker. Ctrl-C leaves the jobs running.

Examples:
  allot wait 17
  allot wait 17 18 19_3

Exit status: 0 if every task succeeded, and otherwise 1.";

/// Between looks at one task of an array.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Jobs, or single tasks
    #[arg(value_name = "ID[_INDEX]", required = true)]
    targets: Vec<Target>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { targets, connection }: Args) -> anyhow::Result<ExitCode> {
    let client = connection.client();
    // A mistyped id is told now, and not after the hours that those before it take.
    for target in &targets[1..] {
        client.job(target.id, &TaskFilter::new().max_tasks(1)).await?;
    }
    let (mut states, mut all) = (Vec::new(), Vec::new());
    for target in targets {
        let (state, words, json) = match target.index {
            Some(index) => task(&client, target, index).await?,
            None => whole(&client, target.id).await?,
        };
        if !connection.json {
            output::even_if_closed(output::print_line(printable(&format!("{target} {words}"))))?;
        }
        states.push(state);
        all.push(json);
    }
    if connection.json {
        output::even_if_closed(output::print_json(&all))?;
    }
    Ok(status(&states))
}

pub fn status<'a>(states: impl IntoIterator<Item = &'a JobState>) -> ExitCode {
    if states.into_iter().all(|&state| state == JobState::Succeeded) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

async fn whole(client: &Client, id: u32) -> anyhow::Result<(JobState, String, Value)> {
    let style = ProgressStyle::with_template("{prefix} {bar:24} {pos}/{len} {elapsed} {wide_msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_prefix(format!("job {id}"));
    let show = |it: &pb::Job| {
        let counts = it.counts.unwrap_or_default();
        bar.set_length(counts.total.into());
        bar.set_position((counts.total - counts.pending - counts.running).into());
        bar.set_message(printable(&job::standing(it)).into_owned());
    };
    let it = client.wait_for_job(id, show).await;
    bar.finish_and_clear();
    let it = it?;
    let words = match it.state() {
        JobState::Succeeded => job::standing(&it),
        _ if job::is_array(&it) => {
            format!("{}; see {}", job::standing(&it), hint::command(&format!("jobs {id}"), client.brokers()))
        }
        _ => job::task(&client.task(id, 0).await?),
    };
    Ok((it.state(), words, json!(Json(&it))))
}

async fn task(client: &Client, target: Target, index: u32) -> anyhow::Result<(JobState, String, Value)> {
    let mut has_answered = false;
    loop {
        match client.job_with_task(target.id, index).await {
            Err(allotment_client::Error::Unreachable { .. }) if has_answered => {}
            found => {
                let pb::GetJobResponse { job: it, tasks, .. } = found?;
                let task = tasks.first().context("the broker's answer has no task")?;
                if !matches!(task.state(), JobState::Pending | JobState::Running) {
                    let mut json = json!(Json(&it));
                    json["tasks"] = json!(Json(&tasks));
                    return Ok((task.state(), job::task(task), json));
                }
            }
        }
        has_answered = true;
        tokio::time::sleep(PAUSE).await;
    }
}
