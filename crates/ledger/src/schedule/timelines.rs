//! The timelines of the nodes and pools that have bookings, and when each booking next needs a look.
//!
//! A timeline is built when it is first asked for, and then follows grants and endings. Anything else drops it.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{Name, Terms};
use elsa::FrozenMap;
use foldhash::HashMap;
use itertools::Itertools;

use super::{Budget, Load, Timeline};
use crate::records::{NodeId, Site};
use crate::state::State;
use crate::{Allocation, Booking, Node, Time};

/// The two clocks may drift this far apart before every timeline is dropped.
const DRIFT_MS: i64 = 100;
/// A tick may end an allocation this much late.
const LATE_MS: i64 = 100;
/// Between the moment at which a revocation is due and the review that makes it.
const REVIEW_DELAY: Duration = Duration::from_secs(1);

/// The bookings of one node or pool.
#[derive(Default)]
pub(crate) struct Booked {
    /// By their starts.
    pub bookings: Vec<Arc<Booking>>,
    /// The longest that it would take to preempt one of its allocations.
    pub longest_lead: Duration,
    /// With the time as of which it counts on preemption.
    timeline: OnceCell<(Time, Timeline)>,
    /// What has been worked out from the timeline since it last changed.
    pub(super) views: FrozenMap<super::window::ViewKey, Box<Node>, foldhash::fast::RandomState>,
}

impl Booked {
    fn forget(&mut self) {
        (self.timeline, self.views) = Default::default();
    }

    /// That out of which the allocation was granted, if it is here.
    pub fn booking_of(&self, allocation: &Allocation) -> Option<&Booking> {
        let started =
            self.bookings.iter().take_while(|it| it.started_at.is_some() && !allocation.booking.is_empty());
        started.map(|it| &**it).find(|it| it.has_member(allocation))
    }
}

/// Turns ledger time into wall-clock time.
#[derive(Clone, Copy, Default)]
pub(crate) struct WallClock {
    offset_ms: i64,
}

impl WallClock {
    /// By when something that ends then is surely gone. It is a whole second, which people can type.
    pub fn gone_by(self, end: Time) -> i64 {
        self.unix_ms(end).saturating_add(DRIFT_MS + LATE_MS + 999).div_euclid(1000).saturating_mul(1000)
    }

    /// The last time for which [`gone_by`](Self::gone_by) is no later than this.
    pub fn last_end_before(self, unix_ms: i64) -> Time {
        let second = unix_ms.div_euclid(1000).saturating_mul(1000);
        self.ledger_time(second.saturating_sub(DRIFT_MS + LATE_MS))
    }

    pub fn unix_ms(self, time: Time) -> i64 {
        i64::try_from(time.0).unwrap_or(i64::MAX).saturating_add(self.offset_ms)
    }

    pub fn ledger_time(self, unix_ms: i64) -> Time {
        Time(unix_ms.saturating_sub(self.offset_ms).max(0) as u64)
    }

    /// By when work on these terms is gone, which `began` then. If it can be preempted, that happens at `revoked`.
    pub fn end_of(self, terms: &Terms, notice: Duration, began: Time, revoked: Option<Time>) -> i64 {
        let by_walltime = terms.walltime.map(|walltime| began + walltime + notice);
        let by_preemption = revoked.map(|revoked| revoked.max(began) + lead(terms, notice));
        by_walltime.into_iter().chain(by_preemption).min().map_or(i64::MAX, |end| self.gone_by(end))
    }

    /// The same for an allocation. It goes by nothing that changes without an event.
    pub fn end_of_allocation(self, it: &Allocation, as_of: Time) -> i64 {
        self.end_of(it, it.notice(), it.granted_at, it.may_be_preempted().then_some(as_of))
    }
}

/// How long before a booking's start work on these terms must be revoked.
pub(crate) fn lead(terms: &Terms, notice: Duration) -> Duration {
    terms.ttl.unwrap_or_default() + notice + REVIEW_DELAY
}

/// The live allocations that hold some of a node or a pool.
pub(crate) fn allocations_at(state: &State, site: &Site, budget: &Budget) -> Vec<Arc<Allocation>> {
    let numbers = match site {
        Site::Node(name) => state.nodes().find(name).map(|id| state.nodes().holders(id)).unwrap_or_default(),
        Site::Pool(_) => state.waitlist().pooled.iter().copied().collect(),
    };
    let all = numbers.into_iter().map(|number| state.allocations().live(number));
    all.inspect(|it| budget.spend(8 + it.placements.len() / 8))
        .filter(|it| match site {
            Site::Node(name) => it.all_placements().any(|placement| placement.node == *name),
            Site::Pool(name) => it.details.pools.get(name).is_some(),
        })
        .collect()
}

/// Each once.
pub(crate) fn sites_of(allocation: &Allocation) -> impl Iterator<Item = Site> {
    let nodes = allocation.all_placements().map(|it| &it.node).sorted_unstable().dedup();
    nodes.cloned().map(Site::Node).chain(allocation.details.pools.iter().map(|it| Site::Pool(it.0.clone())))
}

#[derive(Default)]
pub(crate) struct Timelines {
    sites: HashMap<Site, Booked>,
    /// By node: the first start of any booking, and of one that takes it whole. A search reads these for many nodes.
    firsts: Vec<[i64; 2]>,
    /// All bookings by their starts, and by their ends.
    starts: BTreeSet<(i64, Name)>,
    ends: BTreeSet<(i64, Name)>,
    reviews: BTreeSet<(i64, Name)>,
    review_at: HashMap<Name, i64>,
    pub clock: WallClock,
}

impl Timelines {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn at(&self, site: &Site) -> Option<&Booked> {
        self.sites.get(site)
    }

    pub fn bookings_at(&self, site: &Site) -> &[Arc<Booking>] {
        self.at(site).map_or(&[], |booked| &booked.bookings)
    }

    #[inline]
    pub(super) fn firsts(&self, id: NodeId) -> [i64; 2] {
        self.firsts.get(id.at()).copied().unwrap_or([i64::MAX; 2])
    }

    /// The last start before this time.
    pub fn start_before(&self, time: i64) -> Option<i64> {
        self.starts.range(..(time, Name::default())).next_back().map(|it| it.0)
    }

    /// The first booking that has yet to start, and the first to end.
    pub fn next_start(&self) -> Option<&(i64, Name)> {
        self.starts.range((i64::MIN + 1, Name::default())..).next()
    }

    pub fn next_end(&self) -> Option<&(i64, Name)> {
        self.ends.first()
    }

    pub(super) fn timeline<'a>(
        &self,
        site: &Site,
        booked: &'a Booked,
        state: &State,
        budget: &Budget,
    ) -> &'a Timeline {
        &booked.timeline.get_or_init(|| (state.now(), self.build(site, booked, state, state.now(), budget))).1
    }

    fn build(&self, site: &Site, booked: &Booked, state: &State, as_of: Time, budget: &Budget) -> Timeline {
        let mut timeline = Timeline::new(site, booked.bookings.iter());
        for it in allocations_at(state, site, budget) {
            let end = timeline.rounded(self.clock.end_of_allocation(&it, as_of));
            timeline.count(site, &it, booked.booking_of(&it), end, 1);
        }
        timeline
    }

    /// Says whether the wall clock has stepped, or run on while the ledger's stood still.
    #[inline]
    pub fn set_clock(&mut self, now: Time, unix_ms: i64) -> bool {
        let offset_ms = unix_ms.saturating_sub(now.0 as i64);
        let has_stepped = offset_ms.abs_diff(self.clock.offset_ms) > DRIFT_MS as u64;
        if has_stepped {
            self.clock = WallClock { offset_ms };
            self.sites.values_mut().for_each(Booked::forget);
            self.review_at = self.ends.iter().map(|(_, name)| (name.clone(), i64::MIN)).collect();
            self.reviews = self.ends.iter().map(|(_, name)| (i64::MIN, name.clone())).collect();
        }
        has_stepped && !self.is_empty()
    }

    pub fn insert(&mut self, state: &State, booking: &Arc<Booking>) {
        self.starts.insert((booking.start(), booking.name.clone()));
        self.ends.insert((booking.until_unix_ms, booking.name.clone()));
        for site in booking.sites() {
            let bookings = &mut self.sites.entry(site.clone()).or_default().bookings;
            bookings.insert(bookings.partition_point(|it| it.start() <= booking.start()), booking.clone());
            self.refresh(state, &site);
        }
        self.review_by(&booking.name, i64::MIN);
    }

    pub fn remove(&mut self, state: &State, booking: &Booking) {
        self.starts.remove(&(booking.start(), booking.name.clone()));
        self.ends.remove(&(booking.until_unix_ms, booking.name.clone()));
        for site in booking.sites() {
            self.sites.entry(site.clone()).or_default().bookings.retain(|it| it.name != booking.name);
            self.refresh(state, &site);
        }
        if self.is_empty() {
            // Nodes may come and go unseen from now on.
            self.firsts.clear();
        }
        self.review_at.remove(&booking.name).map(|at| self.reviews.remove(&(at, booking.name.clone())));
    }

    fn refresh(&mut self, state: &State, site: &Site) {
        self.forget(site);
        if self.bookings_at(site).is_empty() {
            self.sites.remove(site);
        }
        if let Site::Node(name) = site
            && let Some(id) = state.nodes().find(name)
        {
            self.set_firsts(id, site);
        }
    }

    fn set_firsts(&mut self, id: NodeId, site: &Site) {
        let bookings = self.bookings_at(site);
        let whole = bookings.iter().find(|it| Load::of_booking(it, site).is_whole());
        let firsts = [bookings.first(), whole].map(|it| it.map_or(i64::MAX, |it| it.start()));
        self.firsts.resize(self.firsts.len().max(id.at() + 1), [i64::MAX; 2]);
        self.firsts[id.at()] = firsts;
    }

    pub fn forget(&mut self, site: &Site) {
        self.sites.get_mut(site).into_iter().for_each(Booked::forget);
    }

    /// A node has joined, changed or gone; or a pool, which has no `id`.
    pub fn follow_site(&mut self, site: &Site, id: Option<NodeId>) {
        id.into_iter().for_each(|id| self.set_firsts(id, site));
        self.forget(site);
        self.review_all_at(site);
    }

    /// With 1 for a grant, and -1 for an ending.
    pub fn follow(&mut self, allocation: &Allocation, times: i128) {
        for site in sites_of(allocation) {
            let Some(booked) = self.sites.get_mut(&site) else { continue };
            if let Some((as_of, mut timeline)) = booked.timeline.take() {
                let end = timeline.rounded(self.clock.end_of_allocation(allocation, as_of));
                timeline.count(&site, allocation, booked.booking_of(allocation), end, times);
                booked.timeline = (as_of, timeline).into();
            }
            booked.views.as_mut().clear();
            let lead = lead(allocation, allocation.notice());
            if allocation.may_be_preempted() && times > 0 && lead > booked.longest_lead {
                booked.longest_lead = lead;
                self.review_all_at(&site);
            }
        }
    }

    pub fn set_longest_lead(&mut self, site: &Site, lead: Duration) {
        self.sites.get_mut(site).into_iter().for_each(|booked| booked.longest_lead = lead);
    }

    fn review_all_at(&mut self, site: &Site) {
        let names: Vec<_> = self.bookings_at(site).iter().map(|it| it.name.clone()).collect();
        names.iter().for_each(|name| self.review_by(name, i64::MIN));
    }

    /// Unless it is due sooner.
    pub fn review_by(&mut self, name: &Name, unix_ms: i64) {
        let at = self.review_at.entry(name.clone()).or_insert(i64::MAX);
        if unix_ms < *at {
            self.reviews.remove(&(std::mem::replace(at, unix_ms), name.clone()));
            self.reviews.insert((unix_ms, name.clone()));
        }
    }

    pub fn next_review(&self) -> Option<i64> {
        self.reviews.first().map(|it| it.0)
    }

    pub fn take_review(&mut self, unix_ms: i64) -> Option<Name> {
        self.next_review().filter(|&at| at <= unix_ms)?;
        self.reviews.pop_first().map(|(_, name)| name).inspect(|name| _ = self.review_at.remove(name))
    }

    pub fn cross_check(&self, state: &State) {
        let mut fresh = Self::default();
        state.bookings().for_each(|booking| fresh.insert(state, booking));
        assert_eq!(
            (&self.starts, &self.ends, self.sites.len()),
            (&fresh.starts, &fresh.ends, fresh.sites.len())
        );
        assert!(state.nodes().iter().all(|(id, _)| self.firsts(id) == fresh.firsts(id)), "the first starts");
        for (site, booked) in &self.sites {
            if let Some((as_of, timeline)) = booked.timeline.get() {
                assert_eq!(
                    *timeline,
                    self.build(site, &fresh.sites[site], state, *as_of, &Budget::default())
                );
            }
        }
    }
}
