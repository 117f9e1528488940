//! The broker daemon: the engine that makes decisions durable, and the services in front of it.
//!
//! Internal to Allotment. A call goes one way: a service checks it, the [`engine`] decides it on the
//! ledger, and the reply waits until the writer has committed every event that it rests on.

mod config;
mod decider;
mod engine;
mod profiling;
mod reports;
mod routes;
mod server;
mod services;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

pub use config::{Config, ConfigError, LogFormat};
use decider::Decider;
pub use engine::RunError;
use engine::{Engine, Follower};
use profiling::Profiling;
use reports::Reports;
pub use reports::{ReportsError, S3Settings};
use services::Services;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Why a broker did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot listen on {address:?}: {cause}; give --listen a host and a port, such as 127.0.0.1:7411")]
    Address { address: String, cause: std::io::Error },
    #[error(
        "cannot listen on {address}: {cause}; if another broker runs there, use it, or choose another --listen"
    )]
    Listen { address: String, cause: std::io::Error },
    #[error("cannot start a thread: {0}; raise the limit on processes or on open files")]
    Thread(std::io::Error),
    #[error(transparent)]
    Ledger(#[from] RunError),
    #[error(transparent)]
    Reports(#[from] ReportsError),
}

impl StartError {
    /// Whether the fault is in the settings, and not in the machine or the data.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Reports(error) => error.is_bad_input(),
            _ => matches!(self, Self::Config(_) | Self::Address { .. }),
        }
    }
}

/// A broker that has restored its ledger and holds its port.
pub struct Broker {
    engine: Arc<Engine>,
    writer: engine::Writer,
    profiling: Arc<Profiling>,
    decider: Decider,
    listener: TcpListener,
    address: SocketAddr,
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
        // With a handler, a limit on file size fails the write like a full disk, and does not kill us.
        let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()));
        let (data_dir, owned) = (data_dir.to_owned(), config.clone());
        let opening = tokio::task::spawn_blocking(move || -> Result<_, StartError> {
            let (engine, writer) = Engine::open(&data_dir, settings, owned.keep_events)?;
            let reports =
                Reports::open(&data_dir, owned.report_root.as_deref(), &owned.s3, owned.keep_reports)?;
            let profiling = Profiling::new(rules, engine.clone(), reports);
            profiling.reset(&engine.first_view());
            Ok((engine, writer, profiling))
        });
        let (engine, writer, profiling) = opening.await.map_err(|_| RunError::Panicked)??;
        // Only now, so that a client of several brokers is refused at once during a long replay.
        let bound = server::listen(&addresses).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(|cause| StartError::Listen { address: listen(), cause })?;
        if !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} can read and change the ledger");
        }
        let decider = Decider::start().map_err(StartError::Thread)?;
        Ok(Self { engine, writer, profiling, decider, listener, address })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown`, then answers the calls in progress and closes the journal.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), RunError> {
        let Self { engine, writer, profiling, decider, listener, .. } = self;
        let follower = profiling.clone();
        let mut writer = tokio::task::spawn_blocking(move || writer.run(&*follower));
        // Also when this future is dropped, or the runtime would wait for the writer for ever.
        let closing = engine.close_on_drop();
        let stopping = shutdown.child_token();
        let _ends_streams = stopping.clone().drop_guard();
        let services = Services::new(engine.clone(), profiling.clone(), decider.handle(), stopping.clone());
        // A task of its own, so that judging never delays the clock.
        let profiling = AbortOnDropHandle::new(tokio::spawn(profiling.run()));
        let ended = tokio::select! {
            ended = &mut writer => Some(ended),
            () = server::serve(listener, engine.clone(), services, stopping) => None,
            never = engine.keep_time() => match never {},
            _ = profiling => Some(Ok(Err(RunError::Panicked))),
        };
        drop(closing);
        match ended {
            Some(ended) => ended,
            None => writer.await,
        }
        .map_err(|_| RunError::Panicked)?
    }
}
