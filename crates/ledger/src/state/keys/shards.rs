//! A table of digests in many parts. As one, it would stop the ledger for tens of milliseconds each time it grew.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::records::KeyDigest;

/// One for each value of a digest's first byte.
const SHARDS: usize = 256;

pub(super) struct Shards<V>(Box<[HashMap<KeyDigest, V>; SHARDS]>);

impl<V> Shards<V> {
    pub fn with_room_for(keys: usize) -> Self {
        Self(Box::new(std::array::from_fn(|_| {
            HashMap::with_capacity_and_hasher(keys / SHARDS, Default::default())
        })))
    }

    #[inline]
    pub fn get(&self, digest: KeyDigest) -> Option<&V> {
        self.0[usize::from(digest.0[0])].get(&digest)
    }

    #[inline]
    pub fn entry(&mut self, digest: KeyDigest) -> Entry<'_, KeyDigest, V> {
        let shard = &mut self.0[usize::from(digest.0[0])];
        // Removals use up a table's room too, and it would then double though it holds no more than before.
        if shard.len() == shard.capacity() {
            let mut fresh =
                HashMap::with_capacity_and_hasher(shard.len() + shard.len() / 4, Default::default());
            fresh.extend(shard.drain());
            *shard = fresh;
        }
        shard.entry(digest)
    }

    #[inline]
    pub fn remove(&mut self, digest: KeyDigest) {
        let shard = &mut self.0[usize::from(digest.0[0])];
        shard.remove(&digest);
        // The memory of a burst goes back.
        if shard.len() < shard.capacity() / 8 {
            shard.shrink_to_fit();
        }
    }
}
