//! Random nodes and requests. Many amounts are one unit off a round one, where an index could slip.

use std::{sync::Arc, time::Duration};

use allotment_ledger::{Allocation, PlacementChange, Resize};
use allotment_resources::Amount::{Cpu, Memory, Scratch};
use allotment_resources::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::keyed::Keyed;

pub const POOLS: [&str; 2] = ["matlab", "vpn"];
const GIB: u64 = 1 << 30;
const MODELS: [&str; 3] = ["T4", "A100", "l4"];
const IMAGES: [&str; 2] = ["cuda", "debian"];
const EVALUATORS: [&str; 2] = ["judge", "lint"];
const RESOURCES: [&str; 2] = ["fpga", "nic"];
const LABELS: [&str; 4] = ["zone", "disk", "spot", "instance_type"];
const VALUES: [&str; 3] = ["a", "b", "c"];

/// A round quantity of it: a core, a GiB, or the like.
fn unit(amount: Amount) -> u64 {
    8 * amount.step()
}

pub struct Dice {
    rng: ChaCha8Rng,
    nodes: usize,
}

impl Dice {
    pub fn new(seed: u64, nodes: usize) -> Self {
        Self { rng: ChaCha8Rng::seed_from_u64(seed), nodes }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.rng.random_range(0..bound)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn maybe<T>(&mut self, chance: usize, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.percent(chance).then(|| make(self))
    }

    fn some(&mut self, chance: usize, names: &[&str]) -> Vec<Name> {
        names.iter().filter(|_| self.percent(chance)).map(|&name| name.into()).collect()
    }

    fn counts(&mut self, chance: usize, names: &[&str], counts: &[u64]) -> NameMap<Count> {
        self.some(chance, names).into_iter().map(|name| (name, Count(self.pick(counts)))).collect()
    }

    fn near(&mut self, multiples: &[u64], unit: u64) -> u64 {
        (self.pick(multiples) * unit).saturating_add_signed(self.pick(&[0, 0, 0, 0, 0, 0, 1, -1]))
    }

    /// Now and then, one that no node has.
    pub fn node_name(&mut self) -> Name {
        let number = if self.percent(5) { self.nodes } else { self.below(self.nodes) };
        format!("n{number}").into()
    }

    pub fn capacity(&mut self, name: Name) -> NodeCapacity {
        // Most of a large cluster is too small for most requests, so that searches go far and it fills.
        let is_tiny = self.nodes > 100 && self.percent(92);
        let (mut card, cards) = (self.card(), if is_tiny { 0 } else { self.pick(&[0, 1, 2, 4, 8]) });
        let gpus = (0..cards).map(|index| {
            if self.percent(20) {
                card = self.card();
            }
            let links = self.some(10, &["g0", "g3", "g6"]).into();
            GpuDevice {
                id: format!("g{index}").into(),
                index,
                links,
                unhealthy: self.percent(8),
                intruders: self.intruders(8),
                ..card.clone()
            }
        });
        NodeCapacity {
            gpus: gpus.collect(),
            address: format!("{name}.example").into(),
            name,
            amounts: Amounts::from_fn(|amount| {
                let multiples: &[u64] = match amount {
                    Cpu if is_tiny => &[0, 1],
                    Cpu => &[4, 9, 16, 37],
                    Memory => &[4, 11, 16, 64],
                    _ => &[0, 10, 100],
                };
                self.near(multiples, unit(amount))
            }),
            performance: Performance(self.pick(&[500, 1000, 1000, 1010, 2000])),
            images: self.some(60, &IMAGES).into(),
            evaluator_images: self.some(45, &EVALUATORS).into(),
            labels: self.some(60, &LABELS).into_iter().map(|key| (key, self.pick(&VALUES).into())).collect(),
            resources: self.counts(50, &RESOURCES, &[0, 1, 3, 9]),
        }
    }

    fn card(&mut self) -> GpuDevice {
        let sharing = self.maybe(65, |dice| GpuSharingConfig {
            gpu_sharing_strategy: dice.pick(&[GpuSharingStrategy::TimeSharing, GpuSharingStrategy::Mps]),
            max_shared_clients_per_gpu: dice.pick(&[1, 2, 3, 7, 48]),
        });
        let memory = Bytes(self.pick(&[0, 15, 16, 40]) * GIB);
        GpuDevice { model: self.pick(&MODELS).into(), memory, sharing, ..GpuDevice::default() }
    }

    pub fn intruders(&mut self, chance: usize) -> Box<[Intruder]> {
        let count = self.maybe(chance, |dice| dice.pick(&[1, 1, 2])).unwrap_or(0);
        (0..count)
            .map(|at| Intruder { pid: 7000 + at, user: "eve".into(), command: "miner".into() })
            .collect()
    }

    fn rules(&mut self, need: &Need) -> Box<[Arc<ProfilerRuleConfiguration>]> {
        // As for sets, the auditor would take too long over a gang's companions in a large cluster.
        let may_be_custom = self.nodes <= 100 || !matches!(need, Need::Parts(_));
        let count = self.maybe(30, |dice| dice.pick(&[1, 1, 2, 3])).unwrap_or(0);
        let rule = |at| {
            let image = self.maybe(if may_be_custom { 70 } else { 0 }, |dice| dice.pick(&EVALUATORS));
            Arc::new(ProfilerRuleConfiguration {
                rule_configuration_name: format!("r{at}").into(),
                rule_evaluator_image: image.unwrap_or(BUILTIN).into(),
                instance_type: self.maybe(15, |dice| dice.pick(&VALUES)).unwrap_or_default().into(),
                volume_size_in_gb: self.pick(&[0, 0, 0, 0, 5, 6, 60]),
                ..ProfilerRuleConfiguration::default()
            })
        };
        (0..count).map(rule).collect()
    }

    pub fn verdict(&mut self) -> Verdict {
        use RuleStatus::*;
        let status =
            self.pick(&[InProgress, Stopping, IssuesFound, IssuesFound, NoIssuesFound, Error, Stopped]);
        Verdict { status, message: self.pick(&["", "seen"]).into(), ..Verdict::default() }
    }

    pub fn duration(&mut self) -> Duration {
        Duration::from_secs(self.pick(&[1, 2, 5, 20]))
    }

    pub fn request(&mut self) -> Keyed {
        let pools = self.counts(12, &POOLS, &[1, 1, 2, 5]);
        let mut need = if pools.is_empty() || self.percent(70) { self.need() } else { Need::NoNode };
        let rules = self.rules(&need);
        // Or few jobs would compete with their companions.
        if let Need::Node(demand) = &mut need
            && !rules.is_empty()
            && self.percent(50)
        {
            let (scratch, cpu) = (self.pick(&[0, 5, 10]) * GIB, self.pick(&[1, 4, 9]) * 1000);
            let amounts = Amounts::default().with(Cpu, cpu).with(Scratch, scratch);
            *demand = Demand { more_cpu: 9000 - cpu, exclusive: self.percent(40), ..Demand::of(amounts) };
        }
        let key = self.maybe(50, |dice| format!("k{}", dice.below(60)).into()).unwrap_or_default();
        let fingerprint = self.rng.random();
        let terms = Arc::new(Terms {
            ttl: self.maybe(40, Self::duration),
            walltime: self.maybe(25, Self::duration),
            grace: self.maybe(15, Self::duration),
            tenant: self.pick(&["default", "lab"]).into(),
            user: self.pick(&["", "ada"]).into(),
            tags: self.some(20, &["job"]).into_iter().map(|key| (key, "x".into())).collect(),
            priority: self.pick(&[0, 0, -3]),
            holder: self.maybe(25, |dice| {
                let (node, boot_id) = (dice.node_name(), "first".into());
                Box::new(Holder { node, boot_id, pid_namespace: 1, mark: 2, container_runtime: None })
            }),
            supervised: self.percent(10),
            ..Terms::default()
        });
        Keyed {
            request: ResourceRequest { rules, need, pools, terms, ..ResourceRequest::default() },
            key,
            fingerprint,
        }
    }

    fn need(&mut self) -> Need {
        match self.below(10) {
            0..2 => self.set(1),
            // The auditor tries every mix on every node, which takes too long in a large cluster.
            2..4 if self.nodes <= 100 => {
                let parts = self.pick(&[2, 2, 3]);
                self.set(parts)
            }
            _ => Need::Node(self.demand()),
        }
    }

    fn set(&mut self, parts: usize) -> Need {
        let within = self.maybe(if parts > 1 { 15 } else { 0 }, Self::label);
        let sizes: &[u64] = if parts > 1 { &[1, 1, 2, 3] } else { &[1, 2, 3, 4, 5, 7, 12] };
        let parts = (0..parts).map(|_| self.part(sizes, &within)).collect();
        Need::Parts(Box::new(Parts { parts, within }))
    }

    fn label(&mut self) -> Name {
        self.pick(&["zone", "zone", "disk", "name"]).into()
    }

    /// As the API lets it through.
    fn part(&mut self, sizes: &[u64], set_within: &Option<Name>) -> Part {
        let (processes, mut demand) = (self.pick(sizes), self.demand());
        // Most parts are plain, or few sets would get as far as competing for room.
        if self.percent(65) {
            let (cpu, gpu) = (self.near(&[1, 2, 3, 4, 7], 1000), demand.gpu.filter(|_| self.percent(50)));
            demand = Demand {
                amounts: Amounts::default().with(Cpu, cpu),
                gpu,
                exclusive: self.percent(14),
                preferred_nodes: demand.preferred_nodes,
                ..Demand::default()
            };
        }
        if processes > 1 {
            demand.more_cpu = 0;
            for gpu in demand.gpu.iter_mut().filter(|gpu| !matches!(gpu.amount, GpuAmount::Cards { .. })) {
                gpu.amount = GpuAmount::Cards { count: 1, min_memory: Bytes(0) };
            }
        }
        let within = self.maybe(35, Self::label);
        for label in within.iter().chain(set_within) {
            let terms = demand.selector.take().into_iter().chain([Selector::Has(label.clone())]);
            demand.selector = Some(Selector::And(terms.collect()));
        }
        let each = self.pick(&[1, 2, 2, 3, 4]).min(processes);
        let layout = self.pick(&[Layout::Pack, Layout::Spread, Layout::PerNode(each)]);
        Part { demand, processes, layout, within }
    }

    pub fn resize(&mut self, old: &Allocation) -> Resize {
        let add = self.maybe(15, |dice| dice.set(1)).unwrap_or_default();
        let changes = if add == Need::NoNode { self.pick(&[1, 1, 2]).min(old.placements.len()) } else { 0 };
        let first = self.below(old.placements.len().max(1));
        let change = |at: usize| {
            let at = (first + at * usize::from(self.percent(95))) % old.placements.len();
            self.change(&old.placements[at])
        };
        let mut placements: Vec<_> = (0..changes).map(change).collect();
        // The ledger chooses cards for one placement after another, so only one gain of GPU is exact.
        placements.iter_mut().skip(1).for_each(|later| (later.gpu, later.processes) = (None, None));
        Resize {
            memory_in_use: Vec::new(),
            revision: old
                .revision()
                .saturating_add_signed(self.maybe(8, |dice| dice.pick(&[-1, 1])).unwrap_or(0)),
            fingerprint: self.rng.random(),
            placements,
            pools: self.counts(if old.details.pools.is_empty() { 5 } else { 40 }, &POOLS, &[0, 1, 2, 7]),
            add,
            walltime: None,
        }
    }

    fn change(&mut self, old: &ResourceAllocated) -> PlacementChange {
        let which = PlacementChange {
            node: self
                .maybe(8, |dice| dice.maybe(30, Self::node_name).unwrap_or_default())
                .unwrap_or(old.node.clone()),
            part: self.percent(70).then_some(old.part),
            ..PlacementChange::default()
        };
        if self.percent(15) {
            return PlacementChange { release: true, ..which };
        }
        let gpu_chance = if old.gpus.is_empty() { 15 } else { 60 };
        let gpu = self.maybe(gpu_chance, |dice| GpuMillis(dice.pick(&[0, 100, 500, 999, 1000, 2000, 3000])));
        let held = old.gpus.iter().map(|gpu| gpu.id.as_str());
        let cards: Vec<_> = held.chain(self.percent(5).then_some("g7")).collect();
        PlacementChange {
            processes: self.maybe(25, |dice| dice.pick(&[1, 2, 3])),
            amounts: Amounts::from_fn(|amount| {
                let (chance, multiples): (_, &[u64]) = match amount {
                    Cpu => (45, &[0, 1, 2, 4, 9]),
                    Memory => (20, &[0, 1, 4, 11]),
                    _ => (8, &[0, 5, 10]),
                };
                self.maybe(chance, |dice| dice.near(multiples, unit(amount)))
            }),
            release_gpus: self.some(if gpu.is_none() { 40 } else { 0 }, &cards),
            gpu,
            resources: self.counts(8, &RESOURCES, &[0, 1, 3]),
            ..which
        }
    }

    fn demand(&mut self) -> Demand {
        Demand {
            amounts: Amounts::from_fn(|amount| match amount {
                Cpu => self.near(&[0, 1, 2, 2, 4, 9, 18], 500),
                Memory => self.near(&[0, 0, 1, 2, 4, 11], GIB),
                _ => self.maybe(15, |dice| dice.near(&[5, 10], unit(amount))).unwrap_or(0),
            }),
            more_cpu: self.pick(&[0, 0, 0, 700, 9000]),
            gpu: self.maybe(40, Self::gpu_request),
            resources: self.counts(6, &RESOURCES, &[1, 2, 9]),
            image: self.maybe(10, |dice| dice.pick(&IMAGES).into()),
            evaluator: None,
            selector: self.maybe(20, |dice| dice.selector(2)),
            min_performance: Performance(self.maybe(10, |dice| dice.near(&[1, 2], 1000)).unwrap_or(0)),
            exclusive: self.percent(5),
            preferred_nodes: (0..self.pick(&[0, 0, 0, 0, 1, 3])).map(|_| self.node_name()).collect(),
        }
    }

    pub fn gpu_request(&mut self) -> GpuRequest {
        let amount = match self.below(6) {
            0 | 1 => GpuAmount::Cards {
                count: self.pick(&[1, 1, 2, 4]),
                min_memory: Bytes(self.pick(&[0, 0, 0, 16 * GIB])),
            },
            2 | 3 => GpuAmount::Fraction(GpuMillis(self.pick(&[1, 250, 334, 460, 500, 667, 999]))),
            4 => GpuAmount::Shares(self.pick(&[1, 1, 2, 3, 20])),
            _ => GpuAmount::Memory(Bytes(self.near(&[1, 8, 15, 20], GIB))),
        };
        GpuRequest { amount, models: self.some(12, &["t4", "A100", "L4"]).into(), no_instances: false }
    }

    fn selector(&mut self, depth: u32) -> Selector {
        let terms = |dice: &mut Self| (0..2).map(|_| dice.selector(depth - 1)).collect();
        match self.below(if depth == 0 { 4 } else { 8 }) {
            0 => Selector::Has(self.pick(&["zone", "spot", "name", "unknown"]).into()),
            1 => {
                let mut names = [self.node_name(), self.node_name()];
                names.sort();
                Selector::In("name".into(), names.into())
            }
            2 | 3 => Selector::In(self.pick(&LABELS).into(), self.some(60, &VALUES).into()),
            4 | 5 => Selector::Not(Box::new(self.selector(depth - 1))),
            6 => Selector::And(terms(self)),
            _ => Selector::Or(terms(self)),
        }
    }
}
