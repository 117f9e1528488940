//! Joins a client to a node, for a log or a step. Agents listen on no port, so the broker has the agent call back with a
//! ticket, and then passes frames between the two streams without looking into them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::{Failure, Invalid, check, millis, pb};
use allotment_jobs::SessionId;
use allotment_ledger::{Error, Ledger};
use allotment_resources::Name;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status, Streaming};

use super::runner::log_name;
use super::visible;
use crate::access::Caller;
use crate::services::{Outlet, Replies, Reply, Services, allocation_id};

/// For an agent to call back.
const PATIENCE: Duration = Duration::from_secs(10);
/// That wait for one agent's stream.
const MAX_DIALS: usize = 64;

type Dials = mpsc::Sender<(Name, pb::Dial)>;

/// The agent's end.
struct Callback {
    first: pb::RelayRequest,
    incoming: Streaming<pb::RelayRequest>,
    outlet: Outlet<pb::Frame>,
    /// Its stream lasts as long as this.
    _open: oneshot::Sender<()>,
}

#[derive(Default)]
pub(crate) struct Relays {
    agents: Mutex<HashMap<Name, (SessionId, Dials)>>,
    /// By ticket.
    awaited: Mutex<HashMap<u64, (Name, oneshot::Sender<Callback>)>>,
}

fn away(node: &str) -> Status {
    let message = format!("the agent of {node:?} is not in touch; try again when it is back");
    Failure::new(Code::Unavailable, pb::ErrorReason::NodeAway, message).into()
}

fn refused(message: String) -> Failure {
    Failure::new(Code::FailedPrecondition, pb::ErrorReason::NoLogOrStep, message)
}

impl Relays {
    pub(super) fn connect(&self, session: SessionId, nodes: &[Name]) -> mpsc::Receiver<(Name, pb::Dial)> {
        let (sender, dials) = mpsc::channel(MAX_DIALS);
        self.agents.lock().extend(nodes.iter().map(|node| (node.clone(), (session, sender.clone()))));
        dials
    }

    pub(super) fn disconnect(&self, session: SessionId, nodes: &[Name]) {
        let mut agents = self.agents.lock();
        for node in nodes {
            if agents.get(node).is_some_and(|(its, _)| *its == session) {
                agents.remove(node);
            }
        }
    }

    async fn dial(&self, node: &Name, dial: pb::Dial) -> Result<Callback, Status> {
        let dials = self.agents.lock().get(node).map(|(_, dials)| dials.clone()).ok_or_else(|| away(node))?;
        let (ticket, (sender, callback)) = (rand::random(), oneshot::channel());
        {
            let mut awaited = self.awaited.lock();
            // Those whose callers have gone, about once for as many calls as there are entries.
            if awaited.len() == awaited.capacity() {
                awaited.retain(|_, (_, sender)| !sender.is_closed());
            }
            awaited.insert(ticket, (node.clone(), sender));
        }
        let calling = async {
            dials.send((node.clone(), pb::Dial { ticket, ..dial })).await.ok()?;
            callback.await.ok()
        };
        let callback =
            tokio::time::timeout(PATIENCE, calling).await.ok().flatten().ok_or_else(|| away(node))?;
        match &callback.first {
            first if first.refusal.is_empty() => Ok(callback),
            first if first.retry => Err(Status::unavailable(format!("on {node}: {}", first.refusal))),
            first => Err(refused(format!("on {node}: {}", first.refusal)).into()),
        }
    }

    pub(super) async fn answer(
        self: Arc<Self>,
        caller: Caller,
        mut incoming: Streaming<pb::RelayRequest>,
        outlet: Outlet<pb::Frame>,
    ) -> Result<(), Status> {
        let Some(first) = incoming.message().await? else { return Ok(()) };
        let awaited = self.awaited.lock().remove(&first.ticket);
        let (node, client) = awaited.ok_or_else(|| Status::not_found("nobody waits for that ticket"))?;
        caller.may_speak_for(&node)?;
        let (open, closed) = oneshot::channel();
        _ = client.send(Callback { first, incoming, outlet, _open: open });
        _ = closed.await;
        Ok(())
    }
}

impl Services {
    pub(super) async fn relay_log(
        &self,
        caller: Caller,
        call: pb::ReadLogRequest,
    ) -> Reply<Replies<pb::LogPiece>> {
        let find = |ledger: &mut Ledger| -> Result<_, Failure> {
            let (job, index) = (visible(ledger.jobs(), &caller, call.id)?, call.index);
            caller.may_see_work(&job.spec.request)?;
            job.task_state(index).ok_or(Error::UnknownTask(call.id, index))?;
            let attempts = (1..).zip(job.task(index).into_iter().flat_map(|task| task.attempts()));
            let (number, attempt) = attempts
                .filter(|(number, _)| call.attempt == 0 || call.attempt == *number)
                .last()
                .ok_or_else(|| {
                    let task = if job.spec.is_array {
                        format!("{}_{index}", call.id)
                    } else {
                        format!("job {}", call.id)
                    };
                    refused(match call.attempt {
                        0 => format!("{task} has not started, so it has no log"),
                        number => format!("{task} has no attempt {number}"),
                    })
                })?;
            let live = ledger.jobs().attempt(attempt.allocation).filter(|_| call.follow);
            if ledger.node(attempt.node()).is_none() {
                return Err(refused(format!(
                    "its log was on the node {:?}, which is gone; use --output",
                    attempt.node()
                )));
            }
            let dial = pb::Dial {
                user: job.spec.request.user.to_string(),
                log: log_name(call.id, index, number, attempt.started_unix_ms),
                offset: call.offset,
                last_bytes: call.last_bytes,
                follow_allocation_id: live.map(|it| it.allocation.to_string()).unwrap_or_default(),
                ..Default::default()
            };
            Ok((attempt.node().into(), dial))
        };
        let ((node, dial), relays) = (self.command(&caller, find).await?, self.relays.clone());
        self.stream(caller, |outlet| async move {
            let mut agent = relays.dial(&node, dial).await?;
            loop {
                match agent.incoming.message().await.ok().flatten().ok_or_else(|| away(&node))? {
                    pb::RelayRequest { frame: Some(frame), .. } => {
                        outlet.send(pb::LogPiece { offset: frame.number, data: frame.data }).await?;
                    }
                    last if last.done => return Ok(()),
                    last => return Err(refused(format!("on {node}: {}", last.refusal)).into()),
                }
            }
        })
    }

    /// `inside` is the node whose agent asks for one of a job's processes.
    pub(super) async fn relay_step<M: Send + 'static>(
        &self,
        caller: Caller,
        inside: Option<String>,
        step: Option<pb::Step>,
        mut incoming: Streaming<M>,
        frame_of: fn(M) -> Option<pb::Frame>,
    ) -> Reply<Replies<pb::Frame>> {
        let mut step =
            step.filter(|it| it.id != 0).ok_or_else(|| Invalid::new("step", "must be set, with an id"))?;
        step.work = Some(check::Within::within(check::work(step.work.unwrap_or_default()), "step.work")?);
        check::in_range("step.port", step.port, 0..=u16::MAX.into())?;
        let id = allocation_id("step.allocation_id", &step.allocation_id)?;
        let find = |ledger: &mut Ledger| -> Result<_, Failure> {
            let allocation =
                ledger.allocation(id).ok_or_else(|| Error::UnknownAllocation(id.to_string().into()))?;
            match &inside {
                // Only a job's user is proven, and only its own nodes may speak for its processes.
                Some(node) if allocation.job != 0 && allocation.is_placed_on(node) => {}
                Some(_) => {
                    return Err(caller.denied(format_args!("and {id} is no job's that runs on its node")));
                }
                None if caller.unix_user()? == allocation.user => caller.may_change(&allocation)?,
                None => {
                    return Err(caller.denied(format_args!("and {id} belongs to user {:?}", allocation.user)));
                }
            }
            let placement = allocation.placements.get(step.placement as usize);
            let node = &placement
                .ok_or_else(|| Invalid::new("step.placement", format_args!("is none of {id}")))?
                .node;
            if !ledger
                .node(node)
                .is_some_and(|it| check::runs_jobs_of(&allocation.user).matches(&it.record.capacity))
            {
                return Err(refused(format!(
                    "the node {node:?} does not run your commands; start its agent with --run-jobs"
                )));
            }
            Ok((node.clone(), allocation.user.to_string()))
        };
        let ((node, user), relays) = (self.command(&caller, find).await?, self.relays.clone());
        step.allocation_id = id.to_string();
        let patience_ms = inside.is_none().then(|| millis(self.engine.settings().session_grace()));
        let dial = pb::Dial { user, step: Some(step), patience_ms, ..Default::default() };
        self.stream(caller, |outlet| async move {
            let mut agent = relays.dial(&node, dial).await?;
            let to_node = async {
                while let Some(frame) = incoming.message().await?.and_then(frame_of) {
                    agent.outlet.send(frame).await.map_err(|_| away(&node))?;
                }
                Ok(())
            };
            let to_client = async {
                while let Some(frame) = agent.incoming.message().await.ok().flatten().and_then(|it| it.frame)
                {
                    outlet.send(frame).await?;
                }
                Err(away(&node))
            };
            let ended = tokio::select! { ended = to_node => ended, ended = to_client => ended };
            drop(agent);
            ended
        })
    }
}
