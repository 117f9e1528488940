//! What is stored, and the indexes over it.
//!
//! Other modules get its parts only to read. [`State::apply`] is the one way to change them, live and in replay.

mod allocations;
mod holders;
pub(crate) mod index;
mod jobs;
mod keys;
mod lineage;
mod nodes;
mod pools;
mod prefetch;
mod profiled;
mod snapshot;
mod table;
mod tenants;
mod view;
mod waitlist;

use std::sync::Arc;

pub(crate) use allocations::Allocations;
use allotment_resources::Name;
use jobs::Environments;
pub use jobs::Jobs;
pub use keys::RETRY_WINDOW;
pub(crate) use keys::{KeyUse, Keys, Known, RecentBatch};
use lineage::Lineage;
pub(crate) use lineage::Restore;
pub(crate) use nodes::Nodes;
pub use pools::Pool;
pub(crate) use pools::Pools;
pub use prefetch::prefetch;
use profiled::EndedProfiled;
pub(crate) use snapshot::Record;
pub(crate) use table::Table;
pub(crate) use tenants::{Account, RETIRED, Tenants};
pub use tenants::{DAY_MS, KEEP_DAYS, RETIRED_TENANTS, Standing, Totals, UNKNOWN_USER};
pub use view::{AmountSums, Summary, View};
pub(crate) use waitlist::{Candidate, Pace, Waitlist};

use crate::records::{Accounting, NodeId};
use crate::{
    Allocation, AllocationChange, AllocationId, Booking, BookingChange, Change, EndReason, Event, Node,
    NodeChange, ReplayError, Settings, Time,
};

pub struct State {
    id: u64,
    seq: u64,
    now: Time,
    /// The number of the last grant.
    granted: u64,
    lineage: Lineage,
    mass_silence: bool,
    allocations: Allocations,
    ended_profiled: EndedProfiled,
    keys: Keys,
    nodes: Nodes,
    pools: Pools,
    waitlist: Waitlist,
    tenants: Tenants,
    bookings: imbl::OrdMap<Name, Arc<Booking>>,
    jobs: Jobs,
    environments: Box<Environments>,
}

/// An event as a replay needs it. Of an ending, that is not the allocation, which the state has.
pub(crate) enum ReplayEntry {
    Whole(Event),
    Ending { seq: u64, time: Time, unix_ms: i64, id: AllocationId, reason: EndReason },
}

impl ReplayEntry {
    pub fn seq(&self) -> u64 {
        let (Self::Whole(Event { seq, .. }) | Self::Ending { seq, .. }) = self;
        *seq
    }
}

impl State {
    pub(crate) fn new(id: u64, settings: &Settings) -> Self {
        Self {
            id,
            seq: 0,
            now: Time(0),
            granted: 0,
            lineage: Lineage::default(),
            mass_silence: false,
            allocations: Allocations::default(),
            ended_profiled: EndedProfiled::new(settings.keep_reports),
            keys: Keys::new(settings.keep_keys),
            nodes: Nodes::default(),
            pools: Pools::default(),
            waitlist: Waitlist::default(),
            tenants: Tenants::new(settings.share_half_life),
            bookings: imbl::OrdMap::new(),
            jobs: Jobs::default(),
            environments: Box::default(),
        }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// The number of the last event.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.find(name).map(|id| &self.nodes[id])
    }

    /// The nodes whose agent runs in that boot of a machine.
    pub fn nodes_in_boot(&self, boot_id: &Name) -> impl Iterator<Item = &Node> {
        self.nodes.index().in_boot(boot_id).into_owned().into_ones().map(|at| &self.nodes[NodeId(at as u32)])
    }

    /// The allocation, while it is live.
    pub fn allocation(&self, id: AllocationId) -> Option<Arc<Allocation>> {
        self.allocations.get(id.number).filter(|allocation| allocation.id == id)
    }

    /// The live allocations that have a placement on a node, oldest first.
    pub fn allocations_on(&self, node: &str) -> Vec<Arc<Allocation>> {
        let holders = self.nodes.find(node).into_iter().flat_map(|id| self.nodes.holders(id));
        holders.map(|number| self.allocations.live(number)).filter(|it| it.is_placed_on(node)).collect()
    }

    /// The numbers of the allocations that have anything on these nodes, in order. `None` if there are no nodes, or if
    /// finding them would hold other calls up.
    pub fn few_on(&self, nodes: &[Name]) -> Option<Vec<u64>> {
        const FEW: usize = 1024;
        let ids = nodes.iter().filter_map(|node| self.nodes.find(node));
        let all = ids.take(FEW).flat_map(|id| self.nodes.some_holders(id, 0, FEW)).take(FEW);
        let numbers =
            Some(Vec::from_iter(all)).filter(|all| (1..FEW).contains(&nodes.len()) && all.len() < FEW)?;
        Some(Vec::from_iter(std::collections::BTreeSet::from_iter(numbers)))
    }

    /// Until it has ended.
    pub fn booking(&self, name: &str) -> Option<&Arc<Booking>> {
        self.bookings.get(name)
    }

    pub(crate) fn bookings(&self) -> impl ExactSizeIterator<Item = &Arc<Booking>> {
        self.bookings.values()
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    /// How many records a snapshot would hold.
    pub fn records(&self) -> u64 {
        let ended = self.keys.records() + self.ended_profiled.len();
        (self.nodes.len() + self.allocations.len() + self.waitlist.len() + self.bookings.len() + ended) as u64
            + self.jobs.records()
    }

    pub(crate) fn next_grant(&self) -> u64 {
        self.granted + 1
    }

    pub(crate) fn is_mass_silence(&self) -> bool {
        self.mass_silence
    }

    pub(crate) fn allocations(&self) -> &Allocations {
        &self.allocations
    }

    pub(crate) fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(crate) fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    pub(crate) fn pools(&self) -> &Pools {
        &self.pools
    }

    pub(crate) fn waitlist(&self) -> &Waitlist {
        &self.waitlist
    }

    pub(crate) fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    /// Time passes without events. So do the next two, which change nothing that is stored.
    pub(crate) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    pub(crate) fn configure(&mut self, settings: &Settings) {
        self.tenants.set_half_life(settings.share_half_life);
    }

    /// Does the work on the tables of keys that is quicker for many at once.
    pub(crate) fn tidy_keys(&mut self) {
        self.keys.tidy(self.now);
    }

    /// Until [`build_indexes`](Self::build_indexes), it may only restore and apply.
    pub(crate) fn defer_indexes(&mut self) {
        self.nodes.defer_accounts();
        self.keys.defer_places();
    }

    /// It shows `visit` each live allocation, on another thread, since a restart waits for this.
    pub(crate) fn build_indexes(
        &mut self,
        mut visit: impl FnMut(&Allocation) + Send,
    ) -> Result<(), ReplayError> {
        let Self { allocations, keys, nodes, .. } = self;
        std::thread::scope(|scope| {
            scope
                .spawn(|| keys.build_places(allocations.after(0).inspect(|it| visit(it)), allocations.len()));
            nodes.build_accounts(allocations.after(0))
        })
    }

    pub(crate) fn replay(&mut self, steps: &[ReplayEntry]) -> Result<(), ReplayError> {
        for some in steps.chunks(prefetch::TOGETHER) {
            let ending = |step: &ReplayEntry| match step {
                ReplayEntry::Ending { id, .. } => Some(id.number),
                ReplayEntry::Whole(event) => {
                    // Another thread has decoded it.
                    event.allocation().inspect(|allocation| prefetch(&***allocation));
                    None
                }
            };
            self.prefetch_allocations(&some.iter().filter_map(ending).collect::<Vec<_>>());
            some.iter().try_for_each(|step| match *step {
                ReplayEntry::Whole(ref event) => self.apply(event),
                ReplayEntry::Ending { seq, time, unix_ms, id, reason } => {
                    self.begin(seq, time, unix_ms).and_then(|()| self.end(id, reason))
                }
            })?;
        }
        Ok(())
    }

    fn begin(&mut self, seq: u64, time: Time, unix_ms: i64) -> Result<(), ReplayError> {
        if seq != self.seq + 1 {
            return Err(ReplayError::OutOfOrder { expected: self.seq + 1, found: seq });
        }
        (self.seq, self.now) = (seq, self.now.max(time));
        self.tenants.set_clock(self.now, unix_ms);
        Ok(())
    }

    /// Changes the state by the next event.
    pub(crate) fn apply(&mut self, event: &Event) -> Result<(), ReplayError> {
        self.begin(event.seq, event.time, event.unix_ms)?;
        match &event.change {
            Change::Allocation(AllocationChange::Granted, allocation) => {
                allocation.details.waited.map(|waited| self.waitlist.remove(waited.id)).transpose()?;
                self.admit(allocation, Accounting::Subtract)?;
                if !allocation.booking.is_empty()
                    && let Some(booking) = self.bookings.get_mut(&allocation.booking).filter(|it| !it.is_used)
                {
                    Arc::make_mut(booking).is_used = true;
                }
            }
            Change::Allocation(AllocationChange::Ended(reason), allocation) => {
                self.end(allocation.id, *reason)?
            }
            Change::Allocation(change, new) => {
                let old = self.allocations.replace(new).ok_or(ReplayError::UnknownAllocation(new.id))?;
                if *change == AllocationChange::Resized {
                    self.count(&old, Accounting::AddBack, self.now)?;
                    // What it keeps may be part of a deficit.
                    self.count(new, Accounting::Restore, self.now)?;
                } else {
                    self.waitlist.count(&old, Accounting::AddBack);
                    self.waitlist.count(new, Accounting::Restore);
                }
            }
            Change::Judged(_, allocation) => {
                if self.allocations.replace(allocation).is_none() {
                    self.ended_profiled.update(allocation);
                }
            }
            Change::Node(NodeChange::Removed, record) => self.nodes.remove(record.name())?,
            Change::Node(_, record) => self.nodes.put(record),
            Change::PoolSet(name, capacity) => self.pools.set(name, *capacity),
            Change::PoolRemoved(name, _) => self.pools.remove(name),
            Change::MassSilence(began) => self.mass_silence = *began,
            Change::Queued(waiting) => self.waitlist.insert(waiting),
            Change::Dequeued(why, waiting) => self.waitlist.dequeue(waiting, *why)?,
            Change::Quota(tenant, quota) => self.tenants.set_quota(tenant, quota.as_ref()),
            Change::Used(tenant, used) => self.tenants.add_used(tenant, used, self.now),
            Change::Booking(BookingChange::Ended(_), booking) => _ = self.bookings.remove(&booking.name),
            Change::Booking(_, booking) => _ = self.bookings.insert(booking.name.clone(), booking.clone()),
            Change::Job(job) => self.jobs.apply(job, event.unix_ms, &mut self.environments)?,
        }
        Ok(())
    }

    /// The one path by which resources are taken and return.
    fn count(&mut self, allocation: &Allocation, change: Accounting, now: Time) -> Result<(), ReplayError> {
        self.pools.count(&allocation.details.pools, change)?;
        self.nodes.count(allocation, change)?;
        self.tenants.count(allocation, change, now);
        self.waitlist.count(allocation, change);
        Ok(())
    }

    /// A new grant, or one of a snapshot, whose tenant's account is already up to date.
    fn admit(&mut self, allocation: &Arc<Allocation>, change: Accounting) -> Result<(), ReplayError> {
        let id = allocation.id;
        self.count(allocation, change, if change == Accounting::Subtract { self.now } else { Time(0) })?;
        self.granted = self.granted.max(id.number);
        self.keys.admit(allocation);
        self.allocations.insert(allocation).then_some(()).ok_or(ReplayError::Duplicate(id))
    }

    fn end(&mut self, id: AllocationId, reason: EndReason) -> Result<(), ReplayError> {
        let allocation = self.allocations.remove(id.number).ok_or(ReplayError::UnknownAllocation(id))?;
        self.count(&allocation, Accounting::AddBack, self.now)?;
        self.keys.end(&allocation, self.now);
        self.waitlist.note_end(&allocation, reason, self.now);
        if !allocation.details.rules.is_empty() {
            self.ended_profiled.push(allocation);
        }
        Ok(())
    }

    /// Checks every index and count against the records that it follows from.
    pub(crate) fn cross_check(&self) {
        let all: Vec<_> = self.allocations.after(0).collect();
        self.nodes.cross_check(all.iter());
        self.waitlist.cross_check(all.iter());
        self.tenants.cross_check(&all);
        for (live, (digest, used)) in all.iter().filter_map(|live| Some((live, KeyUse::of(live)?))) {
            let known = self.keys.get(&live.tenant, digest, &self.allocations);
            assert_eq!(known, Some(Known::Whole(used)), "the key of a live allocation");
        }
    }
}
