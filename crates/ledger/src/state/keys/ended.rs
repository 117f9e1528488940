//! The keys of the newest ended allocations, in a queue for each tenant. They share one limit, and the
//! longest queue gives way, so one tenant's load cannot push out the keys of a quieter one.

use std::collections::BTreeSet;

use allotment_resources::Name;

use super::KeyUse;
use crate::records::KeyDigest;

/// A queue takes two kilobytes however short it is. Past this many, the shortest is dropped.
const MAX_QUEUES: usize = 16_384;

pub(crate) type Entry = (KeyDigest, KeyUse);
/// By tenant, oldest first. None is empty.
pub(crate) type Queues = imbl::OrdMap<Name, imbl::Vector<Entry>>;

pub(super) struct EndedKeys {
    queues: Queues,
    by_length: BTreeSet<(usize, Name)>,
    len: usize,
    keep: usize,
}

impl EndedKeys {
    pub fn new(keep: u64) -> Self {
        let keep = keep.try_into().unwrap_or(usize::MAX);
        Self { queues: Queues::new(), by_length: BTreeSet::new(), len: 0, keep }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Whether the tenant has at least half as many as the one that has most.
    pub fn is_heavy(&self, tenant: &Name) -> bool {
        let own = self.queues.get(tenant).map_or(0, imbl::Vector::len);
        own >= self.by_length.last().map_or(0, |(most, _)| most / 2)
    }

    /// Hands `evicted` each key that leaves to make room.
    pub fn push(&mut self, tenant: &Name, entry: Entry, mut evicted: impl FnMut(Entry)) {
        let most = self.by_length.last().map_or(0, |(most, _)| *most);
        // The steady state of a busy tenant, in which no length changes.
        if self.len == self.keep
            && let Some(queue) = self.queues.get_mut(tenant).filter(|queue| queue.len() == most)
        {
            queue.push_back(entry);
            return queue.pop_front().into_iter().for_each(evicted);
        }
        if self.queues.len() == MAX_QUEUES && !self.queues.contains_key(tenant) {
            let (_, shortest) = self.by_length.first().cloned().expect("there are queues");
            self.change(&shortest, |queue| std::mem::take(queue).into_iter().for_each(&mut evicted));
        }
        self.change(tenant, |queue| queue.push_back(entry));
        if self.len > self.keep {
            let (_, longest) = self.by_length.last().cloned().expect("one was just added");
            self.change(&longest, |queue| queue.pop_front().into_iter().for_each(evicted));
        }
    }

    fn change(&mut self, tenant: &Name, change: impl FnOnce(&mut imbl::Vector<Entry>)) {
        let queue = self.queues.entry(tenant.clone()).or_default();
        let before = queue.len();
        change(queue);
        let after = queue.len();
        self.len = self.len + after - before;
        self.by_length.remove(&(before, tenant.clone()));
        if after == 0 {
            self.queues.remove(tenant);
        } else {
            self.by_length.insert((after, tenant.clone()));
        }
    }
}
