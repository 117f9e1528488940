//! Deadlines: of leases, and of silent nodes. Renewals and heartbeats move them without an event, so they are
//! not stored, and are no part of the state.

mod leases;
mod silence;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(crate) use leases::Leases;
pub(crate) use silence::Silence;

use crate::Time;
use crate::state::Table;

/// So many stale timers are never worth a sweep.
const STALE_SLACK: usize = 64;

/// At most one timer for each number of an allocation, a node or a waiting request, with a value beside it.
///
/// Renewals and heartbeats change only the value. The timer then fires early, and its owner works
/// out the true deadline and sets it again, which is cheaper than moving it at each of them.
pub(crate) struct Timers<V> {
    /// It keeps timers that were removed or moved, but never at its head. Most are removed long before
    /// they are due, and finding each would cost more than sweeping them out together.
    queue: BinaryHeap<Reverse<(Time, u64)>>,
    entries: Table<(Time, V)>,
    /// While set, nothing that runs out later is due.
    pub held_at: Option<Time>,
}

impl<V: Clone> Default for Timers<V> {
    fn default() -> Self {
        Self { queue: BinaryHeap::new(), entries: Table::default(), held_at: None }
    }
}

impl<V: Copy> Timers<V> {
    pub fn set(&mut self, key: u64, at: Time, value: V) {
        self.queue.push(Reverse((at, key)));
        if self.entries.insert(key, (at, value)).is_some() {
            self.drop_stale(key);
        }
    }

    pub fn remove(&mut self, key: u64) {
        if self.entries.remove(key).is_some() {
            self.drop_stale(key);
        }
    }

    fn drop_stale(&mut self, changed: u64) {
        if self.queue.len() > self.entries.len() * 3 / 2 + STALE_SLACK {
            let mut live = std::mem::take(&mut self.queue).into_vec();
            live.clear();
            self.entries.for_each(|key, &(at, _)| live.push(Reverse((at, key))));
            self.queue = live.into();
        } else if self.queue.peek().is_some_and(|head| head.0.1 == changed) {
            while let Some(&Reverse((at, key))) = self.queue.peek()
                && self.entries.get(key).is_none_or(|entry| entry.0 != at)
            {
                self.queue.pop();
            }
        }
    }

    pub fn value(&self, key: u64) -> Option<V> {
        self.entries.get(key).map(|&(_, value)| value)
    }

    pub fn value_mut(&mut self, key: u64) -> Option<&mut V> {
        self.entries.get_mut(key).map(|(_, value)| value)
    }

    pub fn prefetch(&self, keys: &[u64]) {
        self.entries.get_many(keys).for_each(drop);
    }

    pub fn next(&self) -> Option<Time> {
        self.queue.peek().map(|&Reverse((at, _))| at)
    }

    /// Whether a deadline counts as passed.
    pub fn is_due(&self, deadline: Time, now: Time) -> bool {
        deadline <= self.held_at.map_or(now, |held_at| held_at.min(now))
    }

    /// The earliest timer that is due. It stays until it is set again or removed.
    pub fn due(&self, now: Time) -> Option<(u64, V)> {
        let &Reverse((_, key)) = self.queue.peek().filter(|&&Reverse((at, _))| self.is_due(at, now))?;
        Some((key, self.entries[key].1))
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_earliest_timer_is_always_a_live_one_and_stale_ones_do_not_pile_up() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut timers, mut live) = (Timers::default(), BTreeMap::new());
        for _ in 0..20_000 {
            let (key, at) = (rng.random_range(0..20), Time(rng.random_range(0..50)));
            if rng.random() {
                timers.set(key, at, ());
                live.insert(key, at);
            } else {
                timers.remove(key);
                live.remove(&key);
            }
            let earliest = live.iter().map(|(&key, &at)| (at, key)).min();
            assert_eq!(timers.next().zip(timers.due(Time(50)).map(|(key, ())| key)), earliest);
            assert!(timers.queue.len() < 200);
        }
    }
}
