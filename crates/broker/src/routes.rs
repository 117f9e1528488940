//! What the broker answers: the services over gRPC and Connect, health, reflection, metrics and the dashboard.

use std::convert::Infallible;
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
use futures_util::{FutureExt, TryFutureExt};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic_health::server::{HealthReporter, HealthService};

use crate::access::table::{self, Need};
use crate::access::{Checked, Peer, is_grpc};
use crate::connect::{self, Refusal};
use crate::services::Services;
use crate::{dashboard, health, metrics, standby};

/// For the services that strangers can call. Room for a message is set aside before it arrives.
const SMALL_MESSAGE: usize = 32 << 10;
/// Enough that too many lines are refused in their own words.
const LARGEST_SUBMISSION: usize = 2 * allotment_api::check::MAX_LINES_BYTES;

#[derive(Clone)]
pub(crate) struct Routes {
    services: Arc<Services>,
    /// For gRPC, apart from the router, whose work for a call is as much as the ledger's.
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
            .add_service(LauncherServiceServer::from_arc(services.clone()))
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
            .merge(dashboard::router())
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
        let is_grpc_call = is_grpc(&head.headers);
        let answer = |response, body| -> Self::Future {
            Box::pin(async move {
                if !is_grpc_call {
                    connect::discard(body, SMALL_MESSAGE).await;
                }
                Ok(response)
            })
        };
        let Some(need) = need(head.uri.path()) else {
            let why = Status::unimplemented(
                "there is no such call; a path looks like /allot.v1.OperatorService/GetStatus",
            );
            let (refusal, is_call) =
                (Refusal::with(StatusCode::NOT_FOUND, why), connect::is_call(head.uri.path()));
            return answer(
                if is_call { refusal.into_response() } else { refusal.with_body("not found\n") }
                    .map(Body::new),
                body,
            );
        };
        let admitted = services.gate.admit(peer, &head, need);
        // Whatever the gate said, since a standby learns of a new token a moment late.
        if services.engine.defers() && !standby::serves(head.uri.path(), need) {
            return answer(refusal(&head, standby::refusal(&services.engine, admitted.is_ok())), body);
        }
        let caller = match admitted {
            Ok(caller) => caller,
            Err(failure) => {
                services.counters.turned_away(failure.code());
                return answer(refusal(&head, failure), body);
            }
        };
        head.extensions.insert(caller.clone());
        let body = Checked::new(body, caller);
        if !is_grpc_call && connect::is_call(head.uri.path()) {
            return Box::pin(
                connect::serve(services.clone(), others.clone(), head, body).map(|it| Ok(it.map(Body::new))),
            );
        }
        let request = Request::from_parts(head, body);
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

/// In the form that the caller speaks.
fn refusal(head: &Parts, failure: Failure) -> Response<Body> {
    let (text, status) = (format!("{failure}\n"), Status::from(failure));
    if is_grpc(&head.headers) {
        return status.into_http();
    }
    if connect::is_call(head.uri.path()) {
        connect::refuse(head, status)
    } else {
        Refusal::from(status).with_body(text)
    }
    .map(Body::new)
}
