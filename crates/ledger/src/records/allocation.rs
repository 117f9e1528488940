//! A grant.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Cost, Name, ResourceAllocated, Terms};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{AllocationDetails, EndReason, Error, MAX_PLACEMENTS, RequestKey, Rule, SparseDetails, Time};

/// Encoded. A message is filled to a quarter of gRPC's 4 MiB before its last item, which may be this large.
const MAX_PLACEMENT_BYTES: usize = 2816 * 1024;

/// Nearly every allocation has one, which then lies beside the rest of it.
pub type Placements = SmallVec<[ResourceAllocated; 1]>;

/// Written as `3fa9c1-42`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AllocationId {
    /// 24 bits of the ledger's id, so that an id from another ledger ends nothing in this one.
    pub ledger: u32,
    /// Counts grants from 1, with a jump at each restore, and is the fencing token. It is 0 in a dry run.
    pub number: u64,
}

impl AllocationId {
    pub(crate) fn new(ledger_id: u64, number: u64) -> Self {
        Self { ledger: (ledger_id >> 40) as u32, number }
    }
}

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06x}-{}", self.ledger, self.number)
    }
}

impl FromStr for AllocationId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (ledger, number) = text.split_once('-')?;
            Some(Self { ledger: u32::from_str_radix(ledger, 16).ok()?, number: number.parse().ok()? })
        };
        parse().ok_or_else(|| Error::UnknownAllocation(text.into()))
    }
}

/// It reads as its [`Terms`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Allocation {
    pub id: AllocationId,
    pub placements: Placements,
    pub key: RequestKey,
    pub terms: Arc<Terms>,
    pub granted_at: Time,
    pub granted_unix_ms: i64,
    /// As it was at the grant, since the holder plans by it.
    pub notice_ms: u64,
    pub details: SparseDetails,
}

impl std::ops::Deref for Allocation {
    type Target = Terms;

    fn deref(&self) -> &Terms {
        &self.terms
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastResize {
    /// Counts resizes from 1.
    pub revision: u64,
    pub fingerprint: u64,
    /// The nodes on which it removed a placement, whose watchers must hear of it.
    pub vacated: Box<[Name]>,
}

// With its `Arc`, it just fits a size class of the allocator. The next is a quarter larger.
const _: () = assert!(size_of::<Allocation>() <= 240);

/// They lie above the well-known services, and below the ports that Linux hands out.
const USUAL_PORTS: std::ops::Range<u16> = 20_000..30_000;

pub(crate) fn same_usual_port(one: u64, other: u64) -> bool {
    one.abs_diff(other).is_multiple_of(USUAL_PORTS.len() as u64)
}

fn usual_port(number: u64) -> u16 {
    USUAL_PORTS.start + (number % USUAL_PORTS.len() as u64) as u16
}

impl Allocation {
    /// A copy with its details changed.
    pub fn with(&self, change: impl FnOnce(&mut AllocationDetails)) -> Self {
        let mut details = AllocationDetails::clone(&self.details);
        change(&mut details);
        Self { details: details.into(), ..self.clone() }
    }

    /// A copy with its terms changed.
    pub fn with_terms(&self, change: impl FnOnce(&mut Terms)) -> Self {
        let mut copy = self.clone();
        change(Arc::make_mut(&mut copy.terms));
        copy
    }

    /// On which its processes meet, on its first node. `None` without a node.
    pub fn port(&self) -> Option<u16> {
        self.placements.first().map(|_| self.details.spare_port.unwrap_or(usual_port(self.id.number)))
    }

    /// Its companions too.
    pub fn all_placements(&self) -> impl Iterator<Item = &ResourceAllocated> {
        self.placements.iter().chain(self.companions())
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.ttl.is_some() || self.walltime.is_some() || self.is_uncollected()
    }

    pub(crate) fn notice(&self) -> Duration {
        Duration::from_millis(self.notice_ms)
    }

    pub fn revision(&self) -> u64 {
        self.details.last_resize.as_ref().map_or(0, |last| last.revision)
    }

    /// Whether it came from the queue, and its client has yet to learn of it.
    pub fn is_uncollected(&self) -> bool {
        self.details.waited.is_some_and(|waited| !waited.collected)
    }

    /// Whether work may run in it that its launcher would stop.
    pub fn is_supervised(&self) -> bool {
        self.supervised && !self.is_uncollected()
    }

    /// Whether it is revoked, as the reason with which it is then to end.
    pub fn revocation(&self) -> Option<EndReason> {
        let reason = self.details.preempted_for.map_or(EndReason::Revoked, |_| EndReason::Preempted);
        self.details.revoked.as_ref().map(|_| reason)
    }

    /// From SIGTERM to SIGKILL.
    pub fn grace(&self) -> Duration {
        self.grace.unwrap_or(self.notice() / 2)
    }

    pub(crate) fn may_be_preempted(&self) -> bool {
        self.preemptible || self.details.borrowed
    }

    /// The priority with which it grows. What is borrowed stands behind everyone.
    pub(crate) fn rank(&self) -> i32 {
        if self.details.borrowed { i32::MIN } else { self.priority }
    }

    /// What its custom evaluators hold.
    pub fn companions(&self) -> impl Iterator<Item = &ResourceAllocated> {
        self.details.rules.iter().filter_map(|rule| rule.companion.as_deref())
    }

    /// Whether it has a placement on the node. A companion is none.
    pub fn is_placed_on(&self, node: &str) -> bool {
        self.placements.iter().any(|placement| placement.node == node)
    }

    /// See [`LastResize::vacated`].
    pub fn vacated(&self) -> &[Name] {
        self.details.last_resize.as_ref().map_or(&[], |last| &last.vacated)
    }

    pub(crate) fn check_size(&self) -> Result<(), Error> {
        // The numbers of a placement or a card, with their tags, when all are set.
        const PLACEMENT: usize = 64;
        const CARD: usize = 28;
        // One placement is bounded by the limits on a report, and its rules by those on a request.
        if self.placements.len() <= 1 {
            return Ok(());
        }
        let bytes = self.placements.iter().map(|placement| {
            PLACEMENT
                + placement.node.len()
                + placement.address.len()
                + placement.image.as_deref().map_or(0, Name::len)
                + placement.gpus.iter().map(|gpu| CARD + gpu.id.len()).sum::<usize>()
                + placement.resources.weight(|_| 0)
        });
        let bytes = bytes.chain(self.details.rules.iter().map(Rule::greatest_weight));
        let fits = self.placements.len() <= MAX_PLACEMENTS && bytes.sum::<usize>() <= MAX_PLACEMENT_BYTES;
        if fits { Ok(()) } else { Err(Error::TooLarge) }
    }

    pub fn cost(&self) -> Cost {
        self.walltime.map_or_else(Cost::default, |walltime| Cost::of(&self.placements, walltime))
    }

    pub fn walltime_left(&self, now: Time) -> Option<Duration> {
        self.walltime.map(|walltime| now.until(self.granted_at + walltime))
    }

    /// About how many bytes it takes, for those who fill messages and buffers.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.placements.iter().map(placement_weight).sum::<usize>()
            + self.key.len()
            + self.terms.weight()
            + self.details.weight()
    }
}

pub(super) fn placement_weight(placement: &ResourceAllocated) -> usize {
    size_of::<ResourceAllocated>()
        + placement.node.len()
        + placement.address.len()
        + placement.image.as_deref().map_or(0, Name::len)
        + placement.gpus.iter().map(|gpu| size_of_val(gpu) + gpu.id.len()).sum::<usize>()
        + placement.resources.weight(|_| 0)
}

/// Trouble with the hardware under a placement, or with its use.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Alert {
    /// Empty for an idle allocation.
    pub node: Name,
    pub kind: AlertKind,
    /// Empty unless the kind is about a GPU.
    pub gpu: Name,
}

impl Alert {
    pub(crate) fn concerns(&self, placement: &ResourceAllocated) -> bool {
        self.node == placement.node
            && (self.gpu.is_empty() || placement.gpus.iter().any(|gpu| gpu.id == self.gpu))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AlertKind {
    NodeLost,
    NodeRebooted,
    GpuMissing,
    GpuUnhealthy,
    Idle,
}
