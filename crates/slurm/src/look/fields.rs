//! What `squeue` and `scontrol` say of a job.

use allotment_client::pb::{self, DependencyKind, JobState, JobWait, WaitReason};
use itertools::Itertools;
use nix::unistd::{Group, User};

use super::rows::Row;
use crate::CLUSTER;
use crate::launch::Context;
use crate::launch::shim::file_name;
use crate::text::table::Field;
use crate::text::{hostlist, pattern, time, values};

pub type Value = fn(&Row) -> String;

/// The fields that show a job's work, which is most of a listing.
pub const OF_WORK: [&str; 5] = ["Command", "WorkDir", "STDERR", "STDIN", "STDOUT"];

const NULL: &str = "(null)";
const NONE: &str = "N/A";

fn or(text: &str, otherwise: &str) -> String {
    if text.is_empty() { otherwise } else { text }.to_owned()
}

pub fn tag(row: &Row, name: &str, otherwise: &str) -> String {
    row.tag(name).unwrap_or(otherwise).to_owned()
}

pub fn reason(row: &Row) -> &'static str {
    let queued =
        row.queued.map(|it| (it.reason(), it.rejection.as_ref().is_some_and(|it| !it.pools.is_empty())));
    match (row.task.state(), row.job.waits_for(), queued) {
        (JobState::Pending, JobWait::Hold, _) => "JobHeldUser",
        (JobState::Pending, JobWait::Begin, _) => "BeginTime",
        (JobState::Pending, JobWait::Dependency, _) => "Dependency",
        (JobState::Pending, JobWait::MaxRunning, _) => "JobArrayTaskLimit",
        (JobState::Pending, _, Some((_, true))) => "Licenses",
        (JobState::Pending, _, Some((WaitReason::Resources, _))) => "Resources",
        (JobState::Pending, _, Some((WaitReason::Quota, _))) => "AssociationResourceLimit",
        (JobState::Pending, _, Some((WaitReason::Nodes, _))) => "ReqNodeNotAvail",
        (JobState::Pending, _, Some((WaitReason::Booking, _))) => "Reservation",
        (JobState::Pending, ..) => "Priority",
        (JobState::Failed, ..) if row.ending().is_some_and(|it| it.exit_code.or(it.signal).is_some()) => {
            "NonZeroExitCode"
        }
        (JobState::Failed, ..) => "JobLaunchFailure",
        (JobState::TimedOut, ..) => "TimeLimit",
        (JobState::OutOfMemory, ..) => "OutOfMemory",
        (JobState::NodeFailed, ..) => "NodeDown",
        _ => "None",
    }
}

pub fn exit_code(row: &Row) -> String {
    let (code, signal) = row.ending().map_or((None, None), |it| (it.exit_code, it.signal));
    format!(
        "{}:{}",
        code.unwrap_or((row.is(JobState::Failed) && signal.is_none()).into()),
        signal.unwrap_or(0)
    )
}

pub fn tres(row: &Row) -> String {
    let (cpus, memory, gpus) =
        (row.cpus(), row.amount(|it| it.memory_bytes), (row.amount(|it| it.gpu_millis) + 999) / 1000);
    let memory =
        if memory > 0 { format!(",mem={}", values::show_size(memory, 'M', None)) } else { String::new() };
    let gpus = if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() };
    format!("cpu={cpus}{memory},node={},billing={cpus}{gpus}", row.node_count())
}

/// Its user's number, group number and group, as this machine knows them.
pub fn owner(row: &Row) -> [String; 3] {
    let user = User::from_name(&row.job.user).ok().flatten();
    let group = user.as_ref().and_then(|it| Group::from_gid(it.gid).ok()?);
    [user.as_ref().map(|it| it.uid.to_string()), user.map(|it| it.gid.to_string()), group.map(|it| it.name)]
        .map(|it| it.unwrap_or(NONE.into()))
}

fn dependencies(row: &Row) -> String {
    let show = |it: &pb::Dependency| {
        let kind = match it.kind() {
            DependencyKind::Success => "afterok",
            DependencyKind::Failure => "afternotok",
            DependencyKind::Each => "aftercorr",
            _ => "afterany",
        };
        format!("{kind}:{}(unfulfilled)", it.job)
    };
    or(
        &row.job
            .dependencies
            .iter()
            .filter(|_| row.job.waits_for() == JobWait::Dependency)
            .map(show)
            .join(","),
        NULL,
    )
}

pub fn command(row: &Row) -> String {
    let words = row.work.into_iter().flat_map(|it| it.command.clone());
    or(&row.script().map(|it| it.path).into_iter().chain(words).join(" "), NULL)
}

pub fn directory(row: &Row) -> String {
    row.work.map(|it| it.directory.clone()).unwrap_or_default()
}

/// Of standard output, or of standard error.
pub fn output(row: &Row, is_error: bool) -> String {
    let Some(work) = row.work.filter(|it| !it.output.is_empty()) else { return String::new() };
    let own = pattern::fill(
        if is_error && !work.error.is_empty() { &work.error } else { &work.output },
        |letter, width| match letter {
            'j' => Some(format!("%{width}A")),
            'i' => Some(format!("%{width}j")),
            'u' => Some(row.job.user.replace('%', "%%")),
            'n' => pattern::padded(row.task.attempts.max(1), width),
            '%' => Some("%%".to_owned()),
            other => Some(format!("%{width}{other}")),
        },
    );
    let context = Context {
        job: row.job.id,
        id: row.raw_id(),
        index: row.index(),
        name: row.job.name.clone(),
        ..Context::default()
    };
    let name = file_name(&own, &context, "batch", (row.nodes().next().unwrap_or("%N"), 0), 0);
    std::path::Path::new(&work.directory).join(name).display().to_string()
}

fn start_ms(row: &Row) -> Option<i64> {
    row.start_ms()
        .or(row.queued.and_then(|it| it.estimated_start_unix_ms))
        .or(row.job.begin_unix_ms)
        .or(row.end_ms())
}

fn end_ms(row: &Row) -> Option<i64> {
    row.end_ms().or_else(|| Some(start_ms(row)? + row.limit()? as i64 * 1000))
}

pub fn eligible(row: &Row, none: &str) -> String {
    let is_held =
        row.is(JobState::Pending) && [JobWait::Hold, JobWait::Dependency].contains(&row.job.waits_for());
    time::show(row.job.begin_unix_ms.max(Some(row.job.submitted_unix_ms)).filter(|_| !is_held), none)
}

fn memory(row: &Row) -> String {
    let per_cpu = row.tag("mem-per-cpu").and_then(values::size).map(u64::cast_signed);
    values::show_size(
        per_cpu.unwrap_or_else(|| row.amount(|it| it.memory_bytes) / row.node_count()),
        'M',
        None,
    )
}

fn gres(row: &Row, tags: &[(&str, &str)]) -> String {
    let each = tags.iter().filter_map(|(name, prefix)| {
        Some(row.tag(name)?.split(',').map(move |it| format!("gres:{prefix}{it}")))
    });
    or(&each.flatten().join(","), NONE)
}

pub fn tasks(row: &Row) -> i64 {
    row.count("ntasks").unwrap_or(row.request.processes.max(1))
}

fn limit(seconds: Option<u64>, show: fn(u64) -> String) -> String {
    seconds.map_or_else(|| "UNLIMITED".to_owned(), show)
}

#[rustfmt::skip]
pub static FIELDS: &[Field<Value>] = &[
    Field('a', "Account", "ACCOUNT", |row| row.job.tenant.clone()),
    Field('A', "JobID", "JOBID", |row| row.raw_id().to_string()),
    Field('b', "tres-per-node|Gres", "TRES_PER_NODE", |row| gres(row, &[("gres", ""), ("gpus-per-node", "gpu:")])),
    Field('B', "BatchHost", "EXEC_HOST", |row| row.nodes().next().unwrap_or("n/a").to_owned()),
    Field('c', "MinCpus", "MIN_CPUS", |row| (row.cpus() / row.count("nodes").unwrap_or(row.request.processes).max(1)).to_string()),
    Field('C', "NumCPUs", "CPUS", |row| row.cpus().to_string()),
    Field('d', "MinTmpDisk", "MIN_TMP_DISK", |row| values::show_size(row.amount(|it| it.scratch_bytes) / row.node_count(), 'M', None)),
    Field('D', "NumNodes|MaxNodes", "NODES", |row| row.node_count().to_string()),
    Field('e', "EndTime", "END_TIME", |row| time::show(end_ms(row), if row.is(JobState::Running) { "NONE" } else { NONE })),
    Field('E', "Dependency", "DEPENDENCY", dependencies),
    Field('f', "Feature", "FEATURES", |row| tag(row, "constraint", NULL)),
    Field('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.job.id.to_string()),
    Field('g', "GroupName", "GROUP", |row| owner(row)[2].clone()),
    Field('G', "GroupID", "GROUP", |row| owner(row)[1].clone()),
    Field('h', "OverSubscribe", "OVER_SUBSCRIBE", |row| if row.request.exclusive { "NO" } else { "OK" }.into()),
    Field('H', "Sockets", "SOCKETS_PER_NODE", |_| "*".into()),
    Field('i', "JobArrayID", "JOBID", |row| row.id()),
    Field('I', "Cores", "CORES_PER_SOCKET", |_| "*".into()),
    Field('j', "Name", "NAME", |row| row.job.name.clone()),
    Field('J', "Threads", "THREADS_PER_CORE", |_| "*".into()),
    Field('k', "Comment", "COMMENT", |row| tag(row, "comment", NULL)),
    Field('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| or(&row.index_text(), NONE)),
    Field('l', "TimeLimit", "TIME_LIMIT", |row| limit(row.limit(), time::short)),
    Field('L', "TimeLeft", "TIME_LEFT", |row| limit(row.limit().map(|it| it.saturating_sub(row.elapsed())), time::short)),
    Field('m', "MinMemory", "MIN_MEMORY", memory),
    Field('M', "TimeUsed", "TIME", |row| time::short(row.elapsed())),
    Field('n', "ReqNodes", "REQ_NODES", |row| tag(row, "nodelist", "")),
    Field('N', "NodeList|Nodes", "NODELIST", |row| row.node_list()),
    Field('o', "Command", "COMMAND", command),
    Field('O', "Contiguous", "CONTIGUOUS", |_| "0".into()),
    Field('p', "Priority", "PRIORITY", |row| format!("{:.14}", f64::from(row.request.priority) / f64::from(u32::MAX))),
    Field('P', "Partition", "PARTITION", |row| row.partition().to_owned()),
    Field('q', "QOS", "QOS", |_| "normal".into()),
    Field('Q', "PriorityLong", "PRIORITY", |row| row.request.priority.to_string()),
    Field('r', "Reason", "REASON", |row| reason(row).into()),
    Field('R', "ReasonList", "NODELIST(REASON)", |row| match reason(row) {
        "None" => row.node_list(),
        reason => format!("({reason})"),
    }),
    Field('S', "StartTime", "START_TIME", |row| time::show(start_ms(row), NONE)),
    Field('t', "StateCompact", "ST", |row| row.state().1.into()),
    Field('T', "State", "STATE", |row| row.state().0.into()),
    Field('u', "UserName", "USER", |row| row.job.user.clone()),
    Field('U', "UserID", "UID", |row| owner(row)[0].clone()),
    Field('v', "Reservation", "RESERVATION", |row| or(&row.request.booking, NULL)),
    Field('V', "SubmitTime", "SUBMIT_TIME", |row| time::show(Some(row.job.submitted_unix_ms), NONE)),
    Field('w', "WCKey", "WCKEY", |row| tag(row, "wckey", NULL)),
    Field('W', "Licenses", "LICENSES", |row| or(&row.request.pools.iter().map(|(name, count)| format!("{name}:{count}")).join(","), NULL)),
    Field('x', "ExcNodes", "EXC_NODES", |row| tag(row, "exclude", "")),
    Field('X', "CoreSpec", "CORE_SPEC", |_| NONE.into()),
    Field('y', "Nice", "NICE", |row| row.request.priority.saturating_neg().to_string()),
    Field('Y', "SchedNodes", "SCHEDNODES", |row| or(&hostlist::compress(row.queued.iter().flat_map(|it| &it.reserved_nodes).map(|it| &**it)), NULL)),
    Field('z', "SCT", "S:C:T", |_| "*:*:*".into()),
    Field('Z', "WorkDir", "WORK_DIR", directory),
    Field(' ', "BatchFlag", "BATCH_FLAG", |row| u8::from(!row.job.interactive).to_string()),
    Field(' ', "Cluster", "CLUSTER", |_| CLUSTER.into()),
    Field(' ', "cpus-per-task", "CPUS_PER_TASK", |row| tag(row, "cpus-per-task", "1")),
    Field(' ', "Deadline", "DEADLINE", |_| NONE.into()),
    Field(' ', "EligibleTime|AccrueTime", "ELIGIBLE_TIME", |row| eligible(row, NONE)),
    Field(' ', "exit_code", "EXIT_CODE", exit_code),
    Field(' ', "NumTasks", "TASKS", |row| tasks(row).to_string()),
    Field(' ', "PendingTime", "PENDING_TIME", |row| ((row.start_ms().or(row.end_ms()).unwrap_or_else(time::now_ms) - row.job.submitted_unix_ms) / 1000).to_string()),
    Field(' ', "Requeue", "REQUEUE", |row| u8::from(row.tag("no-requeue").is_none()).to_string()),
    Field(' ', "RestartCnt", "RESTART_COUNT", |row| (row.task.attempts - u32::from(row.attempt().is_some())).to_string()),
    Field(' ', "STDERR", "STDERR", |row| output(row, true)),
    Field(' ', "STDIN", "STDIN", |row| or(&row.script().unwrap_or_default().input, "/dev/null")),
    Field(' ', "STDOUT", "STDOUT", |row| output(row, false)),
    Field(' ', "tres-alloc|tres", "TRES_ALLOC", tres),
    Field(' ', "tres-per-job", "TRES_PER_JOB", |row| gres(row, &[("gpus", "gpu:")])),
    Field(' ', "tres-per-task", "TRES_PER_TASK", |row| gres(row, &[("gpus-per-task", "gpu:")])),
];

/// As `scontrol show job` has it.
pub fn record(row: &Row) -> String {
    let get = |name: &str| FIELDS.iter().find(|it| it.is_named(name)).map(|it| it.3(row)).unwrap_or_default();
    let pairs = |list: &str| {
        list.split(' ')
            .map(|it| it.split_once('=').unwrap_or((it, it)))
            .map(|(key, name)| format!("{key}={}", get(name)))
            .join(" ")
    };
    let known = |list: &str| {
        Some(pairs(list)).filter(|it| !it.ends_with(NULL) && !it.ends_with(NONE) && !it.ends_with('='))
    };
    let ([uid, gid, group], throttle) = (owner(row), row.job.max_running);
    let throttle = if throttle > 0 { format!(" ArrayTaskThrottle={throttle}") } else { String::new() };
    let array = if row.indexes.is_empty() {
        String::new()
    } else {
        format!(" {}{throttle}", pairs("ArrayJobId ArrayTaskId"))
    };
    let memory = if row.tag("mem-per-cpu").is_some() { "MinMemoryCPU" } else { "MinMemoryNode" };
    let lines = [
        Some(format!("{}{array} {}", pairs("JobId"), pairs("JobName=Name"))),
        Some(format!("UserId={}({uid}) GroupId={group}({gid}) MCS_label=N/A", row.job.user)),
        Some(pairs("Priority=PriorityLong Nice Account QOS")),
        Some(pairs("JobState=State Reason Dependency")),
        Some(format!(
            "{} Reboot=0 {}",
            pairs("Requeue Restarts=RestartCnt BatchFlag"),
            pairs("ExitCode=exit_code")
        )),
        Some(format!(
            "RunTime={} TimeLimit={} TimeMin=N/A",
            time::long(row.elapsed()),
            limit(row.limit(), time::long)
        )),
        Some(format!("{} EligibleTime={}", pairs("SubmitTime"), eligible(row, "Unknown"))),
        Some(format!(
            "StartTime={} EndTime={} Deadline=N/A",
            time::show(start_ms(row), "Unknown"),
            time::show(end_ms(row), "Unknown")
        )),
        Some(pairs("Partition")),
        Some(format!("ReqNodeList={} ExcNodeList={}", tag(row, "nodelist", NULL), tag(row, "exclude", NULL))),
        Some(pairs("NodeList")),
        row.attempt().map(|_| pairs("BatchHost")),
        Some(format!("{} ReqB:S:C:T=0:0:*:*", pairs("NumNodes NumCPUs NumTasks CPUs/Task=cpus-per-task"))),
        Some(pairs("TRES")),
        Some(pairs(&format!("MinCPUsNode=MinCpus {memory}=MinMemory MinTmpDiskNode=MinTmpDisk"))),
        Some(format!("{} DelayBoot=00:00:00", pairs("Features=Feature"))),
        known("Reservation"),
        Some(format!("{} Network=(null)", pairs("OverSubscribe Contiguous Licenses"))),
        Some(pairs("Command")),
        Some(pairs("WorkDir")),
        known("Comment"),
        known("StdErr"),
        known("StdIn").filter(|_| !row.job.interactive),
        known("StdOut"),
        known("TresPerJob=tres-per-job"),
        known("TresPerNode=tres-per-node"),
        known("TresPerTask=tres-per-task"),
    ];
    lines.iter().flatten().map(|it| crate::text::table::printable(it)).join("\n")
}
