//! `/metrics`, in Prometheus's text format.
//!
//! The writer keeps [`Commits`](crate::counters::Commits) up to date. All else is worked out when somebody asks, so a broker that
//! is not scraped pays nothing for it.

mod broker;
mod cluster;
mod labels;
mod process;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use allotment_engine::Permit;
use axum::Router;
use axum::response::{IntoResponse, Response};
use cluster::{Cluster, Names};
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::counters::Page;
use crate::services::Services;

/// For the ledger's state to be on disk. It is well within Prometheus's ten seconds, so that a hung disk
/// shows as what it is, and not as a broker that is down.
const PATIENCE: Duration = Duration::from_secs(2);

struct Metrics {
    services: Arc<Services>,
    started: SystemTime,
    /// Scrapes take turns, so that any number of them cost one core.
    survey: Arc<Mutex<Survey>>,
}

/// The last walk over the ledger.
#[derive(Default)]
struct Survey {
    names: Names,
    began: Option<Instant>,
    cluster: Option<Arc<Cluster>>,
}

pub(crate) fn router(services: &Arc<Services>) -> Router {
    let metrics = Metrics { services: services.clone(), started: SystemTime::now(), survey: Arc::default() };
    let metrics = Arc::new(metrics);
    Router::new().route("/metrics", axum::routing::get(move || metrics.clone().answer()))
}

impl Metrics {
    async fn answer(self: Arc<Self>) -> Response {
        let scrape = Scrape { cluster: self.cluster().await, metrics: self.clone() };
        let encoding = self.services.threads.read(move || {
            let (mut registry, mut text) = (Registry::default(), String::new());
            registry.register_collector(Box::new(scrape));
            prometheus_text::encode(&mut text, &registry).map(|()| text)
        });
        match encoding.await {
            Ok(Ok(text)) => ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be written\n").into_response(),
        }
    }

    /// No older than this call. `None` while the ledger's state is not known to be on disk.
    async fn cluster(&self) -> Option<Arc<Cluster>> {
        let arrived = Instant::now();
        let mut survey = self.survey.clone().lock_owned().await;
        if survey.began > Some(arrived) {
            return survey.cluster.clone();
        }
        let (began, engine, profiling) =
            (Instant::now(), &self.services.engine, self.services.profiling.clone());
        // It needs no permit, since an overloaded broker is the one that most needs watching.
        let viewing = timeout(PATIENCE, engine.call_in(Permit::default(), |ledger| ledger.view()));
        let view = if engine.leads() { viewing.await.ok().and_then(Result::ok) } else { None };
        let walking = self.services.threads.read(move || {
            let cluster = view.map(|view| Cluster::of(&view, &profiling, &mut survey.names));
            (survey.began, survey.cluster) = (Some(began), cluster.map(Arc::new));
            survey.cluster.clone()
        });
        walking.await.ok()?
    }
}

struct Scrape {
    metrics: Arc<Metrics>,
    cluster: Option<Arc<Cluster>>,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (page, Metrics { services, started, .. }) = (&mut Page(encoder), &*self.metrics);
        broker::write(page, services)?;
        services.commits.write(page)?;
        page.gauge(
            "allot_ledger_readable",
            "1 if this scrape could read the ledger. Otherwise it has no figures of the cluster.",
            self.cluster.is_some(),
        )?;
        self.cluster.iter().try_for_each(|cluster| cluster.write(page))?;
        process::write(page, *started)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scrape").finish_non_exhaustive()
    }
}
