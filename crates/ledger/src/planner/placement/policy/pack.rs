//! `pack`: of the first few nodes that fit, the one where the least GPU is likely to be wasted.

use allotment_resources::{Amount, GpuAmount};

use super::{Mix, Search};
use crate::records::NodeId;
use crate::state::index::{CardMeasure, Measure};

/// Filling from the front of the table does most of the packing, and each candidate is a cache miss.
const CANDIDATES: usize = 4;
/// For work that needs no GPU: the numbers of idle cards beside which to look for spare CPU, in turn.
const IDLE_CARDS: [u64; 4] = [0, 1, 2, 4];

const PART_USED: Measure = Measure::Cards(CardMeasure::PartUsed);

pub(super) fn choose(search: &Search<'_>, mix: &Mix) -> Option<NodeId> {
    least_wasteful(search, mix, CANDIDATES, |id| mix.added_waste(&search.node(id).available, search.demand))
}

/// Narrows to the nodes that suit the demand best, if there are any, and scores `most` of those.
pub(super) fn least_wasteful(
    search: &Search<'_>,
    mix: &Mix,
    most: usize,
    waste: impl Fn(NodeId) -> f32,
) -> Option<NodeId> {
    let (index, demand) = (search.index(), search.demand);
    // A whole word, since scores with a single byte in them are slow to copy.
    let is_idle = |id: NodeId| u64::from(search.is_idle(id));
    // Rounding leaves ties, which go to nodes that are in use.
    let best_of = |search: &Search<'_>| search.cheapest(most, |id| (waste(id).round() as i64, is_idle(id)));
    let in_use_first = |millis| best_of(&search.with_at_least(PART_USED, millis)).or_else(|| best_of(search));
    match demand.gpu.as_ref().map(|gpu| gpu.amount) {
        None => search.among(&index.without_gpus).cheapest(most, is_idle).or_else(|| {
            // A request that waits is tried often, and mostly fits nowhere.
            search.fitting().next()?;
            let beside = |cards| {
                let cpu = demand.amounts[Amount::Cpu].saturating_add(mix.cpu_for(cards)).max(1);
                best_of(
                    &search.with_less_than(Measure::IDLE_CARDS, cards + 1).with_at_least(Measure::CPU, cpu),
                )
            };
            IDLE_CARDS.into_iter().find_map(beside).or_else(|| best_of(search))
        }),
        Some(GpuAmount::Cards { .. }) => best_of(search),
        Some(GpuAmount::Fraction(millis)) => in_use_first(millis.0),
        Some(GpuAmount::Shares(_) | GpuAmount::Memory(_)) => in_use_first(1),
    }
}
