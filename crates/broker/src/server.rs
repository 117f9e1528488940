//! The one port: the gRPC services, health, reflection and `/healthz`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::lazy::agent_service_server::{self, AgentServiceServer};
use allotment_api::lazy::launcher_service_server::{self, LauncherServiceServer};
use allotment_api::pb::operator_service_server::{self, OperatorServiceServer};
use axum::http::StatusCode;
use futures_util::Stream;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::engine::Engine;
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
    let serving = Server::builder()
        .accept_http1(true)
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
        .max_concurrent_streams(MAX_STREAMS)
        .add_routes(routes(&engine, &health, services))
        .serve_with_incoming_shutdown(connections(listener), stopping.cancelled());
    let out_of_patience = async {
        stopping.cancelled().await;
        tracing::info!("stopping");
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        biased;
        never = report_health(&engine, &health) => match never {},
        served = serving => served.unwrap_or_else(|error| tracing::error!(%error, "the server failed")),
        () = out_of_patience => {}
    }
}

fn routes(engine: &Arc<Engine>, health: &HealthReporter, services: Services) -> Routes {
    let services = Arc::new(services);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(allotment_api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let engine = engine.clone();
    let healthz = async move || match engine.is_healthy() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the journal cannot be written\n"),
    };
    let health = tonic_health::server::HealthService::from_health_reporter(health.clone());
    let routes = Routes::new(LauncherServiceServer::from_arc(services.clone()))
        .add_service(AgentServiceServer::from_arc(services.clone()))
        .add_service(OperatorServiceServer::from_arc(services))
        .add_service(tonic_health::pb::health_server::HealthServer::new(health))
        .add_service(reflection().build_v1().expect("the descriptors are compiled in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are compiled in"));
    let router = routes.into_axum_router().route("/healthz", axum::routing::get(healthz));
    router.fallback(async || (StatusCode::NOT_FOUND, "not found\n")).into()
}

/// Tonic's own loop spins when file descriptors run out.
fn connections(listener: TcpListener) -> impl Stream<Item = Result<TcpStream, Infallible>> {
    futures_util::stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => {
                    // It fails only on a connection that is already closed.
                    let _ = connection.set_nodelay(true);
                    return Some((Ok(connection), listener));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection; raise the limit on open files");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    })
}

async fn report_health(engine: &Engine, reporter: &HealthReporter) -> Infallible {
    let names = [
        "",
        agent_service_server::SERVICE_NAME,
        launcher_service_server::SERVICE_NAME,
        operator_service_server::SERVICE_NAME,
    ];
    let mut healthy = engine.health();
    loop {
        let status =
            if *healthy.borrow_and_update() { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in names {
            reporter.set_service_status(name, status).await;
        }
        healthy.changed().await.expect("the engine outlives this loop");
    }
}
