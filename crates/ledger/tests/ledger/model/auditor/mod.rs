//! Keeps its own books from the events, and judges each answer and event by them.
//!
//! It uses the ledger's types as plain data, and none of their logic: its sums, its fit test and its
//! selector test are its own, and it finds nodes by looking at every one.

mod answers;
mod clocks;
mod companions;
mod fit;
mod gangs;
mod intrusions;
mod queue;
mod requests;
mod resizes;
mod sets;
mod state;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use allotment_ledger::*;
use allotment_resources::{Name, ResourceAllocated};

pub use queue::QueueAuditor;

use super::LEDGER_ID;
use super::command::{Answer, Command};

/// A node as the events have shown it. Times are in milliseconds.
pub struct Seen {
    pub record: Arc<NodeRecord>,
    grants: BTreeMap<u64, Vec<ResourceAllocated>>,
    heard: u64,
    in_state_since: u64,
    /// The allocations that have been on it since before a reboot.
    rebooted_under: BTreeSet<u64>,
}

#[derive(Default)]
pub struct Auditor {
    settings: Settings,
    seq: u64,
    now: u64,
    pub nodes: BTreeMap<Name, Seen>,
    pub live: BTreeMap<u64, Arc<Allocation>>,
    pub last_number: u64,
    pools: BTreeMap<Name, u64>,
    /// The ended allocations that had a key, oldest first, with when they ended.
    ended: Vec<(Arc<Allocation>, u64)>,
    /// The newest of those that had rules.
    pub ended_profiled: VecDeque<Arc<Allocation>>,
    idle: BTreeSet<u64>,
    /// The time up to which each holder was promised its lease.
    promised: BTreeMap<u64, u64>,
    resumed: u64,
    mass_silence: bool,
    mass_silence_ended: u64,
}

impl Auditor {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn id(number: u64) -> AllocationId {
        AllocationId { ledger: (LEDGER_ID >> 40) as u32, number }
    }

    pub fn audit(&mut self, command: &Command, answer: &Answer, events: &[Event]) {
        match command {
            Command::Request { request, dry_run } => self.check_request(request, *dry_run, answer, events),
            Command::Resize(id, resize) => self.check_resize(*id, resize, answer, events),
            Command::Judge { number, rule, verdict } => self.check_verdict(*number, *rule, verdict, events),
            _ => self.check_answer(command, answer),
        }
        if let Answer::Decision(Decision::Rejected(rejection)) = answer {
            self.check_intrusions(command, rejection);
        }
        if let Command::SetIdle(id, idle) = command
            && self.live(*id).is_some()
        {
            _ = if *idle { self.idle.insert(id.number) } else { self.idle.remove(&id.number) };
        }
        if matches!(answer, Answer::Failed(_) | Answer::Refused(_) | Answer::Released(Released::Already)) {
            assert_eq!(events, [], "Atomic: a refused or repeated command changed something");
        }
        self.note_promises(command, answer);
        for event in events {
            self.seq += 1;
            assert_eq!((event.seq, event.time.0), (self.seq, self.now), "Gapless: an event is out of order");
            assert!(self.is_called_for(command, &event.change), "nothing calls for {event:?}");
            self.follow(&event.change);
        }
        self.check_effect(command, answer);
        assert_eq!(
            self.mass_silence,
            self.most_are_silent(),
            "Calm: a mass silence is said exactly while it lasts"
        );
    }

    /// *Leased* and *Calm*: whether the command, at this time, is a cause for the change.
    fn is_called_for(&self, command: &Command, change: &Change) -> bool {
        match change {
            Change::Job(_) => false,
            Change::Allocation(change, allocation) => {
                self.may_change_allocation(command, *change, allocation)
            }
            Change::Node(change, record) => self.may_change_node(command, *change, record),
            // `check_verdict` has judged it.
            Change::Judged(..) => matches!(command, Command::Judge { .. }),
            Change::PoolSet(name, count) => {
                matches!(command, Command::SetPool(n, c) if (n, *c) == (name, count.0))
            }
            Change::PoolRemoved(name, _) => matches!(command, Command::RemovePool(n) if n == name),
            Change::MassSilence(began) => *began != self.mass_silence && *began == self.most_are_silent(),
            // These are for the auditor of the queue.
            Change::Queued(_)
            | Change::Dequeued(..)
            | Change::Quota(..)
            | Change::Used(..)
            | Change::Booking(..) => false,
        }
    }

    fn may_change_allocation(&self, command: &Command, change: AllocationChange, new: &Allocation) -> bool {
        use AllocationChange::*;
        use EndReason::{Forced, LeaseExpired, NodeRemoved, ProcessesEnded, Released, WalltimeOver};
        let Some(old) = self.live.get(&new.id.number) else {
            return matches!((change, command), (Granted, Command::Request { dry_run: false, .. }));
        };
        let mut expected = Allocation::clone(old);
        let cut_off = match self.renewal(old.id, None) {
            Renewal::Revoked if old.details.revoked.as_ref().unwrap().contains("preempted") => {
                Some(EndReason::Preempted)
            }
            Renewal::Revoked => Some(EndReason::Revoked),
            Renewal::WalltimeOver => Some(WalltimeOver),
            _ => None,
        };
        let has_cause = match (change, command) {
            (Ended(reason), Command::Release(id)) => {
                *id == old.id && !is_working(old) && reason == cut_off.unwrap_or(Released)
            }
            (Revoked, Command::Release(id)) => {
                expected.details.revoked = Some("released".into());
                *id == old.id && is_working(old) && old.details.revoked.is_none()
            }
            (Ended(reason), Command::ProcessesEnded { id, node }) => {
                *id == old.id && self.is_held_on(*id, node) && reason == cut_off.unwrap_or(ProcessesEnded)
            }
            // `check_resize` has judged what it becomes.
            (Resized, Command::Resize(id, _)) => return *id == old.id,
            (Ended(Forced), Command::Revoke { id, force }) => *id == old.id && *force,
            (Ended(NodeRemoved), Command::RemoveNode { name, force }) => {
                *force && nodes_of(old).any(|node| node == name)
            }
            (Ended(LeaseExpired), Command::Tick) => self.lease_end(old).is_some_and(|end| end <= self.now),
            (Ended(WalltimeOver), Command::Tick) => self.walltime_end(old).is_some_and(|end| end <= self.now),
            (Revoked, Command::Revoke { .. } | Command::Tick) => {
                expected.details.revoked = new.details.revoked.clone();
                let is_named = matches!(command, Command::Revoke { id, .. } if *id == old.id);
                let is_stranded = work_nodes(old).any(|node| self.is_gone(&self.nodes[node]));
                old.details.revoked.is_none() && new.details.revoked.is_some() && (is_named || is_stranded)
            }
            (LeaseExtended, Command::Renew(id, ttl)) => {
                Arc::make_mut(&mut expected.terms).ttl = *ttl;
                *id == old.id && old.ttl.is_some() && *ttl > old.ttl
            }
            (Alerted, _) => {
                expected.details.alerts = self.alerts(old).into();
                expected.details.alerts != old.details.alerts
            }
            _ => false,
        };
        has_cause && *new == expected
    }

    fn may_change_node(&self, command: &Command, change: NodeChange, new: &NodeRecord) -> bool {
        use NodeChange::*;
        let Some(node) = self.nodes.get(&new.capacity.name) else {
            return matches!((change, command), (Joined, Command::Report(_))) && new.incarnation == 1;
        };
        let (old, named) = (&*node.record, |name: &Name| *name == new.capacity.name);
        let in_state = |state, departed| *new == NodeRecord { state, departed, ..old.clone() };
        match (change, command) {
            (Updated | Ready | Rebooted, Command::Report(report)) => {
                let rebooted = (&new.agent.id, &new.agent.boot_id) != (&old.agent.id, &old.agent.boot_id);
                named(&report.capacity.name)
                    && new != old
                    && new.drained == old.drained
                    && rebooted == (change == Rebooted)
                    && new.incarnation == old.incarnation + u64::from(rebooted)
            }
            (Suspect, Command::Tick) => self.is_due_suspect(node) && in_state(NodeState::Suspect, false),
            (Suspect, Command::Leave(name)) => {
                named(name) && *new == NodeRecord { state: NodeState::Suspect, stopped: true, ..old.clone() }
            }
            (Lost, Command::Tick) => self.is_due_lost(node) && in_state(NodeState::Lost, false),
            (Lost, Command::Leave(name)) => named(name) && old.ephemeral && in_state(NodeState::Lost, true),
            (Drained, Command::Drain(name)) | (Undrained, Command::Undrain(name)) => {
                named(name)
                    && new != old
                    && *old == NodeRecord { drained: old.drained.clone(), ..new.clone() }
            }
            (Removed, _) if !node.grants.is_empty() => false,
            (Removed, _) if old.departed => true,
            (Removed, Command::RemoveNode { name, .. }) => named(name),
            (Removed, Command::Leave(name)) => named(name) && old.ephemeral,
            (Removed, Command::Tick) => self.is_gone(node),
            _ => false,
        }
    }

    fn follow(&mut self, change: &Change) {
        match change {
            Change::Job(_) => unreachable!("the model submits no jobs"),
            Change::Allocation(change, allocation) => self.follow_allocation(*change, allocation),
            Change::Judged(_, judged) => {
                let mut known = self.live.values_mut().chain(&mut self.ended_profiled);
                *known.find(|known| known.id == judged.id).unwrap() = judged.clone();
            }
            Change::Node(NodeChange::Removed, record) => drop(self.nodes.remove(&record.capacity.name)),
            Change::Node(change, record) => {
                let node = self.nodes.entry(record.capacity.name.clone()).or_insert_with(|| Seen {
                    record: record.clone(),
                    grants: BTreeMap::new(),
                    heard: self.now,
                    in_state_since: self.now,
                    rebooted_under: BTreeSet::new(),
                });
                if node.record.state != record.state {
                    node.in_state_since = self.now;
                }
                if *change == NodeChange::Rebooted {
                    node.rebooted_under = node.grants.keys().copied().collect();
                }
                node.record = record.clone();
            }
            Change::PoolSet(name, capacity) => self.pools.extend([(name.clone(), capacity.0)]),
            Change::PoolRemoved(name, _) => assert!(self.pools.remove(name).is_some()),
            Change::MassSilence(true) => self.mass_silence = true,
            Change::MassSilence(false) => (self.mass_silence, self.mass_silence_ended) = (false, self.now),
            Change::Queued(_)
            | Change::Dequeued(..)
            | Change::Quota(..)
            | Change::Used(..)
            | Change::Booking(..) => {}
        }
    }

    fn follow_allocation(&mut self, change: AllocationChange, allocation: &Arc<Allocation>) {
        let (number, has_ended) = (allocation.id.number, matches!(change, AllocationChange::Ended(_)));
        let before = self.live.get(&number).map_or(&[][..], |old| &old.placements);
        for name in before.iter().map(|placement| &placement.node).chain(nodes_of(allocation)) {
            let node = self.nodes.get_mut(name).expect("a grant is on a known node");
            let taken = allocation.placements.iter().chain(companions_of(allocation));
            let here = taken.filter(|placement| !has_ended && placement.node == *name);
            let here: Vec<_> = here.cloned().collect();
            if has_ended || nodes_of(allocation).all(|node| node != name) {
                node.grants.remove(&number);
                node.rebooted_under.remove(&number);
            } else {
                node.grants.insert(number, here);
            }
        }
        if has_ended {
            self.live.remove(&number);
            self.ended.extend((!allocation.key.is_empty()).then(|| (allocation.clone(), self.now)));
            self.ended_profiled.extend((!allocation.details.rules.is_empty()).then(|| allocation.clone()));
            if self.ended_profiled.len() as u64 > self.settings.keep_reports {
                self.ended_profiled.pop_front();
            }
        } else {
            self.live.insert(number, allocation.clone());
            self.last_number = self.last_number.max(number);
        }
    }

    fn live(&self, id: AllocationId) -> Option<&Arc<Allocation>> {
        self.live.get(&id.number).filter(|live| live.id == id)
    }

    fn is_held_on(&self, id: AllocationId, node: &Name) -> bool {
        self.live(id).and_then(|live| live.holder.as_ref()).is_some_and(|holder| holder.node == *node)
    }

    fn pool_granted(&self, name: &Name) -> u64 {
        let counts = self.live.values().flat_map(|live| live.details.pools.iter());
        counts.filter(|(pool, _)| *pool == name).map(|(_, count)| count.0).sum()
    }
}

/// Whether a supervisor may have started work in it.
fn is_working(allocation: &Allocation) -> bool {
    allocation.supervised && allocation.details.waited.is_none_or(|waited| waited.collected)
}

fn companions_of(allocation: &Allocation) -> impl Iterator<Item = &ResourceAllocated> {
    allocation.details.rules.iter().flat_map(|rule| rule.companion.as_deref())
}

/// All on which it counts.
fn nodes_of(allocation: &Allocation) -> impl Iterator<Item = &Name> {
    work_nodes(allocation).chain(companions_of(allocation).map(|companion| &companion.node))
}

/// Those of its placements, and its holder's.
fn work_nodes(allocation: &Allocation) -> impl Iterator<Item = &Name> {
    let holder = allocation.holder.iter().map(|holder| &holder.node);
    allocation.placements.iter().map(|placement| &placement.node).chain(holder)
}
