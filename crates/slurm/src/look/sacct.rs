//! `sacct`: the jobs that ran, and what they used.

use std::ffi::OsString;

use allotment_client::{TaskFilter, pb::JobState};
use anyhow::{Context, bail};
use itertools::Itertools;

use super::fields::{self, tag};
use super::rows::{self, Row, Target};
use crate::text::options::{Options, Table};
use crate::text::table::{WIDEST, render};
use crate::text::{hostlist, time, values};
use crate::{CLUSTER, client, explain, print};

const TABLE: Table = Table {
    operands: "",
    honoured: &["A,account|accounts= L,allclusters X,allocations a,allusers array B,batch-script b,brief M,clusters|cluster= delimiter= D,duplicates
        E,endtime= o,format|fields= e,helpformat j,jobs= local l,long name= N,nodelist= noconvert n,noheader p,parsable P,parsable2 r,partition=
        q,qos= S,starttime= s,state= u,user|uid= units= use-local-uid W,wckey|wckeys= h,help"],
    advisory: &["federation"],
    refused: &["x,associations= c,completion C,constraints= env-vars f,file= F,flags= g,gid|group= json I,ncpus= i,nnodes= R,reason= K,timelimit-max=
        k,timelimit-min= T,truncate whole-hetjob? yaml"],
    status: 1,
};
const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxRSS,MaxRSSNode,AveRSS,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";

/// On which rows a field has a value.
#[derive(Clone, Copy, PartialEq)]
enum On {
    Both,
    Jobs,
    Steps,
}

/// Its name, its width, which is negative to the left, and its value. That gets the unit of sizes, if one is asked for.
#[derive(Clone, Copy)]
struct Field(&'static str, isize, On, fn(&Row, Option<char>) -> String);

fn step_suffix(row: &Row) -> &'static str {
    if row.is_step { ".batch" } else { "" }
}

fn allocated_cpus(row: &Row) -> u64 {
    row.cpus().unsigned_abs()
}

fn cpu_used(row: &Row) -> String {
    match row.ending().map_or(0, |it| it.cpu_time_ms.unsigned_abs()) {
        ms @ (0 | 3_600_000..) => time::long(ms / 1000),
        ms => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000),
    }
}

fn peak(row: &Row, unit: Option<char>) -> String {
    row.ending()
        .map(|it| values::show_size(it.peak_memory_bytes, 'K', unit.or(Some('K'))))
        .unwrap_or_default()
}

/// The signal that has stopped a job shows only in its step.
fn exit_code(row: &Row, _: Option<char>) -> String {
    let is_stopped = row.is(JobState::Cancelled) || row.is(JobState::TimedOut);
    if is_stopped && !row.is_step { "0:0".to_owned() } else { fields::exit_code(row) }
}

fn tres(row: &Row) -> String {
    fields::tres(row).split(',').filter(|it| !row.is_step || !it.starts_with("billing")).sorted().join(",")
}

#[rustfmt::skip]
static FIELDS: &[Field] = &[
    Field("JobID", -12, On::Both, |row, _| row.id() + step_suffix(row)),
    Field("JobIDRaw", -12, On::Both, |row, _| row.raw_id().to_string() + step_suffix(row)),
    Field("JobName", 10, On::Both, |row, _| if row.is_step { "batch".into() } else { row.job.name.clone() }),
    Field("Account", 10, On::Both, |row, _| row.job.tenant.clone()),
    Field("AllocCPUS", 10, On::Both, |row, _| allocated_cpus(row).to_string()),
    Field("AllocNodes", 10, On::Both, |row, _| row.nodes().count().to_string()),
    Field("AllocTRES", 10, On::Both, |row, _| row.attempt().map(|_| tres(row)).unwrap_or_default()),
    Field("AveCPU", 10, On::Steps, |row, _| time::long(row.ending().map_or(0, |it| it.cpu_time_ms.unsigned_abs() / 1000))),
    Field("AveRSS", 10, On::Steps, peak),
    Field("Cluster", 10, On::Both, |_, _| CLUSTER.into()),
    Field("Comment", 14, On::Jobs, |row, _| tag(row, "comment", "")),
    Field("Constraints", 19, On::Jobs, |row, _| tag(row, "constraint", "")),
    Field("CPUTime", 10, On::Both, |row, _| time::long(row.elapsed() * allocated_cpus(row))),
    Field("CPUTimeRAW", 10, On::Both, |row, _| (row.elapsed() * allocated_cpus(row)).to_string()),
    Field("DerivedExitCode", 15, On::Jobs, exit_code),
    Field("Elapsed", 10, On::Both, |row, _| time::long(row.elapsed())),
    Field("ElapsedRaw", 10, On::Both, |row, _| row.elapsed().to_string()),
    Field("Eligible", 19, On::Both, |row, _| fields::eligible(row, "Unknown")),
    Field("End", 19, On::Both, |row, _| time::show(row.end_ms(), "Unknown")),
    Field("ExitCode", 8, On::Both, exit_code),
    Field("GID", 6, On::Jobs, |row, _| fields::owner(row)[1].clone()),
    Field("Group", 9, On::Jobs, |row, _| fields::owner(row)[2].clone()),
    Field("MaxRSS", 10, On::Steps, peak),
    Field("MaxRSSNode", 10, On::Steps, |row, _| row.nodes().join("")),
    Field("NCPUS", 10, On::Both, |row, _| row.cpus().to_string()),
    Field("NNodes", 8, On::Both, |row, _| row.node_count().to_string()),
    Field("NodeList", 15, On::Both, |row, _| row.attempt().map_or("None assigned".into(), |_| row.node_list())),
    Field("NTasks", 8, On::Steps, |_, _| "1".into()),
    Field("Partition", 10, On::Jobs, |row, _| row.partition().into()),
    Field("Priority", 10, On::Jobs, |row, _| row.request.priority.to_string()),
    Field("QOS", 10, On::Jobs, |_, _| "normal".into()),
    Field("Reason", 22, On::Jobs, |row, _| fields::reason(row).into()),
    Field("ReqCPUS", 8, On::Both, |row, _| ((row.amount(|it| it.cpu_millis) + 999) / 1000).to_string()),
    Field("ReqMem", 10, On::Jobs, |row, unit| values::show_size(row.amount(|it| it.memory_bytes), 'M', unit)),
    Field("ReqNodes", 8, On::Both, |row, _| row.node_count().to_string()),
    Field("ReqTRES", 10, On::Jobs, |row, _| tres(row)),
    Field("Reservation", 20, On::Jobs, |row, _| row.request.booking.clone()),
    Field("Reserved", 10, On::Jobs, waited),
    Field("Planned", 10, On::Jobs, waited),
    Field("Restarts", 8, On::Jobs, |row, _| row.task.attempts.saturating_sub(1).to_string()),
    Field("Start", 19, On::Both, |row, _| time::show(row.start_ms(), if row.is(JobState::Pending) { "Unknown" } else { "None" })),
    Field("State", 10, On::Both, |row, _| row.state().0.into()),
    Field("StdErr", 20, On::Jobs, |row, _| fields::output(row, true)),
    Field("StdOut", 20, On::Jobs, |row, _| fields::output(row, false)),
    Field("Submit", 19, On::Both, |row, _| time::show(Some(row.job.submitted_unix_ms), "")),
    Field("Suspended", 10, On::Both, |_, _| time::long(0)),
    Field("Timelimit", 10, On::Jobs, |row, _| row.limit().map_or("UNLIMITED".into(), time::long)),
    Field("TimelimitRaw", 12, On::Jobs, |row, _| row.limit().map_or("UNLIMITED".into(), |it| (it / 60).to_string())),
    Field("TotalCPU", 10, On::Both, |row, _| cpu_used(row)),
    Field("UID", 6, On::Jobs, |row, _| fields::owner(row)[0].clone()),
    Field("User", 9, On::Jobs, |row, _| row.job.user.clone()),
    Field("WCKey", 10, On::Jobs, |row, _| tag(row, "wckey", "")),
    Field("WorkDir", 20, On::Jobs, |row, _| fields::directory(row)),
];
/// Nothing measures these, so they are empty, as in a Slurm that gathers no such accounts.
const UNMEASURED: &str = "AdminComment AveCPUFreq AveDiskRead AveDiskWrite AvePages AveVMSize ConsumedEnergy ConsumedEnergyRaw Flags MaxDiskRead
    MaxDiskWrite MaxPages MaxRSSTask MaxVMSize MaxVMSizeNode MinCPU SubmitLine SystemComment SystemCPU TRESUsageInAve TRESUsageInMax TRESUsageInTot
    TRESUsageOutTot UserCPU";

fn waited(row: &Row, _: Option<char>) -> String {
    time::long(
        (row.start_ms().or(row.end_ms()).unwrap_or_else(time::now_ms) - row.job.submitted_unix_ms).max(0)
            as u64
            / 1000,
    )
}

fn all_fields() -> impl Iterator<Item = Field> + Clone {
    let own = FIELDS.iter().copied();
    own.chain(
        UNMEASURED
            .split_ascii_whitespace()
            .map(|name| Field(name, name.len().max(10) as isize, On::Both, |_, _| String::new())),
    )
}

/// A name may be cut short, and may have `%WIDTH` after it.
fn columns(options: &Options) -> anyhow::Result<Vec<Field>> {
    let usual = std::env::var("SACCT_FORMAT").unwrap_or_else(|_| USUAL.to_owned());
    let presets = [("brief", "JobID,State,ExitCode"), ("long", LONG)]
        .into_iter()
        .filter(|it| options.has(it.0))
        .map(|it| it.1);
    let lists = presets.chain(options.all("format")).pad_using(1, |_| &usual);
    let items =
        lists.flat_map(|list| list.split([',', ' '])).filter(|it| !it.is_empty()).flat_map(|item| match item
            .eq_ignore_ascii_case("all")
        {
            true => FIELDS.iter().map(|it| it.0).collect(),
            false => vec![item],
        });
    let column = |item: &str| {
        let (name, width) = item.split_once('%').unwrap_or((item, ""));
        let begins = |it: &Field| it.0.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
        let field = all_fields().filter(begins).min_by_key(|it| it.0.len() != name.len());
        let Field(name, usual, on, value) =
            field.with_context(|| format!("Invalid field requested: \"{name}\""))?;
        Ok(Field(name, width.parse().unwrap_or(usual).clamp(-(WIDEST as isize), WIDEST as isize), on, value))
    };
    items.map(column).collect()
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<()> {
    let (options, operands) = TABLE.read_all("", words)?;
    if let Some(stray) = operands.first() {
        bail!("Unknown arguments: {stray}");
    }
    if options.has("helpformat") {
        return print(
            &all_fields()
                .map(|it| it.0)
                .sorted()
                .chunks(4)
                .into_iter()
                .map(|line| line.map(|it| format!("{it:19} ")).join("") + "\n")
                .join(""),
        );
    }
    let (columns, targets, client) = (columns(&options)?, Target::read_all(options.all("jobs"))?, client()?);
    let fail = |error| anyhow::anyhow!(explain(&error));
    if options.has("batch-script") {
        let id = targets.first().context("--batch-script needs --jobs")?.id;
        let script = client
            .job(id, &TaskFilter::new().max_tasks(1))
            .await
            .map_err(fail)?
            .work
            .unwrap_or_default()
            .script;
        return print(&format!(
            "Batch Script for {id}\n{}\n{}\n",
            "-".repeat(80),
            String::from_utf8_lossy(&script)
        ));
    }
    let (now, states) = (jiff::ZonedDateTime::now(), rows::states(&options, "state")?);
    let read = |name| options.read(name, |text| time::date(text, &now, false).map(|it| it.as_millisecond()));
    let usual_start = match (targets.is_empty(), &states) {
        (false, _) => 0,
        (_, Some(_)) => now.timestamp().as_millisecond(),
        (_, None) => now.start_of_day()?.timestamp().as_millisecond(),
    };
    let (start, end) = (read("starttime")?.unwrap_or(usual_start), read("endtime")?);
    // Another machine's clock may be behind the broker's.
    let end = end.filter(|_| options.get("endtime") != Some("now")).unwrap_or(i64::MAX);
    anyhow::ensure!(
        start <= end,
        "Start time ({}) requested is after end time ({})",
        time::show(Some(start), ""),
        time::show(Some(end), "")
    );
    let mut users = if options.has("allusers") { Vec::new() } else { super::users(&options) };
    if users.is_empty() && targets.is_empty() && !options.has("allusers") && !nix::unistd::getuid().is_root()
    {
        users.push(
            client
                .caller()
                .await
                .map_err(fail)?
                .rights
                .map(|it| it.user)
                .filter(|it| !it.is_empty())
                .unwrap_or_else(super::login),
        );
    }
    let filter = rows::filter(&options, &users).since(jiff::Timestamp::from_millisecond(start)?.try_into()?);
    let mut jobs = rows::fetch(
        &client,
        filter.with_work(true),
        &targets,
        if options.has("duplicates") { &[] } else { states.as_deref().unwrap_or_default() },
    )
    .await
    .map_err(fail)?;
    if options.has("duplicates") {
        jobs.iter_mut().for_each(|it| it.tasks = it.tasks.iter().flat_map(each_attempt).collect());
    }
    let (nodes, unit) = (
        hostlist::expand(options.get("nodelist").unwrap_or_default())?,
        options.read("units", |it| it.to_uppercase().chars().next().filter(|it| "KMGTP".contains(*it)))?,
    );
    let unit = unit.or(options.has("noconvert").then_some('K'));
    let passes = |row: &Row| {
        row.job.submitted_unix_ms <= end
            && row.end_ms().is_none_or(|ended| ended >= start)
            && states.as_ref().is_none_or(|states| states.contains(&row.task.state()))
            && row.passes(&options, &users, &nodes)
    };
    let hides_step = |row: &Row| {
        targets.iter().any(|it| it.id == row.job.id && it.step.as_ref().is_some_and(|it| it != "batch"))
    };
    let has_steps = targets.iter().any(|it| it.step.is_some());
    let with_step = |row| {
        let Row { job, .. } = row;
        let is_hidden = options.has("allocations") || (has_steps && hides_step(&row));
        let has_step = !is_hidden && !job.interactive && row.attempt().is_some();
        let step = has_step.then(|| Row { is_step: true, ..row.clone() });
        [row].into_iter().chain(step)
    };
    let cells = |row: Row| {
        let other = if row.is_step { On::Jobs } else { On::Steps };
        columns.iter().map(|it| if it.2 == other { String::new() } else { it.3(&row, unit) }).collect()
    };
    let rows = rows::of(&jobs, &targets, options.has("array")).into_iter().filter(passes).flat_map(with_step);
    print(&render(&options, &columns.iter().map(|it| (it.0, it.1)).collect_vec(), rows.map(cells)))
}

/// The task as it stood after each of its earlier attempts, and as it stands.
fn each_attempt(task: &allotment_client::pb::Task) -> Vec<allotment_client::pb::Task> {
    let earlier = task.history.len().saturating_sub(usize::from(task.state() != JobState::Pending));
    let after = |at: usize| {
        let mut then = task.clone();
        (then.state, then.history) =
            (task.history[at].ending.as_ref().map_or(0, |it| it.state), task.history[at..=at].to_vec());
        then
    };
    (0..earlier).map(after).chain([task.clone()]).collect()
}
