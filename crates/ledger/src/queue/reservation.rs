//! Reservations: which of the blocked requests have one, and what that keeps from those behind them.
//!
//! A reservation is a set of placements and a start. Of each amount in it, the allocations that end by the
//! start will free a part. The rest must be free already, and is withheld from whatever would outlast the start.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::text::format_duration;
use allotment_resources::{Count, Name, NameMap, ResourceAllocated, ResourceAvailable};

use super::plan::NoPlan;
use super::{QueuePolicy, Waiting, WaitingId};
use crate::admission::QueuePosition;
use crate::node::NodeId;
use crate::{Allocation, Holdings, Ledger, Time};

/// At one time. Beyond the first, they are for requests that would otherwise wait behind one with no end.
const MAX_RESERVATIONS: usize = 16;
/// Requests for which a plan is sought in vain, after which no more are tried until the next pass.
const MAX_FAILURES: usize = 16;
/// A plan that looked at so many allocations is made again after that many changes elsewhere, over this.
const REPLAN_DIVISOR: usize = 32;

pub(super) struct Reservation {
    pub waiting: Arc<Waiting>,
    /// Companions are among them.
    pub placements: Vec<ResourceAllocated>,
    /// `None` if it rests on allocations that have no walltime.
    pub start: Option<Time>,
    /// It rests on revoked allocations alone.
    pub preempts: bool,
    /// How many allocations were looked at.
    pub cost: usize,
    /// With no start, it stays on its nodes for this long, and until then.
    pub stay: (Duration, Time),
    /// Those of the placements, sorted.
    pub nodes: Vec<Name>,
    /// The queue's, when it was made.
    pub epoch: u64,
    /// Changes since then, of which one on its own nodes counts as many.
    pub changes: usize,
    pub withheld: Option<Arc<Withheld>>,
}

impl Reservation {
    /// Whether it bears on what would hold resources until `end`. Victims mostly leave long before their
    /// leases run out, so nothing fits in before them.
    fn binds(&self, end: Option<Time>) -> bool {
        self.preempts || end.is_none_or(|end| self.start.is_some_and(|start| end > start))
    }

    /// Whether a later request's reservation must leave room for this one.
    fn precedes(&self, later: &Waiting) -> bool {
        self.start.is_some() || later.request.walltime.is_none()
    }
}

/// What must stay free.
#[derive(Default)]
pub(crate) struct Withheld {
    placements: Vec<(NodeId, ResourceAllocated)>,
    pools: NameMap<Count>,
}

/// The waiting request that another would delay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ahead {
    pub id: WaitingId,
    /// It has no reservation: nothing at all goes before it.
    pub is_strict: bool,
    /// A request that is over within this time could go first.
    pub gap: Option<Duration>,
}

impl fmt::Display for Ahead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, is_strict, gap } = self;
        if *is_strict {
            return write!(f, "the request stands behind the waiting request {id}");
        }
        write!(
            f,
            "the request would delay the waiting request {id}, for which the free resources are reserved"
        )?;
        match gap.map(|gap| gap.as_secs()) {
            None => write!(f, "; one with a walltime could go first"),
            Some(0) => Ok(()),
            Some(seconds) => write!(
                f,
                "; one with a walltime under {} could go first",
                format_duration(Duration::from_secs(seconds))
            ),
        }
    }
}

#[derive(Default)]
pub(super) struct Plans {
    /// Those that the last pass found blocked, in order.
    pub blocked: Vec<Arc<Waiting>>,
    /// How many of them have been considered for a reservation. It is done only when some other request fits.
    considered: usize,
    failed: Vec<Arc<Waiting>>,
    /// Whether those behind a reservation with a start may seek victims, which is too slow for every change.
    seeks_victims: bool,
    pub in_force: Vec<Reservation>,
    /// Those of earlier passes, which may serve again.
    earlier: Vec<Reservation>,
}

impl Plans {
    pub fn start_over(&mut self, is_deep: bool) {
        self.seeks_victims = is_deep;
        self.blocked.clear();
        self.withdraw();
    }

    fn withdraw(&mut self) {
        self.considered = 0;
        self.failed.clear();
        self.earlier.splice(0..0, self.in_force.drain(..));
        self.earlier.truncate(MAX_RESERVATIONS);
    }

    pub fn forget(&mut self, number: u64) {
        if let Some(at) = self.blocked.iter().position(|waiting| waiting.id.number() == number) {
            self.blocked.remove(at);
            self.withdraw();
        }
        self.earlier.retain(|plan| plan.waiting.id.number() != number);
    }

    /// Has every plan that has seen any change made again.
    pub fn distrust(&mut self) {
        self.all().filter(|plan| plan.changes > 0).for_each(|plan| plan.changes = usize::MAX);
    }

    pub fn note_change(&mut self, allocation: &Allocation) {
        for plan in self.all() {
            let mut placements = allocation.placements.iter().chain(allocation.companions());
            let is_close = placements.any(|placement| plan.nodes.binary_search(&placement.node).is_ok())
                || allocation
                    .details
                    .pools
                    .iter()
                    .any(|(pool, _)| plan.waiting.request.pools.get(pool).is_some());
            plan.changes = if is_close { usize::MAX } else { plan.changes.saturating_add(1) };
            plan.withheld.take_if(|_| is_close);
        }
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Reservation> {
        self.in_force.iter_mut().chain(&mut self.earlier)
    }

    /// Whether it is next for the same thing as one that has a reservation, or could not get one. A second
    /// would only idle more nodes.
    fn has_like(&self, waiting: &Waiting, with_reservation: bool) -> bool {
        let is_like = |other: &Arc<Waiting>| {
            let (ours, theirs) = (&waiting.request, &other.request);
            (&ours.need, &ours.pools) == (&theirs.need, &theirs.pools)
        };
        if with_reservation {
            return self.in_force.iter().any(|plan| !plan.preempts && is_like(&plan.waiting));
        }
        let terms = |it: &Waiting| (it.request.tenant.clone(), it.request.walltime.is_some());
        self.failed.iter().any(|other| is_like(other) && terms(other) == terms(waiting))
    }
}

impl Ledger {
    /// Gives reservations to the blocked requests that are due one.
    pub(super) fn reserve(&mut self) {
        while let Some(waiting) = self.queue.plans.blocked.get(self.queue.plans.considered).cloned() {
            let (plans, has_victims) = (&mut self.queue.plans, !self.queue.preemptible.is_empty());
            let is_open = plans.in_force.iter().all(|plan| plan.start.is_none() || plan.preempts);
            if plans.in_force.len() >= MAX_RESERVATIONS
                || plans.failed.len() >= MAX_FAILURES
                || !(is_open || has_victims)
            {
                return;
            }
            plans.considered += 1;
            let may_await = is_open && !plans.has_like(&waiting, true);
            let at = plans.earlier.iter().position(|plan| plan.waiting.id == waiting.id);
            let earlier = at.map(|at| plans.earlier.remove(at)).filter(|plan| may_await || plan.preempts);
            let is_due = may_await || earlier.is_some() || (plans.seeks_victims && has_victims);
            if !is_due || plans.has_like(&waiting, false) {
                continue;
            }
            let plan = match earlier {
                Some(plan) if self.still_holds(&plan) => Ok(plan),
                earlier => self.plan(&waiting, earlier, may_await),
            };
            match plan {
                Ok(plan) => self.queue.plans.in_force.push(plan),
                // As when intruders have its cards.
                Err(NoPlan::Room) if self.queue.plans.in_force.is_empty() => {
                    self.queue.park(waiting.id.number());
                    self.queue.progress.pass_again();
                }
                Err(NoPlan::Room) => self.queue.plans.failed.push(waiting),
                Err(NoPlan::Quota) => {
                    self.queue.plans.considered -= 1;
                    self.queue.plans.blocked.remove(self.queue.plans.considered);
                }
            }
        }
    }

    /// Makes sure that [`promised`](Self::promised) is up to date.
    pub(crate) fn reserve_if_blocked(&mut self, tenant: &Name) {
        let plans = &self.queue.plans;
        if plans.blocked[plans.considered..]
            .iter()
            .take(MAX_RESERVATIONS)
            .any(|it| it.request.tenant == *tenant)
        {
            self.reserve();
        }
    }

    /// What the tenant's reservations ahead of this place will take of its quota.
    pub(crate) fn promised(
        &self,
        tenant: &Name,
        place: QueuePosition,
        priority: i32,
    ) -> impl Iterator<Item = (WaitingId, Holdings)> {
        let ahead =
            self.queue.plans.in_force.iter().take_while(move |it| place.is_behind(&it.waiting, priority));
        ahead.filter(move |plan| plan.waiting.request.tenant == *tenant).map(|plan| {
            (plan.waiting.id, Holdings::of_parts(plan.placements.iter(), &plan.waiting.request.pools))
        })
    }

    fn still_holds(&self, plan: &Reservation) -> bool {
        plan.epoch == self.queue.epoch
            && plan.changes <= plan.cost / REPLAN_DIVISOR
            && (plan.start.is_some() || self.now < plan.stay.1)
    }

    /// The request that this one may not pass at all, whatever it would take.
    pub(crate) fn strictly_ahead(&self, place: QueuePosition, priority: i32) -> Option<Ahead> {
        let cut = self.queue.progress.cut_at.and_then(|number| self.queue.waiting.get(&number));
        let first = self
            .queue
            .plans
            .blocked
            .first()
            .filter(|_| self.settings.queue_policy == QueuePolicy::Fifo)
            .or(cut)?;
        place.is_behind(first, priority).then_some(Ahead { id: first.id, is_strict: true, gap: None })
    }

    /// How many of the reservations in force are of requests ahead of this place.
    fn reserve_ahead(&mut self, place: QueuePosition, priority: i32) -> usize {
        if !self.queue.plans.blocked.first().is_some_and(|first| place.is_behind(first, priority)) {
            return 0;
        }
        self.reserve();
        self.queue.plans.in_force.iter().take_while(|plan| place.is_behind(&plan.waiting, priority)).count()
    }

    fn ahead(&self, plan: &Reservation) -> Ahead {
        let start = if plan.preempts { Some(self.now) } else { plan.start };
        let gap = start.map(|start| self.now.until(start).saturating_sub(self.settings.notice));
        Ahead { id: plan.waiting.id, is_strict: false, gap }
    }

    /// The reservations that bind what would hold resources until `end`, each with what it withholds.
    pub(crate) fn binding(
        &mut self,
        place: QueuePosition,
        priority: i32,
        end: Option<Time>,
    ) -> Vec<(Ahead, Arc<Withheld>)> {
        let mut binding = Vec::new();
        for at in 0..self.reserve_ahead(place, priority) {
            let (earlier, [plan, ..]) = self.queue.plans.in_force.split_at(at) else { break };
            if plan.binds(end) {
                let known = plan.withheld.clone().filter(|_| at == 0);
                let withheld = known.unwrap_or_else(|| self.withheld_by(plan, earlier).into());
                binding.push((self.ahead(plan), withheld.clone()));
                self.queue.plans.in_force[at].withheld = (at == 0).then_some(withheld);
            }
        }
        binding
    }

    /// The first reservation that an allocation would delay by lasting longer, in its `new` form.
    pub(crate) fn delayed_by_extension(&mut self, old: &Allocation, new: &Allocation) -> Option<Ahead> {
        let (old_end, end) = (self.ends_by(old), self.ends_by(new));
        (0..self.reserve_ahead(QueuePosition::Last, old.rank())).find_map(|at| {
            let plan =
                Some(&self.queue.plans.in_force[at]).filter(|it| it.binds(end) && !it.binds(old_end))?;
            let (ahead, waiting, start) = (self.ahead(plan), plan.waiting.clone(), plan.start?);
            let nodes = plan.nodes.iter().filter_map(|name| self.nodes.find(name));
            let mut gone = self.holders_of(nodes, &waiting.request.pools);
            gone.retain(|other| other.id != old.id && self.ends_by(other).is_some_and(|end| end <= start));
            self.take_off(old);
            self.put_on(new);
            let fit = self.with_ended(&gone, |future| future.move_to(gone.len()).fit_least(&waiting.request));
            self.take_off(new);
            self.put_on(old);
            fit.is_none().then_some(ahead)
        })
    }

    fn withheld_by(&self, plan: &Reservation, earlier: &[Reservation]) -> Withheld {
        let is_over = |allocation: &&Arc<Allocation>| {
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
                let ended = self
                    .nodes
                    .holders(id)
                    .into_iter()
                    .map(|number| &self.allocations[number])
                    .filter(is_over);
                for placement in ended
                    .flat_map(|it| it.placements.iter().chain(it.companions()))
                    .filter(|it| it.node == *name)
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
                .queue
                .pooled
                .iter()
                .map(|&number| &self.allocations[number])
                .filter(|it| is_ours && is_over(it));
            let freed: u64 = ended.filter_map(|it| it.details.pools.get(pool)).map(|count| count.0).sum();
            (pool.clone(), Count(count.0.saturating_sub(freed)))
        });
        Withheld { pools: unfreed.collect(), ..withheld }
    }

    /// All that the reservations in force will take before this request.
    pub(super) fn reserved(&self, waiting: &Waiting) -> Vec<Arc<Withheld>> {
        let whole = |plan: &Reservation| {
            let on_node = |it: &ResourceAllocated| {
                Some((self.nodes.find(&it.node)?, ResourceAllocated { exclusive: false, ..it.clone() }))
            };
            Arc::new(Withheld {
                placements: plan.placements.iter().filter_map(on_node).collect(),
                pools: plan.waiting.request.pools.clone(),
            })
        };
        self.queue.plans.in_force.iter().filter(|plan| plan.precedes(waiting)).map(whole).collect()
    }

    /// Shows `look` a ledger in which these amounts are taken. It must leave the ledger as it finds it.
    pub(crate) fn withholding<'a, T>(
        &mut self,
        all: impl Iterator<Item = &'a Withheld>,
        look: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (pools, mut before) = (self.pools.clone(), Vec::<(NodeId, ResourceAvailable)>::new());
        for withheld in all {
            // A pool that has been removed has nothing to withhold.
            _ = self.pools.restore(&withheld.pools);
            for (id, placement) in &withheld.placements {
                let mut less = self.nodes[*id].available.clone();
                less.restore(placement);
                before.push((*id, self.nodes.replace_available(*id, less)));
            }
        }
        let result = look(self);
        before.into_iter().rev().for_each(|(id, available)| _ = self.nodes.replace_available(id, available));
        self.pools = pools;
        result
    }
}

impl Withheld {
    /// Whether it has anything on these nodes, or of these pools.
    pub(crate) fn concerns<'a>(
        &self,
        mut placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> bool {
        placements
            .any(|theirs| self.placements.binary_search_by_key(&&theirs.node, |(_, ours)| &ours.node).is_ok())
            || pools.iter().any(|(pool, _)| self.pools.get(pool).is_some_and(|count| count.0 > 0))
    }
}
