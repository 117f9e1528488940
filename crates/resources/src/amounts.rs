//! The amounts that every node has and that grants divide, as one vector.
//!
//! The arithmetic, the index, quotas, messages and the stored form all follow from the table below. GPUs are
//! devices, and so are not among them.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::limits::{MAX_BYTES, MAX_CPU_MILLIS, MAX_MBPS};
use crate::text::{format_bandwidth, format_millis, format_size};

macro_rules! amounts {
    ($($amount:ident: $name:literal, $field:literal, $most:expr, $step:expr, $format:expr;)*) => {
        /// One kind of amount.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Amount { $($amount),* }

        impl Amount {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$amount),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$amount => $name),* }
            }

            /// Its field in the API's messages, which names its unit.
            pub fn field(self) -> &'static str {
                match self { $(Self::$amount => $field),* }
            }

            /// The most that a node may report or a request ask for.
            pub fn most(self) -> u64 {
                match self { $(Self::$amount => $most),* }
            }

            /// What the amounts that people ask for are mostly multiples of.
            pub fn step(self) -> u64 {
                match self { $(Self::$amount => $step),* }
            }

            /// For a person, with its unit.
            pub fn format(self, units: u64) -> String {
                match self { $(Self::$amount => $format(units)),* }
            }
        }
    };
}

// Positions are stored, so a new one goes at the end.
amounts! {
    Cpu: "cpu", "cpu_millis", MAX_CPU_MILLIS, 125, format_millis;
    Memory: "memory", "memory_bytes", MAX_BYTES, 128 << 20, format_size;
    Scratch: "scratch", "scratch_bytes", MAX_BYTES, 128 << 20, format_size;
    Bandwidth: "bandwidth", "bandwidth_mbps", MAX_MBPS, 125, format_bandwidth;
}

/// A value for each [`Amount`]: by default, so many of its smallest unit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amounts<T = u64>([T; Amount::ALL.len()]);

impl<T> Amounts<T> {
    #[inline]
    pub fn from_fn(mut value: impl FnMut(Amount) -> T) -> Self {
        Self(std::array::from_fn(|at| value(Amount::ALL[at])))
    }

    pub fn try_from_fn<E>(mut value: impl FnMut(Amount) -> Result<T, E>) -> Result<Self, E>
    where
        T: Default,
    {
        Amount::ALL.into_iter().try_fold(Self::default(), |all, amount| Ok(all.with(amount, value(amount)?)))
    }

    #[must_use]
    pub fn with(mut self, amount: Amount, value: T) -> Self {
        self[amount] = value;
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (Amount, &T)> {
        Amount::ALL.into_iter().zip(&self.0)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Amount, &mut T)> {
        Amount::ALL.into_iter().zip(&mut self.0)
    }
}

impl Amounts {
    /// The first few in order, and none of the rest. Further values are left out.
    pub fn leading(values: &[u64]) -> Self {
        Self::from_fn(|amount| values.get(amount as usize).copied().unwrap_or(0))
    }

    /// Without the zeros at its end, so that a new amount changes no stored record and no fingerprint.
    pub fn used(&self) -> &[u64] {
        &self.0[..self.0.iter().rposition(|&units| units > 0).map_or(0, |last| last + 1)]
    }

    pub fn is_zero(&self) -> bool {
        *self == Self::default()
    }
}

impl<T> Index<Amount> for Amounts<T> {
    type Output = T;

    fn index(&self, amount: Amount) -> &T {
        &self.0[amount as usize]
    }
}

impl<T> IndexMut<Amount> for Amounts<T> {
    fn index_mut(&mut self, amount: Amount) -> &mut T {
        &mut self.0[amount as usize]
    }
}

impl Serialize for Amounts {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.used().serialize(out)
    }
}

impl<'de> Deserialize<'de> for Amounts {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        SmallVec::<[u64; Amount::ALL.len()]>::deserialize(from).map(|values| Self::leading(&values))
    }
}
