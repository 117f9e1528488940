//! The dashboard's files, which are compiled in. The page calls the API as any other client does.

mod schema;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::access::table::Need;

/// Trusted types make the browser refuse to read any text as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; frame-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; \
    require-trusted-types-for 'script'";
/// The empty frame into which the page writes a profiler's report, which has its styles inline.
const REPORT_FRAME: &str = "drawer/report.html";
const REPORT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'; \
    base-uri 'none'; form-action 'none'; sandbox allow-same-origin";

/// One list gives both the access table's rows and the router, so that they cannot differ.
macro_rules! files {
    ($($file:literal),* $(,)?) => {
        pub(crate) const PATHS: &[(&str, Need)] = &[
            ("/", Need::Nothing),
            ("/dashboard/schema.js", Need::Nothing),
            $((concat!("/dashboard/", $file), Need::Nothing),)*
        ];

        pub(crate) fn router() -> Router {
            Router::new()
                .route("/", get(async || file("index.html", include_str!("page/index.html"))))
                .route("/dashboard/schema.js", get(async || file("schema.js", &schema::MODULE)))
                $(.route(concat!("/dashboard/", $file), get(async || file($file, include_str!(concat!("page/", $file))))))*
        }
    };
}

files! {
    "allocations.js", "base.css", "history.js", "icon.svg", "main.js", "pages.css", "phone.css",
    "core/actions.js", "core/answers.js", "core/api.js", "core/dom.js", "core/events.js", "core/format.js",
    "core/list.js", "core/query.js", "core/queue.js", "core/quota.js", "core/route.js", "core/store.js",
    "core/stream.js",
    "drawer/allocation.js", "drawer/booking.js", "drawer/drawer.js", "drawer/node.js", "drawer/past.js",
    "drawer/report.html", "drawer/report.js", "drawer/request.js",
    "jobs/job.js", "jobs/jobs.js", "jobs/log.js", "jobs/rows.js",
    "overview/charts.js", "overview/feed.js", "overview/fit.js", "overview/layout.js", "overview/map.js",
    "overview/queue.js", "overview/summary.js", "overview/tiles.js",
    "timeline/bars.js", "timeline/book.js", "timeline/bookings.js", "timeline/timeline.js",
    "usage/bars.js", "usage/tenants.js", "usage/usage.js",
}

fn file(name: &str, content: &'static str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, if name == REPORT_FRAME { REPORT_POLICY } else { POLICY }),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // The files are small, and must match the broker that serves them.
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, content).into_response()
}
