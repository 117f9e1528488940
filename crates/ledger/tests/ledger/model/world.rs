//! Machines, launchers, operators and the passing of time, which together choose the next command.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use allotment_ledger::{AgentIdentity, AllocationId, NodeReport, NodeState, Resize, Time};
use allotment_resources::{Name, NodeCapacity};

use super::auditor::Auditor;
use super::command::Command;
use super::generate::{Dice, POOLS};
use crate::keyed::Keyed;

/// Retries are of this many recent requests: enough to reach keys that are live, ended and forgotten.
const RETRY_REACH: usize = 30;

struct Machine {
    report: NodeReport,
    is_up: bool,
}

pub struct World {
    dice: Dice,
    machines: Vec<Machine>,
    /// While this counts down, no heartbeat arrives.
    outage: usize,
    now: Time,
    requests: Vec<Keyed>,
    last_resize: Option<(AllocationId, Box<Resize>)>,
    planned: VecDeque<Command>,
    /// The broker's table of unchanged heartbeats.
    pub liveness: BTreeMap<Name, Time>,
}

impl World {
    pub fn new(seed: u64, nodes: usize) -> Self {
        let mut dice = Dice::new(seed, nodes);
        let machine = |number| {
            let name = Name::from(format!("n{number}"));
            let agent = AgentIdentity {
                id: name.clone(),
                boot_id: "first".into(),
                host: name.clone(),
                pid_namespace: 1,
            };
            let report =
                NodeReport { capacity: Arc::new(dice.capacity(name)), ephemeral: dice.percent(25), agent };
            Machine { report, is_up: true }
        };
        let machines: Vec<_> = (0..nodes).map(machine).collect();
        // The first request meets a cluster with no nodes.
        let first = Command::Request { request: Box::new(dice.request()), dry_run: false };
        let joins = machines.iter().map(|machine| Command::Report(machine.report.clone()));
        let planned = [first].into_iter().chain(joins).collect();
        Self {
            dice,
            machines,
            outage: 0,
            now: Time(0),
            requests: Vec::new(),
            last_resize: None,
            planned,
            liveness: BTreeMap::new(),
        }
    }

    pub fn next(&mut self, books: &Auditor) -> Command {
        let command = self.planned.pop_front().unwrap_or_else(|| match self.dice.below(132) {
            0..42 => self.request(),
            42..60 => self.holder(books),
            60..70 => self.agent(),
            70..80 => self.operator(books),
            80..83 => self.broker(),
            83..100 => self.wait(books),
            100..110 => self.profiler(books),
            _ => self.resize(books),
        });
        match &command {
            Command::Beat(names) => self.liveness.extend(names.iter().map(|name| (name.clone(), self.now))),
            Command::Restart { .. } => self.liveness.clear(),
            _ => {}
        }
        command
    }

    fn request(&mut self) -> Command {
        let request = if !self.requests.is_empty() && self.dice.percent(20) {
            let back = self.dice.below(self.requests.len().min(RETRY_REACH));
            self.requests[self.requests.len() - 1 - back].clone()
        } else {
            self.dice.request()
        };
        self.requests.push(request.clone());
        Command::Request { request: Box::new(request), dry_run: self.dice.percent(8) }
    }

    /// Mostly a live one; else one that has ended, is yet to come, or is of another ledger.
    fn allocation(&mut self, books: &Auditor) -> AllocationId {
        let live = books.live.values().nth(self.dice.below(books.live.len().max(1))).map(|live| live.id);
        let any = Auditor::id(self.dice.below(books.last_number as usize + 3) as u64);
        match (live, self.dice.below(10)) {
            (Some(id), 0) => AllocationId { ledger: id.ledger ^ 1, ..id },
            (Some(id), 2..) => id,
            _ => any,
        }
    }

    fn holder(&mut self, books: &Auditor) -> Command {
        let id = self.allocation(books);
        let holder = books.live.get(&id.number).and_then(|live| live.holder.as_ref());
        match self.dice.below(6) {
            5 => {
                let node = holder.filter(|_| self.dice.percent(70)).map(|holder| holder.node.clone());
                Command::ProcessesEnded { id, node: node.unwrap_or_else(|| self.dice.node_name()) }
            }
            0 | 1 => Command::Release(id),
            2 | 3 => Command::Renew(id, None),
            _ => Command::Renew(id, Some(self.dice.duration())),
        }
    }

    fn profiler(&mut self, books: &Auditor) -> Command {
        let id = self.allocation(books);
        if self.dice.percent(30) {
            return Command::SetIdle(id, self.dice.percent(65));
        }
        let profiled = books.live.values().filter(|live| !live.details.rules.is_empty());
        let numbers = profiled.chain(&books.ended_profiled).map(|it| it.id.number).chain([id.number]);
        let number = self.dice.pick(&numbers.collect::<Vec<_>>());
        Command::Judge { number, rule: self.dice.pick(&[0, 0, 0, 1, 2]), verdict: self.dice.verdict() }
    }

    fn resize(&mut self, books: &Auditor) -> Command {
        if self.last_resize.is_none() || self.dice.percent(88) {
            let id = self.allocation(books);
            let resize = books.live.get(&id.number).map(|live| self.dice.resize(live)).unwrap_or_default();
            self.last_resize = Some((id, Box::new(resize)));
        }
        let (id, resize) = self.last_resize.clone().unwrap();
        Command::Resize(id, resize)
    }

    fn agent(&mut self) -> Command {
        let (dice, fresh) = (&mut self.dice, Name::from(format!("at{}", self.now.0)));
        let at = dice.below(self.machines.len());
        let Machine { report, is_up } = &mut self.machines[at];
        let name = report.capacity.name.clone();
        let mut capacity = NodeCapacity::clone(&report.capacity);
        match dice.below(14) {
            0 | 1 => capacity = dice.capacity(name),
            2 => capacity.gpus = capacity.gpus[capacity.gpus.len() / 2..].into(),
            3 => capacity.gpus.iter_mut().for_each(|gpu| gpu.unhealthy = dice.percent(30)),
            4 => report.agent.boot_id = fresh,
            5 => {
                report.agent =
                    AgentIdentity { id: fresh.clone(), boot_id: fresh.clone(), host: fresh, pid_namespace: 1 }
            }
            6 => {
                *is_up = false;
                return Command::Leave(name);
            }
            7 => *is_up = false,
            8 => report.ephemeral = dice.percent(25),
            9 | 10 => capacity.gpus.iter_mut().for_each(|gpu| gpu.intruders = dice.intruders(40)),
            _ => *is_up = true,
        }
        report.capacity = Arc::new(capacity);
        Command::Report(report.clone())
    }

    fn operator(&mut self, books: &Auditor) -> Command {
        let (name, force) = (self.dice.node_name(), self.dice.percent(40));
        let pool = self.dice.pick(&POOLS).into();
        match self.dice.below(14) {
            0 => Command::Drain(name),
            1..4 => Command::Undrain(name),
            4..6 => Command::RemoveNode { name, force },
            6..9 => Command::Revoke { id: self.allocation(books), force },
            9..12 => Command::SetPool(pool, self.dice.pick(&[0, 2, 6, 6])),
            _ => Command::RemovePool(pool),
        }
    }

    fn broker(&mut self) -> Command {
        // Each recovery of a large cluster takes as long as a hundred steps.
        if self.machines.len() > 100 && self.dice.percent(75) {
            return Command::Resume;
        }
        match self.dice.below(4) {
            0 => Command::Resume,
            1 => Command::Restart { from_snapshot: self.dice.percent(50) },
            _ => Command::Snapshot,
        }
    }

    fn wait(&mut self, books: &Auditor) -> Command {
        self.outage = match self.outage {
            0 if self.machines.len() <= 100 && self.dice.percent(4) => 3 + self.dice.below(10),
            left => left.saturating_sub(1),
        };
        let mut beats = Vec::new();
        for Machine { report, is_up } in self.machines.iter_mut().filter(|_| self.outage == 0) {
            *is_up |= self.dice.percent(7);
            // As in the broker, only what is new reaches the ledger.
            let record = books.nodes.get(&report.capacity.name).map(|node| &node.record);
            if *is_up
                && record
                    .is_some_and(|record| record.state == NodeState::Ready && record.agent == report.agent)
            {
                beats.push(report.capacity.name.clone());
            } else if *is_up && self.dice.percent(60) {
                self.planned.push_back(Command::Report(report.clone()));
            }
        }
        self.planned.push_back(Command::Beat(beats));
        if self.dice.percent(85) {
            self.planned.push_back(Command::Tick);
        }
        self.now.0 += self.dice.pick(&[1, 999, 1000, 1000, 1000, 2000, 4000]);
        // The wall clock jumps about, and nothing may depend on it.
        Command::Advance { to: self.now, unix_ms: self.dice.pick(&[0, 1 << 40, 1 << 42]) }
    }
}
