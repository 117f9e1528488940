//! `spread`: an idle node or else the one with the most free, so that holders disturb each other least.

use std::cmp::Reverse;

use super::{Search, free_gpu_millis};
use crate::records::NodeId;
use crate::state::index::Measure;

/// Nodes on one rung are within a quarter of each other, so a few of them stand for all.
const CANDIDATES: usize = 16;

pub(super) fn choose(search: &Search<'_>) -> Option<NodeId> {
    let wants_gpu = search.demand.gpu.is_some();
    let measure = if wants_gpu { Measure::IDLE_CARDS } else { Measure::CPU };
    let room =
        |id| (if wants_gpu { free_gpu_millis(search.node(id)) } else { 0 }, search.free(id, Measure::CPU));
    let roomiest = search.idle().with_most(measure, 0, u64::MAX);
    roomiest.or_else(|| search.with_most(measure, 0, u64::MAX))?.cheapest(CANDIDATES, |id| Reverse(room(id)))
}
