//! The threads beside the common runtime, which serves the connections.

use std::io;
use std::num::NonZero;

use allotment_engine::Unavailable;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Status;

use crate::status::unavailable;

/// Calls get ten times the CPU of readers when they compete.
const READERS_NICENESS: i32 = 10;

/// They end when this is dropped.
pub(crate) struct Threads {
    /// Where the pipelines take their turns at the ledger. A runtime runs a task on the thread that woke it, so on
    /// the common one, reading, deciding and answering would follow each other on one core.
    pub decider: Handle,
    /// Where watchers' events and listings are encoded, so that no call waits behind them.
    pub readers: Handle,
    _stop: DropGuard,
}

impl Threads {
    pub fn start() -> io::Result<Self> {
        let stop = CancellationToken::new();
        let run = |name: &str, runtime: Runtime| {
            let (handle, stop) = (runtime.handle().clone(), stop.clone());
            let thread = std::thread::Builder::new().name(name.into());
            thread.spawn(move || runtime.block_on(stop.cancelled())).map(|_| handle)
        };
        let readers = Builder::new_multi_thread()
            .worker_threads(std::thread::available_parallelism().map_or(1, NonZero::get).div_ceil(2))
            .thread_name("reader")
            // On Linux it applies to one thread. If it fails, calls are only a little slower.
            .on_thread_start(|| _ = rustix::process::nice(READERS_NICENESS))
            .enable_time()
            .build()?;
        let (decider, readers) =
            (run("decider", Builder::new_current_thread().build()?)?, run("readers", readers)?);
        Ok(Self { decider, readers, _stop: stop.drop_guard() })
    }

    /// Runs a walk over a view, which may take long.
    pub async fn read<T: Send + 'static>(
        &self,
        walk: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.readers.spawn_blocking(walk).await.map_err(|_| unavailable(Unavailable::Stopping))
    }
}
