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

/// Sends a `message!` to a method of the `Stub` that is in scope, until a broker answers.
macro_rules! call {
    ($client:expr, $method:ident, $($message:tt)+) => {
        $client.unary(message!($($message)+), async |to, m| Stub::new(to).$method(m).await)
    };
}

/// Setters that put their argument into one field of a builder's message. `through` names the function that gives
/// it the field's unit and type.
macro_rules! setters {
    ($($(#[$doc:meta])* pub fn $name:ident($value:ident: $kind:ty) => $field:ident $(through $convert:ident)?;)+) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $kind) -> Self {
            self.0.$field = $($convert)?($value).into();
            self
        }
    )+};
}

/// The setters for whose an allocation is, which a request states and a filter asks.
macro_rules! owner_setters {
    () => {
        setters! {
            /// The tenant. Without one, a request is of the tenant `default`, and a filter passes any.
            pub fn tenant(tenant: impl Into<String>) => tenant;
            /// Who in the tenant asks.
            pub fn user(user: impl Into<String>) => user;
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
        setters! {
            /// Memory.
            pub fn memory_bytes(bytes: u64) => memory_bytes through signed;
            /// Scratch disk.
            pub fn scratch_bytes(bytes: u64) => scratch_bytes through signed;
            /// Network bandwidth, in Mbit/s.
            pub fn bandwidth_mbps(mbps: u64) => bandwidth_mbps through signed;
        }
    };
}

pub(crate) use {amount_setters, call, message, owner_setters, setters};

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
