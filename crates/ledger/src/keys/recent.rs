//! Keys that have just left the newest ended ones. Under load that takes only seconds, while a client may
//! still be retrying, so a short digest of each is kept for a while longer.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{KeyDigest, SHARDS};
use crate::Time;

/// Clients retry for 30 s. The rest is for a last try that is still on its way.
pub const RETRY_WINDOW: Duration = Duration::from_secs(40);
/// Keys are forgotten a batch at a time, which takes a fraction of a millisecond.
const BATCH_KEYS: usize = 2048;

/// With 80 bits, a new key is mistaken for one of these once in millennia at the peak rate.
const BYTES: usize = 10;
type ShortDigest = [u8; BYTES];

fn shorten(KeyDigest(low, high): KeyDigest) -> ShortDigest {
    *(u128::from(high) << 64 | u128::from(low)).to_le_bytes().first_chunk().expect("it is shorter")
}

fn shard(digest: &ShortDigest) -> usize {
    usize::from(digest[0]) % SHARDS
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Batch {
    forget_at: Time,
    #[serde(with = "serde_bytes")]
    digests: Vec<u8>,
}

impl Batch {
    fn digests(&self) -> &[ShortDigest] {
        self.digests.as_chunks().0
    }
}

pub(super) struct RecentKeys {
    /// Oldest first.
    batches: imbl::Vector<Arc<Batch>>,
    len: usize,
    /// `None` during a replay, which builds it once at its end.
    table: Option<Vec<HashSet<ShortDigest>>>,
}

impl Default for RecentKeys {
    fn default() -> Self {
        Self { batches: imbl::Vector::new(), len: 0, table: Some(vec![HashSet::default(); SHARDS]) }
    }
}

impl RecentKeys {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn batches(&self) -> &imbl::Vector<Arc<Batch>> {
        &self.batches
    }

    pub fn contains(&self, digest: KeyDigest) -> bool {
        let digest = shorten(digest);
        self.len > 0 && self.table.as_ref().is_some_and(|table| table[shard(&digest)].contains(&digest))
    }

    pub fn push(&mut self, digest: KeyDigest, now: Time) {
        // Whole seconds, so that a trickle of keys shares batches.
        let forget_at = Time((now + RETRY_WINDOW).0.next_multiple_of(1000));
        let is_open = |last: &Arc<Batch>| last.forget_at == forget_at && last.digests().len() < BATCH_KEYS;
        if !self.batches.back().is_some_and(is_open) {
            // A replay has no ticks.
            self.forget_due(now);
            self.batches.push_back(Arc::new(Batch { forget_at, digests: Vec::new() }));
        }
        let digest = shorten(digest);
        Arc::make_mut(self.batches.back_mut().expect("one is open")).digests.extend(digest);
        self.len += 1;
        self.index(&[digest]);
    }

    pub fn restore(&mut self, batch: Arc<Batch>) {
        self.len += batch.digests().len();
        self.index(batch.digests());
        self.batches.push_back(batch);
    }

    fn index(&mut self, digests: &[ShortDigest]) {
        let Some(table) = &mut self.table else { return };
        for digest in digests {
            table[shard(digest)].insert(*digest);
        }
    }

    pub fn next_due(&self) -> Option<Time> {
        self.batches.front().map(|batch| batch.forget_at)
    }

    /// Forgets one batch at most.
    pub fn forget_due(&mut self, now: Time) {
        if self.next_due().is_none_or(|due| due > now) {
            return;
        }
        let batch = self.batches.pop_front().expect("one is due");
        self.len -= batch.digests().len();
        let Some(table) = &mut self.table else { return };
        for digest in batch.digests() {
            let shard = &mut table[shard(digest)];
            shard.remove(digest);
            // The memory of a burst goes back.
            if shard.len() < shard.capacity() / 8 {
                shard.shrink_to_fit();
            }
        }
    }

    pub fn hold_table(&mut self) {
        self.table = None;
    }

    pub fn catch_table_up(&mut self) {
        let empty = || HashSet::with_capacity_and_hasher(self.len / SHARDS, Default::default());
        self.table = Some(std::iter::repeat_with(empty).take(SHARDS).collect());
        self.batches.clone().iter().for_each(|batch| self.index(batch.digests()));
    }
}
