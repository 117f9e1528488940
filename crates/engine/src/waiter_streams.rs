//! The clients that have a stream open on a waiting request. That keeps its place without any call.

use std::sync::Arc;

use allotment_ledger::{AllocationChange, Change, Event, Time};
use dashmap::DashMap;
use tokio_util::sync::CancellationToken;

use crate::Engine;

#[derive(Default)]
struct Waiter {
    streams: usize,
    /// When the last of them closed.
    left: Time,
    over: CancellationToken,
}

/// By the number of the request. An entry goes with its request.
#[derive(Default)]
pub struct WaiterStreams(DashMap<u64, Waiter>);

/// One stream's, until it is dropped.
pub struct WaiterStream {
    engine: Arc<Engine>,
    number: u64,
    over: CancellationToken,
}

impl WaiterStream {
    /// Call it in a turn that finds the request waiting, so that its end cannot be missed.
    pub fn new(engine: &Arc<Engine>, number: u64) -> Self {
        let mut waiter = engine.waiter_streams.0.entry(number).or_default();
        waiter.streams += 1;
        Self { engine: engine.clone(), number, over: waiter.over.clone() }
    }

    /// Until the request has left the queue, or the ledger has been built anew.
    pub async fn over(&self) {
        self.over.cancelled().await;
    }
}

impl Drop for WaiterStream {
    fn drop(&mut self) {
        // Once it is over, an entry of this number is another stream's.
        if let Some(mut waiter) =
            self.engine.waiter_streams.0.get_mut(&self.number).filter(|_| !self.over.is_cancelled())
        {
            (waiter.streams, waiter.left) = (waiter.streams - 1, self.engine.liveness.now());
        }
    }
}

impl WaiterStreams {
    pub(crate) fn last_seen(&self, number: u64, now: Time) -> Option<Time> {
        self.0.get(&number).map(|waiter| if waiter.streams > 0 { now } else { waiter.left })
    }

    /// The events are committed.
    pub(crate) fn follow(&self, events: &[Event]) {
        for event in events {
            let left = match &event.change {
                Change::Allocation(AllocationChange::Granted, allocation) => {
                    allocation.details.waited.map(|it| it.id)
                }
                Change::Dequeued(_, waiting) => Some(waiting.id),
                _ => None,
            };
            if let Some((_, waiter)) = left.and_then(|id| self.0.remove(&id.number())) {
                waiter.over.cancel();
            }
        }
    }

    pub(crate) fn clear(&self) {
        self.0.retain(|_, waiter| {
            waiter.over.cancel();
            false
        });
    }
}
