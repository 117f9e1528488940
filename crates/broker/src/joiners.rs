//! Commands that have joined an allocation, each known by a stream that it or its node's agent keeps open. While there are any, an
//! ending tells them to stop, and takes effect when the last has gone.
//!
//! None of this is stored: after a restart they open their streams again.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allotment_engine::Engine;
use allotment_ledger::{AllocationId, EndReason, Ledger};
use allotment_resources::Name;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// A command that has just exited may be followed by a release before its stream is seen to close.
const CLOSING: Duration = Duration::from_millis(250);
const CLOSING_STEP: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Joined {
    streams: usize,
    /// The ending that waits for them, and who asked for it.
    ending: Option<(EndReason, Name)>,
    /// Cancelled once there is one.
    released: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Joiners {
    by_allocation: Mutex<HashMap<AllocationId, Joined>>,
    /// Of that map, so that most releases take no lock.
    len: AtomicUsize,
}

/// One command's stream, until it is dropped.
pub(crate) struct Joiner {
    joiners: Arc<Joiners>,
    engine: Arc<Engine>,
    id: AllocationId,
    pub released: CancellationToken,
}

impl Joiners {
    /// Call it in a turn that finds the allocation live.
    pub fn join(self: &Arc<Self>, engine: &Arc<Engine>, id: AllocationId) -> Joiner {
        let mut all = self.by_allocation.lock();
        let joined = all.entry(id).or_default();
        joined.streams += 1;
        let released = joined.released.clone();
        self.len.store(all.len(), Ordering::Relaxed);
        Joiner { joiners: self.clone(), engine: engine.clone(), id, released }
    }

    pub fn any_in(&self, id: AllocationId) -> bool {
        self.len.load(Ordering::Relaxed) > 0 && self.by_allocation.lock().contains_key(&id)
    }

    /// Like `any_in`, once the streams of commands that have ended have had a moment to close.
    pub async fn stay_in(&self, id: AllocationId) -> bool {
        let mut until = None;
        while self.any_in(id) {
            if Instant::now() >= *until.get_or_insert_with(|| Instant::now() + CLOSING) {
                return true;
            }
            sleep(CLOSING_STEP).await;
        }
        false
    }

    /// If commands have joined the allocation, tells them to stop, and ends it for `reason` when they have.
    pub fn defer(&self, ledger: &mut Ledger, id: AllocationId, reason: EndReason, actor: &Name) -> bool {
        if ledger.allocation(id).is_none() {
            return false;
        }
        let mut all = self.by_allocation.lock();
        let Some(joined) = all.get_mut(&id) else { return false };
        joined.ending.get_or_insert_with(|| (reason, actor.clone()));
        joined.released.cancel();
        ledger.stop_work(id);
        true
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        let mut all = self.joiners.by_allocation.lock();
        let Entry::Occupied(mut joined) = all.entry(self.id) else { return };
        joined.get_mut().streams -= 1;
        if joined.get().streams > 0 {
            return;
        }
        let ending = joined.remove().ending;
        self.joiners.len.store(all.len(), Ordering::Relaxed);
        if let Some((reason, actor)) = ending {
            let (engine, id) = (self.engine.clone(), self.id);
            let finish = move |ledger: &mut Ledger| {
                ledger.act_for(&actor);
                ledger.finish(id, reason)
            };
            tokio::spawn(async move { engine.call(finish).await });
        }
    }
}
