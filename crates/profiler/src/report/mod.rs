//! What the rules found and what was used, as JSON and as a page.
//!
//! The fields' names are the JSON's keys, which are promised: add to them, with `#[serde(default)]`.

mod axis;
mod page;
mod plot;
mod verdicts;

use std::collections::BTreeMap;

use allotment_resources::{Name, ProfilerRuleConfiguration, Verdict};
use serde::{Deserialize, Serialize};

/// Whose usage it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub allocation: String,
    pub tenant: Name,
    pub user: Name,
    pub granted_unix_ms: i64,
    pub ended_unix_ms: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub(crate) subject: Subject,
    pub rules: Vec<Verdict>,
    pub(crate) granted: Granted,
    pub(crate) sample_period_ms: u64,
    pub samples: u64,
    /// Those that lack a node.
    pub(crate) partial_samples: u64,
    /// Of CPU, memory, GPU and GPU memory, each that was measured.
    pub usage: Vec<UsageSummary>,
    pub(crate) io: Vec<UsageSummary>,
    pub(crate) configurations: Vec<Configuration>,
    pub(crate) series: Vec<Series>,
}

/// One resource over an allocation's life.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageSummary {
    /// Such as `cpu_millis`, which gives the unit.
    pub name: String,
    /// 0 if none was granted, or the amount is unknown.
    pub granted: u64,
    pub mean: u64,
    pub p95: u64,
    pub peak: u64,
}

/// As it last was.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Granted {
    pub nodes: u64,
    pub processes: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub gpu_millis: u64,
    pub gpu_memory_bytes: u64,
}

/// What a rule was asked to do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Configuration {
    pub rule_configuration_name: Name,
    pub rule_evaluator_image: Name,
    pub rule_parameters: BTreeMap<Name, Name>,
}

impl From<&ProfilerRuleConfiguration> for Configuration {
    fn from(rule: &ProfilerRuleConfiguration) -> Self {
        Self {
            rule_configuration_name: rule.rule_configuration_name.clone(),
            rule_evaluator_image: rule.rule_evaluator_image.clone(),
            rule_parameters: rule.rule_parameters.iter().map(|(k, v)| (k.clone(), v.clone())).collect(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Series {
    pub name: String,
    pub points: Vec<Point>,
}

/// Some samples in a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Point {
    /// From the start of the first sample to the end of these.
    pub elapsed_ms: u64,
    pub mean: u64,
    pub peak: u64,
    /// On the nodes and cards that they measured.
    pub granted: u64,
}

impl Report {
    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report's keys are all strings") + "\n"
    }

    /// One page, which runs no script and loads nothing.
    pub fn html(&self) -> String {
        page::render(self).into_string()
    }

    pub fn from_json(text: &str) -> Result<Self, serde_json::Error> {
        serde_json::from_str(text)
    }

    /// The same usage, with the rules of these names alone.
    #[must_use]
    pub fn only(&self, names: &[Name]) -> Self {
        let mut report = self.clone();
        report.rules.retain(|verdict| names.contains(&verdict.name));
        report.configurations.retain(|rule| names.contains(&rule.rule_configuration_name));
        report
    }
}
