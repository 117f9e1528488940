//! The order of the queue: priority, then the tenant's share, then the policy.
//!
//! Shares move with every grant, so each tenant has a line of its own, and a walk merges the lines.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use allotment_resources::Name;
use foldhash::{HashMap, HashSet};

use super::policy::Tier;

/// A request's place in its tenant's line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub priority: Reverse<i32>,
    pub tier: Tier,
    pub bulk: u64,
    pub number: u64,
}

/// Its place among all. The share is a float's bits.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    priority: Reverse<i32>,
    share: u64,
    pub key: Key,
    pub tenant: Name,
}

impl Rank {
    fn new(key: Key, share: f64, tenant: Name) -> Self {
        Self { priority: key.priority, share: share.to_bits(), key, tenant }
    }
}

#[derive(Default)]
struct Line {
    keys: BTreeSet<Key>,
    /// As it stands in `fronts`.
    front: Option<Rank>,
}

#[derive(Default)]
pub(super) struct Order {
    lines: HashMap<Name, Line>,
    fronts: BTreeSet<Rank>,
    /// The tenants whose front or share has changed. `fronts` stays still during a walk.
    stale: HashSet<Name>,
}

impl Order {
    pub fn insert(&mut self, tenant: &Name, key: Key) {
        self.lines.entry(tenant.clone()).or_default().keys.insert(key);
        self.touch(tenant);
    }

    pub fn remove(&mut self, tenant: &Name, key: Key) {
        if let Some(line) = self.lines.get_mut(tenant) {
            line.keys.remove(&key);
        }
        self.touch(tenant);
    }

    pub fn touch(&mut self, tenant: &Name) {
        if self.lines.contains_key(tenant) {
            self.stale.insert(tenant.clone());
        }
    }

    pub fn touch_all(&mut self) {
        self.stale.extend(self.lines.keys().cloned());
    }

    pub fn line(&self, tenant: &str) -> impl Iterator<Item = Key> {
        self.lines.get(tenant).into_iter().flat_map(|line| line.keys.iter().copied())
    }

    pub fn walk(&mut self, share: impl Fn(&str) -> f64) -> Walk {
        // Taken whole, since draining a set that was once large would cost its size each time.
        for tenant in std::mem::take(&mut self.stale) {
            let Some(line) = self.lines.get_mut(&tenant) else { continue };
            line.front.take().map(|old| self.fronts.remove(&old));
            line.front = line.keys.first().map(|&key| Rank::new(key, share(&tenant), tenant.clone()));
            match &line.front {
                Some(front) => _ = self.fronts.insert(front.clone()),
                None => _ = self.lines.remove(&tenant),
            }
        }
        Walk::default()
    }
}

/// Goes through the queue in order, while requests leave it. It borrows nothing between steps.
#[derive(Default)]
pub(super) struct Walk {
    last_front: Option<Rank>,
    /// The next of each line that it has entered.
    entered: BinaryHeap<Reverse<Rank>>,
}

impl Walk {
    /// The rest of its line is left out, unless it is given to [`go_on`](Self::go_on).
    pub fn next(&mut self, order: &Order) -> Option<Rank> {
        let front =
            order.fronts.range((self.last_front.as_ref().map_or(Unbounded, Excluded), Unbounded)).next();
        match front.filter(|front| self.entered.peek().is_none_or(|Reverse(next)| *front < next)) {
            Some(front) => Some(self.last_front.insert(front.clone()).clone()),
            None => self.entered.pop().map(|Reverse(rank)| rank),
        }
    }

    /// `share` is the tenant's, if that has changed.
    pub fn go_on(&mut self, order: &Order, after: Rank, share: Option<f64>) {
        let next = order
            .lines
            .get(&after.tenant)
            .and_then(|line| line.keys.range((Excluded(after.key), Unbounded)).next());
        let share = share.unwrap_or(f64::from_bits(after.share));
        self.entered.extend(next.map(|&key| Reverse(Rank::new(key, share, after.tenant))));
    }
}
