//! Resources over time, as accounts sum them.

use allotment_resources::Name;
use serde::{Deserialize, Serialize};

/// Thousandths of a core or a card, times milliseconds. Integers keep a sum the same however it is cut.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hours {
    pub cpu: u128,
    pub gpu: u128,
}

impl std::ops::AddAssign for Hours {
    fn add_assign(&mut self, other: Self) {
        (self.cpu, self.gpu) = (self.cpu + other.cpu, self.gpu + other.gpu);
    }
}

/// What the allocations of one user were measured to use.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeasuredUse {
    pub user: Name,
    pub hours: Hours,
}
