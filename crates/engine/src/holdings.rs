//! The committed allocations that each node's agent answers for, kept beside the ledger so that an
//! unchanged heartbeat can be told of them without a turn.

use std::collections::BTreeMap;
use std::sync::Arc;

use allotment_ledger::{Allocation, AllocationChange, Change, Event, View};
use allotment_resources::Name;
use dashmap::DashMap;

#[derive(Default)]
pub struct Holdings(DashMap<Name, BTreeMap<u64, Arc<Allocation>>>);

impl Holdings {
    pub(crate) fn reset(&self, view: &View) {
        self.0.clear();
        view.followed_allocations().for_each(|allocation| self.insert(allocation));
    }

    pub(crate) fn follow(&self, events: &[Event]) {
        for event in events {
            match &event.change {
                Change::Allocation(AllocationChange::Granted, allocation) => self.insert(allocation),
                Change::Allocation(AllocationChange::Ended(_), allocation) => self.remove(allocation),
                _ => {}
            }
        }
    }

    fn insert(&self, allocation: &Arc<Allocation>) {
        if let Some(holder) = &allocation.holder {
            self.0.entry(holder.node.clone()).or_default().insert(allocation.id.number, allocation.clone());
        }
    }

    fn remove(&self, allocation: &Allocation) {
        if let Some(holder) = &allocation.holder {
            self.0.remove_if_mut(&holder.node, |_, held| {
                held.remove(&allocation.id.number);
                held.is_empty()
            });
        }
    }

    /// The oldest `most` of a node's, as they were granted.
    pub fn of(&self, node: &str, most: usize) -> Vec<Arc<Allocation>> {
        self.0.get(node).map_or_else(Vec::new, |held| held.values().take(most).cloned().collect())
    }
}
