//! The search for one request's reservation, which can stop after any step and resume in a later turn.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::endings::Endings;
use super::sweep::{Found, Sweep};
use super::victims::Victims;
use crate::planner::Planner;
use crate::schedule::{Basis, Blocked, Cause, PlanKind, Projection, QueuePosition, Reservation, SLICE, Stay};
use crate::{Holdings, Time, Waiting};

/// How many allocations a search looks at first: with time to spare, and under load.
const WIDE: usize = 1024;
const NARROW: usize = 64;
/// The least that a reservation with no start waits for the next ending. It doubles each time that was not enough.
const FIRST_STAY: Duration = Duration::from_secs(30);

pub(crate) struct PlanSearch {
    pub waiting: Arc<Waiting>,
    pub basis: Basis,
    stay: Stay,
    /// Otherwise only victims will do.
    pub may_await: bool,
    is_over_quota: bool,
    /// Each with what it has found, once it is done.
    victims: Option<(Victims, Poll<Option<Found>>)>,
    endings: Endings,
}

pub(crate) enum Planned {
    Reserved(Box<Reservation>),
    /// Its nodes could not serve it even without their allocations, as when intruders have its cards.
    NeverFits,
    /// What it would take there is over its quota.
    OverQuota(Box<Holdings>),
    /// Preempting its tenant's work would not let it start.
    NoVictims,
}

impl PlanSearch {
    /// They must follow the events while it rests.
    pub fn projections(&mut self) -> impl Iterator<Item = &mut Projection> {
        let of_victims = self.victims.as_mut().map(|(victims, found)| match found {
            Poll::Ready(Some(found)) => &mut found.then,
            _ => &mut victims.sweep.then,
        });
        of_victims.into_iter().chain([&mut self.endings.sweep.then])
    }
}

impl Planner<'_> {
    /// Around the reservations in force. `earlier` is the request's last one.
    pub fn begin_plan(
        &self,
        blocked: &Blocked,
        earlier: Option<&Reservation>,
        may_await: bool,
    ) -> PlanSearch {
        let Blocked { waiting, able, cause } = blocked;
        let mut stay = earlier.map_or_else(Stay::default, |plan| plan.stay);
        if earlier.is_some_and(|plan| plan.is_staying() && self.now >= stay.until) {
            (stay.stuck_up_to, stay.lapses) = (stay.began_after, stay.lapses + 1);
        }
        let takes = || {
            let known = self.schedule.takes(QueuePosition::Waiting(waiting.id.number()));
            known.cloned().unwrap_or_else(|| Holdings::least(&waiting.request))
        };
        let is_over_quota = *cause == Cause::Quota;
        let victims = (!self.waitlist.preemptible.is_empty()).then(|| {
            (Victims::new(self, Sweep::new(waiting, able), is_over_quota.then(takes)), Poll::Pending)
        });
        let first = earlier.iter().flat_map(|plan| &plan.kept).map(|&(id, _)| id).collect();
        let width = if self.schedule.budget.left() > SLICE / 2 { WIDE } else { NARROW };
        let endings = Endings::new(self, Sweep::new(waiting, able), width, first, stay.stuck_up_to);
        let (able, after, review_at) = (able.clone(), self.schedule.plans.made().collect(), Time(u64::MAX));
        let basis = Basis { able, after, made_at: self.now, cost: 0, review_at, has_changed: false };
        PlanSearch { waiting: waiting.clone(), basis, stay, may_await, is_over_quota, victims, endings }
    }

    /// Works until the budget has spent `limit`. It gives the search back if that was not enough. It takes `earlier` if
    /// that is to stay.
    pub fn plan(
        &self,
        mut search: PlanSearch,
        earlier: &mut Option<Reservation>,
        limit: u64,
    ) -> Result<Planned, Box<PlanSearch>> {
        let (budget, began) = (&self.schedule.budget, self.schedule.budget.spent());
        let natural = loop {
            if budget.spent() >= limit {
                search.basis.cost += budget.spent() - began;
                return Err(Box::new(search));
            }
            budget.spend(2);
            match &mut search.victims {
                Some((victims, found @ Poll::Pending)) => *found = victims.step(self),
                None | Some((_, Poll::Ready(None))) if !search.may_await => break None,
                _ if search.is_over_quota => break None,
                _ => {
                    if let Poll::Ready(found) = search.endings.step(self) {
                        break found;
                    }
                }
            }
        };
        search.basis.cost += budget.spent() - began;
        (search.basis.made_at, search.basis.review_at) =
            (self.now, search.endings.review_at.max(Time(self.now.0 + 1)));
        Ok(self.choose(search, natural, earlier))
    }

    fn choose(
        &self,
        search: PlanSearch,
        natural: Option<Found>,
        earlier: &mut Option<Reservation>,
    ) -> Planned {
        let PlanSearch { waiting, basis, mut stay, may_await, is_over_quota, victims, endings } = search;
        // Victims would be no quicker, unless they have been told already.
        let start = natural.as_ref().and_then(|found| found.start);
        let is_soon = start.is_some_and(|start| start <= self.now + self.settings.notice);
        let (kind, found, to_revoke, freed) = match (victims, natural.filter(|_| may_await)) {
            (Some((victims, Poll::Ready(Some(found)))), _) if !is_soon || victims.are_all_told => {
                (PlanKind::Preempts, found, victims.chosen, victims.freed)
            }
            _ if is_over_quota => return Planned::NoVictims,
            (_, Some(found)) => (PlanKind::Awaits, found, Vec::new(), Default::default()),
            _ => (PlanKind::Hopeless, Found::default(), Vec::new(), Default::default()),
        };
        let is_staying = kind == PlanKind::Awaits && found.start.is_none();
        let stays = |earlier: &mut Reservation| match kind {
            // Moving at each change would give up the nodes that it has half drained.
            _ if is_staying => {
                earlier.is_staying()
                    && (earlier.stay.lapses, &earlier.basis.after) == (stay.lapses, &basis.after)
                    && earlier.placements.is_empty() == found.placements.is_empty()
            }
            PlanKind::Hopeless => {
                may_await
                    && stay.stuck_up_to > 0
                    && (earlier.is_staying() || earlier.kind == PlanKind::Dormant)
            }
            _ => false,
        };
        if let Some(earlier) = earlier.take_if(stays) {
            let (kind, stay) = if is_staying { (kind, earlier.stay) } else { (PlanKind::Dormant, stay) };
            return Planned::Reserved(Box::new(Reservation { kind, stay, basis, ..earlier }));
        }
        let is_certain = may_await && basis.after.is_empty() && !basis.has_changed && stay.stuck_up_to == 0;
        // Beside a booking, an early ending may let it in where the planned ones would not.
        if kind == PlanKind::Hopeless
            && is_certain
            && !endings.sweep.is_unsure
            && self.schedule.timelines.is_empty()
        {
            return Planned::NeverFits;
        }
        let (request, Found { placements, start, then, pools }) = (&waiting.request, found);
        let takes = Holdings::of_parts(placements.iter(), &request.pools);
        let is_allowed = match self.tenants.quota(&request.tenant).filter(|_| kind != PlanKind::Hopeless) {
            Some(_) if is_over_quota => self.is_within_quota(request, &takes, &freed),
            Some(quota) => {
                self.excesses(quota, request, QueuePosition::Waiting(waiting.id.number()), &takes).is_empty()
            }
            None => true,
        };
        if !is_allowed {
            return Planned::OverQuota(Box::new(takes));
        }
        let usual = self.waitlist.pace.learnt().unwrap_or_default().min(self.settings.queue_patience);
        stay.length = usual.max(FIRST_STAY).saturating_mul(2_u32.saturating_pow(stay.lapses));
        (stay.until, stay.began_after) = (self.now + stay.length, self.state.next_grant() - 1);
        self.schedule.budget.spend(6 * placements.len());
        let kept = Vec::new();
        let mut plan = Reservation {
            waiting,
            kind,
            placements,
            takes,
            start,
            stay,
            basis,
            then,
            kept,
            pools,
            to_revoke,
        };
        plan.keep_nodes(self.nodes);
        Planned::Reserved(Box::new(plan))
    }
}
