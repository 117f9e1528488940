//! The engine: decides calls on the ledger one at a time, and holds each reply until it is durable.
//!
//! Callers take turns at a fair lock, which is the queue. They leave their events in the [`log`], and
//! the [`writer`] commits whatever has gathered there while the next calls are being decided.

mod alarms;
mod attendance;
mod clock;
mod feed;
mod holdings;
mod liveness;
mod log;
mod notices;
mod replay;
mod snapshots;
mod writer;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

pub(crate) use alarms::{Alarm, Subject};
use allotment_journal::{Head, Journal, SqliteJournal};
use allotment_ledger::{Ledger, ReplayError, Settings, View};
use arc_swap::ArcSwap;
use attendance::Attendance;
pub(crate) use attendance::Attendant;
use clock::Clock;
pub(crate) use feed::{Feed, ReadError};
use holdings::Holdings;
pub(crate) use liveness::{Liveness, Session};
use log::Log;
pub(crate) use log::{Ticket, Unavailable};
use snapshots::Snapshots;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};
pub(crate) use writer::{Follower, Writer};

use crate::metrics::Commits;

/// Operations that may wait for their turn or for the disk. Further ones wait unread in their sockets,
/// so that heartbeats and renewals, which need no place, are never behind more than this much work.
const IN_FLIGHT: usize = 32_768;
/// How late a lease may end, or a silence be noticed.
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// A commit that has taken this long means that the disk hangs.
const HUNG_COMMIT: Duration = Duration::from_secs(10);

/// Why a ledger cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Journal(#[from] allotment_journal::Error),
    #[error(
        "the data directory {} is damaged: {cause}; it is left as it is, so restore the whole directory from a copy",
        dir.display()
    )]
    Replay { dir: PathBuf, cause: ReplayError },
    #[error("the broker met a fault of its own, and stopped; nothing that it acknowledged is lost")]
    Panicked,
}

/// What only one caller at a time may touch.
struct Core {
    ledger: Ledger,
    clock: Clock,
    snapshots: Snapshots,
}

impl Core {
    fn new(ledger: Ledger, head: &Head, keep_events: u64) -> Self {
        Self { clock: Clock::new(ledger.now()), snapshots: Snapshots::new(head, keep_events), ledger }
    }
}

pub(crate) struct Engine {
    pub ledger_id: u64,
    settings: ArcSwap<Settings>,
    pub feed: Feed,
    pub liveness: Liveness,
    pub holdings: Holdings,
    pub commits: Commits,
    attendance: Attendance,
    keep_events: u64,
    core: Mutex<Core>,
    log: Arc<Log>,
    places: Arc<Semaphore>,
    resumed: RwLock<Instant>,
}

/// A caller's share of [`IN_FLIGHT`], or none for a call that must get through under any load.
#[derive(Default)]
pub(crate) struct Place(#[expect(dead_code, reason = "held until dropped")] Option<OwnedSemaphorePermit>);

impl Engine {
    /// Restores the ledger. It blocks. Nothing commits until the writer runs.
    pub fn open(dir: &Path, settings: Settings, keep_events: u64) -> Result<(Arc<Self>, Writer), RunError> {
        let journal = SqliteJournal::open(dir)?;
        let head = journal.head();
        let ledger = replay::replay(&journal, &settings, dir)?;
        let holdings = Holdings::default();
        holdings.reset(&ledger.view());
        let engine = Arc::new(Self {
            holdings,
            commits: Commits::default(),
            attendance: Attendance::default(),
            ledger_id: head.ledger_id,
            feed: Feed::new(head, journal.reader()?),
            liveness: Liveness::default(),
            log: Arc::new(Log::new(ledger.seq(), ledger.now())),
            core: Mutex::new(Core::new(ledger, &head, keep_events)),
            places: Arc::new(Semaphore::new(IN_FLIGHT)),
            resumed: RwLock::new(Instant::now()),
            keep_events,
            settings: ArcSwap::from_pointee(settings),
        });
        Ok((engine.clone(), Writer::new(engine, Box::new(journal), dir)))
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    pub async fn configure(&self, settings: Settings) {
        let ledger = &mut self.core.lock().await.ledger;
        self.settings.store(Arc::new(ledger.configure(settings).clone()));
    }

    /// The state as it was restored, for use before the writer runs. It blocks.
    pub fn first_view(&self) -> View {
        self.core.blocking_lock().ledger.view()
    }

    /// Waits until there is room for this many operations.
    pub async fn place(&self, operations: usize) -> Place {
        Place(self.places.clone().acquire_many_owned(operations.min(IN_FLIGHT) as u32).await.ok())
    }

    /// Runs `job` in its turn. Nothing of its result may leave the broker before the ticket says so.
    pub async fn decide<T>(
        &self,
        place: Place,
        job: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<(T, Ticket), Unavailable> {
        self.turn(place, |core| job(&mut core.ledger)).await
    }

    async fn turn<T>(
        &self,
        place: Place,
        job: impl FnOnce(&mut Core) -> T,
    ) -> Result<(T, Ticket), Unavailable> {
        let core = &mut *self.core.lock().await;
        let slowest_commit = self.log.take_slowest_commit()?;
        // A panic may leave the ledger half changed, so it is treated like a failed write.
        let _guard = self.log.fail_on_panic();
        if core.clock.advance(&mut core.ledger, slowest_commit) {
            self.note_resumed();
        }
        self.liveness.set_time(core.ledger.now());
        let result = job(core);
        core.ledger.settle();
        let events = core.ledger.take_events();
        self.liveness.follow(&events);
        Ok((result, self.log.append(events, core.ledger.now(), place)?))
    }

    /// Runs one operation, and returns once its result is durable.
    pub async fn call<T>(&self, job: impl FnOnce(&mut Ledger) -> T) -> Result<T, Unavailable> {
        self.call_in(self.place(1).await, job).await
    }

    pub async fn call_in<T>(
        &self,
        place: Place,
        job: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<T, Unavailable> {
        let (result, ticket) = self.decide(place, job).await?;
        ticket.durable().await?;
        Ok(result)
    }

    /// Like `call`, for a result that also rests on how much ledger time has passed.
    pub async fn call_and_store_time<T>(&self, job: impl FnOnce(&mut Ledger) -> T) -> Result<T, Unavailable> {
        let (result, ticket) = self.decide(self.place(1).await, job).await?;
        let stored = self.log.store_time()?;
        ticket.durable().await?;
        stored.durable().await.map(|()| result)
    }

    /// A durable state, no older than any reply so far.
    pub async fn view(&self) -> Result<View, Unavailable> {
        self.call(|ledger| ledger.view()).await
    }

    /// Drives the timers and the snapshots. Its steady beat is also how the clock knows of no pause.
    pub async fn keep_time(&self) -> Infallible {
        loop {
            // A heartbeat's time is that of the last tick, so ticks must be short beside its period.
            let tick = LONGEST_TICK.min(self.settings().heartbeat_period() / 4);
            let ticked = self.turn(Place::default(), |Core { ledger, snapshots, .. }| {
                // Before the tick, whose events have yet to reach the log.
                snapshots.start_if_due(ledger, &self.log);
                ledger.tick(|name| self.liveness.last_heard(name));
                let now = ledger.now();
                ledger.tick_queue(|number| self.attendance.last_seen(number, now));
                ledger.next_tick().is_some_and(|next| next <= ledger.now())
            });
            let more = matches!(ticked.await, Ok((true, _)));
            self.log.set_health(self.is_healthy());
            if more { tokio::task::yield_now().await } else { tokio::time::sleep(tick).await }
        }
    }

    /// When the broker last started, or came out of a pause. It is exact within a turn.
    pub fn resumed(&self) -> Instant {
        *self.resumed.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_resumed(&self) {
        *self.resumed.write().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub fn is_healthy(&self) -> bool {
        self.log.commit_age().is_ok_and(|age| age < HUNG_COMMIT)
    }

    /// How long the commit in progress has taken. Zero if there is none.
    pub fn commit_age(&self) -> Duration {
        self.log.commit_age().unwrap_or_default()
    }

    /// How often the ledger has been thrown away since the broker started.
    pub fn failures(&self) -> u64 {
        self.log.generation()
    }

    pub fn health(&self) -> watch::Receiver<bool> {
        self.log.health()
    }

    /// Once the result is dropped, calls are refused, and the writer commits what it has and returns.
    pub fn close_on_drop(&self) -> impl Drop + use<> {
        struct Closing(Arc<Log>);
        impl Drop for Closing {
            fn drop(&mut self) {
                self.0.close();
            }
        }
        Closing(self.log.clone())
    }
}
