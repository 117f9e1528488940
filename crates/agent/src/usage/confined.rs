//! The allocations whose usage comes from their cgroups, and not from the table of processes.

use std::sync::Arc;
use std::time::Instant;

use allotment_api::{int, pb};
use foldhash::HashMap;

use super::orders::Grants;
use super::totals::Claim;
use crate::confine::{Confinement, Counters};

struct Sampled {
    counters: Counters,
    scratch_bytes: Option<u64>,
    /// In how many passes it has been seen.
    passes: u32,
}

#[derive(Default)]
pub struct Confined {
    confinement: Option<Arc<Confinement>>,
    by_allocation: HashMap<String, Sampled>,
}

impl Confined {
    pub fn new(confinement: Option<Arc<Confinement>>) -> Self {
        Self { confinement, ..Self::default() }
    }

    /// Gives the claims of those that the list lacks.
    ///
    /// A cgroup without processes counts for nothing: the work may be outside it, and must not pass for idle. Docker's
    /// containers always are.
    pub fn look(&mut self, grants: &Grants, now: Instant) -> Vec<Claim> {
        let (mut before, mut unlisted) = (std::mem::take(&mut self.by_allocation), Vec::new());
        for (id, confined) in self.confinement.iter().flat_map(|it| it.confined()) {
            let Some(grant) = grants.find(&Claim::Id(id.as_str().into())) else {
                unlisted.push(Claim::Id(id.into()));
                continue;
            };
            let runtime = grants.list[grant].holder.as_ref().map(pb::Holder::container_runtime);
            if confined.is_populated && runtime != Some(pb::ContainerRuntime::Docker) {
                let new = || Sampled {
                    counters: Counters::new(confined.cgroup, now),
                    scratch_bytes: None,
                    passes: 0,
                };
                let sampled = before.remove(&id).unwrap_or_else(new);
                let passes = sampled.passes.saturating_add(1);
                self.by_allocation
                    .insert(id, Sampled { scratch_bytes: confined.scratch_bytes, passes, ..sampled });
            }
        }
        unlisted
    }

    /// Whether they are all that there is to sample.
    pub fn covers(&self, grants: &Grants) -> bool {
        !grants.list.is_empty() && self.by_allocation.len() == grants.list.len()
    }

    /// In how many passes it has been seen, if it is one of them.
    pub fn passes(&self, id: &str) -> Option<u32> {
        self.by_allocation.get(id).map(|it| it.passes)
    }

    pub fn fill(&mut self, id: &str, sample: &mut pb::Sample, now: Instant) {
        if let Some(sampled) = self.by_allocation.get_mut(id) {
            sampled.counters.fill(sample, now);
            sample.scratch_bytes = sampled.scratch_bytes.map(int);
        }
    }

    /// The claims of a process by its cgroup, the innermost first.
    pub fn claims_of(&self, pid: u32) -> Vec<Claim> {
        let ids = self.confinement.iter().flat_map(|it| it.allocations_of(pid.cast_signed()));
        ids.map(|id| Claim::Id(id.into())).collect()
    }
}
