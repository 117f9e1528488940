//! Which nodes have a label, an image, an evaluator or a GPU model.

use std::borrow::Cow;

use allotment_resources::Name;
use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::ladder::NOBODY;
use crate::records::NodeId;

/// A bitmap for each value of a label that is unique to its node would take memory by the square.
const MOST_IN_A_LIST: usize = 64;

#[derive(Debug)]
enum Members {
    List(SmallVec<[NodeId; 4]>),
    Bitmap(FixedBitSet, usize),
}

impl Members {
    fn add_to(&self, nodes: &mut FixedBitSet) {
        match self {
            Self::List(list) => list.iter().for_each(|id| nodes.grow_and_insert(id.at())),
            Self::Bitmap(bitmap, _) => nodes.union_with(bitmap),
        }
    }
}

/// For each name, the nodes that have it.
#[derive(Debug, Default)]
pub(super) struct Postings(HashMap<Name, Members>);

impl Postings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In no order.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
    }

    pub fn insert(&mut self, name: &Name, id: NodeId) {
        let members = self.0.entry(name.clone()).or_insert_with(|| Members::List(SmallVec::new()));
        match members {
            Members::List(list) if list.contains(&id) => {}
            Members::List(list) if list.len() < MOST_IN_A_LIST => list.push(id),
            Members::List(_) => {
                let mut bitmap = FixedBitSet::new();
                members.add_to(&mut bitmap);
                bitmap.grow_and_insert(id.at());
                *members = Members::Bitmap(bitmap, MOST_IN_A_LIST + 1);
            }
            Members::Bitmap(bitmap, count) => {
                *count += usize::from(!bitmap.contains(id.at()));
                bitmap.grow_and_insert(id.at());
            }
        }
    }

    pub fn remove(&mut self, name: &Name, id: NodeId) {
        let left = match self.0.get_mut(name) {
            Some(Members::List(list)) => {
                list.retain(|member| *member != id);
                list.len()
            }
            Some(Members::Bitmap(bitmap, count)) if bitmap.contains(id.at()) => {
                bitmap.remove(id.at());
                *count -= 1;
                *count
            }
            _ => return,
        };
        if left == 0 {
            self.0.remove(name);
        }
    }

    /// The nodes that have any of `names`.
    pub fn any_of(&self, names: &[Name]) -> Cow<'_, FixedBitSet> {
        let mut nodes = Cow::Borrowed(&NOBODY);
        for members in names.iter().filter_map(|name| self.0.get(name)) {
            match members {
                Members::Bitmap(bitmap, _) if nodes.is_empty() => nodes = Cow::Borrowed(bitmap),
                _ => members.add_to(nodes.to_mut()),
            }
        }
        nodes
    }
}

impl PartialEq for Postings {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len()
            && self
                .0
                .keys()
                .map(std::slice::from_ref)
                .all(|name| self.any_of(name).ones().eq(other.any_of(name).ones()))
    }
}
