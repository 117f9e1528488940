//! Goes through the queue, and grants what may start.
//!
//! After a change that may matter, a short pass looks at the front. Each tick looks deeper, and sweeps on through the
//! rest, a slice of the budget at a time. So no call pays for the length of the queue or for what its requests cost,
//! and all that fits is granted in the end.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Name, Need};

use crate::commands::expected::could_take;
use crate::planner::Miss;
use crate::schedule::{Blocked, Cause, Cursor, Entry, QueuePosition, Ranking, SLICE, Walk};
use crate::{Change, DequeueReason, Error, Ledger, QueuePolicy, Waiting};

/// Requests that do not fit, after which a short pass stops. Each costs about as much as a grant.
const SHORT: usize = 16;
/// The same for a tick's pass and for its share of the sweep: a millisecond's work each.
const DEEP: usize = 1024;
/// In one pass. The next goes on from there.
const MAX_GRANTS: usize = 1024;
/// The same, of one tenant's requests that it sets aside or parks.
const MAX_SKIPPED: usize = 1024;
/// The same, of requests that wait for a booking.
const BOOKED_AT_ONCE: usize = 64;
/// Shares and ages change the order without any event.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// Between the slices of a sweep through costly requests, which so gets about a tenth of the time.
const SWEEP_REST: Duration = Duration::from_millis(5);

enum Outcome {
    Granted,
    /// It is next for what it lacks.
    Blocked(Cause),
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
            if let Some(newcomer) = self.expected.newcomer.take() {
                self.welcome(&newcomer);
            }
            self.pass(SHORT, usize::MAX);
        }
    }

    /// Offers a machine that an autoscaler has started to the work with the least choice, as the plan did. Or else work that
    /// could run anywhere would fill the one that was started for its GPUs.
    #[cold]
    fn welcome(&mut self, newcomer: &Name) {
        let Some(id) = self.state.nodes().find(newcomer) else { return };
        let requests = self.state.waitlist().waiting.values().take(DEEP).map(|it| &it.request);
        let fitting = requests.filter(|it| could_take(&self.state.nodes()[id].available, it));
        let choices = BTreeSet::from_iter(fitting.map(|it| self.expected.choice(it)));
        self.unpark(DEEP);
        for &choice in choices.iter().rev().skip(1).rev() {
            self.pass(SHORT, choice);
        }
    }

    /// How soon [`tick_queue`](Self::tick_queue) should be called again, if it has work left.
    pub fn queue_rest(&self) -> Option<Duration> {
        let progress = Some(&self.schedule.progress).filter(|_| !self.state.waitlist().is_empty())?;
        (progress.unfinished || progress.is_planning)
            .then_some(Duration::ZERO)
            .or(progress.is_sweeping.then_some(SWEEP_REST))
    }

    pub(super) fn review(&mut self) {
        if self.state.waitlist().is_empty() {
            return;
        }
        let progress = &mut self.schedule.progress;
        if self.state.now() >= progress.reviewed_at + REVIEW_EVERY {
            (progress.reviewed_at, progress.unreviewed) = (self.state.now(), true);
            self.schedule.order.review();
            // Any ending may leave them more of a quota, or of what is not booked.
            self.schedule.to_serve.extend(self.schedule.booked.keys().cloned());
        }
        let progress = &mut self.schedule.progress;
        let was_planning = std::mem::take(&mut progress.is_planning);
        progress.is_sweeping = false;
        self.schedule.budget.refill();
        if progress.unreviewed || progress.parked.next.is_some() || progress.parked.again {
            if self.pass(DEEP, usize::MAX) && !self.schedule.progress.is_sweeping {
                self.schedule.progress.sweep = Cursor::default();
            }
            self.schedule.progress.unreviewed =
                self.schedule.progress.dirty || self.schedule.progress.is_sweeping;
        } else if was_planning {
            self.schedule.plans.withdraw();
            self.reserve();
        }
        self.schedule.budget.refill();
        // Under `fifo`, nothing behind a blocked request can start.
        let is_shut =
            self.settings.queue_policy == QueuePolicy::Fifo && !self.schedule.plans.blocked.is_empty();
        if !is_shut || self.schedule.order.has_any_aside() {
            self.sweep();
        }
        self.schedule.budget.refill();
    }

    pub(super) fn walk(&mut self) -> Walk {
        self.schedule.order.walk(&Ranking {
            state: &self.state,
            settings: &self.settings,
            habits: &self.schedule.habits,
        })
    }

    /// Says whether it saw every request that is not parked. It passes over those that more expected machines could take
    /// than `most_choice`.
    fn pass(&mut self, depth: usize, most_choice: usize) -> bool {
        self.unpark(depth);
        self.schedule.plans.start_over(depth > SHORT);
        (self.schedule.progress.cut_at, self.schedule.progress.unfinished) = (None, false);
        self.serve_bookings();
        // The blocked requests that it meets a second time.
        let (mut is_cut, mut walked_again) = (false, Vec::new());
        let (mut walk, mut borrowers, mut passed_over) = (self.walk(), Vec::new(), 0);
        let (mut grants, mut is_whole) = (0, !self.schedule.order.has_any_aside());
        let is_strict = self.settings.queue_policy == QueuePolicy::Fifo;
        while let Some(mut rank) = walk.next(&self.schedule.order) {
            if walked_again.contains(&rank.key.number) {
                walk.go_on(&self.schedule.order, rank, true);
                continue;
            }
            let (blocked, is_spent) = (self.schedule.plans.blocked.len(), self.schedule.budget.left() == 0);
            if blocked >= if is_spent { SHORT } else { depth } {
                is_whole = false;
                break;
            }
            let waiting = self.schedule.entries[&rank.key.number].waiting.clone();
            if most_choice < usize::MAX && self.expected.choice(&waiting.request) > most_choice {
                passed_over += 1;
                if passed_over > DEEP {
                    break;
                }
                walk.go_on(&self.schedule.order, rank, false);
                continue;
            }
            let is_put_off = is_spent && is_costly(&waiting);
            if grants >= MAX_GRANTS || (is_put_off && grants > 0) {
                self.schedule.progress.cut_at = Some(rank.key.number);
                self.schedule.progress.pass_again();
                break;
            }
            is_cut |= is_put_off;
            let outcome =
                if is_put_off { Outcome::Blocked(Cause::Room) } else { self.offer_to(&waiting, false) };
            let has_had_turn = matches!(outcome, Outcome::Granted | Outcome::Blocked(_));
            match outcome {
                // A grant changes the order. Far into the queue, that can wait for the next pass.
                Outcome::Granted if blocked < SHORT => {
                    (grants, walk) = (grants + 1, self.walk());
                    walked_again =
                        self.schedule.plans.blocked.iter().map(|it| it.waiting.id.number()).collect();
                    borrowers.clear();
                    continue;
                }
                Outcome::Granted => grants += 1,
                // One look behind the first shows whether another tenant is held back for it.
                Outcome::Blocked(_) if is_strict && !self.schedule.plans.blocked.is_empty() => {
                    is_whole = false;
                    break;
                }
                Outcome::Blocked(cause) => {
                    self.block(waiting, cause);
                    if is_strict || cause == Cause::Quota {
                        // It blocks nobody if it can have no reservation.
                        self.reserve();
                    }
                }
                Outcome::Full => break,
                outcome @ (Outcome::OverQuota | Outcome::Borrower | Outcome::Parked) => {
                    self.schedule.order.set_aside(&rank.tenant, rank.key);
                    if matches!(outcome, Outcome::Borrower) {
                        // Anyone's release may leave it something.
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
            walk.go_on(&self.schedule.order, rank, has_had_turn);
        }
        self.schedule.progress.has_borrowers = !borrowers.is_empty();
        if self.schedule.progress.cut_at.is_none() {
            if depth == SHORT && !is_strict {
                self.offer_far_back();
            }
            for waiting in borrowers.iter().take(depth) {
                if self.schedule.entries.contains_key(&waiting.id.number())
                    && (self.schedule.budget.left() > 0 || !is_costly(waiting))
                    && matches!(self.offer_to(waiting, true), Outcome::Granted)
                {
                    self.schedule.progress.pass_again();
                }
            }
        }
        if depth > SHORT {
            // Those that had to do without get their turn.
            self.schedule.budget.refill();
            if self.schedule.progress.is_planning {
                self.schedule.progress.is_planning = false;
                self.schedule.plans.withdraw();
            }
            self.reserve();
            self.schedule.progress.deep_reservations = self.schedule.plans.keep_front(SHORT);
        } else if !self.state.waitlist().preemptible.is_empty() {
            self.reserve();
        }
        self.schedule.progress.dirty = self.schedule.progress.unfinished;
        is_whole && !is_cut && !self.schedule.progress.unfinished
    }

    /// The requests that wait for a booking go before all others, and each booking's by priority and arrival.
    fn serve_bookings(&mut self) {
        let mut looks = 0;
        while let Some(name) = self.schedule.to_serve.pop_first() {
            let line = self.schedule.booked.get(&name).into_iter().flatten().map(|&(_, number)| number);
            let line: Vec<_> = match self.booking(&name) {
                // After a pause or a step of the clock, it may be over before a tick has ended it.
                Some(it) if it.started_at.is_none() || it.until_unix_ms <= self.unix_ms => continue,
                _ => line.take(BOOKED_AT_ONCE).collect(),
            };
            let (mut blocked, has_more) = (0, line.len() == BOOKED_AT_ONCE);
            for number in line {
                let waiting = self.schedule.entries[&number].waiting.clone();
                looks += 1;
                if self.booking(&name).is_none() {
                    self.emit(Change::Dequeued(DequeueReason::BookingEnded, waiting));
                } else if !matches!(self.offer_to(&waiting, false), Outcome::Granted) {
                    blocked += 1;
                }
                if blocked == SHORT {
                    break;
                }
            }
            if has_more && blocked < SHORT {
                self.schedule.serve(&name);
            }
            if looks >= BOOKED_AT_ONCE && !self.schedule.to_serve.is_empty() {
                return self.schedule.progress.pass_again();
            }
        }
    }

    fn block(&mut self, waiting: Arc<Waiting>, cause: Cause) {
        let (number, epoch) = (waiting.id.number(), self.schedule.epoch);
        let able = match &self.schedule.entries[&number].able {
            // Without the budget, one that is a little old must do.
            Some((its, able)) if *its == epoch || self.schedule.budget.left() == 0 => able.clone(),
            _ => {
                let able = Arc::new(self.planner().able_nodes(&waiting.request));
                self.schedule
                    .entries
                    .entry(number)
                    .and_modify(|entry| entry.able = Some((epoch, able.clone())));
                able
            }
        };
        self.schedule.plans.blocked.push(Blocked { waiting, able, cause });
    }

    /// Keeps the reservations of those that only a deep pass reaches.
    fn offer_far_back(&mut self) {
        for number in self.schedule.progress.deep_reservations.clone() {
            let Some(waiting) = self.state.waitlist().waiting.get(&number).cloned() else { continue };
            let blocked = &self.schedule.plans.blocked;
            let is_beyond = blocked.len() >= SHORT
                && !self.schedule.parked.contains(&number)
                && blocked.iter().all(|it| {
                    QueuePosition::Waiting(number).is_behind(&it.waiting, waiting.request.priority)
                });
            if is_beyond && self.schedule.budget.left() == 0 && is_costly(&waiting) {
                self.block(waiting, Cause::Room);
            } else if is_beyond && let Outcome::Blocked(cause) = self.offer_to(&waiting, false) {
                self.block(waiting, cause);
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
            if self.schedule.budget.left() == 0 {
                self.schedule.progress.sweep.next = Some(number);
                break;
            }
            if self.schedule.parked.contains(&number) {
                continue;
            }
            let Entry { waiting, key, .. } = &self.schedule.entries[&number];
            let (waiting, key) = (waiting.clone(), *key);
            if matches!(self.offer_to(&waiting, true), Outcome::Blocked(_))
                && self.schedule.order.recall(&waiting.request.tenant, key)
            {
                self.schedule.progress.mark_dirty();
            }
        }
        let Cursor { next, again } = self.schedule.progress.sweep;
        self.schedule.progress.is_sweeping |= self.schedule.budget.left() == 0 && (next.is_some() || again);
    }

    fn unpark(&mut self, most: usize) {
        let queue = &mut self.schedule;
        for number in queue.progress.parked.step(most, |from| queue.parked.range(from..).copied()) {
            if self.schedule.budget.left() == 0 {
                self.schedule.progress.parked.next = Some(number);
                break;
            }
            if self.could_fit(number) {
                let (queue, entry) = (&mut self.schedule.order, &self.schedule.entries[&number]);
                queue.insert(&entry.waiting, entry.key);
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

    /// After a search in vain for its tenant's victims, it tries again if anything has happened, and there is time to spare.
    fn is_hopeful(&self, number: u64) -> bool {
        let failed_at = self.schedule.entries[&number].no_victims_at;
        failed_at.is_none_or(|seq| seq != self.seq() && self.schedule.budget.left() > SLICE / 2)
    }

    fn offer_to(&mut self, waiting: &Arc<Waiting>, may_borrow: bool) -> Outcome {
        let (number, mut request) = (waiting.id.number(), &waiting.request);
        // Its tenant may have been given a longest walltime since it came.
        let quota = self.state.tenants().quota(&request.tenant);
        let timed = quota.and_then(|quota| quota.walltime_to_add(request)).map(|walltime| {
            let mut timed = request.clone();
            timed.terms_mut().walltime = Some(walltime);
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
            Some(Miss::Room | Miss::Searched(_) | Miss::Explained(_) | Miss::Unplanned) => {
                Outcome::Blocked(Cause::Room)
            }
            Some(Miss::Behind(ahead)) => {
                let first = self.schedule.plans.blocked.first().map(|it| &it.waiting);
                if let Some(first) =
                    first.filter(|it| it.id == ahead.id && it.request.tenant != request.tenant)
                {
                    self.schedule.order.owe(&first.request.tenant, first.id.number());
                }
                Outcome::Blocked(Cause::Behind)
            }
            Some(Miss::Quota(excesses, _))
                if self.is_hopeful(number) && self.planner().may_preempt_for_quota(request, &excesses) =>
            {
                Outcome::Blocked(Cause::Quota)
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

/// Whether trying it takes a search.
fn is_costly(waiting: &Waiting) -> bool {
    matches!(waiting.request.need, Need::Parts(_)) || !waiting.request.rules.is_empty()
}
