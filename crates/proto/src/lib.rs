//! The generated gRPC code, and what both ends of a call need beside it.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! It knows nothing of the ledger, so a launcher does not compile that.

mod amounts;
pub mod check;
mod display;
pub mod jobs;
mod status;

pub use amounts::HasAmounts;
pub use check::Invalid;
pub use status::{broken_because, error_reason, status};

/// The messages and services of `proto/allot/v1`.
#[allow(clippy::large_enum_variant)]
pub mod pb {
    tonic::include_proto!("allot.v1");
}

/// The encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
