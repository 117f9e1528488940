//! What the one port answers: the gRPC services, health, reflection and `/healthz`.

use std::convert::Infallible;
use std::sync::Arc;

use allotment_api::lazy::agent_service_server::{self, AgentServiceServer};
use allotment_api::lazy::launcher_service_server::{self, LauncherServiceServer};
use allotment_api::pb::operator_service_server::{self, OperatorServiceServer};
use axum::Router;
use futures_util::TryFutureExt;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, HealthService};

use crate::engine::Engine;
use crate::services::Services;

#[derive(Clone)]
pub(crate) struct Routes {
    /// Apart from the router, whose work for a call is as much as the ledger's.
    launcher: LauncherServiceServer<Services>,
    others: Router,
}

impl Routes {
    pub fn new(engine: &Arc<Engine>, health: &HealthReporter, services: Services) -> Self {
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
        let health = HealthService::from_health_reporter(health.clone());
        let others = tonic::service::Routes::new(AgentServiceServer::from_arc(services.clone()))
            .add_service(OperatorServiceServer::from_arc(services.clone()))
            .add_service(tonic_health::pb::health_server::HealthServer::new(health))
            .add_service(reflection().build_v1().expect("the descriptors are compiled in"))
            .add_service(reflection().build_v1alpha().expect("the descriptors are compiled in"))
            .into_axum_router()
            .route("/healthz", axum::routing::get(healthz))
            .fallback(async || (StatusCode::NOT_FOUND, "not found\n"))
            // This prepares the handlers once, and not for each call.
            .with_state(());
        Self { launcher: LauncherServiceServer::from_arc(services), others }
    }
}

impl hyper::service::Service<Request<Incoming>> for Routes {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    /// Both services are always ready.
    fn call(&self, request: Request<Incoming>) -> Self::Future {
        if request.uri().path().split('/').nth(1) == Some(launcher_service_server::SERVICE_NAME) {
            self.launcher.clone().call(request)
        } else {
            Box::pin(self.others.clone().call(request).map_ok(|response| response.map(Body::new)))
        }
    }
}

pub(crate) async fn report_health(engine: &Engine, reporter: &HealthReporter) -> Infallible {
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
