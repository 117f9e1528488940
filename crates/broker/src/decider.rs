//! The thread on which the pipelines take their turns at the ledger.
//!
//! A runtime runs a task on the thread that woke it. On the common one, reading, deciding and answering
//! would follow each other on one core while the others stood idle.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

/// The thread ends when this is dropped.
pub(crate) struct Decider {
    handle: Handle,
    _stop: DropGuard,
}

impl Decider {
    pub fn start() -> io::Result<Self> {
        let (runtime, stop) = (Builder::new_current_thread().build()?, CancellationToken::new());
        let decider = Self { handle: runtime.handle().clone(), _stop: stop.clone().drop_guard() };
        std::thread::Builder::new()
            .name("decider".into())
            .spawn(move || runtime.block_on(stop.cancelled()))?;
        Ok(decider)
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}
