//! Pages of jobs, and of one job's tasks.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use allotment_api::{Failure, IntoProto, Invalid, check, pb};
use allotment_ledger::{Error, Job, View};
use allotment_resources::ResourceRequest;
use allotment_resources::limits::MAX_IDS;
use prost::Message;
use tonic::Status;

use crate::access::Caller;
use crate::services::{pages, search::Search};

/// Of each job in a listing with details. A page of many arrays would otherwise hold a thread for long.
const FIRST_TASKS: u32 = 64;

fn states(numbers: &[i32]) -> Result<Vec<pb::JobState>, Invalid> {
    check::at_most("states", numbers.len(), 16)?;
    numbers.iter().map(|&state| check::known("states", state)).collect()
}

pub(super) fn one(
    view: &View,
    caller: &Caller,
    job: &Job,
    call: &pb::GetJobRequest,
) -> Result<pb::GetJobResponse, Failure> {
    let (size, from, states) =
        (pages::size(call.page_size)?, pages::number(&call.page_token)?.unwrap_or(0), states(&call.states)?);
    let (first, end) = match call.index {
        Some(index) => job
            .spec
            .indexes
            .position(index)
            .map(|at| (at, at + 1))
            .ok_or(Error::UnknownTask(call.id, index))?,
        None => (from, job.spec.indexes.count()),
    };
    let is_trusted = caller.may_see_work(&job.spec.request).is_ok();
    let (tasks, next) = tasks(view, job, runs(job, first, end, call.fold), size, &states, is_trusted);
    let (request, next) = (view.completed(&job.spec.request), if call.index.is_some() { 0 } else { next });
    let mut answer = whole(view, job, &request, tasks, next, is_trusted && from == 0);
    answer.request.get_or_insert_default().shape = Some((&request.need).into_proto());
    Ok(answer)
}

/// Spans of positions, of one task each unless they are folded.
fn runs(job: &Job, first: u32, end: u32, folds: bool) -> impl Iterator<Item = (u32, u32)> {
    let run = move |at| {
        (at < end).then(|| (at, if folds { job.next_recorded(at).clamp(at + 1, end) } else { at + 1 }))
    };
    std::iter::successors(run(first), move |&(_, next)| run(next))
}

fn tasks(
    view: &View,
    job: &Job,
    runs: impl Iterator<Item = (u32, u32)>,
    size: usize,
    states: &[pb::JobState],
    is_trusted: bool,
) -> (Vec<pb::Task>, u32) {
    let mut reached = 0;
    let show = |&(position, end): &(u32, u32)| {
        let index = job.spec.indexes.at(position);
        let passes = states.is_empty() || states.contains(&job.state_of(job.task(index)).into_proto());
        let task = passes.then(|| allotment_api::task(view, job, index, is_trusted))?;
        let weight = task.encoded_len();
        Some((pb::Task { alike: end - position - 1, ..task }, weight))
    };
    let page = pages::fill(runs.inspect(|run| reached = run.1), size, show, |run| run.1);
    (page.items, page.next.unwrap_or(reached))
}

fn whole(
    view: &View,
    job: &Job,
    request: &ResourceRequest,
    tasks: Vec<pb::Task>,
    next: u32,
    with_work: bool,
) -> pb::GetJobResponse {
    let spec = &job.spec;
    pb::GetJobResponse {
        job: Some(allotment_api::job(&view.jobs, job, crate::unix_ms(), true)),
        tasks,
        next_page_token: if (1..spec.indexes.count()).contains(&next) {
            next.to_string()
        } else {
            String::new()
        },
        work: with_work.then(|| pb::Work::decode(&spec.work[..]).ok()).flatten(),
        request: Some(allotment_api::needs(request, spec.wait)),
    }
}

/// Checks the call, and gives what answers it from a view.
pub(super) fn many(
    caller: Caller,
    call: pb::ListJobsRequest,
) -> Result<impl FnOnce(&View) -> pb::ListJobsResponse, Status> {
    let (size, reached) = (pages::size(call.page_size)?, pages::number(&call.page_token)?);
    let search = Search::new(&call.search)?;
    let (task_states, states) = (states(&call.task_states)?, states(&call.states)?);
    check::at_most("ids", call.ids.len(), MAX_IDS)?;
    check::at_most("names", call.names.len(), MAX_IDS)?;
    let (ids, names) = (BTreeSet::from_iter(call.ids), HashSet::<_>::from_iter(call.names));
    let user = if call.own { caller.unix_user()?.to_string() } else { call.user };
    let filter = caller.filter(Some(&pb::Filter { tenant: call.tenant, user, ..Default::default() }))?;
    let since = call.since_unix_ms.or((call.all || !states.is_empty()).then_some(i64::MIN));
    Ok(move |view: &View| {
        let passes = |job: &Job| {
            job.ended_unix_ms.is_none_or(|ended| since.is_some_and(|since| since <= ended))
                && (states.is_empty() || states.contains(&job.state().into_proto()))
                && (names.is_empty() || names.contains(job.spec.name.as_str()))
                && filter.passes_terms(&job.spec.request)
                && search.finds_job(job)
        };
        let (after, before) = (reached.unwrap_or(0), reached.unwrap_or(u32::MAX));
        let named = |&id: &u32| view.jobs.get(id);
        let jobs: Box<dyn Iterator<Item = &Arc<Job>>> = match (ids.is_empty(), call.newest_first) {
            (true, false) => Box::new(view.jobs.after(after)),
            (true, true) => Box::new(view.jobs.before(before)),
            (false, false) => Box::new(ids.range(after.saturating_add(1)..).filter_map(named)),
            (false, true) => Box::new(ids.range(..before).rev().filter_map(named)),
        };
        let (mut answer, now) = (pb::ListJobsResponse::default(), crate::unix_ms());
        let details = |job: &Job| {
            let is_trusted = caller.may_see_work(&job.spec.request).is_ok();
            let first = runs(job, 0, job.spec.indexes.count(), true).take(FIRST_TASKS as usize);
            let (tasks, next) = tasks(view, job, first, usize::MAX, &task_states, is_trusted);
            let request = view.completed(&job.spec.request);
            let mut details = whole(view, job, &request, tasks, next, is_trusted && call.with_work);
            details.work.iter_mut().for_each(|work| work.script = Vec::new());
            details
        };
        let next;
        if call.details {
            let show = |job: &&Arc<Job>| passes(job).then(|| weighed(details(job)));
            pages::Page { items: answer.details, next } = pages::fill(jobs, size, show, |job| job.id());
        } else {
            let show = |job: &&Arc<Job>| {
                passes(job).then(|| weighed(allotment_api::job(&view.jobs, job, now, false)))
            };
            pages::Page { items: answer.jobs, next } = pages::fill(jobs, size, show, |job| job.id());
        }
        pb::ListJobsResponse { next_page_token: next.map(|id| id.to_string()).unwrap_or_default(), ..answer }
    })
}

fn weighed<M: Message>(message: M) -> (M, usize) {
    let weight = message.encoded_len();
    (message, weight)
}
