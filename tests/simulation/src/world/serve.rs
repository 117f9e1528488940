//! Takes a call to the engine, as the broker's services do.

use allotment_api::{Failure, IntoProto, check, pb, quota_of};
use allotment_engine::{Permit, Ticket, Unavailable};
use allotment_ledger::{Decision, Ledger, RequestKey, View};
use allotment_resources::Count;
use futures_util::FutureExt;
use prost::Message;

use super::broker::Process;
use crate::{Answer, Call};

impl Process {
    pub fn serve(&self, call: &Call, turn: usize) -> Result<(Answer, Ticket), Unavailable> {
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
            ledger.report(check::node(node).expect("it is valid")).expect("it has no rival");
            liveness.accept(node.name.as_str().into(), session, "agent".into(), digest);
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
        Call::Beat(_) => unreachable!("heartbeats go another way"),
    }
    Ok(Answer::Done)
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
