//! The machines that an autoscaler could start. What they could serve may wait, although no node could serve it now.

use std::time::Duration;

use allotment_resources::{Name, ResourceAvailable, ResourceRequest};

use crate::{Ledger, Rejection, RejectionKind, Time, Wait};

/// An autoscaler repeats them every few seconds. After this, it is gone for good.
const KEPT: Duration = Duration::from_hours(1);

#[derive(Default)]
pub(super) struct Expected {
    machines: Vec<ResourceAvailable>,
    until: Time,
    /// The node that has joined since the last pass through the queue.
    pub newcomer: Option<Name>,
}

impl Expected {
    pub fn any(&self, now: Time) -> bool {
        now < self.until
    }

    /// How many kinds of machine could take some of it.
    pub fn choice(&self, request: &ResourceRequest) -> usize {
        self.machines.iter().filter(|machine| could_take(machine, request)).count()
    }
}

pub(super) fn could_take(node: &ResourceAvailable, request: &ResourceRequest) -> bool {
    request.need.demands().any(|(demand, _)| node.can_fulfill(demand))
}

impl Ledger {
    /// One of each kind, in place of those that were expected before.
    pub fn expect(&mut self, machines: Vec<ResourceAvailable>) {
        self.expected = Expected { machines, until: self.now() + KEPT, newcomer: None };
    }

    /// Whether each of its processes would fit one of them.
    pub fn expects_machine_for(&self, request: &ResourceRequest) -> bool {
        let fits = |(demand, _)| self.expected.machines.iter().any(|machine| machine.can_fulfill(demand));
        self.expected.any(self.now()) && request.need.demands().all(fits)
    }

    pub(crate) fn expected_machines(&self) -> &[ResourceAvailable] {
        &self.expected.machines
    }

    /// Whether a request that got this rejection may join the queue.
    pub fn may_wait(&self, request: &ResourceRequest, wait: Wait, rejection: &Rejection) -> bool {
        let is_expected = || {
            self.expects_machine_for(request)
                && self.pools().shortfalls(&request.pools, RejectionKind::Never).is_empty()
        };
        rejection.kind == RejectionKind::NotNow
            || (rejection.quota.is_none() && rejection.booked.is_none() && (wait.for_nodes || is_expected()))
    }
}
