//! The allocations in which the broker has this node run something, and the keepers in each.

use std::collections::HashMap;
use std::sync::Arc;

use allotment_api::pb::{self, JobState, Stop};
use allotment_supervisor::confinement::Run;
use allotment_supervisor::jobs::{Note, Start, ending};
use allotment_supervisor::variables::lists_cards_by_bus;
use prost::Message;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::sync::CancellationToken;

use super::Runner;
use super::keepers::KeeperHandle;

/// In one allocation on one node. Each is a process of the agent's making, outside the allocation's cgroup.
const MAX_STEPS: usize = 2048;

#[derive(Default)]
pub struct NodeAllocations {
    pub by_id: HashMap<String, NodeAllocation>,
    /// To the broker, while there is a stream.
    pub reports: Option<UnboundedSender<Vec<pb::NodeAllocation>>>,
}

impl NodeAllocations {
    /// The stream has ended, and with it whatever the broker had yet to settle.
    pub fn lose_broker(&mut self) {
        if self.reports.take().is_some() {
            self.by_id
                .values()
                .filter_map(|local| local.ended.as_ref()?.1.as_ref())
                .for_each(KeeperHandle::sync);
        }
    }
}

#[derive(Default)]
pub struct NodeAllocation {
    /// Unset in one that is adopted, until the broker speaks of it.
    pub allocation: Option<pb::Allocation>,
    pub assignment: Option<pb::Assignment>,
    pub deadlines: pb::order::Deadlines,
    /// Of those that run, by step. The command's is 0.
    keepers: HashMap<u64, UnboundedSender<Note>>,
    /// Of the command, if this node has taken that on.
    pub log: Option<String>,
    /// How that ended. Its keeper's file holds this until the broker does.
    ended: Option<(pb::Ending, Option<KeeperHandle>)>,
    /// Cancelled once no work is left, and none may start.
    pub vacated: CancellationToken,
}

impl NodeAllocation {
    /// Whether the broker must be told of it on a new stream. It gives the orders for any other again.
    pub fn is_held(&self) -> bool {
        self.log.is_some() || !self.keepers.is_empty()
    }

    fn is_closed(&self) -> bool {
        self.ended.is_some() || self.deadlines.stop() != Stop::Unspecified
    }

    fn tell_all(&self, signal: i32, target: pb::SignalTarget) {
        // Steps end with the command.
        let stop = if self.ended.is_some() {
            self.deadlines.stop.max(Stop::Now.into())
        } else {
            self.deadlines.stop
        };
        for (&step, keeper) in &self.keepers {
            _ = keeper.send(Note {
                deadlines: Some(pb::order::Deadlines { stop, ..self.deadlines }),
                signal: if (step != 0) == (target == pb::SignalTarget::Steps) { signal } else { 0 },
                spares_children: target == pb::SignalTarget::Command,
                ..Note::default()
            });
        }
    }

    pub fn report(&self, node: &str, id: &str) -> pb::NodeAllocation {
        let ending = self.ended.as_ref().map(|(ending, _)| ending.clone());
        pb::NodeAllocation { node: node.to_owned(), allocation_id: id.to_owned(), ending }
    }
}

impl Runner {
    pub(super) fn on_response(self: &Arc<Self>, response: pb::RunJobsResponse) {
        let allocations = &mut *self.allocations.lock();
        for id in &response.settled {
            if let Some((ending, Some(keeper))) = allocations.by_id.remove(id).and_then(|local| local.ended) {
                self.keepers.give_back(keeper, ending.exit_code.or(ending.signal).is_some());
            }
        }
        let ids: Vec<_> = response.orders.iter().map(|order| order.allocation_id.clone()).collect();
        response.orders.into_iter().for_each(|order| self.apply_order(allocations, order));
        response.dials.into_iter().for_each(|dial| self.answer(allocations, dial));
        ids.iter().for_each(|id| self.vacate_if_done(allocations, id));
    }

    fn apply_order(self: &Arc<Self>, allocations: &mut NodeAllocations, order: pb::Order) {
        let (target, id, deadlines) =
            (order.target(), order.allocation_id, order.deadlines.unwrap_or_default());
        let local = match allocations.by_id.get_mut(&id) {
            Some(local) => local,
            None if order.allocation.is_none() && deadlines.stop() == Stop::Unspecified => return,
            None => allocations.by_id.entry(id.clone()).or_default(),
        };
        local.allocation = order.allocation.or(local.allocation.take());
        local.assignment = order.assignment.or(local.assignment.take());
        local.deadlines = deadlines;
        local.tell_all(order.signal, target);
        let job = local.assignment.clone().filter(|_| !order.work.is_empty() && local.log.is_none());
        if let Some(job) = job.filter(|_| !local.vacated.is_cancelled()) {
            local.log = Some(job.log.clone());
            let start = Start { work: order.work, ..Start::default() };
            if let Err(ending) = self.launch(local, &id, &job.user, start) {
                local.ended = Some((ending, None));
            }
        }
    }

    /// Starts a step, unless it runs. The error says whether another try may do better.
    pub(super) fn start_step(
        self: &Arc<Self>,
        allocations: &mut NodeAllocations,
        dial: &pb::Dial,
        step: &pb::Step,
    ) -> Result<(), (String, bool)> {
        let id = &step.allocation_id;
        match allocations.by_id.get_mut(id) {
            _ if step.resumes || self.keepers.has_step(id, step.id) => Ok(()),
            Some(local) if !local.is_closed() && local.vacated.is_cancelled() => {
                Err(("its last step is ending".into(), true))
            }
            Some(local) if local.keepers.len() >= MAX_STEPS => {
                Err((format!("{id} has {MAX_STEPS} steps here; wait for some"), false))
            }
            Some(local) if !local.is_closed() && local.allocation.is_some() => {
                let start =
                    Start { step: Some(step.clone()), patience_ms: dial.patience_ms, ..Start::default() };
                self.launch(local, id, &dial.user, start).map_err(|ending| (ending.reason, false))
            }
            _ => Err((format!("{id} is ending, so no step may start in it"), false)),
        }
    }

    fn launch(
        self: &Arc<Self>,
        local: &mut NodeAllocation,
        id: &str,
        user: &str,
        start: Start,
    ) -> Result<(), pb::Ending> {
        self.policy.check(user).map_err(|why| ending(JobState::Failed, &why))?;
        let step = start.step.as_ref().map_or(0, |step| step.id);
        let log = local.log.as_deref().filter(|_| step == 0).unwrap_or_default();
        let keeper = self.keepers.take(user, id, step, log);
        let keeper = keeper.map_err(|error| {
            ending(JobState::NodeFailed, &format!("the agent cannot start a keeper: {error}"))
        })?;
        let (report, allocation) = (self.report.borrow(), local.allocation.clone().unwrap_or_default());
        let lists_cards =
            lists_cards_by_bus(&report.labels) && allocation.placements.iter().any(|it| !it.gpus.is_empty());
        let start = Start {
            allocation,
            node: report.name.clone(),
            assignment: local.assignment.clone(),
            cards: if lists_cards { report.gpus.clone() } else { Vec::new() },
            step_socket: self.step_socket.clone(),
            program: self.program.clone(),
            ..start
        };
        let first = Note { start: Some(start.into()), deadlines: Some(local.deadlines), ..Note::default() };
        self.watch_keeper(local, keeper, first, user.to_owned());
        Ok(())
    }

    pub(super) fn adopt(self: &Arc<Self>, keeper: KeeperHandle) {
        let allocations = &mut *self.allocations.lock();
        let local = allocations.by_id.entry(keeper.record.allocation_id.clone()).or_default();
        if keeper.record.step == 0 {
            local.log = Some(keeper.record.log.clone());
        }
        self.watch_keeper(local, keeper, Note::default(), String::new());
    }

    /// Follows a keeper, on a task of its own, until its work has ended.
    fn watch_keeper(
        self: &Arc<Self>,
        local: &mut NodeAllocation,
        mut keeper: KeeperHandle,
        mut first: Note,
        user: String,
    ) {
        let (this, (sender, notes)) = (self.clone(), unbounded_channel());
        let (id, step) = (keeper.record.allocation_id.clone(), keeper.record.step);
        local.keepers.insert(step, sender);
        tokio::spawn(async move {
            let ending = match this.confine(&id, &user, first.start.as_deref_mut()).await {
                Ok(()) => keeper.ending(first, notes).await,
                Err(error) => {
                    keeper.let_go();
                    ending(JobState::NodeFailed, &format!("the agent cannot confine it: {error:#}"))
                }
            };
            if let Some(confinement) = this.confinement.as_ref().filter(|_| step == 0 && !keeper.is_alive()) {
                confinement.clear(&id).await;
            }
            let allocations = &mut *this.allocations.lock();
            let local = allocations.by_id.entry(id.clone()).or_default();
            local.keepers.remove(&step);
            if step == 0 {
                if allocations.reports.is_none() {
                    keeper.sync();
                }
                local.ended = Some((ending, Some(keeper)));
                local.tell_all(0, pb::SignalTarget::Unspecified);
            } else {
                tokio::spawn(keeper.retire_when_gone());
            }
            this.vacate_if_done(allocations, &id);
        });
    }

    /// Gives work that is about to start its cgroup, on a node that confines.
    async fn confine(&self, id: &str, user: &str, start: Option<&mut Start>) -> anyhow::Result<()> {
        let Some((confinement, start)) = self.confinement.as_ref().zip(start) else { return Ok(()) };
        let pin = match &start.step {
            Some(step) if step.port != 0 => return Ok(()),
            Some(step) => step.work.as_ref().is_some_and(|work| work.pin),
            None => pb::Work::decode(&start.work[..])?.pin,
        };
        // The keeper says so if there is no such user.
        let Some(uid) = super::uid_of(user).await else { return Ok(()) };
        let run = Run { allocation: id.to_owned(), name: format!("{:016x}", rand::random::<u64>()) };
        start.cgroup = serde_json::to_vec(&confinement.open_for_job(run, uid, pin).await?)?;
        Ok(())
    }

    fn vacate_if_done(&self, allocations: &mut NodeAllocations, id: &str) {
        let Some(local) =
            allocations.by_id.get(id).filter(|it| it.keepers.is_empty() && !it.vacated.is_cancelled())
        else {
            return;
        };
        if local.is_closed() || (local.allocation.is_some() && local.assignment.is_none()) {
            local.vacated.cancel();
            allocations
                .reports
                .iter()
                .for_each(|reports| _ = reports.send(vec![local.report(&self.node(), id)]));
        }
    }
}
