//! The numbers of the allocations on one node.

use std::collections::BTreeSet;

use super::prefetch;
use crate::records::{Accounting, same_usual_port};

/// Past this many, a removal from a list would move too much.
const MOST_LISTED: usize = 1024;

/// Oldest first. Nearly every node has a short list, which can be prefetched whole.
pub(super) enum Holders {
    Few(Vec<u64>),
    Many(BTreeSet<u64>),
}

impl Holders {
    /// Returns how many there are.
    pub fn count(&mut self, number: u64, change: Accounting) -> usize {
        match self {
            Self::Few(list) if list.len() == MOST_LISTED && change != Accounting::AddBack => {
                *self = Self::Many(list.iter().copied().collect());
                self.count(number, change)
            }
            Self::Few(list) => {
                let is_newest = list.last().is_none_or(|&last| last < number);
                match (if is_newest { Err(list.len()) } else { list.binary_search(&number) }, change) {
                    (Ok(at), Accounting::AddBack) => _ = list.remove(at),
                    (Err(at), Accounting::Subtract | Accounting::Restore) => list.insert(at, number),
                    _ => {}
                }
                list.len()
            }
            Self::Many(set) => {
                _ = if change == Accounting::AddBack { set.remove(&number) } else { set.insert(number) };
                let len = set.len();
                // Well below, or a node at the limit would change its form each time.
                if len < MOST_LISTED / 2 {
                    *self = Self::Few(set.iter().copied().collect());
                }
                len
            }
        }
    }

    pub fn some(&self, from: u64, most: usize) -> Vec<u64> {
        match self {
            Self::Few(list) => list.iter().copied().skip_while(|&number| number < from).take(most).collect(),
            Self::Many(set) => set.range(from..).copied().take(most).collect(),
        }
    }

    /// A node with many allocations runs no distributed jobs, and a look at them all would slow each grant. So
    /// there, two may share a port.
    pub fn has_port_of(&self, number: u64) -> bool {
        matches!(self, Self::Few(list) if list.iter().any(|&other| same_usual_port(other, number)))
    }

    pub fn prefetch(&self) {
        if let Self::Few(list) = self {
            prefetch(&list[..]);
        }
    }
}
