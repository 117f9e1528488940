//! A rule of an allocation, with its verdict.

use std::sync::Arc;

use allotment_resources::limits::{MAX_RULE_NAME, MAX_TEXT, MAX_VERDICT_PARTS};
use allotment_resources::{ProfilerRuleConfiguration, ResourceAllocated, Verdict};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub configuration: Arc<ProfilerRuleConfiguration>,
    pub verdict: Verdict,
    /// What its evaluator holds, unless it is built in.
    pub companion: Option<Box<ResourceAllocated>>,
}

impl Rule {
    /// In progress, and yet to get its companion.
    pub(crate) fn new(configuration: &Arc<ProfilerRuleConfiguration>) -> Self {
        let verdict = Verdict { name: configuration.rule_configuration_name.clone(), ..Verdict::default() };
        Self { configuration: configuration.clone(), verdict, companion: None }
    }

    pub(crate) fn weight(&self) -> usize {
        let companion = self.companion.as_deref().map_or(0, |companion| {
            size_of_val(companion) + companion.node.len() + companion.address.len() + self.verdict.name.len()
        });
        self.configuration.weight() + self.verdict.weight() + companion
    }

    /// With room for the longest verdict, since none can be refused.
    pub(crate) fn greatest_weight(&self) -> usize {
        const LONGEST: usize = size_of::<Verdict>() + MAX_RULE_NAME + 2 * MAX_TEXT;
        self.weight() - self.verdict.weight() + (1 + MAX_VERDICT_PARTS) * LONGEST
    }
}
