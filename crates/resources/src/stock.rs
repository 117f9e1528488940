//! One resource's capacity beside what is granted of it.

use crate::Quantity;

/// Keeping both numbers, and not their difference, is what lets capacity shrink under live grants
/// and lets a release be checked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stock<Q> {
    pub capacity: Q,
    granted: Q,
}

impl<Q: Quantity> Stock<Q> {
    pub fn new(capacity: Q) -> Self {
        Self { capacity, granted: Q::default() }
    }

    pub fn granted(self) -> Q {
        self.granted
    }

    pub fn free(self) -> Q {
        Q::new(self.capacity.units().saturating_sub(self.granted.units()))
    }

    /// By how much the grants exceed the capacity.
    pub fn deficit(self) -> Q {
        Q::new(self.granted.units().saturating_sub(self.capacity.units()))
    }

    /// Counts a grant, even into deficit. The caller checks `free` for a new one.
    pub fn take(&mut self, amount: Q) {
        self.granted = Q::new(self.granted.units().saturating_add(amount.units()));
    }

    /// The caller checks that `granted` covers it.
    pub fn put_back(&mut self, amount: Q) {
        self.granted = Q::new(self.granted.units() - amount.units());
    }
}
