//! The thread that commits: one sync for all that gathered during the last one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_journal::{Batch, Commit, Error, Journal};
use allotment_ledger::{Event, Ledger, Settings, View, encode_some_events};

use super::log::Round;
use super::{Core, Engine, RunError, notices, replay};

/// A crash gives a walltime back at most this much.
const STORE_TIME_EVERY: Duration = Duration::from_secs(60);
/// Between commits that only delete old history, so that they leave the disk to others.
const TRIM_EVERY: Duration = Duration::from_millis(20);
const RECOVER_EVERY: Duration = Duration::from_secs(1);
/// A batch is the unit in which history is read back and deleted.
const BATCH_BYTES: usize = 192 * 1024;

/// State beside the ledger that follows what is committed. Its methods hold up every reply.
pub(crate) trait Follower {
    /// The ledger has been built from the journal.
    fn reset(&self, view: &View);
    /// Before the replies that rest on `events` go out.
    fn follow(&self, events: &[Event]);
}

pub(crate) struct Writer {
    engine: Arc<Engine>,
    journal: Box<dyn Journal>,
    dir: PathBuf,
}

impl Writer {
    pub(super) fn new(engine: Arc<Engine>, journal: Box<dyn Journal>, dir: &Path) -> Self {
        Self { engine, journal, dir: dir.to_owned() }
    }

    /// Blocks until the engine is closed, or the journal proves damaged.
    pub fn run(mut self, follower: &impl Follower) -> Result<(), RunError> {
        let log = self.engine.log.clone();
        let _guard = log.fail_on_panic();
        loop {
            let patience = if self.journal.head().untrimmed { TRIM_EVERY } else { STORE_TIME_EVERY };
            if let Some(round) = log.next_round(patience) {
                let last = round.last;
                match self.commit(round, follower) {
                    Ok(()) if last => return Ok(()),
                    Ok(()) => continue,
                    Err(error) => {
                        log.fail();
                        tracing::error!(%error, "a commit failed; refusing calls until the journal can be written");
                    }
                }
            }
            if !self.recover(follower)? {
                return Ok(());
            }
        }
    }

    fn commit(&mut self, round: Round, follower: &impl Follower) -> Result<(), Error> {
        let Round { events, time, chunk, timed, .. } = round;
        let last_seq = self.journal.head().last_seq + events.len() as u64;
        let (began, batches) = (Instant::now(), batches(&events));
        self.journal.commit(&Commit {
            batches: &batches,
            time_ms: time.0,
            snapshot: chunk.as_ref(),
            keep_from: (last_seq + 1).saturating_sub(self.engine.keep_events),
        })?;
        let (events, bytes) = (Arc::new(events), batches.iter().map(|batch| batch.payload.len()).sum());
        self.engine.commits.note(&events, bytes, began.elapsed());
        // Watchers first, so that whoever has a reply can already read its event.
        self.engine.feed.publish(self.journal.head(), &events, bytes);
        self.engine.holdings.follow(&events);
        follower.follow(&events);
        self.engine.attendance.follow(&events);
        self.engine.log.committed(last_seq);
        timed.into_iter().for_each(|stored| _ = stored.send(()));
        events.iter().for_each(notices::log);
        Ok(())
    }

    /// The ledger in memory is ahead of the disk, so it is built again from what the journal holds.
    /// False if the engine closed first.
    fn recover(&mut self, follower: &impl Follower) -> Result<bool, RunError> {
        let engine = &self.engine;
        // Frees its memory before the new one needs as much.
        engine.core.blocking_lock().ledger =
            Ledger::new(engine.ledger_id, Settings::clone(&engine.settings()));
        let mut ledger = loop {
            if engine.log.closes_within(RECOVER_EVERY) {
                return Ok(false);
            }
            let recovered = self.journal.recover().map_err(RunError::from);
            match recovered.and_then(|()| replay::replay(&*self.journal, &engine.settings(), &self.dir)) {
                Ok(ledger) => break ledger,
                Err(RunError::Journal(error @ Error::Storage { .. })) => {
                    tracing::debug!(%error, "still failing")
                }
                Err(fatal) => return Err(fatal),
            }
        };
        let head = self.journal.head();
        let mut core = engine.core.blocking_lock();
        ledger.configure(Settings::clone(&engine.settings()));
        engine.liveness.clear();
        engine.attendance.clear();
        engine.holdings.reset(&ledger.view());
        engine.feed.restart(head);
        follower.reset(&ledger.view());
        engine.note_resumed();
        engine.log.reopen(ledger.seq(), ledger.now());
        *core = Core::new(ledger, &head, engine.keep_events);
        tracing::info!("the journal can be written again");
        Ok(true)
    }
}

fn batches(mut events: &[Event]) -> Vec<Batch> {
    let mut batches = Vec::new();
    while let Some(first) = events.first() {
        let (count, payload) = encode_some_events(events, BATCH_BYTES);
        batches.push(Batch { first_seq: first.seq, count: count as u32, payload });
        events = &events[count..];
    }
    batches
}
