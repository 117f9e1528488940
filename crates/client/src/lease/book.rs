//! The allocations that a client's guards hold, by id.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{Notify, watch};

use super::state::State;

#[derive(Debug, Default)]
pub(super) struct Book {
    entries: Mutex<HashMap<String, Entry>>,
    /// Each is told when an entry comes or goes.
    pub wake_renewer: Notify,
    pub wake_follower: Notify,
}

#[derive(Debug)]
struct Entry {
    state: watch::Sender<State>,
    /// One key may be acquired twice, and one allocation adopted twice.
    guards: usize,
}

impl Book {
    /// Counts one more guard. An allocation that has a guard already keeps its state.
    pub fn enter(&self, state: State) -> watch::Sender<State> {
        let mut entries = self.entries();
        let entry = entries
            .entry(state.allocation.id.clone())
            .or_insert_with(|| Entry { state: watch::Sender::new(state), guards: 0 });
        entry.guards += 1;
        self.wake_renewer.notify_one();
        self.wake_follower.notify_one();
        entry.state.clone()
    }

    /// Counts one guard less, and says whether it was the last.
    pub fn leave(&self, id: &str) -> bool {
        let mut entries = self.entries();
        let last = entries.get_mut(id).is_some_and(|entry| {
            entry.guards -= 1;
            entry.guards == 0
        });
        if last {
            entries.remove(id);
            self.wake_follower.notify_one();
        }
        last
    }

    /// Does nothing if the allocation's last guard has gone.
    pub fn modify(&self, id: &str, change: impl FnOnce(&mut State)) {
        if let Some(state) = self.entries().get(id).map(|entry| entry.state.clone()) {
            state.send_modify(change);
            if state.borrow().is_extended() {
                self.wake_renewer.notify_one();
            }
        }
    }

    /// Guards wait meanwhile, so `look` must be quick.
    pub fn for_each(&self, mut look: impl FnMut(&State)) {
        self.entries().values().for_each(|entry| look(&entry.state.borrow()));
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
