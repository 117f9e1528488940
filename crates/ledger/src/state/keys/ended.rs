//! The keys of the newest ended allocations, in a queue for each tenant. They share one limit, and the
//! longest queue, or one nearly as long, gives way, so one tenant's load cannot push out the keys of a quieter one.

use std::collections::{BTreeMap, BTreeSet};

use allotment_resources::Name;

use foldhash::HashMap;

use super::KeyUse;
use super::places::{Place, Stage};
use crate::records::KeyDigest;
use crate::state::Table;
use crate::state::prefetch::{MANY_TENANTS, prefetch};

/// A queue takes two kilobytes however short it is. Past this many, the shortest is dropped.
const MAX_QUEUES: usize = 16_384;

pub(crate) type Entry = (KeyDigest, KeyUse);

#[derive(Debug, Clone)]
pub(crate) struct Queue {
    pub tenant: Name,
    /// Oldest first.
    pub entries: imbl::Vector<Entry>,
    /// How many have left it.
    first: u64,
}

impl Queue {
    fn place(&self, at: usize) -> Place {
        Place::new(Stage::Ended, self.first + at as u64)
    }

    fn push(&mut self, entry: Entry, moved: &mut impl FnMut(KeyDigest, Place, bool)) {
        moved(entry.0, self.place(self.entries.len()), false);
        self.entries.push_back(entry);
    }

    fn pop(&mut self, moved: &mut impl FnMut(KeyDigest, Place, bool)) {
        moved(self.entries.pop_front().expect("none is empty").0, self.place(0), true);
        self.first += 1;
    }
}

/// None is empty.
#[derive(Debug, Clone, Default)]
pub(crate) struct Queues(pub Table<Queue>);

/// In whatever order the tenants came.
impl PartialEq for Queues {
    fn eq(&self, other: &Self) -> bool {
        let by_tenant = |queues: &Self| {
            BTreeMap::from_iter(queues.0.values().map(|it| (it.tenant.clone(), it.entries.clone())))
        };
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
        let own = self.ids.get(tenant).map_or(0, |&id| self.queues.0[id].entries.len());
        own >= self.by_length.last().map_or(0, |(most, _)| most / 2)
    }

    pub fn prefetch<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        if self.ids.len() > MANY_TENANTS {
            let ids: Vec<_> = tenants.filter_map(|tenant| self.ids.get(tenant).copied()).collect();
            let queues: Vec<_> = self.queues.0.get_many(&ids).collect();
            queues.iter().filter_map(|queue| queue.entries.back()).for_each(prefetch);
        }
    }

    pub fn get(&self, tenant: &Name, place: Place, digest: KeyDigest) -> Option<KeyUse> {
        let queue = &self.queues.0[*self.ids.get(tenant)?];
        let &(its, used) = queue.entries.get(place.after(Stage::Ended, queue.first)? as usize)?;
        (its == digest).then_some(used)
    }

    pub fn places(&self) -> impl Iterator<Item = (KeyDigest, Place)> {
        let queues = self.queues.0.values();
        queues
            .flat_map(|queue| queue.entries.iter().enumerate().map(|(at, entry)| (entry.0, queue.place(at))))
    }

    /// Tells `moved` where the key goes, and then, with `true`, where each was that leaves to make room.
    pub fn push(&mut self, tenant: &Name, entry: Entry, mut moved: impl FnMut(KeyDigest, Place, bool)) {
        let (most, id) = (self.by_length.last().map_or(0, |(most, _)| *most), self.ids.get(tenant).copied());
        // The steady state of a busy tenant, in which no length changes.
        if self.len == self.keep
            && let Some(queue) = id.and_then(|id| self.queues.0.get_mut(id))
            && rough(queue.entries.len()) == most
        {
            queue.push(entry, &mut moved);
            return queue.pop(&mut moved);
        }
        let id = id.unwrap_or_else(|| {
            if self.ids.len() == MAX_QUEUES {
                let &(_, shortest) = self.by_length.first().expect("there are queues");
                self.change(shortest, |queue| (0..queue.entries.len()).for_each(|_| queue.pop(&mut moved)));
            }
            self.next_id += 1;
            self.ids.insert(tenant.clone(), self.next_id);
            self.queues.0.insert(
                self.next_id,
                Queue { tenant: tenant.clone(), entries: imbl::Vector::new(), first: 0 },
            );
            self.next_id
        });
        self.change(id, |queue| queue.push(entry, &mut moved));
        if self.len > self.keep {
            let &(_, longest) = self.by_length.last().expect("one was just added");
            self.change(longest, |queue| queue.pop(&mut moved));
        }
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Queue)) {
        let queue = self.queues.0.get_mut(id).expect("an id goes with its queue");
        let before = queue.entries.len();
        change(queue);
        let after = queue.entries.len();
        self.len = self.len + after - before;
        if rough(before) != rough(after) {
            self.by_length.remove(&(rough(before), id));
            self.by_length.extend((after > 0).then_some((rough(after), id)));
        }
        if after == 0 {
            self.ids.remove(&queue.tenant);
            self.queues.0.remove(id);
        }
    }
}
