//! The top type, which holds the rooms of the ledger and routes events to them.
//!
//! The commands live with their subjects: `grants`, `endings`, `resize`, `leases`, `verdicts`, `membership`, `silence`,
//! `pools`, `queue` and `tenants`.

use std::sync::Arc;

use allotment_resources::{Name, ResourceAvailable};

use crate::keys::{KeyUse, Keys};
use crate::leases::{self, Leases};
use crate::lineage::Lineage;
use crate::node::NodeId;
use crate::nodes::{self, Nodes};
use crate::placement::Mix;
use crate::pools::Pools;
use crate::queue::Queue;
use crate::silence::Silence;
use crate::table::Table;
use crate::tenants::{Holdings, Tenants};
use crate::verdicts::EndedProfiled;
use crate::{
    Allocation, AllocationChange, AllocationId, Change, Event, Node, NodeChange, NodeRecord, ReplayError,
    Settings, Time, View, prefetch,
};

/// So that a million leases that run out together do not hold up requests for long.
pub(crate) const TIMERS_PER_TICK: usize = 1024;

pub struct Ledger {
    pub(crate) id: u64,
    pub(crate) settings: Settings,
    pub(crate) seq: u64,
    pub(crate) now: Time,
    pub(crate) unix_ms: i64,
    /// The number of the last grant.
    pub(crate) granted: u64,
    pub(crate) lineage: Lineage,
    /// The live ones, by number.
    pub(crate) allocations: Table<Arc<Allocation>>,
    pub(crate) ended_profiled: EndedProfiled,
    pub(crate) keys: Keys,
    pub(crate) leases: Leases,
    pub(crate) nodes: Nodes,
    pub(crate) silence: Silence,
    pub(crate) pools: Pools,
    pub(crate) mix: Mix,
    pub(crate) queue: Queue,
    pub(crate) tenants: Tenants,
    pub(crate) actor: Name,
    outbox: Vec<Event>,
}

impl Ledger {
    /// An empty ledger, at time zero.
    pub fn new(id: u64, settings: Settings) -> Self {
        Self {
            id,
            seq: 0,
            now: Time(0),
            unix_ms: 0,
            granted: 0,
            lineage: Lineage::default(),
            allocations: Table::default(),
            ended_profiled: EndedProfiled::default(),
            keys: Keys::new(settings.keep_keys),
            leases: Leases { wait_grace: settings.wait_grace, ..Leases::default() },
            nodes: Nodes::default(),
            silence: Silence::default(),
            pools: Pools::default(),
            mix: Mix::default(),
            queue: Queue::default(),
            tenants: Tenants::new(settings.share_half_life),
            actor: Name::default(),
            outbox: Vec::new(),
            settings,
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
        self.nodes.index.in_boot(boot_id).into_owned().into_ones().map(|at| &self.nodes[NodeId(at as u32)])
    }

    /// The allocation, while it is live.
    pub fn allocation(&self, id: AllocationId) -> Option<&Arc<Allocation>> {
        self.allocations.get(id.number).filter(|allocation| allocation.id == id)
    }

    /// The live allocations that have a placement on a node, oldest first.
    pub fn allocations_on(&self, node: &str) -> Vec<Arc<Allocation>> {
        let holders = self.nodes.find(node).into_iter().flat_map(|id| self.nodes.holders(id));
        holders.map(|number| &self.allocations[number]).filter(|it| it.is_placed_on(node)).cloned().collect()
    }

    /// How many records a snapshot would hold.
    pub fn records(&self) -> u64 {
        (self.nodes.len()
            + self.allocations.len()
            + self.keys.records()
            + self.ended_profiled.len()
            + self.queue.waiting.len()) as u64
    }

    /// Sets the time of the commands that follow. Nothing expires until [`tick`](Self::tick).
    pub fn advance(&mut self, now: Time, unix_ms: i64) {
        (self.now, self.unix_ms) = (self.now.max(now), unix_ms);
    }

    /// Gives every lease and node a fresh grace period, after a time in which nobody could be heard.
    pub fn resume(&mut self) {
        self.leases.grace_from = self.now;
        self.silence.grace_from = self.now;
    }

    /// When [`tick`](Self::tick) or [`tick_queue`](Self::tick_queue) next has work. It may be now: one tick does a bounded amount.
    pub fn next_tick(&self) -> Option<Time> {
        let timers = [
            self.leases.timers.next(),
            self.silence.timers.next(),
            self.queue.timers.next(),
            self.keys.next_due(),
        ];
        timers.into_iter().flatten().chain(self.has_queue_work().then_some(self.now)).min()
    }

    /// Ends what has run out, and notices silence. `last_heard` tells of the unchanged heartbeats that
    /// never reached the ledger.
    pub fn tick(&mut self, last_heard: impl Fn(&Name) -> Option<Time>) {
        self.keys.forget_due(self.now);
        for _ in 0..TIMERS_PER_TICK {
            if !(self.check_next_lease() | self.check_next_node(&last_heard)) {
                break;
            }
        }
    }

    /// Names who gives the commands that follow, until their events are taken.
    pub fn act_for(&mut self, actor: &Name) {
        self.actor.clone_from(actor);
    }

    /// Timers that are set run out first, so a shorter silence starts to count once agents have heard of it.
    /// How much is kept of ended allocations cannot change.
    pub fn configure(&mut self, settings: Settings) -> &Settings {
        let Settings { keep_keys, keep_reports, .. } = self.settings;
        if settings.queue_policy != self.settings.queue_policy {
            self.queue.reorder(settings.queue_policy);
        }
        (self.leases.wait_grace, self.tenants.books.calendar.half_life) =
            (settings.wait_grace, settings.share_half_life);
        self.queue.cluster_changed();
        self.settings = Settings { keep_keys, keep_reports, ..settings };
        &self.settings
    }

    /// The events of the commands since the last call. They are applied, and have yet to be stored.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.actor = Name::default();
        std::mem::take(&mut self.outbox)
    }

    /// The state at this moment, in constant time. Later changes copy what they touch.
    pub fn view(&self) -> View {
        View {
            id: self.id,
            seq: self.seq,
            now: self.now,
            granted: self.granted,
            lineage: self.lineage.clone(),
            mass_silence: self.silence.mass,
            nodes: self.nodes.table.clone(),
            allocations: self.allocations.clone(),
            ended_profiled: self.ended_profiled.clone(),
            keys: self.keys.stored(),
            pools: self.pools.clone(),
            waiting: self.queue.waiting.clone(),
            pace: self.queue.pace,
            books: self.tenants.books.clone(),
        }
    }

    /// Runs `replay`, which may only restore and apply, and then indexes each node and key once for all of it.
    pub fn with_deferred_indexes<T>(&mut self, replay: impl FnOnce(&mut Self) -> T) -> T {
        self.nodes.hold_index();
        self.keys.hold_table();
        let result = replay(self);
        self.nodes.catch_index_up();
        self.keys.catch_table_up(self.allocations.values().map(Arc::as_ref));
        result
    }

    /// Applies stored events.
    pub fn replay(&mut self, events: &[Event]) -> Result<(), ReplayError> {
        for some in events.chunks(prefetch::TOGETHER) {
            let subjects = || some.iter().filter_map(prefetch::subject);
            self.nodes.prefetch(subjects());
            let live = subjects().filter_map(|subject| self.allocations.get(subject.id.number));
            prefetch::prefetch_allocations(live.map(Arc::as_ref));
            some.iter().try_for_each(|event| self.apply(event))?;
        }
        Ok(())
    }

    pub(crate) fn emit(&mut self, change: Change) {
        let event = Event {
            seq: self.seq + 1,
            time: self.now,
            unix_ms: self.unix_ms,
            change,
            actor: self.actor.clone(),
        };
        self.apply(&event).expect("the ledger decides only what it can apply");
        self.outbox.push(event);
    }

    /// Changes the state by the next event.
    pub fn apply(&mut self, event: &Event) -> Result<(), ReplayError> {
        if event.seq != self.seq + 1 {
            return Err(ReplayError::OutOfOrder { expected: self.seq + 1, found: event.seq });
        }
        self.seq = event.seq;
        self.now = self.now.max(event.time);
        self.tenants.set_clock(self.now, event.unix_ms);
        match &event.change {
            Change::Allocation(AllocationChange::Granted, allocation) => {
                self.pools.subtract(&allocation.details.pools)?;
                self.nodes.occupy(allocation, ResourceAvailable::subtract)?;
                self.queue.answer(allocation)?;
                self.tenants.hold(allocation, self.now, true);
                self.admit(allocation)?;
            }
            Change::Allocation(AllocationChange::Ended(reason), allocation) => {
                self.dismiss(allocation.id)?;
                if *reason == crate::EndReason::Cancelled {
                    self.queue.note_cancelled(allocation);
                }
            }
            Change::Allocation(AllocationChange::Resized, new) => {
                let old = self.allocations.insert(new.id.number, new.clone());
                let old = old.ok_or(ReplayError::UnknownAllocation(new.id))?;
                self.pools.add_back(&old.details.pools)?;
                self.nodes.vacate(&old)?;
                // Unchecked, since what it keeps may be part of a deficit.
                self.pools.restore(&new.details.pools)?;
                self.nodes.occupy(new, nodes::restore)?;
                self.tenants.let_go(&old, self.now);
                self.tenants.hold(new, self.now, false);
                self.queue.exit(&old);
                self.queue.enter(new);
            }
            Change::Allocation(change, allocation) => {
                let live = self.allocations.get_mut(allocation.id.number);
                let old = std::mem::replace(
                    live.ok_or(ReplayError::UnknownAllocation(allocation.id))?,
                    allocation.clone(),
                );
                match change {
                    AllocationChange::Revoked => {
                        self.queue.exit(&old);
                        self.queue.enter(allocation);
                    }
                    AllocationChange::Collected => {
                        self.leases.stop(&old);
                        self.leases.start(allocation, self.now);
                    }
                    _ => {}
                }
            }
            Change::Judged(_, allocation) => match self.allocations.get_mut(allocation.id.number) {
                Some(live) => *live = allocation.clone(),
                None => self.ended_profiled.update(allocation),
            },
            Change::Node(NodeChange::Removed, record) => {
                let (id, old) = self.nodes.remove(record.name())?;
                self.silence.forget(id, &old);
            }
            Change::Node(_, record) => self.put_node(record),
            Change::PoolSet(name, capacity) => self.pools.set(name, *capacity),
            Change::PoolRemoved(name, _) => self.pools.remove(name),
            Change::MassSilence(began) => self.silence.set_mass(*began, self.now),
            Change::Queued(waiting) => self.queue.insert(waiting, self.settings.queue_policy, self.now),
            Change::Dequeued(why, waiting) => self.queue.dequeue(waiting, *why)?,
            Change::Quota(tenant, quota) => {
                self.tenants.set_quota(tenant, quota.as_ref());
                self.queue.quota_changed();
            }
            Change::Used(tenant, used) => self.tenants.add_used(tenant, **used, self.now),
        }
        if matches!(
            event.change,
            Change::Node(..) | Change::PoolSet(..) | Change::PoolRemoved(..) | Change::Quota(..)
        ) {
            self.queue.cluster_changed();
        }
        Ok(())
    }

    pub(crate) fn put_node(&mut self, record: &Arc<NodeRecord>) {
        let (id, old) = self.nodes.put(record);
        self.silence.track(id, old.as_deref(), record, self.now, &self.settings);
    }

    /// Records an allocation whose resources are already counted.
    pub(crate) fn admit(&mut self, allocation: &Arc<Allocation>) -> Result<(), ReplayError> {
        if self.allocations.insert(allocation.id.number, allocation.clone()).is_some() {
            return Err(ReplayError::Duplicate(allocation.id));
        }
        self.granted = self.granted.max(allocation.id.number);
        self.keys.admit(allocation);
        self.leases.start(allocation, self.now);
        self.queue.enter(allocation);
        Ok(())
    }

    /// The one path by which resources return, whatever ended the allocation.
    fn dismiss(&mut self, id: AllocationId) -> Result<(), ReplayError> {
        let allocation = self.allocations.remove(id.number).ok_or(ReplayError::UnknownAllocation(id))?;
        self.pools.add_back(&allocation.details.pools)?;
        self.nodes.vacate(&allocation)?;
        if let Some((digest, used)) = KeyUse::of(&allocation) {
            self.keys.end(&allocation.tenant, digest, used, self.now);
        }
        self.leases.stop(&allocation);
        self.tenants.let_go(&allocation, self.now);
        self.queue.exit(&allocation);
        self.queue.learn_from_end(&allocation, self.now);
        if !allocation.details.rules.is_empty() {
            self.ended_profiled.push(allocation, self.settings.keep_reports);
        }
        Ok(())
    }

    /// Checks every index, count and timer against the records that it follows from. It is slow.
    ///
    /// # Panics
    /// If they disagree.
    pub fn cross_check(&self) {
        self.nodes.cross_check(self.allocations.values());
        self.silence.cross_check(&self.nodes);
        self.cross_check_queue();
        for account in self.tenants.books.accounts.values() {
            let (mut held, mut borrowed) = <(Holdings, Holdings)>::default();
            for live in self.allocations.values().filter(|live| live.tenant == account.tenant) {
                held.add(&Holdings::of(live));
                borrowed.add(&if live.details.borrowed { Holdings::of(live) } else { Holdings::default() });
            }
            assert_eq!(
                (&account.held, &account.borrowed),
                (&held, &borrowed),
                "the holdings of {}",
                account.tenant
            );
        }
        let timed = self.allocations.values().filter(|live| leases::is_timed(live));
        assert_eq!(self.leases.timers.len(), timed.count(), "timers of allocations");
        for (digest, used) in self.allocations.values().filter_map(|live| KeyUse::of(live)) {
            assert_eq!(self.keys.get(digest), Some(used), "the key of a live allocation");
        }
    }
}
