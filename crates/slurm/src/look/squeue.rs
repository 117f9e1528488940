//! `squeue`: the jobs that wait or run.

use std::collections::HashMap;
use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use allotment_client::pb::{self, JobState, JobWait};
use allotment_client::{Client, Error, Filter, TaskFilter};
use anyhow::bail;

use super::fields::{FIELDS, OF_WORK, Value};
use super::rows::{self, Row, Target};
use crate::text::hostlist;
use crate::text::options::Table;
use crate::text::table::{self, Layout};
use crate::{Exit, client, load_failure};

const TABLE: Table = Table {
    operands: "",
    honoured: &["A,account|accounts= a,all r,array array-unique M,clusters|cluster= o,format= O,Format= hide i,iterate= j,jobs? L,licenses= local
        l,long me n,name= w,nodelist|nodes|node= h,noheader only-job-state p,partition|partitions= P,priority q,qos= R,reservation= S,sort= start
        t,states= u,user|users="],
    advisory: &["federation noconvert sibling"],
    refused: &["json s,steps? yaml"],
    status: 1,
};
const VARIABLES: &str = "SQUEUE_ACCOUNT:account SQUEUE_ARRAY:array SQUEUE_NAMES:name SQUEUE_PARTITION:partition SQUEUE_QOS:qos SQUEUE_SORT:sort
    SQUEUE_STATES:states SQUEUE_USERS:user SQUEUE_LICENSES:licenses SLURM_CLUSTERS:clusters";
/// For so long after it has ended, a job is listed on request. Snakemake polls less often than that only if told to.
pub const MIN_JOB_AGE: Duration = Duration::from_secs(300);

/// The queue's entry for each job that has one, which says why it waits.
pub async fn queue(
    client: &Client,
    jobs: &[pb::GetJobResponse],
) -> Result<HashMap<u32, pb::WaitingRequest>, Error> {
    let is_needed =
        jobs.iter().filter_map(|it| it.job.as_ref()).any(|it| it.waits_for() == JobWait::Resources);
    let entries = if is_needed { client.queue(&Filter::new()).await? } else { Vec::new() };
    Ok(entries.into_iter().rev().map(|it| (it.job_id, it)).collect())
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<()> {
    let (mut options, operands) = TABLE.read_all(VARIABLES, words)?;
    if let Some(stray) = operands.get(usize::from(options.has("jobs"))) {
        bail!("Unrecognized option: {stray}");
    }
    if !["format", "Format", "long", "start"].iter().any(|it| options.has(it)) {
        options.extend(TABLE.read_variables("SQUEUE_FORMAT:format SQUEUE_FORMAT2:Format"));
    }
    let (usual, order) = match () {
        () if options.has("start") => ("%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R", "S"),
        () if options.has("long") => ("%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R", ""),
        () => ("%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R", ""),
    };
    let mut layout = Layout::of(&options, usual, FIELDS, "job")?;
    let targets = Target::read_all(options.all("jobs").chain(operands.iter().map(|it| &**it)))?;
    let active =
        if options.has("start") { &[JobState::Pending][..] } else { &[JobState::Pending, JobState::Running] };
    let states = rows::states(&options, "states")?.unwrap_or_else(|| active.to_vec());
    let (users, nodes) =
        (super::users(&options), hostlist::expand(options.get("nodelist").unwrap_or_default())?);
    let (client, failure) = (client()?, load_failure("slurm_load_jobs"));
    let list = async || {
        let (since, mut filter) =
            (SystemTime::now() - MIN_JOB_AGE, rows::filter(&options, &users).all(!targets.is_empty()));
        if targets.is_empty() && states.iter().any(|it| !active.contains(it)) {
            filter = filter.since(since);
        }
        let shows_work = options.has("sort") || layout.columns.iter().any(|it| OF_WORK.contains(&it.field.1));
        let jobs =
            rows::fetch(&client, filter.with_work(shows_work), &targets, &states).await.map_err(&failure)?;
        if let ([only], true) = (&targets[..], jobs.is_empty())
            && let Err(Error::UnknownJob(_)) = client.job(only.id, &TaskFilter::new().max_tasks(1)).await
        {
            return Err(Exit("slurm_load_jobs error: Invalid job id specified".to_owned(), 1).into());
        }
        let needs_queue = options.has("sort") || layout.columns.iter().any(|it| "erRSY".contains(it.field.0));
        let queue = queue(&client, if needs_queue { &jobs } else { &[] }).await.map_err(&failure)?;
        let mut rows = rows::of(&jobs, &targets, options.has("array") || options.has("array-unique"));
        let has_licence = |row: &Row| {
            !options.has("licenses") || row.request.pools.keys().any(|it| options.passes("licenses", it))
        };
        rows.retain(|row| {
            states.contains(&row.task.state()) && row.passes(&options, &users, &nodes) && has_licence(row)
        });
        rows.iter_mut().for_each(|row| row.queued = queue.get(&row.job.id));
        // Slurm's usual order, without the text that each row would need for it.
        let key = |row: &Row| {
            let is_held = row.is(JobState::Pending) && row.job.waits_for() == JobWait::Hold;
            (row.state().1, is_held, row.request.priority.saturating_neg())
        };
        rows.sort_by(|one, other| one.partition().cmp(other.partition()).then(key(one).cmp(&key(other))));
        table::sort(&mut rows, options.get("sort").unwrap_or(order), FIELDS, |value: &Value, row| {
            value(row)
        })?;
        Ok(layout.render(&rows, !options.has("noheader"), |value, row| value(row)))
    };
    super::repeat(&options, list).await
}
