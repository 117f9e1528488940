//! Placement policies. Each chooses among the nodes that fit, and must choose one if there is any.

mod best_fit;
mod first_fit;
mod mix;
mod pack;
mod spread;
mod tight;

use std::fmt;
use std::str::FromStr;

pub(crate) use mix::Mix;

use super::search::Search;
use crate::Node;
use crate::records::NodeId;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    #[default]
    Pack,
    Tight,
    Spread,
    FirstFit,
    BestFit,
}

impl Policy {
    pub const ALL: &[Self] = &[Self::Pack, Self::Tight, Self::Spread, Self::FirstFit, Self::BestFit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pack => "pack",
            Self::Tight => "tight",
            Self::Spread => "spread",
            Self::FirstFit => "first-fit",
            Self::BestFit => "best-fit",
        }
    }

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

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("there is no such policy; choose one of {}", Policy::ALL.iter().map(|policy| policy.name()).collect::<Vec<_>>().join(", "))]
pub struct UnknownPolicy;

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(text: &str) -> Result<Self, UnknownPolicy> {
        let name = text.trim().replace(['_', ' '], "-");
        Self::ALL
            .iter()
            .copied()
            .find(|policy| policy.name().eq_ignore_ascii_case(&name))
            .ok_or(UnknownPolicy)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The thousandths that are free on all of a node's cards.
fn free_gpu_millis(node: &Node) -> u64 {
    node.available.gpu().iter().map(|card| card.millis.free().0).sum()
}
