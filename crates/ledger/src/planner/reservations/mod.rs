//! Who gets a reservation, and what the reservations keep from those behind them.

mod endings;
mod processes;
mod search;
mod sweep;
mod victims;

use allotment_resources::{
    Count, INSIDE_TAG, Name, Need, ResourceAllocated, ResourceAvailable, ResourceRequest, Terms,
};
use fixedbitset::FixedBitSet;
pub(super) use processes::Processes;
pub(crate) use search::{PlanSearch, Planned};

use super::{Cluster, Planner, placement};
use crate::records::{Accounting, NodeId};
use crate::schedule::{Blocked, Budget, Claim, PlanKind, QueuePosition, Reservation, SLICE, on_node};
use crate::{Ahead, Allocation, Holdings, QueuePolicy, RejectionKind, Time, Waiting};

impl<'a> Planner<'a> {
    /// Whether [`promised`](Self::promised) would need more reservations to be made first.
    pub(super) fn lacks_plans_of(&self, tenant: &Name) -> bool {
        let plans = &self.schedule.plans;
        plans.is_incomplete() && plans.unconsidered().any(|it| it.request.tenant == *tenant)
    }

    /// The same, for [`binding`](Self::binding).
    pub(super) fn lacks_plans_before(&self, place: QueuePosition, priority: i32) -> bool {
        let plans = &self.schedule.plans;
        plans.is_incomplete() && place.is_behind(&plans.blocked[0].waiting, priority)
    }

    /// What the tenant's reservations ahead of this place will take of its quota.
    pub(crate) fn promised(
        &self,
        tenant: &Name,
        place: QueuePosition,
        priority: i32,
    ) -> impl Iterator<Item = (&Waiting, &Holdings)> {
        let plans = self.plans_ahead(place, priority).iter();
        plans
            .filter(move |plan| plan.is_active() && plan.waiting.request.tenant == *tenant)
            .map(|plan| (&*plan.waiting, &plan.takes))
    }

    /// The nodes that could take a process or a companion of the request if they were empty, and a few more.
    pub fn able_nodes(&self, request: &ResourceRequest) -> FixedBitSet {
        placement::nodes_for(&self.cluster(), request, RejectionKind::Never)
    }

    /// Whether it should be made again. One that took long has a rest first.
    pub fn is_due(&self, plan: &Reservation) -> bool {
        let basis = &plan.basis;
        let has_rested = basis.cost <= SLICE || self.now >= basis.made_at + Budget::rest_after(basis.cost);
        let has_changed = basis.has_changed || !self.schedule.plans.made().eq(basis.after.iter().copied());
        plan.to_revoke.is_empty() && (self.now >= plan.review_at() || (has_changed && has_rested))
    }

    /// Whether it is next for what an earlier request of its priority has a reservation for. A second would only idle
    /// more. So requests that wait for different things each get their own.
    pub fn is_in_line(&self, Blocked { waiting, able, .. }: &Blocked) -> bool {
        let ours = &waiting.request;
        let lacks =
            |pool: &Name| ours.pools.get(pool).is_some_and(|&count| count > self.pools.get(pool).available());
        let devices = |request: &ResourceRequest| {
            let has_gpus = request.need.demands().any(|(demand, _)| demand.gpu.is_some());
            (
                has_gpus,
                request.need.demands().flat_map(|(it, _)| it.resources.iter()).map(|it| it.0.clone()).min(),
            )
        };
        let plans = self.schedule.plans.in_force.iter().rev();
        plans.take_while(|plan| plan.waiting.request.priority == ours.priority).any(|plan| {
            let theirs = &plan.waiting.request;
            self.schedule.budget.spend(1 + able.len() / 4096);
            match (plan.kind, plan.start) {
                (PlanKind::Preempts | PlanKind::Hopeless, _) => false,
                (PlanKind::Awaits, Some(_)) if plan.placements.is_empty() => {
                    theirs.pools.iter().any(|it| lacks(it.0))
                }
                (PlanKind::Awaits, Some(_)) => {
                    ours.need != Need::NoNode
                        && devices(ours) == devices(theirs)
                        && able.is_subset(&plan.basis.able)
                }
                // It may wait for ever, so only its like stand behind it.
                _ => is_like(waiting, &plan.waiting),
            }
        })
    }

    /// Whether no plan has been found for a request like it.
    pub fn is_hopeless(&self, waiting: &Waiting) -> bool {
        let terms = |it: &Waiting| (it.request.tenant.clone(), it.request.walltime);
        let mut failed = self.schedule.plans.in_force.iter().filter(|plan| plan.kind == PlanKind::Hopeless);
        failed.any(|plan| terms(&plan.waiting) == terms(waiting) && is_like(&plan.waiting, waiting))
    }

    /// The request that this one may not pass at all, whatever it would take.
    pub(crate) fn strictly_ahead(&self, place: QueuePosition, priority: i32) -> Option<Ahead> {
        let (plans, is_fifo) = (&self.schedule.plans, self.settings.queue_policy == QueuePolicy::Fifo);
        let cut = || self.waitlist.waiting.get(&self.schedule.progress.cut_at?);
        let first = plans.blocked.first().filter(|_| is_fifo).map(|it| &it.waiting);
        // A newcomer would be refused for it, where one that waits loses only a moment.
        let unplanned = plans.unplanned.as_ref().filter(|_| place != QueuePosition::Last);
        let first = first.or(unplanned).or_else(cut)?;
        place.is_behind(first, priority).then_some(Ahead { id: first.id, is_strict: true, gap: None })
    }

    /// The reservations in force of the requests ahead of this place.
    fn plans_ahead(&self, place: QueuePosition, priority: i32) -> &'a [Reservation] {
        let plans = &self.schedule.plans.in_force;
        &plans[..plans.iter().take_while(|plan| place.is_behind(&plan.waiting, priority)).count()]
    }

    pub(super) fn ahead(&self, plan: &Reservation, terms: &Terms) -> Ahead {
        let start = if plan.kind == PlanKind::Preempts {
            self.now
        } else {
            plan.start.unwrap_or(self.horizon(self.now))
        };
        let gap = Some(self.now.until(start).saturating_sub(self.notice(terms)));
        Ahead { id: plan.waiting.id, is_strict: false, gap }
    }

    /// By when work without a walltime that runs at this time is taken to be over.
    fn horizon(&self, time: Time) -> Time {
        time + self.settings.queue_patience + self.settings.notice
    }

    /// Of a request that would start at this time.
    pub(super) fn claim_from(&self, time: Time, request: &ResourceRequest, priority: i32) -> Claim {
        let end = request.walltime.map(|walltime| time + walltime + self.notice(request));
        Claim { priority, end, horizon: self.horizon(time) }
    }

    pub fn claim_of(&self, allocation: &Allocation) -> Claim {
        Claim { priority: allocation.rank(), end: self.ends_by(allocation), horizon: self.horizon(self.now) }
    }

    pub(super) fn binding(
        &self,
        place: QueuePosition,
        claim: Claim,
    ) -> impl Iterator<Item = &'a Reservation> + use<'a> {
        self.plans_ahead(place, claim.priority).iter().filter(move |plan| plan.binds(claim))
    }

    /// Whether the plan waits, without a limit, for an allocation that in turn waits for this request. Holding the
    /// request back would stall both, and its user could delay the plan as long by keeping that allocation.
    pub(super) fn awaits_outer(&self, plan: &Reservation, request: &Terms) -> bool {
        let outer = || self.state.allocation(request.tags.get(INSIDE_TAG)?.parse().ok()?);
        plan.is_staying()
            && outer().is_some_and(|outer| {
                outer.walltime.is_none()
                    && (&outer.tenant, &outer.user) == (&request.tenant, &request.user)
                    && self.is_in_the_way(plan, &outer)
            })
    }

    /// Whether the plan could not start beside the allocation, even if all others had ended.
    fn is_in_the_way(&self, plan: &Reservation, allocation: &Allocation) -> bool {
        let lacks_pool = |(pool, held): (&Name, &Count)| {
            let asked = plan.waiting.request.pools.get(pool);
            asked.is_some_and(|asked| asked.0.saturating_add(held.0) > self.pools.get(pool).stock.capacity.0)
        };
        let lacks_room = |(id, held): (NodeId, &ResourceAllocated)| {
            let wanted = on_node(&plan.placements, &held.node);
            self.schedule.budget.spend(1 + 6 * wanted.len());
            !wanted.is_empty() && {
                let mut room = ResourceAvailable::new(self.nodes[id].record.capacity.clone());
                room.restore(held);
                wanted.iter().any(|it| room.subtract(it).is_err())
            }
        };
        allocation.details.pools.iter().any(lacks_pool) || self.nodes.of(allocation).any(lacks_room)
    }

    /// The first reservation that an allocation would delay by lasting longer, in its `new` form.
    pub(super) fn delayed_by_extension(&self, old: &Allocation, new: &Allocation) -> Option<Ahead> {
        let newly = self
            .binding(QueuePosition::Last, self.claim_of(new))
            .filter(|plan| !plan.binds(self.claim_of(old)));
        let is_delayed = |plan: &&Reservation| {
            let (request, mut nodes) = (&plan.waiting.request, plan.then.nodes.clone());
            let was_gone = plan.then.is_gone(old.id.number);
            for (id, placement) in self.nodes.of(old) {
                if !(was_gone && plan.then.nodes.contains_key(&id)) {
                    let node = nodes.entry(id).or_insert_with(|| self.nodes[id].clone());
                    node.count(placement, Accounting::AddBack).expect("it is live");
                }
            }
            let mut then = self.cluster().overlaid(&nodes);
            plan.then
                .freed
                .iter()
                .for_each(|(pool, &count)| then.count_pool(pool, count, Accounting::AddBack));
            let pools = old.details.pools.iter().filter(|_| !was_gone);
            pools.for_each(|(pool, count)| then.count_pool(pool, count.0, Accounting::AddBack));
            then.count(new, Accounting::Restore);
            !then.pools.have(&plan.pools)
                || (!plan.placements.is_empty() && self.fit_least(&then, request).is_none())
        };
        let touches = |plan: &&Reservation| {
            plan.start.is_some()
                || plan.nodes().any(|node| new.is_placed_on(node))
                || !new.details.pools.is_empty()
        };
        newly.filter(touches).find(is_delayed).map(|plan| self.ahead(plan, old))
    }

    /// With the least of each CPU range, and with the companions; by node.
    fn fit_least(&self, cluster: &Cluster<'_>, request: &ResourceRequest) -> Option<Vec<ResourceAllocated>> {
        let offer = self.fit(cluster, request, &request.need.with_more_cpu_at_most(0)).ok()??;
        let mut placements: Vec<_> = offer.all_placements().cloned().collect();
        placements.sort_by(|a, b| a.node.cmp(&b.node));
        Some(placements)
    }
}

fn is_like(one: &Waiting, other: &Waiting) -> bool {
    (&one.request.need, &one.request.pools) == (&other.request.need, &other.request.pools)
}
