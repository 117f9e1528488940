//! Amounts, as integer newtypes, so that cores cannot be added to bytes.

use serde::{Deserialize, Serialize};

/// An amount in its smallest unit.
pub trait Quantity: Copy + Ord + Default {
    fn new(units: u64) -> Self;
    fn units(self) -> u64;

    /// Saturates, which leaves an amount that no node has.
    #[must_use]
    fn times(self, factor: u64) -> Self {
        Self::new(self.units().saturating_mul(factor))
    }
}

/// An entry of [`Amounts`](crate::Amounts), whose position gives its unit.
impl Quantity for u64 {
    fn new(units: u64) -> Self {
        units
    }

    fn units(self) -> u64 {
        self
    }
}

macro_rules! quantities {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl Quantity for $name {
            fn new(units: u64) -> Self {
                Self(units)
            }

            fn units(self) -> u64 {
                self.0
            }
        }
    )*};
}

quantities! {
    /// Thousandths of a CPU core.
    Millicores;
    /// Memory or scratch space.
    Bytes;
    /// Network bandwidth, in Mbit/s.
    Mbps;
    /// Thousandths of a GPU.
    GpuMillis;
    /// Units of a named resource or a pool.
    Count;
    /// Speed, in thousandths of the reference node's.
    Performance;
}

impl Millicores {
    pub const CORE: Self = Self(1000);
}

impl GpuMillis {
    pub const CARD: Self = Self(1000);
}

impl Performance {
    pub const REFERENCE: Self = Self(1000);
}
