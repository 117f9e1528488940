//! Request keys. One is known in full while its allocation lives and among the newest `ended` ones. After
//! that it is `recent` for as long as a client may retry, and then forgotten.
//!
//! Every probe of these tables misses the cache. So their changes are gathered and made in short loops, in
//! which the misses overlap.

mod ended;
mod recent;
mod shards;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use allotment_resources::Name;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use self::ended::{EndedKeys, Queues};
pub use self::recent::RETRY_WINDOW;
pub(crate) use self::recent::RecentBatch;
use self::recent::RecentKeys;
use self::shards::Shards;
use crate::records::KeyDigest;
use crate::{Allocation, Time};

/// What a key was used for. Packed, since millions of them each lie beside a digest of ten bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(2))]
pub(crate) struct KeyUse {
    pub number: u64,
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
}

impl KeyUse {
    pub fn of(allocation: &Allocation) -> Option<(KeyDigest, Self)> {
        let used = Self { number: allocation.id.number, fingerprint: allocation.key.fingerprint };
        Some((allocation.key.digest()?, used))
    }
}

/// The keys of ended allocations, frozen for a snapshot.
#[derive(Debug, Clone, Default)]
pub(crate) struct StoredKeys {
    pub ended: Queues,
    pub recent: imbl::Vector<Arc<RecentBatch>>,
}

pub(crate) struct Keys {
    known: Shards<KeyUse>,
    /// Those that have yet to enter `known`, and to leave it.
    new: HashMap<KeyDigest, KeyUse>,
    evicted: Vec<(KeyDigest, KeyUse)>,
    ended: EndedKeys,
    recent: RecentKeys,
    recent_table: Shards<()>,
    /// A replay leaves the tables alone, and builds them once at its end.
    is_deferred: bool,
}

impl Keys {
    pub fn new(keep: u64) -> Self {
        Self {
            known: Shards::with_room_for(0),
            new: HashMap::default(),
            evicted: Vec::new(),
            ended: EndedKeys::new(keep),
            recent: RecentKeys::default(),
            recent_table: Shards::with_room_for(0),
            is_deferred: false,
        }
    }

    pub fn get(&self, digest: KeyDigest) -> Option<KeyUse> {
        self.new.get(&digest).or_else(|| self.known.get(digest)).copied()
    }

    pub fn is_recent(&self, digest: KeyDigest) -> bool {
        self.recent_table.get(digest).is_some()
    }

    /// Counting them brings what a lookup of each needs into the cache.
    pub fn count_known(&self, digests: &[KeyDigest]) -> usize {
        digests.iter().filter(|&&it| self.known.get(it).is_some()).count()
            + digests.iter().filter(|&&it| self.is_recent(it)).count()
    }

    /// Whether a tenant may use a new key, if at most `most` can be recent. A key is never forgotten early, so
    /// new ones must wait: first those of the tenants that use most.
    pub fn has_room_for(&self, tenant: &Name, most: u64) -> bool {
        let recent = self.recent.len() as u64;
        recent < most / 4 * 3 || (recent < most && !self.ended.is_heavy(tenant))
    }

    pub fn next_due(&self) -> Option<Time> {
        self.recent.next_due()
    }

    pub(super) fn stored(&self) -> StoredKeys {
        StoredKeys { ended: self.ended.queues().clone(), recent: self.recent.batches().clone() }
    }

    /// Their weight in a snapshot, where four recent keys take the room of one that is known in full.
    pub(super) fn records(&self) -> usize {
        self.ended.len() + self.recent.len() / 4
    }

    pub(super) fn admit(&mut self, allocation: &Allocation) {
        self.new.extend(KeyUse::of(allocation).filter(|_| !self.is_deferred));
    }

    pub(super) fn end(&mut self, allocation: &Allocation, now: Time) {
        if let Some(entry) = KeyUse::of(allocation) {
            self.push_ended(&allocation.tenant, entry, now);
        }
    }

    pub(super) fn push_ended(&mut self, tenant: &Name, entry: (KeyDigest, KeyUse), now: Time) {
        self.ended.push(tenant, entry, |evicted| {
            self.recent.push(evicted.0, now);
            self.evicted.extend((!self.is_deferred).then_some(evicted));
        });
        // A replay has no ticks.
        while self.is_deferred && self.recent.pop_due(now).is_some() {}
    }

    pub(super) fn restore_recent(&mut self, batch: Arc<RecentBatch>) {
        self.recent.restore(batch);
    }

    /// Makes the gathered changes, and forgets one batch of recent keys if one is due.
    pub(super) fn tidy(&mut self, now: Time) {
        self.new.drain().for_each(|(digest, used)| _ = self.known.entry(digest).insert_entry(used));
        for digest in self.recent.pop_due(now).iter().flat_map(|batch| batch.digests()) {
            self.recent_table.remove(digest);
        }
        self.evicted.iter().for_each(|&(digest, _)| _ = self.recent_table.entry(digest).or_default());
        for (digest, used) in self.evicted.drain(..) {
            // History that was written under a smaller `keep` may have used the key again.
            if let Entry::Occupied(entry) = self.known.entry(digest)
                && *entry.get() == used
            {
                entry.remove();
            }
        }
    }

    pub(super) fn defer_tables(&mut self) {
        self.is_deferred = true;
    }

    /// From the ended keys and the `live` allocations.
    pub(super) fn build_tables<'a>(&mut self, live: impl Iterator<Item = &'a Allocation>) {
        let live: Vec<_> = live.filter_map(KeyUse::of).collect();
        self.known = Shards::with_room_for(live.len() + self.ended.len());
        for &(digest, used) in self.ended.queues().values().flatten().chain(&live) {
            // Of two uses of a key, the later one stays.
            let known = self.known.entry(digest).or_insert(used);
            if known.number < used.number {
                *known = used;
            }
        }
        self.recent_table = Shards::with_room_for(self.recent.len());
        let recent = self.recent.batches().iter().flat_map(|batch| batch.digests());
        recent.for_each(|digest| _ = self.recent_table.entry(digest).or_default());
        self.is_deferred = false;
    }
}
