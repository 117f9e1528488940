//! `best-fit`: the node that has the least left over. A baseline for the others, and slower than they are.

use super::{Search, free_gpu_millis};
use crate::records::NodeId;
use crate::state::index::Measure;

/// Enough to be exact on the clusters that packing studies use.
const CANDIDATES: usize = 4096;
/// As on the largest common servers, with 128 cores and 8 cards.
const CORES_PER_GPU: u64 = 16;

pub(super) fn choose(search: &Search<'_>) -> Option<NodeId> {
    search.cheapest(CANDIDATES, |id| {
        search.free(id, Measure::CPU) + CORES_PER_GPU * free_gpu_millis(search.node(id))
    })
}
