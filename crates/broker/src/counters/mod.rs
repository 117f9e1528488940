//! What the broker counts as it works, and the page on which `/metrics` shows it.

mod commits;
mod page;

use std::sync::atomic::{AtomicU64, Ordering};

use allotment_ledger::{Decision, RejectionKind};
pub(crate) use commits::Commits;
pub(crate) use page::Page;
use tonic::Code;

/// Answers that leave no event behind, since the broker started.
#[derive(Default)]
pub(crate) struct Counters {
    pub rejected_not_now: AtomicU64,
    pub rejected_never: AtomicU64,
    /// These three count what the gate turned away.
    pub unauthenticated: AtomicU64,
    pub denied: AtomicU64,
    pub rate_limited: AtomicU64,
}

impl Counters {
    /// Dry runs do not count.
    pub fn decided(&self, decision: &Decision, dry_run: bool) {
        if let (Decision::Rejected(rejection), false) = (decision, dry_run) {
            let never = rejection.kind == RejectionKind::Never;
            if never { &self.rejected_never } else { &self.rejected_not_now }.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn turned_away(&self, code: Code) {
        let counter = match code {
            Code::Unauthenticated => &self.unauthenticated,
            Code::PermissionDenied => &self.denied,
            _ => &self.rate_limited,
        };
        counter.fetch_add(1, Ordering::Relaxed);
    }
}
