//! Gives reservations to the blocked requests that are due one, and preempts for them.

use allotment_resources::Name;

use crate::planner::NoPlan;
use crate::schedule::QueuePosition;
use crate::{AllocationId, Ledger, Time, Waiting};

impl Ledger {
    pub(in crate::commands) fn reserve(&mut self) {
        while let Some((waiting, earlier, may_await)) =
            self.schedule.plans.next_due(!self.state.waitlist().preemptible.is_empty())
        {
            let planned = match earlier {
                Some(plan) if self.planner().still_holds(&plan) => Ok((plan, Vec::new())),
                earlier => self.planner().plan(&waiting, earlier, may_await),
            };
            match planned {
                Ok((mut plan, victims)) => {
                    plan.start = self.preempt(&waiting, &victims).or(plan.start);
                    self.schedule.plans.in_force.push(plan);
                }
                // As when intruders have its cards.
                Err(NoPlan::Room) if self.schedule.plans.in_force.is_empty() => {
                    self.schedule.park(waiting.id.number());
                    self.schedule.progress.pass_again();
                }
                Err(NoPlan::Room) => self.schedule.plans.note_failure(waiting),
                Err(NoPlan::Quota(takes)) => {
                    let place = QueuePosition::Waiting(waiting.id.number());
                    if self.schedule.takes(place).is_none() {
                        self.schedule.progress.pass_again();
                    }
                    self.schedule.note_takes(place, *takes);
                    self.schedule.plans.unblock_last();
                }
            }
        }
    }

    /// Revokes the victims, if there are any, and says by when they will have ended.
    fn preempt(&mut self, waiting: &Waiting, victims: &[AllocationId]) -> Option<Time> {
        victims.first()?;
        let reason = Name::from(format!("preempted for the waiting request {}", waiting.id));
        self.on_behalf_of(&waiting.actor, |ledger| {
            victims.iter().for_each(|victim| ledger.mark_revoked(victim.number, &reason, Some(waiting.id)))
        });
        victims.iter().filter_map(|victim| self.leases.ends_by(&self.allocations().live(victim.number))).max()
    }
}
