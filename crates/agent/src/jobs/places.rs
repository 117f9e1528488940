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
use super::keepers::Keeper;

/// In one allocation on one node. Each is a process of the agent's making, outside the allocation's cgroup.
const MAX_STEPS: usize = 2048;

#[derive(Default)]
pub struct Places {
    pub by_id: HashMap<String, Place>,
    /// To the broker, while there is a stream.
    pub reports: Option<UnboundedSender<Vec<pb::NodeAllocation>>>,
}

impl Places {
    /// The stream has ended, and with it whatever the broker had yet to settle.
    pub fn lose_broker(&mut self) {
        if self.reports.take().is_some() {
            self.by_id.values().filter_map(|place| place.ended.as_ref()?.1.as_ref()).for_each(Keeper::sync);
        }
    }
}

#[derive(Default)]
pub struct Place {
    /// Unset in one that is adopted, until the broker speaks of it.
    pub allocation: Option<pb::Allocation>,
    pub assignment: Option<pb::Assignment>,
    pub limits: pb::order::Limits,
    /// Of those that run, by step. The command's is 0.
    keepers: HashMap<u64, UnboundedSender<Note>>,
    /// Of the command, if this node has taken that on.
    pub log: Option<String>,
    /// How that ended. Its keeper's file holds this until the broker does.
    ended: Option<(pb::Ending, Option<Keeper>)>,
    /// Cancelled once no work is left, and none may start.
    pub vacated: CancellationToken,
}

impl Place {
    /// Whether the broker must be told of it on a new stream. It gives the orders for any other again.
    pub fn is_held(&self) -> bool {
        self.log.is_some() || !self.keepers.is_empty()
    }

    fn is_closed(&self) -> bool {
        self.ended.is_some() || self.limits.stop() != Stop::Unspecified
    }

    fn tell_all(&self, signal: i32, target: pb::SignalTarget) {
        // Steps end with the command.
        let stop =
            if self.ended.is_some() { self.limits.stop.max(Stop::Now.into()) } else { self.limits.stop };
        for (&step, keeper) in &self.keepers {
            _ = keeper.send(Note {
                limits: Some(pb::order::Limits { stop, ..self.limits }),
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
    pub(super) fn heed(self: &Arc<Self>, response: pb::RunJobsResponse) {
        let places = &mut *self.places.lock();
        for id in &response.settled {
            if let Some((ending, Some(keeper))) = places.by_id.remove(id).and_then(|place| place.ended) {
                self.keepers.give_back(keeper, ending.exit_code.or(ending.signal).is_some());
            }
        }
        let ids: Vec<_> = response.orders.iter().map(|order| order.allocation_id.clone()).collect();
        response.orders.into_iter().for_each(|order| self.obey(places, order));
        response.dials.into_iter().for_each(|dial| self.answer(places, dial));
        ids.iter().for_each(|id| self.vacate_if_done(places, id));
    }

    fn obey(self: &Arc<Self>, places: &mut Places, order: pb::Order) {
        let (target, id, limits) = (order.target(), order.allocation_id, order.limits.unwrap_or_default());
        let place = match places.by_id.get_mut(&id) {
            Some(place) => place,
            None if order.allocation.is_none() && limits.stop() == Stop::Unspecified => return,
            None => places.by_id.entry(id.clone()).or_default(),
        };
        place.allocation = order.allocation.or(place.allocation.take());
        place.assignment = order.assignment.or(place.assignment.take());
        place.limits = limits;
        place.tell_all(order.signal, target);
        let job = place.assignment.clone().filter(|_| !order.work.is_empty() && place.log.is_none());
        if let Some(job) = job.filter(|_| !place.vacated.is_cancelled()) {
            place.log = Some(job.log.clone());
            let start = Start { work: order.work, ..Start::default() };
            if let Err(ending) = self.launch(place, &id, &job.user, start) {
                place.ended = Some((ending, None));
            }
        }
    }

    /// Starts a step, unless it runs. The error says whether another try may do better.
    pub(super) fn start_step(
        self: &Arc<Self>,
        places: &mut Places,
        dial: &pb::Dial,
        step: &pb::Step,
    ) -> Result<(), (String, bool)> {
        let id = &step.allocation_id;
        match places.by_id.get_mut(id) {
            _ if step.resumes || self.keepers.has_step(id, step.id) => Ok(()),
            Some(place) if !place.is_closed() && place.vacated.is_cancelled() => {
                Err(("its last step is ending".into(), true))
            }
            Some(place) if place.keepers.len() >= MAX_STEPS => {
                Err((format!("{id} has {MAX_STEPS} steps here; wait for some"), false))
            }
            Some(place) if !place.is_closed() && place.allocation.is_some() => {
                let start =
                    Start { step: Some(step.clone()), patience_ms: dial.patience_ms, ..Start::default() };
                self.launch(place, id, &dial.user, start).map_err(|ending| (ending.reason, false))
            }
            _ => Err((format!("{id} is ending, so no step may start in it"), false)),
        }
    }

    fn launch(
        self: &Arc<Self>,
        place: &mut Place,
        id: &str,
        user: &str,
        start: Start,
    ) -> Result<(), pb::Ending> {
        self.policy.check(user).map_err(|why| ending(JobState::Failed, &why))?;
        let step = start.step.as_ref().map_or(0, |step| step.id);
        let log = place.log.as_deref().filter(|_| step == 0).unwrap_or_default();
        let keeper = self.keepers.take(user, id, step, log);
        let keeper = keeper.map_err(|error| {
            ending(JobState::NodeFailed, &format!("the agent cannot start a keeper: {error}"))
        })?;
        let (report, allocation) = (self.report.borrow(), place.allocation.clone().unwrap_or_default());
        let lists_cards =
            lists_cards_by_bus(&report.labels) && allocation.placements.iter().any(|it| !it.gpus.is_empty());
        let start = Start {
            allocation,
            node: report.name.clone(),
            assignment: place.assignment.clone(),
            cards: if lists_cards { report.gpus.clone() } else { Vec::new() },
            step_socket: self.step_socket.clone(),
            program: self.program.clone(),
            ..start
        };
        let first = Note { start: Some(start.into()), limits: Some(place.limits), ..Note::default() };
        self.tend(place, keeper, first, user.to_owned());
        Ok(())
    }

    pub(super) fn adopt(self: &Arc<Self>, keeper: Keeper) {
        let places = &mut *self.places.lock();
        let place = places.by_id.entry(keeper.record.allocation_id.clone()).or_default();
        if keeper.record.step == 0 {
            place.log = Some(keeper.record.log.clone());
        }
        self.tend(place, keeper, Note::default(), String::new());
    }

    /// Follows a keeper, on a task of its own, until its work has ended.
    fn tend(self: &Arc<Self>, place: &mut Place, mut keeper: Keeper, mut first: Note, user: String) {
        let (this, (sender, notes)) = (self.clone(), unbounded_channel());
        let (id, step) = (keeper.record.allocation_id.clone(), keeper.record.step);
        place.keepers.insert(step, sender);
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
            let places = &mut *this.places.lock();
            let place = places.by_id.entry(id.clone()).or_default();
            place.keepers.remove(&step);
            if step == 0 {
                if places.reports.is_none() {
                    keeper.sync();
                }
                place.ended = Some((ending, Some(keeper)));
                place.tell_all(0, pb::SignalTarget::Unspecified);
            } else {
                tokio::spawn(keeper.retire_when_gone());
            }
            this.vacate_if_done(places, &id);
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

    fn vacate_if_done(&self, places: &mut Places, id: &str) {
        let Some(place) =
            places.by_id.get(id).filter(|it| it.keepers.is_empty() && !it.vacated.is_cancelled())
        else {
            return;
        };
        if place.is_closed() || (place.allocation.is_some() && place.assignment.is_none()) {
            place.vacated.cancel();
            places.reports.iter().for_each(|reports| _ = reports.send(vec![place.report(&self.node(), id)]));
        }
    }
}
