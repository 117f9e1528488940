//! Keys that have just left the newest ended ones. Under load that takes only seconds, while a client may
//! still be retrying, so the digest of each is kept for a while longer.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::places::{Place, Stage};
use crate::Time;
use crate::records::KeyDigest;

/// Clients retry for 30 s. The rest is for a last try that is still on its way.
pub const RETRY_WINDOW: Duration = Duration::from_secs(40);
/// Keys are forgotten a batch at a time, which takes a fraction of a millisecond.
const BATCH_KEYS: usize = 2048;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RecentBatch {
    forget_at: Time,
    #[serde(with = "serde_bytes")]
    digests: Vec<u8>,
}

impl RecentBatch {
    pub fn digests(&self) -> impl ExactSizeIterator<Item = KeyDigest> {
        self.digests.as_chunks().0.iter().copied().map(KeyDigest)
    }
}

#[derive(Default)]
pub(super) struct RecentKeys {
    /// Oldest first.
    batches: imbl::Vector<Arc<RecentBatch>>,
    /// How many batches have been forgotten.
    first: u64,
    len: usize,
}

impl RecentKeys {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn batches(&self) -> &imbl::Vector<Arc<RecentBatch>> {
        &self.batches
    }

    pub fn has(&self, place: Place, digest: KeyDigest) -> bool {
        let batch = place.after(Stage::Recent, self.first).and_then(|at| self.batches.get(at as usize));
        batch.is_some_and(|batch| batch.digests().any(|its| its == digest))
    }

    pub fn places(&self) -> impl Iterator<Item = (KeyDigest, Place)> {
        let places = (self.first..).map(|at| Place::new(Stage::Recent, at));
        self.batches.iter().zip(places).flat_map(|(batch, place)| batch.digests().map(move |it| (it, place)))
    }

    pub fn push(&mut self, digest: KeyDigest, now: Time) -> Place {
        // Whole seconds, so that a trickle of keys shares batches.
        let forget_at = Time((now + RETRY_WINDOW).0.next_multiple_of(1000));
        let is_open =
            |last: &Arc<RecentBatch>| last.forget_at == forget_at && last.digests().len() < BATCH_KEYS;
        if !self.batches.back().is_some_and(is_open) {
            self.batches.push_back(Arc::new(RecentBatch { forget_at, digests: Vec::new() }));
        }
        Arc::make_mut(self.batches.back_mut().expect("one is open")).digests.extend_from_slice(&digest.0);
        self.len += 1;
        Place::new(Stage::Recent, self.first + self.batches.len() as u64 - 1)
    }

    pub fn restore(&mut self, batch: Arc<RecentBatch>) {
        self.len += batch.digests().len();
        self.batches.push_back(batch);
    }

    pub fn next_due(&self) -> Option<Time> {
        self.batches.front().map(|batch| batch.forget_at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<(Place, Arc<RecentBatch>)> {
        self.next_due().filter(|&due| due <= now)?;
        let (place, batch) = (Place::new(Stage::Recent, self.first), self.batches.pop_front()?);
        (self.first, self.len) = (self.first + 1, self.len - batch.digests().len());
        Some((place, batch))
    }
}
