//! Asks for memory ahead of its use. A ledger is far larger than the cache, and misses that are asked for
//! together overlap, where the work itself would meet them one after another.

use std::hint::black_box;

use super::State;
use crate::{Allocation, AllocationId, RequestKey};

const CACHE_LINE: usize = 64;
/// What this many events touch fits in a core's own cache.
pub(crate) const TOGETHER: usize = 128;

pub(crate) fn prefetch<T: ?Sized>(value: &T) {
    // The lines after the first few come by themselves, when the processor sees them read in order.
    let bytes = size_of_val(value).min(6 * CACHE_LINE);
    for offset in (0..bytes + CACHE_LINE - 1).step_by(CACHE_LINE) {
        let _line = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        #[allow(unsafe_code, reason = "a prefetch is a hint that reads nothing, and every x86-64 has it")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line);
        }
    }
}

/// For some dozens that are about to be read.
pub fn prefetch_allocations<'a>(allocations: impl Iterator<Item = &'a Allocation>) {
    allocations.for_each(prefetch);
}

impl State {
    /// For requests that are about to be decided.
    pub fn prefetch_keys<'a>(&self, keys: impl Iterator<Item = &'a RequestKey>) {
        let digests: Vec<_> = keys.filter_map(RequestKey::digest).collect();
        black_box(self.keys.count_known(&digests));
    }

    /// For allocations that are about to end.
    pub fn prefetch_endings(&self, ids: impl Iterator<Item = AllocationId>) {
        let live: Vec<&Allocation> = ids.filter_map(|id| Some(&**self.allocations.get(id.number)?)).collect();
        prefetch_allocations(live.iter().copied());
        self.nodes.prefetch(live.into_iter());
    }
}
