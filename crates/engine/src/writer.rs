//! The thread that commits, with one sync for all that gathered during the last one. While it cannot, it
//! brings the ledger up to the journal, and tries for the lead.

use std::sync::Arc;
use std::time::Duration;

use allotment_jobs::Dispatcher;
use allotment_journal::{Batch, Commit, Error, Journal};
use allotment_ledger::{Event, Ledger, Settings, Time, View, encode_some_events};

use crate::log::PendingCommit;
use crate::snapshots::Snapshots;
use crate::ticks::Progress;
use crate::{Engine, Health, notices, replay};

/// A crash gives a walltime back at most this much.
const STORE_TIME_EVERY: Duration = Duration::from_secs(60);
/// Between commits that only delete old history, so that they leave the disk to others.
const TRIM_EVERY: Duration = Duration::from_millis(20);
const RECOVER_EVERY: Duration = Duration::from_secs(1);
/// Between a standby's looks at the journal, and so about how long a handover takes.
const FOLLOW_EVERY: Duration = Duration::from_millis(100);
/// A batch is the unit in which history is read back and deleted.
const BATCH_BYTES: usize = 192 * 1024;

/// State beside the ledger that follows what is committed. Its methods hold up every reply.
pub trait Follower {
    /// The broker is about to serve this ledger. An error stops that.
    fn lead(&self, view: &View) -> Result<(), Error>;
    /// Before the replies that rest on `events` go out. Their commit had so many bytes, and took so long.
    fn follow(&self, events: &[Event], bytes: usize, took: Duration);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The ledger in memory is worth nothing.
    Empty,
    /// It has only what is committed.
    Following,
    Leading,
}

pub struct Writer {
    engine: Arc<Engine>,
    journal: Box<dyn Journal>,
    role: Role,
    /// What the log was last told of why the broker does not serve.
    said: String,
}

impl Writer {
    pub(crate) fn new(engine: Arc<Engine>, journal: Box<dyn Journal>) -> Self {
        Self { engine, journal, role: Role::Empty, said: String::new() }
    }

    /// Builds the ledger, and leads if no other broker does. It blocks.
    pub fn start(&mut self, follower: &impl Follower) -> Result<(), Error> {
        if self.journal.is_shared() { self.stand_by(follower) } else { self.try_to_lead(follower) }
    }

    /// Blocks until the engine is closed, or the journal proves damaged.
    pub fn run(mut self, follower: &impl Follower) -> Result<(), Error> {
        let log = self.engine.log.clone();
        let _guard = log.fail_on_panic();
        let ended = loop {
            if self.leads() {
                let patience = if self.journal.head().untrimmed { TRIM_EVERY } else { STORE_TIME_EVERY };
                let Some(round) = self.begin(patience) else { continue };
                let last = round.last;
                self.finish(round, follower);
                if last {
                    break Ok(());
                }
            } else if log.closes_within(if log.is_shared { FOLLOW_EVERY } else { RECOVER_EVERY }) {
                break Ok(());
            } else if let Err(fatal) = self.stand_by(follower) {
                break Err(fatal);
            }
        };
        self.journal.resign();
        ended
    }

    pub fn leads(&self) -> bool {
        self.role == Role::Leading
    }

    /// Whether [`begin`](Self::begin) would find something at once.
    pub fn has_work(&self) -> bool {
        self.engine.log.has_work()
    }

    /// Takes what has gathered, once there is anything or `patience` is over.
    pub fn begin(&mut self, patience: Duration) -> Option<PendingCommit> {
        let round = self.engine.log.next_round(patience);
        if round.is_none() {
            self.step_down();
        }
        round
    }

    /// Commits a round, and lets its replies out. If that fails, the broker leads no longer.
    pub fn finish(&mut self, round: PendingCommit, follower: &impl Follower) {
        if let Err(error) = self.commit(round, follower) {
            self.engine.log.fail();
            if self.journal.is_shared() {
                tracing::warn!("leading no longer: {error}");
            } else {
                tracing::error!(%error, "a commit failed; refusing calls until the journal can be written");
            }
            self.step_down();
        }
    }

    fn commit(&mut self, round: PendingCommit, follower: &impl Follower) -> Result<(), Error> {
        let (PendingCommit { events, time, piece, stores_time, .. }, engine) = (round, &self.engine);
        let head = self.journal.head();
        let is_due = stores_time || head.untrimmed || time >= Time(head.time_ms) + STORE_TIME_EVERY;
        if events.is_empty() && piece.is_none() && !is_due {
            return self.journal.confirm().map(|()| engine.log.committed());
        }
        let (began, batches) = (engine.clocks.now(), batches(&events));
        self.journal.commit(&Commit {
            batches: &batches,
            time_ms: time.0,
            snapshot: piece.as_ref(),
            keep_from: (head.last_seq + events.len() as u64 + 1).saturating_sub(engine.keep_events),
        })?;
        let (events, bytes) = (Arc::new(events), batches.iter().map(|batch| batch.payload.len()).sum());
        let took = engine.clocks.now() - began;
        // Watchers first, so that whoever has a reply can already read its event.
        engine.feed.publish(self.journal.head(), &events, bytes);
        engine.holdings.follow(&events);
        follower.follow(&events, bytes, took);
        engine.waiter_streams.follow(&events);
        engine.log.committed();
        events.iter().for_each(notices::log);
        Ok(())
    }

    /// The ledger in memory may be ahead of the journal. Its memory is freed before a new one needs as much.
    fn step_down(&mut self) {
        let empty = Ledger::new(self.engine.ledger_id, Settings::clone(&self.engine.settings()));
        let core = &mut *self.engine.core.blocking_lock();
        (core.ledger, core.jobs, self.role) = (empty, Dispatcher::default(), Role::Empty);
    }

    /// One look at the journal, and one try for the lead. It fails only if no later one could do better.
    pub fn stand_by(&mut self, follower: &impl Follower) -> Result<(), Error> {
        let is_shared = self.journal.is_shared();
        match self.journal.recover().and_then(|()| self.try_to_lead(follower)) {
            Ok(()) => {}
            // The leader has moved on meanwhile.
            Err(Error::Gone { .. } | Error::NoSnapshot { .. }) if is_shared => self.step_down(),
            Err(error @ (Error::Storage { .. } | Error::Etcd(_) | Error::Deposed)) => {
                self.engine.log.set_health(Health::Failing);
                if is_shared && self.has_news("failing") {
                    tracing::warn!("{error}; trying again");
                }
                tracing::debug!(%error, "still failing");
            }
            Err(fatal) => return Err(fatal),
        }
        Ok(())
    }

    fn try_to_lead(&mut self, follower: &impl Follower) -> Result<(), Error> {
        let engine = self.engine.clone();
        if self.role == Role::Empty {
            let ledger = replay::load(&*self.journal, &engine.settings())?;
            (engine.core.blocking_lock().ledger, self.role) = (ledger, Role::Following);
        }
        replay::catch_up(&*self.journal, &engine.core)?;
        engine.feed.restart(self.journal.head());
        if !self.journal.claim()? {
            let leader = self.journal.leader().map(str::to_owned);
            if let Some(leader) = leader.as_deref().filter(|leader| self.has_news(leader)) {
                tracing::info!(leader, "standing by");
            }
            engine.log.set_health(Health::StandingBy(leader));
            return Ok(());
        }
        let (head, mut core) = (self.journal.head(), engine.core.blocking_lock());
        core.ledger.configure(Settings::clone(&engine.settings()));
        core.ledger.advance(Time(head.time_ms), 0);
        core.ledger.resume();
        core.jobs = Dispatcher::new(&core.ledger);
        let view = core.ledger.view();
        follower.lead(&view)?;
        engine.liveness.clear();
        engine.waiter_streams.clear();
        engine.holdings.reset(&view);
        engine.feed.restart(head);
        engine.note_resumed();
        engine.clock.restart(view.now);
        (core.progress, core.snapshots) = (Progress::at(view.now), Snapshots::new(&head, engine.keep_events));
        // These were retired before, and are only replayed.
        core.ledger.take_retired_accounts();
        engine.log.reopen(view.now);
        (self.role, self.said) = (Role::Leading, String::new());
        if engine.log.is_shared {
            tracing::info!(epoch = head.epoch, seq = head.last_seq, "leading");
        } else if engine.failures() > 0 {
            tracing::info!("the journal can be written again");
        }
        Ok(())
    }

    fn has_news(&mut self, words: &str) -> bool {
        std::mem::replace(&mut self.said, words.to_owned()) != words
    }
}

/// Events as the journal stores them.
pub fn batches(mut events: &[Event]) -> Vec<Batch> {
    let mut batches = Vec::new();
    while let Some(first) = events.first() {
        let (count, payload) = encode_some_events(events, BATCH_BYTES);
        batches.push(Batch { first_seq: first.seq, count: count as u32, payload });
        events = &events[count..];
    }
    batches
}
