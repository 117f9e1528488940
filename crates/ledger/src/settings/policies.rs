//! The names of the placement policies and the queue policies. The planner and the schedule give them effect.

use std::fmt;
use std::str::FromStr;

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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum QueuePolicy {
    /// Short and small work first, until others have waited long.
    #[default]
    Short,
    /// By arrival, with backfill.
    Easy,
    /// By arrival, and nothing goes ahead.
    Fifo,
}

impl QueuePolicy {
    pub const ALL: [Self; 3] = [Self::Short, Self::Easy, Self::Fifo];

    pub fn name(self) -> &'static str {
        match self {
            Self::Short => "short",
            Self::Easy => "easy",
            Self::Fifo => "fifo",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("there is no such queue policy; choose one of {}", QueuePolicy::ALL.map(QueuePolicy::name).join(", "))]
pub struct UnknownQueuePolicy;

impl FromStr for QueuePolicy {
    type Err = UnknownQueuePolicy;

    fn from_str(text: &str) -> Result<Self, UnknownQueuePolicy> {
        let named = Self::ALL.into_iter().find(|policy| policy.name().eq_ignore_ascii_case(text.trim()));
        named.or(text.trim().eq_ignore_ascii_case("default").then(Self::default)).ok_or(UnknownQueuePolicy)
    }
}

impl fmt::Display for QueuePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
