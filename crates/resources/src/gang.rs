//! Requests for several processes, and sets of unlike requests.

use serde::{Deserialize, Serialize};

use crate::{Demand, Name};

/// Parts that are granted together. A gang is a set of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parts {
    /// At least one.
    pub parts: Vec<Part>,
    /// A label of which all the nodes of all the parts have one value.
    pub within: Option<Name>,
}

/// Like processes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// Of each process. With more than one, it has no CPU range and no part of a card.
    pub demand: Demand,
    /// At least 1.
    pub processes: u64,
    pub layout: Layout,
    /// A label of which all its nodes have one value. The demand's selector asks for that label.
    pub within: Option<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    Pack,
    Spread,
    /// This many, at most all, on each node; and the remainder on one more.
    PerNode(u64),
}

impl From<Demand> for Part {
    fn from(demand: Demand) -> Self {
        Self { demand, processes: 1, layout: Layout::Pack, within: None }
    }
}
