//! A sum of what allocations and bookings take of one node or pool. Unlike a node's account, it can be a difference.

use std::sync::Arc;

use allotment_resources::{
    Amount, Count, GpuAllocated, GpuMillis, Name, NameMap, NodeCapacity, ResourceAllocated, ResourceAvailable,
};

use super::on_node;
use crate::records::Site;
use crate::{Allocation, Booking};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Amount(Amount),
    Placements,
    /// Those that keep all others off the node.
    Whole,
    /// This and the next are of the card with that id.
    Millis(Name),
    Slots(Name),
    Named(Name),
    /// Of a pool.
    Count,
}

/// Sorted, and without zeros.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Load(Vec<(Item, i128)>);

impl Load {
    pub fn of_allocation(allocation: &Allocation, site: &Site) -> Self {
        Self::at(site, allocation.all_placements(), &allocation.details.pools)
    }

    /// A whole node has no amounts, since those may change before it starts.
    pub fn of_booking(booking: &Booking, site: &Site) -> Self {
        let here = if let Site::Node(node) = site { on_node(&booking.placements, node) } else { &[] };
        if here.iter().any(|it| it.exclusive) {
            return Self(vec![(Item::Placements, 1), (Item::Whole, 1)]);
        }
        Self::at(site, here.iter(), &booking.request.pools)
    }

    pub fn at<'a>(
        site: &Site,
        placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> Self {
        let mut load = Self::default();
        match site {
            Site::Pool(pool) => load.put(Item::Count, pools.get(pool).map_or(0, |count| count.0)),
            Site::Node(node) => placements.filter(|it| it.node == *node).for_each(|it| load.place(it)),
        }
        load
    }

    fn place(&mut self, placement: &ResourceAllocated) {
        placement.amounts.iter().for_each(|(amount, &units)| self.put(Item::Amount(amount), units));
        self.put(Item::Placements, 1);
        self.put(Item::Whole, placement.exclusive.into());
        for gpu in &placement.gpus {
            self.put(Item::Millis(gpu.id.clone()), gpu.millis.0);
            self.put(Item::Slots(gpu.id.clone()), gpu.slots.into());
        }
        placement.resources.iter().for_each(|(name, count)| self.put(Item::Named(name.clone()), count.0));
    }

    fn put(&mut self, item: Item, units: u64) {
        self.change(&item, |sum| sum + i128::from(units));
    }

    fn change(&mut self, item: &Item, by: impl FnOnce(i128) -> i128) {
        let found = self.0.binary_search_by(|(its, _)| its.cmp(item));
        match (found, by(found.map_or(0, |at| self.0[at].1))) {
            (Ok(at), 0) => _ = self.0.remove(at),
            (Ok(at), sum) => self.0[at].1 = sum,
            (Err(_), 0) => {}
            (Err(at), sum) => self.0.insert(at, (item.clone(), sum)),
        }
    }

    fn get(&self, item: &Item) -> u64 {
        let found = self.0.binary_search_by(|(its, _)| its.cmp(item));
        found.map_or(0, |at| self.0[at].1.clamp(0, i64::MAX.into()) as u64)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_whole(&self) -> bool {
        self.get(&Item::Whole) > 0
    }

    /// Of a pool.
    pub fn count(&self) -> u64 {
        self.get(&Item::Count)
    }

    pub fn add(&mut self, other: &Self, times: i128) {
        other.0.iter().for_each(|(item, units)| self.change(item, |sum| sum + times * units));
    }

    /// Makes it at least as much of everything as `other`.
    pub fn cover(&mut self, other: &Self) {
        other.0.iter().for_each(|(item, units)| self.change(item, |sum| sum.max(*units)));
    }

    /// By how much it exceeds `other`, where it does.
    pub fn beyond(&self, other: &Self) -> Self {
        let mut excess = self.clone();
        excess.add(other, -1);
        excess.0.retain(|&(_, units)| units > 0);
        excess
    }

    /// All of a node but this, which is what is left of a booking. The amounts that are not `booked` stay free.
    pub fn complement(&self, capacity: &NodeCapacity, is_booked: impl Fn(Amount) -> bool) -> Self {
        let mut all = Self(vec![(Item::Placements, 1)]);
        let amounts = capacity.amounts.iter().filter(|&(amount, _)| is_booked(amount));
        let amounts = amounts.map(|(amount, &units)| (Item::Amount(amount), units));
        let cards = capacity.gpus.iter().map(|gpu| (Item::Millis(gpu.id.clone()), GpuMillis::CARD.0));
        let named = capacity.resources.iter().map(|(name, count)| (Item::Named(name.clone()), count.0));
        for (item, units) in amounts.chain(cards).chain(named) {
            all.put(item.clone(), units.saturating_sub(self.get(&item)));
        }
        all
    }

    /// As if one allocation held it all.
    pub fn as_placement(&self) -> ResourceAllocated {
        let (mut placement, mut gpus, mut named) = (ResourceAllocated::default(), Vec::new(), Vec::new());
        for (item, _) in &self.0 {
            match item {
                Item::Amount(amount) => placement.amounts[*amount] = self.get(item),
                Item::Whole => placement.exclusive = true,
                Item::Millis(id) => gpus.push(GpuAllocated {
                    id: id.clone(),
                    millis: GpuMillis(self.get(item)),
                    slots: self.get(&Item::Slots(id.clone())).min(i16::MAX as u64) as u16,
                    ..GpuAllocated::default()
                }),
                Item::Named(name) => named.push((name.clone(), Count(self.get(item)))),
                Item::Placements | Item::Slots(_) | Item::Count => {}
            }
        }
        ResourceAllocated { gpus: gpus.into(), resources: named.into_iter().collect(), ..placement }
    }

    /// What a node would have left under it.
    pub fn taken_from(&self, capacity: Arc<NodeCapacity>) -> ResourceAvailable {
        let mut left = ResourceAvailable::new(capacity);
        if !self.is_empty() {
            left.restore(&self.as_placement());
        }
        left
    }
}
