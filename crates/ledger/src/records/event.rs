//! Events: the decisions that make up a ledger's history.

use std::sync::Arc;

use allotment_resources::{Count, Name};
use serde::{Deserialize, Serialize};

use crate::{
    Allocation, Booking, BookingChange, DequeueReason, JobEvent, MeasuredUse, NodeRecord, Quota, Time,
    Waiting,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    /// Counts from 1, or from the floor of a restore.
    pub seq: u64,
    pub time: Time,
    pub unix_ms: i64,
    pub change: Change,
    /// Who caused it. Empty for the broker itself.
    pub actor: Name,
}

/// Each carries the whole of its subject, as it is afterwards or as it last was. So a watcher's
/// filter, and a reader of old history, need nothing but the event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The two that carry an allocation have a stored form of their own.
    #[serde(skip)]
    Allocation(AllocationChange, Arc<Allocation>),
    Node(NodeChange, Arc<NodeRecord>),
    PoolSet(Name, Count),
    PoolRemoved(Name, Count),
    MassSilence(bool),
    /// The rule at this position has a new verdict. The allocation may have ended.
    #[serde(skip)]
    Judged(u8, Arc<Allocation>),
    /// It leaves by a grant that names it, or else by the next of these.
    Queued(Arc<Waiting>),
    Dequeued(DequeueReason, Arc<Waiting>),
    /// A tenant's is set or removed.
    Quota(Name, Option<Arc<Quota>>),
    /// Of one user of a tenant, since the last of these.
    Used(Name, Box<MeasuredUse>),
    Booking(BookingChange, Arc<Booking>),
    /// Its terms are stored as an allocation's are.
    #[serde(skip)]
    Job(Box<JobEvent>),
}

/// This and the next are stored by position, so a new variant goes at the end. The aliases are format 1's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocationChange {
    #[serde(alias = "g")]
    Granted,
    #[serde(alias = "e")]
    Ended(EndReason),
    Revoked,
    LeaseExtended,
    Alerted,
    Resized,
    Collected,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndReason {
    #[serde(alias = "r")]
    Released,
    LeaseExpired,
    WalltimeOver,
    Forced,
    NodeRemoved,
    ProcessesEnded,
    NotCollected,
    /// Before it was collected.
    Cancelled,
    /// Its work stopped after a revocation.
    Revoked,
    /// The same, for a waiting request or a booking.
    Preempted,
    /// Its supervisor was killed, or its machine restarted.
    Killed,
    OutOfMemory,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeChange {
    Joined,
    Updated,
    Rebooted,
    Ready,
    Suspect,
    Lost,
    Drained,
    Undrained,
    Removed,
}

impl Event {
    /// The allocation that it grants, changes or ends.
    pub(crate) fn allocation(&self) -> Option<&Arc<Allocation>> {
        if let Change::Allocation(_, allocation) = &self.change { Some(allocation) } else { None }
    }

    /// About how many bytes it takes, with its subject.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.change {
                Change::Allocation(_, allocation) | Change::Judged(_, allocation) => allocation.weight(),
                Change::Node(_, record) => record.weight(),
                Change::PoolSet(name, _) | Change::PoolRemoved(name, _) => name.len(),
                Change::Used(tenant, used) => tenant.len() + used.user.len(),
                Change::Queued(waiting) | Change::Dequeued(_, waiting) => waiting.weight(),
                Change::Booking(_, booking) => booking.weight(),
                Change::Quota(name, quota) => {
                    let count =
                        |it: &Arc<Quota>| it.limits.len() + it.user_limits.len() + it.booked_limits.len();
                    let limits = quota.as_ref().map_or(0, count);
                    name.len() + limits * allotment_resources::limits::MAX_NAME
                }
                Change::Job(event) => event.weight(),
                Change::MassSilence(_) => 0,
            }
    }
}
