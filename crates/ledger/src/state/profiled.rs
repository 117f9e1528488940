//! Allocations that have rules, whose verdicts outlast them for a while.

use std::sync::Arc;

use super::State;
use super::table::Table;
use crate::{Allocation, AllocationId, Error};

/// The newest ended allocations that have rules.
#[derive(Debug, Clone)]
pub(crate) struct EndedProfiled {
    by_number: Table<Arc<Allocation>>,
    /// In the order of their endings.
    numbers: imbl::Vector<u64>,
    keep: u64,
}

impl EndedProfiled {
    pub fn new(keep: u64) -> Self {
        Self { by_number: Table::default(), numbers: imbl::Vector::new(), keep }
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.numbers.iter().map(|&number| &self.by_number[number])
    }

    pub fn push(&mut self, allocation: Arc<Allocation>) {
        self.numbers.push_back(allocation.id.number);
        self.by_number.insert(allocation.id.number, allocation);
        if self.len() as u64 > self.keep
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

impl State {
    /// An allocation that has rules, and whether it has ended.
    pub fn profiled(&self, id: AllocationId) -> Result<(Arc<Allocation>, bool), Error> {
        let found = self.live_or_ended(id.number);
        found
            .filter(|(it, _)| it.id == id && !it.details.rules.is_empty())
            .ok_or_else(|| Error::NoReport(id.to_string().into()))
    }

    pub(crate) fn live_or_ended(&self, number: u64) -> Option<(Arc<Allocation>, bool)> {
        let live = self.allocations.get(number).map(|live| (live, false));
        live.or_else(|| Some((self.ended_profiled.by_number.get(number)?.clone(), true)))
    }
}
