//! Verdicts: each change is one event, and a final status is final.

use allotment_ledger::*;
use allotment_resources::{RuleStatus, Verdict};

use super::Auditor;

impl Auditor {
    pub(super) fn check_verdict(&self, number: u64, rule: usize, verdict: &Verdict, events: &[Event]) {
        let known = self.live.values().chain(&self.ended_profiled).find(|known| known.id.number == number);
        let expected = known.filter(|known| rule < known.details.rules.len()).and_then(|old| {
            let (mut new, was) = (Allocation::clone(old), &old.details.rules[rule].verdict);
            new.details.rules[rule].verdict = Verdict { name: was.name.clone(), ..verdict.clone() };
            let may_change =
                [RuleStatus::InProgress, RuleStatus::Stopping, verdict.status].contains(&was.status);
            (may_change && new != **old).then(|| Change::Judged(rule as u8, new.into()))
        });
        let changes: Vec<_> = events.iter().map(|event| &event.change).collect();
        assert_eq!(changes, Vec::from_iter(&expected), "Gapless: a new verdict is one event");
    }
}
