//! What the broker keeps beside the ledger, and brings along with each commit.

use std::sync::Arc;
use std::time::Duration;

use allotment_journal::Error;
use allotment_ledger::{Event, View};

use crate::access::Gate;
use crate::counters::Commits;
use crate::job_waiters::JobWaiters;
use crate::profiling::Profiling;

#[derive(Clone)]
pub(crate) struct Follower {
    pub gate: Arc<Gate>,
    pub profiling: Arc<Profiling>,
    pub commits: Arc<Commits>,
    pub job_waiters: Arc<JobWaiters>,
}

impl allotment_engine::Follower for Follower {
    fn lead(&self, view: &View) -> Result<(), Error> {
        // Or a token that the last leader revoked would work again for a moment.
        self.gate.refresh()?;
        self.profiling.reset(view);
        Ok(())
    }

    fn follow(&self, events: &[Event], bytes: usize, took: Duration) {
        self.commits.note(events, bytes, took);
        self.profiling.follow(events);
        self.job_waiters.follow(events);
    }
}
