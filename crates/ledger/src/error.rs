//! Why a command did nothing, and why a history cannot be replayed.

use allotment_resources::{ArithmeticError, Name};

use crate::{
    AllocationId, JobId, MAX_BOOKINGS, MAX_BOOKINGS_OF_ONE, MAX_NODES, MAX_PLACEMENTS, MAX_POOLS,
    MAX_RESOURCE_NAMES, MAX_TENANTS, WaitingId,
};

/// A command that was refused. It changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("key {key:?} belongs to a different request, which got {id}; use a new key for a new request")]
    KeyConflict { key: Name, id: AllocationId, fingerprint: u64 },
    #[error("the allocation with key {key:?}, {id}, has already ended; use a new key to ask again")]
    AlreadyEnded { key: Name, id: AllocationId },
    #[error("the key {0:?} was used for an allocation that has ended; use a new key to ask again")]
    KeyUsed(Name),
    #[error("keys are used faster than they can be forgotten safely; wait a moment, and ask again")]
    TooManyKeys,
    #[error("there is no allocation {0:?}; `allot allocations` lists the live ones")]
    UnknownAllocation(Name),
    #[error("there is no node {0:?}; `allot nodes` lists them")]
    UnknownNode(Name),
    #[error("there is no pool {0:?}; `allot pool list` lists them")]
    UnknownPool(Name),
    #[error(
        "node {node:?} has {allocations} live allocation(s); drain it and wait, or force the removal to end them"
    )]
    NodeInUse { node: Name, allocations: usize },
    #[error("pool {pool:?} has {granted} granted; set it to 0 and remove it once they are released")]
    PoolInUse { pool: Name, granted: u64 },
    #[error("there are {0} live allocations, the most allowed; release some, or raise `max_allocations`")]
    TooManyAllocations(u64),
    #[error("there are {MAX_POOLS} pools, the most allowed; remove one first")]
    TooManyPools,
    #[error(
        "the allocation would have over {MAX_PLACEMENTS} placements, or not fit one message; split the request"
    )]
    TooLarge,
    #[error("{id} has changed, and is at revision {revision}; look at it again")]
    StaleRevision { id: AllocationId, revision: u64 },
    #[error("{0} is revoked, so it can only shrink")]
    Revoked(AllocationId),
    #[error(
        "{0:?} has no report: it has no rules, is not of this broker, or ended too long ago (`keep_reports`)"
    )]
    NoReport(Name),
    #[error(
        "key {key:?} belongs to a different request, which waits as {id}; use a new key for a new request"
    )]
    KeyWaits { key: Name, id: WaitingId, fingerprint: u64 },
    #[error("{0:?} is not waiting, and has no live grant; `allot queue` lists the waiting requests")]
    NotWaiting(Name),
    #[error("the waiting request {0} was cancelled")]
    Cancelled(WaitingId),
    #[error(
        "the waiting request {0} lost its place, as its client was away for longer than `wait_grace`; ask again"
    )]
    Abandoned(WaitingId),
    #[error("{0} requests are waiting, the most allowed; try later, or raise `max_waiting`")]
    TooManyWaiting(u64),
    #[error(
        "{MAX_TENANTS} tenants hold allocations or have a quota, the most allowed; use one that is known"
    )]
    TooManyTenants,
    #[error("there is no booking {0:?}; `allot bookings` lists those that have not ended")]
    UnknownBooking(Name),
    #[error("the name {0:?} belongs to another booking; choose another, or `allot unbook` that one first")]
    BookingExists(Name),
    #[error(
        "the booking {booking:?} is not for user {user:?} of tenant {tenant:?}; ask its owner to book it with that --tenant, and with --users"
    )]
    NotBookedFor { booking: Name, tenant: Name, user: Name },
    #[error("the waiting request {id} has left the queue, as the booking {booking:?} has ended")]
    BookingEnded { id: WaitingId, booking: Name },
    #[error(
        "there may be {MAX_BOOKINGS} bookings, and {MAX_BOOKINGS_OF_ONE} of one node or pool; `allot unbook` some first"
    )]
    TooManyBookings,
    #[error(
        "there is no job {0}, or it ended too long ago; `allot jobs --all` lists those that are remembered"
    )]
    UnknownJob(JobId),
    #[error("the job {0} has no task {1}; `allot jobs {0}` lists its tasks")]
    UnknownTask(JobId, u32),
    #[error("key {key:?} belongs to a different job, {id}; use a new key for a new job")]
    KeyOfJob { key: Name, id: JobId },
    #[error("{0} jobs have yet to end, the most allowed; use arrays, wait for some, or raise `max_jobs`")]
    TooManyJobs(u64),
    #[error(
        "the jobs' scripts, lines and environments fill the broker's room for them; wait for some to end"
    )]
    TooMuchWork,
    /// A field that does not fit the allocation or the cluster that it is for.
    #[error("{field} {problem}")]
    Unfit { field: String, problem: String },
}

/// Why a report was not accepted. `holder` describes the machine that has the name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the name belongs to the agent on {holder} until that node is lost or removed")]
    NameTaken { holder: Name },
    /// The same stored identity on another machine or boot: a clone, or a reboot that was quicker than
    /// the silence that tells them apart.
    #[error("the agent on {holder} has the same stored identity, and may still be running")]
    Contested { holder: Name },
    #[error("its GPU {gpu} is offered by the node {node:?}")]
    GpuOffered { gpu: Name, node: Name },
    #[error("its GPU {gpu} is granted on the node {node:?}")]
    GpuGranted { gpu: Name, node: Name },
    /// The broker finds this, since it knows which agents are connected.
    #[error("this machine is also the node {node:?}, whose agent is gone and which may have work running")]
    Renamed { node: Name },
    #[error("the cluster has {MAX_NODES} nodes, the most allowed; remove some")]
    TooManyNodes,
    #[error("the cluster would have more than {MAX_RESOURCE_NAMES} named resources; share their names")]
    TooManyResourceNames,
}

/// Stored history that contradicts itself. The ledger that met it must be thrown away.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("a record does not decode: {0}")]
    Decode(String),
    #[error("event {found} came where event {expected} was due")]
    OutOfOrder { expected: u64, found: u64 },
    #[error("a record names the unknown node {0:?}")]
    UnknownNode(Name),
    #[error("node {0:?} is removed while it has grants")]
    NodeInUse(Name),
    #[error("a record names the unknown pool {0:?}")]
    UnknownPool(Name),
    #[error("a record names {0}, which is not live")]
    UnknownAllocation(AllocationId),
    #[error("a record names {0}, which is not waiting")]
    NotWaiting(WaitingId),
    #[error("a record names the job {0}, which is not known or has no such task")]
    UnknownJob(JobId),
    #[error("{0} is granted twice")]
    Duplicate(AllocationId),
    #[error("a grant does not add up: {0}")]
    Arithmetic(#[from] ArithmeticError),
}

impl From<rmp_serde::decode::Error> for ReplayError {
    fn from(error: rmp_serde::decode::Error) -> Self {
        Self::Decode(error.to_string())
    }
}

impl From<postcard::Error> for ReplayError {
    fn from(error: postcard::Error) -> Self {
        Self::Decode(error.to_string())
    }
}
