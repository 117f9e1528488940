//! An allocation's usage and verdicts, as `report` and `run` show them to people.

use allotment_client::pb::{self, DeliveryState, RuleStatus};
use allotment_resources::text::printable;

use crate::{
    args::words::Word,
    print::{human, table},
};

const HEADER: [&str; 5] = ["USED", "MEAN", "P95", "PEAK", "GRANTED"];

pub fn of(report: &pb::GetReportResponse) -> &[pb::Verdict] {
    report.allocation.as_ref().map_or(&[], |allocation| &allocation.verdicts)
}

pub fn is_finding(verdict: &pb::Verdict) -> bool {
    matches!(verdict.status(), RuleStatus::IssuesFound | RuleStatus::Error)
}

/// Of the rules inside a `ProfilerReport`, it shows those that pass `shows_part`.
pub fn describe(report: &pb::GetReportResponse, shows_part: impl Fn(&pb::Verdict) -> bool) -> String {
    let id = report.allocation.as_ref().map_or("", |allocation| &allocation.id);
    let state = if report.ended { "has ended" } else { "is live" };
    let mut lines =
        vec![format!("{} {state}, with {}", printable(id), human::plural(report.samples, "sample"))];
    let used = table::columns(HEADER, report.usage.iter().map(usage));
    lines.extend(used.lines().map(|line| format!("  {line}")));
    for verdict in of(report) {
        let parts: Vec<_> = verdict.parts.iter().filter(|part| shows_part(part)).collect();
        if parts.is_empty() {
            lines.extend(paragraph(verdict, ""));
        } else {
            // Its own message only sums up those of its parts.
            lines.extend(paragraph(verdict, "").take(1));
            lines.extend(parts.into_iter().flat_map(|part| paragraph(part, "  ")));
        }
    }
    lines.extend(report.deliveries.iter().filter(|_| report.ended).map(delivery));
    lines.join("\n")
}

fn usage(summary: &pb::UsageSummary) -> [String; HEADER.len()] {
    let (name, show): (_, fn(i64) -> String) = match summary.name.as_str() {
        "cpu_millis" => ("CPUs", human::millis),
        "memory_bytes" => ("Memory", human::size),
        "gpu_millis" => ("GPUs", human::millis),
        "gpu_memory_bytes" => ("GPU memory", human::size),
        other => (other, |amount| amount.to_string()),
    };
    let granted = human::nonzero(summary.granted, show);
    [name.to_owned(), show(summary.mean), show(summary.p95), show(summary.peak), granted]
}

fn paragraph(verdict: &pb::Verdict, indent: &str) -> impl Iterator<Item = String> {
    let head = format!("{indent}{}: {}", printable(&verdict.name), verdict.status().word_or_unknown());
    let texts = [&verdict.message, &verdict.advice].into_iter().filter(|text| !text.is_empty());
    std::iter::once(head).chain(texts.map(move |text| format!("{indent}  {}", printable(text))))
}

fn delivery(delivery: &pb::Delivery) -> String {
    let state = match delivery.state() {
        DeliveryState::Delivered => "The report is in",
        DeliveryState::Failed => "The report could not be put in",
        _ => "The report is on its way to",
    };
    printable(&human::with_aside(&format!("{state} {}", delivery.location), &delivery.error)).into()
}
