//! `allot jobs ID`: one job in full, with its tasks' attempts.

use allotment_client::TaskFilter;
use allotment_client::pb::{self, DependencyKind};
use allotment_resources::text::printable;
use serde::Serialize;

use crate::{
    args::{connect::ClientArgs, job::Target, words::Word},
    print::{hint, human, job, json::Json, output, table, waiting},
};

/// With the job above them, they fit a tall window.
const USUAL_TASKS: usize = 50;
const HEADER: [&str; 12] = [
    "TASK",
    "ATTEMPT",
    "STATE",
    "STATUS",
    "NODE",
    "STARTED",
    "TOOK",
    "CPU TIME",
    "PEAK MEMORY",
    "ALLOCATION",
    "LINE",
    "WHY",
];

#[derive(Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    job: Json<'a, pb::Job>,
    request: Json<'a, Option<pb::TaskRequest>>,
    /// These are null for a reader who may not see them.
    command: Option<&'a [String]>,
    script: Option<String>,
    directory: Option<&'a str>,
    tasks: Json<'a, Vec<pb::Task>>,
}

pub async fn show(
    target: Target,
    states: &[pb::JobState],
    all: bool,
    connection: &ClientArgs,
) -> anyhow::Result<()> {
    let (client, most) = (connection.client(), if all || connection.json { usize::MAX } else { USUAL_TASKS });
    let found = match target.index {
        Some(index) => client.job_with_task(target.id, index).await?,
        None => {
            client
                .job(
                    target.id,
                    &states.iter().copied().fold(TaskFilter::new().max_tasks(most), TaskFilter::state),
                )
                .await?
        }
    };
    let (it, work) = (found.job.unwrap_or_default(), found.work.as_ref());
    let script = work
        .map(|work| String::from_utf8_lossy(&work.script).into_owned())
        .filter(|script| !script.is_empty());
    if connection.json {
        let (command, directory) = work.map(|work| (&work.command[..], &*work.directory)).unzip();
        let (request, tasks) = (Json(&found.request), Json(&found.tasks));
        return output::print_json(&Printed { job: Json(&it), request, command, script, directory, tasks });
    }
    let more = format!(
        "More tasks follow. Add --all for them, or --state for some; `{}` shows one.",
        hint::command(&format!("jobs {}_INDEX", it.id), &connection.brokers)
    );
    let lines = script
        .iter()
        .flat_map(|script| script.lines())
        .map(|line| printable(&line.replace('\t', "    ")).into_owned());
    let sections = [
        human::section(
            &printable(&format!("Job {}, {}", it.id, job::standing(&it))),
            &fields(&it, work, found.request.as_ref()),
        ),
        human::section("Script", &Vec::from_iter(lines).join("\n")),
        table::columns(HEADER, found.tasks.iter().flat_map(|task| rows(&it, task))),
        human::when(!found.next_page_token.is_empty(), &more),
    ];
    output::print_line(human::join("\n\n", sections))
}

fn fields(it: &pb::Job, work: Option<&pb::Work>, request: Option<&pb::TaskRequest>) -> String {
    let work = work.cloned().unwrap_or_default();
    let range = |range: &pb::IndexRange| match range {
        pb::IndexRange { first, last, .. } if first == last => first.to_string(),
        pb::IndexRange { first, last, step } => {
            format!("{first}-{last}{}", human::when(*step > 1, &format!(":{step}")))
        }
    };
    let after = |kind| {
        human::join(",", it.dependencies.iter().filter(|it| it.kind() == kind).map(|it| it.job.to_string()))
    };
    let time = |at: Option<i64>| at.map(human::time).unwrap_or_default();
    let words = human::join(" ", work.command.iter().map(|word| hint::quoted(word)));
    table::fields(&[
        ("name", it.name.clone()),
        ("tenant", it.tenant.clone()),
        ("user", it.user.clone()),
        (if work.script.is_empty() { "command" } else { "arguments" }, words),
        ("interactive", human::when(it.interactive, "yes")),
        ("directory", work.directory),
        ("output", work.output),
        ("error", work.error),
        (
            "asks",
            request
                .map(|it| waiting::in_words(it.shape.as_ref(), &it.asked, &it.pools, it.walltime_ms))
                .unwrap_or_default(),
        ),
        (
            "array",
            human::join(",", it.array.iter().map(range))
                + &human::nonzero(it.max_running.into(), |most| format!("%{most}")),
        ),
        ("after", after(DependencyKind::Success)),
        ("after any", after(DependencyKind::Any)),
        ("after failure", after(DependencyKind::Failure)),
        ("after each", after(DependencyKind::Each)),
        ("retries", human::nonzero(it.retries.into(), |retries| retries.to_string())),
        ("tags", human::pairs(&it.tags)),
        ("submitted", human::time(it.submitted_unix_ms)),
        ("begins", time(it.begin_unix_ms)),
        ("started", time(it.started_unix_ms)),
        ("ended", time(it.ended_unix_ms)),
    ])
}

/// One for each attempt, and one for the task itself where the last does not tell how it stands.
fn rows(it: &pb::Job, task: &pb::Task) -> Vec<[String; HEADER.len()]> {
    let id = job::task_id(it, task.index);
    let row = |attempt: &pb::Attempt| {
        let took_ms = jiff::Timestamp::now().as_millisecond() - attempt.started_unix_ms;
        let running = pb::Ending { state: pb::JobState::Running.into(), took_ms, ..Default::default() };
        let ending = attempt.ending.clone().unwrap_or(running);
        [
            id.clone(),
            attempt.number.to_string(),
            ending.state().word_or_unknown(),
            job::status(&ending),
            attempt.node.clone(),
            human::time(attempt.started_unix_ms),
            brief(ending.took_ms),
            human::nonzero(ending.cpu_time_ms, brief),
            human::nonzero(ending.peak_memory_bytes, human::size),
            attempt.allocation_id.clone(),
            task.line.clone(),
            ending.reason,
        ]
    };
    let mut rows: Vec<_> = task.history.iter().map(row).collect();
    let state = task.state().word_or_unknown();
    if rows.last().is_none_or(|last| last[2] != state) {
        let mut own: [String; HEADER.len()] = Default::default();
        (own[0], own[2], own[10], own[11]) = (id, state, task.line.clone(), task.reason.clone());
        rows.push(own);
    }
    rows
}

fn brief(ms: i64) -> String {
    if ms < 1000 { human::duration(ms.max(0)) } else { human::age(ms) }
}
