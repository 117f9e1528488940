//! Takes a call to the engine, as the broker's services do.

use allotment_api::{Failure, IntoProto, check, pb, quota_of};
use allotment_engine::{Permit, Ticket, Unavailable};
use allotment_ledger::{Decision, Ledger, RequestKey, Totals, View};
use allotment_resources::Count;
use futures_util::FutureExt;
use prost::Message;

use super::broker::{Answering, Process};
use crate::{Answer, Call};

impl Process {
    pub fn serve(&self, call: &Call, turn: usize) -> Result<Answering, Unavailable> {
        if call.is_about_jobs() {
            return self.serve_job(call);
        }
        if let Call::Usage { .. } = call {
            let engine = self.engine.clone();
            return Ok(async move { engine.call_and_store_time(|it| usage(&it.view())).await }.boxed_local());
        }
        let (answer, ticket) = self.decide(call, turn)?;
        Ok(ticket.durable().map(|durable| durable.map(|()| answer)).boxed_local())
    }

    fn decide(&self, call: &Call, turn: usize) -> Result<(Answer, Ticket), Unavailable> {
        let decide = |job: &dyn Fn(&mut Ledger) -> Answer| {
            self.engine.decide(Permit::default(), job).now_or_never().expect("nobody holds the lock")
        };
        let Call::Beat(node) = call else {
            let refused = |failure| Answer::Refused(pb::Failure::from(failure).reason());
            return decide(&|ledger| command(ledger, call).unwrap_or_else(refused));
        };
        let mut sessions = self.sessions.borrow_mut();
        let session = &*sessions.entry((node.name.clone(), turn)).or_default();
        let (liveness, digest) = (&self.engine.liveness, blake3::hash(&node.encode_to_vec()));
        if liveness.beat(&node.name, session, digest) {
            return Ok((Answer::Done, self.engine.confirm()?));
        }
        decide(&|ledger| {
            if ledger.report(check::node(node).expect("it is valid")).is_err() {
                return Answer::Refused(pb::ErrorReason::NameTaken);
            }
            let instance = node.agent.as_ref().map_or("agent", |agent| &agent.instance);
            liveness.accept(node.name.as_str().into(), session, instance.into(), digest);
            Answer::Done
        })
    }
}

fn command(ledger: &mut Ledger, call: &Call) -> Result<Answer, Failure> {
    let decided = |decision: Decision| Ok(Answer::Decided(Box::new((&decision).into_proto())));
    match call {
        Call::Ask(ask) => {
            let message = ask.request.as_ref().expect("launchers set it");
            let (request, key) =
                (check::request(message)?, check::key(message.key.as_bytes(), ask.wait.is_some())?);
            let key = RequestKey::new(&request.tenant, key, check::fingerprint(&request));
            return decided(match &ask.wait {
                Some(wait) => ledger.request_or_wait(&request, &key, check::wait(wait, &request)?)?,
                None => ledger.request(&request, &key, false)?,
            });
        }
        Call::Collect(id) => return decided(ledger.collect(id.parse()?)?),
        Call::Renew(id) => {
            return Ok(Answer::Renewed((id.clone(), ledger.renew(id.parse()?, None)).into_proto()));
        }
        Call::Resize(resize) => {
            let decision = ledger.resize(resize.id.parse()?, &check::resize(resize)?)?;
            return Ok(Answer::Resized(Box::new((&decision).into_proto())));
        }
        Call::Book(call) => {
            let (booking, length) = check::booking(call)?;
            let mut search = ledger.begin_booking(booking, call.from_unix_ms, length)?;
            loop {
                if let Some(decision) = ledger.book(&mut search, false)? {
                    return Ok(Answer::Booked(Box::new((&decision).into_proto())));
                }
            }
        }
        Call::ScheduleDrain(call) => {
            let (node, reason) = (call.node.as_str().into(), call.reason.as_str().into());
            let length = check::duration("length_ms", call.length_ms)?;
            let drain = ledger.schedule_drain(&node, &reason, call.from_unix_ms, length)?;
            return Ok(Answer::of_drain(drain.as_ref().into_proto()));
        }
        Call::Unbook(name) => _ = ledger.unbook(&name.into())?,
        Call::List => return Ok(Answer::Listed(Box::new(listing(&ledger.view())))),
        Call::Cancel(id) => _ = ledger.cancel(id.parse()?)?,
        Call::Release(id) => _ = ledger.release(id.parse()?)?,
        Call::Revoke { id, force } => _ = ledger.revoke(id.parse()?, &"an operator's".into(), *force)?,
        Call::Drain { node, drained: true } => _ = ledger.drain(&node.into(), &"repair".into())?,
        Call::Drain { node, drained: false } => _ = ledger.undrain(&node.into())?,
        Call::SetPool(pool) => {
            _ = ledger.set_pool(&pool.name.as_str().into(), Count(pool.capacity as u64))?
        }
        Call::SetQuota(set) => {
            let quota = check::quota(ledger.quota(&set.tenant).map(|old| &**old), set)?;
            ledger.set_quota(&set.tenant.as_str().into(), quota)?;
        }
        _ => unreachable!("these go another way"),
    }
    Ok(Answer::Done)
}

/// By tenant and by user, from one view.
fn usage(view: &View) -> Answer {
    fn record(tenant: &str, user: &str, days: impl Iterator<Item = (i64, Totals)>) -> pb::UsageRecord {
        let mut sum = Totals::default();
        days.for_each(|(_, totals)| sum += totals);
        pb::UsageRecord { user: user.into(), ..(tenant, sum).into_proto() }
    }
    let users =
        view.usage_by_user_after(Default::default()).map(|((tenant, user), days)| record(tenant, user, days));
    Answer::Usage(view.usage().map(|(tenant, days)| record(tenant, "", days)).chain(users).collect())
}

fn listing(view: &View) -> pb::SnapshotPart {
    pb::SnapshotPart {
        bookings: view.bookings_after(Default::default()).map(|it| it.as_ref().into_proto()).collect(),
        seq: view.seq,
        last: true,
        nodes: view.nodes().map(IntoProto::into_proto).collect(),
        pools: view.pools().map(IntoProto::into_proto).collect(),
        allocations: view.allocations().map(|it| it.as_ref().into_proto()).collect(),
        waiting: view.waiting_after(0).map(|it| it.as_ref().into_proto()).collect(),
        quotas: view.quotas().map(|(tenant, quota)| quota_of(tenant, Some(quota))).collect(),
    }
}
