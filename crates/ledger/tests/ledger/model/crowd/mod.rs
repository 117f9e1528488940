//! The clients and operators of a busy little cluster, who together choose the next command.

mod bookings;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::*;
use allotment_resources::Amount::Cpu;
use allotment_resources::*;

use super::Command;
use super::auditor::{Auditor, QueueAuditor};
use super::generate::{Dice, POOLS};
use crate::keyed::Keyed;

const TENANTS: [&str; 3] = ["default", "lab", "ops"];
const USERS: [&str; 3] = ["", "ada", "bob"];

#[derive(Clone, Copy, PartialEq)]
pub enum Scene {
    Queue,
    Colleagues,
    /// All of `Queue`, with bookings, failing nodes and a wall clock that steps.
    Bookings,
}

pub struct Crowd {
    scene: Scene,
    dice: Dice,
    nodes: usize,
    /// In percent. Where either is zero, the auditor can tell more often who is first and when it will start.
    quotas: usize,
    preemptible: usize,
    /// The percentage of commands that have to do with bookings.
    bookings: usize,
    now: Time,
    /// Up to which time is passing, from one tick to the next.
    until: Time,
    offset_ms: i64,
    requests: Vec<(Keyed, Wait)>,
    planned: VecDeque<Command>,
}

impl Crowd {
    pub fn new(seed: u64, scene: Scene) -> Self {
        let has_bookings = scene == Scene::Bookings;
        let nodes = 1 + seed as usize % if has_bookings { 4 } else { 3 };
        let mut dice = Dice::new(seed, nodes);
        let (quotas, preemptible) = (dice.pick(&[0, 100]), dice.pick(&[0, 20, 60]));
        // Accounts learn of a small step of the clock only from the next event, so those stay clear of midnight.
        let (bookings, offset_ms) =
            if has_bookings { (dice.pick(&[15, 35, 35]), DAY_MS / 2) } else { (0, DAY_MS - 30_500) };
        let (now, until, requests, planned) = Default::default();
        let mut crowd = Self {
            scene,
            dice,
            nodes,
            quotas,
            preemptible,
            bookings,
            now,
            until,
            offset_ms,
            requests,
            planned,
        };
        let joins: Vec<_> = (0..nodes).map(|at| crowd.report(at)).collect();
        let pools = POOLS.map(|pool| Command::SetPool(pool.into(), 6));
        crowd.planned = [crowd.advance(0)].into_iter().chain(joins).chain(pools).collect();
        crowd
    }

    /// `next_tick` is when the ledger has asked to be woken.
    pub fn next(&mut self, auditor: &QueueAuditor, next_tick: Option<Time>) -> Command {
        if let Some(command) = self.planned.pop_front() {
            return command;
        }
        if self.now < self.until {
            return self.advance_to_tick(next_tick);
        }
        if self.dice.percent(self.bookings) {
            return self.about_bookings(auditor);
        }
        let live: Vec<_> = auditor.books.live.values().collect();
        let live = live.get(self.dice.below(live.len().max(1))).copied();
        let id = live.map_or(Auditor::id(1), |live| live.id);
        if self.scene == Scene::Colleagues {
            return self.colleagues(auditor, id);
        }
        let uncollected = live.and_then(|live| live.details.waited).filter(|_| self.dice.percent(40));
        let waiting = auditor.waiting.values().nth(self.dice.below(auditor.waiting.len().max(1)));
        let waiting = uncollected.map(|it| it.id).or(waiting.map(|it| it.id)).unwrap_or_default();
        match self.dice.below(100) {
            0..20 if auditor.waiting.len() < 6 => self.wait(),
            0..36 => Command::Request { request: Box::new(self.request()), dry_run: self.dice.percent(5) },
            36..45 => Command::Release(id),
            45..49 => Command::Renew(id, None),
            49..56 => Command::Collect(waiting),
            56..61 => Command::Cancel(waiting),
            61..74 => Command::Resize(id, Box::new(live.map(|live| self.resize(live)).unwrap_or_default())),
            74..77 if self.dice.percent(self.quotas) => self.quota(),
            74..80 => self.operator(id),
            80..82 => self.broker(),
            _ if self.bookings > 0 => self.pass_time(auditor),
            _ => self.step_and_tick(),
        }
    }

    fn step_and_tick(&mut self) -> Command {
        self.planned.extend([Command::Tick, Command::TickQueue]);
        let step = self.dice.pick(&[1, 999, 1000, 1000, 2000, 4000]);
        self.advance(step)
    }

    fn advance(&mut self, by: u64) -> Command {
        self.now.0 += by;
        Command::Advance { to: self.now, unix_ms: self.offset_ms + self.now.0 as i64 }
    }

    fn report(&mut self, at: usize) -> Command {
        let capacity = Arc::new(self.dice.capacity(format!("n{at}").into()));
        // One that leaves is then lost, and not only silent.
        let ephemeral = self.dice.percent(self.bookings);
        Command::Report(NodeReport { capacity, ephemeral, ..NodeReport::default() })
    }

    fn request(&mut self) -> Keyed {
        let dice = &mut self.dice;
        let Keyed { mut request, fingerprint, .. } = dice.request();
        if dice.percent(90) {
            request.rules = Box::default();
        }
        // Or too few would fit at all.
        if dice.percent(50) {
            let cpu = Amounts::default().with(Cpu, dice.pick(&[1, 1, 2, 3, 4, 8, 15]) * 1000);
            let gpu = dice.percent(25).then(|| GpuRequest { models: Box::default(), ..dice.gpu_request() });
            request.need = Need::Node(Demand { gpu, exclusive: dice.percent(6), ..Demand::of(cpu) });
        }
        // The API lets no request for nothing through.
        for Demand { amounts, .. } in request.need.demands_mut() {
            amounts[Cpu] = amounts[Cpu].max(1);
        }
        let preemptible = dice.percent(self.preemptible);
        // Or one victim would nearly always do.
        if preemptible && dice.percent(50) {
            request.need = Need::Node(Demand::one_core());
        }
        request.terms = Arc::new(Terms {
            holder: None,
            ttl: (preemptible || dice.percent(30)).then(|| 2 * dice.duration()),
            walltime: dice.percent(85).then(|| dice.duration() * dice.pick(&[1, 1, 3])),
            tenant: dice.pick(&TENANTS).into(),
            user: dice.pick(&USERS).into(),
            priority: dice.pick(&[0, 0, 0, 0, 1, -1]),
            preemptible,
            ..Terms::clone(&request)
        });
        Keyed { request, key: Name::default(), fingerprint }
    }

    fn wait(&mut self) -> Command {
        let (request, wait) = if !self.requests.is_empty() && self.dice.percent(10) {
            self.requests[self.requests.len() - 1 - self.dice.below(self.requests.len().min(5))].clone()
        } else {
            let mut request = Keyed { key: format!("k{}", self.requests.len()).into(), ..self.request() };
            // Above all who wait, so that the auditor can tell whether a victim could be spared.
            let is_urgent = self.dice.percent(self.preemptible / 2);
            if is_urgent {
                request.request.terms_mut().priority = 2 + self.requests.len() as i32;
            }
            let timeout = self.dice.percent(30).then(|| self.dice.duration());
            (request, Wait { timeout, for_nodes: self.dice.percent(8) })
        };
        self.requests.push((request.clone(), wait));
        Command::Wait(Box::new(request), wait)
    }

    /// The users of one tenant wait for the same amount, so that only the order tells who is served.
    fn colleagues(&mut self, auditor: &QueueAuditor, live: AllocationId) -> Command {
        let cpu = auditor.books.nodes["n0"].record.capacity.amounts[Cpu] / 2;
        let terms = Terms {
            tenant: TENANTS[0].into(),
            user: self.dice.pick(&["ada", "ada", "ada", "bob", "bob", ""]).into(),
            walltime: Some(Duration::from_secs(self.dice.pick(&[20, 20, 40]))),
            ..Terms::default()
        };
        let need = Need::Node(Demand::of(Amounts::default().with(Cpu, cpu)));
        match self.dice.below(100) {
            0..50 if auditor.waiting.len() < 10 => {
                self.wait_for(ResourceRequest { need, terms: Arc::new(terms), ..Default::default() })
            }
            0..75 => Command::Release(live),
            75 => self.broker(),
            _ => self.step_and_tick(),
        }
    }

    fn wait_for(&mut self, request: ResourceRequest) -> Command {
        let request = Keyed { key: format!("k{}", self.requests.len()).into(), ..request.into() };
        self.requests.push((request.clone(), Wait::default()));
        Command::Wait(Box::new(request), Wait::default())
    }

    fn resize(&mut self, old: &Allocation) -> Resize {
        let walltime = old.walltime.filter(|_| self.dice.percent(50)).map(|had| had + self.dice.duration());
        let more = |placed: &ResourceAllocated| {
            let (node, amounts) =
                (placed.node.clone(), Amounts::default().with(Cpu, Some(placed.amounts[Cpu] + 1000)));
            PlacementChange { node, part: Some(placed.part), amounts, ..PlacementChange::default() }
        };
        let plain =
            Resize { revision: old.revision(), fingerprint: self.now.0, walltime, ..Resize::default() };
        match self.dice.below(3) {
            0 => plain,
            1 => Resize { placements: old.placements.iter().map(more).collect(), ..plain },
            _ => Resize { walltime, add: Need::NoNode, ..self.dice.resize(old) },
        }
    }

    fn quota(&mut self) -> Command {
        let [limits, user_limits, booked_limits] =
            [100, 45, 2 * self.bookings].map(|chance| self.limits(chance));
        let dice = &mut self.dice;
        let quota = Quota {
            limits,
            user_limits,
            booked_limits,
            max_booking: dice.percent(self.bookings).then(|| Duration::from_secs(dice.pick(&[10, 60]))),
            max_priority: dice.percent(15).then_some(0),
            max_walltime: dice.percent(15).then_some(Duration::from_secs(20)),
            weight: dice.percent(30).then_some(3000),
            borrow: Some(dice.percent(50)),
            ..Quota::default()
        };
        Command::SetQuota(dice.pick(&TENANTS).into(), quota)
    }

    fn limits(&mut self, chance: usize) -> BTreeMap<Resource, u64> {
        let dice = &mut self.dice;
        let limits = [
            (Resource::Amount(Cpu), dice.pick(&[2000, 6000, 16_000]), 60),
            (Resource::Gpu, dice.pick(&[500, 2000]), 25),
            (Resource::Allocations, dice.pick(&[1, 4]), 20),
            (Resource::Pool(POOLS[0].into()), 2, 20),
        ];
        let limits = limits.into_iter().filter(|it| dice.percent(it.2 * chance / 100));
        limits.map(|(resource, most, _)| (resource, most)).collect()
    }

    fn operator(&mut self, id: AllocationId) -> Command {
        let at = self.dice.below(self.nodes);
        let name = format!("n{at}").into();
        match self.dice.below(12) {
            0 => Command::Drain(name),
            1..5 => Command::Undrain(name),
            5 => self.report(at),
            6 => Command::SetPool(self.dice.pick(&POOLS).into(), self.dice.pick(&[2, 6])),
            7 => Command::Revoke { id, force: self.dice.percent(60) },
            _ => {
                let (tenant, user) = (self.dice.pick(&TENANTS), self.dice.pick(&USERS));
                Command::Use(tenant.into(), user.into(), Hours { cpu: self.now.0.into(), gpu: 1 })
            }
        }
    }

    fn broker(&mut self) -> Command {
        if self.dice.percent(50) {
            return Command::Snapshot;
        }
        let outages: &[i64] =
            if self.bookings > 0 { &[0, 0, 700, 3000, 9000, 2 * DAY_MS] } else { &[0, 2 * DAY_MS] };
        self.offset_ms += self.dice.pick(outages);
        let advance = self.advance(0);
        self.planned.extend([advance, Command::Tick, Command::TickQueue]);
        Command::Restart { from_snapshot: self.dice.percent(50) }
    }
}
