//! The fields of the messages that hold the ledger's [`Amount`]s, so that code can loop over them.

use allotment_resources::{Amount, Amounts};

use crate::pb;

/// A message with a field for each [`Amount`].
pub trait HasAmounts: Sized {
    /// `None` only for an optional field that is not set.
    fn amount(&self, amount: Amount) -> Option<i64>;

    fn set_amount(&mut self, amount: Amount, units: Option<i64>);

    /// What is unset or negative counts as none.
    fn amounts(&self) -> Amounts {
        Amounts::from_fn(|amount| self.amount(amount).unwrap_or(0).max(0) as u64)
    }

    /// Only a sum over a whole cluster can be too large, and it saturates.
    #[must_use]
    fn with_amounts<U: Into<Option<u64>>>(mut self, units: impl Fn(Amount) -> U) -> Self {
        for amount in Amount::ALL {
            self.set_amount(amount, units(amount).into().map(|it| it.try_into().unwrap_or(i64::MAX)));
        }
        self
    }
}

/// A field that is optional, or is not.
trait Field: Into<Option<i64>> {
    fn of(units: Option<i64>) -> Self;
}

impl Field for i64 {
    fn of(units: Option<i64>) -> Self {
        units.unwrap_or(0)
    }
}

impl Field for Option<i64> {
    fn of(units: Option<i64>) -> Self {
        units
    }
}

macro_rules! has_amounts {
    ($fields:tt in $($message:ident),*) => { $(has_amounts!(@one $message $fields);)* };
    (@one $message:ident { $($amount:ident: $field:ident),* }) => {
        impl HasAmounts for pb::$message {
            fn amount(&self, amount: Amount) -> Option<i64> {
                match amount { $(Amount::$amount => self.$field.into()),* }
            }

            fn set_amount(&mut self, amount: Amount, units: Option<i64>) {
                match amount { $(Amount::$amount => self.$field = Field::of(units)),* }
            }
        }
    };
}

has_amounts!(
    { Cpu: cpu_millis, Memory: memory_bytes, Scratch: scratch_bytes, Bandwidth: bandwidth_mbps }
    in Amounts, ResourceAvailable, ResourceAllocated, ResourceRequest, PlacementChange, Quota, Limits
);

/// A quota that puts these limits on the whole tenant, and has nothing else.
impl From<pb::Limits> for pb::Quota {
    fn from(limits: pb::Limits) -> Self {
        let mut quota = Self::default();
        Amount::ALL.into_iter().for_each(|amount| quota.set_amount(amount, limits.amount(amount)));
        let pb::Limits { gpu_millis, resources, pools, allocations, .. } = limits;
        Self { gpu_millis, resources, pools, allocations, ..quota }
    }
}
