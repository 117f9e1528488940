//! Finds when and where a blocked request will fit, as allocations end by themselves.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::task::Poll;

use allotment_resources::ResourceAllocated;

use super::sweep::{Found, Sweep};
use crate::Time;
use crate::planner::Planner;
use crate::records::NodeId;

/// Of the allocations in pools or on a node, which may be many, so many are listed in one step.
const LISTED_AT_ONCE: usize = 256;

/// When, whether that is only a guess, and the number. Of those with no end, the young are the likeliest to end soon.
type Ending = (Time, bool, Reverse<u64>);

/// It looks at nodes until it has `width` of their allocations, and at more only if those will not do. In a larger
/// cluster, the start is thus one that can be kept, and perhaps not the earliest.
pub(super) struct Endings {
    pub sweep: Sweep,
    width: usize,
    /// They are always among those looked at, so that a start never moves back. Sorted.
    first: Vec<NodeId>,
    stuck_up_to: u64,
    horizon: Time,
    /// When the next walltime comes within the horizon.
    pub review_at: Time,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// How far it has come in `first`, in the able nodes and in the allocations of pools.
    next_first: usize,
    next_node: usize,
    next_pooled: u64,
    gathered: usize,
    unread: Vec<u64>,
    /// The node whose allocations it is listing, and the number from which it goes on.
    listing: Option<(NodeId, u64)>,
    is_gathered: bool,
    is_whole: bool,
    ahead: BinaryHeap<Reverse<Ending>>,
    /// That of the last one that was taken off.
    reached: Option<(Time, bool)>,
    /// When there first were enough nodes, and whether there have been enough pools.
    nodes_at: Option<Time>,
    had_pools: bool,
    /// Those without a walltime that were taken off. Counting on them would give away what others of them free.
    guessed: Vec<u64>,
    fit: Option<Vec<ResourceAllocated>>,
}

impl Endings {
    pub fn new(
        planner: &Planner<'_>,
        sweep: Sweep,
        width: usize,
        mut first: Vec<NodeId>,
        stuck_up_to: u64,
    ) -> Self {
        first.sort_unstable();
        let (horizon, review_at) = (planner.horizon(planner.now), Time(u64::MAX));
        Self { sweep, width, first, stuck_up_to, horizon, review_at, progress: Progress::default() }
    }

    /// A small piece of the work.
    pub fn step(&mut self, planner: &Planner<'_>) -> Poll<Option<Found>> {
        if !self.progress.is_gathered {
            self.gather(planner);
        } else if self.progress.fit.is_none() {
            return self.go_on(planner);
        } else if let Some(number) = self.progress.guessed.pop() {
            planner
                .allocations
                .get(number)
                .filter(|_| self.sweep.then.is_gone(number))
                .inspect(|it| self.sweep.then.put_back(planner.nodes, it));
        } else {
            let (time, is_guess) = self.progress.reached.unwrap_or((planner.now, false));
            let placements = self.progress.fit.take().unwrap_or_default();
            return Poll::Ready(Some(self.sweep.found(planner, placements, (!is_guess).then_some(time))));
        }
        Poll::Pending
    }

    fn gather(&mut self, planner: &Planner<'_>) {
        let Self { sweep, progress, .. } = self;
        if let Some(number) = progress.unread.pop() {
            let Some(allocation) = planner.allocations.get(number) else { return };
            let ending = match planner.ends_by(&allocation) {
                Some(end) => (end.max(planner.now), false),
                None if number <= self.stuck_up_to => return,
                None => (self.horizon, true),
            };
            if ending.0 > self.horizon {
                self.review_at = self.review_at.min(planner.now + self.horizon.until(ending.0));
            }
            return progress.ahead.push(Reverse((ending.0, ending.1, Reverse(number))));
        }
        if let Some((id, from)) = progress.listing {
            progress.unread = planner.nodes.some_holders(id, from, LISTED_AT_ONCE);
            progress.listing = progress.unread.get(LISTED_AT_ONCE - 1).map(|last| (id, last + 1));
            return;
        }
        let first = self.first.get(progress.next_first).copied().inspect(|_| progress.next_first += 1);
        let next = || {
            let is_new = |&at: &usize| {
                sweep.able.contains(at) && self.first.binary_search(&NodeId(at as u32)).is_err()
            };
            let next = (progress.next_node..sweep.able.len()).find(is_new);
            progress.is_whole = next.is_none();
            progress.next_node = next.unwrap_or(sweep.able.len());
            next.filter(|_| progress.gathered < self.width)
                .inspect(|_| progress.next_node += 1)
                .map(|at| NodeId(at as u32))
        };
        if let Some(id) = first.or_else(next) {
            if planner.nodes.index().usable.contains(id.at()) {
                let count = planner.nodes[id].allocations;
                progress.listing = (count > 0).then_some((id, 0));
                progress.gathered += if first.is_some() { 0 } else { count.max(1) };
                sweep.count(planner, id);
            }
            return;
        }
        let pools = &sweep.request().pools;
        let pooled = planner.waitlist.pooled.range(progress.next_pooled..).take_while(|_| !pools.is_empty());
        progress.is_gathered = true;
        for &number in pooled.take(LISTED_AT_ONCE) {
            planner.schedule.budget.spend(4);
            (progress.next_pooled, progress.is_gathered) = (number + 1, false);
            let theirs = &planner.allocations.live(number).details.pools;
            progress
                .unread
                .extend(theirs.iter().any(|(pool, _)| pools.get(pool).is_some()).then_some(number));
        }
    }

    fn go_on(&mut self, planner: &Planner<'_>) -> Poll<Option<Found>> {
        let Self { sweep, progress, .. } = self;
        let (time, is_guess) = progress.reached.unwrap_or((planner.now, false));
        let next = progress.ahead.peek().map(|&Reverse(ending)| ending);
        // Those that end at the same time go together.
        if is_guess || next.is_none_or(|(end, is_guess, _)| is_guess || end > time) {
            let claim = planner.claim_from(time, sweep.request(), sweep.request().priority);
            sweep.allow_for(planner, |plan| plan.binds(claim));
            sweep.starts_at = if is_guess { planner.now } else { time };
            progress.nodes_at = progress.nodes_at.or(sweep.has_nodes().then_some(time));
            let gets_pools = !progress.had_pools && sweep.has_pools(planner);
            progress.had_pools |= gets_pools;
            // Nodes would stand idle for a request that could not use them yet.
            let waits_for_pools = gets_pools && (is_guess || progress.nodes_at.is_some_and(|at| at < time));
            progress.fit =
                if waits_for_pools { Some(Vec::new()) } else { sweep.probe(planner, next.is_none()) };
            if progress.fit.is_some() {
                return Poll::Pending;
            }
        }
        let Some(Reverse((end, is_guess, Reverse(number)))) = progress.ahead.pop() else {
            if progress.is_whole {
                return Poll::Ready(None);
            }
            (*sweep, *progress) = (Sweep::new(&sweep.waiting, &sweep.able), Progress::default());
            self.width *= 4;
            return Poll::Pending;
        };
        progress.reached = Some((end, is_guess));
        // One on several nodes comes several times.
        if let Some(allocation) = planner.allocations.get(number).filter(|_| !sweep.then.is_gone(number)) {
            sweep.take_off(planner, &allocation);
            progress.guessed.extend(is_guess.then_some(number));
        }
        Poll::Pending
    }
}
