//! The nodes that have lately gained room, so that a request which did not fit is tried only against those.

use std::collections::VecDeque;

use crate::records::NodeId;

/// A look at more costs as much as a search of the index.
const KEPT: usize = 8;

#[derive(Default)]
pub(crate) struct Gains {
    pub count: u64,
    /// The newest first.
    nodes: VecDeque<NodeId>,
}

impl Gains {
    pub fn note(&mut self, id: NodeId) {
        self.count += 1;
        self.nodes.truncate(KEPT - 1);
        self.nodes.push_front(id);
    }

    /// Any node may have gained, or be gone.
    pub fn note_all(&mut self) {
        self.count += 1;
        self.nodes.clear();
    }

    /// Those since it had this count. `None` if they are not all known.
    pub fn since(&self, count: u64) -> Option<impl Iterator<Item = NodeId>> {
        let many = usize::try_from(self.count - count).ok().filter(|&many| many <= self.nodes.len())?;
        Some(self.nodes.range(..many).copied())
    }
}
