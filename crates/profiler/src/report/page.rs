//! The report as one page. Maud escapes every text, and the page's policy forbids scripts and requests.

use allotment_resources::text::{format_size, printable};
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::axis::Unit;
use super::plot::{Curve, plot};
use super::{Granted, Point, Report, UsageSummary, verdicts};
use crate::history::Resource;
use crate::words::{count, millis, percent, span};

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

/// Its title, what its numbers count, and their unit.
fn look(resource: Resource) -> (&'static str, &'static str, Unit) {
    match resource {
        Resource::Cpu => ("CPU", "cores", Unit::Millis),
        Resource::Memory => ("Memory", "", Unit::Bytes),
        Resource::Gpu => ("GPU", "cards", Unit::Millis),
        Resource::GpuMemory => ("GPU memory", "", Unit::Bytes),
        Resource::Read => ("Read", "", Unit::BytesPerSecond),
        Resource::Written => ("Written", "", Unit::BytesPerSecond),
    }
}

impl Report {
    fn summary(&self, resource: Resource) -> Option<&UsageSummary> {
        self.usage.iter().chain(&self.io).find(|summary| summary.name == resource.name())
    }

    fn points(&self, resource: Resource) -> &[Point] {
        self.series.iter().find(|series| series.name == resource.name()).map_or(&[], |series| &series.points)
    }
}

/// The part of the grant that was used. It goes point by point, since the grant may have been resized.
fn share(points: &[Point]) -> Option<f64> {
    let used: f64 = points.iter().map(|point| point.mean as f64).sum();
    let granted: f64 = points.iter().map(|point| point.granted as f64).sum();
    (granted > 0.0).then(|| 100.0 * used / granted)
}

fn holding(granted: &Granted) -> String {
    let mut amounts = Vec::new();
    amounts.extend((granted.cpu_millis > 0).then(|| millis(granted.cpu_millis, "CPU")));
    amounts.extend((granted.memory_bytes > 0).then(|| format_size(granted.memory_bytes)));
    amounts.extend((granted.gpu_millis > 0).then(|| millis(granted.gpu_millis, "GPU")));
    match (amounts.join(", "), granted.nodes) {
        (amounts, _) if amounts.is_empty() => "No CPU, memory or GPU".to_owned(),
        (amounts, 1) => amounts,
        (amounts, nodes) => format!("{amounts} on {nodes} nodes"),
    }
}

fn facts(report: &Report) -> Markup {
    let subject = &report.subject;
    let since = Timestamp::from_millisecond(subject.granted_unix_ms).ok();
    let held = match subject.ended_unix_ms {
        Some(ended) => span(ended.saturating_sub(subject.granted_unix_ms).max(0) as u64),
        None => "Not ended".to_owned(),
    };
    let facts = [
        ("User", subject.user.to_string()),
        ("Tenant", subject.tenant.to_string()),
        ("Granted", holding(&report.granted)),
        ("From", since.map(|time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()).unwrap_or_default()),
        ("Held", held),
        ("Samples", report.samples.to_string()),
    ];
    html! {
        dl {
            @for (name, value) in facts.iter().filter(|fact| !fact.1.is_empty()) {
                div { dt { (name) } dd { (printable(value)) } }
            }
        }
    }
}

fn plots(report: &Report) -> Markup {
    let all = || report.series.iter().flat_map(|series| &series.points);
    let end_ms = all().map(|point| point.elapsed_ms).max().unwrap_or(0);
    let io = [("used", Resource::Read), ("second", Resource::Written)]
        .map(|(class, resource)| Curve { class, points: report.points(resource) });
    html! {
        p.legend {
            span.key.used { "used" }
            @if all().any(|point| point.peak > point.mean) { span.key.peaks { "peaks" } }
            span.key.grant { "granted" }
            span { "Time runs from the first sample." }
        }
        div.plots {
            @for resource in [Resource::Cpu, Resource::Memory, Resource::Gpu, Resource::GpuMemory] {
                @let (points, (title, counts, unit)) = (report.points(resource), look(resource));
                @if !points.is_empty() {
                    figure.card {
                        figcaption {
                            h3 { (title) " " small { (counts) } }
                            @match share(points) {
                                Some(share) => span { b { (percent(share)) } " of the grant used" },
                                None if resource == Resource::GpuMemory => span { "card size unknown" },
                                None => span { "none granted" },
                            }
                        }
                        (plot(&format!("{title} over time"), unit, &[Curve { class: "used", points }], end_ms))
                    }
                }
            }
            // The table is enough for a line that never leaves zero.
            @if report.io.iter().any(|summary| summary.peak > 0) {
                figure.card {
                    figcaption { h3 { "I/O" } span { span.key.used { "read" } span.key.second { "written" } } }
                    (plot("I/O over time", Unit::BytesPerSecond, &io, end_ms))
                }
            }
        }
        @if report.partial_samples > 0 {
            p.note {
                "Some node was silent in " (report.partial_samples) " of " (count(report.samples, "sample"))
                ". There, the plots show the use and the grant of the other nodes."
            }
        }
    }
}

fn table(report: &Report) -> Markup {
    html! {
        div.card.scroll {
            table.numbers {
                thead { tr { @for title in ["Resource", "Granted", "Mean", "p95", "Peak"] { th { (title) } } } }
                tbody {
                    @for resource in Resource::ALL {
                        @if let Some(summary) = report.summary(resource) {
                            @let (title, counts, unit) = look(resource);
                            tr {
                                th { (title) " " small { (counts) } }
                                td { @if summary.granted > 0 { (unit.show(summary.granted)) } @else { "–" } }
                                @for amount in [summary.mean, summary.p95, summary.peak] {
                                    td { (unit.show(amount)) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn configurations(report: &Report) -> Markup {
    html! {
        ul.card.settings {
            @for rule in &report.configurations {
                li {
                    h3 {
                        (printable(&rule.rule_configuration_name)) " "
                        small { (printable(&rule.rule_evaluator_image)) }
                    }
                    @for (key, value) in &rule.rule_parameters {
                        code { (printable(key)) "=" (printable(value)) }
                    }
                }
            }
        }
    }
}

pub fn render(report: &Report) -> Markup {
    let (id, headline) = (printable(&report.subject.allocation), verdicts::headline(&report.rules));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Allocation " (id) ": " (headline) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    p { "Allotment · usage of allocation " b { (id) } }
                    h1 { (headline) }
                    (facts(report))
                }
                main {
                    (verdicts::render(&report.rules))
                    h2 { "Used against granted" }
                    @if report.series.is_empty() {
                        p.card.empty {
                            "Nothing was measured. The allocation may have been shorter than one sample ("
                            (span(report.sample_period_ms)) "), no agent or launcher may have sent any, or "
                            "the broker may have restarted since."
                        }
                    } @else {
                        (plots(report))
                        h2 { "Summary" }
                        (table(report))
                    }
                    @if !report.configurations.is_empty() {
                        h2 { "Rules" }
                        (configurations(report))
                    }
                }
            }
        }
    }
}
