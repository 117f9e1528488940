//! Request keys. One is known in full while its allocation lives and among the newest `ended` ones. After
//! that it is `recent` for as long as a client may retry, and then forgotten.

mod digests;
mod ended;
mod recent;

use std::sync::Arc;

use allotment_resources::Name;

use serde::{Deserialize, Serialize};

use self::digests::Digests;
use self::ended::{EndedKeys, Queues};
pub use self::recent::RETRY_WINDOW;
pub(crate) use self::recent::RecentBatch;
use self::recent::RecentKeys;
use crate::records::KeyDigest;
use crate::{Allocation, Time};

/// What a key was used for. Packed, since millions of them each lie beside a digest of ten bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    known: Digests<KeyUse>,
    /// Those that have yet to move from `known` to `recent_table`, which is quicker for many at once.
    evicted: Vec<(KeyDigest, KeyUse)>,
    ended: EndedKeys,
    recent: RecentKeys,
    recent_table: Digests<()>,
    /// A replay leaves the tables alone, and builds them once at its end.
    is_deferred: bool,
}

impl Keys {
    pub fn new(keep: u64) -> Self {
        Self {
            known: Digests::with_room_for(0),
            evicted: Vec::new(),
            ended: EndedKeys::new(keep),
            recent: RecentKeys::default(),
            recent_table: Digests::with_room_for(0),
            is_deferred: false,
        }
    }

    pub fn get(&self, digest: KeyDigest) -> Option<KeyUse> {
        self.known.get(digest)
    }

    pub fn is_recent(&self, digest: KeyDigest) -> bool {
        self.recent_table.get(digest).is_some()
    }

    pub fn prefetch(&self, digest: KeyDigest) {
        self.known.prefetch(digest);
        self.recent_table.prefetch(digest);
    }

    pub(super) fn prefetch_queues<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        self.ended.prefetch(tenants);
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
        if let Some((digest, used)) = KeyUse::of(allocation).filter(|_| !self.is_deferred) {
            *self.known.entry(digest) = used;
        }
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

    /// Moves the evicted keys, and forgets one batch of recent ones if one is due.
    pub(super) fn tidy(&mut self, now: Time) {
        if let Some(batch) = self.recent.pop_due(now) {
            self.recent_table.each(batch.digests().map(|it| (it, ())), |table, digest, ()| {
                table.remove_if(digest, |()| true)
            });
        }
        self.recent_table.each(self.evicted.iter().copied(), |table, digest, _| _ = table.entry(digest));
        // History that was written under a smaller `keep` may have used the key again.
        self.known.each(self.evicted.drain(..), |table, digest, used| {
            table.remove_if(digest, |known| known == used)
        });
    }

    pub(super) fn defer_tables(&mut self) {
        self.is_deferred = true;
    }

    /// From the ended keys and the `live` allocations, of which there are so `many`.
    pub(super) fn build_tables<'a>(&mut self, live: impl Iterator<Item = &'a Allocation>, many: usize) {
        self.known = Digests::with_room_for(many + self.ended.len());
        let all = self
            .ended
            .queues()
            .0
            .values()
            .flat_map(|(_, queue)| queue)
            .copied()
            .chain(live.filter_map(KeyUse::of));
        self.known.each(all, |table, digest, used| {
            // Of two uses of a key, the later one stays.
            let known = table.entry(digest);
            if known.number < used.number {
                *known = used;
            }
        });
        self.recent_table = Digests::with_room_for(self.recent.len());
        let recent = self.recent.batches().iter().flat_map(|batch| batch.digests()).map(|it| (it, ()));
        self.recent_table.each(recent, |table, digest, ()| _ = table.entry(digest));
        self.is_deferred = false;
    }
}
