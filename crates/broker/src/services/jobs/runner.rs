//! `RunnerService`: the stream on which an agent gets its nodes' work, and reports its end.

use std::collections::HashMap;
use std::sync::Arc;

use allotment_api::raw_messages::runner_service_server::RunnerService;
use allotment_api::{IntoProto, check, int, millis, pb};
use allotment_engine::{Engine, Permit};
use allotment_jobs::{Dispatcher, Order, SessionId, Stop};
use allotment_ledger::{AllocationId, JobId, Ledger, Node, RESTORED, Time};
use allotment_resources::Name;
use futures_util::FutureExt;
use prost::Message;
use tokio::sync::{Notify, mpsc};
use tonic::{Request, Status, Streaming};

use super::Relays;
use crate::access::{Caller, Lane};
use crate::joiners::{Joiner, Joiners};
use crate::services::{MESSAGE_WEIGHT, Outlet, Replies, Reply, Services};
use crate::status::unavailable;

/// Of nodes to a stream, as to a heartbeat.
const MAX_NODES: usize = 4096;
/// Of the allocations in a message.
const MAX_REPORTS: usize = 65_536;
/// Endings to a turn at the ledger: about a millisecond's work.
const TURN: usize = 64;
/// By how much the two clocks may drift apart before walltimes are told again.
const DRIFT_MS: u64 = 1000;

#[tonic::async_trait]
impl RunnerService for Services {
    type RunJobsStream = Replies<pb::RunJobsResponse>;

    async fn run_jobs(&self, call: Request<Streaming<pb::RunJobsRequest>>) -> Reply<Self::RunJobsStream> {
        let (caller, incoming) = Caller::of(call);
        let stream = Stream {
            engine: self.engine.clone(),
            joiners: self.profiling.joiners.clone(),
            relays: self.relays.clone(),
            caller: caller.clone(),
            session: rand::random(),
            nodes: Vec::new(),
            woken: Arc::default(),
            offset_ms: 0,
            told_offset_ms: 0,
            joiners_of_steps: HashMap::new(),
        };
        self.stream(caller, |outlet| stream.run(incoming, outlet))
    }

    type RelayStream = Replies<pb::Frame>;

    async fn relay(&self, call: Request<Streaming<pb::RelayRequest>>) -> Reply<Self::RelayStream> {
        let (caller, incoming) = Caller::of(call);
        self.stream(caller.clone(), |outlet| self.relays.clone().answer(caller, incoming, outlet))
    }

    type AttachInsideStream = Replies<pb::Frame>;

    async fn attach_inside(
        &self,
        call: Request<Streaming<pb::AttachInsideRequest>>,
    ) -> Reply<Self::AttachInsideStream> {
        let (caller, mut incoming) = Caller::of(call);
        let pb::AttachInsideRequest { node, step, .. } = incoming.message().await?.unwrap_or_default();
        caller.may_speak_for(&check::name("node", &node)?)?;
        self.relay_step(caller, Some(node), step, incoming, |message| message.frame).await
    }
}

/// It is unique to the attempt, also beside those of another ledger.
pub(super) fn log_name(job: JobId, index: u32, attempt: u32, started_unix_ms: i64) -> String {
    format!("{job}_{index}.{attempt}-{started_unix_ms}")
}

struct Stream {
    engine: Arc<Engine>,
    joiners: Arc<Joiners>,
    relays: Arc<Relays>,
    caller: Caller,
    session: SessionId,
    nodes: Vec<Name>,
    woken: Arc<Notify>,
    /// The agent's clock less the ledger's. It was read before the ledger's, so a deadline errs on the early side.
    offset_ms: i64,
    told_offset_ms: i64,
    /// Steps run in these allocations, which are no job's, so their release must wait.
    joiners_of_steps: HashMap<(Name, AllocationId), Joiner>,
}

fn parsed(list: &[pb::NodeAllocation]) -> impl Iterator<Item = (Name, AllocationId, &pb::NodeAllocation)> {
    list.iter().filter_map(|it| Some((Name::from(&it.node), it.allocation_id.parse().ok()?, it)))
}

/// Work of another ledger, as after a restore, is left to run, so its hardware must not be granted again.
fn drain_if_unknown(ledger: &mut Ledger, node: &Name, id: AllocationId) {
    let is_open = |it: &Node| it.record.drained.as_ref().is_none_or(|reason| reason == RESTORED);
    if !ledger.has_granted(id) && ledger.node(node).is_some_and(is_open) {
        let reason =
            format!("it runs a job that this ledger does not know, in {id}; undrain it when that has ended");
        _ = ledger.drain(node, &reason.into());
    }
}

impl Stream {
    async fn run(
        mut self,
        mut incoming: Streaming<pb::RunJobsRequest>,
        outlet: Outlet<pb::RunJobsResponse>,
    ) -> Result<(), Status> {
        let Some(first) = incoming.message().await? else { return Ok(()) };
        let (mut dials, mut request, mut dial) = (self.open(&first).await?, Some(first), None);
        loop {
            self.answer(request.take(), dial.take(), &outlet).await?;
            tokio::select! {
                biased;
                message = incoming.message() => match message? {
                    Some(message) => request = Some(message),
                    None => return Ok(()),
                },
                Some(next) = dials.recv() => dial = Some(next),
                () = self.woken.notified() => {}
            }
            // What has arrived meanwhile shares the commit.
            while let Some(request) = request.as_mut().filter(|it| it.vacated.len() < TURN)
                && let Some(Some(more)) = incoming.message().now_or_never().transpose()?
            {
                (request.clock_ms, request.renew) = (more.clock_ms, request.renew || more.renew);
                request.vacated.extend(more.vacated);
            }
        }
    }

    async fn open(&mut self, first: &pb::RunJobsRequest) -> Result<mpsc::Receiver<(Name, pb::Dial)>, Status> {
        let nodes = check::names("nodes", &first.nodes, MAX_NODES)?;
        check::at_most("occupied", first.occupied.len(), MAX_REPORTS)?;
        for node in &nodes {
            self.caller.may_speak_for(node)?;
            if !self.engine.liveness.is_agent(node, &first.instance.as_str().into()) {
                return Err(Status::failed_precondition(format!(
                    "this agent's heartbeats do not speak for {node:?}"
                )));
            }
        }
        let held: Vec<_> =
            parsed(&first.occupied).chain(parsed(&first.vacated)).map(|(node, id, _)| (node, id)).collect();
        let woken = self.woken.clone();
        self.nodes.clone_from(&nodes);
        let open = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            ledger.act_for(&self.caller.name);
            let occupied = parsed(&first.occupied).filter(|(node, ..)| nodes.contains(node));
            occupied.for_each(|(node, id, _)| drain_if_unknown(ledger, &node, id));
            jobs.open_session(ledger, self.session, nodes, &held, Box::new(move || woken.notify_one()));
        };
        // The first answer waits for this commit too.
        _ = self.engine.dispatch(Permit::default(), open).await.map_err(unavailable)?;
        Ok(self.relays.connect(self.session, &self.nodes))
    }

    async fn answer(
        &mut self,
        request: Option<pb::RunJobsRequest>,
        dial: Option<(Name, pb::Dial)>,
        outlet: &Outlet<pb::RunJobsResponse>,
    ) -> Result<(), Status> {
        let vacated = request.as_ref().map_or(&[][..], |it| &it.vacated);
        check::at_most("vacated", vacated.len(), MAX_REPORTS)?;
        if request.as_ref().is_some_and(|it| it.vacated.is_empty()) {
            self.caller.pace(Lane::Upkeep, 1).await;
        }
        let (engine, mut slices) = (self.engine.clone(), vacated.chunks(TURN));
        let last = slices.next_back().unwrap_or_default();
        for some in slices {
            let take = |ledger: &mut Ledger, jobs: &mut Dispatcher| self.take(ledger, jobs, some);
            _ = engine.dispatch(Permit::default(), take).await.map_err(unavailable)?;
        }
        let mut response = pb::RunJobsResponse::default();
        let decide = |ledger: &mut Ledger, jobs: &mut Dispatcher| {
            self.take(ledger, jobs, last);
            if let Some(request) = &request {
                self.offset_ms = request.clock_ms.saturating_sub(int(ledger.now().0));
                let has_drifted = self.offset_ms.abs_diff(self.told_offset_ms) > DRIFT_MS;
                if has_drifted {
                    self.told_offset_ms = self.offset_ms;
                }
                if request.renew || has_drifted {
                    jobs.renew(ledger, self.session, has_drifted);
                }
            }
            if let Some((node, dial)) = dial {
                let id = dial.step.as_ref().and_then(|step| step.allocation_id.parse().ok());
                // The agent refuses a step for which it has no order.
                id.inspect(|&id| jobs.enter(ledger, &node, id));
                response.dials.push(dial);
            }
            jobs.settle(ledger);
            let orders = jobs.take_orders(ledger, self.session)?;
            for order in orders.iter().filter(|it| it.attempt.is_none() && it.allocation.is_some()) {
                let join = || self.joiners.join(&engine, order.id);
                self.joiners_of_steps.entry((order.node.clone(), order.id)).or_insert_with(join);
            }
            // They have all been taken.
            _ = self.woken.notified().now_or_never();
            Some(orders)
        };
        let (orders, ticket) = engine.dispatch(Permit::default(), decide).await.map_err(unavailable)?;
        let orders = orders
            .ok_or_else(|| Status::aborted("the node has a newer stream, or the broker has started over"))?;
        ticket.durable().await.map_err(unavailable)?;
        let dials = std::mem::take(&mut response.dials);
        response.settled = vacated.iter().map(|it| it.allocation_id.clone()).collect();
        let mut weight = 0;
        for order in &orders {
            let order = self.order(order);
            weight += order.encoded_len();
            response.orders.push(order);
            if weight >= MESSAGE_WEIGHT {
                weight = 0;
                outlet.send(std::mem::take(&mut response)).await?;
            }
        }
        response.dials = dials;
        if request.is_some() || response != pb::RunJobsResponse::default() {
            outlet.send(response).await?;
        }
        Ok(())
    }

    fn take(&mut self, ledger: &mut Ledger, jobs: &mut Dispatcher, vacated: &[pb::NodeAllocation]) {
        ledger.act_for(&self.caller.name);
        for (node, id, report) in parsed(vacated) {
            jobs.vacated(ledger, self.session, &node, id, report.ending.as_ref().map(check::ending));
            self.joiners_of_steps.remove(&(node, id));
        }
    }

    fn order(&self, order: &Order) -> pb::Order {
        let on_agents_clock = |time: Time| int(time.0).saturating_add(self.offset_ms);
        let stop = order.stop.map_or(pb::Stop::Unspecified, |stop| match stop {
            Stop::Preempted => pb::Stop::Preempted,
            Stop::Now => pb::Stop::Now,
            Stop::Gone => pb::Stop::Gone,
        });
        let attempt = order.attempt.as_ref().filter(|_| !order.is_brief);
        let work = attempt
            .filter(|_| order.starts)
            .map(|(_, spec)| [&spec.work[..], &spec.environment[..]].concat());
        pb::Order {
            node: order.node.to_string(),
            allocation_id: order.id.to_string(),
            deadlines: Some(pb::order::Deadlines {
                stop: stop.into(),
                walltime_end_ms: order.walltime_end.map(on_agents_clock),
                lease_end_ms: order.lease_end.map(on_agents_clock),
                grace_ms: order.allocation.as_ref().map_or(0, |it| millis(it.grace())),
            }),
            allocation: order.allocation.as_deref().filter(|_| !order.is_brief).map(IntoProto::into_proto),
            assignment: attempt.map(|(live, spec)| pb::Assignment {
                job: live.job,
                index: live.index,
                task_number: order.task_number,
                attempt: live.number,
                user: spec.request.user.to_string(),
                name: spec.name.to_string(),
                line: spec.lines.get(live.index).map(str::to_owned),
                log: if spec.is_interactive {
                    String::new()
                } else {
                    log_name(live.job, live.index, live.number, live.started_unix_ms)
                },
            }),
            work: work.unwrap_or_default(),
            signal: order.signal.number,
            target: order.signal.target,
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.relays.disconnect(self.session, &self.nodes);
        let (engine, session) = (self.engine.clone(), self.session);
        let joiners_of_steps = std::mem::take(&mut self.joiners_of_steps);
        tokio::spawn(async move {
            _ = engine.dispatch(Permit::default(), |_, jobs| jobs.close_session(session)).await;
            // Their steps run on, and an agent that restarts is back by then.
            if !joiners_of_steps.is_empty() {
                tokio::time::sleep(engine.settings().suspect_after).await;
            }
        });
    }
}
