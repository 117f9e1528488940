//! A booking: resources that are kept for a span of wall-clock time. A scheduled drain is one that nobody may use.

use std::time::Duration;

use allotment_resources::{Name, ResourceAllocated, ResourceRequest, Terms};
use serde::{Deserialize, Serialize};

use crate::{Allocation, Holdings, Time};

/// The start of each scheduled drain's name.
pub const DRAIN_PREFIX: &str = "drain:";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Booking {
    pub name: Name,
    /// Its tenant and user own it. A drain has neither.
    pub request: ResourceRequest,
    /// Who of the tenant may use it beside its owner. Sorted.
    pub users: Box<[Name]>,
    pub whole_tenant: bool,
    /// The reason, if it is a drain.
    pub drain: Option<Name>,
    pub from_unix_ms: i64,
    /// `i64::MAX` for a drain that lasts until it is undone.
    pub until_unix_ms: i64,
    /// From its start, in ledger time.
    pub unused_after: Duration,
    /// Tells a retry from another booking of the same name.
    pub key: Name,
    /// Of what was asked for, which a retry must ask for too.
    pub fingerprint: u64,
    /// By node.
    pub placements: Box<[ResourceAllocated]>,
    /// Older allocations that name it belong to an earlier booking of the same name.
    pub first_grant: u64,
    /// It is stored, so a clock that steps back does not undo the start.
    pub started_at: Option<Time>,
    pub is_used: bool,
    /// Why it may not get all that it has booked.
    pub warning: Option<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BookingChange {
    Booked,
    Started,
    Moved,
    /// Its warning is set, changed or cleared.
    Warned,
    Ended(BookingEnd),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BookingEnd {
    Over,
    Cancelled,
    Unused,
}

/// What a booking holds a part of.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Site {
    Node(Name),
    Pool(Name),
}

impl Booking {
    /// One that has started lies before any time that the clock may show.
    pub(crate) fn start(&self) -> i64 {
        if self.started_at.is_some() { i64::MIN } else { self.from_unix_ms }
    }

    pub fn length(&self) -> Duration {
        Duration::from_millis(self.until_unix_ms.abs_diff(self.from_unix_ms))
    }

    /// Each once, sorted.
    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.placements.chunk_by(|a, b| a.node == b.node).map(|same| &same[0].node)
    }

    pub(crate) fn sites(&self) -> impl Iterator<Item = Site> {
        let pools = self.request.pools.iter().map(|(pool, _)| Site::Pool(pool.clone()));
        self.nodes().cloned().map(Site::Node).chain(pools)
    }

    pub(crate) fn admits(&self, terms: &Terms) -> bool {
        let is_named = || terms.user == self.request.user || self.users.binary_search(&terms.user).is_ok();
        self.drain.is_none() && terms.tenant == self.request.tenant && (self.whole_tenant || is_named())
    }

    /// Whether the allocation was granted out of it.
    pub(crate) fn has_member(&self, allocation: &Allocation) -> bool {
        allocation.booking == self.name && allocation.id.number >= self.first_grant
    }

    pub fn holdings(&self) -> Holdings {
        Holdings::of_parts(self.placements.iter(), &self.request.pools)
    }

    /// What its node shows while it is drained. It names the booking, so that its end undoes no other drain.
    pub(crate) fn drain_reason(&self) -> Option<Name> {
        let reason = self.drain.as_ref()?;
        Some(if reason.is_empty() { self.name.clone() } else { format!("{reason} ({})", self.name).into() })
    }

    /// About how many bytes it takes in a message.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.name.len()
            + self.request.terms.weight()
            + self.request.pools.weight(|_| 0)
            + self.users.iter().chain(&self.warning).chain(&self.drain).map(|it| 4 + it.len()).sum::<usize>()
            + self.placements.iter().map(super::allocation::placement_weight).sum::<usize>()
    }
}
