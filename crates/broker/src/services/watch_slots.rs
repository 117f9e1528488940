//! Counts open watches, in all and of each caller.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allotment_access::Rights;
use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use allotment_resources::Name;
use tonic::Code;

use crate::access::Caller;

/// Enough for every running job of a large cluster to watch its own allocation.
const IN_ALL: usize = 100_000;
/// For a caller who is no operator, so that one tenant cannot keep the others from their news.
const OF_ONE: usize = 25_000;

#[derive(Default)]
pub(super) struct WatchSlots(Mutex<(usize, HashMap<Name, usize>)>);

/// One watch's, until it is dropped.
pub(super) struct WatchSlot(Arc<WatchSlots>, Name);

impl WatchSlots {
    fn counts(&self) -> MutexGuard<'_, (usize, HashMap<Name, usize>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> usize {
        self.counts().0
    }

    pub fn take(self: &Arc<Self>, caller: &Caller) -> Result<WatchSlot, Failure> {
        let (all, by_caller) = &mut *self.counts();
        let message = if *all >= IN_ALL {
            format!("{IN_ALL} watches are open, the most allowed; close some")
        } else if caller.rights != Some(Rights::Operator) && by_caller.get(&caller.name) >= Some(&OF_ONE) {
            format!("{} has {OF_ONE} watches open, the most for one caller; close some", caller.name)
        } else {
            *all += 1;
            *by_caller.entry(caller.name.clone()).or_default() += 1;
            return Ok(WatchSlot(self.clone(), caller.name.clone()));
        };
        Err(Failure::new(Code::ResourceExhausted, ErrorReason::LimitReached, message))
    }
}

impl Drop for WatchSlot {
    fn drop(&mut self) {
        let (all, by_caller) = &mut *self.0.counts();
        *all -= 1;
        if *by_caller.entry(self.1.clone()).and_modify(|open| *open -= 1).or_default() == 0 {
            by_caller.remove(&self.1);
        }
    }
}
