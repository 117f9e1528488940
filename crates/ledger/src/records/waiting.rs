//! A waiting request.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use allotment_resources::{Name, ResourceRequest};
use serde::{Deserialize, Serialize};

use crate::{AllocationId, Error, RequestKey, Time};

/// Written as `3fa9c1-q42`. The number is that of the event that queued it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WaitingId(pub(crate) AllocationId);

impl WaitingId {
    pub fn number(self) -> u64 {
        self.0.number
    }
}

impl fmt::Display for WaitingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06x}-q{}", self.0.ledger, self.0.number)
    }
}

impl FromStr for WaitingId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = text.split_once("-q").and_then(|(ledger, number)| format!("{ledger}-{number}").parse().ok());
        id.map(Self).ok_or_else(|| Error::NotWaiting(text.into()))
    }
}

/// The terms on which a request waits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub timeout: Option<Duration>,
    /// It waits even if no registered node could serve it.
    pub for_nodes: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    pub id: WaitingId,
    /// With its tenant's defaults filled in.
    pub request: ResourceRequest,
    pub key: RequestKey,
    pub wait: Wait,
    pub queued_at: Time,
    pub queued_unix_ms: i64,
    /// Who asked, and so causes its grant.
    pub actor: Name,
}

impl Waiting {
    /// About how many bytes it takes in a message.
    pub fn weight(&self) -> usize {
        let request = &self.request;
        size_of::<Self>()
            + self.key.len()
            + request.terms.weight()
            + request.pools.weight(|_| 0)
            + request.need.demands().map(|(demand, _)| demand.weight()).sum::<usize>()
    }
}

/// Why a request left the queue without a grant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DequeueReason {
    Cancelled,
    TimedOut,
    /// Its client is gone.
    Abandoned,
    /// The booking that it names has ended.
    BookingEnded,
}

/// On an allocation that came from the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waited {
    pub id: WaitingId,
    pub queued_at: Time,
    /// Until then nobody has been told of the grant, so no work can have started.
    pub collected: bool,
}
