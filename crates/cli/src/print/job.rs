//! Jobs, tasks and their endings in words.

use allotment_client::pb::{self, JobState};
use nix::sys::signal::Signal;

use crate::{args::words::Word, print::human};

/// `3 running, 40 succeeded, 1 failed`.
pub fn counts(job: &pb::Job) -> String {
    let pb::TaskCounts {
        pending,
        running,
        succeeded,
        failed,
        cancelled,
        timed_out,
        out_of_memory,
        preempted,
        node_failed,
        ..
    } = job.counts.unwrap_or_default();
    let all =
        [pending, running, succeeded, failed, cancelled, timed_out, out_of_memory, preempted, node_failed];
    let word = |state: i32| JobState::try_from(state).unwrap_or_default().word_or_unknown();
    human::join(
        ", ",
        all.into_iter()
            .zip(1..)
            .map(|(count, state)| human::when(count > 0, &format!("{count} {}", word(state)))),
    )
}

pub fn is_array(job: &pb::Job) -> bool {
    !job.array.is_empty()
}

/// `running: 3 running, 9 pending (may run only 3 at once)`.
pub fn standing(job: &pb::Job) -> String {
    let state = human::join(": ", [job.state().word_or_unknown(), human::when(is_array(job), &counts(job))]);
    human::with_aside(&state, &job.reason)
}

/// Since its first task started.
pub fn took(job: &pb::Job) -> String {
    let until = job.ended_unix_ms.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond());
    job.started_unix_ms.map(|started| human::age(until - started)).unwrap_or_default()
}

/// `exit 1` or `SIGKILL`, or nothing if it never ran.
pub fn status(ending: &pb::Ending) -> String {
    let signal =
        ending.signal.map(|it| Signal::try_from(it).map_or(format!("signal {it}"), |it| it.to_string()));
    signal.or(ending.exit_code.map(|code| format!("exit {code}"))).unwrap_or_default()
}

/// `failed: exit 1`, with the reason if there is one.
pub fn task(task: &pb::Task) -> String {
    let last = task.history.last().and_then(|last| last.ending.as_ref()).filter(|it| it.state == task.state);
    human::join(
        ": ",
        [
            task.state().word_or_unknown(),
            human::join("; ", [last.map(status).unwrap_or_default(), task.reason.clone()]),
        ],
    )
}

/// `17` for the one task of a job that is no array, and else `17_3`.
pub fn task_id(job: &pb::Job, index: u32) -> String {
    if is_array(job) { format!("{}_{index}", job.id) } else { job.id.to_string() }
}

pub fn event(event: &pb::JobEvent) -> String {
    let attempt = event.attempt.clone().unwrap_or_default();
    let ending =
        attempt.ending.as_ref().map(|it| human::join(", ", [it.state().word_or_unknown(), status(it)]));
    let parts = [
        event.name.clone(),
        human::when(event.tasks > 1, &human::plural(event.tasks, "task")),
        human::when(
            attempt.number > 0,
            &format!("attempt {} on {} in {}", attempt.number, attempt.node, attempt.allocation_id),
        ),
        ending.or(event.state().word()).unwrap_or_default(),
        format!("for {}", event.user),
    ];
    let index = event.index.map(|index| format!("_{index}")).unwrap_or_default();
    format!("job {}{index}: {}", event.id, human::join("; ", parts))
}
