//! The order of the queue: priority, then the tenant's share, then the policy.
//!
//! Shares move with every grant, so each tenant has a line of its own, and a walk merges the lines. Requests
//! that are over their quota are set aside, so that any number of them costs a walk nothing.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use allotment_resources::Name;
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::policy::Tier;
use crate::Time;

/// What is left of a tenant's quota is kept for so many of its requests. As many of those set aside come back
/// when it may have more room, and one more with each grant. The sweep finds the rest.
const FIRST_FEW: usize = 8;

/// Shares may serve this many others before a line that stands still, however quickly they end.
const PASSES: u64 = 32;

/// A request's place in its tenant's line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub priority: Reverse<i32>,
    pub tier: Tier,
    pub expected_size: u64,
    pub number: u64,
}

pub(crate) type Place = (Reverse<i32>, Option<u64>, Key);

/// Its place among all.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: Reverse<i32>,
    /// False for the front of a line that is owed its turn. Otherwise tenants that hold little
    /// could pass the large request of one that holds more, for ever.
    pub goes_by_share: bool,
    /// A float's bits, or zero where it does not count.
    share: u64,
    pub key: Key,
    pub tenant: Name,
    /// How many of its line the walk has set aside or parked.
    pub skipped: usize,
}

impl Rank {
    fn new(key: Key, share: Option<f64>, tenant: Name) -> Self {
        let (goes_by_share, share) = (share.is_some(), share.map_or(0, f64::to_bits));
        Self { priority: key.priority, goes_by_share, share, key, tenant, skipped: 0 }
    }
}

#[derive(Default)]
struct Line {
    keys: BTreeSet<Key>,
    aside: BTreeSet<Key>,
    recalls: bool,
    /// As it stands in `fronts`.
    front: Option<Rank>,
    share: f64,
    /// When the first of `keys` last left, and how many had been served. `None` if that was after the last walk.
    moved_at: Option<(Time, u64)>,
    /// Its request for which another tenant's has been held back.
    owed: Option<u64>,
}

/// For how long a line may stand still, before its front goes before the shares.
pub(crate) struct Bounds {
    /// Once it has also been passed [`PASSES`] times.
    pub passed: Duration,
    pub always: Duration,
}

#[derive(Default)]
pub(crate) struct Order {
    lines: HashMap<Name, Line>,
    fronts: BTreeSet<Rank>,
    /// The tenants whose front or share has changed. `fronts` stays still during a walk.
    stale: HashSet<Name>,
    aside: usize,
    pub served: u64,
}

impl Order {
    pub fn insert(&mut self, tenant: &Name, key: Key, queued_at: Time) {
        let new = || Line { moved_at: Some((queued_at, self.served)), ..Line::default() };
        self.lines.entry(tenant.clone()).or_insert_with(new).keys.insert(key);
        self.touch(tenant);
    }

    pub fn remove(&mut self, tenant: &Name, key: Key) {
        let Some(line) = self.lines.get_mut(tenant) else { return };
        line.moved_at.take_if(|_| line.keys.first() == Some(&key));
        line.keys.remove(&key);
        self.aside -= usize::from(line.aside.remove(&key));
        // The quota may have been kept for it.
        self.recall_some(tenant);
    }

    pub fn rekey(&mut self, tenant: &Name, old: Key, new: Key) {
        let Some(line) = self.lines.get_mut(tenant) else { return };
        for keys in [&mut line.keys, &mut line.aside] {
            if keys.remove(&old) {
                keys.insert(new);
            }
        }
        self.recall_some(tenant);
    }

    pub fn set_aside(&mut self, tenant: &Name, key: Key) {
        if let Some(line) = self.lines.get_mut(tenant)
            && line.keys.remove(&key)
        {
            line.aside.insert(key);
            self.aside += 1;
            self.touch(tenant);
        }
    }

    /// Says whether it had been set aside.
    pub fn recall(&mut self, tenant: &Name, key: Key) -> bool {
        let Some(line) = self.lines.get_mut(tenant) else { return false };
        let was_aside = line.aside.remove(&key);
        if was_aside {
            line.keys.insert(key);
            self.aside -= 1;
            self.touch(tenant);
        }
        was_aside
    }

    pub fn recall_next(&mut self, after: &Rank) {
        if let Some(&key) =
            self.lines.get(&after.tenant).and_then(|line| line.aside.range(after.key..).next())
        {
            self.recall(&after.tenant, key);
        }
    }

    /// As of the next walk.
    pub fn recall_some(&mut self, tenant: &Name) {
        if let Some(line) = self.lines.get_mut(tenant) {
            line.recalls = true;
            self.stale.insert(tenant.clone());
        }
    }

    pub fn recall_some_of_each(&mut self) {
        self.lines.values_mut().for_each(|line| line.recalls = true);
        self.touch_all();
    }

    /// Resources have stood idle for this request. If a swing of the shares gave them away, that would be for nothing.
    pub fn owe(&mut self, tenant: &Name, number: u64) {
        if self.lines.get_mut(tenant).is_some_and(|line| line.owed.replace(number) != Some(number)) {
            self.touch(tenant);
        }
    }

    pub fn has_any_aside(&self) -> bool {
        self.aside > 0
    }

    /// Says whether the tenant has a line.
    pub fn touch(&mut self, tenant: &Name) -> bool {
        self.lines.contains_key(tenant).then(|| self.stale.insert(tenant.clone())).is_some()
    }

    pub fn touch_all(&mut self) {
        self.stale.extend(self.lines.keys().cloned());
    }

    /// In order, with those set aside.
    pub fn first_few(&self, tenant: &str) -> impl Iterator<Item = Key> {
        let sets = self.lines.get(tenant).into_iter().flat_map(|line| [&line.keys, &line.aside]);
        let mut keys: SmallVec<[Key; 2 * FIRST_FEW]> =
            sets.flat_map(|keys| keys.iter().take(FIRST_FEW).copied()).collect();
        keys.sort_unstable();
        keys.into_iter().take(FIRST_FEW)
    }

    /// Of every request, as of the last walk. They sort into the order of the queue.
    pub fn places(&self) -> Vec<Place> {
        let places = self.lines.values().flat_map(|line| {
            let passed_over = line.front.as_ref().filter(|front| !front.goes_by_share).map(|front| front.key);
            line.keys.iter().chain(&line.aside).map(move |&key| {
                (key.priority, (passed_over != Some(key)).then_some(line.share.to_bits()), key)
            })
        });
        places.collect()
    }

    pub fn walk(&mut self, now: Time, bounds: &Bounds, share: impl Fn(&str) -> f64) -> Walk {
        // Taken whole, since draining a set that was once large would cost its size each time.
        for tenant in std::mem::take(&mut self.stale) {
            let Some(line) = self.lines.get_mut(&tenant) else { continue };
            line.front.take().map(|old| self.fronts.remove(&old));
            if line.keys.is_empty() && line.aside.is_empty() {
                self.lines.remove(&tenant);
                continue;
            }
            for _ in 0..if std::mem::take(&mut line.recalls) { FIRST_FEW.min(line.aside.len()) } else { 0 } {
                line.keys.extend(line.aside.pop_first());
                self.aside -= 1;
            }
            line.share = share(&tenant);
            let (moved_at, served) = *line.moved_at.get_or_insert((now, self.served));
            let bound =
                if self.served - served >= PASSES { bounds.passed.min(bounds.always) } else { bounds.always };
            let is_owed =
                now >= moved_at + bound || line.keys.first().is_some_and(|key| line.owed == Some(key.number));
            let share = (!is_owed).then_some(line.share);
            line.front = line.keys.first().map(|&key| Rank::new(key, share, tenant));
            self.fronts.extend(line.front.clone());
        }
        Walk::default()
    }
}

/// Goes through the queue in order, while requests leave it. It borrows nothing between steps.
#[derive(Default)]
pub(crate) struct Walk {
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
    pub fn go_on(&mut self, order: &mut Order, after: Rank, share: Option<f64>) {
        let Some(line) = order.lines.get_mut(&after.tenant) else { return };
        line.share = share.unwrap_or(line.share);
        let next = line.keys.range((Excluded(after.key), Unbounded)).next();
        let share = after.goes_by_share.then_some(line.share);
        self.entered.extend(
            next.map(|&key| Reverse(Rank { skipped: after.skipped, ..Rank::new(key, share, after.tenant) })),
        );
    }
}
