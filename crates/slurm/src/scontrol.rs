//! `scontrol`: show and change jobs and nodes.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use allotment_client::pb::JobState;
use allotment_client::{Client, JobAction, JobFilter, Resize, TaskFilter};
use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;

use crate::launch::GRACE;
use crate::look::fields;
use crate::look::nodes::{self, Cluster};
use crate::look::rows::{self, Row, Target};
use crate::look::squeue::{self, MIN_JOB_AGE};
use crate::text::options::Table;
use crate::text::{hostlist, time, values};
use crate::{CLUSTER, Exit, SLURM_VERSION, client, explain, load_failure, print};

const TABLE: Table = Table {
    operands: "COMMAND\n\n\
        \x20 show job|node|partition [NAME], show config, show hostnames|hostlist [LIST]\n\
        \x20 hold|release|requeue JOB,...\n\
        \x20 update JobId=JOB TimeLimit=[+]TIME\n\
        \x20 update NodeName=LIST State=DRAIN|DOWN|RESUME [Reason=TEXT]\n\
        \x20 ping, version, write batch_script JOB [FILE]",
    honoured: &["a,all M,clusters|cluster= d,details hide local o,oneliner Q,quiet h,help"],
    advisory: &["federation F,future sibling"],
    refused: &["json u,uid= yaml"],
    status: 1,
};

/// Without the command's name before it, as `scontrol` has most.
fn refusal(words: String) -> anyhow::Error {
    Exit(words, 1).into()
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<u8> {
    let (options, operands) = TABLE.read_all("SLURM_CLUSTERS:clusters", words)?;
    let (verb, rest) =
        operands.split_first().context("Allotment has no interactive scontrol; see scontrol --help")?;
    let rest = rest.iter().map(|it| &**it).collect_vec();
    match (&*verb.to_lowercase(), &rest[..]) {
        ("show", [kind, names @ ..]) => {
            let (kind, name) = kind.split_once('=').map_or((*kind, None), |(kind, name)| (kind, Some(name)));
            show(&kind.to_lowercase(), name.or(names.first().copied()), options.has("oneliner")).await?;
        }
        ("hold" | "uhold", [_, ..]) => change(&rest, JobAction::Hold).await?,
        ("release", [_, ..]) => change(&rest, JobAction::Resume).await?,
        ("requeue", [_, ..]) => change(&rest, JobAction::Requeue).await?,
        ("update", [_, ..]) => update(&rest).await?,
        ("version", []) => print(&format!("slurm {SLURM_VERSION}\n"))?,
        ("ping", []) => {
            let client = client()?;
            let is_up = client.status().await.is_ok();
            print(&format!(
                "Slurmctld(primary) at {} is {}\n",
                client.brokers(),
                if is_up { "UP" } else { "DOWN" }
            ))?;
            return Ok((!is_up).into());
        }
        ("write", ["batch_script", id, path @ ..]) => {
            let id = Target::read(id)?.id;
            let work = client()?
                .job(id, &TaskFilter::new().max_tasks(1))
                .await
                .map_err(load_failure("job script retrieval"))?
                .work;
            let script = work
                .map(|it| it.script)
                .filter(|it| !it.is_empty())
                .context("the job has no script that you may read")?;
            match path.first().map_or_else(|| format!("slurm-{id}.sh"), |&it| it.to_owned()) {
                path if path == "-" => print(&String::from_utf8_lossy(&script))?,
                path => {
                    std::fs::write(&path, script).with_context(|| format!("cannot write {path}"))?;
                    print(&format!("batch script for job {id} written to {path}\n"))?;
                }
            }
        }
        _ => bail!("Allotment cannot honour `{}`; see scontrol --help", operands.join(" ")),
    }
    Ok(0)
}

async fn show(kind: &str, name: Option<&str>, is_one_line: bool) -> anyhow::Result<()> {
    let is = |word: &str, least| kind.len() >= least && word.starts_with(kind);
    let records: Vec<String> = if is("hostnames", 5) {
        let list = name
            .map(str::to_owned)
            .or(std::env::var("SLURM_JOB_NODELIST").ok())
            .context("host list is empty")?;
        return print(&hostlist::expand(&list)?.iter().map(|it| format!("{it}\n")).join(""));
    } else if is("hostlistsorted", 5) {
        let mut names = hostlist::expand(name.context("host list is empty")?)?;
        if !is("hostlist", 5) {
            names.sort_by(|one, other| hostlist::key(one).cmp(&hostlist::key(other)));
        }
        return print(&(hostlist::compress(names.iter().map(|it| &**it)) + "\n"));
    } else if is("config", 1) {
        return config().await;
    } else if is("jobs", 1) || kind == "jobid" {
        let (client, targets, failure) =
            (client()?, Target::read_all(name)?, load_failure("slurm_load_jobs"));
        let filter = JobFilter::new().since(if name.is_some() {
            SystemTime::UNIX_EPOCH
        } else {
            SystemTime::now() - MIN_JOB_AGE
        });
        let jobs = rows::fetch(&client, filter.with_work(true), &targets, &[]).await.map_err(&failure)?;
        let queue = squeue::queue(&client, &jobs).await.map_err(&failure)?;
        let rows = rows::of(&jobs, &targets, false);
        match (rows.is_empty(), name) {
            (true, Some(_)) => {
                return Err(refusal("slurm_load_jobs error: Invalid job id specified".to_owned()));
            }
            (true, None) => return print("No jobs in the system\n"),
            _ => rows
                .into_iter()
                .map(|row| fields::record(&Row { queued: queue.get(&row.job.id), ..row }))
                .collect(),
        }
    } else if is("nodes", 1) || is("partitions", 1) || ["nodename", "partitionname"].contains(&kind) {
        let cluster = Cluster::load(&client()?).await.map_err(load_failure("slurm_load_node"))?;
        let (what, all) = match kind.starts_with('n') {
            true => ("Node", cluster.nodes.iter().map(|it| (&*it.name, nodes::record(it))).collect_vec()),
            false => {
                ("Partition", cluster.partitions().iter().map(|it| (it.partition, it.record())).collect())
            }
        };
        let find = |name: String| {
            all.iter()
                .find(|it| it.0 == name)
                .map(|it| it.1.clone())
                .ok_or_else(|| refusal(format!("{what} {name} not found")))
        };
        match name {
            Some(list) => hostlist::expand(list)?.into_iter().map(find).try_collect()?,
            None => all.into_iter().map(|it| it.1).collect(),
        }
    } else {
        bail!("Allotment cannot honour `show {kind}`; see scontrol --help");
    };
    print(
        &records
            .iter()
            .map(
                |it| {
                    if is_one_line {
                        it.replace('\n', " ") + "\n"
                    } else {
                        it.replace('\n', "\n   ") + "\n\n"
                    }
                },
            )
            .join(""),
    )
}

async fn config() -> anyhow::Result<()> {
    let client = client()?;
    client.status().await.map_err(load_failure("slurm_load_ctl_conf"))?;
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".to_owned()),
        ("ClusterName", CLUSTER.to_owned()),
        ("JobRequeue", "1".to_owned()),
        ("KillWait", format!("{} sec", GRACE.as_secs())),
        ("MaxArraySize", "10000000".to_owned()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.as_secs())),
        ("MpiDefault", "none".to_owned()),
        ("SelectType", "select/cons_tres".to_owned()),
        ("SLURM_VERSION", SLURM_VERSION.to_owned()),
        ("SlurmctldHost[0]", client.brokers().to_string()),
    ];
    let lines = settings.map(|(name, value)| format!("{name:23} = {value}\n"));
    print(&format!("Configuration data as of {}\n{}", time::show(Some(time::now_ms()), ""), lines.concat()))
}

/// Has `act` change each row of these jobs, and goes on after a failure. `jobname=NAME` names one's own of that name.
async fn each_row(
    lists: &[&str],
    mut act: impl AsyncFnMut(&Client, &Row, bool) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (client, mut failures) = (client()?, Vec::new());
    for text in lists.iter().flat_map(|it| hostlist::split(it)) {
        let (filter, targets) = match text.split_once('=') {
            Some((key, name)) if key.to_lowercase().ends_with("name") => {
                (JobFilter::new().own(true).name(name), Vec::new())
            }
            other => (JobFilter::new().all(true), vec![Target::read(other.map_or(text, |it| it.1))?]),
        };
        let jobs =
            rows::fetch(&client, filter, &targets, &[]).await.map_err(|error| refusal(explain(&error)))?;
        let (rows, is_whole) = (rows::of(&jobs, &targets, false), targets.iter().all(Target::is_whole_job));
        failures.extend(rows.is_empty().then(|| format!("Invalid job id specified for job {text}")));
        for row in &rows {
            if let Err(error) = act(&client, row, is_whole).await {
                failures.push(format!(
                    "{} for job {text}",
                    error.downcast().map_or_else(|it| it.to_string(), |it| explain(&it))
                ));
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(refusal(failures.iter().dedup().join("\n"))) }
}

const FINISHED: &str = "Job has already finished";

async fn change(lists: &[&str], action: JobAction) -> anyhow::Result<()> {
    let mut last = 0;
    let act = async |client: &Client, row: &Row, is_whole: bool| {
        if action == JobAction::Requeue {
            ensure!(!row.job.interactive, "Only batch jobs are accepted or processed");
            ensure!(row.tag("no-requeue").is_none(), "Requested operation is presently disabled");
            for index in row
                .indexes
                .iter()
                .flat_map(|&it| values::indexes(it))
                .pad_using(1, |_| 0)
                .filter(|_| !row.is(JobState::Pending))
            {
                client.change_job(row.job.id, Some(index), action).await?;
            }
        } else if std::mem::replace(&mut last, row.job.id) != row.job.id {
            ensure!(is_whole, "Allotment holds and releases only whole arrays; leave the index out");
            ensure!(row.job.ended_unix_ms.is_none(), FINISHED);
            client.change_job(row.job.id, None, action).await?;
        }
        Ok(())
    };
    each_row(lists, act).await
}

async fn update(words: &[&str]) -> anyhow::Result<()> {
    // The first may be two words, as in `update job 12`.
    let (first, rest) = match words {
        [key, value, rest @ ..] if !key.contains('=') => (Some((*key, *value)), rest),
        all => (None, all),
    };
    let pairs = first.into_iter().chain(rest.iter().map(|it| it.split_once('=').unwrap_or((it, ""))));
    let pairs = pairs.map(|(key, value)| (key.to_lowercase(), value)).collect_vec();
    let get = |names: &[&str]| pairs.iter().find(|it| names.contains(&&*it.0)).map(|it| it.1);
    let only = |known: &[&str]| match pairs.iter().find(|it| !known.contains(&&*it.0)) {
        Some((key, _)) => Err(anyhow!("Allotment cannot honour an update of {key}; see scontrol --help")),
        None => Ok(()),
    };
    if let Some(list) = get(&["jobid", "job"]) {
        only(&["jobid", "job", "timelimit", "timelimit+", "timelimit-", "time"])?;
        let signed = |sign: &str| get(&[&format!("timelimit{sign}")]).map(|it| format!("{sign}{it}"));
        let text = signed("")
            .or(signed("+"))
            .or(signed("-"))
            .or(get(&["time"]).map(str::to_owned))
            .context("No changes specified")?;
        return time_limit(list, &text).await;
    }
    let list =
        get(&["nodename", "node"]).context("No valid entity in update command; give JobId or NodeName")?;
    only(&["nodename", "node", "state", "reason"])?;
    let (client, state) = (client()?, get(&["state"]).context("No changes specified")?.to_lowercase());
    for node in hostlist::expand(list)? {
        let changed = match &*state {
            "drain" | "down" => {
                let words = "You must specify a reason when DOWNING or DRAINING a node. Request denied";
                client.drain(&node, get(&["reason"]).ok_or_else(|| refusal(words.to_owned()))?).await
            }
            "resume" | "undrain" | "idle" => client.undrain(&node).await,
            _ => bail!("Allotment cannot honour State={state}; give DRAIN or RESUME"),
        };
        changed.map_err(load_failure("slurm_update"))?;
    }
    if state == "down" {
        crate::tell("warning: the node is drained, and its jobs go on; see `allot remove --force`");
    }
    Ok(())
}

async fn time_limit(list: &str, text: &str) -> anyhow::Result<()> {
    let sign = text.chars().next().filter(|it| "+-".contains(*it) && text != "-1");
    let seconds = time::limit(&text[sign.map_or(0, |_| 1)..]).context("Invalid TimeLimit value")?;
    let changed = |before: Option<u64>| match (sign, before.zip(seconds)) {
        (None, _) => Ok(seconds.map(Duration::from_secs)),
        (Some('+'), Some((before, more))) => Ok(Some(Duration::from_secs(before + more))),
        (_, Some((before, less))) if less < before => Ok(Some(Duration::from_secs(before - less))),
        _ => Err(anyhow!("Invalid TimeLimit value")),
    };
    let mut last = 0;
    let act = async |client: &Client, row: &Row, is_whole: bool| {
        ensure!(row.job.ended_unix_ms.is_none(), FINISHED);
        ensure!(
            is_whole || row.is(JobState::Running),
            "Allotment sets the limit of an array's pending tasks together; leave the index out"
        );
        if let Some(attempt) = row.attempt().filter(|_| row.is(JobState::Running)) {
            let walltime =
                changed(row.limit())?.filter(|it| row.limit().is_some_and(|before| it.as_secs() >= before));
            let walltime = walltime.context(
                "Allotment can only extend a limit that is running, and not shorten, set or lift one",
            )?;
            let revision =
                client.allocation(&attempt.allocation_id).await?.allocation.map_or(0, |it| it.revision);
            client
                .resize(&attempt.allocation_id, revision, &Resize::new().walltime(walltime))
                .await?
                .into_result()?;
        }
        if is_whole && std::mem::replace(&mut last, row.job.id) != row.job.id {
            let before = row.request.walltime_ms.map(|ms| ms.unsigned_abs() / 1000);
            client
                .change_job(row.job.id, None, JobAction::Walltime(changed(before.or(row.limit()))?))
                .await?;
        }
        Ok(())
    };
    each_row(&[list], act).await
}
