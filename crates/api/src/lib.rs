//! The generated gRPC code, and the conversions between it and the ledger's types.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! What comes in passes [`check`]; what goes out converts with `From`.

pub mod check;
mod fields;
mod filter;
pub mod json;
pub mod raw_messages;
mod status;
mod to_proto;
pub mod words;

pub use check::Invalid;
pub use fields::Fields;
pub use filter::Filter;
pub use status::{Failure, error_reason};
pub use to_proto::{encode_event, event_type, millis, quota_of, waiting_request};

/// The messages and services of `proto/allot/v1`.
#[allow(clippy::large_enum_variant)]
pub mod pb {
    tonic::include_proto!("allot.v1");
}

/// The encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
