//! Taking the lead, and the upkeep that goes with it: the lease, and compaction.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::EtcdJournal;
use super::state::State;
use super::store::{Condition, Operation, StoreError};
use crate::Error;
use crate::frame::Stamp;

/// So the lease outlasts an election among etcd's own members.
const RENEWALS_PER_LEASE: u32 = 6;
/// Of what has been written, between compactions.
const COMPACT_AFTER_BYTES: u64 = 32 << 20;

pub(super) struct Term {
    pub lease: i64,
    renewed: Instant,
    /// Compaction lags by one period, which spares others who read recent revisions.
    compact_to: i64,
    pub uncompacted: u64,
}

impl EtcdJournal {
    /// It succeeds only from the very head that was last read, so a new leader has nothing to catch up on.
    pub(super) fn take_lead(&mut self) -> Result<bool, Error> {
        if self.leader.is_some() {
            return Ok(false);
        }
        let (space, state, renewed) = (&self.space, self.state, self.space.store.now());
        let lease = space.persist(|store| store.grant_lease(self.options.lease))?;
        let compact_to = space.meter.revision.load(Relaxed);
        self.term = Some(Term { lease, renewed, compact_to, uncompacted: state.uncompacted });
        let changes = vec![
            Operation::Put { key: space.leader(), value: self.options.name.clone().into(), lease },
            // What the last leader staged, and never committed.
            Operation::Delete(space.batches(state.last_seq + 1..u64::MAX)),
            Operation::Delete(space.snapshots(state.replay_from()..u64::MAX)),
        ];
        let next = State { stamp: Stamp { epoch: state.stamp.epoch + 1, ..state.stamp }, lease, ..state };
        match self.move_head(next, changes, Some(Condition::ChangedAt(space.leader(), 0))) {
            Ok(()) => (self.writes, self.leader) = (true, Some(self.options.name.clone())),
            Err(Error::Deposed) => {}
            Err(error) => return Err(error),
        }
        Ok(self.writes)
    }

    /// It runs on the writer's own thread, so a leader that hangs loses its lease.
    pub(super) fn keep_up(&mut self) -> Result<(), Error> {
        let (Some(term), store) = (&mut self.term, &self.space.store) else { return Ok(()) };
        let now = store.now();
        if now >= term.renewed + self.options.lease / RENEWALS_PER_LEASE {
            match store.renew_lease(term.lease) {
                Ok(true) => term.renewed = now,
                Ok(false) => return Err(Error::Deposed),
                Err(error) => tracing::debug!(%error, "cannot renew the lease in etcd"),
            }
        }
        term.uncompacted += self.space.meter.written.swap(0, Relaxed);
        if self.options.compacts && term.uncompacted >= COMPACT_AFTER_BYTES {
            if let Err(StoreError::Refused(error)) = store.compact(term.compact_to) {
                tracing::warn!("cannot compact etcd, which will fill unless it compacts itself: {error}");
            }
            (term.compact_to, term.uncompacted) = (self.space.meter.revision.load(Relaxed), 0);
        }
        Ok(())
    }
}
