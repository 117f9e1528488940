//! What the broker last asked of the sampler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_api::pb;
use foldhash::HashMap;

use super::totals::Claim;
use crate::heartbeat::bounded_period;

/// The broker lists no more than this.
const MAX_GRANTS: usize = 4096;

#[derive(Debug, Clone)]
pub struct Orders {
    pub sample_period: Duration,
    pub report_period: Duration,
    pub grants: Arc<Grants>,
    /// When the broker last sent the list, or said that it stands.
    pub heard: Instant,
}

impl Orders {
    pub fn after(last: Option<&Self>, response: &mut pb::ProfileResponse) -> Self {
        let standing = last.filter(|_| !response.has_grants).map(|last| last.grants.clone());
        Self {
            sample_period: bounded_period(response.sample_period_ms),
            report_period: bounded_period(response.report_period_ms),
            grants: standing.unwrap_or_else(|| Arc::new(Grants::new(std::mem::take(&mut response.grants)))),
            heard: Instant::now(),
        }
    }
}

/// The allocations that have a placement on this node. Each is known by its place in `list`.
#[derive(Debug, Default)]
pub struct Grants {
    pub list: Vec<pb::Sampled>,
    by_claim: HashMap<Claim, usize>,
    by_card: HashMap<String, Vec<(usize, pb::GpuAllocated)>>,
}

impl Grants {
    pub fn new(mut list: Vec<pb::Sampled>) -> Self {
        list.truncate(MAX_GRANTS);
        let mut grants = Self::default();
        for (place, grant) in list.iter().enumerate() {
            grants.by_claim.insert(Claim::Id(grant.allocation_id.as_str().into()), place);
            grants.by_claim.extend(grant.holder.as_ref().map(|holder| (Claim::Mark(holder.mark), place)));
            for gpu in &grant.gpus {
                grants.by_card.entry(gpu.id.clone()).or_default().push((place, gpu.clone()));
            }
        }
        Self { list, ..grants }
    }

    pub fn find(&self, claim: &Claim) -> Option<usize> {
        self.by_claim.get(claim).copied()
    }

    pub fn holders(&self, card: &str) -> &[(usize, pb::GpuAllocated)] {
        self.by_card.get(card).map_or(&[], Vec::as_slice)
    }

    pub fn is_complete(&self) -> bool {
        self.list.len() < MAX_GRANTS
    }
}
