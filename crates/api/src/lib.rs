//! The conversions between the API's messages and the ledger's types.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! What comes in passes [`check`]; what goes out converts with [`IntoProto`].

pub mod check;
mod fields;
mod filter;
pub mod json;
pub mod raw_messages;
mod status;
mod to_proto;
pub mod words;

/// The number of each field of the proto, such as `field::allocation::ID`.
pub mod field {
    include!(concat!(env!("OUT_DIR"), "/field.rs"));
}

pub use allotment_proto::{DESCRIPTORS, HasAmounts, Invalid, broken_because, error_reason, jobs, pb};
pub use fields::{Field, Fields, next_field};
pub use filter::Filter;
pub use status::Failure;
pub use to_proto::{
    FromInternal, IntoProto, event_type, int, job, millis, needs, quota_of, task, waiting_request,
};

/// For property tests that try the same cases at every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
