//! Making the API's messages, for the builders and the calls.

use std::time::Duration;

/// A literal of one of the API's messages, which `#[non_exhaustive]` forbids outside their crate. What it
/// leaves out is at its default, or as in the message after `..`.
macro_rules! message {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        message!($name { $($field $(: $value)?,)* ..Default::default() })
    };
    ($name:ident { $($field:ident $(: $value:expr)?,)* ..$rest:expr }) => {{
        let mut message: allotment_proto::pb::$name = $rest;
        $(message.$field = message!(@value $field $($value)?);)*
        message
    }};
    (@value $field:ident $value:expr) => { $value };
    (@value $field:ident) => { $field };
}

/// The setters for whose an allocation is, which a request states and a filter asks.
macro_rules! owner_setters {
    () => {
        /// The tenant. Without one, a request is of the tenant `default`, and a filter passes any.
        pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
            self.0.tenant = tenant.into();
            self
        }

        /// Who in the tenant asks.
        pub fn user(mut self, user: impl Into<String>) -> Self {
            self.0.user = user.into();
            self
        }

        /// Adds a tag. A filter passes what has all of its tags.
        pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.0.tags.insert(key.into(), value.into());
            self
        }
    };
}

/// The setters for the amounts that a request and a resize state alike.
macro_rules! amount_setters {
    () => {
        amount_setters!(
            memory_bytes(bytes): "Memory.",
            scratch_bytes(bytes): "Scratch disk.",
            bandwidth_mbps(mbps): "Network bandwidth, in Mbit/s."
        );
    };
    ($($field:ident($units:ident): $doc:literal),+) => {$(
        #[doc = $doc]
        pub fn $field(mut self, $units: u64) -> Self {
            self.0.$field = signed($units).into();
            self
        }
    )+};
}

pub(crate) use {amount_setters, message, owner_setters};

/// Saturates, so that the broker refuses a huge amount as too large and not as negative.
pub(crate) fn signed(amount: impl TryInto<i64>) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn small(count: u32) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

/// Rounds up, so that a lease is never shorter than its holder believes.
pub(crate) fn millis(duration: Duration) -> i64 {
    signed(duration.as_nanos().div_ceil(1_000_000))
}
