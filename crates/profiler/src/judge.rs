//! Runs one rule, and turns what it finds into a verdict that never goes back on a finding.

use allotment_resources::limits::MAX_TEXT;
use allotment_resources::text::clip;
use allotment_resources::{Name, RuleStatus, Verdict};

use crate::configuration::Plan;
use crate::reading::Reading;
use crate::rules::{Context, Outcome, Rule, Spec};
use crate::words::span;

/// A gap is long from this fraction of the allocation's life. Past it, a peak is likely to have been missed.
const LONG_GAP: u64 = 10;

#[derive(Debug)]
pub struct Judge {
    pub spec: &'static Spec,
    pub rule: Box<dyn Rule>,
    /// `None` while it is in progress.
    pub outcome: Option<Outcome>,
}

impl Judge {
    pub fn new(spec: &'static Spec, plan: &Plan) -> Self {
        Self { spec, rule: (spec.start)(&plan.values(spec)), outcome: None }
    }

    /// Whether the rule fired just now. It goes on watching afterwards, so that its last word is of the
    /// allocation's whole life.
    pub fn observe(&mut self, reading: &Reading, context: Context) -> bool {
        if !self.rule.observe(reading, context) || self.outcome.is_some() {
            return false;
        }
        self.outcome = Some(self.rule.judge(context)).filter(Outcome::is_found);
        self.outcome.is_some()
    }

    /// Takes over a finding from before a restart.
    pub fn inherit(&mut self, earlier: &Verdict) {
        if earlier.status == RuleStatus::IssuesFound {
            let (message, advice) = (earlier.message.to_string(), earlier.advice.to_string());
            self.outcome = Some(Outcome::Found { message, advice });
        }
    }

    pub fn finish(&mut self, context: Context, unseen_ms: u64) {
        let mut last = self.rule.judge(context);
        let life_ms =
            context.history.samples.saturating_mul(context.history.period_ms).saturating_add(unseen_ms);
        let is_void = unseen_ms > life_ms / LONG_GAP && self.rule.needs_whole_life(&last);
        if let Outcome::Found { message, .. } | Outcome::Fine(message) | Outcome::TooFew(message) = &mut last
            && unseen_ms > 0
        {
            let gap = format!("No sample covers {} of its {}", span(unseen_ms), span(life_ms));
            if is_void {
                last = Outcome::TooFew(format!("Too few samples. {gap}, so its peak is unknown."));
            } else {
                *message = format!("{message} {gap}.");
            }
        }
        if last.is_found() || self.outcome.is_none() {
            self.outcome = Some(last);
        }
    }

    pub fn verdict(&self, name: Name) -> Verdict {
        match &self.outcome {
            None => verdict(name, RuleStatus::InProgress, "", ""),
            Some(Outcome::Found { message, advice }) => {
                verdict(name, RuleStatus::IssuesFound, message, advice)
            }
            Some(Outcome::Fine(message)) => verdict(name, RuleStatus::NoIssuesFound, message, ""),
            Some(Outcome::TooFew(why) | Outcome::Unmeasured(why) | Outcome::NotApplicable(why)) => {
                verdict(name, RuleStatus::Stopped, why, "")
            }
        }
    }
}

pub fn verdict(name: Name, status: RuleStatus, message: &str, advice: &str) -> Verdict {
    let (message, advice) = (clip(message, MAX_TEXT).into(), clip(advice, MAX_TEXT).into());
    Verdict { name, status, message, advice, parts: Box::default() }
}
