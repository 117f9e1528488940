//! The ticks that end what has run out, and the thread that keeps the clock going between them.
//!
//! After long work, renewals may wait at the ledger's lock, or unread in their sockets. So a tick that comes
//! late ends only what had run out by a time up to which every caller has been heard.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::Time;

use crate::clock::PAUSE;
use crate::{Core, Engine, Permit, Snapshot, notices};

/// How late a lease may end, or a silence be noticed, on a broker that keeps up.
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// For the runtime's threads, which long turns may have kept from the sockets, to read what has arrived.
const READ_SOCKETS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Progress {
    last_tick: Time,
    /// Whatever was sent before this has had its turn.
    heard_until: Time,
}

impl Progress {
    pub fn at(now: Time) -> Self {
        Self { last_tick: now, heard_until: now }
    }

    /// Notes a tick. If it is late, it gives the time as of which timers are to be judged.
    fn tick(&mut self, now: Time) -> Option<Time> {
        let is_late = std::mem::replace(&mut self.last_tick, now).until(now) > PAUSE;
        if !is_late {
            self.heard_until = now;
        }
        is_late.then_some(self.heard_until)
    }
}

#[derive(Default)]
struct Ticked {
    /// Until the next, if that is sooner than usual.
    rest: Option<Duration>,
    was_late: bool,
    snapshot: Option<Snapshot>,
}

impl Engine {
    /// Starts the thread that reads the clock however long a turn takes. It ends when the engine is closed.
    fn start_clock(self: &Arc<Self>) -> std::io::Result<()> {
        let engine = Arc::downgrade(self);
        let read = move || {
            while let Some(engine) = engine.upgrade().filter(|engine| !engine.log.is_closed()) {
                engine.clock.read(engine.log.commit_age(), |time, _| engine.liveness.set_time(time));
                let period = engine.tick_period();
                drop(engine);
                std::thread::sleep(period);
            }
        };
        std::thread::Builder::new().name("clock".into()).spawn(read).map(drop)
    }

    /// Drives the timers and the snapshots.
    pub async fn keep_time(self: &Arc<Self>) -> Infallible {
        if let Err(error) = self.start_clock() {
            tracing::error!(%error, "cannot start the clock's thread, so long decisions will count as pauses");
        }
        loop {
            let Ticked { rest, was_late, snapshot } = self.take_tick().await;
            snapshot.into_iter().for_each(Snapshot::spawn);
            if was_late {
                self.hear_callers().await;
            }
            match rest.filter(|_| !was_late).unwrap_or_else(|| self.tick_period()) {
                Duration::ZERO => tokio::task::yield_now().await,
                rest => _ = tokio::time::timeout(rest, self.tick_soon.notified()).await,
            }
        }
    }

    /// One step of [`keep_time`](Self::keep_time), for the simulation. It gives the time until the next, and a
    /// snapshot if one is due.
    pub async fn tick(&self) -> (Duration, Option<Snapshot>) {
        let Ticked { rest, snapshot, .. } = self.take_tick().await;
        (rest.unwrap_or_else(|| self.tick_period()), snapshot)
    }

    async fn take_tick(&self) -> Ticked {
        let ticking = self.turn(Permit::default(), |Core { ledger, jobs, snapshots, progress }| {
            // Before the tick, whose events have yet to reach the log.
            let snapshot = snapshots.start_if_due(ledger, &self.log);
            let now = ledger.now();
            let heard_until = progress.tick(now);
            ledger.hold_timers_at(heard_until);
            ledger.tick(|name| self.liveness.last_heard(name));
            ledger.tick_queue(|number| self.waiter_streams.last_seen(number, now));
            jobs.tick(ledger);
            notices::log_retired(ledger.take_retired_accounts());
            let has_more = jobs.is_behind() || ledger.next_tick().is_some_and(|next| next <= now);
            Ticked {
                rest: has_more.then_some(Duration::ZERO).or(ledger.queue_rest()),
                was_late: heard_until.is_some(),
                snapshot,
            }
        });
        let ticked = ticking.await.map(|(ticked, _)| ticked).unwrap_or_default();
        self.log.check_for_hang();
        ticked
    }

    /// Keeps every turn off for a moment. The calls that have been sent then line up at the lock, ahead of the
    /// next tick.
    async fn hear_callers(&self) {
        let mut core = self.core.lock().await;
        core.progress = Progress::at(self.clock.read(Duration::ZERO, |_, _| {}).time);
        tokio::time::sleep(READ_SOCKETS).await;
    }

    /// A heartbeat's time is that of the clock's last reading, so this must be short beside its period.
    fn tick_period(&self) -> Duration {
        LONGEST_TICK.min(self.settings().heartbeat_period() / 4)
    }
}
