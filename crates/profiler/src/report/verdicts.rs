//! The top of the page: what each rule found, the gravest first.

use allotment_resources::text::printable;
use allotment_resources::{RuleStatus, Verdict};
use maud::{Markup, html};

use crate::words::count;

/// Its rank on the page, its class and its label.
fn look(status: RuleStatus) -> (u8, &'static str, &'static str) {
    match status {
        RuleStatus::IssuesFound => (0, "issues", "Issues found"),
        RuleStatus::Error => (1, "error", "Error"),
        RuleStatus::InProgress => (2, "pending", "In progress"),
        RuleStatus::Stopping => (3, "pending", "Stopping"),
        RuleStatus::NoIssuesFound => (4, "fine", "No issues found"),
        RuleStatus::Stopped => (5, "stopped", "Stopped"),
    }
}

/// One line for the whole report.
pub fn headline(rules: &[Verdict]) -> String {
    let with = |status| rules.iter().filter(move |rule| rule.status == status);
    let issues = |rule: &Verdict| rule.parts.iter().filter(|part| part.status == rule.status).count().max(1);
    let is_fine = |verdict: &Verdict| verdict.status == RuleStatus::NoIssuesFound;
    match with(RuleStatus::IssuesFound).map(issues).sum::<usize>() {
        0 if rules.is_empty() => "Usage".to_owned(),
        0 if rules.iter().any(|rule| !rule.status.is_final()) => "No issues so far".to_owned(),
        0 if rules.iter().all(is_fine) => "No issues found".to_owned(),
        0 if rules.iter().any(|rule| is_fine(rule) || rule.parts.iter().any(is_fine)) => {
            "No issues found, but not every rule could judge".to_owned()
        }
        0 => "No rule could judge".to_owned(),
        found => format!("{} found", count(found as u64, "issue")),
    }
}

fn ranked(verdicts: &[Verdict]) -> Vec<&Verdict> {
    let mut ranked: Vec<_> = verdicts.iter().collect();
    ranked.sort_by_key(|verdict| look(verdict.status).0);
    ranked
}

/// Sets what is between backquotes as code.
fn prose(text: &str) -> Markup {
    let text = printable(text);
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @if is_paired {
            @for (at, piece) in text.split('`').enumerate() {
                @if at % 2 == 1 { code { (piece) } } @else { (piece) }
            }
        } @else { (text) }
    }
}

/// Verdicts that say the same share a row.
fn row(alike: &[&Verdict]) -> Markup {
    let verdict = alike[0];
    let (_, class, label) = look(verdict.status);
    let names: Vec<_> = alike.iter().map(|verdict| printable(&verdict.name)).collect();
    html! {
        div class={ "verdict " (class) } {
            span.badge { (label) }
            div {
                h3 { (names.join(", ")) } " "
                @if !verdict.message.is_empty() { p { (prose(&verdict.message)) } }
                @if !verdict.advice.is_empty() { p.advice { (prose(&verdict.advice)) } }
            }
        }
    }
}

fn rows(verdicts: &[&Verdict]) -> Markup {
    let mut groups: Vec<Vec<&Verdict>> = Vec::new();
    for &verdict in verdicts {
        let said = |of: &Verdict| (of.status, of.message.clone(), of.advice.clone());
        match groups.iter_mut().find(|group| said(group[0]) == said(verdict)) {
            Some(group) => group.push(verdict),
            None => groups.push(vec![verdict]),
        }
    }
    html! { @for group in &groups { (row(group)) } }
}

/// The parts that found nothing are folded away, so that the plots stay near the findings.
pub fn render(rules: &[Verdict]) -> Markup {
    html! {
        @for rule in ranked(rules) {
            @let parts = ranked(&rule.parts);
            @let (found, rest) = parts.split_at(parts.partition_point(|part| part.status == RuleStatus::IssuesFound));
            section.card {
                // Its status and its advice are those of the parts below it.
                @if rule.status == RuleStatus::IssuesFound && found.iter().any(|part| !part.advice.is_empty()) {
                    p.lead { b { (printable(&rule.name)) } ": " (prose(&rule.message)) }
                } @else {
                    (row(&[rule]))
                }
                (rows(found))
                @if !rest.is_empty() {
                    details {
                        summary { (count(rest.len() as u64, if found.is_empty() { "rule" } else { "other rule" })) }
                        (rows(rest))
                    }
                }
            }
        }
    }
}
