//! The ledger: nodes, pools and allocations, and the decisions that change them.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! Nothing here does I/O or reads a clock. Each module uses only those in its own row and the rows above.
//!
//! | Module | Its job |
//! |---|---|
//! | `settings` | What an operator can tune, and the fixed limits |
//! | `records`, `rejection`, `error` | Plain data |
//! | `state` | What is stored. Only an [`Event`] changes it. |
//! | `format` | Its bytes |
//! | `timers` | Deadlines, which are not stored |
//! | `schedule` | The queue's order and reservations, and the timelines of what is booked, which are not stored |
//! | `planner` | Reads all of those, and says what a request would get |
//! | `commands` | The [`Ledger`]: asks the planner, and emits events |
//! | `demand`, `machines` | What waits for nodes, and which machines would serve it. Both read a [`View`]. |

mod commands;
mod demand;
mod error;
mod format;
mod machines;
mod planner;
mod records;
mod rejection;
mod schedule;
mod settings;
mod state;
mod timers;

pub use commands::{
    Cancelled, Ledger, Listed, Listing, QueueSnapshot, RESTORED, Released, Replay, Revocation,
};
pub use demand::Wanted;
pub use error::{Error, Refusal, ReplayError};
pub use format::{DecodedBatch, DecodedPiece, decode_events, encode_some_events, is_format_1};
pub use machines::{MachineGroup, MachinePlan, PlannedDemand};
pub use planner::{BookingDecision, BookingSearch, Decision, PlacementChange, Renewal, Resize};
pub use records::{
    AgentIdentity, Alert, AlertKind, Allocation, AllocationChange, AllocationDetails, AllocationId, Booking,
    BookingChange, BookingEnd, Change, DRAIN_PREFIX, DequeueReason, EVERY_TENANT, EndReason, Event, Excess,
    Holdings, Hours, LastResize, MeasuredUse, Node, NodeChange, NodeRecord, NodeReport, NodeState, OverQuota,
    Placements, Quota, RequestKey, Resource, Rule, SparseDetails, Time, Wait, Waited, Waiting, WaitingId,
};
pub use records::{
    Attempt, Closure, Dependency, DependencyKind, Ending, Host, IndexRange, Indexes, Job, JobChange,
    JobEvent, JobId, JobSpec, JobState, JobStatus, Lines, LiveAttempt, Task,
};
pub use rejection::{
    Ahead, Booked, BookedCause, CompanionShortfall, Constraint, ConstraintCount, Intrusion, NearMiss,
    Rejection, RejectionKind, SetShortfall, Shortfall,
};
pub use settings::{
    MAX_BOOKINGS, MAX_BOOKINGS_OF_ONE, MAX_IDLE_USERS, MAX_NODES, MAX_PLACEMENTS, MAX_POOLS,
    MAX_RESOURCE_NAMES, MAX_TENANTS, Policy, QueuePolicy, Settings, UnknownPolicy, UnknownQueuePolicy,
};
pub use state::{
    AmountSums, DAY_MS, Jobs, KEEP_DAYS, Pool, RETIRED_TENANTS, RETRY_WINDOW, Standing, State, Summary,
    Totals, UNKNOWN_USER, View, prefetch,
};
