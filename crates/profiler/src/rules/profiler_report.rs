//! ProfilerReport: one verdict over all the other rules, which are its parts.

use allotment_resources::{Name, RuleStatus, Verdict};

use super::{Outcome, idle_allocation, overall_system_usage};
use crate::judge::{self, Judge};
use crate::words::list;

pub const NAME: &str = "ProfilerReport";

/// Whether a part keeps the whole from saying that nothing is wrong.
///
/// One that does not apply cannot, nor can the one that finds nothing anyway. Nor can one whose input a
/// node does not offer, such as I/O wait, unless it is not even known whether any work was done.
fn leaves_doubt(part: &Judge) -> bool {
    match part.outcome {
        Some(Outcome::TooFew(_)) => part.spec.name != overall_system_usage::SPEC.name,
        Some(Outcome::Unmeasured(_) | Outcome::NotApplicable(_)) => {
            part.spec.name == idle_allocation::SPEC.name
        }
        _ => false,
    }
}

pub fn verdict(name: Name, judges: &[Judge]) -> Verdict {
    let parts: Box<[Verdict]> = judges.iter().map(|judge| judge.verdict(judge.spec.name.into())).collect();
    let with = |status| parts.iter().filter(move |part| part.status == status);
    let names = |status| list(with(status).map(|part| &part.name), "and");
    let (found, fine) = (names(RuleStatus::IssuesFound), names(RuleStatus::NoIssuesFound));
    let (status, message) = if !found.is_empty() {
        (RuleStatus::IssuesFound, format!("{found} found issues."))
    } else if with(RuleStatus::InProgress).next().is_some() {
        (RuleStatus::InProgress, String::new())
    } else if let Some(at) = judges.iter().position(leaves_doubt) {
        let rest = if fine.is_empty() { fine } else { format!(" {fine} found no issues.") };
        (RuleStatus::Stopped, format!("{} could not judge. {}{rest}", parts[at].name, parts[at].message))
    } else {
        let unmeasured = judges.iter().filter(|judge| matches!(judge.outcome, Some(Outcome::Unmeasured(_))));
        let rest = match list(unmeasured.map(|judge| judge.spec.name), "and") {
            names if names.is_empty() => names,
            names => format!(" {names} lacked the measurements to judge."),
        };
        (RuleStatus::NoIssuesFound, format!("{fine} found no issues.{rest}"))
    };
    let advice = with(RuleStatus::IssuesFound).map(|part| part.advice.as_str()).collect::<Vec<_>>().join(" ");
    Verdict { parts, ..judge::verdict(name, status, &message, &advice) }
}
