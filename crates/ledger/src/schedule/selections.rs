//! The nodes that selectors' long lists of values match, so that each search need not look every value up.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use allotment_resources::Name;
use fixedbitset::FixedBitSet;

use crate::Node;
use crate::records::NodeId;

/// A debug build keeps short lists too, so that tests meet them.
const LEAST_VALUES: usize = if cfg!(debug_assertions) { 2 } else { 64 };
/// Four for each part of the largest set. The oldest goes first.
const MAX_LISTS: usize = 64;

struct Selection {
    label: Name,
    values: Arc<[Name]>,
    nodes: FixedBitSet,
}

#[derive(Default)]
pub(crate) struct Selections(RefCell<VecDeque<Selection>>);

impl Selections {
    /// The nodes whose `label` has one of `values`, which `find` works out. `None` for a short list.
    pub fn of(
        &self,
        label: &Name,
        values: &Arc<[Name]>,
        find: impl FnOnce() -> FixedBitSet,
    ) -> Option<FixedBitSet> {
        if values.len() < LEAST_VALUES {
            return None;
        }
        let mut kept = self.0.borrow_mut();
        if let Some(known) = kept.iter().find(|it| Arc::ptr_eq(&it.values, values) && it.label == *label) {
            return Some(known.nodes.clone());
        }
        let nodes = find();
        kept.truncate(MAX_LISTS - 1);
        kept.push_front(Selection { label: label.clone(), values: values.clone(), nodes: nodes.clone() });
        Some(nodes)
    }

    /// `node` is `None` once it has been removed.
    pub fn follow_node(&mut self, id: NodeId, node: Option<&Node>) {
        for Selection { label, values, nodes } in self.0.get_mut() {
            let value = node.and_then(|node| node.record.capacity.label(label));
            nodes.grow(id.at() + 1);
            nodes.set(id.at(), value.is_some_and(|value| values.binary_search(value).is_ok()));
        }
    }
}
