//! The ledger: nodes, pools and allocations, and the decisions that change them.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! Nothing here does I/O or reads a clock. A command decides, and states what
//! it decided as [`Event`]s; [`Ledger::apply`] is the only thing that changes the stored state, live and
//! in replay. The types that derive `Serialize` are stored field by field, in order: add fields at the
//! end, with `#[serde(default)]`, and never rename a variant.

mod admission;
mod alerts;
mod allocation;
mod claims;
mod codec;
mod companions;
mod details;
mod endings;
mod error;
mod event;
mod grants;
mod keys;
mod leases;
mod ledger;
mod lineage;
mod membership;
mod needs;
mod node;
mod nodes;
mod placement;
mod pools;
mod ports;
mod prefetch;
mod queue;
mod rejection;
mod resize;
mod settings;
mod silence;
mod snapshot;
mod table;
mod tenants;
mod time;
mod verdicts;
mod view;

pub use allocation::{Alert, AlertKind, Allocation, AllocationId, LastResize, Placements};
pub use codec::{decode_events, encode_some_events};
pub use details::{AllocationDetails, SparseDetails};
pub use endings::{Released, Revocation};
pub use error::{Error, ReplayError};
pub use event::{AllocationChange, Change, EndReason, Event, NodeChange};
pub use grants::Decision;
use keys::KeyDigest;
pub use keys::RETRY_WINDOW;
pub use leases::Renewal;
pub use ledger::Ledger;
pub use lineage::RESTORED;
pub use membership::Refusal;
pub use node::{AgentIdentity, Node, NodeRecord, NodeReport, NodeState};
pub use placement::{Policy, UnknownPolicy};
pub use pools::Pool;
pub use prefetch::prefetch_allocations;
pub use queue::{
    Ahead, Cancelled, DequeueReason, Listed, Listing, QueuePolicy, UnknownQueuePolicy, Wait, Waited, Waiting,
    WaitingId,
};
pub use rejection::{
    CompanionShortfall, Constraint, ConstraintCount, Intrusion, NearMiss, Rejection, RejectionKind,
    SetShortfall, Shortfall,
};
pub use resize::{PlacementChange, Resize};
pub use settings::{MAX_NODES, MAX_PLACEMENTS, MAX_POOLS, MAX_RESOURCE_NAMES, MAX_TENANTS, Settings};
pub use snapshot::DecodedPiece;
pub use tenants::{
    DAY_MS, EVERY_TENANT, Excess, Holdings, Hours, KEEP_DAYS, OverQuota, Quota, Resource, Standing, Totals,
};
pub use time::Time;
pub use verdicts::Rule;
pub use view::{Amounts, Summary, View};
