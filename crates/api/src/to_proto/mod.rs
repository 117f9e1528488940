//! The ledger's types as the messages that callers get.

mod allocation;
mod booking;
mod demand;
mod event;
mod grant;
mod job;
mod node;
mod profile;
mod queue;

use std::collections::BTreeMap;
use std::time::Duration;

use allotment_ledger::{AlertKind, BookingEnd, DequeueReason, EndReason, NodeState, RejectionKind};
use allotment_resources::{ContainerRuntime, Count, GpuSharingStrategy, Name, NameMap, RuleStatus};
pub use event::event_type;
pub use job::{job, task};
pub use queue::{needs, quota_of, waiting_request};

use crate::pb;

/// It saturates. Only a sum over a whole cluster can be too large, or an amount that is far past its limit too,
/// and is refused for that.
pub fn int(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn millis(duration: Duration) -> i64 {
    int(duration.as_millis())
}

/// Quicker than `to_string`, which goes through a formatter.
fn string(name: &Name) -> String {
    name.as_str().to_owned()
}

fn texts(map: &NameMap<Name>) -> BTreeMap<String, String> {
    map.iter().map(|(key, value)| (string(key), string(value))).collect()
}

fn counts(map: &NameMap<Count>) -> BTreeMap<String, i64> {
    map.iter().map(|(name, count)| (string(name), int(count.0))).collect()
}

/// Converts each enum to the API's of the same name. The compiler asks for a variant that is not listed.
macro_rules! same_variants {
    ($($name:ident: $($variant:ident),*;)*) => {$(
        impl FromInternal<$name> for pb::$name {
            fn from_internal(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }
    )*};
}

use same_variants;

same_variants! {
    AlertKind: NodeLost, NodeRebooted, GpuMissing, GpuUnhealthy, Idle;
    BookingEnd: Over, Cancelled, Unused;
    ContainerRuntime: Docker, Podman;
    DequeueReason: Cancelled, TimedOut, Abandoned, BookingEnded;
    EndReason: Released, LeaseExpired, WalltimeOver, Forced, NodeRemoved, ProcessesEnded, NotCollected,
        Cancelled, Revoked, Preempted, Killed, OutOfMemory;
    GpuSharingStrategy: TimeSharing, Mps;
    NodeState: Ready, Suspect, Lost;
    RejectionKind: NotNow, Never;
    RuleStatus: InProgress, NoIssuesFound, IssuesFound, Error, Stopping, Stopped;
}

fn strategy(strategy: GpuSharingStrategy) -> i32 {
    pb::GpuSharingStrategy::from_internal(strategy).into()
}

/// As `From`, which this crate may not implement between the messages and the ledger's types: it owns neither.
pub trait FromInternal<T> {
    fn from_internal(value: T) -> Self;
}

/// As `Into`, for [`FromInternal`].
pub trait IntoProto<P> {
    fn into_proto(self) -> P;
}

impl<T, P: FromInternal<T>> IntoProto<P> for T {
    fn into_proto(self) -> P {
        P::from_internal(self)
    }
}
