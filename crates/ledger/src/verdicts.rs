//! The rules of an allocation and their verdicts, which outlast it for a while.

use std::sync::Arc;

use allotment_resources::limits::{MAX_RULE_NAME, MAX_TEXT, MAX_VERDICT_PARTS};
use allotment_resources::{ProfilerRuleConfiguration, ResourceAllocated, Verdict};
use serde::{Deserialize, Serialize};

use crate::table::Table;
use crate::{Allocation, AllocationId, Change, Error, Ledger};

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

/// The newest ended allocations that have rules.
#[derive(Debug, Clone, Default)]
pub(crate) struct EndedProfiled {
    by_number: Table<Arc<Allocation>>,
    /// In the order of their endings.
    numbers: imbl::Vector<u64>,
}

impl EndedProfiled {
    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.numbers.iter().map(|&number| &self.by_number[number])
    }

    pub fn push(&mut self, allocation: Arc<Allocation>, keep: u64) {
        self.numbers.push_back(allocation.id.number);
        self.by_number.insert(allocation.id.number, allocation);
        if self.len() as u64 > keep
            && let Some(oldest) = self.numbers.pop_front()
        {
            self.by_number.remove(oldest);
        }
    }

    /// History that was written under a larger `keep` may judge one that is forgotten.
    pub fn update(&mut self, allocation: &Arc<Allocation>) {
        if let Some(kept) = self.by_number.get_mut(allocation.id.number) {
            *kept = allocation.clone();
        }
    }
}

impl Ledger {
    /// An allocation that has rules, and whether it has ended.
    pub fn profiled(&self, id: AllocationId) -> Result<(&Arc<Allocation>, bool), Error> {
        let found = self.live_or_ended(id.number);
        found
            .filter(|(it, _)| it.id == id && !it.details.rules.is_empty())
            .ok_or_else(|| Error::NoReport(id.to_string().into()))
    }

    fn live_or_ended(&self, number: u64) -> Option<(&Arc<Allocation>, bool)> {
        let live = self.allocations.get(number).map(|live| (live, false));
        live.or_else(|| Some((self.ended_profiled.by_number.get(number)?, true)))
    }

    /// Gives the rule at that position a verdict, under the rule's name. A final status stands: only a
    /// verdict with the same status replaces its words.
    pub fn judge(&mut self, number: u64, rule: usize, verdict: Verdict) {
        let Some((allocation, _)) = self.live_or_ended(number) else { return };
        let (Some(Rule { verdict: old, .. }), Ok(at)) =
            (allocation.details.rules.get(rule), u8::try_from(rule))
        else {
            return;
        };
        let verdict = Verdict { name: old.name.clone(), ..verdict };
        if verdict != *old && (!old.status.is_final() || verdict.status == old.status) {
            let judged = allocation.with(|details| details.rules[rule].verdict = verdict);
            self.emit(Change::Judged(at, Arc::new(judged)));
        }
    }
}
