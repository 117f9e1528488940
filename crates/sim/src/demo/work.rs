//! What the demo's launchers ask for, and how much of it they use.

use std::ops::Range;
use std::time::Duration;

use allotment_api::pb::{self, launcher_service_client::LauncherServiceClient};
use allotment_client::{Channel, Job, Request, Rule};
use allotment_resources::BUILTIN;
use futures_util::future::join_all;
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::TICK;
use super::bookings::COURSE;

pub(super) const POOL: (&str, i64) = ("solver-licences", 8);
/// Long beside a tick, so that a busy machine loses no lease.
const LEASE: Duration = Duration::from_secs(30);
/// Samples before a rule judges, so that findings come within seconds.
const PATIENCE: &str = "8";
/// So that the queue stays short, also after a visitor has drained every node.
const WAIT_MS: i64 = 180_000;

/// In ticks.
const HOUR: u64 = 3600;

/// Each is a little under what its tenant wants at high tide.
pub(super) fn quotas() -> [(&'static str, pb::Quota); 5] {
    let gpus = |cards: i64| pb::Quota { gpu_millis: Some(cards * 1000), ..Default::default() };
    let cpus = |cores: i64| pb::Quota { cpu_millis: Some(cores * 1000), ..Default::default() };
    [
        ("language", pb::Quota { weight: Some(2.0), ..gpus(88) }),
        ("vision", pb::Quota { borrow: Some(true), ..gpus(48) }),
        ("research", gpus(4)),
        ("physics", cpus(800)),
        ("ci", cpus(400)),
    ]
}

/// One kind of allocation. Amounts are those of each process.
pub(super) struct Kind {
    name: &'static str,
    tenant: &'static str,
    users: &'static [&'static str],
    /// How many run or wait at a usual time.
    pub usual: f64,
    /// In ticks.
    pub life: Range<u64>,
    selector: &'static str,
    cores: &'static [u32],
    gib_per_core: u32,
    gpu_millis: &'static [u32],
    /// Unless this is empty, it is a gang of one of these sizes.
    processes: &'static [u64],
    /// Batch requests wait, and have a walltime. The others are rejected if there is no room.
    is_batch: bool,
    /// Unless this is empty, its walltime is one of these, however soon it will end.
    hours: &'static [u64],
    booking: &'static str,
    preemptible: bool,
    licensed: bool,
    profiled: bool,
    /// The odds that its holder has walked away.
    idle_odds: f64,
}

const BUILD: Kind = Kind {
    name: "build",
    tenant: "ci",
    users: &["runner-1", "runner-2", "runner-3"],
    usual: 34.0,
    life: 8..30,
    selector: "class=cpu",
    cores: &[4, 8, 16],
    gib_per_core: 2,
    gpu_millis: &[0],
    processes: &[],
    is_batch: true,
    hours: &[],
    booking: "",
    preemptible: false,
    licensed: false,
    profiled: false,
    idle_odds: 0.0,
};

const TRAINING: Kind = Kind { life: 25..90, gib_per_core: 8, profiled: true, ..BUILD };

/// These give a timeline of hours something to show.
const LONG: Kind = Kind { usual: 3.0, life: 2 * HOUR..14 * HOUR, ..TRAINING };

/// The longest and the largest come first, so that they find room.
pub(super) const KINDS: [Kind; 12] = [
    Kind {
        name: "embed",
        tenant: "vision",
        users: &["indexer", "nightly"],
        selector: "class=a100",
        cores: &[16, 24],
        gpu_millis: &[2000],
        ..LONG
    },
    Kind {
        name: "climate",
        tenant: "physics",
        users: &["forecast"],
        cores: &[32, 48],
        gib_per_core: 3,
        ..LONG
    },
    Kind {
        name: "annotate",
        tenant: "genomics",
        users: &["curator"],
        usual: 2.0,
        selector: "class=mem",
        cores: &[16],
        ..LONG
    },
    Kind {
        name: "exercise",
        tenant: COURSE.1,
        users: &["student-1", "student-2", "student-3"],
        usual: 2.8,
        life: 40..150,
        selector: "class=a100",
        cores: &[8],
        gib_per_core: 4,
        gpu_millis: &[1000],
        booking: COURSE.0,
        ..BUILD
    },
    Kind {
        name: "pretrain",
        tenant: "language",
        users: &["trainer"],
        usual: 3.4,
        selector: "class=h100",
        cores: &[12],
        gpu_millis: &[1000],
        processes: &[16, 24],
        hours: &[2, 3],
        ..TRAINING
    },
    Kind {
        name: "finetune",
        tenant: "vision",
        users: &["sweep", "nightly"],
        usual: 22.0,
        selector: "class in (a100, h100)",
        cores: &[8, 16, 24],
        gpu_millis: &[1000, 2000, 2000, 4000],
        hours: &[1, 2, 3, 4],
        idle_odds: 0.12,
        ..TRAINING
    },
    Kind {
        name: "cfd",
        tenant: "physics",
        users: &["solver"],
        usual: 4.0,
        life: 20..60,
        cores: &[4],
        gib_per_core: 3,
        processes: &[24, 32, 48],
        licensed: true,
        ..BUILD
    },
    Kind {
        name: "assemble",
        tenant: "genomics",
        users: &["pipeline"],
        usual: 10.0,
        selector: "class=mem",
        cores: &[16, 32],
        gib_per_core: 20,
        ..TRAINING
    },
    Kind {
        name: "serve",
        tenant: "inference",
        users: &["autoscaler"],
        usual: 34.0,
        life: 20..80,
        is_batch: false,
        selector: "class in (l4, t4)",
        cores: &[2, 4],
        gib_per_core: 4,
        gpu_millis: &[250, 500, 500, 750],
        ..BUILD
    },
    Kind {
        name: "notebook",
        tenant: "research",
        users: &["guest-1", "guest-2", "guest-3", "guest-4"],
        usual: 8.0,
        life: 60..240,
        is_batch: false,
        selector: "class in (l4, t4)",
        cores: &[2, 4],
        gpu_millis: &[250, 500],
        idle_odds: 0.45,
        ..TRAINING
    },
    BUILD,
    Kind { name: "test", usual: 14.0, life: 4..12, cores: &[2, 4], preemptible: true, ..BUILD },
];

impl Kind {
    /// For work that will run for `life` ticks.
    pub fn call(&self, number: u64, life: u64, rng: &mut ChaCha8Rng) -> pb::RequestResourcesRequest {
        let mut request = self.request(number, rng).as_pb().clone();
        if self.is_batch {
            // As people do, it asks for a round time that is well over what it needs.
            let ticks = (life * 3 / 2).next_multiple_of(if life < HOUR / 2 { 15 } else { HOUR });
            let ticks = self.hours.choose(rng).map_or(ticks, |hours| hours * HOUR);
            request.walltime_ms = Some(ticks as i64 * TICK.as_millis() as i64);
            request.key = number.to_string();
        }
        let wait = self.is_batch.then_some(pb::Wait { timeout_ms: Some(WAIT_MS), for_nodes: false });
        pb::RequestResourcesRequest { request: Some(request), dry_run: false, wait }
    }

    fn request(&self, number: u64, rng: &mut ChaCha8Rng) -> Request {
        let (cores, gpu_millis) = (pick(self.cores, rng), pick(self.gpu_millis, rng));
        let mut request = Request::new().cpus(cores).memory_bytes(u64::from(cores * self.gib_per_core) << 30);
        if gpu_millis > 0 {
            request = request.gpus(gpu_millis / 1000).gpu_millis(gpu_millis % 1000);
        }
        if let Some(&count) = self.processes.choose(rng) {
            request = request.job(Job::new().processes(count));
        }
        if self.licensed {
            request = request.pool(POOL.0, 1);
        }
        if self.profiled {
            let rule = |name| Rule::custom(name, BUILTIN).parameter("patience", PATIENCE);
            request = request.rule(rule("IdleAllocation")).rule(rule("OverRequested"));
        }
        request =
            request.selector(self.selector).ttl(LEASE).booking(self.booking).preemptible(self.preemptible);
        request.tenant(self.tenant).user(pick(self.users, rng)).tag("name", format!("{}-{number}", self.name))
    }

    /// The part of its grant that its holder keeps busy.
    pub fn effort(&self, rng: &mut ChaCha8Rng) -> f64 {
        if rng.random_bool(self.idle_odds) { 0.0 } else { rng.random_range(0.45..0.92) }
    }
}

fn pick<T: Copy>(choices: &[T], rng: &mut ChaCha8Rng) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// One for each placement of each allocation, by its effort. A refusal means only that a visitor has ended or resized it.
pub(super) async fn send_samples(
    launcher: &LauncherServiceClient<Channel>,
    usage: impl Iterator<Item = (&pb::Allocation, f64)>,
    rng: &mut ChaCha8Rng,
) {
    let mut calls = Vec::new();
    for (allocation, effort) in usage {
        for placement in &allocation.placements {
            let call = pb::PushSamplesRequest {
                id: allocation.id.clone(),
                node: placement.node.clone(),
                samples: vec![sample(placement, effort, rng)],
            };
            let mut launcher = launcher.clone();
            calls.push(async move { launcher.push_samples(call).await });
        }
    }
    join_all(calls).await;
}

fn sample(placement: &pb::ResourceAllocated, effort: f64, rng: &mut ChaCha8Rng) -> pb::Sample {
    let mut busy = |granted: f64| granted * effort * rng.random_range(0.88..1.08);
    // An idle holder keeps its memory.
    let filled = |granted: i64| Some((granted as f64 * (0.3 + effort / 2.0)) as i64);
    let card = |card: &pb::GpuAllocated| pb::GpuSample {
        id: card.id.clone(),
        millis: Some(busy(card.millis.into()) as i32),
        memory_bytes: filled(card.memory_bytes),
    };
    pb::Sample {
        gpus: placement.gpus.iter().map(card).collect(),
        cpu_millis: Some(busy(placement.cpu_millis as f64) as i64),
        memory_bytes: filled(placement.memory_bytes),
        ..Default::default()
    }
}
