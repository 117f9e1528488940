//! Gives reservations to the blocked requests that are due one, and preempts for them.

use allotment_resources::Name;

use crate::Ledger;
use crate::planner::Planned;
use crate::schedule::{Blocked, Cause, PlanKind, QueuePosition, Reservation, SLICE};

/// What revoking one allocation costs.
const STEPS_PER_VICTIM: usize = 40;
/// Of those that rest. Each may hold copies of many nodes.
const MAX_SEARCHES: usize = 8;

impl Ledger {
    pub(in crate::commands) fn reserve(&mut self) {
        while let Some((blocked, earlier)) = self.schedule.plans.consider_next() {
            let (planner, has_victims) = (self.planner(), !self.state.waitlist().preemptible.is_empty());
            let may_await = blocked.cause != Cause::Quota && !planner.is_in_line(&blocked);
            let earlier = earlier.filter(|plan| match plan.kind {
                PlanKind::Preempts => true,
                PlanKind::Awaits | PlanKind::Dormant => may_await,
                PlanKind::Hopeless => self.schedule.plans.made().eq(plan.basis.after.iter().copied()),
            });
            let seeks_victims =
                has_victims && (self.schedule.plans.seeks_victims || blocked.cause == Cause::Quota);
            if !(may_await || seeks_victims || earlier.is_some()) || planner.is_hopeless(&blocked.waiting) {
                continue;
            }
            let plan = match earlier {
                Some(plan) if !planner.is_due(&plan) => Some(plan),
                earlier => self.plan(&blocked, earlier, may_await),
            };
            if let Some(plan) = plan {
                self.schedule.plans.in_force.push(plan);
                self.preempt();
            }
        }
    }

    /// As far as the budget goes. Until the search is done, the `earlier` reservation stays.
    fn plan(
        &mut self,
        blocked: &Blocked,
        mut earlier: Option<Reservation>,
        may_await: bool,
    ) -> Option<Reservation> {
        let (waiting, budget) = (&blocked.waiting, &self.schedule.budget);
        // The queue stands still until its first has one, so that may overdraw.
        let is_needed = earlier.is_none()
            && may_await
            && !self.schedule.plans.in_force.iter().any(Reservation::is_active);
        let limit = budget.limit + if is_needed { SLICE } else { 0 };
        let planned = if budget.spent() < limit {
            let resting = self.searches.iter().position(|it| it.waiting.id == waiting.id);
            let resting = resting.map(|at| self.searches.remove(at)).filter(|it| it.may_await == may_await);
            let search =
                resting.unwrap_or_else(|| self.planner().begin_plan(blocked, earlier.as_ref(), may_await));
            let planned = self.planner().plan(search, &mut earlier, limit);
            planned.map_err(|search| self.searches.insert(0, *search)).ok()
        } else {
            None
        };
        self.searches.retain(|search| self.schedule.entries.contains_key(&search.waiting.id.number()));
        self.searches.truncate(MAX_SEARCHES);
        let (place, schedule) = (QueuePosition::Waiting(waiting.id.number()), &mut self.schedule);
        match planned {
            None => {
                schedule.progress.is_planning = true;
                schedule.plans.unplanned = is_needed.then(|| waiting.clone());
                return earlier;
            }
            Some(Planned::Reserved(plan)) => return Some(*plan),
            Some(Planned::NeverFits) => {
                schedule.park(waiting.id.number());
                schedule.progress.pass_again();
            }
            Some(Planned::OverQuota(takes)) if blocked.cause != Cause::Quota => {
                if schedule.takes(place).is_none() {
                    schedule.progress.pass_again();
                }
                schedule.note_takes(place, *takes);
                schedule.plans.unblock_last();
            }
            Some(Planned::OverQuota(_) | Planned::NoVictims) => {
                schedule
                    .entries
                    .entry(waiting.id.number())
                    .and_modify(|it| it.no_victims_at = Some(self.state.seq()));
                schedule.plans.unblock_last();
            }
        }
        None
    }

    /// Revokes a slice of the last reservation's victims. Its start is when they will all have ended.
    fn preempt(&mut self) {
        let Some(plan) = self.schedule.plans.in_force.last_mut().filter(|it| !it.to_revoke.is_empty()) else {
            return;
        };
        let most = (self.schedule.budget.left() as usize / STEPS_PER_VICTIM).clamp(1, plan.to_revoke.len());
        let (waiting, victims) =
            (plan.waiting.clone(), plan.to_revoke.split_off(plan.to_revoke.len() - most));
        self.schedule.progress.is_planning |= !plan.to_revoke.is_empty();
        self.schedule.budget.spend(STEPS_PER_VICTIM * most);
        let reason = Name::from(format!("preempted for the waiting request {}", waiting.id));
        let mut end = None;
        self.on_behalf_of(&waiting.actor, |ledger| {
            for number in victims {
                if ledger.allocations().get(number).is_some() {
                    ledger.mark_revoked(number, &reason, Some(waiting.id));
                    end = end.max(ledger.leases.ends_by(&ledger.allocations().live(number)));
                }
            }
        });
        if let Some(plan) = self.schedule.plans.in_force.last_mut() {
            plan.start = plan.start.max(end);
        }
    }
}
