//! The broker's own figures, which need no ledger and so outlast a failing journal.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::VERSION;
use crate::counters::Page;
use crate::services::Services;

pub(super) fn write(page: &mut Page, services: &Services) -> fmt::Result {
    let (Services { engine, counters, connection_slots, .. }, trust) = (services, services.gate.trust());
    page.gauges("allot_build_info", ["version"], "The broker's release.", [([VERSION], 1.0)])?;
    page.gauge(
        "allot_journal_healthy",
        "1 while the journal can be written, or a standby follows it.",
        engine.is_healthy(),
    )?;
    page.gauge("allot_leader", "1 while this broker serves the ledger.", engine.leads())?;
    page.counter(
        "allot_journal_failures",
        "Failures after which the ledger was rebuilt.",
        engine.failures(),
    )?;
    let help = "How long the commit in progress has taken, or 0.";
    page.gauge("allot_journal_commit_age_seconds", help, engine.commit_age().as_secs_f64())?;

    let read = |(label, counter): (&'static str, &AtomicU64)| (label, counter.load(Ordering::Relaxed));
    let rejected = [("not_now", &counters.rejected_not_now), ("never", &counters.rejected_never)];
    page.counters(
        "allot_rejections",
        "kind",
        "Requests that did not fit, without dry runs.",
        rejected.map(read),
    )?;
    let refused = [
        ("unauthenticated", &counters.unauthenticated),
        ("permission_denied", &counters.denied),
        ("rate_limited", &counters.rate_limited),
    ];
    let help = "Calls turned away for their credential, role, origin or rate.";
    page.counters("allot_calls_refused", "reason", help, refused.map(read))?;

    page.gauge("allot_connections", "Open connections.", connection_slots.open() as f64)?;
    page.gauge(
        "allot_connections_limit",
        "The setting max_connections.",
        trust.settings.max_connections as f64,
    )?;
    page.counter(
        "allot_connections_refused",
        "Connections closed because a limit was reached.",
        connection_slots.refused(),
    )?;
    page.gauge("allot_watches", "Open watches.", services.open_watches() as f64)?;
    trust.tls.iter().try_for_each(|tls| {
        let help = "When the broker's certificate, or one above it, expires.";
        page.gauge("allot_certificate_expiry_timestamp_seconds", help, tls.expires.as_second() as f64)
    })
}
