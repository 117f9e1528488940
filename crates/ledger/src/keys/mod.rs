//! Request keys. One is known in full while its allocation lives and among the newest `ended` ones. After
//! that it is `recent` for as long as a client may retry, and then forgotten.

mod ended;
mod recent;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use allotment_resources::Name;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::ended::{EndedKeys, Queues};
pub(crate) use self::recent::Batch;
pub use self::recent::RETRY_WINDOW;
use self::recent::RecentKeys;
use crate::{Allocation, Time};

/// One table of a million keys would stop the ledger for tens of milliseconds each time it grows.
const SHARDS: usize = 256;

/// Stands for a tenant and a key, in 16 bytes whatever their length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct KeyDigest(u64, u64);

impl KeyDigest {
    pub(crate) fn new(tenant: &str, key: &str) -> Self {
        // No text holds the byte 0xff, so the two cannot run into each other.
        let mut text = SmallVec::<[u8; 128]>::from_slice(tenant.as_bytes());
        text.push(0xff);
        text.extend_from_slice(key.as_bytes());
        let hash = blake3::hash(&text);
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
        (!allocation.key.is_empty()).then(|| (KeyDigest::new(&allocation.tenant, &allocation.key), used))
    }
}

/// The keys of ended allocations, frozen for a snapshot.
#[derive(Debug, Clone, Default)]
pub(crate) struct StoredKeys {
    pub ended: Queues,
    pub recent: imbl::Vector<Arc<Batch>>,
}

pub(crate) struct Keys {
    /// Those that are known in full. `None` during a replay, which builds it once at its end: the misses of
    /// the insertions then overlap.
    table: Option<Vec<HashMap<KeyDigest, KeyUse>>>,
    ended: EndedKeys,
    recent: RecentKeys,
}

impl Keys {
    pub fn new(keep: u64) -> Self {
        let table = Some(vec![HashMap::default(); SHARDS]);
        Self { table, ended: EndedKeys::new(keep), recent: RecentKeys::default() }
    }

    pub fn stored(&self) -> StoredKeys {
        StoredKeys { ended: self.ended.queues().clone(), recent: self.recent.batches().clone() }
    }

    /// Their weight in a snapshot, where four recent keys take the room of one that is known in full.
    pub fn records(&self) -> usize {
        self.ended.len() + self.recent.len() / 4
    }

    pub fn hold_table(&mut self) {
        self.table = None;
        self.recent.hold_table();
    }

    /// Builds the tables anew, from the ended keys and the `live` allocations.
    pub fn catch_table_up<'a>(&mut self, live: impl Iterator<Item = &'a Allocation>) {
        // Apart from the hashing, so that the insertions' misses overlap.
        let live: Vec<_> = live.filter_map(KeyUse::of).collect();
        let room = (live.len() + self.ended.len()) / SHARDS;
        let empty = || HashMap::with_capacity_and_hasher(room, Default::default());
        self.table = Some(std::iter::repeat_with(empty).take(SHARDS).collect());
        let ended = self.ended.queues().clone();
        ended.values().flatten().chain(&live).for_each(|&(digest, used)| self.insert(digest, used));
        self.recent.catch_table_up();
    }

    pub fn admit(&mut self, allocation: &Allocation) {
        if let Some((digest, used)) = self.table.as_ref().and_then(|_| KeyUse::of(allocation)) {
            self.insert(digest, used);
        }
    }

    /// For an ended one in a snapshot.
    pub fn restore(&mut self, tenant: &Name, digest: KeyDigest, used: KeyUse, now: Time) {
        self.insert(digest, used);
        self.end(tenant, digest, used, now);
    }

    pub fn restore_recent(&mut self, batch: Arc<Batch>) {
        self.recent.restore(batch);
    }

    pub fn get(&self, digest: KeyDigest) -> Option<KeyUse> {
        self.table.as_ref()?[digest.shard()].get(&digest).copied()
    }

    pub fn is_recent(&self, digest: KeyDigest) -> bool {
        self.recent.contains(digest)
    }

    /// Whether a tenant may use a new key, if at most `most` can be recent. A key is never forgotten early, so
    /// new ones must wait: first those of the tenants that use most.
    pub fn has_room_for(&self, tenant: &Name, most: u64) -> bool {
        let recent = self.recent.len() as u64;
        recent < most / 4 * 3 || (recent < most && !self.ended.is_heavy(tenant))
    }

    /// Of two uses of a key, the later one stays.
    fn insert(&mut self, digest: KeyDigest, used: KeyUse) {
        let Some(table) = &mut self.table else { return };
        let shard = &mut table[digest.shard()];
        // Removals use up a table's room too, and it would then double though it holds no more than before.
        if shard.len() == shard.capacity() {
            let mut fresh =
                HashMap::with_capacity_and_hasher(shard.len() + shard.len() / 4, Default::default());
            fresh.extend(shard.drain());
            *shard = fresh;
        }
        let known = shard.entry(digest).or_insert(used);
        if known.number < used.number {
            *known = used;
        }
    }

    /// Queues a known key to be forgotten.
    pub fn end(&mut self, tenant: &Name, digest: KeyDigest, used: KeyUse, now: Time) {
        let Self { table, ended, recent } = self;
        ended.push(tenant, (digest, used), |(digest, used)| {
            recent.push(digest, now);
            if let Some(table) = table
                && let Entry::Occupied(entry) = table[digest.shard()].entry(digest)
                // History that was written under a smaller `keep` may have used the key again.
                && *entry.get() == used
            {
                entry.remove();
            }
        });
    }

    pub fn next_due(&self) -> Option<Time> {
        self.recent.next_due()
    }

    pub fn forget_due(&mut self, now: Time) {
        self.recent.forget_due(now);
    }
}
