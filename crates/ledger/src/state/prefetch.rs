//! Asks for memory ahead of its use. A ledger is far larger than the cache, and misses that are asked for
//! together overlap, where the work itself would meet them one after another.

use allotment_resources::Name;

use super::State;
use crate::{Allocation, Event, RequestKey};

const CACHE_LINE: usize = 64;
/// What this many events touch fits in a core's own cache.
pub(crate) const TOGETHER: usize = 128;

/// What belongs to fewer stays in the cache.
pub(super) const MANY_TENANTS: usize = 64;

#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    // The lines after the first few come by themselves, when the processor sees them read in order.
    let (start, bytes) = (std::ptr::from_ref(value).cast::<i8>(), size_of_val(value).min(7 * CACHE_LINE));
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
    /// For an event that is about to be encoded.
    #[inline]
    pub fn prefetch(&self) {
        self.allocation().inspect(|allocation| prefetch(&***allocation));
    }
}

impl State {
    /// For a request that is about to be decided.
    pub fn prefetch_key(&self, key: &RequestKey) {
        key.digest().inspect(|&digest| self.keys.prefetch(digest));
    }

    pub(crate) fn prefetch_allocations(&self, numbers: &[u64]) {
        let live: Vec<&Allocation> = self.allocations.get_many(numbers).map(|it| &**it).collect();
        live.iter().for_each(|&allocation| prefetch(allocation));
        self.nodes.prefetch(live.iter().copied());
        live.iter().for_each(|allocation| prefetch(&*allocation.terms));
        let tenants = live.iter().map(|allocation| &allocation.tenant);
        self.keys.prefetch_queues(tenants.clone());
        self.prefetch_tenants(tenants);
    }

    /// For tenants that are about to be granted something, or to add it back.
    pub fn prefetch_tenants<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        if self.tenants.books.accounts.len() > MANY_TENANTS {
            let ids: Vec<_> = tenants.filter_map(|tenant| self.tenants.id(tenant)).collect();
            self.tenants.books.accounts.get_many(&ids).for_each(prefetch);
        }
    }
}
