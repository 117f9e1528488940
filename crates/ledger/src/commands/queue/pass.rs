//! Goes through the queue, and grants what may start.
//!
//! After each change, a short pass looks at the front. Each tick looks deeper, and sweeps on through the
//! rest. So no call pays for the length of the queue, and all that fits is granted in the end.

use std::sync::Arc;
use std::time::Duration;

use crate::planner::Miss;
use crate::schedule::{Bounds, Cursor, Entry, QueuePosition, Tier, Walk};
use crate::{Error, Ledger, QueuePolicy, Waiting};

/// Requests that do not fit, after which a short pass stops. Each costs about as much as a grant.
const SHORT: usize = 16;
/// The same for a tick's pass and for its share of the sweep: a millisecond's work each.
const DEEP: usize = 1024;
/// In one pass. The next goes on from there.
const MAX_GRANTS: usize = 1024;
/// The same, of one tenant's requests that it sets aside or parks.
const MAX_SKIPPED: usize = 1024;
/// Shares and ages change the order without any event.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// Shares decide for this long at least, so that they still count in a burst of brief work.
const LEAST_PASSED: Duration = Duration::from_secs(10);

enum Outcome {
    Granted,
    /// It is next for what it lacks.
    Blocked,
    OverQuota,
    /// It could start by borrowing, once all others have had their turn.
    Borrower,
    Parked,
    /// No request can be granted.
    Full,
}

impl Ledger {
    /// Grants the waiting requests that the latest changes let start. Call it before the events are taken.
    #[inline]
    pub fn settle(&mut self) {
        if self.schedule.progress.dirty && !self.state.waitlist().is_empty() {
            self.pass(SHORT);
        }
    }

    pub(in crate::commands) fn has_queue_work(&self) -> bool {
        self.schedule.progress.unfinished && !self.state.waitlist().is_empty()
    }

    pub(super) fn review(&mut self) {
        if self.state.waitlist().is_empty() {
            return;
        }
        self.promote();
        let progress = &mut self.schedule.progress;
        if self.state.now() >= progress.reviewed_at + REVIEW_EVERY {
            (progress.reviewed_at, progress.unreviewed) = (self.state.now(), true);
            self.schedule.order.touch_all();
        }
        let progress = &mut self.schedule.progress;
        if progress.unreviewed || progress.parked.next.is_some() || progress.parked.again {
            self.schedule.plans.distrust();
            if self.pass(DEEP) {
                self.schedule.progress.sweep = Cursor::default();
            }
            self.schedule.progress.unreviewed = self.schedule.progress.dirty;
        }
        // Under `fifo`, nothing behind a blocked request can start.
        let is_shut =
            self.settings.queue_policy == QueuePolicy::Fifo && !self.schedule.plans.blocked.is_empty();
        if !is_shut || self.schedule.order.has_any_aside() {
            self.sweep();
        }
    }

    /// Moves those that have waited long into an earlier tier.
    fn promote(&mut self) {
        let (patience, policy) =
            (self.state.waitlist().pace.patience(self.settings.queue_patience), self.settings.queue_policy);
        for (at, age, tier) in [(0, patience, Tier::Overdue), (1, 2 * patience, Tier::Due)] {
            let later = self.state.waitlist().waiting.range(self.schedule.progress.promoted[at]..);
            let aged =
                later.take_while(|(_, waiting)| waiting.queued_at + age <= self.state.now()).take(DEEP);
            for number in aged.map(|(&number, _)| number).collect::<Vec<_>>() {
                self.schedule.rekey(number, policy, tier);
                self.schedule.progress.promoted[at] = number + 1;
            }
        }
    }

    pub(super) fn walk(&mut self) -> Walk {
        let (tenants, now, capacity) =
            (self.state.tenants(), self.state.now(), self.state.nodes().table().capacity);
        let always = self.settings.queue_patience;
        let bounds =
            Bounds { passed: LEAST_PASSED.max(2 * self.state.waitlist().pace.patience(always)), always };
        self.schedule.order.walk(now, &bounds, |tenant| tenants.share(tenant, now, capacity))
    }

    /// Says whether it saw every request that is not parked.
    fn pass(&mut self, depth: usize) -> bool {
        // Not only at a tick, or the first pass after a restart would find them all fresh.
        self.promote();
        self.unpark(depth);
        self.schedule.plans.start_over(depth > SHORT);
        (self.schedule.progress.cut_at, self.schedule.progress.unfinished) = (None, false);
        let (mut walk, mut borrowers) = (self.walk(), Vec::new());
        let (mut grants, mut is_whole) = (0, !self.schedule.order.has_any_aside());
        let is_strict = self.settings.queue_policy == QueuePolicy::Fifo;
        while let Some(mut rank) = walk.next(&self.schedule.order) {
            if self.schedule.plans.blocked.len() >= depth {
                is_whole = false;
                break;
            }
            if grants >= MAX_GRANTS {
                self.schedule.progress.cut_at = Some(rank.key.number);
                self.schedule.progress.pass_again();
                break;
            }
            let waiting = self.schedule.entries[&rank.key.number].waiting.clone();
            let mut share = None;
            match self.offer_to(&waiting, false) {
                Outcome::Granted => {
                    (grants, rank.goes_by_share) = (grants + 1, true);
                    share = Some(self.state.tenants().share(
                        &rank.tenant,
                        self.state.now(),
                        self.state.nodes().table().capacity,
                    ));
                    self.schedule.order.recall_next(&rank);
                }
                // One look behind the first shows whether another tenant is held back for it.
                Outcome::Blocked if is_strict && !self.schedule.plans.blocked.is_empty() => {
                    is_whole = false;
                    break;
                }
                Outcome::Blocked => {
                    rank.goes_by_share = true;
                    self.schedule.plans.blocked.push(waiting);
                    if is_strict {
                        // It is parked if it can have no reservation.
                        self.reserve();
                    }
                }
                Outcome::Full => break,
                outcome @ (Outcome::OverQuota | Outcome::Borrower | Outcome::Parked) => {
                    self.schedule.order.set_aside(&rank.tenant, rank.key);
                    if matches!(outcome, Outcome::Borrower) {
                        // Anyone's add-back may leave it something.
                        self.schedule.order.recall_some(&rank.tenant);
                        borrowers.push(waiting);
                    }
                    rank.skipped += 1;
                    // Only its own line is left, or one tenant's backlog would hide another's first.
                    if rank.skipped >= MAX_SKIPPED {
                        self.schedule.progress.pass_again();
                        continue;
                    }
                }
            }
            walk.go_on(&mut self.schedule.order, rank, share);
        }
        if self.schedule.progress.cut_at.is_none() {
            if depth == SHORT && !is_strict {
                self.offer_far_back();
            }
            for waiting in borrowers.iter().take(depth) {
                if self.schedule.entries.contains_key(&waiting.id.number())
                    && matches!(self.offer_to(waiting, true), Outcome::Granted)
                {
                    self.schedule.progress.pass_again();
                }
            }
        }
        let is_long = depth > SHORT && self.schedule.plans.blocked.len() > SHORT;
        if is_long || !self.state.waitlist().preemptible.is_empty() {
            self.reserve();
        }
        if depth > SHORT {
            let reserved = self.schedule.plans.in_force.iter().skip(1).filter(|_| is_long);
            self.schedule.progress.deep_reservations =
                reserved.map(|plan| plan.waiting.id.number()).collect();
        }
        self.schedule.progress.dirty = self.schedule.progress.unfinished;
        is_whole && !self.schedule.progress.unfinished
    }

    /// Keeps the reservations of those that only a deep pass reaches.
    fn offer_far_back(&mut self) {
        for number in self.schedule.progress.deep_reservations.clone() {
            let Some(waiting) = self.state.waitlist().waiting.get(&number).cloned() else { continue };
            let blocked = &self.schedule.plans.blocked;
            let is_beyond = blocked.len() >= SHORT
                && !self.schedule.parked.contains(&number)
                && blocked
                    .iter()
                    .all(|it| QueuePosition::Waiting(number).is_behind(it, waiting.request.priority));
            if is_beyond && matches!(self.offer_to(&waiting, false), Outcome::Blocked) {
                self.schedule.plans.blocked.push(waiting);
            }
        }
    }

    /// Offers the next of those that no pass reaches what the reservations leave.
    fn sweep(&mut self) {
        let queue = &mut self.schedule;
        for number in queue
            .progress
            .sweep
            .step(DEEP, |from| self.state.waitlist().waiting.range(from..).map(|(&number, _)| number))
        {
            if self.schedule.parked.contains(&number) {
                continue;
            }
            let Entry { waiting, key, .. } = &self.schedule.entries[&number];
            let (waiting, key) = (waiting.clone(), *key);
            if matches!(self.offer_to(&waiting, true), Outcome::Blocked)
                && self.schedule.order.recall(&waiting.request.tenant, key)
            {
                self.schedule.progress.mark_dirty();
            }
        }
    }

    fn unpark(&mut self, most: usize) {
        let queue = &mut self.schedule;
        for number in queue.progress.parked.step(most, |from| queue.parked.range(from..).copied()) {
            if self.could_fit(number) {
                let (queue, entry) = (&mut self.schedule.order, &self.schedule.entries[&number]);
                queue.insert(&entry.waiting.request.tenant, entry.key, entry.waiting.queued_at);
                self.schedule.parked.remove(&number);
            }
        }
    }

    /// Whether the ready, undrained nodes and the pools could serve it if nothing were granted.
    fn could_fit(&mut self, number: u64) -> bool {
        let Entry { waiting, could_fit, .. } = &self.schedule.entries[&number];
        let epoch = self.schedule.epoch;
        let fits = *could_fit == Some(epoch) || self.planner().could_fit(&waiting.request);
        self.schedule.entries.get_mut(&number).expect("it waits").could_fit = fits.then_some(epoch);
        fits
    }

    fn offer_to(&mut self, waiting: &Arc<Waiting>, may_borrow: bool) -> Outcome {
        let (number, mut request) = (waiting.id.number(), &waiting.request);
        // Its tenant may have been given a longest walltime since it came.
        let walltime = self.state.tenants().quota(&request.tenant).and_then(|quota| quota.usual_walltime());
        let timed = walltime.filter(|_| request.walltime.is_none()).map(|_| {
            let mut timed = request.clone();
            timed.terms_mut().walltime = walltime;
            timed
        });
        request = timed.as_ref().unwrap_or(request);
        let miss = match self.admit(request, QueuePosition::Waiting(number), may_borrow) {
            Ok(Ok(offer)) => match self.on_behalf_of(&waiting.actor, |ledger| {
                ledger.grant(request, &waiting.key, offer, Some(waiting), false)
            }) {
                Ok(_) => return Outcome::Granted,
                Err(_) => None,
            },
            Ok(Err(miss)) => Some(miss).filter(|_| self.could_fit(number)),
            Err(Error::TooManyAllocations(_)) => return Outcome::Full,
            // Its holder's node or its evaluator has gone, and may come back.
            Err(_) => None,
        };
        match miss {
            Some(Miss::Room | Miss::Unplanned) => Outcome::Blocked,
            Some(Miss::Behind(ahead)) => {
                let first = self.schedule.plans.blocked.first();
                if let Some(first) =
                    first.filter(|it| it.id == ahead.id && it.request.tenant != request.tenant)
                {
                    self.schedule.order.owe(&first.request.tenant, first.id.number());
                }
                Outcome::Blocked
            }
            Some(Miss::Quota(..)) if self.planner().can_borrow(request) => Outcome::Borrower,
            Some(Miss::Quota(..)) => Outcome::OverQuota,
            None => {
                self.schedule.park(number);
                Outcome::Parked
            }
        }
    }
}
