//! What the broker answers: the gRPC services, health, reflection, metrics and the dashboard.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use allotment_api::Failure;
use allotment_api::pb::access_service_server::AccessServiceServer;
use allotment_api::raw_messages::agent_service_server::AgentServiceServer;
use allotment_api::raw_messages::job_service_server::JobServiceServer;
use allotment_api::raw_messages::launcher_service_server::{self, LauncherServiceServer};
use allotment_api::raw_messages::operator_service_server::OperatorServiceServer;
use allotment_api::raw_messages::runner_service_server::RunnerServiceServer;
use axum::Router;
use axum::response::IntoResponse;
use futures_util::TryFutureExt;
use hyper::body::Incoming;
use hyper::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{HeaderMap, Request, Response, StatusCode};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic::{Code, Status};
use tonic_health::server::{HealthReporter, HealthService};

use crate::access::table::{self, Need};
use crate::access::{Checked, Peer, is_grpc};
use crate::services::Services;
use crate::{dashboard, health, metrics, standby};

/// For the services that strangers can call. Room for a message is set aside before it arrives.
const SMALL_MESSAGE: usize = 32 << 10;
/// Enough that too many lines are refused in their own words.
const LARGEST_SUBMISSION: usize = 2 * allotment_api::check::MAX_LINES_BYTES;

#[derive(Clone)]
pub(crate) struct Routes {
    services: Arc<Services>,
    /// Apart from the router, whose work for a call is as much as the ledger's.
    launcher: LauncherServiceServer<Services>,
    others: Router,
}

/// The routes as one connection sees them.
pub(crate) struct Guarded(Routes, Arc<Peer>);

impl Routes {
    pub fn new(reporter: &HealthReporter, services: &Arc<Services>) -> Self {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(allotment_api::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = HealthService::from_health_reporter(reporter.clone());
        let others = tonic::service::Routes::new(AgentServiceServer::from_arc(services.clone()))
            .add_service(OperatorServiceServer::from_arc(services.clone()))
            .add_service(
                JobServiceServer::from_arc(services.clone()).max_decoding_message_size(LARGEST_SUBMISSION),
            )
            .add_service(RunnerServiceServer::from_arc(services.clone()))
            .add_service(
                AccessServiceServer::from_arc(services.clone()).max_decoding_message_size(SMALL_MESSAGE),
            )
            .add_service(
                tonic_health::pb::health_server::HealthServer::new(health)
                    .max_decoding_message_size(SMALL_MESSAGE),
            )
            .add_service(reflection().build_v1().expect("the descriptors are compiled in"))
            .add_service(reflection().build_v1alpha().expect("the descriptors are compiled in"))
            .into_axum_router()
            .merge(health::router(services.engine.clone()))
            .merge(metrics::router(services))
            .merge(dashboard::router(services))
            // This prepares the handlers once, and not for each call.
            .with_state(());
        Self {
            services: services.clone(),
            launcher: LauncherServiceServer::from_arc(services.clone()),
            others,
        }
    }

    pub fn for_peer(self, peer: Arc<Peer>) -> Guarded {
        Guarded(self, peer)
    }
}

impl hyper::service::Service<Request<Incoming>> for Guarded {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    /// Both services are always ready.
    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (Self(Routes { services, launcher, others }, peer), (mut head, body)) =
            (self, request.into_parts());
        let answer = |response| -> Self::Future { Box::pin(ready(Ok(response))) };
        let Some(need) = need(head.uri.path()) else {
            return answer((StatusCode::NOT_FOUND, "not found\n").into_response().map(Body::new));
        };
        let admitted = services.gate.admit(peer, &head, need);
        // Whatever the gate said, since a standby learns of a new token a moment late.
        if services.engine.defers() && !standby::serves(head.uri.path(), need) {
            return answer(refusal(&head.headers, standby::refusal(&services.engine, admitted.is_ok())));
        }
        let caller = match admitted {
            Ok(caller) => caller,
            Err(failure) => {
                services.counters.turned_away(failure.code());
                return answer(refusal(&head.headers, failure));
            }
        };
        head.extensions.insert(caller.clone());
        let request = Request::from_parts(head, Checked::new(body, caller));
        if request.uri().path().split('/').nth(1) == Some(launcher_service_server::SERVICE_NAME) {
            launcher.clone().call(request)
        } else {
            Box::pin(others.clone().call(request).map_ok(|response| response.map(Body::new)))
        }
    }
}

fn rows() -> impl Iterator<Item = &'static (&'static str, Need)> {
    table::PATHS.iter().chain(dashboard::PATHS)
}

/// Every path that a broker serves.
pub fn paths() -> impl Iterator<Item = &'static str> {
    rows().map(|&(path, _)| path)
}

fn need(path: &str) -> Option<Need> {
    rows().find(|(known, _)| *known == path).map(|&(_, need)| need)
}

fn refusal(headers: &HeaderMap, failure: Failure) -> Response<Body> {
    if is_grpc(headers) {
        return Status::from(failure).into_http();
    }
    let text = format!("{failure}\n");
    let response = match failure.code() {
        Code::Unauthenticated => {
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], text).into_response()
        }
        Code::PermissionDenied => (StatusCode::FORBIDDEN, text).into_response(),
        Code::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, text).into_response(),
        _ => (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], text).into_response(),
    };
    response.map(Body::new)
}
