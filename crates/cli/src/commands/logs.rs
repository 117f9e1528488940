//! `allot logs`: what a job has printed, from its nodes.

use std::{
    collections::HashSet,
    fmt::Display,
    io::{IsTerminal, stdout},
    time::Duration,
};

use allotment_client::{
    Client, Error, JobFilter, LOGIN, TaskFilter,
    pb::{self, JobState},
};
use allotment_resources::text::printable;
use anyhow::Context;
use serde_json::json;

use crate::{
    args::{connect::ClientArgs, flags, job::Target},
    print::{human, job, output},
};

const EXAMPLES: &str = "\
Standard output and standard error come together. Of an array it prints each task's log in turn. The node keeps
the first 8 MiB and the last 56 MiB of each, and `submit --output` keeps all in a file of yours.

Examples:
  allot logs 17
  allot logs 17_3 --follow
  allot logs 17_3 --attempt 1";

/// Between looks at a task that has yet to start. It doubles up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The job, or one of its tasks
    #[arg(value_name = "ID[_INDEX]")]
    target: Target,

    /// Wait for it to start, and go on until it has ended, through any retries
    #[arg(long, short)]
    follow: bool,

    /// That of this attempt, from 1 [default: the last]
    #[arg(long, value_name = "N", value_parser = flags::small_positive, conflicts_with = "follow")]
    attempt: Option<u32>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { target, follow, attempt, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    tokio::select! {
        printed = print(&client, target, attempt, follow, connection.json) => {
            anyhow::ensure!(printed?, "some logs cannot be read");
            Ok(())
        }
        () = output::closed() => Ok(()),
    }
}

/// Says whether it could read the log of each task of an array.
pub async fn print(
    client: &Client,
    target: Target,
    attempt: Option<u32>,
    follow: bool,
    json: bool,
) -> anyhow::Result<bool> {
    let it = client
        .job(target.id, &TaskFilter::new().max_tasks(1))
        .await?
        .job
        .context("the broker's answer has no job")?;
    let is_many = target.index.is_none() && job::is_array(&it);
    let printer = Printer { client, job: &it, json, follow, is_many };
    if !is_many {
        return printer.task(target.index.unwrap_or(0), attempt).await.map(|_| true);
    }
    // While it runs, each task is awaited in turn. The rest of a large array then has nothing to show.
    let (mut next, mut away, mut is_whole) = (0, HashSet::new(), true);
    let mut skip = |index, problem: &dyn Display| {
        output::tell(&format!("{}: {problem}", job::task_id(&it, index)));
        is_whole = false;
    };
    // One log that cannot be had keeps no other back.
    let is_of_one = |error: &anyhow::Error| {
        matches!(error.downcast_ref(), Some(Error::NodeAway(_) | Error::NoLogOrStep(_)))
    };
    let all =
        it.array.iter().flat_map(|range| (range.first..=range.last).step_by(range.step.max(1) as usize));
    for index in all.take_while(|_| follow && it.ended_unix_ms.is_none()) {
        next = u64::from(index) + 1;
        match printer.task(index, attempt).await {
            Ok(JobState::Cancelled) => {
                if client
                    .job_with_task(it.id, index)
                    .await?
                    .job
                    .is_some_and(|now| now.ended_unix_ms.is_some())
                {
                    break;
                }
            }
            Err(error) if is_of_one(&error) => skip(index, &error),
            printed => _ = printed?,
        }
    }
    let details = client.job_details(&JobFilter::new().id(it.id).all(true), &[]).await?;
    let started = Vec::from_iter(details.iter().flat_map(|job| &job.tasks).filter(|task| task.attempts > 0));
    if started.is_empty() {
        output::tell(&format!("job {} is {}", it.id, job::standing(&it)));
    }
    for task in started.into_iter().filter(|task| u64::from(task.index) >= next) {
        if away.contains(&task.node) {
            skip(task.index, &format!("its node {} is away", printable(&task.node)));
            continue;
        }
        match printer.task(task.index, attempt).await {
            Err(error) if is_of_one(&error) => {
                away.extend(matches!(error.downcast_ref(), Some(Error::NodeAway(_))).then_some(&task.node));
                skip(task.index, &error);
            }
            printed => _ = printed?,
        }
    }
    Ok(is_whole)
}

struct Printer<'a> {
    client: &'a Client,
    job: &'a pb::Job,
    json: bool,
    follow: bool,
    is_many: bool,
}

impl Printer<'_> {
    async fn task(&self, index: u32, attempt: Option<u32>) -> anyhow::Result<JobState> {
        let (id, mut printed, mut pause) = (job::task_id(self.job, index), None, FIRST_PAUSE);
        loop {
            let task = match self.client.task(self.job.id, index).await {
                Err(Error::Unreachable { .. }) if self.follow => continue,
                found => found?,
            };
            let next = attempt.unwrap_or(printed.map_or(task.attempts.max(1), |last| last + 1));
            let has_ended = !matches!(task.state(), JobState::Pending | JobState::Running);
            if (next <= task.attempts || attempt.is_some()) && (self.follow || printed.is_none()) {
                if printed.replace(next).is_some() {
                    output::tell(&format!("{id} runs again, as attempt {next}"));
                }
                self.attempt(index, next, &id).await?;
                if self.follow && (!has_ended || next < task.attempts) {
                    continue;
                }
            } else if self.follow && !has_ended {
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
                continue;
            }
            let is_quiet = matches!(task.state(), JobState::Succeeded | JobState::Running)
                || (self.is_many && !has_ended);
            if !is_quiet && attempt.is_none() {
                output::tell(&format!("{id} {}{}", human::when(!has_ended, "is "), job::task(&task)));
            }
            return Ok(task.state());
        }
    }

    async fn attempt(&self, index: u32, attempt: u32, id: &str) -> anyhow::Result<()> {
        let (mut log, mut end) =
            (self.client.log(self.job.id, index).attempt(attempt).follow(self.follow), 0);
        // An operator's terminal is not for another user's output to steer.
        let is_foreign = stdout().is_terminal() && self.job.user != *LOGIN;
        let print = |end: u64, data: Vec<u8>| {
            let text = || String::from_utf8_lossy(&data);
            match () {
                () if data.is_empty() => Ok(()),
                () if self.json => {
                    let offset = end - data.len() as u64;
                    output::print_json(
                        &json!({ "index": index, "attempt": attempt, "offset": offset, "text": text() }),
                    )
                }
                () if is_foreign => {
                    let steers = |it: char| it.is_control() && !matches!(it, '\n' | '\r' | '\t');
                    output::print_bytes(text().replace(steers, "\u{fffd}").as_bytes())
                }
                () => output::print_bytes(&data),
            }
        };
        // A piece may end within a character.
        let mut held = Vec::new();
        while let Some(pb::LogPiece { offset, data }) = log.next().await? {
            if self.is_many && end == 0 && !self.json {
                output::note(format_args!("==> {id} <=="));
            }
            if offset > end {
                print(end, std::mem::take(&mut held))?;
                output::tell(&format!(
                    "{} of the log are left out here",
                    human::size((offset - end).cast_signed())
                ));
            }
            end = offset + data.len() as u64;
            let mut data = [held, data].concat();
            held = data.split_off(data.len() - unfinished_character(&data));
            print(end - held.len() as u64, data)?;
        }
        print(end, held)
    }
}

/// How many of the last bytes start a character and do not end it.
fn unfinished_character(data: &[u8]) -> usize {
    let is_unfinished = |&length: &usize| {
        str::from_utf8(&data[data.len() - length..]).is_err_and(|error| error.error_len().is_none())
    };
    (1..=data.len().min(3)).find(is_unfinished).unwrap_or(0)
}
