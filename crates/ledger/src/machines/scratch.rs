//! A ledger of what is free and of what might be, whose changes can be undone.

use std::collections::HashSet;
use std::sync::Arc;

use allotment_resources::{Demand, Name, Need, NodeCapacity, ResourceAvailable, ResourceRequest};

use super::MachineGroup;
use crate::{
    Allocation, Decision, Ledger, NodeReport, NodeState, Rejection, RequestKey, Settings, View, Wanted,
};

/// Grants and added nodes: about a second's work. After it nothing more fits, so nothing more is started.
const MAX_STEPS: u64 = 500_000;

pub(super) struct ScratchLedger {
    ledger: Ledger,
    steps: u64,
    added: Vec<Name>,
    granted: Vec<Arc<Allocation>>,
}

/// How many nodes were added, and how many grants were made.
#[derive(Clone, Copy)]
pub(super) struct Mark(usize, usize);

impl Ledger {
    /// What the expected machines lack for its first process that fits none, as nodes that are named after their groups.
    pub fn why_no_machine_for(&self, request: &ResourceRequest) -> Option<Box<Rejection>> {
        let (machines, mut scratch) = (self.expected_machines(), ScratchLedger::empty());
        let (demand, _) =
            request.need.demands().find(|it| !machines.iter().any(|of| of.can_fulfill(it.0)))?;
        machines.iter().for_each(|machine| scratch.report(NodeCapacity::clone(machine.capacity())));
        if let Decision::Rejected(rejection) = scratch.ask(Need::Node(demand.clone()))? {
            Some(rejection)
        } else {
            None
        }
    }
}

impl ScratchLedger {
    fn empty() -> Self {
        Self { ledger: Ledger::new(1, Settings::default()), steps: 0, added: Vec::new(), granted: Vec::new() }
    }

    /// With the room that the demand could use on real nodes, and the machines that are booting.
    pub fn new(view: &View, demand: &[Wanted], groups: &[MachineGroup]) -> Self {
        let mut scratch = Self::empty();
        let demands =
            Vec::from_iter(demand.iter().flat_map(|it| it.need.demands()).map(|(demand, _)| demand));
        // Their room may be another's by the time that the work would need it.
        let booked =
            view.bookings_after(Name::default()).flat_map(|it| it.placements.iter().map(|it| &it.node));
        let booked = HashSet::<_>::from_iter(booked);
        for node in view.nodes().filter(|_| !demands.is_empty()) {
            let is_open = node.record.state == NodeState::Ready && node.record.drained.is_none();
            if is_open
                && !booked.contains(node.record.name())
                && demands.iter().any(|it| node.available.can_fulfill(it))
            {
                scratch.add_room(&node.available);
            }
        }
        for group in groups {
            for name in group.machines.iter().filter(|name| !demands.is_empty() && view.node(name).is_none())
            {
                scratch.report(NodeCapacity { name: name.clone(), ..NodeCapacity::clone(&group.template) });
            }
        }
        scratch
    }

    fn report(&mut self, capacity: NodeCapacity) {
        // A node that the ledger would refuse is of no use either.
        _ = self.ledger.report(NodeReport { capacity: Arc::new(capacity), ..NodeReport::default() });
        self.ledger.drain_events();
    }

    /// As a node that has only that. A part of a card is left out, since what fits there does not wait.
    fn add_room(&mut self, available: &ResourceAvailable) {
        let (whole, free) = (available.capacity(), available.all());
        let cards = whole.gpus.iter().zip(available.gpu()).filter(|(_, card)| card.is_idle());
        let gpus = cards.map(|(device, _)| device.clone()).collect();
        self.report(NodeCapacity {
            amounts: free.amounts,
            resources: free.resources,
            gpus,
            ..NodeCapacity::clone(whole)
        });
        if !available.is_vacant() {
            // A grant of nothing, so that it cannot be taken whole.
            self.take(Need::Node(Demand {
                preferred_nodes: [whole.name.clone()].into(),
                ..Demand::default()
            }));
        }
    }

    /// A machine that has yet to be started.
    pub fn add(&mut self, template: &NodeCapacity) {
        // No real node's name has a line break.
        let name = Name::from(format!("\n{}", self.added.len()));
        self.report(NodeCapacity { name: name.clone(), ..template.clone() });
        self.added.push(name);
        self.spend(1);
    }

    /// Has a node get no more.
    pub fn close(&mut self, node: &Name) {
        _ = self.ledger.drain(node, &Name::default());
    }

    fn ask(&mut self, need: Need) -> Option<Decision> {
        let decision = self.ledger.request(
            &ResourceRequest { need, ..Default::default() },
            &RequestKey::default(),
            false,
        );
        self.ledger.drain_events();
        decision.ok()
    }

    fn take(&mut self, need: Need) -> Option<Arc<Allocation>> {
        if let Decision::Granted(grant) = self.ask(need)? { Some(grant) } else { None }
    }

    pub fn grant(&mut self, need: &Need) -> Option<()> {
        let grant = (!self.is_spent()).then(|| self.take(need.clone())).flatten();
        self.spend(grant.as_ref().map_or(4, |it| it.placements.len() as u64));
        grant.map(|grant| self.granted.push(grant))
    }

    pub fn spend(&mut self, steps: u64) {
        self.steps += steps;
    }

    pub fn is_spent(&self) -> bool {
        self.steps >= MAX_STEPS
    }

    pub fn mark(&self) -> Mark {
        Mark(self.added.len(), self.granted.len())
    }

    pub fn undo(&mut self, Mark(added, granted): Mark) {
        self.granted.drain(granted..).for_each(|grant| _ = self.ledger.release(grant.id));
        self.added.drain(added..).for_each(|name| _ = self.ledger.remove_node(&name, false));
    }

    /// The nodes that have got some of the demand.
    pub fn into_used(self) -> HashSet<Name> {
        self.granted.iter().flat_map(|it| it.placements.iter().map(|it| it.node.clone())).collect()
    }
}
