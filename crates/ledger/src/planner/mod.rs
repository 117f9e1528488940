//! Works out what a request would get, and why not.
//!
//! It has shared references only, so it can change nothing. A question about the future is asked of a [`Cluster`]
//! with some nodes laid over it.

mod admission;
mod bookings;
mod claims;
mod cluster;
mod companions;
mod gpus;
mod needs;
pub(crate) mod placement;
mod ports;
mod reservations;
mod resize;

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::Terms;

pub(crate) use admission::{Miss, Offer};
pub use bookings::{BookingDecision, BookingSearch};
pub(crate) use bookings::{Placed, Trouble};
pub(crate) use cluster::Cluster;

use placement::Mix;
pub(crate) use reservations::{PlanSearch, Planned};
pub use resize::{PlacementChange, Resize};

use crate::schedule::Schedule;
use crate::state::{Allocations, Nodes, Pools, State, Tenants, Waitlist};
use crate::timers::Leases;
use crate::{Allocation, AllocationId, Rejection, Settings, Time, Waiting};

/// The answer to a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Granted(Arc<Allocation>),
    /// The call was made before, so this is its earlier result, with how the allocation stands now.
    Repeated(Arc<Allocation>, Renewal),
    Rejected(Box<Rejection>),
    /// With why, unless it is about to be granted.
    Waiting(Arc<Waiting>, Option<Box<Rejection>>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    /// `ttl` is `None` for an allocation that has no lease.
    Renewed {
        ttl: Option<Duration>,
        walltime_left: Option<Duration>,
    },
    Revoked,
    WalltimeOver,
    Unknown,
}

pub(crate) struct Planner<'a> {
    state: &'a State,
    schedule: &'a Schedule,
    leases: &'a Leases,
    mix: &'a Mix,
    settings: &'a Settings,
    // The rest are the state's.
    now: Time,
    nodes: &'a Nodes,
    pools: &'a Pools,
    allocations: &'a Allocations,
    tenants: &'a Tenants,
    waitlist: &'a Waitlist,
}

impl<'a> Planner<'a> {
    pub fn new(
        state: &'a State,
        schedule: &'a Schedule,
        leases: &'a Leases,
        mix: &'a Mix,
        settings: &'a Settings,
    ) -> Self {
        let (now, nodes, pools) = (state.now(), state.nodes(), state.pools());
        let (allocations, tenants, waitlist) = (state.allocations(), state.tenants(), state.waitlist());
        Self { state, schedule, leases, mix, settings, now, nodes, pools, allocations, tenants, waitlist }
    }

    /// As it is now.
    fn cluster(&self) -> Cluster<'a> {
        Cluster::new(self.nodes, self.pools, self.schedule)
    }

    fn notice(&self, terms: &Terms) -> Duration {
        terms.notice_beside(self.settings.notice)
    }

    fn ends_by(&self, allocation: &Allocation) -> Option<Time> {
        self.leases.ends_by(allocation)
    }

    /// What a renewal for the lease's period would answer.
    pub(crate) fn standing(&self, id: AllocationId) -> Renewal {
        let Some(allocation) = self.state.allocation(id) else { return Renewal::Unknown };
        match allocation.walltime_left(self.now) {
            _ if allocation.details.revoked.is_some() => Renewal::Revoked,
            Some(Duration::ZERO) => Renewal::WalltimeOver,
            walltime_left => Renewal::Renewed { ttl: allocation.ttl, walltime_left },
        }
    }
}
