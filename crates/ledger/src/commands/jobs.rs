//! What the layer of jobs needs of the ledger, beyond the calls of any launcher.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{ResourceRequest, Terms};

use crate::{
    Allocation, AllocationChange, AllocationId, Change, Event, JobChange, JobEvent, Ledger, Settings, Time,
};

impl Ledger {
    /// Stores a change of the job whose terms those are.
    ///
    /// # Panics
    /// If there is no such job or task.
    pub fn record_job(&mut self, terms: Arc<Terms>, change: JobChange) {
        self.emit(Change::Job(Box::new(JobEvent { terms, change })));
    }

    /// Those after `seq` that have yet to be taken.
    pub fn events_after(&self, seq: u64) -> &[Event] {
        &self.outbox[self.outbox.len().saturating_sub(self.seq().saturating_sub(seq) as usize)..]
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// As of the last [`advance`](Self::advance).
    pub fn unix_ms(&self) -> i64 {
        self.unix_ms
    }

    /// Whether the ready, undrained nodes and the pools could serve it if nothing were granted.
    pub fn could_serve(&self, request: &ResourceRequest) -> bool {
        self.planner().could_fit(request)
    }

    /// Gives a lease to a live allocation that has none.
    pub fn put_on_lease(&mut self, id: AllocationId, ttl: Duration) {
        if let Some(live) = self.allocation(id).filter(|live| live.ttl.is_none()) {
            let leased = live.with_terms(|terms| terms.ttl = Some(ttl));
            self.emit(Change::Allocation(AllocationChange::LeaseExtended, Arc::new(leased)));
        }
    }

    /// When the lease of a live allocation runs out, unless it is renewed.
    pub fn lease_end(&self, allocation: &Allocation) -> Option<Time> {
        let least = self.leases.grace_from + allocation.ttl?;
        Some(self.leases.timers.value(allocation.id.number)?.max(least))
    }

    /// Whether this ledger, or one that it was restored from, has granted it.
    pub fn has_granted(&self, id: AllocationId) -> bool {
        self.id_of(id.number) == Some(id)
    }

    /// Whether it was granted since the last restore, so that nothing can have happened to it unseen.
    pub fn is_own(&self, id: AllocationId) -> bool {
        id == AllocationId::new(self.id(), id.number)
    }
}
