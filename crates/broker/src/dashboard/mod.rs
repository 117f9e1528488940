//! The dashboard: a page, and the JSON routes that it reads.
//!
//! The routes act in the name of the caller, so a tenant sees no more here than over gRPC.

mod assets;
mod calls;
mod events;
mod fit;
mod history;
mod queue;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use tonic::{Code, Status};

use self::history::History;
use crate::access::Caller;
use crate::access::table::Need;
use crate::services::Services;
use crate::unix_ms;

/// Room for the longest name and reason, even if every byte is escaped, and for any selector that is typed.
const MAX_BODY_BYTES: usize = 64 << 10;
/// Trusted types make the browser refuse to read any text as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; frame-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; \
    require-trusted-types-for 'script'";

/// One list gives both the access table's rows and the router, so that they cannot differ.
macro_rules! routes {
    (files: [$($file:literal),* $(,)?], calls: [$($path:literal, $need:ident, $handler:expr;)*]) => {
        pub(crate) const PATHS: &[(&str, Need)] =
            &[$(($path, Need::$need),)* $((concat!("/dashboard/", $file), Need::Nothing),)*];

        fn routes() -> Router<Arc<Services>> {
            Router::new()
                $(.route($path, $handler))*
                $(.route(
                    concat!("/dashboard/", $file),
                    get(async || assets::file($file, include_str!(concat!("page/", $file)))),
                ))*
        }
    };
}

routes! {
    files: [
        "base.css", "panels.css", "icon.svg", "report.html",
        "allocations.js", "api.js", "bookings.js", "charts.js", "detail.js", "dom.js", "feed.js", "fit.js",
        "format.js", "layout.js", "list.js", "main.js", "map.js", "queue.js", "store.js", "stream.js",
        "summary.js", "tenants.js", "tiles.js",
    ],
    calls: [
        "/", Nothing, get(async || assets::file("index.html", include_str!("page/index.html")));
        "/api/caller", AnyRole, get(calls::caller);
        "/api/status", Reader, get(calls::status);
        "/api/history", Reader, get(history::read);
        "/api/events", Reader, get(events::follow);
        "/api/allocations", Reader, get(calls::allocations);
        "/api/report", Reader, get(calls::report);
        "/api/queue", Reader, get(queue::head);
        "/api/tenants", Reader, get(queue::tenants);
        "/api/fit", Reader, post(fit::ask);
        "/api/cancel", Launcher, post(queue::cancel);
        "/api/drain", Operator, post(calls::drain);
        "/api/undrain", Operator, post(calls::undrain);
        "/api/revoke", Operator, post(calls::revoke);
    ]
}

pub(crate) fn router(services: &Arc<Services>) -> Router {
    routes()
        .layer(Extension(History::start(services)))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(guard))
        .with_state(services.clone())
}

async fn guard(mut response: Response) -> Response {
    // Axum's own text names no limit.
    if response.status() == StatusCode::PAYLOAD_TOO_LARGE {
        let text = format!("the body of a call may have {MAX_BODY_BYTES} bytes; shorten its fields\n");
        response = (response.status(), text).into_response();
    }
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // The files are small, and must match the broker that serves them.
        (CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// A call as it would have come through the gate.
fn call<T>(Extension(caller): Who, message: T) -> tonic::Request<T> {
    let mut call = tonic::Request::new(message);
    call.extensions_mut().insert(caller);
    call
}

type Broker = State<Arc<Services>>;
type Who = Extension<Caller>;
type Answer = Result<Response, Refusal>;

fn json(value: impl serde::Serialize) -> Answer {
    Ok(axum::Json(value).into_response())
}

/// A service's error, as a status and a line of text like those of the gate.
struct Refusal(Status);

impl<E: Into<Status>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self.0.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
            Code::OutOfRange | Code::DataLoss => StatusCode::GONE,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status(), format!("{}\n", self.0.message())).into_response()
    }
}
