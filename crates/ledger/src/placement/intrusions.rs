//! The processes without a grant that keep cards from a request.

use allotment_resources::{Bytes, Demand, GpuAmount, GpuDevice, GpuMillis, Name};

use super::filter::Filter;
use super::search::Search;
use crate::Intrusion;
use crate::RejectionKind::Never;
use crate::nodes::Nodes;

/// As many as a person reads in a message.
const MOST: usize = 8;
/// Where intruders are everywhere, a rejection must not cost a visit to each node.
const NODES_SEEN: usize = 256;

/// Those on the cards that would serve a process of one of `demands`, on open nodes that are large enough
/// for it. If each demand is to fit `alone`, a node that has a card to spare for it does not count.
pub(crate) fn intrusions<'a>(
    nodes: &Nodes,
    demands: impl IntoIterator<Item = &'a Demand>,
    alone: bool,
) -> Vec<Intrusion> {
    let (index, mut found) = (&nodes.index, Vec::new());
    if index.free.withheld.height() == 0 {
        return found;
    }
    for (demand, gpu) in demands.into_iter().filter_map(|demand| Some((demand, demand.gpu.as_ref()?))) {
        let filter = Filter::new(nodes, demand, Never);
        let search = Search::new(nodes, demand, &filter).among(&index.open);
        for id in search.with_at_least(&index.free.withheld, 1).candidates().take(NODES_SEEN) {
            let (node, available) = (&nodes[id], &nodes[id].available);
            let (GpuAmount::Cards { count: each, .. }
            | GpuAmount::Shares(each)
            | GpuAmount::Fraction(GpuMillis(each))
            | GpuAmount::Memory(Bytes(each))) = gpu.amount;
            let has_spare = available.gpu_on_offer(gpu) / each > available.room_for(demand);
            if !(alone && has_spare) && node.offer(Never).can_fulfill(demand) {
                note_intrusions(&mut found, node.record.name(), available.withheld(gpu));
            }
            if found.len() == MOST {
                return found;
            }
        }
    }
    found
}

/// Adds those of a node's `cards`, as far as there is room.
pub(crate) fn note_intrusions<'a>(
    found: &mut Vec<Intrusion>,
    node: &Name,
    cards: impl Iterator<Item = &'a GpuDevice>,
) {
    for (card, intruder) in cards.flat_map(|card| card.intruders.iter().map(move |it| (card, it))) {
        let intrusion = Intrusion { node: node.clone(), gpu: card.id.clone(), intruder: intruder.clone() };
        if found.len() < MOST && !found.contains(&intrusion) {
            found.push(intrusion);
        }
    }
}
