//! The `Confine` streams, each of which ties one allocation to its cgroup on one node.
//!
//! The broker knows whose an allocation is, and an agent knows which Unix user is calling. A pass carries the first to
//! the second, so an agent needs nobody's credentials.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::{Failure, IntoProto, check, millis, pb};
use allotment_engine::{Engine, Subject};
use allotment_ledger::{AllocationId, Error, Ledger};
use allotment_resources::Name;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status, Streaming};

use super::{Outlet, Services, allocation_id};
use crate::access::{Caller, Lane};
use crate::joiners::{Joiner, Joiners};
use crate::status::unavailable;

/// For an agent's answer.
const PATIENCE: Duration = Duration::from_secs(2);

/// Gets the memory that is in use, once the present limits are in force.
type Question = oneshot::Sender<u64>;
type OnNode = (Name, mpsc::Sender<Question>);

pub(super) struct Confiners {
    secret: [u8; blake3::KEY_LEN],
    streams: Mutex<HashMap<AllocationId, Vec<OnNode>>>,
}

impl Default for Confiners {
    fn default() -> Self {
        Self { secret: rand::random(), streams: Mutex::default() }
    }
}

impl Confiners {
    pub fn proof(&self, id: AllocationId, node: &str, uid: u32) -> blake3::Hash {
        blake3::keyed_hash(&self.secret, format!("{id} {uid} {node}").as_bytes())
    }

    /// Has each agent that confines the allocation apply its limits, and gives the memory in use on each node.
    pub async fn ask(&self, id: AllocationId) -> Result<Vec<(Name, u64)>, Status> {
        let ask = async |(node, questions): OnNode| {
            let (question, answer) = oneshot::channel();
            // A stream that ends meanwhile has no more work.
            let asking = async { questions.send(question).await.ok().and(answer.await.ok()).unwrap_or(0) };
            let silent = |_| {
                Status::unavailable(format!("the agent of {node:?} does not say what {id} uses; try again"))
            };
            tokio::time::timeout(PATIENCE, asking).await.map(|used| (node.clone(), used)).map_err(silent)
        };
        let streams = self.streams.lock().get(&id).cloned().unwrap_or_default();
        join_all(streams.into_iter().map(ask)).await.into_iter().collect()
    }
}

struct Stream {
    engine: Arc<Engine>,
    joiners: Arc<Joiners>,
    confiners: Arc<Confiners>,
    caller: Caller,
    id: AllocationId,
    node: Name,
    questions: mpsc::Receiver<Question>,
    /// While processes are in the cgroup.
    joiner: Option<Joiner>,
}

pub(super) fn run(
    services: &Services,
    caller: Caller,
    mut incoming: Streaming<pb::ConfineRequest>,
    outlet: Outlet<pb::ConfineResponse>,
) -> impl Future<Output = Result<(), Status>> + use<> {
    let (engine, joiners) = (services.engine.clone(), services.profiling.joiners.clone());
    let confiners = services.confiners.clone();
    async move {
        let Some(first) = incoming.message().await? else { return Ok(()) };
        caller.may_speak_for(&first.node)?;
        let (node, id) =
            (check::name("node", &first.node)?, allocation_id("allocation_id", &first.allocation_id)?);
        if first.pass.as_ref().is_some_and(|pass| confiners.proof(id, &node, pass.uid) != *pass.proof) {
            let message = format!("the pass is not one that this broker gave that user for {id}");
            return Err(
                Failure::new(Code::PermissionDenied, pb::ErrorReason::PermissionDenied, message).into()
            );
        }
        let (sender, questions) = mpsc::channel(1);
        confiners.streams.lock().entry(id).or_default().push((node.clone(), sender));
        Stream { engine, joiners, confiners, caller, id, node, questions, joiner: None }
            .follow(first, incoming, outlet)
            .await
    }
}

impl Stream {
    async fn follow(
        mut self,
        first: pb::ConfineRequest,
        mut incoming: Streaming<pb::ConfineRequest>,
        outlet: Outlet<pb::ConfineResponse>,
    ) -> Result<(), Status> {
        let mut wakeup = self.engine.feed.wakeup(vec![Subject::Allocation(self.id.number)]);
        let (mut question, mut next_event) = (None::<Question>, 0);
        self.hear(&first).await?;
        loop {
            while let Some(span) = wakeup.span(next_event) {
                next_event = span.end() + 1;
            }
            let response = self.standing().await?;
            let was_released = response.released;
            outlet.send(response).await?;
            // One response at a time, so that an answer is to the question before it.
            let mut is_answered = false;
            loop {
                let released = self
                    .joiner
                    .as_ref()
                    .filter(|_| !was_released)
                    .map(|it| it.released.clone())
                    .unwrap_or_default();
                tokio::select! {
                    request = incoming.message() => {
                        let Some(request) = request? else { return Ok(()) };
                        self.hear(&request).await?;
                        is_answered |= request.answers;
                        let used = request.memory_in_use_bytes.try_into().unwrap_or(0);
                        question.take_if(|_| is_answered).map(|question| question.send(used));
                    }
                    asked = self.questions.recv(), if is_answered => break question = asked,
                    () = wakeup.woken(), if is_answered => break,
                    () = released.cancelled(), if is_answered => break,
                }
            }
        }
    }

    async fn hear(&mut self, request: &pb::ConfineRequest) -> Result<(), Status> {
        self.caller.pace(Lane::Calls, 1).await;
        let reason = check::text("revoke_reason", &request.revoke_reason)?;
        if !reason.is_empty() {
            self.standing().await?;
            let revoke = |ledger: &mut Ledger| {
                ledger.act_for(&self.caller.name);
                _ = ledger.revoke(self.id, &reason, false);
            };
            self.engine.call(revoke).await.map_err(unavailable)?;
        }
        if request.occupied != self.joiner.is_some() {
            let join = |ledger: &mut Ledger| {
                let live =
                    ledger.allocation(self.id).filter(|it| request.occupied && it.is_placed_on(&self.node));
                live.map(|_| self.joiners.join(&self.engine, self.id))
            };
            self.joiner = self.engine.decide(Default::default(), join).await.map_err(unavailable)?.0;
        }
        Ok(())
    }

    async fn standing(&self) -> Result<pb::ConfineResponse, Status> {
        let live = self.engine.call(|ledger| ledger.allocation(self.id)).await.map_err(unavailable)?;
        let placements = live.iter().flat_map(|it| &it.placements).filter(|it| it.node == self.node);
        let placements: Vec<_> = placements.map(IntoProto::into_proto).collect();
        let gone = || Failure::from(Error::UnknownAllocation(self.id.to_string().into()));
        let live = live.filter(|_| !placements.is_empty()).ok_or_else(gone)?;
        Ok(pb::ConfineResponse {
            allocation_id: self.id.to_string(),
            placements,
            released: self.joiner.as_ref().is_some_and(|it| it.released.is_cancelled()),
            grace_ms: millis(live.grace()),
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.questions.close();
        let mut streams = self.confiners.streams.lock();
        let left = streams.entry(self.id).or_default();
        left.retain(|(_, questions)| !questions.is_closed());
        if left.is_empty() {
            streams.remove(&self.id);
        }
    }
}
