//! The model with a queue: a busy little cluster, in which clients wait and operators change quotas.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::*;
use allotment_resources::Amount::Cpu;
use allotment_resources::*;

use super::auditor::{Auditor, QueueAuditor};
use super::generate::{Dice, POOLS};
use super::{Command, Fault, LEDGER_ID, Store, chosen_seeds};
use crate::keyed::Keyed;

const STEPS: usize = 400;
const TENANTS: [&str; 3] = ["default", "lab", "ops"];
/// What the auditor must have had to judge.
const JUDGED: &str = "granted-from-queue borrowed Cancelled TimedOut Abandoned NotCollected too-late preempted \
    several-victims backfilled grew-beside-first extended-beside-first behind over-quota first-waits \
    others-wait no-victims midnight outage colleagues";

#[test]
fn a_queue_keeps_every_promise() {
    let (mut judged, chosen) = (Vec::new(), chosen_seeds());
    for seed in chosen.clone().unwrap_or(1..=48) {
        judged.extend(run(seed, |_| None).unwrap());
    }
    let missed: Vec<_> = JUDGED.split_whitespace().filter(|name| !judged.contains(name)).collect();
    assert!(chosen.is_some() || missed.is_empty(), "the run never met {missed:?}");
}

#[test]
fn the_auditor_of_the_queue_notices_each_fault() {
    let faults: [(&str, Fault); 5] = [
        ("quotas have no limits", |command| match command {
            Command::SetQuota(tenant, quota) => {
                Some(Command::SetQuota(tenant.clone(), Quota { limits: BTreeMap::new(), ..quota.clone() }))
            }
            _ => None,
        }),
        ("cancellations are dropped", |command| {
            matches!(command, Command::Cancel(_)).then_some(Command::Snapshot)
        }),
        ("waits never end", |command| matches!(command, Command::TickQueue).then_some(Command::Snapshot)),
        ("use is not counted", |command| matches!(command, Command::Use(..)).then_some(Command::Snapshot)),
        ("use is another user's", |command| match command {
            Command::Use(tenant, _, used) => Some(Command::Use(tenant.clone(), "ada".into(), *used)),
            _ => None,
        }),
    ];
    for (name, fault) in faults {
        assert!((1..=20).any(|seed| run(seed, fault).is_err()), "unnoticed: {name}");
    }
}

fn run(seed: u64, fault: Fault) -> Result<Vec<&'static str>, String> {
    let for_ever = Duration::from_secs(1 << 30);
    let settings = Settings {
        suspect_after: for_ever,
        lost_after: for_ever,
        notice: Duration::from_secs(seed % 2),
        wait_grace: Duration::from_secs(6),
        queue_patience: Duration::from_secs(30),
        share_half_life: Duration::from_secs(20),
        policy: Policy::ALL[seed as usize % Policy::ALL.len()],
        queue_policy: [QueuePolicy::Easy, QueuePolicy::Short, QueuePolicy::Easy, QueuePolicy::Fifo]
            [seed as usize / 3 % 4],
        ..Settings::default()
    };
    let (mut crowd, mut store) = (Crowd::new(seed), Store::new(settings.clone()));
    let (mut ledger, mut auditor) = (Ledger::new(LEDGER_ID, settings.clone()), QueueAuditor::new(settings));
    for step in 1..=STEPS {
        let command = crowd.next(&auditor);
        let checked = catch_unwind(AssertUnwindSafe(|| {
            match command {
                Command::Snapshot => store.snapshot(&ledger),
                Command::Restart { from_snapshot } => ledger = store.recover(from_snapshot, ledger.now()),
                _ => {}
            }
            let before = ledger.steps();
            let answer = fault(&command).as_ref().unwrap_or(&command).perform(&mut ledger, &BTreeMap::new());
            // A broker that starts has read the clock before it ends a call.
            if !matches!(command, Command::Restart { .. }) {
                ledger.settle();
            }
            assert!(
                ledger.steps() - before <= crate::MOST_STEPS,
                "Prompt: {} steps",
                ledger.steps() - before
            );
            let events = ledger.take_events();
            auditor.audit(&command, &answer, &events);
            store.append(&events);
            auditor.inspect(&ledger.view());
            store.assert_equals(&ledger);
            ledger.cross_check();
            if step == STEPS {
                store.assert_replays_at_any_cut(&ledger);
            }
        }));
        checked.map_err(|_| format!("ALLOT_MODEL_SEEDS={seed} fails at step {step}: {command:?}"))?;
    }
    Ok(auditor.judged.into_iter().collect())
}

/// Chooses the next command.
struct Crowd {
    dice: Dice,
    nodes: usize,
    /// In percent. Where either is zero, the auditor can tell more often who is first and when it will start.
    quotas: usize,
    preemptible: usize,
    now: Time,
    offset_ms: i64,
    requests: Vec<(Keyed, Wait)>,
    planned: VecDeque<Command>,
}

impl Crowd {
    fn new(seed: u64) -> Self {
        let nodes = 1 + seed as usize % 3;
        let mut dice = Dice::new(seed, nodes);
        let (quotas, preemptible) = (dice.pick(&[0, 100]), dice.pick(&[0, 20, 60]));
        let (offset_ms, requests, planned) = (DAY_MS - 30_500, Vec::new(), VecDeque::new());
        let mut crowd = Self { dice, nodes, quotas, preemptible, now: Time(0), offset_ms, requests, planned };
        let joins: Vec<_> = (0..nodes).map(|at| crowd.report(at)).collect();
        let pools = POOLS.map(|pool| Command::SetPool(pool.into(), 6));
        crowd.planned = [crowd.advance(0)].into_iter().chain(joins).chain(pools).collect();
        crowd
    }

    fn next(&mut self, auditor: &QueueAuditor) -> Command {
        if let Some(command) = self.planned.pop_front() {
            return command;
        }
        let live: Vec<_> = auditor.books.live.values().collect();
        let live = live.get(self.dice.below(live.len().max(1))).copied();
        let id = live.map_or(Auditor::id(1), |live| live.id);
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
            _ => {
                self.planned.extend([Command::Tick, Command::TickQueue]);
                let step = self.dice.pick(&[1, 999, 1000, 1000, 2000, 4000]);
                self.advance(step)
            }
        }
    }

    fn advance(&mut self, by: u64) -> Command {
        self.now.0 += by;
        Command::Advance { to: self.now, unix_ms: self.offset_ms + self.now.0 as i64 }
    }

    fn report(&mut self, at: usize) -> Command {
        let capacity = Arc::new(self.dice.capacity(format!("n{at}").into()));
        Command::Report(NodeReport { capacity, ..NodeReport::default() })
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
        let dice = &mut self.dice;
        let limits = [
            (Resource::Amount(Cpu), dice.pick(&[2000, 6000, 16_000]), 60),
            (Resource::Gpu, dice.pick(&[500, 2000]), 25),
            (Resource::Allocations, dice.pick(&[1, 4]), 20),
            (Resource::Pool(POOLS[0].into()), 2, 20),
        ];
        let limits =
            limits.into_iter().filter(|it| dice.percent(it.2)).map(|(resource, most, _)| (resource, most));
        let quota = Quota {
            limits: limits.collect(),
            user_limits: dice
                .percent(30)
                .then(|| (Resource::Amount(Cpu), dice.pick(&[1000, 4000])))
                .into_iter()
                .collect(),
            max_priority: dice.percent(15).then_some(0),
            max_walltime: dice.percent(15).then_some(Duration::from_secs(20)),
            weight: dice.percent(30).then_some(3000),
            borrow: Some(dice.percent(50)),
            ..Quota::default()
        };
        Command::SetQuota(dice.pick(&TENANTS).into(), quota)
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
                let (tenant, user) = (self.dice.pick(&TENANTS), self.dice.pick(&["", "ada"]));
                Command::Use(tenant.into(), user.into(), Hours { cpu: self.now.0.into(), gpu: 1 })
            }
        }
    }

    fn broker(&mut self) -> Command {
        if self.dice.percent(50) {
            return Command::Snapshot;
        }
        self.offset_ms += self.dice.pick(&[0, 2 * DAY_MS]);
        let advance = self.advance(0);
        self.planned.extend([advance, Command::Tick, Command::TickQueue]);
        Command::Restart { from_snapshot: self.dice.percent(50) }
    }
}
