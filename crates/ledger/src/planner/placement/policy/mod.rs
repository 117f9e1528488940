//! Placement policies. Each chooses among the nodes that fit, and must choose one if there is any.

mod best_fit;
mod first_fit;
mod mix;
mod pack;
mod spread;
mod tight;

pub(crate) use mix::Mix;

use super::search::Search;
use crate::records::NodeId;
use crate::{Node, Policy};

impl Policy {
    pub(super) fn choose(self, search: &Search<'_>, mix: &Mix) -> Option<NodeId> {
        match self {
            Self::Pack => pack::choose(search, mix),
            Self::Tight => tight::choose(search, mix),
            Self::Spread => spread::choose(search),
            Self::FirstFit => first_fit::choose(search),
            Self::BestFit => best_fit::choose(search),
        }
    }
}

/// The thousandths that are free on all of a node's cards.
fn free_gpu_millis(node: &Node) -> u64 {
    node.available.gpu().iter().map(|card| card.millis.free().0).sum()
}
