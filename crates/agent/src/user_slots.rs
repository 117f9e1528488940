//! Keeps one user of the machine from taking all the connections of a local socket.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub struct UserSlots(HashMap<u32, Arc<Semaphore>>);

impl UserSlots {
    /// `None` while the user has `most`.
    pub fn take(&mut self, uid: u32, most: usize) -> Option<OwnedSemaphorePermit> {
        self.0.retain(|_, it| Arc::strong_count(it) > 1);
        self.0.entry(uid).or_insert_with(|| Semaphore::new(most).into()).clone().try_acquire_owned().ok()
    }
}
