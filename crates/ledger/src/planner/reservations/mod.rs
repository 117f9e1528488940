//! What the reservations keep from those behind them.
//!
//! A reservation is a set of placements and a start. Of each amount in it, the allocations that end by the
//! start will free a part. The rest must be free already, and is withheld from whatever would outlast the start.

mod plan;
mod victims;

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::{Count, Name, NameMap, ResourceAllocated};
pub(crate) use plan::NoPlan;

use super::{Cluster, Planner};
use crate::records::Accounting;
use crate::schedule::{QueuePosition, Reservation, Withheld};
use crate::{Ahead, Allocation, Holdings, QueuePolicy, Time, Waiting, WaitingId};

/// A plan that looked at so many allocations is made again after that many changes elsewhere, over this.
const REPLAN_DIVISOR: usize = 32;

impl<'a> Planner<'a> {
    /// Whether [`promised`](Self::promised) would need more reservations to be made first.
    pub(super) fn lacks_plans_of(&self, tenant: &Name) -> bool {
        self.lacks_plans() && self.schedule.plans.unconsidered().any(|it| it.request.tenant == *tenant)
    }

    /// The same, for [`binding`](Self::binding).
    pub(super) fn lacks_plans_before(&self, place: QueuePosition, priority: i32) -> bool {
        self.lacks_plans() && self.schedule.plans.blocked[..1].iter().any(|it| place.is_behind(it, priority))
    }

    fn lacks_plans(&self) -> bool {
        self.schedule.plans.next_to_consider(!self.waitlist.preemptible.is_empty()).is_some()
    }

    /// What the tenant's reservations ahead of this place will take of its quota.
    pub(crate) fn promised(
        &self,
        tenant: &Name,
        place: QueuePosition,
        priority: i32,
    ) -> impl Iterator<Item = (WaitingId, Holdings)> {
        self.plans_ahead(place, priority)
            .iter()
            .filter(move |plan| plan.waiting.request.tenant == *tenant)
            .map(|plan| {
                (plan.waiting.id, Holdings::of_parts(plan.placements.iter(), &plan.waiting.request.pools))
            })
    }

    pub fn still_holds(&self, plan: &Reservation) -> bool {
        plan.epoch == self.schedule.epoch
            && plan.changes <= plan.cost / REPLAN_DIVISOR
            && (plan.start.is_some() || self.now < plan.stay.1)
    }

    /// The request that this one may not pass at all, whatever it would take.
    pub(crate) fn strictly_ahead(&self, place: QueuePosition, priority: i32) -> Option<Ahead> {
        let cut = self.schedule.progress.cut_at.and_then(|number| self.waitlist.waiting.get(&number));
        let first = self
            .schedule
            .plans
            .blocked
            .first()
            .filter(|_| self.settings.queue_policy == QueuePolicy::Fifo)
            .or(cut)?;
        place.is_behind(first, priority).then_some(Ahead { id: first.id, is_strict: true, gap: None })
    }

    /// The reservations in force of the requests ahead of this place.
    fn plans_ahead(&self, place: QueuePosition, priority: i32) -> &'a [Reservation] {
        let plans = &self.schedule.plans.in_force;
        &plans[..plans.iter().take_while(|plan| place.is_behind(&plan.waiting, priority)).count()]
    }

    fn ahead(&self, plan: &Reservation) -> Ahead {
        let start = if plan.preempts { Some(self.now) } else { plan.start };
        let gap = start.map(|start| self.now.until(start).saturating_sub(self.settings.notice));
        Ahead { id: plan.waiting.id, is_strict: false, gap }
    }

    /// The reservations that bind what would hold resources until `end`, each with what it withholds.
    pub(super) fn binding(
        &self,
        place: QueuePosition,
        priority: i32,
        end: Option<Time>,
    ) -> Vec<(Ahead, Cow<'a, Withheld>)> {
        let plans = self.plans_ahead(place, priority);
        let withheld = |(at, plan): (usize, &'a Reservation)| {
            let work_out = || self.withheld_by(plan, &plans[..at]);
            let withheld = if at == 0 {
                Cow::Borrowed(plan.withheld.get_or_init(work_out))
            } else {
                Cow::Owned(work_out())
            };
            (self.ahead(plan), withheld)
        };
        plans.iter().enumerate().filter(|(_, plan)| plan.binds(end)).map(withheld).collect()
    }

    /// The first reservation that an allocation would delay by lasting longer, in its `new` form.
    pub(super) fn delayed_by_extension(&self, old: &Allocation, new: &Allocation) -> Option<Ahead> {
        let (old_end, end) = (self.ends_by(old), self.ends_by(new));
        let plans = self.plans_ahead(QueuePosition::Last, old.rank()).iter();
        plans.filter(|plan| plan.binds(end) && !plan.binds(old_end)).find_map(|plan| {
            let (request, start, mut then) = (&plan.waiting.request, plan.start?, self.cluster());
            let nodes = plan.nodes.iter().filter_map(|name| self.nodes.find(name));
            let is_gone =
                |it: &&Allocation| it.id != old.id && self.ends_by(it).is_some_and(|end| end <= start);
            for gone in
                self.holders_of(nodes, &request.pools).iter().map(Arc::as_ref).filter(is_gone).chain([old])
            {
                then.count(gone, Accounting::AddBack);
            }
            then.count(new, Accounting::Restore);
            self.fit_least(&then, request).is_none().then(|| self.ahead(plan))
        })
    }

    fn withheld_by(&self, plan: &Reservation, earlier: &[Reservation]) -> Withheld {
        let is_over = |allocation: &Arc<Allocation>| {
            // Counting on any but victims would give their room away, and call for more victims.
            if plan.preempts {
                return allocation.may_be_preempted() && allocation.details.revoked.is_some();
            }
            self.ends_by(allocation).is_some_and(|end| plan.start.is_none_or(|start| end <= start))
        };
        let earlier: Vec<_> = earlier.iter().filter(|other| other.precedes(&plan.waiting)).collect();
        let mut withheld = Withheld::default();
        let mut placements: Vec<_> = plan.placements.iter().collect();
        placements.sort_by_key(|placement| &placement.node);
        for on_node in placements.chunk_by(|a, b| a.node == b.node) {
            let name = &on_node[0].node;
            let Some(id) = self.nodes.find(name) else { continue };
            let now = &self.nodes[id].available;
            let mut then = now.clone();
            // What is freed there is the earlier reservation's.
            if earlier.iter().all(|other| other.nodes.binary_search(name).is_err()) {
                let mut ended = self.holders_of([id].into_iter(), &NameMap::default());
                ended.retain(is_over);
                for placement in ended.iter().flat_map(|it| it.all_placements()).filter(|it| it.node == *name)
                {
                    then.add_back(placement).expect("a live placement is granted");
                }
            }
            withheld.placements.push((id, now.must_keep(&then, on_node)));
        }
        withheld.placements.retain(|(_, placement)| !placement.is_nothing());
        let unfreed = plan.waiting.request.pools.iter().map(|(pool, count)| {
            let is_ours = earlier.iter().all(|other| other.waiting.request.pools.get(pool).is_none());
            let ended = self
                .waitlist
                .pooled
                .iter()
                .map(|&number| self.allocations.live(number))
                .filter(|it| is_ours && is_over(it));
            let freed: u64 = ended.filter_map(|it| Some(it.details.pools.get(pool)?.0)).sum();
            (pool.clone(), Count(count.0.saturating_sub(freed)))
        });
        Withheld { pools: unfreed.collect(), ..withheld }
    }

    /// What is left once the reservations in force before this request have taken all that they will.
    fn after_reservations(&self, waiting: &Waiting) -> Cluster<'a> {
        let mut cluster = self.cluster();
        for plan in self.schedule.plans.in_force.iter().filter(|plan| plan.precedes(waiting)) {
            let on_node = |it: &ResourceAllocated| {
                Some((self.nodes.find(&it.node)?, ResourceAllocated { exclusive: false, ..it.clone() }))
            };
            let placements = plan.placements.iter().filter_map(on_node).collect();
            cluster.withhold(&Withheld { placements, pools: plan.waiting.request.pools.clone() });
        }
        cluster
    }
}
