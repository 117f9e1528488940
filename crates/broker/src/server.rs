//! Accepts connections, serves HTTP on each, and ends them.
//!
//! It uses hyper directly. Tonic's own server wraps each call in layers that the broker has no use for,
//! and its loop spins when file descriptors run out.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic_health::server::HealthReporter;

use crate::access::{Peer, Source, Trust, Users, may_log};
use crate::calls::Calls;
use crate::connection_slots::ConnectionSlot;
use crate::health;
use crate::listeners::{Accepted, Listeners};
use crate::routes::Routes;
use crate::services::Services;

/// A connection whose peer has vanished is closed within the sum of these.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// On one connection. Further calls wait in the client.
const MAX_STREAMS: u32 = 4096;
/// What a call may send before it is read.
const STREAM_WINDOW: u32 = 1 << 20;
/// Far more than a stream's, so that a pipeline which has to wait holds up no other call. `h2` also closes a
/// connection whose unread small frames, at up to 256 bytes each, come to half of this. A stream's window
/// full of the smallest operations stays under that.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
/// Of a request's line and headers. A browser's take about a kilobyte, and cookies of other local servers more.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// For calls in progress. A client that has stopped reading would hold a clean stop up for ever.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// Boxed, so that hyper is compiled once.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) async fn serve(listeners: Listeners, services: Arc<Services>, stopping: CancellationToken) {
    let reporter = HealthReporter::new();
    let routes = Routes::new(&reporter, &services);
    let users = Arc::new(Users::new(listeners.address));
    let serving = async {
        let mut connections = JoinSet::new();
        while let Some(accepted) = stopping.run_until_cancelled(listeners.accept()).await {
            while connections.try_join_next().is_some() {}
            let trust = services.gate.trust();
            if let Some(slot) = services.connection_slots.take(accepted.who(), &trust.settings) {
                // A token of its own, since each wait on a shared one takes its lock.
                let stopping = stopping.child_token();
                connections.spawn(converse(accepted, slot, trust, users.clone(), routes.clone(), stopping));
            }
        }
        drop(listeners);
        tracing::info!("stopping");
        let closed = async { while connections.join_next().await.is_some() {} };
        let _ = timeout(SHUTDOWN_GRACE, closed).await;
    };
    tokio::select! {
        biased;
        never = health::report(&services.engine, &reporter) => match never {},
        () = services.history.clone().keep(services.clone()) => {}
        () = serving => {}
    }
}

async fn converse(
    accepted: Accepted,
    _slot: ConnectionSlot,
    trust: Arc<Trust>,
    users: Arc<Users>,
    routes: Routes,
    stopping: CancellationToken,
) {
    let (who, patience) = (accepted.who(), trust.settings.handshake_timeout);
    let deadline = Instant::now() + patience;
    // Boxed, so that a connection does not keep the handshake's memory.
    let (stream, peer) = match stopping
        .run_until_cancelled(timeout_at(deadline, Box::pin(shake_hands(accepted, trust, users))))
        .await
    {
        Some(Ok(Ok(opened))) => opened,
        Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData && may_log() => {
            return tracing::warn!(from = %who, "a TLS handshake failed: {error}");
        }
        _ => return,
    };
    let calls = Calls::default();
    let mut http = Builder::new(calls.clone());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .max_concurrent_streams(MAX_STREAMS)
        // By default, the 21st call that was given up during a pause of the broker's closes its connection.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .auto_date_header(false);
    let mut serving = pin!(http.serve_connection(TokioIo::new(stream), routes.for_peer(peer.clone())));
    // Strangers may not sit on connections.
    let outstays = async {
        sleep_until(deadline).await;
        if peer.is_known() {
            std::future::pending().await
        }
    };
    let connection = async {
        tokio::select! {
            biased;
            ended = &mut serving => return ended,
            () = stopping.cancelled() => {}
            () = outstays => {}
            () = peer.close.notified() => {}
        };
        serving.as_mut().graceful_shutdown();
        timeout(SHUTDOWN_GRACE, serving).await.unwrap_or(Ok(()))
    };
    if let Err(error) = calls.run_beside(connection).await {
        tracing::debug!(%error, "a connection failed");
    }
}

/// A plain connection to a broker that has TLS is served too, so that it can be told what is wrong, and so
/// that probes need no certificate. The gate lets it use only the paths that need nothing.
async fn shake_hands(
    accepted: Accepted,
    trust: Arc<Trust>,
    users: Arc<Users>,
) -> io::Result<(Box<dyn Stream>, Arc<Peer>)> {
    let (stream, ip) = match accepted {
        Accepted::Unix(stream, uid) => {
            return Ok((Box::new(stream), Peer::new(Source::Unix, Some(users.with_uid(uid).await))));
        }
        Accepted::Tcp(stream, ip) => (stream, ip),
    };
    let user = if trust.goes_by_uid() { Some(users.behind(&stream).await) } else { None };
    let mut first = [0];
    if let Some(tls) = &trust.tls
        && stream.peek(&mut first).await? == 1
        && first == [TLS_HANDSHAKE]
    {
        let stream = TlsAcceptor::from(tls.server.clone()).accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        return Ok((Box::new(stream), Peer::new(Source::Tls(ip, chain), user)));
    }
    Ok((Box::new(stream), Peer::new(Source::Plain(ip), user)))
}
