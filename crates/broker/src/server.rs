//! The one port: accepts connections, serves HTTP on each, and ends them.
//!
//! It uses hyper directly. Tonic's own server wraps each call in layers that the broker has no use for,
//! and its loop spins when file descriptors run out.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic_health::server::HealthReporter;

use crate::engine::Engine;
use crate::routes::{Routes, report_health};
use crate::services::Services;

/// Room for the agents that reconnect together after a restart. The kernel may lower it.
const BACKLOG: u32 = 16_384;
/// Long enough for other connections to close and free a file descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A connection whose peer has vanished is closed within the sum of these.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// On one connection. Further calls wait in the client.
const MAX_STREAMS: u32 = 4096;
/// For calls in progress. A client that has stopped reading would hold a clean stop up for ever.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// Binds the first of `addresses` that is free.
pub(crate) fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let bind = |&address: &SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    addresses.iter().fold(none, |bound, address| bound.or_else(|_| bind(address)))
}

pub(crate) async fn serve(
    listener: TcpListener,
    engine: Arc<Engine>,
    services: Services,
    stopping: CancellationToken,
) {
    let health = HealthReporter::new();
    let routes = Routes::new(&engine, &health, services);
    let serving = async {
        let mut connections = JoinSet::new();
        while let Some(connection) = stopping.run_until_cancelled(accept(&listener)).await {
            while connections.try_join_next().is_some() {}
            // A token of its own, since each wait on a shared one takes its lock.
            connections.spawn(converse(connection, routes.clone(), stopping.child_token()));
        }
        drop(listener);
        tracing::info!("stopping");
        let closed = async { while connections.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, closed).await;
    };
    tokio::select! {
        biased;
        never = report_health(&engine, &health) => match never {},
        () = serving => {}
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => {
                // It fails only on a connection that is already closed.
                let _ = connection.set_nodelay(true);
                return connection;
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; raise the limit on open files");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn converse(connection: TcpStream, routes: Routes, stopping: CancellationToken) {
    let mut http = Builder::new(TokioExecutor::new());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .max_concurrent_streams(MAX_STREAMS)
        .auto_date_header(false);
    let mut serving = pin!(http.serve_connection(TokioIo::new(connection), routes));
    let ended = match stopping.run_until_cancelled(&mut serving).await {
        Some(ended) => ended,
        None => {
            serving.as_mut().graceful_shutdown();
            serving.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a connection failed");
    }
}
