//! `scancel`: cancel or signal jobs.

use std::ffi::OsString;

use allotment_client::pb::{JobState, SignalTarget};
use allotment_client::{Error, JobAction};
use anyhow::{anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use nix::sys::signal::Signal;

use crate::look::rows::{self, Target};
use crate::text::options::Table;
use crate::text::{hostlist, values};
use crate::{Exit, client, explain, look, tell};

const TABLE: Table = Table {
    operands: "[JOB_ID[_INDEX]...]",
    honoured: &["A,account= b,batch M,clusters|cluster= ctld f,full H,hurry n,name|jobname= me w,nodelist= p,partition= q,qos= Q,quiet R,reservation=
        s,signal= t,state= u,user= wckey="],
    advisory: &[],
    refused: &["i,interactive sibling="],
    status: 1,
};
const VARIABLES: &str = "SCANCEL_ACCOUNT:account SCANCEL_BATCH:batch SCANCEL_FULL:full SCANCEL_INTERACTIVE:interactive SCANCEL_NAME:name
    SCANCEL_PARTITION:partition SCANCEL_QOS:qos SCANCEL_STATE:state SCANCEL_USER:user SCANCEL_WCKEY:wckey SLURM_CLUSTERS:clusters";
const FILTERS: [&str; 10] =
    ["account", "name", "me", "nodelist", "partition", "qos", "reservation", "state", "user", "wckey"];
/// So many calls share one write to the broker's disk.
const AT_ONCE: usize = 64;

pub async fn run(words: Vec<OsString>) -> anyhow::Result<u8> {
    let (options, operands) = TABLE.read_all(VARIABLES, words)?;
    let (targets, is_filtered) =
        (Target::read_all(operands.iter().map(|it| &**it))?, FILTERS.iter().any(|it| options.has(it)));
    ensure!(is_filtered || !targets.is_empty(), "No job identification provided");
    if let Some(step) = targets.iter().find_map(|it| it.step.as_ref()) {
        bail!(
            "Allotment cannot honour the step .{step}; signal the job's steps with --signal, or its script with --batch"
        );
    }
    let target = match () {
        () if options.has("full") => SignalTarget::Unspecified,
        () if options.has("batch") => SignalTarget::Command,
        () => SignalTarget::Steps,
    };
    let signal = options
        .get("signal")
        .map(|it| values::signal(it).ok_or_else(|| Exit(format!("Unknown job signal: {it}"), 1)))
        .transpose()?;
    let action = signal
        .filter(|&it| it != Signal::SIGKILL as i32)
        .map_or(JobAction::Cancel, |it| JobAction::Signal(it, target));

    let client = client()?;
    let tasks = if !is_filtered && targets.iter().all(Target::is_whole_job) {
        targets.iter().map(|it| (it.id, None)).collect_vec()
    } else {
        let (mut users, nodes) =
            (look::users(&options), hostlist::expand(options.get("nodelist").unwrap_or_default())?);
        // A filter that names no user takes in others' jobs only for root.
        users.extend(
            (users.is_empty() && targets.is_empty() && !nix::unistd::getuid().is_root()).then(look::login),
        );
        let mut states = vec![JobState::Pending, JobState::Running];
        if let Some(asked) = rows::states(&options, "state")? {
            states.retain(|it| asked.contains(it));
        }
        if states.is_empty() {
            return Ok(0);
        }
        let jobs = rows::fetch(&client, rows::filter(&options, &users), &targets, &states)
            .await
            .map_err(|it| anyhow!(explain(&it)))?;
        let mut rows = rows::of(&jobs, &targets, false);
        rows.retain(|row| states.contains(&row.task.state()) && row.passes(&options, &users, &nodes));
        let of_job = |rows: &[rows::Row]| {
            let (job, each) = (
                rows[0].job,
                rows.iter().flat_map(|row| &row.indexes).flat_map(|&range| values::indexes(range)),
            );
            let left = job.counts.map_or(0, |it| it.pending + it.running) as usize;
            if job.array.is_empty() || each.clone().count() == left {
                vec![(job.id, None)]
            } else {
                each.map(|it| (job.id, Some(it))).collect()
            }
        };
        rows.chunk_by(|one, next| one.job.id == next.job.id).flat_map(of_job).collect()
    };

    let change = async |(id, index)| (id, client.change_job(id, index, action).await);
    let (mut answers, mut status) = (stream::iter(tasks).map(change).buffered(AT_ONCE), 0);
    while let Some((id, answer)) = answers.next().await {
        // Slurm says nothing of a job that has ended or is unknown, unless it is asked to.
        let (words, is_failure) = match &answer {
            Ok(changed) if changed.tasks > 0 => continue,
            Ok(changed)
                if changed.job.as_ref().is_some_and(|it| it.ended_unix_ms.is_none()) && signal.is_some() =>
            {
                ("Job is pending execution, or its node is away".to_owned(), true)
            }
            Ok(_) => ("Job/step already completing or completed".to_owned(), false),
            Err(error) => (explain(error), !matches!(error, Error::UnknownJob(_))),
        };
        if is_failure || (options.has("verbose") && !options.has("quiet")) {
            tell(&format!("error: Kill job error on job id {id}: {}", words.replace('\n', ": ")));
        }
        status |= u8::from(is_failure);
        if matches!(answer, Err(Error::Unreachable { .. })) {
            break;
        }
    }
    Ok(status)
}
