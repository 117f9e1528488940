//! New jobs, one at a time or in a batch.

use std::collections::VecDeque;
use std::time::Instant;

use allotment_api::check::{self, Within};
use allotment_api::pb::submit_response::Result as Answer;
use allotment_api::{Failure, IntoProto, pb};
use allotment_jobs::{Dispatcher, Submitted};
use allotment_ledger::{JobSpec, Ledger, Rejection};
use allotment_resources::{Demand, Need, ResourceRequest};
use prost::Message;
use tonic::Status;

use super::{summary, visible};
use crate::access::Caller;
use crate::profiling::Profiling;
use crate::services::Services;
use crate::services::ask::look_up;
use crate::services::pipeline::LONGEST_TURN;
use crate::status::unavailable;

/// About one turn's work.
const MAX_BATCH: usize = 256;
/// More takes over a millisecond to check, so it is left to other threads. A request this long may list thousands of nodes.
const LONG: usize = 64 << 10;

struct Checked {
    spec: JobSpec,
    is_held: bool,
    dry_run: bool,
    has_long_request: bool,
}

impl Services {
    /// With an answer for each, in order.
    pub(super) async fn submit_all(
        &self,
        caller: &Caller,
        calls: Vec<pb::SubmitRequest>,
    ) -> Result<Vec<Result<pb::SubmitResponse, Failure>>, Status> {
        check::at_most("submissions", calls.len(), MAX_BATCH)?;
        let is_long = calls.iter().map(Message::encoded_len).sum::<usize>() > LONG;
        let (signer, profiling) = (caller.clone(), self.profiling.clone());
        let check_all = move || {
            let check = |(at, call)| {
                // The gate has counted the first.
                (at > 0).then(|| signer.count_call()).transpose()?;
                Checked::new(call, &signer, &profiling)
            };
            VecDeque::from_iter(calls.into_iter().enumerate().map(check))
        };
        let mut rest = if is_long { self.threads.read(check_all).await? } else { check_all() };
        for checked in rest.iter().flatten().filter(|it| it.has_long_request) {
            look_up(&self.engine, &checked.spec.request.need).await;
        }
        let mut answers = Vec::with_capacity(rest.len());
        while !rest.is_empty() {
            let permit = self.engine.permit(rest.len()).await;
            let turn = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
                ledger.act_for(&caller.name);
                let began = Instant::now();
                while let Some(checked) = rest.pop_front() {
                    answers.push(checked.and_then(|it| it.submit(ledger, jobs, caller)));
                    if began.elapsed() >= LONGEST_TURN {
                        break;
                    }
                }
            };
            let ((), ticket) = self.engine.dispatch(permit, turn).await.map_err(unavailable)?;
            ticket.durable().await.map_err(unavailable)?;
        }
        Ok(answers)
    }
}

impl Checked {
    fn new(mut call: pb::SubmitRequest, caller: &Caller, profiling: &Profiling) -> Result<Self, Failure> {
        let (user, is_held, dry_run) = (caller.unix_user()?, call.hold, call.dry_run);
        let request = call.request.get_or_insert_default();
        caller.sign(request, dry_run)?;
        request.user = user.to_string();
        let has_long_request = request.encoded_len() > LONG;
        let mut spec = JobSpec { actor: caller.name.clone(), ..check::submission(call)? };
        if let Some(with_rules) = profiling.admit(&spec.request).within("request")? {
            spec.request = *with_rules;
        }
        Ok(Self { spec, is_held, dry_run, has_long_request })
    }

    fn submit(
        self,
        ledger: &mut Ledger,
        jobs: &mut Dispatcher,
        caller: &Caller,
    ) -> Result<pb::SubmitResponse, Failure> {
        let Self { spec, is_held, dry_run, .. } = self;
        spec.dependencies.iter().try_for_each(|it| visible(ledger.jobs(), caller, it.job).map(drop))?;
        let request = spec.request.clone();
        let (answer, repeated) = match jobs.submit(ledger, spec, is_held, dry_run)? {
            Submitted::Job(job) => (Answer::Job(summary(ledger, &job)), false),
            Submitted::Repeated(job) => (Answer::Job(summary(ledger, &job)), true),
            Submitted::Rejected(rejection) => {
                let message = explain(ledger, &request, &rejection);
                (Answer::Rejection(pb::Rejection { message, ..(&*rejection).into_proto() }), false)
            }
        };
        Ok(pb::SubmitResponse { result: Some(answer), repeated })
    }
}

/// Where no node at all runs the user's jobs, that is what to say.
fn explain(ledger: &Ledger, request: &ResourceRequest, rejection: &Rejection) -> String {
    let user = &request.user;
    let need = Need::Node(Demand::default()).only_where(&check::runs_jobs_of(user));
    let least = ResourceRequest { need, ..Default::default() };
    let flag = if user == "root" { "--allow-root-jobs" } else { "--run-jobs, as root or as that user" };
    let unscaled = || {
        let lacks = ledger.why_no_machine_for(request).map(|why| format!(": {}", why.causes()));
        format!("no machine that the autoscaler could start would serve it{}", lacks.unwrap_or_default())
    };
    match (ledger.could_serve(&least), ledger.expects_machine_for(&least)) {
        _ if rejection.booked.is_some() => rejection.to_string(),
        (true, _) | (_, true) if rejection.quota.is_some() || !rejection.pools.is_empty() => {
            rejection.to_string()
        }
        (true, true) => format!("{}. Of the nodes that run your jobs: {rejection}", unscaled()),
        (false, true) => format!("{}. Ask for less, or ask an operator for such a group", unscaled()),
        (true, false) => format!("of the nodes that run your jobs: {rejection}"),
        (false, false) => format!(
            "no node that is ready runs jobs of user {user:?}; start its agent, or `allot up`, with {flag}"
        ),
    }
}
