//! When to take a snapshot, and the thread that feeds it to the writer a piece at a time.

use std::sync::Arc;
use std::thread::JoinHandle;

use allotment_journal::{Head, SnapshotChunk};
use allotment_ledger::{Ledger, View};

use super::log::Log;

/// Replaying this many takes a fraction of a second, so a small ledger needs no snapshot sooner.
const QUICKLY_REPLAYED: u64 = 100_000;

/// Calls get three times the CPU of a snapshot when they compete, and the snapshot still ends.
const NICENESS: i32 = 5;

pub(super) struct Snapshots {
    /// The event as of which the last one was started.
    seq: u64,
    least_apart: u64,
    encoding: Option<JoinHandle<()>>,
}

impl Snapshots {
    pub fn new(head: &Head, keep_events: u64) -> Self {
        // History is deleted only behind a snapshot, so a short one needs them more often.
        Self {
            seq: head.snapshot_seq.unwrap_or(0),
            least_apart: QUICKLY_REPLAYED.min(keep_events),
            encoding: None,
        }
    }

    /// One is due after as many events as it has records. So snapshots cost no more than the events do,
    /// and a restart reads no more than twice the state.
    pub fn start_if_due(&mut self, ledger: &Ledger, log: &Arc<Log>) {
        let due = ledger.seq() - self.seq >= self.least_apart.max(ledger.records());
        if !due || self.encoding.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let (view, log, generation) = (ledger.view(), log.clone(), log.generation());
        match std::thread::Builder::new()
            .name("snapshot".into())
            .spawn(move || encode(view, &log, generation))
        {
            Ok(thread) => (self.seq, self.encoding) = (ledger.seq(), Some(thread)),
            Err(error) => tracing::warn!(%error, "cannot start a snapshot"),
        }
    }
}

fn encode(view: View, log: &Log, generation: u64) {
    let seq = view.seq;
    tracing::debug!(seq, "a snapshot began");
    // On Linux it applies to this thread alone. If it fails, calls are only a little slower.
    let _ = rustix::process::nice(NICENESS);
    let mut pieces = (0..).zip(view.snapshot()).peekable();
    while let Some((index, payload)) = pieces.next() {
        if !log.offer(generation, SnapshotChunk { seq, index, last: pieces.peek().is_none(), payload }) {
            return;
        }
    }
    tracing::debug!(seq, "a snapshot is written");
}
