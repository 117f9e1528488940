//! What each agent is told, and what it reports.
//!
//! A node *occupies* an allocation from the start of its attempt, or from its first step there, until it reports that
//! no work is left. None of that is stored: after a restart every host of a live attempt reports again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allotment_ledger::{
    Allocation, AllocationId, EndReason, Ending, Host, JobSpec, JobState, Ledger, LiveAttempt, NodeRecord,
    Time,
};
use allotment_resources::Name;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::{Dispatcher, Signal};

/// One stream of an agent.
pub type SessionId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Preempted,
    Now,
    /// The allocation has ended.
    Gone,
}

/// How an allocation stands on a node.
#[derive(Debug, Clone)]
pub struct Order {
    pub node: Name,
    pub id: AllocationId,
    /// While it is live.
    pub allocation: Option<Arc<Allocation>>,
    /// If it is a job's.
    pub attempt: Option<(Arc<LiveAttempt>, Arc<JobSpec>)>,
    /// The node is to start the job's command.
    pub starts: bool,
    /// The node knows all but the deadlines and the signal.
    pub is_brief: bool,
    pub stop: Option<Stop>,
    pub walltime_end: Option<Time>,
    pub lease_end: Option<Time>,
    pub signal: Signal,
    pub task_number: u32,
}

/// What a node has yet to be told of an allocation.
#[derive(Default)]
struct PendingOrder {
    starts: bool,
    is_whole: bool,
    signal: Signal,
}

struct Session {
    nodes: Vec<Name>,
    untold: BTreeMap<(u64, Name), PendingOrder>,
    wake: Box<dyn Fn() + Send>,
    /// Another has taken one of its nodes.
    is_replaced: bool,
}

#[derive(Default)]
pub(crate) struct Nodes {
    /// The nodes that occupy each allocation, by its number.
    occupied: HashMap<u64, (AllocationId, SmallVec<[Name; 1]>)>,
    /// The same, by node.
    numbers: HashMap<Name, BTreeSet<u64>>,
    /// The session of each node that has one, and which machine is at its other end.
    session_of_node: HashMap<Name, (SessionId, Host)>,
    sessions: HashMap<SessionId, Session>,
}

pub(crate) fn host(NodeRecord { capacity, agent, .. }: &NodeRecord) -> Host {
    let hash = |text: &Name| u64::from_le_bytes(blake3::hash(text.as_bytes()).as_bytes().as_chunks().0[0]);
    Host { node: capacity.name.clone(), machine: hash(&agent.id), boot: hash(&agent.boot_id) }
}

impl Nodes {
    pub fn is_idle(&self) -> bool {
        self.occupied.is_empty()
    }

    pub fn occupied(&self, number: u64) -> &[Name] {
        self.occupied.get(&number).map_or(&[], |(_, nodes)| nodes)
    }

    pub fn occupy<'a>(&mut self, id: AllocationId, nodes: impl Iterator<Item = &'a Name>) {
        for node in nodes {
            if self.numbers.entry(node.clone()).or_default().insert(id.number) {
                self.occupied.entry(id.number).or_insert((id, SmallVec::new())).1.push(node.clone());
            }
            self.tell(id.number, node, |untold| (untold.starts, untold.is_whole) = (true, true));
        }
    }

    /// Says whether the node occupied it.
    pub fn vacate(&mut self, number: u64, node: &Name) -> bool {
        let Some(numbers) = self.numbers.get_mut(node).filter(|it| it.contains(&number)) else {
            return false;
        };
        numbers.remove(&number);
        if numbers.is_empty() {
            self.numbers.remove(node);
        }
        if let Some((_, nodes)) = self.occupied.get_mut(&number) {
            nodes.retain(|it| it != node);
            if nodes.is_empty() {
                self.occupied.remove(&number);
            }
        }
        true
    }

    pub fn vacate_all(&mut self, number: u64) {
        self.occupied(number).to_vec().iter().for_each(|node| _ = self.vacate(number, node));
    }

    pub fn note_change(&mut self, number: u64) {
        for at in 0..self.occupied(number).len() {
            self.tell(number, &self.occupied(number)[at].clone(), |untold| untold.is_whole = true);
        }
    }

    /// Says whether the node is in touch.
    pub fn signal(&mut self, number: u64, node: &Name, signal: Signal) -> bool {
        self.tell(number, node, |untold| untold.signal = signal)
    }

    fn tell(&mut self, number: u64, node: &Name, what: impl FnOnce(&mut PendingOrder)) -> bool {
        let Some(session) = self.session_of_node.get(node).and_then(|(id, _)| self.sessions.get_mut(id))
        else {
            return false;
        };
        if session.untold.is_empty() {
            (session.wake)();
        }
        what(session.untold.entry((number, node.clone())).or_default());
        true
    }

    fn speaks_for(&self, session: SessionId, node: &Name) -> bool {
        self.session_of_node.get(node).is_some_and(|(id, _)| *id == session)
    }
}

impl Dispatcher {
    /// An agent has opened a stream for these nodes, and has work, or the news of its end, in the allocations of
    /// `held`. `wake` is called when there are orders for it.
    pub fn open_session(
        &mut self,
        ledger: &mut Ledger,
        session: SessionId,
        nodes: Vec<Name>,
        held: &[(Name, AllocationId)],
        wake: Box<dyn Fn() + Send>,
    ) {
        for (node, known) in nodes.iter().filter_map(|node| Some((node, ledger.node(node)?))) {
            let earlier = self.nodes.session_of_node.insert(node.clone(), (session, host(&known.record)));
            if let Some(earlier) = earlier.and_then(|(id, _)| self.nodes.sessions.get_mut(&id)) {
                earlier.is_replaced = true;
                (earlier.wake)();
            }
        }
        let opened = Session { nodes: nodes.clone(), untold: BTreeMap::new(), wake, is_replaced: false };
        self.nodes.sessions.insert(session, opened);
        for (node, id) in held {
            // Work of a ledger that is not known here, as after a restore, is left to run.
            if self.nodes.speaks_for(session, node) && ledger.has_granted(*id) {
                match ledger.jobs().attempt(id.number) {
                    Some(_) if self.nodes.occupied(id.number).contains(node) => {}
                    _ => self.nodes.occupy(*id, [node].into_iter()),
                }
            }
        }
        let held: foldhash::HashSet<_> = held.iter().map(|(node, id)| (node, id.number)).collect();
        for node in &nodes {
            for number in self.nodes.numbers.get(node).cloned().unwrap_or_default() {
                self.take_up(ledger, number, node, held.contains(&(node, number)));
            }
        }
    }

    fn take_up(&mut self, ledger: &mut Ledger, number: u64, node: &Name, is_held: bool) {
        let live = ledger.jobs().attempt(number);
        let then = live.and_then(|live| live.hosts.iter().find(|host| host.node == *node));
        let lost = match (live.zip(then), self.nodes.session_of_node.get(node)) {
            _ if is_held => None,
            (Some((_, then)), Some((_, now))) if then.machine != now.machine => return,
            (Some((_, then)), Some((_, now))) if then.boot != now.boot => {
                Some(format!("its node {node} rebooted"))
            }
            (Some((live, _)), _) if !ledger.is_own(live.allocation) && live.hosts[0].node == *node => {
                Some("it ended after the backup from which the ledger was restored".to_owned())
            }
            (Some(_), _) => None,
            (None, _) => {
                self.nodes.vacate(number, node);
                return;
            }
        };
        if let Some(reason) = lost {
            self.stop(ledger, number, Ending::because(JobState::NodeFailed, reason));
            self.nodes.vacate(number, node);
            self.end_if_clear(ledger, number);
        } else {
            self.nodes.tell(number, node, |untold| (untold.starts, untold.is_whole) = (!is_held, true));
        }
    }

    pub fn close_session(&mut self, session: SessionId) {
        for node in self.nodes.sessions.remove(&session).into_iter().flat_map(|closed| closed.nodes) {
            if self.nodes.speaks_for(session, &node) {
                self.nodes.session_of_node.remove(&node);
            }
        }
    }

    /// No work is left in an allocation on a node. `ending` is of the job's command.
    pub fn vacated(
        &mut self,
        ledger: &mut Ledger,
        session: SessionId,
        node: &Name,
        id: AllocationId,
        ending: Option<Ending>,
    ) {
        let number = id.number;
        let is_known = self.nodes.occupied.get(&number).is_some_and(|(known, _)| *known == id);
        let live = ledger.jobs().attempt(number).cloned();
        let is_another_machine = live.as_ref().is_some_and(|live| !self.is_host(live, node));
        if !is_known
            || !self.nodes.speaks_for(session, node)
            || is_another_machine
            || !self.nodes.vacate(number, node)
        {
            return;
        }
        let Some(live) = live else { return };
        let has_command = ledger.jobs().get(live.job).is_some_and(|job| !job.spec.is_interactive);
        // One that was stopped before it arrived has none.
        let never_started = || Ending { state: JobState::Cancelled, ..Ending::default() };
        let is_first = has_command && live.hosts[0].node == *node && live.ending.is_none();
        let ending = is_first.then(|| ending.unwrap_or_else(never_started));
        if self.nodes.occupied(number).is_empty() {
            return self.end(ledger, number, ending);
        }
        if ending.is_some() {
            self.amend(ledger, number, |live| live.ending = ending);
        }
        self.end_if_clear(ledger, number);
    }

    /// Whether the machine that speaks for the node is the one on which the attempt was started.
    fn is_host(&self, live: &LiveAttempt, node: &Name) -> bool {
        let now = self.nodes.session_of_node.get(node).map(|(_, now)| now.machine);
        live.hosts.iter().any(|then| then.node == *node && Some(then.machine) == now)
    }

    /// A step is about to start on a node. Unless the allocation is a job's, the node has yet to hear of it.
    pub fn enter(&mut self, ledger: &Ledger, node: &Name, id: AllocationId) {
        if ledger.allocation(id).is_some_and(|it| it.job == 0 && it.is_placed_on(node)) {
            self.nodes.occupy(id, [node].into_iter());
        }
    }

    /// Renews the leases of a session's attempts, and has it told its leases' ends, and with `all` its walltimes' too.
    pub fn renew(&mut self, ledger: &mut Ledger, session: SessionId, all: bool) {
        let nodes = self.nodes.sessions.get(&session).map(|it| it.nodes.clone()).unwrap_or_default();
        for node in nodes.iter().filter(|node| self.nodes.speaks_for(session, node)).collect::<Vec<_>>() {
            for number in self.nodes.numbers.get(node).cloned().unwrap_or_default() {
                let (id, occupants) = &self.nodes.occupied[&number];
                let Some(allocation) = ledger.allocation(*id) else { continue };
                // Only one node's, so that a lease runs out when the command's node is silent.
                let renews = |live: &Arc<LiveAttempt>| {
                    live.hosts[0].node == *node && occupants.contains(node) && self.is_host(live, node)
                };
                if allocation.ttl.is_some() && ledger.jobs().attempt(number).is_some_and(renews) {
                    ledger.renew(allocation.id, None);
                }
                if allocation.ttl.is_some() || (all && allocation.walltime.is_some()) {
                    self.nodes.tell(number, node, |_| {});
                }
            }
        }
    }

    /// What a session has yet to be told. `None` if it is no longer its nodes' own.
    pub fn take_orders(&mut self, ledger: &Ledger, session: SessionId) -> Option<Vec<Order>> {
        let untold =
            std::mem::take(&mut self.nodes.sessions.get_mut(&session).filter(|it| !it.is_replaced)?.untold);
        Some(
            untold
                .into_iter()
                .filter_map(|((number, node), what)| self.order(ledger, number, node, what))
                .collect(),
        )
    }

    fn order(&self, ledger: &Ledger, number: u64, node: Name, untold: PendingOrder) -> Option<Order> {
        let &(id, _) = self.nodes.occupied.get(&number).filter(|(_, nodes)| nodes.contains(&node))?;
        let (allocation, live) = (ledger.allocation(id), ledger.jobs().attempt(number));
        if live.is_some_and(|live| !self.is_host(live, &node)) {
            return None;
        }
        let job = live.and_then(|live| Some((live, ledger.jobs().get(live.job)?)));
        let attempt = job.map(|(live, job)| (live.clone(), job.spec.clone()));
        let stop = match allocation.as_ref().map(|it| it.revocation()) {
            None => Some(Stop::Gone),
            Some(_) if live.is_some_and(|live| live.stop.is_some() || live.ending.is_some()) => {
                Some(Stop::Now)
            }
            Some(Some(EndReason::Preempted)) => Some(Stop::Preempted),
            Some(revocation) => revocation.map(|_| Stop::Now),
        };
        let is_its_own = |(live, spec): &(Arc<LiveAttempt>, Arc<JobSpec>)| {
            !spec.is_interactive
                && Some(&live.hosts[0]) == self.nodes.session_of_node.get(&node).map(|(_, now)| now)
        };
        Some(Order {
            starts: untold.starts && stop.is_none() && attempt.as_ref().is_some_and(is_its_own),
            is_brief: !untold.is_whole,
            walltime_end: allocation.as_ref().and_then(|it| Some(it.granted_at + it.walltime?)),
            lease_end: allocation.as_ref().and_then(|it| ledger.lease_end(it)),
            signal: untold.signal,
            task_number: job.map_or(0, |(live, job)| job.task_number(live.index)),
            node,
            id,
            allocation,
            attempt,
            stop,
        })
    }
}
