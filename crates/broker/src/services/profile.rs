//! One agent's `Profile` stream: samples and evaluators' results come in, and its work goes out.

use std::sync::Arc;
use std::time::Duration;

use allotment_api::check::{self, Within};
use allotment_api::{IntoProto, Invalid, millis, pb};
use allotment_engine::Engine;
use allotment_ledger::{AllocationId, Ledger};
use allotment_resources::{Name, Sample, Verdict};
use prost::Message;
use tonic::{Status, Streaming};

use super::{MESSAGE_WEIGHT, Outlet};
use crate::access::{Caller, Lane};
use crate::profiling::{Introduced, Line, Profiling, Share, Source};
use crate::status::unavailable;

/// Of each list in a message, and of the grants in an answer.
const MAX_ITEMS: usize = 4096;
/// After a new list of grants, so that a flood of them on one node goes out in few messages.
const REST: Duration = Duration::from_millis(20);

pub(super) async fn run(
    engine: Arc<Engine>,
    profiling: Arc<Profiling>,
    caller: Caller,
    mut incoming: Streaming<pb::ProfileRequest>,
    outlet: Outlet<pb::ProfileResponse>,
) -> Result<(), Status> {
    let Some(first) = incoming.message().await? else { return Ok(()) };
    caller.may_speak_for(&first.node)?;
    let node = check::name("node", &first.node)?;
    let instance = check::optional_name("instance", &first.instance)?;
    check_agent(&engine, &node, &instance)?;
    let (line, introduced) = (Line::open(profiling.clone(), node), Introduced::new());
    let mut stream =
        Stream { engine, profiling, instance, line, shares: Vec::new(), seq: None, grants: None, introduced };
    let mut asked = Some(first);
    loop {
        caller.pace(Lane::Calls, 1).await;
        let response = stream.answer(asked).await?;
        let rest = response.has_grants;
        outlet.send(response).await?;
        if rest {
            tokio::time::sleep(REST).await;
        }
        asked = tokio::select! {
            message = incoming.message() => match message? {
                None => return Ok(()),
                message => message,
            },
            () = stream.line.woken() => None,
        };
    }
}

struct Stream {
    engine: Arc<Engine>,
    profiling: Arc<Profiling>,
    instance: Name,
    line: Line,
    /// The allocations on the node, oldest first.
    shares: Vec<Share>,
    /// The event as of which `shares` holds.
    seq: Option<u64>,
    /// As last sent.
    grants: Option<Vec<pb::Sampled>>,
    introduced: Introduced,
}

/// A checked message, less what it says of ids that cannot be this ledger's.
#[derive(Default)]
struct News {
    samples: Vec<(AllocationId, Vec<Sample>)>,
    results: Vec<(AllocationId, Verdict, bool)>,
}

impl Stream {
    async fn answer(&mut self, asked: Option<pb::ProfileRequest>) -> Result<pb::ProfileResponse, Status> {
        let news = asked.map(|message| self.check(&message)).transpose()?.unwrap_or_default();
        check_agent(&self.engine, &self.line.node, &self.instance)?;
        let grants = self.new_grants().await?;
        if !self.line.is_newest() {
            return Err(Status::aborted("a newer stream carries this node's usage"));
        }
        for (id, samples) in news.samples {
            let found = self.shares.binary_search_by_key(&id.number, |share| share.allocation.id.number);
            if let Some(share) = found.ok().map(|at| &self.shares[at]).filter(|it| it.allocation.id == id) {
                self.profiling.take_samples(share, Source::Agent, samples);
            }
            tokio::task::coop::consume_budget().await;
        }
        for (id, verdict, exited) in news.results {
            self.line.take_result(id, verdict, exited);
        }
        let mut response = pb::ProfileResponse {
            sample_period_ms: millis(self.profiling.settings().sample_period),
            report_period_ms: millis(self.profiling.settings().report_period),
            has_grants: grants.is_some(),
            grants: grants.unwrap_or_default(),
            evaluations: Vec::new(),
        };
        let room = MESSAGE_WEIGHT.saturating_sub(response.encoded_len());
        response.evaluations = self.line.evaluations(&mut self.introduced, room);
        Ok(response)
    }

    fn check(&self, message: &pb::ProfileRequest) -> Result<News, Invalid> {
        for (field, value, first) in
            [("node", &message.node, &self.line.node), ("instance", &message.instance, &self.instance)]
        {
            if first != value {
                return Err(Invalid::new(
                    field,
                    format_args!("must stay {first:?}, as in the first message"),
                ));
            }
        }
        check::at_most("samples", message.samples.len(), MAX_ITEMS)?;
        check::at_most("results", message.results.len(), MAX_ITEMS)?;
        let mut news = News::default();
        for (at, some) in message.samples.iter().enumerate() {
            if !some.samples.is_empty() {
                let samples =
                    check::samples("samples", &some.samples).within(format_args!("samples[{at}]"))?;
                news.samples.extend(some.allocation_id.parse().ok().map(|id| (id, samples)));
            }
        }
        for (at, result) in message.results.iter().enumerate() {
            let field = format!("results[{at}].verdict");
            let verdict = result.verdict.as_ref().ok_or_else(|| Invalid::new(&field, "must be set"))?;
            let verdict = check::verdict(verdict).within(field)?;
            news.results.extend(result.allocation_id.parse().ok().map(|id| (id, verdict, result.exited)));
        }
        Ok(news)
    }

    /// Brings `shares` up to date, and gives the agent's list if that has changed.
    async fn new_grants(&mut self) -> Result<Option<Vec<pb::Sampled>>, Status> {
        // An event is published before its reply goes out, so a quiet ledger need not be asked.
        if self.seq == Some(self.engine.feed.head().last_seq) {
            return Ok(None);
        }
        let node = &self.line.node;
        let look = |ledger: &mut Ledger| (ledger.seq(), ledger.allocations_on(node));
        let (seq, mut here) = self.engine.call(look).await.map_err(unavailable)?;
        here.truncate(MAX_ITEMS);
        let same = here.iter().map(Arc::as_ptr).eq(self.shares.iter().map(|it| Arc::as_ptr(&it.allocation)));
        if self.seq.replace(seq).is_some() && same {
            return Ok(None);
        }
        self.shares = here.into_iter().map(|allocation| Share::new(allocation, node.clone())).collect();
        let grants = Some(self.shares.iter().map(sampled).collect());
        if grants == self.grants {
            return Ok(None);
        }
        self.grants.clone_from(&grants);
        Ok(grants)
    }
}

fn check_agent(engine: &Engine, node: &Name, instance: &Name) -> Result<(), Status> {
    if engine.liveness.is_agent(node, instance) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "this agent's heartbeats do not speak for node {node:?}; call again once one has been accepted"
    )))
}

fn sampled(Share { allocation, node, placements }: &Share) -> pb::Sampled {
    pb::Sampled {
        allocation_id: allocation.id.to_string(),
        gpus: placements.iter().flat_map(|placement| &placement.gpus).map(IntoProto::into_proto).collect(),
        holder: allocation.holder.as_deref().filter(|holder| holder.node == *node).map(IntoProto::into_proto),
        has_rules: !allocation.details.rules.is_empty(),
    }
}
