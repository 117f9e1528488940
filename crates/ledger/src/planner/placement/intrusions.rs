//! The processes without a grant that keep cards from a request.

use allotment_resources::{
    Bytes, Demand, GpuAmount, GpuDevice, GpuMillis, GpuRequest, Name, ResourceAvailable,
};

use super::filter::Filter;
use super::search::Search;
use crate::RejectionKind::Never;
use crate::planner::Cluster;
use crate::records::NodeId;
use crate::state::Nodes;
use crate::state::index::{CardMeasure, Measure};
use crate::{Intrusion, Node};

const WITHHELD: Measure = Measure::Cards(CardMeasure::Withheld);
/// As many as a person reads in a message.
const MOST: usize = 8;
/// Where intruders are everywhere, a rejection must not cost a visit to each node.
const NODES_SEEN: usize = 256;

/// The nodes on which intruders keep some of a card from being granted.
pub(crate) fn intruded(nodes: &Nodes) -> impl Iterator<Item = &Node> {
    nodes.index().free[WITHHELD].at_least(1).into_ones().map(|at| &nodes[NodeId(at as u32)])
}

/// Those on the cards that would serve a process of one of `demands`, which for a whole node is all, on open nodes that are large enough
/// for it. If each demand is to fit `alone`, a node that has a card to spare for it does not count.
pub(crate) fn intrusions<'a>(
    nodes: &Cluster<'_>,
    demands: impl IntoIterator<Item = &'a Demand>,
    alone: bool,
) -> Vec<Intrusion> {
    let (index, mut found) = (&nodes.index(), Vec::new());
    if index.free[WITHHELD].height() == 0 {
        return found;
    }
    for demand in demands.into_iter().filter(|demand| demand.exclusive || demand.gpu.is_some()) {
        let filter = Filter::new(nodes, demand, Never);
        let search = Search::new(nodes, demand, &filter).among(&index.usable).among(&index.not_held);
        for id in search.with_at_least(WITHHELD, 1).candidates().take(NODES_SEEN) {
            let (node, available) = (&nodes[id], &nodes[id].available);
            if node.offer(Never).can_fulfill(demand) {
                let name = node.record.name();
                match &demand.gpu {
                    Some(gpu) if !demand.exclusive => {
                        if !(alone && has_spare(available, demand, gpu)) {
                            note_intrusions(&mut found, name, available.withheld(gpu));
                        }
                    }
                    _ => note_intrusions(&mut found, name, node.record.capacity.gpus.iter()),
                }
            }
            if found.len() == MOST {
                return found;
            }
        }
    }
    found
}

fn has_spare(available: &ResourceAvailable, demand: &Demand, gpu: &GpuRequest) -> bool {
    let (GpuAmount::Cards { count: each, .. }
    | GpuAmount::Shares(each)
    | GpuAmount::Fraction(GpuMillis(each))
    | GpuAmount::Memory(Bytes(each))) = gpu.amount;
    available.gpu_on_offer(gpu) / each > available.room_for(demand)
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
