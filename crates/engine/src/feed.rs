//! Committed events, for watchers: the newest from a ring in memory, older ones from the journal.
//!
//! Each watcher keeps its own cursor and nothing is queued for it, so a slow one holds nobody up.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, RwLock};

use allotment_journal::{Head, Reader};
use allotment_ledger::{Event, ReplayError, decode_events};
use tokio::sync::{Semaphore, watch};

use crate::watch_wakeups::{Subject, Wakeup, WatchWakeups};

/// As the events are stored: some 50,000 of them, which take some six times as much memory.
const RING_BYTES: usize = 3 << 20;
/// About a thousand events, which is a millisecond's work.
const READ_BYTES: usize = 64 * 1024;

/// Consecutive events.
pub type Run = Arc<Vec<Event>>;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Journal(#[from] allotment_journal::Error),
    #[error(transparent)]
    Decode(#[from] ReplayError),
    #[error("the broker is stopping")]
    Stopping,
}

#[derive(Default)]
struct Ring {
    /// Each has events, and its stored size.
    runs: VecDeque<(Run, usize)>,
    bytes: usize,
}

pub struct Feed {
    head: watch::Sender<Head>,
    ring: RwLock<Ring>,
    watch_wakeups: WatchWakeups,
    reader: Arc<dyn Reader>,
    /// One, so that any number of watchers who are behind take one core between them.
    reading: Semaphore,
}

impl Feed {
    pub(crate) fn new(head: Head, reader: Box<dyn Reader>) -> Self {
        let (head, ring) = (watch::Sender::new(head), RwLock::default());
        Self {
            head,
            ring,
            watch_wakeups: WatchWakeups::default(),
            reader: reader.into(),
            reading: Semaphore::new(1),
        }
    }

    pub fn head(&self) -> Head {
        *self.head.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Head> {
        self.head.subscribe()
    }

    pub fn wakeup(&self, subjects: Vec<Subject>) -> Wakeup {
        self.watch_wakeups.set(subjects, || self.head().last_seq)
    }

    pub(crate) fn publish(&self, head: Head, events: &Run, bytes: usize) {
        if self.head.receiver_count() == 0 {
            return self.restart(head);
        }
        let mut ring = self.ring.write().unwrap_or_else(PoisonError::into_inner);
        if !events.is_empty() {
            ring.runs.push_back((events.clone(), bytes));
            ring.bytes += bytes;
        }
        // They are freed once the lock is released.
        let mut dropped = Vec::new();
        while ring.bytes > RING_BYTES
            && let Some((run, bytes)) = ring.runs.pop_front()
        {
            ring.bytes -= bytes;
            dropped.push(run);
        }
        drop(ring);
        self.watch_wakeups.wake(events, || _ = self.head.send_replace(head));
    }

    /// Moves to `head` without the events that lead there, which watchers then read from the journal.
    pub(crate) fn restart(&self, head: Head) {
        let old = std::mem::take(&mut *self.ring.write().unwrap_or_else(PoisonError::into_inner));
        self.watch_wakeups
            .wake_all(self.head().last_seq + 1..=head.last_seq, || _ = self.head.send_replace(head));
        drop(old);
    }

    /// A run that holds the committed event `seq`.
    pub async fn read(&self, seq: u64) -> Result<Run, ReadError> {
        if let Some(run) = self.in_ring(seq) {
            return Ok(run);
        }
        let _turn = self.reading.acquire().await;
        let reader = self.reader.clone();
        tokio::task::spawn_blocking(move || in_journal(&*reader, seq))
            .await
            .map_err(|_| ReadError::Stopping)?
    }

    /// Like `read`, without a runtime.
    pub fn blocking_read(&self, seq: u64) -> Result<Run, ReadError> {
        self.in_ring(seq).map_or_else(|| in_journal(&*self.reader, seq), Ok)
    }

    fn in_ring(&self, seq: u64) -> Option<Run> {
        let ring = self.ring.read().unwrap_or_else(PoisonError::into_inner);
        let after = ring.runs.partition_point(|(run, _)| run[0].seq <= seq);
        let (run, _) = &ring.runs[after.checked_sub(1)?];
        (seq - run[0].seq < run.len() as u64).then(|| run.clone())
    }
}

fn in_journal(reader: &dyn Reader, seq: u64) -> Result<Run, ReadError> {
    let mut events = Vec::new();
    for batch in reader.batches(seq, READ_BYTES)? {
        events.append(&mut decode_events(&batch.payload)?);
    }
    Ok(Arc::new(events))
}
