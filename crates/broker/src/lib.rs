//! The broker daemon: the engine that makes decisions durable, and the services in front of it.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! A call goes one way: [`access`] admits it, a service checks it, the engine
//! decides it on the ledger, and the reply waits until the writer has committed every event that it rests on.

mod access;
mod calls;
mod config;
mod connect;
mod connection_slots;
mod counters;
mod dashboard;

mod error;
mod follower;
mod health;
mod job_waiters;
mod joiners;
mod listeners;
mod metrics;
mod profiling;
mod release;
mod reload;
mod reports;
mod routes;
mod server;
mod services;
mod standby;
mod status;
mod storage;
mod threads;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

pub use access::{AccessError, AccessSettings};
use access::{Gate, Trust};
use allotment_engine::{Engine, SystemClocks, Writer};
pub use config::{Config, ConfigError, EtcdSettings, LogFormat};
pub use error::{RunError, StartError};
use follower::Follower;
use listeners::Listeners;
use profiling::Profiling;
pub use reload::Reloader;
use reports::Reports;
pub use reports::{ReportsError, S3Settings};
pub use routes::paths;
use services::Services;
pub use storage::IN_ETCD;
use storage::Storage;
use threads::Threads;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A broker that has restored its ledger and holds its port.
pub struct Broker {
    shared: Arc<Reloader>,
    writer: Writer,
    follower: Follower,
    threads: Threads,
    listeners: Listeners,
    lock: Option<allotment_journal::Lock>,
}

impl Broker {
    pub async fn start(config: &Config, data_dir: &Path) -> Result<Self, StartError> {
        let settings = config.settings()?;
        let rules = config.profiling(settings.heartbeat_period())?;
        let listen = || config.listen.clone();
        let addresses: Vec<_> = tokio::net::lookup_host(&config.listen)
            .await
            .map_err(|cause| StartError::Address { address: listen(), cause })?
            .collect();
        let trust = Trust::load(&config.access, &addresses, data_dir)?;
        // With a handler, a limit on file size fails the write like a full disk, and does not kill us.
        let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()));
        let (dir, owned) = (data_dir.to_owned(), config.clone());
        let opening = tokio::task::spawn_blocking(move || -> Result<_, StartError> {
            let Storage { journal, etcd, lock } = storage::open(&owned, &dir)?;
            let gate = Gate::new(trust, etcd)?;
            let (engine, mut writer) =
                Engine::new(journal, settings, owned.keep_events, Arc::new(SystemClocks))?;
            let reports = Reports::open(&dir, owned.report_root.as_deref(), &owned.s3, owned.keep_reports)?;
            let profiling = Profiling::new(rules, engine.clone(), reports);
            let follower = Follower { gate, profiling, commits: Arc::default(), job_waiters: Arc::default() };
            writer.start(&follower)?;
            Ok((engine, writer, follower, lock))
        });
        let (engine, writer, follower, lock) = opening.await.map_err(|_| RunError::Panicked)??;
        let Follower { gate, profiling, .. } = follower.clone();
        // Only now, so that a client of several brokers is refused at once during a long replay.
        let listeners =
            Listeners::bind(&addresses).map_err(|cause| StartError::Listen { address: listen(), cause })?;
        let (first, address, data_dir) = (config.clone(), listeners.address, data_dir.to_owned());
        let shared = Arc::new(Reloader { first, address, data_dir, gate, engine, profiling });
        let mut broker = Self {
            shared,
            writer,
            follower,
            threads: Threads::start().map_err(StartError::Thread)?,
            listeners,
            lock,
        };
        config.access.socket.iter().try_for_each(|path| broker.listen_on_socket(path))?;
        Ok(broker)
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.listeners.address
    }

    /// Its callers are known by their user, and the broker's own user is an operator.
    pub fn listen_on_socket(&mut self, path: &Path) -> Result<(), StartError> {
        self.listeners.add_socket(path).map_err(|cause| StartError::Socket { path: path.to_owned(), cause })
    }

    pub fn reloader(&self) -> Arc<Reloader> {
        self.shared.clone()
    }

    /// Serves until `shutdown`, then answers the calls in progress and closes the journal.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), RunError> {
        let Self { shared, writer, follower, threads, listeners, lock: _held } = self;
        let Reloader { engine, profiling, gate, .. } = &*shared;
        let stopping = CancellationToken::new();
        let _ends_streams = stopping.clone().drop_guard();
        let services = Services::new(shared.first.demo, engine, follower.clone(), threads, stopping.clone());
        let mut writer = tokio::task::spawn_blocking(move || writer.run(&follower));
        // Also when this future is dropped, or the runtime would wait for the writer for ever.
        let closing = engine.close_on_drop();
        let mut serving = std::pin::pin!(server::serve(listeners, services, stopping.clone()));
        // A task of its own, so that judging never delays the clock.
        let judging = AbortOnDropHandle::new(tokio::spawn(profiling.clone().run()));
        let asked_to_stop = async {
            shutdown.cancelled().await;
            profiling.record_use_now().await;
        };
        let ended = tokio::select! {
            ended = &mut writer => ended,
            () = asked_to_stop => {
                // The journal first, so that no slow caller delays a standby.
                drop(closing);
                stopping.cancel();
                tokio::join!(writer, serving).0
            }
            () = &mut serving => return Err(RunError::Panicked),
            never = engine.keep_time() => match never {},
            never = gate.keep_refreshing() => match never {},
            _ = judging => return Err(RunError::Panicked),
        };
        profiling.reports.close().await;
        Ok(ended.map_err(|_| RunError::Panicked)??)
    }
}

fn unix_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
