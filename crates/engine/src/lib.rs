//! The engine: decides calls on the ledger one at a time, and holds each reply until it is durable.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! Callers take turns at a fair lock, which is the queue. They leave their events in the
//! log, and the [`Writer`] commits whatever has gathered there while the next calls are being decided.

mod clock;
mod feed;
mod holdings;
mod liveness;
mod log;
mod notices;
mod replay;
mod snapshots;
mod ticks;
mod waiter_streams;
mod watch_wakeups;
mod writer;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use allotment_jobs::Dispatcher;
use allotment_journal::Journal;
use allotment_ledger::{Ledger, Settings, View};
use arc_swap::ArcSwap;
use clock::LedgerClock;
pub use clock::{Clocks, SystemClocks};
pub use feed::{Feed, ReadError};
pub use holdings::Holdings;
pub use liveness::{Liveness, Session};
use log::Log;
pub use log::{Health, PendingCommit, Ticket, Unavailable};
pub use snapshots::Snapshot;
use snapshots::Snapshots;
use ticks::Progress;
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore, watch};
pub use waiter_streams::WaiterStream;
use waiter_streams::WaiterStreams;
pub use watch_wakeups::{Subject, Wakeup};
pub use writer::{Follower, Writer, batches};

/// Operations that may wait for their turn or for the disk. Further ones wait unread in their sockets,
/// so that heartbeats and renewals, which need no permit, are never behind more than this much work.
const IN_FLIGHT: usize = 32_768;

/// What only one caller at a time may touch.
struct Core {
    ledger: Ledger,
    jobs: Dispatcher,
    progress: Progress,
    snapshots: Snapshots,
}

pub struct Engine {
    pub ledger_id: u64,
    settings: ArcSwap<Settings>,
    pub feed: Feed,
    pub liveness: Liveness,
    pub holdings: Holdings,
    clocks: Arc<dyn Clocks>,
    clock: LedgerClock,
    waiter_streams: WaiterStreams,
    keep_events: u64,
    core: Mutex<Core>,
    log: Arc<Log>,
    permits: Arc<Semaphore>,
    resumed: RwLock<Instant>,
    /// A turn has left work for the next tick.
    tick_soon: Notify,
}

/// A caller's share of [`IN_FLIGHT`], or none for a call that must get through under any load.
#[derive(Default)]
pub struct Permit(#[expect(dead_code, reason = "held until dropped")] Option<OwnedSemaphorePermit>);

impl Engine {
    /// It refuses calls until the writer has started.
    pub fn new(
        journal: Box<dyn Journal>,
        settings: Settings,
        keep_events: u64,
        clocks: Arc<dyn Clocks>,
    ) -> Result<(Arc<Self>, Writer), allotment_journal::Error> {
        let head = journal.head();
        let engine = Arc::new(Self {
            holdings: Holdings::default(),
            waiter_streams: WaiterStreams::default(),
            ledger_id: head.ledger_id,
            feed: Feed::new(head, journal.reader()?),
            liveness: Liveness::default(),
            log: Arc::new(Log::new(journal.is_shared(), clocks.clone())),
            core: Mutex::new(Core {
                ledger: Ledger::new(head.ledger_id, settings.clone()),
                jobs: Dispatcher::default(),
                progress: Progress::default(),
                snapshots: Snapshots::new(&head, keep_events),
            }),
            permits: Arc::new(Semaphore::new(IN_FLIGHT)),
            resumed: RwLock::new(clocks.now()),
            clock: LedgerClock::new(clocks.clone()),
            tick_soon: Notify::new(),
            clocks,
            keep_events,
            settings: ArcSwap::from_pointee(settings),
        });
        Ok((engine.clone(), Writer::new(engine, journal)))
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    pub async fn configure(&self, settings: Settings) {
        let ledger = &mut self.core.lock().await.ledger;
        self.settings.store(Arc::new(ledger.configure(settings).clone()));
    }

    /// What a standby has followed, which is all committed and may be a little behind. `None` for any other.
    pub async fn standby_view(&self) -> Option<View> {
        let ledger = &self.core.lock().await.ledger;
        let stands_by = matches!(*self.log.health.borrow(), Health::StandingBy(_));
        // It is empty while it is built anew.
        (stands_by && ledger.seq() >= self.feed.head().last_seq).then(|| ledger.view())
    }

    /// For a reply that takes no turn. On a shared journal, it checks that this broker still leads.
    pub fn confirm(&self) -> Result<Ticket, Unavailable> {
        self.log.confirm()
    }

    /// Waits until there is room for this many operations.
    pub async fn permit(&self, operations: usize) -> Permit {
        Permit(self.permits.clone().acquire_many_owned(operations.min(IN_FLIGHT) as u32).await.ok())
    }

    /// Runs `job` in its turn. Nothing of its result may leave the broker before the ticket says so.
    pub async fn decide<T>(
        &self,
        permit: Permit,
        job: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<(T, Ticket), Unavailable> {
        self.turn(permit, |core| job(&mut core.ledger)).await
    }

    /// Like `decide`, for a call about jobs.
    pub async fn dispatch<T>(
        &self,
        permit: Permit,
        job: impl FnOnce(&mut Ledger, &mut Dispatcher) -> T,
    ) -> Result<(T, Ticket), Unavailable> {
        self.turn(permit, |core| job(&mut core.ledger, &mut core.jobs)).await
    }

    async fn turn<T>(
        &self,
        permit: Permit,
        job: impl FnOnce(&mut Core) -> T,
    ) -> Result<(T, Ticket), Unavailable> {
        let core = &mut *self.core.lock().await;
        let slowest_commit = self.log.take_slowest_commit()?;
        // A panic may leave the ledger half changed, so it is treated like a failed write.
        let _guard = self.log.fail_on_panic();
        let mut paused = false;
        let began = self.clock.read(slowest_commit, |time, has_paused| {
            self.liveness.set_time(time);
            paused = std::mem::take(has_paused);
        });
        core.ledger.advance(began.time, self.clocks.unix_ms());
        if paused {
            core.ledger.resume();
            core.jobs.resume(began.time);
            self.note_resumed();
        }
        let result = job(core);
        core.jobs.settle(&mut core.ledger);
        if core.jobs.is_behind() {
            self.tick_soon.notify_one();
        }
        self.clock.end_turn(&began);
        let (now, events) = (core.ledger.now(), core.ledger.drain_events());
        self.liveness.follow(events.as_slice());
        Ok((result, self.log.append(events, now, permit)?))
    }

    /// Runs one operation, and returns once its result is durable.
    pub async fn call<T>(&self, job: impl FnOnce(&mut Ledger) -> T) -> Result<T, Unavailable> {
        self.call_in(self.permit(1).await, job).await
    }

    pub async fn call_in<T>(
        &self,
        permit: Permit,
        job: impl FnOnce(&mut Ledger) -> T,
    ) -> Result<T, Unavailable> {
        let (result, ticket) = self.decide(permit, job).await?;
        ticket.durable().await?;
        Ok(result)
    }

    /// Like `call`, for a result that also rests on how much ledger time has passed.
    pub async fn call_and_store_time<T>(&self, job: impl FnOnce(&mut Ledger) -> T) -> Result<T, Unavailable> {
        let (result, ticket) = self.decide(self.permit(1).await, job).await?;
        let stored = self.log.store_time()?;
        ticket.durable().await?;
        stored.durable().await.map(|()| result)
    }

    /// A durable state, no older than any reply so far.
    pub async fn view(&self) -> Result<View, Unavailable> {
        self.call(|ledger| ledger.view()).await
    }

    /// When the broker last started, or came out of a pause. It is exact within a turn.
    pub fn resumed(&self) -> Instant {
        *self.resumed.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_resumed(&self) {
        *self.resumed.write().unwrap_or_else(PoisonError::into_inner) = self.clocks.now();
    }

    pub fn is_healthy(&self) -> bool {
        *self.log.health.borrow() != Health::Failing
    }

    /// How long the commit in progress has taken. Zero if there is none.
    pub fn commit_age(&self) -> Duration {
        self.log.commit_age()
    }

    /// How often the ledger has been thrown away since the broker started.
    pub fn failures(&self) -> u64 {
        self.log.generation()
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.log.health.subscribe()
    }

    /// Whether other brokers can take the journal over.
    pub fn is_shared(&self) -> bool {
        self.log.is_shared
    }

    pub fn leads(&self) -> bool {
        *self.log.health.borrow() == Health::Leading
    }

    /// Whether callers should turn to another broker.
    pub fn defers(&self) -> bool {
        self.log.is_shared && !self.leads()
    }

    /// Until it [`defers`](Self::defers).
    pub async fn deposed(&self) {
        if !self.log.is_shared {
            return std::future::pending().await;
        }
        _ = self.health().wait_for(|health| *health != Health::Leading).await;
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
