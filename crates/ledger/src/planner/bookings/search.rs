//! The search for a booking's place, or else for the earliest time at which it would have one.
//!
//! It looks at one node after another, and can stop between any two. It does not follow events meanwhile: what it
//! finds is checked again before it is booked.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Name, NameMap, Need};

use super::Others;
use crate::RejectionKind::{Never, NotNow};
use crate::planner::reservations::Processes;
use crate::planner::{Cluster, Planner};
use crate::records::{NodeId, Site};
use crate::schedule::Load;
use crate::{BookedCause, Booking, Node, Rejection};

/// It looks at so many nodes before it asks the placement, which then has some choice.
const CHOICE: usize = 64;
/// Some seconds' work, after which it gives no earliest time.
const MOST_STEPS: u64 = 60_000_000;
/// Whoever is told an earliest time needs a moment to book it, in which preemptible work gets no notice.
const TIME_TO_BOOK: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum BookingDecision {
    Booked(Arc<Booking>),
    /// The call was made before.
    Repeated(Arc<Booking>),
    Rejected(Box<Rejection>),
}

/// A booking that is being placed, over as many turns as it takes.
pub struct BookingSearch {
    pub(crate) booking: Booking,
    /// The start that it is trying.
    from: i64,
    /// Whether it has found no room at the booking's own start, and goes through later ones.
    is_seeking: bool,
    /// The last first.
    unseen: Vec<Site>,
    /// The able nodes that come after those.
    able: Option<fixedbitset::IntoOnes>,
    seen: usize,
    probe_at: usize,
    /// Those with room for a process, as they will be at worst during the span.
    nodes: BTreeMap<NodeId, Node>,
    processes: Processes,
    short_pools: Vec<Name>,
    /// When each node or pool will next have more or less room.
    changes: BinaryHeap<Reverse<(i64, Site)>>,
    pub(crate) cost: u64,
}

/// How a search has ended.
pub(crate) enum Placed {
    At(Box<Booking>),
    Not { earliest_unix_ms: Option<i64> },
}

impl BookingSearch {
    /// One that is to move tries the nodes that it has first.
    pub fn new(booking: Booking) -> Self {
        let mut unseen: Vec<Site> = booking
            .request
            .need
            .demands()
            .flat_map(|(it, _)| it.preferred_nodes.iter().cloned().map(Site::Node))
            .collect();
        unseen.extend(booking.sites());
        let probe_at = if booking.placements.is_empty() { CHOICE } else { unseen.len() };
        let (able, seen, nodes, processes, short_pools, changes, cost) = Default::default();
        let from = booking.start();
        Self {
            booking,
            from,
            is_seeking: false,
            unseen,
            able,
            seen,
            probe_at,
            nodes,
            processes,
            short_pools,
            changes,
            cost,
        }
    }
}

impl Planner<'_> {
    /// Works until the budget has spent `limit`, and gives `None` if that was not enough.
    pub(crate) fn place_booking(
        &self,
        search: &mut BookingSearch,
        unix_ms: i64,
        limit: u64,
    ) -> Option<Placed> {
        let (budget, began) = (&self.schedule.budget, self.schedule.budget.spent());
        search.from = search.from.max(unix_ms);
        let mut placed = None;
        while placed.is_none() && budget.spent() < limit {
            budget.spend(2);
            placed = self.step(search, unix_ms);
        }
        search.cost += budget.spent() - began;
        placed
            .or((search.is_seeking && search.cost > MOST_STEPS)
                .then_some(Placed::Not { earliest_unix_ms: None }))
    }

    fn step(&self, search: &mut BookingSearch, unix_ms: i64) -> Option<Placed> {
        let able = search.able.get_or_insert_with(|| self.able_nodes(&search.booking.request).into_ones());
        let mut usable = able.filter(|&at| self.nodes.index().usable.contains(at));
        let next = search.unseen.pop().or_else(|| {
            usable.next().map(|at| Site::Node(self.nodes[NodeId(at as u32)].record.name().clone()))
        });
        if let Some(site) = &next {
            self.look(search, site, unix_ms);
            search.seen += 1;
            if search.is_seeking || search.seen < search.probe_at || !search.unseen.is_empty() {
                return None;
            }
        }
        if search.short_pools.is_empty() && search.processes.are_enough(&search.booking.request.need) {
            search.probe_at = 2 * search.seen;
            if let Some(booking) = self.probe(search) {
                if search.from > self.start_of(&booking, unix_ms) {
                    return Some(Placed::Not { earliest_unix_ms: Some(search.from) });
                }
                let has_changed = |site: &Site| self.check_booking(&booking, site, unix_ms).0.is_any();
                // Nothing can have changed within its first turn.
                search.unseen.extend(booking.sites().filter(|site| search.cost > 0 && has_changed(site)));
                let is_endless = search.cost > MOST_STEPS;
                return match search.unseen.is_empty() {
                    true => Some(Placed::At(Box::new(booking))),
                    false => is_endless.then_some(Placed::Not { earliest_unix_ms: None }),
                };
            }
        }
        if next.is_some() {
            return None;
        }
        if !search.is_seeking && self.state.booking(&search.booking.name).is_none() {
            let (from, cost) = (search.from, search.cost);
            *search = BookingSearch {
                is_seeking: true,
                from,
                cost,
                ..BookingSearch::new(std::mem::take(&mut search.booking))
            };
            return None;
        }
        let Some(&Reverse((time, _))) = search.changes.peek() else {
            return Some(Placed::Not { earliest_unix_ms: None });
        };
        search.from = search.from.max(time);
        while let Some(Reverse((_, site))) = search
            .changes
            .peek_mut()
            .filter(|it| it.0.0 == time)
            .map(std::collections::binary_heap::PeekMut::pop)
        {
            search.unseen.push(site);
        }
        None
    }

    fn look(&self, search: &mut BookingSearch, site: &Site, unix_ms: i64) {
        let (booking, from) = (&search.booking, &search.from);
        let as_of = if search.is_seeking { self.now + TIME_TO_BOOK } else { self.now };
        let Others { mut timeline, allocations } = self.others(booking, site, as_of);
        allocations.iter().for_each(|(it, end, own)| timeline.count(site, it, own.as_deref(), *end, 1));
        // A later start moves the end with it.
        let length = booking.until_unix_ms.saturating_sub(self.start_of(booking, unix_ms)).max(1);
        let (need, peak) = (&booking.request.need, timeline.peak(*from, from.saturating_add(length)));
        self.schedule.budget.spend(2 * timeline.steps());
        let later = search.is_seeking.then(|| timeline.later_peaks(*from, length)).into_iter().flatten();
        let mut later = later.inspect(|_| self.schedule.budget.spend(12));
        let change = match site {
            Site::Pool(name) => {
                let (pool, wanted) = (self.pools.get(name), Load::of_booking(booking, site).count());
                let is_short = |load: &Load| pool.drained || load.count() + wanted > pool.stock.capacity.0;
                search.short_pools.retain(|it| it != name);
                search.short_pools.extend(is_short(&peak).then(|| name.clone()));
                later.find(|(_, load)| is_short(load) != is_short(&peak))
            }
            Site::Node(name) => {
                let Some(id) = self.nodes.find(name).filter(|id| self.nodes.index().usable.contains(id.at()))
                else {
                    return search.nodes.retain(|_, node| node.record.name() != name);
                };
                let (real, capacity) =
                    (&self.nodes[id], self.capacity_for(booking, &self.nodes[id], unix_ms));
                let room = |load: &Load| {
                    let left = load.taken_from(capacity.clone());
                    need.demands().map(|(demand, most)| left.room_for(demand).min(most)).collect::<Vec<_>>()
                };
                let (room_now, node) =
                    (room(&peak), Node { available: peak.taken_from(capacity.clone()), ..real.clone() });
                search.processes.count(need, id, &node);
                match room_now.iter().any(|&fit| fit > 0) && *need != Need::NoNode {
                    true => search.nodes.insert(id, node),
                    false => search.nodes.remove(&id),
                };
                later.find(|(_, load)| room(load) != room_now)
            }
        };
        search.changes.extend(change.map(|(time, _)| Reverse((time, site.clone()))));
    }

    /// Asks the ordinary placement, of the nodes that it has seen.
    fn probe(&self, search: &BookingSearch) -> Option<Booking> {
        let mut names: Vec<Name> = search.nodes.values().map(|node| node.record.name().clone()).collect();
        names.sort_unstable();
        self.schedule.budget.spend(4 * names.len());
        let (need, mut cluster) =
            (search.booking.request.need.only_on(names.into()), self.cluster().overlaid(&search.nodes));
        cluster.resume_at = search.processes.latest;
        let place = |cluster: &Cluster<'_>| self.place(cluster, &need, &NameMap::default());
        let mut placements = place(&cluster).or_else(|| place(&self.cluster().overlaid(&search.nodes)))?;
        placements.sort_by(|a, b| a.node.cmp(&b.node));
        Some(Booking { placements: placements.into_vec().into(), ..search.booking.clone() })
    }

    /// For a booking that could not be placed.
    pub(crate) fn explain_no_room(&self, booking: &Booking, earliest_unix_ms: Option<i64>) -> Box<Rejection> {
        let never =
            Some(self.explain(&booking.request.need, &booking.request.pools)).filter(|it| it.kind == Never);
        never.map_or_else(
            || self.about_booking(NotNow, booking, BookedCause::NoRoom { earliest_unix_ms }),
            Box::new,
        )
    }
}
