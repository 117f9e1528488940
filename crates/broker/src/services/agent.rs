//! `AgentService`: heartbeats, and the settling of two claims to one name or to the same hardware.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use allotment_api::check::{self, Within};
use allotment_api::raw_messages::{HeartbeatRequest, Named, agent_service_server::AgentService};
use allotment_api::{FromInternal, Invalid, millis, pb};
use allotment_engine::{Engine, Permit, Session};
use allotment_ledger::{Ledger, Node, NodeReport, NodeState, Refusal, Time};
use allotment_resources::{Amount, Name};
use prost::Message;
use tonic::{Request, Status, Streaming};

use super::{Replies, Reply, Services, confine, profile};
use crate::VERSION;
use crate::access::{Caller, Lane};
use crate::joiners::Joiners;
use crate::status::unavailable;

/// Of each list in a beat or in its answer.
const MAX_REPORTS: usize = 4096;
/// Reports to a turn at the ledger: about a millisecond's work, if they all join.
const TURN: usize = 128;

#[tonic::async_trait]
impl AgentService for Services {
    type HeartbeatStream = Replies<pb::HeartbeatResponse>;

    async fn heartbeat(&self, call: Request<Streaming<HeartbeatRequest>>) -> Reply<Self::HeartbeatStream> {
        let (caller, mut incoming) = Caller::of(call);
        let mut stream = Stream {
            engine: self.engine.clone(),
            joiners: self.profiling.joiners.clone(),
            caller: caller.clone(),
            session: Session::default(),
            claims: HashMap::new(),
        };
        self.stream(caller, |outlet| async move {
            while let Some(beat) = incoming.message().await? {
                outlet.send(stream.take(&beat).await?).await?;
            }
            Ok(())
        })
    }

    type ProfileStream = Replies<pb::ProfileResponse>;

    async fn profile(&self, call: Request<Streaming<pb::ProfileRequest>>) -> Reply<Self::ProfileStream> {
        let (caller, incoming) = Caller::of(call);
        self.stream(caller.clone(), |outlet| {
            profile::run(self.engine.clone(), self.profiling.clone(), caller, incoming, outlet)
        })
    }

    type ConfineStream = Replies<pb::ConfineResponse>;

    async fn confine(&self, call: Request<Streaming<pb::ConfineRequest>>) -> Reply<Self::ConfineStream> {
        let (caller, incoming) = Caller::of(call);
        self.stream(caller.clone(), |outlet| confine::run(self, caller, incoming, outlet))
    }
}

struct Stream {
    engine: Arc<Engine>,
    joiners: Arc<Joiners>,
    caller: Caller,
    session: Session,
    /// When this stream first claimed each name whose node or hardware another agent has.
    claims: HashMap<Name, Time>,
}

/// A report that the ledger must see.
struct News {
    report: NodeReport,
    instance: Name,
    digest: blake3::Hash,
    scratch_is_free: bool,
    other_names: Vec<String>,
}

impl News {
    /// The report, with as much of the node's last scratch capacity as its grants may have filled.
    fn beside(&self, known: Option<&Node>) -> NodeReport {
        let mut report = self.report.clone();
        if let Some(Node { record, available, .. }) = known.filter(|_| self.scratch_is_free) {
            let free = report.capacity.amounts[Amount::Scratch];
            let scratch = record.capacity.amounts[Amount::Scratch]
                .clamp(free, free + available.amounts[Amount::Scratch].granted());
            Arc::make_mut(&mut report.capacity).amounts[Amount::Scratch] = scratch;
        }
        report
    }
}

impl Stream {
    async fn take(&mut self, beat: &HeartbeatRequest) -> Result<pb::HeartbeatResponse, Status> {
        self.caller.pace(Lane::Upkeep, 1).await;
        let (names, news) = self.check(beat).map_err(|invalid| with_versions(invalid, &beat.version))?;
        // The rest of a beat concerns only nodes that this stream has reported.
        news.iter().try_for_each(|news| self.caller.may_speak_for(&news.report.capacity.name))?;
        let actor = self.caller.name.clone();
        let (engine, mut refusals, mut tickets) = (self.engine.clone(), Vec::new(), Vec::new());
        for some in news.chunks(TURN) {
            let report = |ledger: &mut Ledger| {
                ledger.act_for(&actor);
                refusals.extend(some.iter().filter_map(|news| self.report(ledger, news)))
            };
            tickets.push(engine.decide(Permit::default(), report).await.map_err(unavailable)?.1);
        }
        let speaks_for = |node: &Name| engine.liveness.speaks_for(node, &self.session);
        let ended = beat.ended.iter().map(|id| (id, false)).chain(beat.killed.iter().map(|id| (id, true)));
        let ended: Vec<_> = ended.filter_map(|(id, killed)| Some((id.parse().ok()?, killed))).collect();
        for some in ended.chunks(TURN) {
            let release = |ledger: &mut Ledger| {
                ledger.act_for(&actor);
                for &(id, killed) in some {
                    if let Some(reason) = ledger.seen_to_end(id, killed, speaks_for)
                        && !self.joiners.defer(ledger, id, reason, &actor)
                    {
                        _ = ledger.finish(id, reason);
                    }
                }
            };
            tickets.push(engine.decide(Permit::default(), release).await.map_err(unavailable)?.1);
        }
        for some in beat.leaving.chunks(TURN) {
            let ours = some.iter().filter(|name| engine.liveness.speaks_for(name, &self.session));
            let leave = |ledger: &mut Ledger| {
                ledger.act_for(&actor);
                ours.for_each(|name| ledger.leave(name));
            };
            tickets.push(engine.decide(Permit::default(), leave).await.map_err(unavailable)?.1);
        }
        tickets.push(engine.confirm().map_err(unavailable)?);
        for ticket in tickets {
            ticket.durable().await.map_err(unavailable)?;
        }
        let period_ms = millis(engine.settings().heartbeat_period());
        Ok(pb::HeartbeatResponse {
            period_ms,
            refusals,
            version: VERSION.to_owned(),
            held: self.held(&names),
        })
    }

    fn held(&self, nodes: &[String]) -> Vec<pb::Held> {
        let mut held = Vec::new();
        for node in nodes {
            let of_node = self.engine.holdings.of(node, MAX_REPORTS - held.len());
            if !of_node.is_empty() && self.engine.liveness.speaks_for(node, &self.session) {
                held.extend(of_node.iter().map(|allocation| pb::Held::from_internal(&**allocation)));
            }
        }
        held
    }

    /// Notes the reports that repeat themselves, and checks the others. With the names of them all.
    fn check(&self, beat: &HeartbeatRequest) -> Result<(Vec<String>, Vec<News>), Invalid> {
        check::at_most("nodes", beat.nodes.len(), MAX_REPORTS)?;
        check::names("leaving", &beat.leaving, MAX_REPORTS)?;
        check::names("ended", &beat.ended, MAX_REPORTS)?;
        check::names("killed", &beat.killed, MAX_REPORTS)?;
        check::optional_name("version", &beat.version)?;
        let (mut names, mut news) = (Vec::with_capacity(beat.nodes.len()), Vec::new());
        for (at, bytes) in beat.nodes.iter().enumerate() {
            let undecodable = |error| Invalid::new(format_args!("nodes[{at}]"), error);
            let (Named { name }, digest) =
                (Named::decode(&**bytes).map_err(undecodable)?, blake3::hash(bytes));
            if !self.engine.liveness.beat(&name, &self.session, digest) {
                check::decoded_size::<pb::NodeCapacity>(bytes).within(format_args!("nodes[{at}]"))?;
                let node = pb::NodeCapacity::decode(&**bytes).map_err(undecodable)?;
                let report = check::node(&node).within(format_args!("nodes[{at}]"))?;
                let pb::NodeCapacity { agent, scratch_is_free, other_names, .. } = node;
                let instance = agent.unwrap_or_default().instance.into();
                news.push(News { report, instance, digest, scratch_is_free, other_names });
            }
            names.push(name);
        }
        let mut seen = HashSet::with_capacity(names.len());
        if let Some(at) = names.iter().position(|name| !seen.insert(name)) {
            let problem = format_args!("repeats {:?}; report each node once", names[at]);
            return Err(Invalid::new(format_args!("nodes[{at}].name"), problem));
        }
        Ok((names, news))
    }

    fn report(&mut self, ledger: &mut Ledger, news: &News) -> Option<pb::Refusal> {
        let (name, liveness) = (&news.report.capacity.name, &self.engine.liveness);
        let report = news.beside(ledger.node(name));
        // A capacity that rests on the grants is worked out again at each beat, so no digest may match.
        let is_as_sent =
            report.capacity.amounts[Amount::Scratch] == news.report.capacity.amounts[Amount::Scratch];
        let digest = if is_as_sent { news.digest } else { [0; blake3::OUT_LEN].into() };
        let Some(refusal) = self.objection(ledger, news).or_else(|| ledger.report(report).err()) else {
            self.claims.remove(name);
            liveness.accept(name.clone(), &self.session, news.instance.clone(), digest);
            return None;
        };
        // A holder that beats after the claim is alive. One that stays silent gives way in time.
        let mut may_give_way = |holder: &Name| {
            let claimed = *self.claims.entry(name.clone()).or_insert(ledger.now());
            liveness.rival(holder, &self.session, None).is_none_or(|heard| heard <= claimed)
        };
        let (retry, remedy) = match &refusal {
            Refusal::Contested { .. } if may_give_way(name) => (true, ""),
            Refusal::Contested { .. } | Refusal::NameTaken { .. } => {
                (false, "; give each machine a name of its own")
            }
            Refusal::GpuOffered { node, .. } if !may_give_way(node) => {
                (false, "; give each agent its own cards with CUDA_VISIBLE_DEVICES, or one of them --gpus 0")
            }
            Refusal::GpuOffered { .. } | Refusal::GpuGranted { .. } | Refusal::Renamed { .. } => (
                true,
                "; it joins when that node's grants have ended or `allot remove` has forgotten it, and with \
                 that --name the agent would carry them on",
            ),
            Refusal::TooManyNodes | Refusal::TooManyResourceNames => (false, ""),
        };
        let claimant = news.report.agent.describe(&news.report.capacity);
        let message = format!("node {name:?} is refused to the agent on {claimant}: {refusal}{remedy}");
        Some(pb::Refusal { node: name.to_string(), message, retry })
    }

    /// What the ledger cannot see, since it does not know which agents are connected.
    fn objection(
        &self,
        ledger: &Ledger,
        News { report, instance, other_names, .. }: &News,
    ) -> Option<Refusal> {
        let (name, liveness) = (&report.capacity.name, &self.engine.liveness);
        let known = ledger.node(name);
        // Two copies of an agent, or two that state no identity.
        if let Some(Node { record, .. }) = known.filter(|node| node.record.agent == report.agent)
            && liveness.rival(name, &self.session, Some(instance)).is_some()
        {
            return Some(Refusal::Contested { holder: record.agent.describe(&record.capacity) });
        }
        // Nodes whose agents run side by side divide their machine. Of two that restart, one with work goes first.
        let is_in_use = |node: &Node| node.record.state == NodeState::Ready || node.allocations > 0;
        let others = other_names.iter().filter(|_| !known.is_some_and(is_in_use));
        let mut abandoned = others.filter(|other| liveness.rival(other, &self.session, None).is_none());
        abandoned
            .find(|other| ledger.node(other).is_some_and(is_in_use))
            .map(|other| Refusal::Renamed { node: other.into() })
    }
}

fn with_versions(invalid: Invalid, agent: &str) -> Invalid {
    match check::name("version", agent) {
        Ok(agent) if agent != VERSION => {
            let problem =
                format!("{} (the agent is release {agent}, and the broker {VERSION})", invalid.problem);
            Invalid { problem, ..invalid }
        }
        _ => invalid,
    }
}
