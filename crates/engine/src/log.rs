//! Where decided events wait for the writer, and replies wait for the journal.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::vec::Drain;

use allotment_journal::SnapshotPiece;
use allotment_ledger::{Event, Time};
use tokio::sync::{oneshot, watch};

use crate::{Clocks, IN_FLIGHT, Permit};

/// A commit that has taken this long means that the disk hangs.
const HUNG_COMMIT: Duration = Duration::from_secs(10);

/// The call may or may not have taken effect, and is safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the broker cannot write its journal (is its disk full?); repeat the call, with the same key")]
    Failed,
    #[error("the broker does not lead, or has lost etcd; repeat the call at each broker, with the same key")]
    NotLeading,
    #[error("the broker is stopping; call again once it is back")]
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Health {
    Leading,
    /// It is up to date with a shared journal, whose leader has this name, if it has one.
    StandingBy(Option<String>),
    Failing,
}

/// Says when a result may leave the broker.
#[must_use]
pub struct Ticket(Option<(oneshot::Receiver<()>, Unavailable)>);

impl Ticket {
    pub async fn durable(self) -> Result<(), Unavailable> {
        match self.0 {
            Some((committed, otherwise)) => committed.await.map_err(|_| otherwise),
            None => Ok(()),
        }
    }
}

struct Waiter {
    committed: oneshot::Sender<()>,
    _permit: Permit,
}

/// What the writer takes for one commit.
pub struct PendingCommit {
    pub(crate) events: Vec<Event>,
    pub(crate) time: Time,
    pub(crate) piece: Option<SnapshotPiece>,
    /// It must write, even if it has only the time.
    pub(crate) stores_time: bool,
    /// No more will come.
    pub(crate) last: bool,
}

#[derive(Default)]
struct State {
    events: Vec<Event>,
    time: Time,
    piece: Option<SnapshotPiece>,
    stores_time: bool,
    /// Those who wait for the round in progress, and for the one after it.
    current: Vec<Waiter>,
    next: Vec<Waiter>,
    commit_began: Option<Instant>,
    commit_has_events: bool,
    /// Of the commits that have ended since the last turn.
    slowest_commit: Duration,
    /// Counts failures, so that a snapshot of a ledger that was thrown away goes no further.
    generation: u64,
    serves: bool,
    closed: bool,
}

impl State {
    fn has_work(&self) -> bool {
        !self.next.is_empty() || self.piece.is_some()
    }

    fn is_open(&self) -> bool {
        self.serves && !self.closed
    }
}

pub(crate) struct Log {
    /// Another broker may take the journal over at any moment.
    pub is_shared: bool,
    clocks: Arc<dyn Clocks>,
    state: Mutex<State>,
    work: Condvar,
    piece_taken: Condvar,
    pub health: watch::Sender<Health>,
}

impl Log {
    /// It refuses calls until [`reopen`](Self::reopen).
    pub fn new(is_shared: bool, clocks: Arc<dyn Clocks>) -> Self {
        let (state, health) = (Mutex::default(), watch::Sender::new(Health::Failing));
        Self { is_shared, clocks, state, work: Condvar::new(), piece_taken: Condvar::new(), health }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>, Unavailable> {
        let state = self.state();
        match (state.closed, state.serves) {
            (true, _) => Err(Unavailable::Stopping),
            (_, false) => Err(self.failure()),
            _ => Ok(state),
        }
    }

    fn failure(&self) -> Unavailable {
        if self.is_shared { Unavailable::NotLeading } else { Unavailable::Failed }
    }

    fn age(&self, state: &State) -> Duration {
        state.commit_began.map_or(Duration::ZERO, |began| self.clocks.now() - began)
    }

    /// How long the commit in progress has taken. Zero if there is none.
    pub fn commit_age(&self) -> Duration {
        self.age(&self.state())
    }

    /// Like `commit_age`, and counts the commits that have ended since the last call.
    pub fn take_slowest_commit(&self) -> Result<Duration, Unavailable> {
        let mut state = self.open_state()?;
        Ok(std::mem::take(&mut state.slowest_commit).max(self.age(&state)))
    }

    pub fn append(
        &self,
        events: Drain<'_, Event>,
        time: Time,
        permit: Permit,
    ) -> Result<Ticket, Unavailable> {
        let mut state = self.open_state()?;
        state.time = time;
        state.events.extend(events);
        Ok(self.ticket(state, permit))
    }

    /// Asks for a commit, even if there are no events.
    pub fn store_time(&self) -> Result<Ticket, Unavailable> {
        let mut state = self.open_state()?;
        state.stores_time = true;
        Ok(self.ticket(state, Permit::default()))
    }

    /// For a result that took no turn.
    pub fn confirm(&self) -> Result<Ticket, Unavailable> {
        if self.is_shared { Ok(self.ticket(self.open_state()?, Permit::default())) } else { Ok(Ticket(None)) }
    }

    /// Even with no events of its own, a result rests on those that were decided before it. On a shared journal it
    /// also rests on this broker's still leading, which only a round that begins after it can show.
    fn ticket(&self, mut state: MutexGuard<'_, State>, permit: Permit) -> Ticket {
        let needs_next = self.is_shared || state.stores_time || !state.events.is_empty();
        if !needs_next && !state.commit_has_events {
            return Ticket(None);
        }
        let wakes_writer = needs_next && !state.has_work() && state.commit_began.is_none();
        let (committed, ticket) = oneshot::channel();
        if needs_next { &mut state.next } else { &mut state.current }
            .push(Waiter { committed, _permit: permit });
        drop(state);
        if wakes_writer {
            self.work.notify_one();
        }
        Ticket(Some((ticket, self.failure())))
    }

    pub fn generation(&self) -> u64 {
        self.state().generation
    }

    pub fn has_piece(&self) -> bool {
        self.state().piece.is_some()
    }

    /// Waits until the last piece is taken, and leaves the next. False means that the snapshot is off.
    pub fn offer(&self, generation: u64, piece: SnapshotPiece) -> bool {
        let wanted = |state: &State| state.generation == generation && state.is_open();
        let waited =
            self.piece_taken.wait_while(self.state(), |state| wanted(state) && state.piece.is_some());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if wanted(&state) {
            state.piece = Some(piece);
            self.work.notify_one();
        }
        wanted(&state)
    }

    pub fn has_work(&self) -> bool {
        self.state().has_work()
    }

    /// All that has gathered, once there is anything or `patience` is over. `None` after a failure.
    pub fn next_round(&self, patience: Duration) -> Option<PendingCommit> {
        let waited = self
            .work
            .wait_timeout_while(self.state(), patience, |state| !state.has_work() && state.is_open());
        let (mut guard, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let state = Some(&mut *guard).filter(|state| state.serves)?;
        let stores_time = std::mem::take(&mut state.stores_time) || !state.has_work() || state.closed;
        (state.commit_began, state.commit_has_events) = (Some(self.clocks.now()), !state.events.is_empty());
        state.current = std::mem::take(&mut state.next);
        let piece = state.piece.take().inspect(|_| self.piece_taken.notify_one());
        // The next round will have about as many, and a list that grows is copied.
        let next = Vec::with_capacity(2 * state.events.len().min(IN_FLIGHT));
        Some(PendingCommit {
            events: std::mem::replace(&mut state.events, next),
            time: state.time,
            piece,
            stores_time,
            last: state.closed,
        })
    }

    /// Lets out the replies that waited for the round in progress.
    pub fn committed(&self) {
        let mut state = self.state();
        state.slowest_commit = state.slowest_commit.max(self.age(&state));
        (state.commit_began, state.commit_has_events) = (None, false);
        let waiters = std::mem::take(&mut state.current);
        drop(state);
        for waiter in waiters {
            // The caller may have gone.
            let _ = waiter.committed.send(());
        }
    }

    /// Refuses every waiting and further call, until [`reopen`](Self::reopen).
    pub fn fail(&self) {
        let mut state = self.state();
        self.set_health(Health::Failing);
        *state = State { generation: state.generation + 1, closed: state.closed, ..State::default() };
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

    pub fn reopen(&self, time: Time) {
        let mut state = self.state();
        (state.serves, state.time) = (true, time);
        self.set_health(Health::Leading);
    }

    pub fn close(&self) {
        self.state().closed = true;
        self.wake_all();
    }

    pub fn is_closed(&self) -> bool {
        self.state().closed
    }

    /// Sleeps for `time`, unless the log is closed first, and says whether it is.
    pub fn closes_within(&self, time: Duration) -> bool {
        let waited = self.work.wait_timeout_while(self.state(), time, |state| !state.closed);
        waited.unwrap_or_else(PoisonError::into_inner).0.closed
    }

    fn wake_all(&self) {
        self.work.notify_all();
        self.piece_taken.notify_all();
    }

    pub fn check_for_hang(&self) {
        let state = self.state();
        if state.serves {
            self.set_health(if self.age(&state) < HUNG_COMMIT { Health::Leading } else { Health::Failing });
        }
    }

    pub fn set_health(&self, health: Health) {
        self.health.send_if_modified(|was| std::mem::replace(was, health) != *was);
    }
}
