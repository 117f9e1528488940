//! Takes a user's call about jobs to the engine, as `JobService` does.

use allotment_api::{Failure, check, pb};
use allotment_engine::{Permit, Unavailable};
use allotment_jobs::{Action, Dispatcher, Submitted};
use allotment_ledger::{Error, Ledger};
use futures_util::FutureExt;

use super::super::World;
use super::super::broker::{Answering, Process};
use crate::{Answer, Call};

impl Process {
    pub fn serve_job(&self, call: &Call) -> Result<Answering, Unavailable> {
        let decide = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            let refused = |failure| Answer::Refused(pb::Failure::from(failure).reason());
            let answer = command(ledger, jobs, call).unwrap_or_else(refused);
            let is_compared =
                *call == Call::ListJobs && World::current().is_some_and(|world| world.one_in(4));
            (answer, is_compared.then(|| ledger.view()))
        };
        let ((answer, view), ticket) =
            self.engine.dispatch(Permit::default(), decide).now_or_never().expect("nobody holds the lock")?;
        let answering = async move {
            ticket.durable().await?;
            if let Some((world, view)) = World::current().zip(view) {
                world.views.borrow_mut().insert(view.seq, view);
            }
            Ok(answer)
        };
        Ok(answering.boxed_local())
    }
}

fn command(ledger: &mut Ledger, jobs: &mut Dispatcher, call: &Call) -> Result<Answer, Failure> {
    let id = match call {
        Call::Submit(call) => {
            match jobs.submit(ledger, check::submission(*call.clone())?, call.hold, false)? {
                Submitted::Job(job) | Submitted::Repeated(job) => job.id(),
                Submitted::Rejected(_) => return Ok(Answer::NeverFits),
            }
        }
        Call::ChangeJob(call) => {
            let action = match call.action() {
                pb::JobAction::Cancel => Action::Cancel,
                pb::JobAction::Hold => Action::Hold,
                pb::JobAction::Resume => Action::Resume,
                _ => Action::Retry,
            };
            jobs.change(ledger, (call.id, call.index), action, call.key, &"its user".into())?;
            call.id
        }
        Call::GetJob(id) => *id,
        _ => {
            let all = ledger
                .jobs()
                .after(0)
                .map(|job| allotment_api::job(ledger.jobs(), job, ledger.unix_ms(), false));
            return Ok(Answer::Jobs(all.collect()));
        }
    };
    let job = ledger.jobs().get(id).ok_or(Error::UnknownJob(id))?;
    let (view, indexes) = (matches!(call, Call::GetJob(_)).then(|| ledger.view()), &job.spec.indexes);
    let tasks = view
        .iter()
        .flat_map(|view| (0..indexes.count()).map(|at| allotment_api::task(view, job, indexes.at(at), true)));
    Ok(Answer::Job(Box::new(allotment_api::job(ledger.jobs(), job, ledger.unix_ms(), true)), tasks.collect()))
}
