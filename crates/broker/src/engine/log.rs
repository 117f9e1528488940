//! Where decided events wait for the writer, and replies wait for the disk.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allotment_journal::SnapshotChunk;
use allotment_ledger::{Event, Time};
use tokio::sync::{oneshot, watch};
use tonic::Status;

use super::Place;

/// The call may or may not have taken effect, and is safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unavailable {
    #[error("the broker cannot write its journal (is its disk full?); repeat the call, with the same key")]
    Failed,
    #[error("the broker is stopping; call again once it is back")]
    Stopping,
}

impl From<Unavailable> for Status {
    fn from(unavailable: Unavailable) -> Self {
        Self::unavailable(unavailable.to_string())
    }
}

/// Says when every event that a result rests on is on disk.
#[must_use]
pub(crate) struct Ticket(Option<oneshot::Receiver<()>>);

impl Ticket {
    pub async fn durable(self) -> Result<(), Unavailable> {
        match self.0 {
            Some(committed) => committed.await.map_err(|_| Unavailable::Failed),
            None => Ok(()),
        }
    }
}

struct Waiter {
    seq: u64,
    committed: oneshot::Sender<()>,
    _place: Place,
}

/// What the writer takes for one commit.
pub(super) struct Round {
    pub events: Vec<Event>,
    pub time: Time,
    pub chunk: Option<SnapshotChunk>,
    /// They wait for `time` to be stored.
    pub timed: Vec<oneshot::Sender<()>>,
    /// No more will come.
    pub last: bool,
}

#[derive(Default)]
struct State {
    events: Vec<Event>,
    time: Time,
    chunk: Option<SnapshotChunk>,
    /// In the order of their events.
    waiters: VecDeque<Waiter>,
    timed: Vec<oneshot::Sender<()>>,
    decided: u64,
    durable: u64,
    commit_began: Option<Instant>,
    /// Of the commits that have ended since the last turn.
    slowest_commit: Duration,
    /// Counts failures, so that a snapshot of a ledger that was thrown away goes no further.
    generation: u64,
    failed: bool,
    closed: bool,
}

impl State {
    fn commit_age(&self) -> Duration {
        self.commit_began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    fn open(&self) -> Result<(), Unavailable> {
        match (self.closed, self.failed) {
            (true, _) => Err(Unavailable::Stopping),
            (_, true) => Err(Unavailable::Failed),
            _ => Ok(()),
        }
    }
}

pub(super) struct Log {
    state: Mutex<State>,
    work: Condvar,
    chunk_taken: Condvar,
    healthy: watch::Sender<bool>,
}

impl Log {
    pub fn new(seq: u64, time: Time) -> Self {
        Self {
            state: Mutex::new(State { decided: seq, durable: seq, time, ..State::default() }),
            work: Condvar::new(),
            chunk_taken: Condvar::new(),
            healthy: watch::Sender::new(true),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How long the commit in progress has taken, if the log takes events at all.
    pub fn commit_age(&self) -> Result<Duration, Unavailable> {
        let state = self.state();
        state.open().map(|()| state.commit_age())
    }

    /// Like `commit_age`, and counts the commits that have ended since the last call.
    pub fn take_slowest_commit(&self) -> Result<Duration, Unavailable> {
        let mut state = self.state();
        state.open()?;
        Ok(std::mem::take(&mut state.slowest_commit).max(state.commit_age()))
    }

    /// Even with no events of its own, a result rests on those that were decided before it.
    pub fn append(&self, mut events: Vec<Event>, time: Time, place: Place) -> Result<Ticket, Unavailable> {
        let mut state = self.state();
        state.open()?;
        state.time = time;
        state.decided += events.len() as u64;
        if state.decided == state.durable {
            return Ok(Ticket(None));
        }
        let writer_sleeps = state.events.is_empty() && state.commit_began.is_none();
        if state.events.is_empty() {
            state.events = events;
        } else {
            state.events.append(&mut events);
        }
        let ((committed, ticket), seq) = (oneshot::channel(), state.decided);
        state.waiters.push_back(Waiter { seq, committed, _place: place });
        drop(state);
        if writer_sleeps {
            self.work.notify_one();
        }
        Ok(Ticket(Some(ticket)))
    }

    /// Asks for a commit, even if there are no events.
    pub fn store_time(&self) -> Result<Ticket, Unavailable> {
        let (mut state, (stored, ticket)) = (self.state(), oneshot::channel());
        state.open()?;
        state.timed.push(stored);
        self.work.notify_one();
        Ok(Ticket(Some(ticket)))
    }

    pub fn generation(&self) -> u64 {
        self.state().generation
    }

    /// Waits until the last chunk is taken, and leaves the next. False means that the snapshot is off.
    pub fn offer(&self, generation: u64, chunk: SnapshotChunk) -> bool {
        let wanted = |state: &State| state.generation == generation && state.open().is_ok();
        let waited =
            self.chunk_taken.wait_while(self.state(), |state| wanted(state) && state.chunk.is_some());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if wanted(&state) {
            state.chunk = Some(chunk);
            self.work.notify_one();
        }
        wanted(&state)
    }

    /// All that has gathered, once there is anything or `patience` is over. `None` after a failure.
    pub fn next_round(&self, patience: Duration) -> Option<Round> {
        let idle = |state: &mut State| {
            state.events.is_empty() && state.chunk.is_none() && state.timed.is_empty() && state.open().is_ok()
        };
        let waited = self.work.wait_timeout_while(self.state(), patience, idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.failed {
            return None;
        }
        state.commit_began = Some(Instant::now());
        let chunk = state.chunk.take().inspect(|_| self.chunk_taken.notify_one());
        let timed = std::mem::take(&mut state.timed);
        Some(Round {
            timed,
            events: std::mem::take(&mut state.events),
            time: state.time,
            chunk,
            last: state.closed,
        })
    }

    /// Lets out the replies that rest on events up to `seq`.
    pub fn committed(&self, seq: u64) {
        let mut state = self.state();
        state.slowest_commit = state.slowest_commit.max(state.commit_age());
        (state.durable, state.commit_began) = (seq, None);
        let done = state.waiters.partition_point(|waiter| waiter.seq <= seq);
        let waiters: Vec<Waiter> = state.waiters.drain(..done).collect();
        drop(state);
        for waiter in waiters {
            // The caller may have gone.
            let _ = waiter.committed.send(());
        }
    }

    /// Refuses every waiting and further call, until [`reopen`](Self::reopen).
    pub fn fail(&self) {
        let mut state = self.state();
        self.set_health(false);
        let (generation, closed) = (state.generation + 1, state.closed);
        *state = State { failed: true, generation, closed, ..State::default() };
        self.wake_all();
    }

    pub fn fail_on_panic(&self) -> impl Drop {
        struct Guard<'a>(&'a Log);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.fail();
                }
            }
        }
        Guard(self)
    }

    pub fn reopen(&self, seq: u64, time: Time) {
        let mut state = self.state();
        (state.failed, state.decided, state.durable, state.time) = (false, seq, seq, time);
        self.set_health(true);
    }

    pub fn close(&self) {
        self.state().closed = true;
        self.wake_all();
    }

    /// Sleeps for `time`, unless the log is closed first, and says whether it is.
    pub fn closes_within(&self, time: Duration) -> bool {
        let waited = self.work.wait_timeout_while(self.state(), time, |state| !state.closed);
        waited.unwrap_or_else(PoisonError::into_inner).0.closed
    }

    fn wake_all(&self) {
        self.work.notify_all();
        self.chunk_taken.notify_all();
    }

    pub fn health(&self) -> watch::Receiver<bool> {
        self.healthy.subscribe()
    }

    pub fn set_health(&self, healthy: bool) {
        self.healthy.send_if_modified(|was| std::mem::replace(was, healthy) != healthy);
    }
}
