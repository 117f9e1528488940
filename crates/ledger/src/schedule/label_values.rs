//! Numbers the values of the label that gangs last asked to stay `within`, so that a search need not visit each node.

use allotment_resources::Name;
use foldhash::HashMap;

use crate::records::NodeId;
use crate::state::Nodes;

#[derive(Default)]
pub(crate) struct LabelValues {
    label: Name,
    numbers: HashMap<Option<Name>, u32>,
    /// Filled in as searches meet the nodes.
    of_nodes: Vec<Option<u32>>,
}

impl LabelValues {
    /// Starts again for another label, and once most of its values are those of nodes that have gone.
    pub fn prepare(&mut self, label: &Name, nodes: &Nodes) {
        if self.label != *label || self.numbers.len() > 2 * nodes.len() {
            *self = Self { label: label.clone(), ..Self::default() };
        }
    }

    /// The same for the nodes that share a value.
    pub fn number(&mut self, id: NodeId, nodes: &Nodes) -> u32 {
        self.of_nodes.resize(self.of_nodes.len().max(id.at() + 1), None);
        *self.of_nodes[id.at()].get_or_insert_with(|| {
            let next = self.numbers.len() as u32;
            *self.numbers.entry(nodes[id].record.capacity.label(&self.label).cloned()).or_insert(next)
        })
    }

    pub fn forget(&mut self, id: NodeId) {
        self.of_nodes.get_mut(id.at()).map(Option::take);
    }
}
