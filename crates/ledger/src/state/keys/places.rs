//! Where to look for each key: a hash table of one word to a key, whose probes can be prefetched.
//!
//! Each probe misses the cache. A library's table hides where it will look, and then looks in two places. With this
//! one, which probes linearly, the keys of a grant cost a third as much. It keeps only a part of each digest, so it may
//! also give places of other keys.

use std::hash::BuildHasher;

use smallvec::SmallVec;

use crate::records::KeyDigest;
use crate::state::prefetch;

/// One for each value of a digest's first byte. A single table would stop the ledger for tens of milliseconds each
/// time it grew.
const SHARDS: usize = 256;
/// The low bits of a slot. The others are a part of the digest's hash.
const PLACE_BITS: u32 = 40;
const EMPTY: u64 = 0;

/// A [`Stage`], and the low bits of a position there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Place(u64);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// The position is the allocation's number.
    Live = 1,
    /// It counts the keys that have joined the tenant's queue.
    Ended,
    /// It counts the batches.
    Recent,
}

impl Place {
    const POSITIONS: u64 = 1 << (PLACE_BITS - 2);

    pub fn new(stage: Stage, position: u64) -> Self {
        Self(stage as u64 * Self::POSITIONS + position % Self::POSITIONS)
    }

    /// If it is in that stage: how far after `position` the next one lies that it may stand for.
    pub fn after(self, stage: Stage, position: u64) -> Option<u64> {
        (self.0 / Self::POSITIONS == stage as u64).then(|| self.0.wrapping_sub(position) % Self::POSITIONS)
    }
}

pub(super) struct Places {
    shards: Box<[Shard; SHARDS]>,
    /// Odd and random, so that nobody can choose keys that collide.
    factor: u64,
}

struct Shard {
    /// At most four fifths are in use.
    slots: Box<[u64]>,
    len: usize,
}

impl Places {
    pub fn with_room_for(keys: usize) -> Self {
        let factor = foldhash::fast::RandomState::default().hash_one(0) | 1;
        Self { shards: Box::new(std::array::from_fn(|_| Shard::new(keys / SHARDS * 3 / 2))), factor }
    }

    /// Its shard, and its slot less the place.
    fn hash(&self, digest: KeyDigest) -> (usize, u64) {
        (digest.0[0].into(), digest.word().wrapping_mul(self.factor) >> PLACE_BITS << PLACE_BITS)
    }

    pub fn prefetch(&self, digest: KeyDigest) {
        /// Most probes end within so many slots.
        const SLOTS: usize = 8;
        let (shard, tag) = self.hash(digest);
        let (slots, home) = (&self.shards[shard].slots, self.shards[shard].home(tag));
        prefetch(&slots[home..slots.len().min(home + SLOTS)]);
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

    #[inline]
    pub fn of(&self, digest: KeyDigest) -> impl Iterator<Item = Place> {
        let (shard, tag) = self.hash(digest);
        let shard = &self.shards[shard];
        let probed = std::iter::successors(Some(shard.home(tag)), |&at| Some(shard.after(at)));
        let slots = probed.map(|at| shard.slots[at]).take_while(|&slot| slot != EMPTY);
        slots.map(move |slot| slot ^ tag).filter(|rest| rest >> PLACE_BITS == 0).map(Place)
    }

    pub fn insert(&mut self, digest: KeyDigest, place: Place) {
        let (shard, tag) = self.hash(digest);
        let shard = &mut self.shards[shard];
        if 5 * (shard.len + 1) > 4 * shard.slots.len() {
            shard.resize();
        }
        shard.insert(tag | place.0);
    }

    /// Without `to`, it removes it.
    pub fn shift(&mut self, digest: KeyDigest, from: Place, to: Option<Place>) {
        let (shard, tag) = self.hash(digest);
        let shard = &mut self.shards[shard];
        let at = shard.find(tag, tag | from.0);
        assert_ne!(shard.slots[at], EMPTY, "each key has its place");
        match to {
            Some(to) => shard.slots[at] = tag | to.0,
            None => shard.remove(at),
        }
    }
}

impl Shard {
    const LEAST_SLOTS: usize = 8;

    fn new(slots: usize) -> Self {
        Self { slots: vec![EMPTY; slots.max(Self::LEAST_SLOTS)].into(), len: 0 }
    }

    /// It grows with the hash, so a resize reads and writes in order.
    fn home(&self, slot: u64) -> usize {
        (((slot >> PLACE_BITS) * self.slots.len() as u64) >> (u64::BITS - PLACE_BITS)) as usize
    }

    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() { 0 } else { at + 1 }
    }

    /// The first slot from the home of `tag` that is `wanted` or empty.
    #[inline]
    fn find(&self, tag: u64, wanted: u64) -> usize {
        let mut at = self.home(tag);
        while ![wanted, EMPTY].contains(&self.slots[at]) {
            at = self.after(at);
        }
        at
    }

    fn insert(&mut self, slot: u64) {
        self.slots[self.find(slot, EMPTY)] = slot;
        self.len += 1;
    }

    /// To half full.
    #[cold]
    fn resize(&mut self) {
        let old = std::mem::replace(self, Self::new(2 * self.len + 2));
        old.slots.iter().filter(|&&slot| slot != EMPTY).for_each(|&slot| self.insert(slot));
    }

    /// Moves back those that had to pass the slot, so that no mark of a removal is left.
    fn remove(&mut self, mut hole: usize) {
        let (mut at, slots) = (self.after(hole), self.slots.len());
        while self.slots[at] != EMPTY {
            let behind = |place: usize| if place <= at { at - place } else { at + slots - place };
            if behind(self.home(self.slots[at])) >= behind(hole) {
                (self.slots[hole], hole) = (self.slots[at], at);
            }
            at = self.after(at);
        }
        (self.slots[hole], self.len) = (EMPTY, self.len - 1);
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
    fn it_gives_each_keys_place_while_it_grows_and_shrinks() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut table, mut map) = (Places { factor: 1, ..Places::with_room_for(0) }, HashMap::new());
        // One shard, in which three keys share each tag.
        let digests: Vec<_> =
            (0..600).map(|n| KeyDigest([7, 0, (n % 3) as u8, 0, 0, 0, 0, 0, 0, (n / 3) as u8])).collect();
        for step in 0..40_000 {
            let digest = digests[rng.random_range(0..digests.len())];
            let stays = rng.random_ratio(if step % 10_000 < 5000 { 90 } else { 1 }, 100);
            let to = stays.then(|| Place::new(Stage::Live, step));
            match map.remove(&digest) {
                Some(from) => table.shift(digest, from, to),
                None => to.into_iter().for_each(|to| table.insert(digest, to)),
            }
            map.extend(to.map(|to| (digest, to)));
            if step % 500 == 0 {
                assert!(map.iter().all(|(digest, place)| table.of(*digest).any(|it| it == *place)));
                let shard = &table.shards[7];
                assert!(shard.len == map.len() && shard.slots.len() < 16 * (map.len() + 1));
            }
        }
    }
}
