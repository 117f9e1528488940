//! Goes through the queue, and grants what may start.
//!
//! After each change, a short pass looks at the front. Each tick looks deeper, and sweeps on through the
//! rest. So no call pays for the length of the queue, and all that fits is granted in the end.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::ResourceRequest;

use super::order::{Bounds, Walk};
use super::policy::Tier;
use super::{Entry, QueuePolicy, Waiting};
use crate::admission::{Miss, QueuePosition};
use crate::{Error, Ledger, Time, placement};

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

/// What is left to do.
#[derive(Default)]
pub(super) struct Progress {
    /// Something has changed since the last pass; and since the last deep one.
    dirty: bool,
    unreviewed: bool,
    /// The last pass left work for another.
    unfinished: bool,
    reviewed_at: Time,
    /// The first that a pass left out for having granted so many.
    pub cut_at: Option<u64>,
    /// Those that got a reservation in the last deep pass, but for the first.
    deep_reservations: Vec<u64>,
    sweep: Cursor,
    parked: Cursor,
    /// The numbers from which on requests are not yet overdue, and not yet due.
    pub promoted: [u64; 2],
}

/// A walk by number, in steps, that starts again if it was asked for meanwhile.
#[derive(Default)]
struct Cursor {
    next: Option<u64>,
    again: bool,
}

impl Cursor {
    fn step<I: Iterator<Item = u64>>(&mut self, most: usize, from: impl FnOnce(u64) -> I) -> Vec<u64> {
        let Some(start) = self.next.or_else(|| std::mem::take(&mut self.again).then_some(0)) else {
            return Vec::new();
        };
        let mut numbers = from(start);
        let step = numbers.by_ref().take(most).collect();
        self.next = numbers.next();
        step
    }
}

impl Progress {
    pub fn mark_dirty(&mut self) {
        (self.dirty, self.unreviewed, self.sweep.again) = (true, true, true);
    }

    pub fn pass_again(&mut self) {
        self.unfinished = true;
        self.mark_dirty();
    }

    pub fn look_at_parked(&mut self) {
        self.parked.again = true;
        self.mark_dirty();
    }
}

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
        if self.queue.progress.dirty && !self.queue.is_empty() {
            self.pass(SHORT);
        }
    }

    pub(crate) fn has_queue_work(&self) -> bool {
        self.queue.progress.unfinished && !self.queue.is_empty()
    }

    pub(super) fn review(&mut self) {
        if self.queue.is_empty() {
            return;
        }
        self.promote();
        let progress = &mut self.queue.progress;
        if self.now >= progress.reviewed_at + REVIEW_EVERY {
            (progress.reviewed_at, progress.unreviewed) = (self.now, true);
            self.queue.order.touch_all();
        }
        let progress = &mut self.queue.progress;
        if progress.unreviewed || progress.parked.next.is_some() || progress.parked.again {
            self.queue.plans.distrust();
            if self.pass(DEEP) {
                self.queue.progress.sweep = Cursor::default();
            }
            self.queue.progress.unreviewed = self.queue.progress.dirty;
        }
        // Under `fifo`, nothing behind a blocked request can start.
        let is_shut = self.settings.queue_policy == QueuePolicy::Fifo && !self.queue.plans.blocked.is_empty();
        if !is_shut || self.queue.order.has_any_aside() {
            self.sweep();
        }
    }

    /// Moves those that have waited long into an earlier tier.
    fn promote(&mut self) {
        let (patience, policy) =
            (self.queue.pace.patience(self.settings.queue_patience), self.settings.queue_policy);
        for (at, age, tier) in [(0, patience, Tier::Overdue), (1, 2 * patience, Tier::Due)] {
            let later = self.queue.waiting.range(self.queue.progress.promoted[at]..);
            let aged = later.take_while(|(_, waiting)| waiting.queued_at + age <= self.now).take(DEEP);
            for number in aged.map(|(&number, _)| number).collect::<Vec<_>>() {
                self.queue.rekey(number, policy, tier);
                self.queue.progress.promoted[at] = number + 1;
            }
        }
    }

    pub(super) fn walk(&mut self) -> Walk {
        let (tenants, now, capacity) = (&self.tenants, self.now, self.nodes.table.capacity);
        let always = self.settings.queue_patience;
        let bounds = Bounds { passed: LEAST_PASSED.max(2 * self.queue.pace.patience(always)), always };
        self.queue.order.walk(now, &bounds, |tenant| tenants.share(tenant, now, capacity))
    }

    /// Says whether it saw every request that is not parked.
    fn pass(&mut self, depth: usize) -> bool {
        // Not only at a tick, or the first pass after a restart would find them all fresh.
        self.promote();
        self.unpark(depth);
        self.queue.plans.start_over(depth > SHORT);
        (self.queue.progress.cut_at, self.queue.progress.unfinished) = (None, false);
        let (mut walk, mut borrowers) = (self.walk(), Vec::new());
        let (mut grants, mut is_whole) = (0, !self.queue.order.has_any_aside());
        let is_strict = self.settings.queue_policy == QueuePolicy::Fifo;
        while let Some(mut rank) = walk.next(&self.queue.order) {
            if self.queue.plans.blocked.len() >= depth {
                is_whole = false;
                break;
            }
            if grants >= MAX_GRANTS {
                self.queue.progress.cut_at = Some(rank.key.number);
                self.queue.progress.pass_again();
                break;
            }
            let waiting = self.queue.entries[&rank.key.number].waiting.clone();
            let mut share = None;
            match self.offer_to(&waiting, false) {
                Outcome::Granted => {
                    (grants, rank.goes_by_share) = (grants + 1, true);
                    share = Some(self.tenants.share(&rank.tenant, self.now, self.nodes.table.capacity));
                    self.queue.order.recall_next(&rank);
                }
                // One look behind the first shows whether another tenant is held back for it.
                Outcome::Blocked if is_strict && !self.queue.plans.blocked.is_empty() => {
                    is_whole = false;
                    break;
                }
                Outcome::Blocked => {
                    rank.goes_by_share = true;
                    self.queue.plans.blocked.push(waiting);
                    if is_strict {
                        // It is parked if it can have no reservation.
                        self.reserve();
                    }
                }
                Outcome::Full => break,
                outcome @ (Outcome::OverQuota | Outcome::Borrower | Outcome::Parked) => {
                    self.queue.order.set_aside(&rank.tenant, rank.key);
                    if matches!(outcome, Outcome::Borrower) {
                        // Anyone's add-back may leave it something.
                        self.queue.order.recall_some(&rank.tenant);
                        borrowers.push(waiting);
                    }
                    rank.skipped += 1;
                    // Only its own line is left, or one tenant's backlog would hide another's first.
                    if rank.skipped >= MAX_SKIPPED {
                        self.queue.progress.pass_again();
                        continue;
                    }
                }
            }
            walk.go_on(&mut self.queue.order, rank, share);
        }
        if self.queue.progress.cut_at.is_none() {
            if depth == SHORT && !is_strict {
                self.offer_far_back();
            }
            for waiting in borrowers.iter().take(depth) {
                if self.queue.entries.contains_key(&waiting.id.number())
                    && matches!(self.offer_to(waiting, true), Outcome::Granted)
                {
                    self.queue.progress.pass_again();
                }
            }
        }
        let is_long = depth > SHORT && self.queue.plans.blocked.len() > SHORT;
        if is_long || !self.queue.preemptible.is_empty() {
            self.reserve();
        }
        if depth > SHORT {
            let reserved = self.queue.plans.in_force.iter().skip(1).filter(|_| is_long);
            self.queue.progress.deep_reservations = reserved.map(|plan| plan.waiting.id.number()).collect();
        }
        self.queue.progress.dirty = self.queue.progress.unfinished;
        is_whole && !self.queue.progress.unfinished
    }

    /// Keeps the reservations of those that only a deep pass reaches.
    fn offer_far_back(&mut self) {
        for number in self.queue.progress.deep_reservations.clone() {
            let Some(waiting) = self.queue.waiting.get(&number).cloned() else { continue };
            let blocked = &self.queue.plans.blocked;
            let is_beyond = blocked.len() >= SHORT
                && !self.queue.parked.contains(&number)
                && blocked
                    .iter()
                    .all(|it| QueuePosition::Waiting(number).is_behind(it, waiting.request.priority));
            if is_beyond && matches!(self.offer_to(&waiting, false), Outcome::Blocked) {
                self.queue.plans.blocked.push(waiting);
            }
        }
    }

    /// Offers the next of those that no pass reaches what the reservations leave.
    fn sweep(&mut self) {
        let queue = &mut self.queue;
        for number in
            queue.progress.sweep.step(DEEP, |from| queue.waiting.range(from..).map(|(&number, _)| number))
        {
            if self.queue.parked.contains(&number) {
                continue;
            }
            let Entry { waiting, key, .. } = &self.queue.entries[&number];
            let (waiting, key) = (waiting.clone(), *key);
            if matches!(self.offer_to(&waiting, true), Outcome::Blocked)
                && self.queue.order.recall(&waiting.request.tenant, key)
            {
                self.queue.progress.mark_dirty();
            }
        }
    }

    fn unpark(&mut self, most: usize) {
        let queue = &mut self.queue;
        for number in queue.progress.parked.step(most, |from| queue.parked.range(from..).copied()) {
            if self.could_fit(number) {
                let (queue, entry) = (&mut self.queue.order, &self.queue.entries[&number]);
                queue.insert(&entry.waiting.request.tenant, entry.key, entry.waiting.queued_at);
                self.queue.parked.remove(&number);
            }
        }
    }

    /// Whether the ready, undrained nodes and the pools could serve it if nothing were granted.
    pub(super) fn could_fit(&mut self, number: u64) -> bool {
        let entry = self.queue.entries.get_mut(&number).expect("it waits");
        let request = &entry.waiting.request;
        let fits = entry.could_fit == Some(self.queue.epoch)
            || (self.pools.shortfalls(&request.pools, crate::RejectionKind::Never).is_empty()
                && !self.pools.any_is_drained(&request.pools)
                && placement::could_fit(&self.nodes, &request.need));
        entry.could_fit = fits.then_some(self.queue.epoch);
        fits
    }

    fn offer_to(&mut self, waiting: &Arc<Waiting>, may_borrow: bool) -> Outcome {
        let (number, mut request) = (waiting.id.number(), &waiting.request);
        // Its tenant may have been given a longest walltime since it came.
        let walltime = self.tenants.quota(&request.tenant).and_then(|quota| quota.usual_walltime());
        let timed = walltime
            .filter(|_| request.walltime.is_none())
            .map(|_| ResourceRequest { walltime, ..request.clone() });
        request = timed.as_ref().unwrap_or(request);
        let miss = match self.admit_request(request, QueuePosition::Waiting(number), may_borrow) {
            Ok(Ok(offer)) => match self
                .on_behalf_of(&waiting.actor, |ledger| ledger.grant(request, offer, Some(waiting), false))
            {
                Ok(_) => return Outcome::Granted,
                Err(_) => None,
            },
            Ok(Err(miss)) => Some(miss).filter(|_| self.could_fit(number)),
            Err(Error::TooManyAllocations(_)) => return Outcome::Full,
            // Its holder's node or its evaluator has gone, and may come back.
            Err(_) => None,
        };
        match miss {
            Some(Miss::Room) => Outcome::Blocked,
            Some(Miss::Behind(ahead)) => {
                let first = self.queue.plans.blocked.first();
                if let Some(first) =
                    first.filter(|it| it.id == ahead.id && it.request.tenant != request.tenant)
                {
                    self.queue.order.owe(&first.request.tenant, first.id.number());
                }
                Outcome::Blocked
            }
            Some(Miss::Quota(_)) if self.can_borrow(request) => Outcome::Borrower,
            Some(Miss::Quota(_)) => Outcome::OverQuota,
            None => {
                self.queue.park(number);
                Outcome::Parked
            }
        }
    }
}
