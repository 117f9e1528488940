//! Runs one rule, and turns what it finds into a verdict that never goes back on a finding.

use allotment_resources::limits::MAX_TEXT;
use allotment_resources::{Name, RuleStatus, Verdict};

use crate::configuration::Plan;
use crate::reading::Reading;
use crate::rules::{Context, Outcome, Rule, Spec};
use crate::words::clip;

#[derive(Debug)]
pub struct Judge {
    pub spec: &'static Spec,
    rule: Box<dyn Rule>,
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

    pub fn follow(&mut self, origins: &[Option<usize>]) {
        self.rule.follow(origins);
    }

    pub fn finish(&mut self, context: Context) {
        let last = self.rule.judge(context);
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
