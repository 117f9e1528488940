//! `tight`: like `pack`, over many more nodes, and it saves the GPU models that some requests insist on.

use super::{Mix, Search, pack};
use crate::records::NodeId;

/// More gains nothing that can be measured.
const CANDIDATES: usize = 128;
/// The waste that taking a thousandth of a scarce card counts as. It is small, so that it decides only
/// between nodes that waste about the same.
const PRICE: f32 = 0.1;

pub(super) fn choose(search: &Search<'_>, mix: &Mix) -> Option<NodeId> {
    let taken =
        search.demand.gpu.as_ref().and_then(|gpu| gpu.amount.millis()).map_or(0.0, |millis| millis.0 as f32);
    pack::least_wasteful(search, mix, CANDIDATES, |id| {
        let available = &search.node(id).available;
        let scarcity = available.capacity().gpus.first().map_or(0.0, |card| mix.scarcity(&card.model));
        mix.added_waste(available, search.demand) + PRICE * scarcity * taken
    })
}
