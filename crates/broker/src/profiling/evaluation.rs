//! A custom rule whose evaluator is to run, and the samples that wait for its node's agent.

use allotment_api::HasAmounts;
use std::collections::VecDeque;
use std::sync::Arc;

use allotment_api::{IntoProto, pb};
use allotment_ledger::Rule;
use allotment_resources::{Name, ProfilerRuleConfiguration, ResourceAllocated, RuleStatus};
use prost::Message;

/// Encoded: some thousands of samples, which cover an agent's restart. Past it, the oldest are dropped.
const BACKLOG_BYTES: usize = 256 * 1024;

pub(super) struct Evaluation {
    /// The index of the rule.
    pub rule: usize,
    /// Its companion's.
    pub node: Name,
    /// No more samples will come.
    pub last: bool,
    configuration: Arc<ProfilerRuleConfiguration>,
    backlog: VecDeque<pb::Sample>,
    bytes: usize,
}

impl Evaluation {
    /// `None` for a built-in rule.
    pub fn new(at: usize, rule: &Rule) -> Option<Self> {
        Some(Self {
            rule: at,
            node: rule.companion.as_ref()?.node.clone(),
            last: rule.verdict.status == RuleStatus::Stopping,
            configuration: rule.configuration.clone(),
            backlog: VecDeque::new(),
            bytes: 0,
        })
    }

    pub fn name(&self) -> &Name {
        &self.configuration.rule_configuration_name
    }

    pub fn push(&mut self, mut sample: pb::Sample) {
        // Only a gang of thousands of cards comes to this.
        while sample.encoded_len() > BACKLOG_BYTES {
            sample.gpus.truncate(sample.gpus.len() / 2);
        }
        self.bytes += sample.encoded_len();
        self.backlog.push_back(sample);
        while self.bytes > BACKLOG_BYTES
            && let Some(oldest) = self.backlog.pop_front()
        {
            self.bytes -= oldest.encoded_len();
        }
    }

    pub fn has_samples(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// What keeps its evaluator running.
    pub fn mention(&self, allocation_id: String) -> pb::Evaluation {
        let last = self.last && !self.has_samples();
        pb::Evaluation { allocation_id, name: self.name().to_string(), last, ..Default::default() }
    }

    /// A mention with its samples, and what starts its evaluator if the job's placements are given.
    pub fn take(
        &mut self,
        allocation_id: String,
        placements: Option<&[ResourceAllocated]>,
    ) -> pb::Evaluation {
        self.bytes = 0;
        pb::Evaluation {
            samples: std::mem::take(&mut self.backlog).into(),
            rule: placements.map(|_| self.configuration.as_ref().into_proto()),
            granted: placements.map(amounts),
            ..self.mention(allocation_id)
        }
    }
}

fn amounts(placements: &[ResourceAllocated]) -> pb::Amounts {
    let total = |amount| placements.iter().map(|it| it.amounts[amount]).fold(0, u64::saturating_add);
    let mut sum = pb::Amounts::default().with_amounts(total);
    let add = |sum: &mut i64, amount: u64| *sum = sum.saturating_add_unsigned(amount);
    for placement in placements {
        add(&mut sum.gpu_millis, placement.gpu_millis().0);
        for (name, count) in placement.resources.iter() {
            add(sum.resources.entry(name.to_string()).or_default(), count.0);
        }
    }
    sum
}
