//! The builders that narrow a listing or a watch.

use allotment_proto::pb;

use crate::message::{owner_setters, setters};

/// Chooses allocations, or events. Every kind of condition that is set must hold.
///
/// In a watch, nodes pass only a filter that sets nothing but nodes, and pools only an empty one.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Filter(pub(crate) pb::Filter);

impl Filter {
    #[doc(hidden)]
    pub fn as_pb(&self) -> &pb::Filter {
        &self.0
    }

    /// Passes everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a node. Any of those added will do.
    pub fn node(mut self, name: impl Into<String>) -> Self {
        self.0.nodes.push(name.into());
        self
    }

    /// Adds an allocation. Any of those added will do.
    pub fn allocation_id(mut self, id: impl Into<String>) -> Self {
        self.0.allocation_ids.push(id.into());
        self
    }

    owner_setters!();
}

/// Chooses nodes.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct NodeFilter(pub(crate) pb::ListNodesRequest);

impl NodeFilter {
    /// Passes every node.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only nodes whose labels match, such as `zone=a and not spot`.
    pub fn selector(mut self, selector: impl Into<String>) -> Self {
        self.0.selector = selector.into();
        self
    }

    /// Only nodes in this state.
    pub fn state(mut self, state: pb::NodeState) -> Self {
        self.0.set_state(state);
        self
    }
}
