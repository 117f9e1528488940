//! The cluster as `top` knows it: a snapshot, and the events since.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use allotment_client::{
    Brokers, Snapshot,
    pb::{self, EventType, event::Subject},
};

use crate::print::human;

/// Many screens of them. `allot watch` has the rest.
pub const EVENTS_KEPT: usize = 1000;

#[derive(Default)]
pub struct Model {
    pub brokers: String,
    /// A launcher's. It sees no other tenant's allocations, so what nodes have granted comes from listings.
    pub tenant: Option<String>,
    /// The totals, as last polled.
    pub status: pb::GetStatusResponse,
    /// Since when the broker has not answered, and how the last try failed.
    pub lost: Option<(Instant, String)>,
    /// Whether a snapshot is on its way.
    pub loading: bool,
    /// Whether the broker has changed to another ledger meanwhile.
    pub replaced: bool,
    pub nodes: BTreeMap<String, Node>,
    /// By fencing token, so oldest first.
    pub allocations: BTreeMap<u64, pb::Allocation>,
    tokens: HashMap<String, u64>,
    /// The front of the queue, as last polled. No event has places, reasons or estimates.
    pub queue: Vec<pb::WaitingRequest>,
    pub bookings: BTreeMap<String, pb::Booking>,
    /// As last polled, newest first.
    pub jobs: Vec<pb::Job>,
    /// Newest first.
    pub events: VecDeque<pb::Event>,
    /// The ids of the allocations on the screen.
    pub in_view: Vec<String>,
}

#[derive(Default)]
pub struct Node {
    pub record: pb::Node,
    pub granted: Granted,
}

/// What live allocations hold of a node.
#[derive(Default)]
pub struct Granted {
    pub allocations: i64,
    pub cpu_millis: i64,
    pub memory_bytes: i64,
    /// Thousandths, by the card's id.
    pub cards: BTreeMap<String, i64>,
}

impl Granted {
    fn listed(node: &pb::Node) -> Self {
        let (Some(capacity), Some(free), Some(deficit)) = (&node.capacity, &node.available, &node.deficit)
        else {
            return Self::default();
        };
        Self {
            allocations: node.allocations,
            cpu_millis: capacity.cpu_millis - free.cpu_millis + deficit.cpu_millis,
            memory_bytes: capacity.memory_bytes - free.memory_bytes + deficit.memory_bytes,
            cards: free
                .gpus
                .iter()
                .map(|gpu| (gpu.id.clone(), human::WHOLE - i64::from(gpu.millis)))
                .collect(),
        }
    }

    pub fn gpu_millis(&self) -> i64 {
        self.cards.values().sum()
    }
}

impl Model {
    pub fn new(brokers: &Brokers, caller: pb::GetCallerResponse, status: pb::GetStatusResponse) -> Self {
        Self {
            brokers: brokers.to_string(),
            tenant: caller.rights.map(|rights| rights.tenant).filter(|tenant| !tenant.is_empty()),
            status,
            loading: true,
            ..Self::default()
        }
    }

    /// Starts again from a snapshot, and the events that led to it, newest first.
    pub fn reset(&mut self, snapshot: Snapshot, events: VecDeque<pb::Event>) {
        (self.events, self.loading) = (events, false);
        self.nodes.clear();
        self.allocations.clear();
        self.tokens.clear();
        self.bookings =
            snapshot.bookings.into_iter().map(|booking| (booking.name.clone(), booking)).collect();
        for node in snapshot.nodes {
            let granted = if self.tenant.is_some() { Granted::listed(&node) } else { Granted::default() };
            self.nodes.insert(node.name.clone(), Node { record: bare(node), granted });
        }
        snapshot.allocations.into_iter().for_each(|allocation| self.put(allocation));
    }

    pub fn apply(&mut self, event: pb::Event) {
        match (event.r#type(), &event.subject) {
            (EventType::NodeRemoved, Some(Subject::Node(node))) => _ = self.nodes.remove(&node.name),
            (_, Some(Subject::Node(node))) => {
                self.nodes.entry(node.name.clone()).or_default().record = node.clone()
            }
            (EventType::Ended, Some(Subject::Allocation(allocation))) => {
                self.tokens.remove(&allocation.id);
                self.take(allocation.fencing_token);
            }
            (_, Some(Subject::Allocation(allocation))) => self.put(allocation.clone()),
            (EventType::BookingEnded, Some(Subject::Booking(booking))) => {
                _ = self.bookings.remove(&booking.name)
            }
            (_, Some(Subject::Booking(booking))) => {
                _ = self.bookings.insert(booking.name.clone(), booking.clone())
            }
            (_, Some(Subject::Judgement(judgement))) => self.judge(judgement),
            _ => {}
        }
        if let (EventType::Granted, Some(Subject::Allocation(allocation))) = (event.r#type(), &event.subject)
        {
            self.bookings.get_mut(&allocation.booking).into_iter().for_each(|booking| booking.used = true);
        }
        self.events.truncate(EVENTS_KEPT - 1);
        self.events.push_front(event);
    }

    /// Takes a listing's usage, which no event has, and forgets any other.
    pub fn set_usage(&mut self, listed: Vec<pb::Allocation>) {
        self.allocations.values_mut().for_each(|allocation| allocation.used = None);
        for pb::Allocation { fencing_token, used, .. } in listed {
            self.allocations.entry(fencing_token).and_modify(|allocation| allocation.used = used);
        }
    }

    pub fn set_granted(&mut self, listed: &[pb::Node]) {
        for node in listed {
            if let Some(known) = self.nodes.get_mut(&node.name) {
                known.granted = Granted::listed(node);
            }
        }
    }

    fn put(&mut self, mut allocation: pb::Allocation) {
        match self.take(allocation.fencing_token) {
            Some(old) => allocation.used = old.used,
            None => _ = self.tokens.insert(allocation.id.clone(), allocation.fencing_token),
        }
        self.count(&allocation, 1);
        self.allocations.insert(allocation.fencing_token, allocation);
    }

    fn take(&mut self, token: u64) -> Option<pb::Allocation> {
        self.allocations.remove(&token).inspect(|old| self.count(old, -1))
    }

    fn judge(&mut self, judgement: &pb::Judgement) {
        let live =
            self.tokens.get(&judgement.allocation_id).and_then(|token| self.allocations.get_mut(token));
        if let (Some(live), Some(new)) = (live, &judgement.verdict) {
            live.verdicts.iter_mut().filter(|old| old.name == new.name).for_each(|old| old.clone_from(new));
        }
    }

    /// Adds what the allocation holds to its nodes, or with -1 takes it off.
    fn count(&mut self, allocation: &pb::Allocation, sign: i64) {
        if self.tenant.is_some() {
            return;
        }
        let companions = allocation.companions.iter().filter_map(|companion| companion.placement.as_ref());
        let mut touched: BTreeSet<_> = allocation.holder.iter().map(|holder| &holder.node).collect();
        for placement in allocation.placements.iter().chain(companions) {
            let Some(Node { granted, .. }) = self.nodes.get_mut(&placement.node) else { continue };
            granted.cpu_millis += sign * placement.cpu_millis;
            granted.memory_bytes += sign * placement.memory_bytes;
            for gpu in &placement.gpus {
                *granted.cards.entry(gpu.id.clone()).or_default() += sign * i64::from(gpu.millis);
            }
            touched.insert(&placement.node);
        }
        for name in touched {
            if let Some(node) = self.nodes.get_mut(name) {
                node.granted.allocations += sign;
            }
        }
    }
}

/// Without what follows from the grants, which would go stale.
fn bare(node: pb::Node) -> pb::Node {
    pb::Node { available: None, deficit: None, allocations: 0, ..node }
}
