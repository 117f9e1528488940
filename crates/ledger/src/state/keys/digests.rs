//! A hash table of digests, whose probes can be prefetched.
//!
//! Each probe misses the cache. A library's table hides where it will look, and then looks in two places. With this
//! one, which probes linearly, the keys of a grant cost a third as much.

use std::hash::BuildHasher;

use smallvec::SmallVec;

use crate::records::KeyDigest;
use crate::state::prefetch;

/// One for each value of a digest's first byte. A single table would stop the ledger for tens of milliseconds each
/// time it grew.
const SHARDS: usize = 256;
/// No text hashes to it.
const EMPTY: KeyDigest = KeyDigest([0; 10]);

pub(super) struct Digests<V> {
    shards: Box<[Shard<V>; SHARDS]>,
}

struct Shard<V> {
    /// At most three quarters are in use.
    slots: Box<[(KeyDigest, V)]>,
    len: usize,
    /// Odd and random, so that nobody can choose keys that collide.
    factor: u64,
}

impl<V: Copy + Default> Digests<V> {
    pub fn with_room_for(keys: usize) -> Self {
        let factor = foldhash::fast::RandomState::default().hash_one(0) | 1;
        Self { shards: Box::new(std::array::from_fn(|_| Shard::new(keys / SHARDS * 3 / 2, factor))) }
    }

    fn shard(&self, digest: KeyDigest) -> &Shard<V> {
        &self.shards[usize::from(digest.0[0])]
    }

    pub fn prefetch(&self, digest: KeyDigest) {
        /// Most probes end within so many slots.
        const SLOTS: usize = 4;
        let shard = self.shard(digest);
        let home = shard.home(digest);
        prefetch(&shard.slots[home..shard.slots.len().min(home + SLOTS)]);
    }

    /// Shows `change` each item, some time after it has asked for that item's slots.
    pub fn each<T>(
        &mut self,
        mut items: impl Iterator<Item = (KeyDigest, T)>,
        change: impl Fn(&mut Self, KeyDigest, T),
    ) {
        let mut some = SmallVec::<[_; 32]>::new();
        loop {
            some.extend(items.by_ref().take(some.capacity()));
            if some.is_empty() {
                return;
            }
            some.iter().for_each(|&(digest, _)| self.prefetch(digest));
            some.drain(..).for_each(|(digest, item)| change(self, digest, item));
        }
    }

    pub fn get(&self, digest: KeyDigest) -> Option<V> {
        let shard = self.shard(digest);
        shard.find(digest).ok().map(|at| shard.slots[at].1)
    }

    /// With the default, if it is new.
    pub fn entry(&mut self, digest: KeyDigest) -> &mut V {
        let shard = &mut self.shards[usize::from(digest.0[0])];
        if 4 * (shard.len + 1) > 3 * shard.slots.len() {
            shard.resize();
        }
        let at = shard.find(digest).unwrap_or_else(|at| {
            (shard.slots[at], shard.len) = ((digest, V::default()), shard.len + 1);
            at
        });
        &mut shard.slots[at].1
    }

    pub fn remove_if(&mut self, digest: KeyDigest, is_meant: impl FnOnce(V) -> bool) {
        let shard = &mut self.shards[usize::from(digest.0[0])];
        if let Some(at) = shard.find(digest).ok().filter(|&at| is_meant(shard.slots[at].1)) {
            shard.remove(at);
        }
    }
}

impl<V: Copy + Default> Shard<V> {
    const LEAST_SLOTS: usize = 8;

    fn new(slots: usize, factor: u64) -> Self {
        Self { slots: vec![(EMPTY, V::default()); slots.max(Self::LEAST_SLOTS)].into(), len: 0, factor }
    }

    /// It grows with the hash, so a resize reads and writes in order.
    fn home(&self, digest: KeyDigest) -> usize {
        ((u128::from(digest.word().wrapping_mul(self.factor)) * self.slots.len() as u128) >> u64::BITS)
            as usize
    }

    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() { 0 } else { at + 1 }
    }

    /// Where it is, or else where it would go.
    #[inline]
    fn find(&self, digest: KeyDigest) -> Result<usize, usize> {
        let mut at = self.home(digest);
        loop {
            match self.slots[at].0 {
                found if found == EMPTY => return Err(at),
                found if found == digest => return Ok(at),
                _ => at = self.after(at),
            }
        }
    }

    /// To under half full.
    #[cold]
    fn resize(&mut self) {
        let old = std::mem::replace(self, Self::new(self.len * 9 / 4 + 2, self.factor));
        for &entry in old.slots.iter().filter(|(digest, _)| *digest != EMPTY) {
            let (Ok(at) | Err(at)) = self.find(entry.0);
            (self.slots[at], self.len) = (entry, self.len + 1);
        }
    }

    /// Moves back those that had to pass the slot, so that no mark of a removal is left.
    fn remove(&mut self, mut hole: usize) {
        let (mut at, slots) = (self.after(hole), self.slots.len());
        while self.slots[at].0 != EMPTY {
            let behind = |place: usize| if place <= at { at - place } else { at + slots - place };
            if behind(self.home(self.slots[at].0)) >= behind(hole) {
                (self.slots[hole], hole) = (self.slots[at], at);
            }
            at = self.after(at);
        }
        (self.slots[hole].0, self.len) = (EMPTY, self.len - 1);
        // The memory of a burst goes back.
        if self.len < slots / (2 * Self::LEAST_SLOTS) {
            self.resize();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_behaves_as_a_map_while_it_grows_and_shrinks() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut table, mut map) = (Digests::with_room_for(0), HashMap::new());
        let digests: Vec<_> = (0..600).map(|_| KeyDigest(rng.random())).collect();
        let digests: Vec<_> =
            digests.iter().map(|it| KeyDigest::cut_from(&[&[7], &it.0[..]].concat())).collect();
        for step in 0..40_000 {
            let digest = digests[rng.random_range(0..digests.len())];
            if rng.random_ratio(if step % 10_000 < 5000 { 90 } else { 1 }, 100) {
                *table.entry(digest) = step;
                map.insert(digest, step);
            } else {
                table.remove_if(digest, |_| true);
                map.remove(&digest);
            }
            if step % 100 == 0 {
                assert!(digests.iter().all(|it| table.get(*it) == map.get(it).copied()));
                let shard = table.shard(digest);
                assert!(shard.len == map.len() && shard.slots.len() < 16 * (map.len() + 1));
            }
        }
    }
}
