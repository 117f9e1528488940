//! The table of sessions, which follows the committed events.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allotment_ledger::{Allocation, AllocationChange, AllocationId, Change, Event, View};
use dashmap::DashMap;

use super::session::Session;
use super::{Profiling, unix_ms};

/// From a grant until its report is stored, which may be a moment after its end.
#[derive(Default)]
pub(super) struct Sessions {
    by_number: DashMap<u64, Arc<Session>>,
    count: AtomicUsize,
}

impl Sessions {
    fn len(&self) -> usize {
        self.count.load(Ordering::Acquire)
    }

    pub fn get(&self, id: AllocationId) -> Option<Arc<Session>> {
        // Where nobody uses rules, a release looks nothing up.
        if self.len() == 0 {
            return None;
        }
        self.by_number.get(&id.number).filter(|session| session.id == id).map(|session| session.clone())
    }
}

impl Profiling {
    /// They are committed.
    pub fn follow(&self, events: &[Event]) {
        for event in events {
            match &event.change {
                Change::Allocation(change, allocation) if !allocation.details.rules.is_empty() => {
                    self.follow_change(*change, allocation, event.unix_ms);
                }
                Change::Judged(_, allocation) => self.update(allocation),
                _ => {}
            }
        }
    }

    fn follow_change(&self, change: AllocationChange, allocation: &Arc<Allocation>, unix_ms: i64) {
        match change {
            AllocationChange::Granted => _ = self.open_if_room(allocation),
            AllocationChange::Resized => self.update(allocation),
            AllocationChange::Ended(_) => {
                if let Some(session) = self.sessions.get(allocation.id) {
                    session.state().end(unix_ms);
                    self.judge_queue.add(&session);
                }
            }
            // No agent needs to hear of these.
            AllocationChange::Revoked
            | AllocationChange::LeaseExtended
            | AllocationChange::Alerted
            | AllocationChange::Collected => {
                return self.update(allocation);
            }
        }
        self.companions.wake_nodes(allocation);
    }

    fn update(&self, allocation: &Arc<Allocation>) {
        if let Some(session) = self.sessions.get(allocation.id) {
            session.state().update(allocation);
        }
    }

    fn open_if_room(&self, allocation: &Arc<Allocation>) -> Option<Arc<Session>> {
        if self.sessions.len() >= self.settings().max_profiled {
            self.judge_queue.turn_away(allocation.id);
            return None;
        }
        Some(self.open(allocation))
    }

    fn open(&self, allocation: &Arc<Allocation>) -> Arc<Session> {
        let session = Arc::new(Session::new(allocation, self.settings().sample_period));
        self.companions.add(allocation, &session);
        self.sessions.by_number.insert(allocation.id.number, session.clone());
        self.sessions.count.fetch_add(1, Ordering::Release);
        session
    }

    pub(super) fn retire(&self, session: &Session) {
        if self.sessions.by_number.remove(&session.id.number).is_some() {
            self.sessions.count.fetch_sub(1, Ordering::Release);
            let allocation = session.state().allocation.clone();
            self.companions.remove(&allocation);
        }
    }

    /// Sessions that outlive a failed write keep their samples, and state their verdicts again.
    pub(super) fn match_sessions(&self, view: &View) {
        for session in self.sessions.by_number.iter() {
            match view.allocation(session.id.number) {
                Some(allocation) => session.state().update(&allocation),
                None => session.state().end(unix_ms()),
            }
            self.judge_queue.add(&session);
        }
        let is_new = |allocation: &&Arc<Allocation>| {
            !allocation.details.rules.is_empty() && self.sessions.get(allocation.id).is_none()
        };
        for allocation in view.followed_allocations().filter(is_new) {
            let age = Duration::from_millis((unix_ms() - allocation.granted_unix_ms).try_into().unwrap_or(0));
            self.open_if_room(allocation).inspect(|session| session.state().gaps.add(age));
        }
        for allocation in view.ended_profiled().filter(is_new) {
            if allocation.details.rules.iter().any(|rule| !rule.verdict.is_complete()) {
                let session = self.open(allocation);
                session.state().abandon();
                self.judge_queue.add(&session);
            }
        }
    }
}
