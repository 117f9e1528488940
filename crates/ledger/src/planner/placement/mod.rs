//! Where a demand goes: filter the nodes over an index, then let a policy choose among those that fit.

mod companions;
mod explain;
mod filter;
mod gang;
mod intrusions;
#[cfg(test)]
mod overlay_tests;
mod policy;
mod room;
mod search;
mod set;

use allotment_resources::{Amount, Demand, Need, ResourceAllocated, ResourceRequest};

pub(crate) use companions::Companions;
pub(crate) use explain::{explain, shortfalls};
use filter::Filter;
pub(crate) use filter::select;
use fixedbitset::FixedBitSet;
pub(crate) use intrusions::{intruded, intrusions, note_intrusions};
pub(crate) use policy::Mix;
use search::Search;
pub(crate) use set::{Misfit, STEPS, fit as fit_set};

use crate::planner::Cluster;
use crate::records::NodeId;
use crate::state::index::Measure;
use crate::{Policy, RejectionKind};

/// What `demand` would take, and where. It is `None` only if no usable node can fulfil it.
pub(crate) fn place(
    nodes: &Cluster<'_>,
    demand: &Demand,
    policy: Policy,
    mix: &Mix,
) -> Option<ResourceAllocated> {
    let preferred = demand.preferred_nodes.iter().filter_map(|name| nodes.find(name));
    let mut preferred = preferred.filter(|&id| nodes.index().usable.contains(id.at()));
    if let Some(allocated) = preferred.find_map(|id| nodes[id].available.maximum(demand)) {
        return Some(allocated);
    }
    let filter = Filter::new(nodes, demand, RejectionKind::NotNow);
    let mut search = Search::new(nodes, demand, &filter);
    if demand.more_cpu > 0 && !demand.exclusive {
        search = search.with_most(Measure::CPU, demand.amounts[Amount::Cpu], demand.most_cpu())?;
    }
    nodes[policy.choose(&search, mix)?].available.maximum_of_room(demand)
}

/// Whether some node would do: now or, for `Never`, if it were empty, ready and undrained.
pub(crate) fn fits(nodes: &Cluster<'_>, demand: &Demand, kind: RejectionKind) -> bool {
    let filter = Filter::new(nodes, demand, kind);
    let search = Search::new(nodes, demand, &filter);
    match kind {
        RejectionKind::NotNow => search.fitting().next().is_some(),
        RejectionKind::Never => search.candidates().any(|id| nodes.offer(id, kind).can_fulfill(demand)),
    }
}

/// Whether the ready, undrained nodes would do if they were empty. A search that met its limit may have.
pub(crate) fn could_fit(nodes: &Cluster<'_>, need: &Need) -> bool {
    match need {
        Need::NoNode => true,
        Need::Node(demand) => !each_able_node(nodes, demand, &mut |_| false),
        Need::Parts(set) => {
            let room = room::Room::new(nodes, RejectionKind::Never).only(&nodes.index().usable);
            matches!(set::fit_in(room, set, &mut { set::STEPS }), Ok(_) | Err(Misfit::SearchLimit))
        }
    }
}

/// Shows `visit` the ready, undrained nodes that could take a process or a companion of the request if they
/// were empty, some more than once, until it returns false. Says whether it saw them all.
pub(crate) fn each_possible_node(
    nodes: &Cluster<'_>,
    request: &ResourceRequest,
    mut visit: impl FnMut(NodeId) -> bool,
) -> bool {
    request.need.demands().all(|(demand, _)| each_able_node(nodes, demand, &mut visit))
        && request
            .rules
            .iter()
            .filter_map(|rule| rule.companion())
            .all(|demand| each_able_node(nodes, &demand, &mut visit))
}

/// The ready, undrained nodes that could take a process or a companion of the request, now or if they were empty. The
/// index may add a few.
pub(crate) fn nodes_for(nodes: &Cluster<'_>, request: &ResourceRequest, kind: RejectionKind) -> FixedBitSet {
    let mut all = FixedBitSet::with_capacity(nodes.index().usable.len());
    let mut add = |demand: &Demand| {
        nodes.budget.spend(6 + all.len() / 1024);
        let filter = Filter::new(nodes, demand, kind);
        Search::new(nodes, demand, &filter).among(&nodes.index().usable).add_to(&mut all);
    };
    request.need.demands().for_each(|(demand, _)| add(demand));
    request.rules.iter().filter_map(|rule| rule.companion()).for_each(|demand| add(&demand));
    all
}

fn each_able_node(nodes: &Cluster<'_>, demand: &Demand, visit: &mut dyn FnMut(NodeId) -> bool) -> bool {
    let (filter, index) = (Filter::new(nodes, demand, RejectionKind::Never), &nodes.index());
    let search = Search::new(nodes, demand, &filter).among(&index.usable);
    // The index is exact but for unlike cards and bookings.
    let is_able = |&id: &NodeId| {
        (demand.gpu.is_none() && !nodes.is_booked(id))
            || (!nodes.is_closed(id) && nodes.offer(id, RejectionKind::Never).can_fulfill(demand))
    };
    search.candidates().filter(is_able).all(visit)
}
