//! The plain data that the other parts pass around. It knows nothing of them.

mod allocation;
mod booking;
mod details;
mod event;
mod holdings;
mod hours;
mod jobs;
mod key;
mod node;
mod quota;
mod rule;
mod stored;
mod time;
mod waiting;

pub(crate) use allocation::same_usual_port;
pub use allocation::{Alert, AlertKind, Allocation, AllocationId, LastResize, Placements};
pub(crate) use booking::Site;
pub use booking::{Booking, BookingChange, BookingEnd, DRAIN_PREFIX};
pub use details::{AllocationDetails, SparseDetails};
pub use event::{AllocationChange, Change, EndReason, Event, NodeChange};
pub use holdings::{Holdings, Resource};
pub use hours::{Hours, MeasuredUse};
pub(crate) use jobs::Page;
pub use jobs::{
    Attempt, Closure, Dependency, DependencyKind, Ending, Host, IndexRange, Indexes, Job, JobChange,
    JobEvent, JobId, JobSpec, JobState, JobStatus, Lines, LiveAttempt, Task,
};
pub(crate) use key::KeyDigest;
pub use key::RequestKey;
pub(crate) use node::{Accounting, NodeId};
pub use node::{AgentIdentity, Node, NodeRecord, NodeReport, NodeState};
pub use quota::{EVERY_TENANT, Excess, OverQuota, Quota};
pub use rule::Rule;
pub(crate) use stored::{Origin, Packed};
pub use time::Time;

pub use waiting::{DequeueReason, Wait, Waited, Waiting, WaitingId};
