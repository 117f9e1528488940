//! What bookings and allocations take of each node, card and pool at an instant, summed anew each time.

use std::collections::BTreeMap;

use allotment_ledger::*;
use allotment_resources::{Amount, Count, Name, NameMap, ResourceAllocated};

use super::super::super::{clocks::ms, companions_of, fit};
use super::{Booked, QueueAuditor};

/// So much of [`Item::Node`] is the whole node. Any other holder takes 1.
pub const WHOLE: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Node,
    Amount(Amount),
    Card(Name),
    Slots(Name),
    Named(Name),
    Pool,
}

/// By the name of the node or pool, and without zeros.
#[derive(Debug, Default)]
pub struct Load(pub BTreeMap<(Name, Item), u64>);

impl Load {
    fn new<'a>(placements: impl Iterator<Item = &'a ResourceAllocated>, pools: &NameMap<Count>) -> Self {
        let mut load = Self::default();
        pools.iter().for_each(|(pool, count)| load.put(pool, Item::Pool, count.0));
        for it in placements {
            load.0.insert(
                (it.node.clone(), Item::Node),
                load.of(&it.node, Item::Node).max(if it.exclusive { WHOLE } else { 1 }),
            );
            it.amounts.iter().for_each(|(amount, &units)| load.put(&it.node, Item::Amount(amount), units));
            it.resources
                .iter()
                .for_each(|(name, count)| load.put(&it.node, Item::Named(name.clone()), count.0));
            for gpu in &it.gpus {
                load.put(&it.node, Item::Card(gpu.id.clone()), gpu.millis.0);
                load.put(&it.node, Item::Slots(gpu.id.clone()), gpu.slots.into());
            }
        }
        load
    }

    pub fn of_allocation(it: &Allocation) -> Self {
        Self::new(it.placements.iter().chain(companions_of(it)), &it.details.pools)
    }

    /// A whole node is booked whatever it comes to have.
    pub fn of_booking(it: &Booking) -> Self {
        let mut load = Self::new(it.placements.iter(), &it.request.pools);
        let is_whole = |node: &Name| it.placements.iter().any(|it| it.exclusive && it.node == *node);
        load.0.retain(|(site, item), _| *item == Item::Node || !is_whole(site));
        load
    }

    pub fn of(&self, site: &Name, item: Item) -> u64 {
        self.0.get(&(site.clone(), item)).copied().unwrap_or(0)
    }

    fn put(&mut self, site: &Name, item: Item, units: u64) {
        if units > 0 {
            *self.0.entry((site.clone(), item)).or_default() += units;
        }
    }

    pub fn plus(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|((site, item), units)| self.put(&site, item, units));
        self
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.keys().any(|key| other.0.contains_key(key))
    }
}

impl QueueAuditor {
    pub(super) fn capacity(&self, site: &Name, item: &Item) -> u64 {
        let node = self.books.nodes.get(site).map(|node| &node.record.capacity);
        let card = |id: &Name| node?.gpus.iter().find(|card| card.id == *id);
        match item {
            Item::Node => WHOLE,
            Item::Amount(amount) => node.map_or(0, |node| node.amounts[*amount]),
            Item::Card(id) => card(id).map_or(0, |_| 1000),
            Item::Slots(id) => card(id).map_or(0, |card| fit::clients(card).max(1)),
            Item::Named(name) => node.map_or(0, |node| fit::count(&node.resources, name)),
            Item::Pool => self.books.pools.get(site).copied().unwrap_or(0),
        }
    }

    /// A ledger time on the wall clock as it is set now.
    pub(super) fn on_wall(&self, time: u64) -> i64 {
        self.unix_ms + time as i64 - self.books.now as i64
    }

    /// Whether nothing can have freed its resources by then, unless its holder does.
    pub(super) fn lasts_past(&self, it: &Allocation, unix_ms: i64) -> bool {
        let by_preemption =
            it.ttl.filter(|_| is_preemptible(it)).map(|ttl| self.books.now + ms(ttl) + it.notice_ms);
        let mut ends = self.books.walltime_end(it).into_iter().chain(by_preemption);
        unix_ms <= self.unix_ms || ends.all(|end| self.on_wall(end) > unix_ms)
    }

    /// Now, all that is live. Later, without what rests on a lease: that is judged when the time has come.
    pub(super) fn live_at(&self, unix_ms: i64) -> Vec<&Allocation> {
        let is_firm = |it: &Allocation| !is_preemptible(it) && it.details.revoked.is_none();
        let live = self.books.live.values().map(|it| &**it);
        live.filter(|it| unix_ms <= self.unix_ms || (is_firm(it) && self.lasts_past(it, unix_ms))).collect()
    }

    /// The times from now on at which the load can rise.
    pub(super) fn instants(&self) -> impl Iterator<Item = i64> {
        let starts = self.bookings.values().filter(|it| it.booking.started_at.is_none());
        starts.map(|it| it.booking.from_unix_ms).filter(|&from| from > self.unix_ms).chain([self.unix_ms])
    }

    pub(super) fn bookings_at(&self, unix_ms: i64) -> impl Iterator<Item = &Booked> {
        self.bookings.values().filter(move |it| it.covers(unix_ms))
    }

    /// Of the bookings of that time and these allocations. Members count as far as they exceed their booking.
    pub(super) fn load_at(&self, unix_ms: i64, mut live: Vec<&Allocation>) -> Load {
        let mut all = Load::default();
        for booked in self.bookings_at(unix_ms) {
            let mut load = total(live.extract_if(.., |it| booked.members.contains(&it.id.number)));
            for (key, share) in Load::of_booking(&booked.booking).0 {
                load.0.entry(key).and_modify(|held| *held = share.max(*held)).or_insert(share);
            }
            all = all.plus(load);
        }
        all.plus(total(live))
    }
}

pub fn total<'a>(allocations: impl IntoIterator<Item = &'a Allocation>) -> Load {
    allocations.into_iter().map(Load::of_allocation).fold(Load::default(), Load::plus)
}

pub fn is_preemptible(it: &Allocation) -> bool {
    it.preemptible || it.details.borrowed
}
