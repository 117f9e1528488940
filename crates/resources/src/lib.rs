//! Quantities, requests and the arithmetic of [`ResourceAvailable`], in exact integers.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! Nothing here does I/O or reads a clock. The types that derive `Serialize`
//! are stored field by field, in order: add fields at the end, with `#[serde(default)]`.

mod allocated;
mod amounts;
mod available;
mod capacity;
mod card;
mod fingerprint;
mod gang;
mod job;
mod keep;
pub mod limits;
mod links;
mod names;
mod quantity;
mod request;
mod rules;
mod sample;
mod selector;
mod stock;
pub mod text;

pub use allocated::{Cost, GpuAllocated, ResourceAllocated};
pub use amounts::{Amount, Amounts};
pub use available::{ArithmeticError, ResourceAvailable};
pub use capacity::{GpuDevice, GpuSharingConfig, GpuSharingStrategy, Intruder, NAME_LABEL, NodeCapacity};
pub use card::Card;
pub use gang::{Layout, Part, Parts};
pub use job::{Overflow, Resources, Scaled};
pub use names::{Name, NameMap};
pub use quantity::{Bytes, Count, GpuMillis, Mbps, Millicores, Performance, Quantity};
pub use request::{
    ContainerRuntime, Demand, GpuAmount, GpuRequest, Holder, INSIDE_TAG, Need, ResourceRequest, Terms,
    is_instance,
};
pub use rules::{BUILTIN, COMPANION_CPU, ProfilerRuleConfiguration, RuleStatus, Verdict};
pub use sample::{GpuSample, Sample};
pub use selector::{Selector, SelectorError};
pub use stock::Stock;
