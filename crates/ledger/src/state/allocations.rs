//! The live allocations, by number. Those of a large ledger are packed, and unpacked for whoever reads one.

use std::sync::Arc;

use allotment_resources::Terms;
use itertools::Itertools;

use super::prefetch::{prefetch, prefetch_at};
use super::{Record, Table};
use crate::Allocation;
use crate::records::Packed;

/// So many take 8 MB, which is not worth the time to pack them. Tests meet both forms.
const KEPT_WHOLE: usize = if cfg!(debug_assertions) { 4 } else { 1 << 15 };
/// Each renewal would unpack them all.
const MOST_PLACEMENTS: usize = 8;

#[derive(Debug, Clone)]
pub(crate) struct Allocations {
    whole: Table<Arc<Allocation>>,
    packed: Table<Packed>,
    /// Those that were last prefetched, so that they are unpacked once.
    unpacked: Vec<(u64, Arc<Allocation>)>,
    scratch: Vec<u8>,
}

impl Default for Allocations {
    fn default() -> Self {
        let whole = Table::<Arc<Allocation>>::prefetching(|allocation| prefetch(&**allocation));
        Self { whole, packed: Table::prefetching(prefetch_packed), unpacked: Vec::new(), scratch: Vec::new() }
    }
}

fn prefetch_packed(packed: &Packed) {
    /// Its length is in the memory that has yet to come.
    const USUAL_BYTES: usize = 112;
    prefetch_at(packed.0.ptr().cast(), USUAL_BYTES);
}

impl Allocations {
    pub fn len(&self) -> usize {
        self.whole.len() + self.packed.len()
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<Arc<Allocation>> {
        let ready =
            self.unpacked.iter().find(|it| it.0 == number).map(|it| &it.1).or_else(|| self.whole.get(number));
        ready.cloned().or_else(|| self.packed.get(number).map(Packed::unpack))
    }

    /// For a number that an index or a timer gives.
    pub fn live(&self, number: u64) -> Arc<Allocation> {
        self.get(number).expect("an index drops an allocation when it ends")
    }

    /// Oldest first.
    pub fn after(&self, number: u64) -> impl Iterator<Item = Arc<Allocation>> {
        self.after_with(number, |_| true)
    }

    /// Only those whose terms pass. The others are not unpacked.
    pub fn after_with(
        &self,
        number: u64,
        passes: impl Fn(&Terms) -> bool + Copy,
    ) -> impl Iterator<Item = Arc<Allocation>> {
        let packed =
            self.packed.values_after(number).filter(move |it| passes(it.terms())).map(Packed::unpack);
        let whole = self.whole.values_after(number).filter(move |it| passes(&it.terms)).cloned();
        whole.merge_by(packed, |a, b| a.id.number < b.id.number)
    }

    /// Among them are all that have a holder, rules or alerts.
    pub fn whole(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.whole.values()
    }

    /// Says whether its number is new.
    pub(super) fn insert(&mut self, allocation: &Arc<Allocation>) -> bool {
        let (number, details) = (allocation.id.number, &*allocation.details);
        let may_pack = self.whole.len() >= KEPT_WHOLE
            && allocation.placements.len() <= MOST_PLACEMENTS
            && allocation.holder.is_none()
            && details.rules.is_empty()
            && details.alerts.is_empty();
        if may_pack {
            let packed = Packed::of(allocation, &mut self.scratch);
            self.packed.insert(number, packed).is_none() && self.whole.get(number).is_none()
        } else {
            self.whole.insert(number, allocation.clone()).is_none() && self.packed.get(number).is_none()
        }
    }

    /// Returns the old one. If there is none, it changes nothing.
    pub(super) fn replace(&mut self, new: &Arc<Allocation>) -> Option<Arc<Allocation>> {
        let old = self.remove(new.id.number)?;
        self.insert(new);
        Some(old)
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<Arc<Allocation>> {
        if let Some(at) = self.unpacked.iter().position(|it| it.0 == number) {
            return self.packed.remove(number).map(|_| self.unpacked.swap_remove(at).1);
        }
        self.whole.remove(number).or_else(|| self.packed.remove(number).as_ref().map(Packed::unpack))
    }

    /// Gives those that are live.
    pub(super) fn prefetch(&mut self, numbers: &[u64]) -> Vec<&Allocation> {
        let mut live: Vec<&Allocation> = self.whole.get_many(numbers).map(|it| &**it).collect();
        live.iter().for_each(|&allocation| prefetch(allocation));
        self.unpacked.clear();
        if self.packed.len() > 0 {
            let packed: Vec<_> = self.packed.get_many(numbers).inspect(|it| prefetch_packed(it)).collect();
            for it in packed.into_iter().map(Packed::unpack) {
                // A second copy would outlive its removal.
                if self.unpacked.iter().all(|(number, _)| *number != it.id.number) {
                    self.unpacked.push((it.id.number, it));
                }
            }
            live.extend(self.unpacked.iter().map(|it| &*it.1));
        }
        live
    }

    pub(super) fn into_records(self) -> impl Iterator<Item = Record> {
        self.whole.into_values().map(Record::Allocation).chain(self.packed.into_values().map(Record::Packed))
    }
}
