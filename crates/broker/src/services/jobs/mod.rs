//! `JobService`: submitting jobs, looking at them, and changing them.

mod listing;
mod relay;
mod runner;
mod submit;

use std::time::Duration;

use allotment_api::raw_messages::job_service_server::JobService;
use allotment_api::{Failure, IntoProto, Invalid, check, pb};
use allotment_jobs::{Action, Dispatcher, Signal};
use allotment_ledger::{Error, Job, JobId, JobSpec, Jobs, Ledger, View};
pub(super) use relay::Relays;
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Reply, Services};
use crate::access::Caller;
use crate::status::unavailable;

/// Half of the silence after which a client tries another broker.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

fn visible<'a>(jobs: &'a Jobs, caller: &Caller, id: JobId) -> Result<&'a Job, Failure> {
    let job = jobs.get(id).ok_or(Error::UnknownJob(id))?;
    caller.may_read_of(&format_args!("job {id}"), &job.spec.request.tenant)?;
    Ok(job)
}

fn summary(ledger: &Ledger, job: &Job) -> pb::Job {
    allotment_api::job(ledger.jobs(), job, ledger.unix_ms(), false)
}

impl Services {
    /// Like `command`, for jobs.
    async fn dispatch<T>(
        &self,
        caller: &Caller,
        job: impl FnOnce(&mut Ledger, &mut Dispatcher) -> Result<T, Failure>,
    ) -> Result<T, Status> {
        let acting = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            ledger.act_for(&caller.name);
            job(ledger, jobs)
        };
        let (result, ticket) =
            self.engine.dispatch(self.engine.permit(1).await, acting).await.map_err(unavailable)?;
        ticket.durable().await.map_err(unavailable)?;
        Ok(result?)
    }

    /// Looks until it is told that the answer is news, or for a second.
    async fn poll<T>(
        &self,
        caller: &Caller,
        id: JobId,
        look: impl Fn(&mut Ledger, &mut Dispatcher) -> Result<(T, bool), Failure>,
    ) -> Reply<T> {
        let (mut changes, give_up) =
            (self.job_waiters.subscribe(id), tokio::time::Instant::now() + LONGEST_WAIT);
        loop {
            let (answer, is_news) = self.dispatch(caller, &look).await?;
            if is_news || tokio::time::timeout_at(give_up, changes.next()).await.is_err() {
                return Ok(Response::new(answer));
            }
        }
    }
}

#[tonic::async_trait]
impl JobService for Services {
    async fn submit(&self, call: Request<pb::SubmitRequest>) -> Reply<pb::SubmitResponse> {
        let (caller, call) = Caller::of(call);
        Ok(Response::new(self.submit_all(&caller, vec![call]).await?.remove(0)?))
    }

    async fn submit_batch(&self, call: Request<pb::SubmitBatchRequest>) -> Reply<pb::SubmitBatchResponse> {
        let (caller, call) = Caller::of(call);
        let failed = |it: Failure| pb::SubmitResponse {
            result: Some(pb::submit_response::Result::Failure(it.into())),
            repeated: false,
        };
        let answer = |result: Result<_, _>| result.unwrap_or_else(failed);
        let answers = self.submit_all(&caller, call.submissions).await?.into_iter().map(answer).collect();
        Ok(Response::new(pb::SubmitBatchResponse { answers }))
    }

    async fn get_job(&self, call: Request<pb::GetJobRequest>) -> Reply<pb::GetJobResponse> {
        let (caller, call) = Caller::of(call);
        let get =
            move |view: &View| listing::one(view, &caller, visible(&view.jobs, &caller, call.id)?, &call);
        Ok(Response::new(self.read(get).await??))
    }

    async fn list_jobs(&self, call: Request<pb::ListJobsRequest>) -> Reply<pb::ListJobsResponse> {
        let (caller, call) = Caller::of(call);
        self.read(listing::many(caller, call)?).await.map(Response::new)
    }

    async fn wait_job(&self, call: Request<pb::WaitJobRequest>) -> Reply<pb::WaitJobResponse> {
        let (caller, pb::WaitJobRequest { id }) = Caller::of(call);
        let look = |ledger: &mut Ledger, _: &mut Dispatcher| {
            let job = visible(ledger.jobs(), &caller, id)?;
            Ok((pb::WaitJobResponse { job: Some(summary(ledger, job)) }, job.ended_unix_ms.is_some()))
        };
        self.poll(&caller, id, look).await
    }

    async fn change_job(&self, call: Request<pb::ChangeJobRequest>) -> Reply<pb::ChangeJobResponse> {
        let (caller, call) = Caller::of(call);
        let action = match check::known("action", call.action)? {
            pb::JobAction::Unspecified => return Err(Invalid::new("action", "must be set").into()),
            pb::JobAction::Cancel => Action::Cancel,
            pb::JobAction::Hold => Action::Hold,
            pb::JobAction::Resume => Action::Resume,
            pb::JobAction::Retry => Action::Retry,
            pb::JobAction::Requeue => Action::Requeue,
            pb::JobAction::Signal => Action::Signal(Signal {
                number: check::signal(call.signal)?,
                target: call.target,
                goes_to_all_nodes: check::known::<pb::SignalTarget>("target", call.target)?
                    == pb::SignalTarget::Steps,
            }),
            pb::JobAction::SetWalltime => Action::Walltime(check::walltime(call.walltime_ms)?),
        };
        let change = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            let JobSpec { request, is_interactive, .. } = &*visible(ledger.jobs(), &caller, call.id)?.spec;
            caller.may_change_as(format_args!("job {}", call.id), &request.tenant, &request.user)?;
            if !matches!(action, Action::Cancel | Action::Hold) {
                caller.may_see_work(request)?;
            }
            let action = match action {
                // It has no command.
                Action::Signal(signal)
                    if *is_interactive && call.target() == pb::SignalTarget::Unspecified =>
                {
                    Action::Signal(Signal {
                        target: pb::SignalTarget::Steps.into(),
                        goes_to_all_nodes: true,
                        ..signal
                    })
                }
                action => action,
            };
            let tasks = jobs.change(ledger, (call.id, call.index), action, call.key, &caller.name)?;
            Ok(pb::ChangeJobResponse {
                job: Some(summary(ledger, visible(ledger.jobs(), &caller, call.id)?)),
                tasks,
            })
        };
        self.dispatch(&caller, change).await.map(Response::new)
    }

    async fn keep_job(&self, call: Request<pb::KeepJobRequest>) -> Reply<pb::KeepJobResponse> {
        let (caller, call) = Caller::of(call);
        let look = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            caller.may_see_work(&visible(ledger.jobs(), &caller, call.id)?.spec.request)?;
            let allocation = jobs.keep(ledger, call.id, call.ending.as_ref().map(check::ending));
            let job = summary(ledger, visible(ledger.jobs(), &caller, call.id)?);
            let (is_news, allocation) =
                (job.state != call.known, allocation.map(|it| it.as_ref().into_proto()));
            Ok((pb::KeepJobResponse { job: Some(job), allocation }, is_news))
        };
        self.poll(&caller, call.id, look).await
    }

    type ReadLogStream = Replies<pb::LogPiece>;

    async fn read_log(&self, call: Request<pb::ReadLogRequest>) -> Reply<Self::ReadLogStream> {
        let (caller, call) = Caller::of(call);
        self.relay_log(caller, call).await
    }

    type AttachStream = Replies<pb::Frame>;

    async fn attach(&self, call: Request<Streaming<pb::AttachRequest>>) -> Reply<Self::AttachStream> {
        let (caller, mut incoming) = Caller::of(call);
        let step = incoming.message().await?.and_then(|first| first.step);
        self.relay_step(caller, None, step, incoming, |message| message.frame).await
    }
}
