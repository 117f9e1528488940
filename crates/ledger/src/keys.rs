//! Request keys: those of live allocations, and those of the newest ended ones.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::Allocation;

/// One table of a million keys would stop the ledger for tens of milliseconds each time it grows.
const SHARDS: usize = 256;

/// Stands for a tenant and a key, in 16 bytes whatever their length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyDigest(u64, u64);

impl KeyDigest {
    pub(crate) fn new(tenant: &str, key: &str) -> Self {
        // No text holds the byte 0xff, so the two cannot run into each other.
        let hash = blake3::hash(&[tenant.as_bytes(), &[0xff], key.as_bytes()].concat());
        let (words, _) = hash.as_bytes().as_chunks::<8>();
        Self(u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1]))
    }

    fn shard(self) -> usize {
        self.0 as usize % SHARDS
    }
}

/// What a key was used for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyUse {
    pub number: u64,
    pub fingerprint: u64,
}

impl KeyUse {
    pub fn of(allocation: &Allocation) -> Option<(KeyDigest, Self)> {
        let used = Self { number: allocation.id.number, fingerprint: allocation.fingerprint };
        Some((allocation.key_digest?, used))
    }
}

pub(crate) struct Keys {
    shards: Vec<HashMap<KeyDigest, KeyUse>>,
    /// Oldest first.
    pub ended: imbl::Vector<(KeyDigest, KeyUse)>,
    keep: u64,
}

impl Keys {
    pub fn new(keep: u64) -> Self {
        Self { shards: vec![HashMap::default(); SHARDS], ended: imbl::Vector::new(), keep }
    }

    pub fn get(&self, digest: KeyDigest) -> Option<KeyUse> {
        self.shards[digest.shard()].get(&digest).copied()
    }

    pub fn insert(&mut self, digest: KeyDigest, used: KeyUse) {
        self.shards[digest.shard()].insert(digest, used);
    }

    /// Queues a known key to be forgotten.
    pub fn end(&mut self, digest: KeyDigest, used: KeyUse) {
        self.ended.push_back((digest, used));
        if self.ended.len() as u64 > self.keep
            && let Some((digest, used)) = self.ended.pop_front()
            && let std::collections::hash_map::Entry::Occupied(entry) = self.shards[digest.shard()].entry(digest)
            // History that was written under a smaller `keep` may have used the key again.
            && *entry.get() == used
        {
            entry.remove();
        }
    }
}
