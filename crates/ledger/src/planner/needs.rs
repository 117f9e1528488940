//! Meets a request's needs of nodes and pools, or says why it cannot.

use allotment_resources::{
    Count, Demand, Layout, NameMap, Need, Part, Parts, ResourceAllocated, ResourceRequest,
};

use super::placement::{self, Misfit};
use super::{Cluster, Planner};
use crate::records::NodeId;
use crate::{Placements, Rejection, RejectionKind, SetShortfall};

use RejectionKind::{Never, NotNow};

impl Planner<'_> {
    pub(super) fn meet(&self, need: &Need, pools: &NameMap<Count>) -> Result<Placements, Box<Rejection>> {
        self.place(&self.cluster(), need, pools).ok_or_else(|| Box::new(self.explain(need, pools)))
    }

    pub(crate) fn place(
        &self,
        cluster: &Cluster<'_>,
        need: &Need,
        pools: &NameMap<Count>,
    ) -> Option<Placements> {
        if !cluster.pools.have(pools) {
            return None;
        }
        let on_one_node = |demand: &Demand| placement::place(cluster, demand, self.settings.policy, self.mix);
        match need {
            Need::NoNode => Some(Placements::new()),
            Need::Node(demand) => Some([on_one_node(demand)?].into()),
            Need::Parts(set) => {
                // A gang that fits one node is for the policy to place, like any other request.
                if let [part @ Part { layout: Layout::Pack, .. }] = &set.parts[..]
                    && part.demand.preferred_nodes.len() <= 1
                    && let Some(all) = on_one_node(&part.demand.times(part.processes))
                {
                    return Some([ResourceAllocated { processes: part.processes as u32, ..all }].into());
                }
                placement::fit_set(cluster, set, NotNow).ok().map(Into::into)
            }
        }
    }

    /// Whether the ready, undrained nodes and the pools could serve it if nothing were granted, beside the bookings. One
    /// that names a booking is no matter for the queue's order.
    pub fn could_fit(&self, request: &ResourceRequest) -> bool {
        let mut cluster = self.cluster();
        cluster.window = self.window_from(self.now, request);
        request.booking.is_empty()
            && self.could_have_pools(&cluster, &request.pools)
            && !self.pools.any_is_drained(&request.pools)
            && placement::could_fit(&cluster, &request.need)
    }

    /// For a request that does not fit: the booking that would keep it out whatever ended, if there is one.
    pub(super) fn kept_out_by_booking(&self, request: &ResourceRequest) -> Option<Box<Rejection>> {
        let (window, cluster) = (self.window_from(self.now, request)?, self.cluster());
        let fits_without = || {
            self.could_have_pools(&cluster, &request.pools) && placement::could_fit(&cluster, &request.need)
        };
        (!self.could_fit(request) && !self.pools.any_is_drained(&request.pools) && fits_without()).then(
            || {
                let booked = self
                    .able_nodes(request)
                    .into_ones()
                    .map(|at| NodeId(at as u32))
                    .find(|&id| window.is_booked(id));
                let node = booked.map(|id| ResourceAllocated {
                    node: self.nodes[id].record.name().clone(),
                    ..Default::default()
                });
                self.kept_for_booking(node.iter(), &request.pools, None)
            },
        )
    }

    pub(super) fn could_have_pools(&self, cluster: &Cluster<'_>, pools: &NameMap<Count>) -> bool {
        let left = |pool| cluster.window.as_ref()?.pool(pool, Never);
        self.pools.shortfalls(pools, Never).is_empty()
            && pools.iter().all(|(pool, count)| left(pool).is_none_or(|left| count.0 <= left))
    }

    pub(crate) fn explain(&self, need: &Need, pools: &NameMap<Count>) -> Rejection {
        let pools_could = self.pools.shortfalls(pools, Never).is_empty();
        let mut rejection = Rejection::new(if pools_could { NotNow } else { Never }, self.nodes.len());
        match need {
            Need::NoNode => {}
            Need::Node(demand) => {
                if !placement::fits(&self.cluster(), demand, Never) {
                    rejection.kind = Never;
                }
                (rejection.constraints, rejection.near_miss) =
                    placement::explain(&self.cluster(), demand, rejection.kind);
                if rejection.kind == NotNow && rejection.near_miss.is_some() {
                    rejection.intrusions = placement::intrusions(&self.cluster(), [demand], true);
                }
            }
            Need::Parts(set) => self.explain_set(set, &mut rejection),
        }
        let drained_pool = self.pools.any_is_drained(pools);
        Rejection { pools: self.pools.shortfalls(pools, rejection.kind), drained_pool, ..rejection }
    }

    fn explain_set(&self, set: &Parts, rejection: &mut Rejection) {
        let misfit = |kind| placement::fit_set(&self.cluster(), set, kind).err();
        let when_empty = misfit(Never).filter(|misfit| *misfit != Misfit::SearchLimit);
        if when_empty.is_some() {
            rejection.kind = Never;
        }
        let misfit = if rejection.kind == Never { when_empty } else { misfit(NotNow) };
        if let Some(misfit) = misfit.filter(|_| rejection.kind == NotNow) {
            let (parts, alone) = match misfit {
                Misfit::Alone { part, .. } => (&set.parts[part..=part], true),
                Misfit::Together | Misfit::SearchLimit => (&set.parts[..], false),
            };
            rejection.intrusions =
                placement::intrusions(&self.cluster(), parts.iter().map(|it| &it.demand), alone);
        }
        rejection.set = match misfit {
            None => None,
            Some(Misfit::Together) => Some(SetShortfall::Together),
            Some(Misfit::SearchLimit) => Some(SetShortfall::SearchLimit),
            Some(Misfit::Alone { part: at, most }) => {
                let Part { demand, processes, layout, within } = &set.parts[at];
                let explain =
                    |processes| placement::explain(&self.cluster(), &demand.times(processes), rejection.kind);
                let (constraints, near_miss) =
                    explain(if let Layout::PerNode(each) = layout { *each } else { 1 });
                (rejection.constraints, rejection.near_miss) =
                    (constraints, near_miss.or_else(|| explain(*processes).1));
                let part = (set.parts.len() > 1).then_some(at);
                Some(SetShortfall::Processes { part, need: *processes, most, within: within.clone() })
            }
        };
    }
}
