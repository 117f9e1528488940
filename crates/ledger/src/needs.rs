//! Meets a request's needs of nodes and pools, or says why it cannot.

use allotment_resources::{Count, Demand, Layout, NameMap, Need, Part, Parts, ResourceAllocated};

use crate::placement::{self, Misfit};
use crate::{Ledger, Placements, Rejection, RejectionKind, SetShortfall};

use RejectionKind::{Never, NotNow};

impl Ledger {
    /// It takes nothing.
    pub(crate) fn meet(&self, need: &Need, pools: &NameMap<Count>) -> Result<Placements, Box<Rejection>> {
        let placed = self.pools.shortfalls(pools, NotNow).is_empty().then(|| self.place(need)).flatten();
        placed.ok_or_else(|| Box::new(self.explain(need, pools)))
    }

    /// Lets the policies learn from a request for GPUs that some node could serve.
    pub(crate) fn learn(&mut self, need: &Need, met: Result<&Placements, &Rejection>) {
        let Need::Node(demand @ Demand { gpu: Some(gpu), exclusive: false, .. }) = need else { return };
        let millis = match met {
            Ok(placements) => placements.first().map(ResourceAllocated::gpu_millis),
            Err(rejection) => gpu.amount.millis().filter(|_| rejection.kind == NotNow),
        };
        if let Some(millis) = millis {
            self.mix.observe(demand, millis, &self.nodes.index);
        }
    }

    pub(crate) fn place(&self, need: &Need) -> Option<Placements> {
        let on_one_node =
            |demand: &Demand| placement::place(&self.nodes, demand, self.settings.policy, &self.mix);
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
                placement::fit_set(&self.nodes, set, NotNow).ok().map(Into::into)
            }
        }
    }

    pub(crate) fn explain(&self, need: &Need, pools: &NameMap<Count>) -> Rejection {
        let pools_could = self.pools.shortfalls(pools, Never).is_empty();
        let mut rejection = Rejection::new(if pools_could { NotNow } else { Never }, self.nodes.len());
        match need {
            Need::NoNode => {}
            Need::Node(demand) => {
                if !placement::fits(&self.nodes, demand, Never) {
                    rejection.kind = Never;
                }
                (rejection.constraints, rejection.near_miss) =
                    placement::explain(&self.nodes, demand, rejection.kind);
                if rejection.kind == NotNow && rejection.near_miss.is_some() {
                    rejection.intrusions = placement::intrusions(&self.nodes, [demand], true);
                }
            }
            Need::Parts(set) => self.explain_set(set, &mut rejection),
        }
        let drained_pool = self.pools.any_is_drained(pools);
        Rejection { pools: self.pools.shortfalls(pools, rejection.kind), drained_pool, ..rejection }
    }

    fn explain_set(&self, set: &Parts, rejection: &mut Rejection) {
        let misfit = |kind| placement::fit_set(&self.nodes, set, kind).err();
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
                placement::intrusions(&self.nodes, parts.iter().map(|it| &it.demand), alone);
        }
        rejection.set = match misfit {
            None => None,
            Some(Misfit::Together) => Some(SetShortfall::Together),
            Some(Misfit::SearchLimit) => Some(SetShortfall::SearchLimit),
            Some(Misfit::Alone { part: at, most }) => {
                let Part { demand, processes, layout, within } = &set.parts[at];
                let explain =
                    |processes| placement::explain(&self.nodes, &demand.times(processes), rejection.kind);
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
