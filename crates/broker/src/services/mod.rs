//! The gRPC services. Each checks a call, hands it to the engine and converts the result.

mod access;
mod agent;
mod ask;
mod backup;
mod bookings;
mod confine;
mod demand;
mod events;
mod history;
mod jobs;
mod launcher;
mod operator;
mod pages;
mod pipeline;
mod profile;
mod renew;
mod samples;
mod search;
mod tenants;
mod waiting;
mod watch;
mod watch_slots;

use std::sync::Arc;

use allotment_api::{Failure, check};
use allotment_engine::{Engine, Unavailable};
use allotment_ledger::{AllocationId, Ledger, View};

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use crate::access::{Caller, Gate};
use crate::connection_slots::ConnectionSlots;
use crate::counters::{Commits, Counters};
use crate::follower::Follower;
use crate::job_waiters::JobWaiters;
use crate::profiling::Profiling;
use crate::status::unavailable;
use crate::threads::Threads;

/// By weight, which is more than the encoded size. With one more item, a message is under gRPC's 4 MiB.
const MESSAGE_WEIGHT: usize = 1 << 20;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = ReceiverStream<Result<T, Status>>;

pub(crate) struct Services {
    /// The cluster is made up, and the dashboard says so.
    pub demo: bool,
    pub gate: Arc<Gate>,
    pub engine: Arc<Engine>,
    pub profiling: Arc<Profiling>,
    pub commits: Arc<Commits>,
    pub history: history::History,
    pub connection_slots: ConnectionSlots,
    pub counters: Arc<Counters>,
    pub stopping: CancellationToken,
    watchers: Arc<watch_slots::WatchSlots>,
    pub threads: Threads,
    listings: waiting::Listings,
    confiners: Arc<confine::Confiners>,
    job_waiters: Arc<JobWaiters>,
    relays: Arc<jobs::Relays>,
    /// Costly requests line up here first, so that a renewal is behind at most one of them.
    costly_turn: tokio::sync::Mutex<()>,
}

/// The sending end of a response stream.
struct Outlet<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Outlet<T> {
    /// Waits while the caller is not reading.
    async fn send(&self, message: T) -> Result<(), Status> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}

impl Services {
    pub fn new(
        demo: bool,
        engine: &Arc<Engine>,
        Follower { gate, profiling, commits, job_waiters }: Follower,
        threads: Threads,
        stopping: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            demo,
            gate,
            engine: engine.clone(),
            profiling,
            commits,
            history: Default::default(),
            connection_slots: ConnectionSlots::default(),
            counters: Arc::default(),
            watchers: Arc::default(),
            threads,
            listings: waiting::Listings::default(),
            confiners: Arc::default(),
            job_waiters,
            relays: Arc::default(),
            costly_turn: Default::default(),
            stopping,
        })
    }

    pub fn open_watches(&self) -> usize {
        self.watchers.open()
    }

    /// Walks a durable state, away from the threads that serve calls.
    pub async fn read<T: Send + 'static>(
        &self,
        walk: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let view = self.engine.view().await.map_err(unavailable)?;
        self.threads.read(move || walk(&view)).await
    }

    /// Runs one operation, whose events name the caller.
    async fn command<T, E: Into<Failure>>(
        &self,
        caller: &Caller,
        job: impl FnOnce(&mut Ledger) -> Result<T, E>,
    ) -> Result<T, Status> {
        let acting = |ledger: &mut Ledger| {
            ledger.act_for(&caller.name);
            job(ledger)
        };
        Ok(self.engine.call(acting).await.map_err(unavailable)?.map_err(Into::into)?)
    }

    /// Runs `work` until it ends, its caller goes or is dismissed, or the broker stops or is deposed. Its error
    /// ends the stream.
    fn stream<T, F>(&self, caller: Caller, work: impl FnOnce(Outlet<T>) -> F) -> Reply<Replies<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        // One message is being sent while the next is made.
        let (sender, receiver) = mpsc::channel(1);
        let (work, stopping, engine) =
            (work(Outlet(sender.clone())), self.stopping.clone(), self.engine.clone());
        tokio::spawn(async move {
            let ended = tokio::select! {
                ended = work => ended,
                failure = caller.dismissed() => Err(failure.into()),
                () = engine.deposed() => Err(unavailable(Unavailable::NotLeading)),
                () = sender.closed() => Ok(()),
                () = stopping.cancelled() => Err(unavailable(Unavailable::Stopping)),
            };
            if let Err(status) = ended {
                let _ = sender.send(Err(status)).await;
            }
        });
        Ok(Response::new(receiver.into()))
    }
}

fn allocation_id(field: &str, text: &str) -> Result<AllocationId, Failure> {
    text.parse()
        .map_err(|unknown| check::name(field, text).map_or_else(Failure::from, |_| Failure::from(unknown)))
}

fn ledger_id(engine: &Engine) -> String {
    format!("{:016x}", engine.ledger_id)
}
