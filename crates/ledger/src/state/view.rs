//! A frozen copy of the ledger, which listings and snapshots read on other threads.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use allotment_resources::{Amounts, Name, Quantity, ResourceAvailable, Stock};

use super::keys::StoredKeys;
use super::nodes::NodeTable;
use super::tenants::{Books, UserBooks};
use super::{Allocations, EndedProfiled, Jobs, Lineage, Pace, Pools, State};
use crate::{Allocation, Booking, Node, NodeState, Pool, Time, Waiting};

/// Two views are equal when their stored state is, whatever their times and what only time removes.
#[derive(Debug, Clone)]
pub struct View {
    pub id: u64,
    /// The last event that it includes.
    pub seq: u64,
    pub now: Time,
    pub mass_silence: bool,
    pub jobs: Jobs,
    pub(super) granted: u64,
    pub(super) lineage: Lineage,
    pub(super) nodes: NodeTable,
    pub(super) allocations: Allocations,
    pub(super) ended_profiled: EndedProfiled,
    pub(super) keys: StoredKeys,
    pub(super) pools: Pools,
    pub(super) waiting: imbl::OrdMap<u64, Arc<Waiting>>,
    pub(super) pace: Pace,
    pub(super) books: Books,
    pub(super) users: UserBooks,
    pub(super) bookings: imbl::OrdMap<Name, Arc<Booking>>,
}

impl State {
    /// The state at this moment, in constant time. Later changes copy what they touch.
    pub fn view(&self) -> View {
        View {
            id: self.id,
            seq: self.seq,
            now: self.now,
            granted: self.granted,
            lineage: self.lineage.clone(),
            mass_silence: self.mass_silence,
            nodes: self.nodes.table().clone(),
            allocations: self.allocations.clone(),
            ended_profiled: self.ended_profiled.clone(),
            keys: self.keys.stored(),
            pools: self.pools.clone(),
            waiting: self.waitlist.waiting.clone(),
            pace: self.waitlist.pace,
            books: self.tenants.books.clone(),
            users: self.tenants.users.books.clone(),
            bookings: self.bookings.clone(),
            jobs: self.jobs.clone(),
        }
    }
}

impl View {
    /// How many nodes and live allocations it has.
    pub(crate) fn size(&self) -> usize {
        self.allocations.len() + self.nodes.by_name.len()
    }

    /// With only these requests waiting, no ended keys or jobs, and no booking that goes unused.
    pub(crate) fn for_forecast(self, waiting: impl Iterator<Item = Arc<Waiting>>) -> Self {
        let used =
            |it: &Arc<Booking>| (it.name.clone(), Arc::new(Booking { is_used: true, ..Booking::clone(it) }));
        Self {
            bookings: self.bookings.values().map(used).collect(),
            waiting: waiting.map(|it| (it.id.number(), it)).collect(),
            keys: StoredKeys::default(),
            jobs: Jobs::default(),
            ..self
        }
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.by_name.get(name).map(|&id| &self.nodes[id])
    }

    /// By name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes_after(Name::default())
    }

    pub fn nodes_after(&self, name: Name) -> impl Iterator<Item = &Node> {
        let names = self.nodes.by_name.range((Bound::Excluded(name), Bound::Unbounded));
        names.map(|(_, &id)| &self.nodes[id])
    }

    pub fn allocation(&self, number: u64) -> Option<Arc<Allocation>> {
        self.allocations.get(number)
    }

    /// The live ones, oldest first.
    pub fn allocations(&self) -> impl Iterator<Item = Arc<Allocation>> {
        self.allocations.after(0)
    }

    /// Only those whose terms pass.
    pub fn allocations_after(
        &self,
        number: u64,
        passes: impl Fn(&allotment_resources::Terms) -> bool + Copy,
    ) -> impl Iterator<Item = Arc<Allocation>> {
        self.allocations.after_with(number, passes)
    }

    /// Those that have a holder, rules or alerts, and some others. In a large ledger, that is far quicker than all.
    pub fn followed_allocations(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.allocations.whole()
    }

    /// The waiting requests after the one with this number, by arrival.
    pub fn waiting_after(&self, number: u64) -> impl Iterator<Item = &Arc<Waiting>> {
        self.waiting.range(number.saturating_add(1)..).map(|(_, waiting)| waiting)
    }

    /// By name. The empty name comes before them all.
    pub fn bookings_after(&self, name: Name) -> impl Iterator<Item = &Arc<Booking>> {
        self.bookings.range((Bound::Excluded(name), Bound::Unbounded)).map(|(_, booking)| booking)
    }

    /// The newest ended allocations that have rules, in the order of their endings.
    pub fn ended_profiled(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.ended_profiled.iter()
    }

    /// By name.
    pub fn pools(&self) -> impl Iterator<Item = Pool> {
        self.pools.iter()
    }

    /// Walks every node.
    pub fn summary(&self) -> Summary {
        let mut summary = Summary {
            allocations: self.allocations.len(),
            waiting: self.waiting.len(),
            ..Summary::default()
        };
        for node in self.nodes.by_id.values() {
            match node.record.state {
                NodeState::Ready => summary.ready += 1,
                NodeState::Suspect => summary.suspect += 1,
                NodeState::Lost => summary.lost += 1,
            }
            summary.drained += usize::from(node.record.drained.is_some());
            summary.capacity.add(&node.available, Part::Capacity);
            summary.granted.add(&node.available, Part::Granted);
        }
        summary
    }
}

impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        let head = |view: &Self| (view.id, view.seq, view.granted, view.mass_silence);
        head(self) == head(other)
            && self.lineage == other.lineage
            && self.nodes().eq(other.nodes())
            && self.allocations().eq(other.allocations())
            && self.ended_profiled().eq(other.ended_profiled())
            && self.keys.ended == other.keys.ended
            && self.pools().eq(other.pools())
            && (&self.waiting, self.pace, &self.books) == (&other.waiting, other.pace, &other.books)
            && (&self.users, &self.bookings, &self.jobs) == (&other.users, &other.bookings, &other.jobs)
    }
}

/// The whole cluster in a few numbers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Summary {
    pub ready: usize,
    pub suspect: usize,
    pub lost: usize,
    pub drained: usize,
    pub allocations: usize,
    pub waiting: usize,
    pub capacity: AmountSums,
    pub granted: AmountSums,
}

/// Each resource in its smallest unit. Sums saturate.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AmountSums {
    pub amounts: Amounts,
    pub gpu: u64,
    /// Without those that are zero.
    pub resources: BTreeMap<Name, u64>,
}

#[derive(Clone, Copy)]
enum Part {
    Capacity,
    Granted,
    Deficit,
}

impl Part {
    fn add<Q: Quantity>(self, sum: &mut u64, stock: Stock<Q>) {
        let amount = match self {
            Self::Capacity => stock.capacity,
            Self::Granted => stock.granted(),
            Self::Deficit => stock.deficit(),
        };
        *sum = sum.saturating_add(amount.units());
    }
}

impl AmountSums {
    /// By how much a node's grants exceed its capacity.
    pub fn deficit(available: &ResourceAvailable) -> Self {
        let mut deficit = Self::default();
        deficit.add(available, Part::Deficit);
        deficit
    }

    fn add(&mut self, available: &ResourceAvailable, part: Part) {
        self.amounts.iter_mut().for_each(|(amount, sum)| part.add(sum, available.amounts[amount]));
        available.gpu().iter().for_each(|card| part.add(&mut self.gpu, card.millis));
        for (name, &stock) in available.resources().iter() {
            let mut sum = self.resources.get(name).copied().unwrap_or_default();
            part.add(&mut sum, stock);
            if sum > 0 {
                self.resources.insert(name.clone(), sum);
            }
        }
    }
}
