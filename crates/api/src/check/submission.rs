//! Checks a job that is submitted, the work of a job or a step, and how a node says that work has ended.

use std::sync::{Arc, Mutex, PoisonError};

use allotment_ledger::{Dependency, DependencyKind, Ending, IndexRange, Indexes, JobSpec, JobState, Lines};
use allotment_proto::jobs::{
    ANY_USER, PIN_LABEL, ROOT_LABEL, USER_LABEL, environment, is_credential, variables,
};
use allotment_resources::limits::{MAX_NAME, MAX_TEXT};
use allotment_resources::text::{clip, printable};
use allotment_resources::{Name, Need, Selector};
use prost::Message;
use prost::bytes::Bytes;
use serde_bytes::ByteBuf;

use super::{Checked, Invalid, Within, at_most, each, fingerprint, in_range, known, optional_name};
use crate::pb;

/// Ten times the largest sweeps that people run. Each that has ended takes 90 bytes.
const MAX_TASKS: u64 = 10_000_000;
const MAX_RANGES: usize = 4096;
const MAX_DEPENDENCIES: usize = 10_000;
const MAX_RETRIES: u64 = 100;
/// What Linux usually lets a program start with. Each task's node is sent it.
const MAX_WORK_BYTES: usize = 2 << 20;
pub const MAX_LINES_BYTES: usize = 16 << 20;
/// Linux starts no program that has an argument or a variable of 128 KiB.
const MAX_WORD_BYTES: usize = 127 << 10;
/// Of a preemptible job that names none. Its tasks stop if the broker is away for this long.
const USUAL_LEASE_MS: i64 = 120_000;
/// A keeper sends no real-time signals.
const MAX_SIGNAL: u64 = 31;

/// Its request has been signed, and has the user that it runs as. The spec still lacks its id, time and actor.
pub fn submission(mut call: pb::SubmitRequest) -> Checked<JobSpec> {
    let mut asked = call.request.take().unwrap_or_default();
    let key = optional_name("request.key", &std::mem::take(&mut asked.key))?;
    if asked.holder.is_some() || asked.claim_pid != 0 {
        return Err(Invalid::new(
            "request",
            "has a holder or claims a process, which a job cannot; drop that",
        ));
    }
    asked.supervised = true;
    if asked.preemptible {
        let ahead_ms = call.work.as_ref().map_or(0, |work| work.warning_ahead_ms);
        asked.ttl_ms.get_or_insert(USUAL_LEASE_MS.max(ahead_ms.saturating_mul(2)));
    }
    let mut request = super::request(&asked).within("request")?;
    if request.need == Need::NoNode {
        asked.cpu_millis = Some(1000);
        request = super::request(&asked).within("request")?;
    }
    if call.work.as_ref().is_some_and(|work| work.pin) {
        round_up_to_cores(&mut asked, 1);
        request = super::request(&asked).within("request")?;
        request.need = request.need.only_where(&Selector::Has(PIN_LABEL.into()));
    }
    request.need = request.need.only_where(&runs_jobs_of(&request.user));
    let given = call.work.as_mut().map(|work| std::mem::take(&mut work.environment)).unwrap_or_default();
    let environment = Environment::check(given).within("work")?;
    // Without the environment, which differs from shell to shell.
    let whole = blake3::Hasher::new()
        .update(&call.encode_to_vec())
        .update(&fingerprint(&request).to_le_bytes())
        .finalize();
    let mut alike = request.clone();
    alike.terms_mut().tags = Default::default();

    let work = match (call.work.take(), call.interactive) {
        (Some(given), false) if !given.command.is_empty() || !given.script.is_empty() => {
            at_most_bytes(given.encoded_len() + environment.given.len()).within("work")?;
            work(given).within("work")?
        }
        (_, false) => return Err(Invalid::new("work", "has neither a command nor a script; give one")),
        (None, true) if call.array.is_empty() && call.lines.is_empty() && call.retries == 0 => {
            pb::Work::default()
        }
        (_, true) => return Err(Invalid::new("interactive", "does not go with work, an array or retries")),
    };
    if request
        .walltime
        .is_some_and(|it| work.warning_signal != 0 && work.warning_ahead_ms >= crate::millis(it))
    {
        return Err(Invalid::new(
            "work.warning_ahead_ms",
            "would come as the command starts; make it less than the walltime",
        ));
    }
    let program =
        work.command.first().filter(|_| work.script.is_empty()).and_then(|it| it.rsplit('/').next());
    let name = match optional_name("name", &call.name)? {
        name if name.is_empty() => {
            Name::from(printable(&clip(program.unwrap_or("job"), MAX_NAME / 8)).to_string())
        }
        name => name,
    };
    at_most("dependencies", call.dependencies.len(), MAX_DEPENDENCIES)?;
    let mut dependencies: Vec<_> = each("dependencies", &call.dependencies, |it, _| dependency(it))?;
    dependencies.sort();
    dependencies.dedup();
    Ok(JobSpec {
        shape: fingerprint(&alike) ^ u64::from(call.interactive),
        wait: call.wait.as_ref().map(|wait| super::wait(wait, &request)).transpose()?.unwrap_or_default(),
        request,
        name,
        key,
        fingerprint: u64::from_le_bytes(whole.as_bytes().as_chunks().0[0]),
        indexes: indexes(&call.array, &call.lines)?,
        is_array: !call.array.is_empty() || !call.lines.is_empty(),
        max_running: call.max_running,
        dependencies: dependencies.into(),
        retries: in_range("retries", call.retries, 0..=MAX_RETRIES)? as u8,
        requeues: !call.no_requeue && !call.interactive,
        begin_unix_ms: call.begin_unix_ms,
        is_interactive: call.interactive,
        work: work.encode_to_vec().into(),
        environment: environment.stored.clone(),
        lines: Lines::new(&call.lines),
        ..JobSpec::default()
    })
}

/// Rounds a request's CPUs up to whole cores of so many `threads`, as pinned work pays for those.
pub fn round_up_to_cores(request: &mut pb::ResourceRequest, threads: u16) {
    request.parts.iter_mut().for_each(|part| round_up_to_cores(part, threads));
    if request.job.is_none() && request.parts.is_empty() {
        let whole = |millis: i64| {
            millis.unsigned_abs().next_multiple_of(1000 * u64::from(threads.max(1))).cast_signed()
        };
        request.cpu_millis = Some(whole(request.cpu_millis.unwrap_or(1000).max(1)));
        request.max_cpu_millis = request.max_cpu_millis.map(whole);
    }
}

/// The nodes whose agents run that user's jobs.
pub fn runs_jobs_of(user: &Name) -> Selector {
    if user == "root" {
        return Selector::Has(ROOT_LABEL.into());
    }
    let mut users = [ANY_USER.into(), user.clone()];
    users.sort();
    Selector::In(USER_LABEL.into(), users.into())
}

fn dependency(dependency: &pb::Dependency) -> Checked<Dependency> {
    let kind = match known("kind", dependency.kind)? {
        pb::DependencyKind::Unspecified => {
            return Err(Invalid::new("kind", "must be SUCCESS, ANY, FAILURE or EACH"));
        }
        pb::DependencyKind::Success => DependencyKind::Success,
        pb::DependencyKind::Any => DependencyKind::Any,
        pb::DependencyKind::Failure => DependencyKind::Failure,
        pb::DependencyKind::Each => DependencyKind::Each,
    };
    Ok(Dependency { job: dependency.job, kind })
}

fn indexes(array: &[pb::IndexRange], lines: &[String]) -> Checked<Indexes> {
    at_most("array", array.len(), MAX_RANGES)?;
    words("lines", lines, MAX_LINES_BYTES)?;
    let mut ranges: Vec<_> = each("array", array, |&pb::IndexRange { first, last, step }, _| {
        let empty =
            || Invalid::new("last", format_args!("is {last}, before the first index {first}; swap them"));
        let (length, step) = (last.checked_sub(first).ok_or_else(empty)?, step.max(1));
        Ok(IndexRange { first, last: last - length % step, step })
    })?;
    ranges.sort();
    if ranges.is_empty() {
        ranges.push(IndexRange { first: 0, last: lines.len().saturating_sub(1) as u32, step: 1 });
    }
    let (tasks, last) =
        (ranges.iter().map(|range| range.count()).sum::<u64>(), ranges[ranges.len() - 1].last);
    let problem = if let Some(pair) = ranges.windows(2).find(|pair| pair[1].first <= pair[0].last) {
        format!(
            "has two ranges that overlap, at {}; give each index once, in ranges that follow each other",
            pair[1].first
        )
    } else if tasks > MAX_TASKS {
        format!("has {tasks} tasks, and may have {MAX_TASKS}; split it into several jobs")
    } else if !lines.is_empty() && last as usize >= lines.len() {
        format!("has the index {last}, and there are {} lines, which count from 0", lines.len())
    } else {
        return Ok(Indexes::new(&ranges));
    };
    Err(Invalid::new("array", problem))
}

/// Each becomes an argument or a variable.
fn words(field: &str, words: &[impl AsRef<[u8]>], most_bytes: usize) -> Checked<()> {
    let bytes = words.iter().map(|word| word.as_ref().len() + 1).sum::<usize>();
    if bytes > most_bytes {
        return Err(Invalid::new(
            field,
            format_args!("has {bytes} bytes, and may have {most_bytes}; put the data in a file"),
        ));
    }
    let long = words.iter().position(|it| it.as_ref().len() > MAX_WORD_BYTES || it.as_ref().contains(&0));
    long.map_or(Ok(()), |at| Err(too_long(field, at)))
}

fn too_long(field: &str, at: usize) -> Invalid {
    let problem = format_args!(
        "has a zero byte or is over {MAX_WORD_BYTES} bytes, so no program could get it; use a file"
    );
    Invalid::new(format_args!("{field}[{at}]"), problem)
}

/// A job's, once it is checked.
struct Environment {
    given: Box<[u8]>,
    /// An encoded `Work` that has nothing else.
    stored: Arc<ByteBuf>,
}

impl Environment {
    /// A workflow submits thousands of jobs with the same one, so the last few are remembered.
    fn check(given: Bytes) -> Checked<Arc<Self>> {
        static RECENT: [Mutex<Option<Arc<Environment>>>; 16] = [const { Mutex::new(None) }; 16];
        let recent = || RECENT[given.len() % RECENT.len()].lock().unwrap_or_else(PoisonError::into_inner);
        let known = recent().clone();
        if let Some(known) = known.filter(|it| *it.given == *given) {
            return Ok(known);
        }
        let stored = work(pb::Work { environment: given.clone(), ..Default::default() })?.encode_to_vec();
        let checked = Self { given: (*given).into(), stored: Arc::new(stored.into()) };
        Ok(recent().insert(Arc::new(checked)).clone())
    }
}

fn at_most_bytes(of_work: usize) -> Checked<()> {
    if of_work > MAX_WORK_BYTES {
        let problem =
            format_args!("and the rest of the work are over {MAX_WORK_BYTES} bytes; put the data in a file");
        return Err(Invalid::new("script", problem));
    }
    Ok(())
}

pub fn work(mut work: pb::Work) -> Checked<pb::Work> {
    at_most_bytes(work.encoded_len())?;
    let is_kept = |variable: &&[u8]| variable[1..].contains(&b'=') && !is_credential(variable);
    let kept = Vec::from_iter(variables(&work.environment).filter(is_kept));
    if let Some(long) = kept.iter().position(|variable| variable.len() > MAX_WORD_BYTES) {
        return Err(too_long("environment", long));
    }
    if kept.iter().map(|variable| variable.len() + 1).sum::<usize>() != work.environment.len() {
        work.environment = environment(kept);
    }
    words("command", &work.command, MAX_WORK_BYTES)?;
    words("wrapper", &work.wrapper, MAX_WORK_BYTES)?;
    known::<pb::SignalTarget>("warning_target", work.warning_target)?;
    words("directory", &[&work.directory, &work.output, &work.error], MAX_WORK_BYTES)?;
    if !work.directory.is_empty() && !work.directory.starts_with('/') {
        return Err(Invalid::new(
            "directory",
            format_args!("is {:?}, and must be absolute", clip(&work.directory, MAX_NAME)),
        ));
    }
    in_range("umask", work.umask(), 0..=0o777)?;
    in_range("warning_ahead_ms", work.warning_ahead_ms, 0..=u32::MAX.into())?;
    in_range("warning_signal", work.warning_signal, 0..=MAX_SIGNAL)?;
    // As editors on Windows save it. The kernel would look for an interpreter whose name ends in a carriage return.
    let script = work.script.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&work.script);
    if !script.contains(&b'\n') {
        // With carriage returns alone, a shell would take it all for one line, which may be a comment.
        return Ok(pb::Work {
            script: script.iter().map(|&it| if it == b'\r' { b'\n' } else { it }).collect(),
            ..work
        });
    }
    let lines = script.split_inclusive(|&byte| byte == b'\n');
    let is_of_windows = lines.clone().next().is_some_and(|first| first.ends_with(b"\r\n"));
    let unix = |line: &[u8]| match line.strip_suffix(b"\r\n") {
        Some(text) if is_of_windows => [text, b"\n"].concat(),
        _ => line.to_vec(),
    };
    Ok(pb::Work { script: lines.flat_map(unix).collect(), ..work })
}

pub fn walltime(ms: Option<i64>) -> Checked<Option<std::time::Duration>> {
    super::duration("walltime_ms", ms)
}

pub fn signal(signal: i32) -> Checked<i32> {
    in_range("signal", signal, 1..=MAX_SIGNAL).map(|_| signal)
}

/// It refuses nothing, since a node would repeat the news for ever.
pub fn ending(ending: &pb::Ending) -> Ending {
    let state = match ending.state() {
        pb::JobState::Succeeded => JobState::Succeeded,
        pb::JobState::Cancelled => JobState::Cancelled,
        pb::JobState::TimedOut => JobState::TimedOut,
        pb::JobState::OutOfMemory => JobState::OutOfMemory,
        pb::JobState::Preempted => JobState::Preempted,
        pb::JobState::NodeFailed => JobState::NodeFailed,
        _ => JobState::Failed,
    };
    Ending {
        state,
        exit_code: ending.exit_code.map(|code| code as u8),
        signal: ending.signal() as u8,
        peak_memory_kib: (ending.peak_memory_bytes.max(0) >> 10).try_into().unwrap_or(u32::MAX),
        took_ms: ending.took_ms.try_into().unwrap_or(0),
        cpu_ms: ending.cpu_time_ms.try_into().unwrap_or(0),
        reason: (!ending.reason.is_empty()).then(|| Arc::new(clip(&ending.reason, MAX_TEXT).to_string())),
    }
}
