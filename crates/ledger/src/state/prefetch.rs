//! Asks for memory ahead of its use. A ledger is far larger than the cache, and misses that are asked for
//! together overlap, where the work itself would meet them one after another.

use allotment_resources::Name;

use super::State;
use crate::{Event, RequestKey};

const CACHE_LINE: usize = 64;
/// What this many events touch fits in a core's own cache.
pub(crate) const TOGETHER: usize = 128;

/// What belongs to fewer stays in the cache.
pub(super) const MANY_TENANTS: usize = 64;

#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    prefetch_at(std::ptr::from_ref(value).cast(), size_of_val(value));
}

#[inline]
pub(super) fn prefetch_at(start: *const i8, bytes: usize) {
    // The lines after the first few come by themselves, when the processor sees them read in order.
    let bytes = bytes.min(7 * CACHE_LINE);
    for _offset in (0..bytes).step_by(CACHE_LINE).chain(bytes.checked_sub(1)) {
        #[cfg(target_arch = "x86_64")]
        #[allow(unsafe_code, reason = "a prefetch is a hint that reads nothing, and every x86-64 has it")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
                start.wrapping_add(_offset),
            );
        }
    }
    _ = start;
}

impl Event {
    /// For the first of `events`, which is about to be encoded. Each step reads what the one before has asked for.
    #[inline]
    pub fn prefetch(events: &[Self]) {
        let ahead = |events_later: usize| events.get(events_later)?.allocation();
        ahead(18).inspect(|allocation| prefetch(&***allocation));
        ahead(12).inspect(|allocation| prefetch(&*allocation.terms));
        ahead(6).inspect(|allocation| prefetch_at(allocation.tags.address().cast(), CACHE_LINE));
    }
}

impl State {
    /// For a request that is about to be decided.
    pub fn prefetch_key(&self, key: &RequestKey) {
        key.digest().inspect(|&digest| self.keys.prefetch(digest));
    }

    pub(crate) fn prefetch_allocations(&mut self, numbers: &[u64]) {
        let live = self.allocations.prefetch(numbers);
        self.nodes.prefetch(live.iter().copied());
        live.iter().for_each(|allocation| prefetch(&*allocation.terms));
        let tenants = live.iter().map(|allocation| &allocation.tenant);
        self.keys.prefetch_queues(tenants.clone());
        self.tenants.prefetch(tenants);
    }

    /// For tenants that are about to be granted something, or to release it.
    pub fn prefetch_tenants<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        self.tenants.prefetch(tenants);
    }
}
