//! The keys of the newest ended allocations, in a queue for each tenant. They share one limit, and the
//! longest queue, or one nearly as long, gives way, so one tenant's load cannot push out the keys of a quieter one.

use std::collections::{BTreeMap, BTreeSet};

use allotment_resources::Name;

use foldhash::HashMap;

use super::KeyUse;
use crate::records::KeyDigest;
use crate::state::Table;
use crate::state::prefetch::{MANY_TENANTS, prefetch};

/// A queue takes two kilobytes however short it is. Past this many, the shortest is dropped.
const MAX_QUEUES: usize = 16_384;

pub(crate) type Entry = (KeyDigest, KeyUse);

/// Each tenant's, oldest first. None is empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct Queues(pub Table<(Name, imbl::Vector<Entry>)>);

/// In whatever order the tenants came.
impl PartialEq for Queues {
    fn eq(&self, other: &Self) -> bool {
        let by_tenant = |queues: &Self| queues.0.values().cloned().collect::<BTreeMap<_, _>>();
        by_tenant(self) == by_tenant(other)
    }
}

#[derive(Default)]
pub(super) struct EndedKeys {
    queues: Queues,
    ids: HashMap<Name, u64>,
    next_id: u64,
    /// The ids by their [`rough`] lengths, so that most changes leave it alone. A snapshot keeps the order of the ids,
    /// so a replay settles ties in the same way.
    by_length: BTreeSet<(usize, u64)>,
    len: usize,
    keep: usize,
}

/// The length, with only its first four bits.
fn rough(length: usize) -> usize {
    length & usize::MAX << length.max(1).ilog2().saturating_sub(3)
}

impl EndedKeys {
    pub fn new(keep: u64) -> Self {
        Self { keep: keep.try_into().unwrap_or(usize::MAX), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Whether the tenant has at least half as many as the one that has most.
    pub fn is_heavy(&self, tenant: &Name) -> bool {
        let own = self.ids.get(tenant).map_or(0, |&id| self.queues.0[id].1.len());
        own >= self.by_length.last().map_or(0, |(most, _)| most / 2)
    }

    pub fn prefetch<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        if self.ids.len() > MANY_TENANTS {
            let ids: Vec<_> = tenants.filter_map(|tenant| self.ids.get(tenant).copied()).collect();
            let queues: Vec<_> = self.queues.0.get_many(&ids).collect();
            queues.iter().filter_map(|(_, queue)| queue.back()).for_each(prefetch);
        }
    }

    /// Hands `evicted` each key that leaves to make room.
    pub fn push(&mut self, tenant: &Name, entry: Entry, mut evicted: impl FnMut(Entry)) {
        let (most, id) = (self.by_length.last().map_or(0, |(most, _)| *most), self.ids.get(tenant).copied());
        // The steady state of a busy tenant, in which no length changes.
        if self.len == self.keep
            && let Some((_, queue)) = id.and_then(|id| self.queues.0.get_mut(id))
            && rough(queue.len()) == most
        {
            queue.push_back(entry);
            return queue.pop_front().into_iter().for_each(evicted);
        }
        let id = id.unwrap_or_else(|| {
            if self.ids.len() == MAX_QUEUES {
                let &(_, shortest) = self.by_length.first().expect("there are queues");
                self.change(shortest, |queue| std::mem::take(queue).into_iter().for_each(&mut evicted));
            }
            self.next_id += 1;
            self.ids.insert(tenant.clone(), self.next_id);
            self.queues.0.insert(self.next_id, (tenant.clone(), imbl::Vector::new()));
            self.next_id
        });
        self.change(id, |queue| queue.push_back(entry));
        if self.len > self.keep {
            let &(_, longest) = self.by_length.last().expect("one was just added");
            self.change(longest, |queue| queue.pop_front().into_iter().for_each(evicted));
        }
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut imbl::Vector<Entry>)) {
        let (tenant, queue) = self.queues.0.get_mut(id).expect("an id goes with its queue");
        let before = queue.len();
        change(queue);
        let after = queue.len();
        self.len = self.len + after - before;
        if rough(before) != rough(after) {
            self.by_length.remove(&(rough(before), id));
            self.by_length.extend((after > 0).then_some((rough(after), id)));
        }
        if after == 0 {
            self.ids.remove(tenant);
            self.queues.0.remove(id);
        }
    }
}
