//! Varied requests, each modelled on a random node of the fleet so that it could be granted.

use std::time::{Duration, SystemTime};

use allotment_api::pb;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::fleet::{Gpus, PATTERN, ZONES};

/// Small jobs are the common ones. The mean is about four cores.
pub const CPU_MILLIS: [i64; 8] = [500, 1000, 1000, 2000, 2000, 4000, 8000, 16_000];
const MIB_PER_CORE: [i64; 4] = [512, 1024, 2048, 4096];
/// A lease outlasts the run by this much, so that none needs renewing while filling or checking.
const LEASE_MARGIN: Duration = Duration::from_secs(3600);

/// Of requests that wait. Each is added to the length of a lease, so that none runs out.
const WALLTIME_HOURS: [Option<i64>; 8] =
    [Some(0), Some(0), Some(1), Some(3), Some(7), Some(23), Some(71), None];
/// A few tenants ask for most.
const TENANTS: [&str; 8] = ["vision", "vision", "vision", "speech", "speech", "genomics", "ci", "finance"];
const USERS_PER_TENANT: u32 = 5;
/// One waiting request in so many is for GPUs. That leaves some cards free when the CPUs are all taken, so
/// the queue does not end up with nothing but requests for cards.
const WAITING_PER_GPU_REQUEST: u32 = 32;

/// Of unlike requests.
const MANY_TENANTS: u32 = 10_000;

pub struct Workload {
    /// Makes each request differ from all others, so that nothing the broker remembers of one serves another.
    pub unlike: bool,
    pub rng: ChaCha8Rng,
    nodes: usize,
    gpus: Vec<&'static Gpus>,
    ttl_ms: i64,
    /// Starts from the clock, since a broker remembers the keys of an earlier run.
    next_key: u64,
}

impl Workload {
    pub fn new(nodes: usize, duration: Duration) -> Self {
        Self {
            unlike: false,
            rng: ChaCha8Rng::seed_from_u64(1),
            nodes,
            gpus: PATTERN.iter().take(nodes).filter_map(|machine| machine.gpus.as_ref()).collect(),
            ttl_ms: (duration + LEASE_MARGIN).as_millis() as i64,
            next_key: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        }
    }

    /// While GPUs are wanted, one request in two is for them. The other half keeps the run going
    /// when no card can be had.
    pub fn request(&mut self, wants_gpus: bool) -> pb::ResourceRequest {
        let mut request =
            if wants_gpus && self.rng.random() { self.for_gpus(false) } else { self.for_cpus() };
        self.complete(&mut request);
        if self.unlike {
            self.set_apart(&mut request);
        }
        request
    }

    fn set_apart(&mut self, request: &mut pb::ResourceRequest) {
        request.cpu_millis = Some(request.cpu_millis() - self.rng.random_range(0..400));
        request.memory_bytes -= self.rng.random_range(0..1 << 27);
        let or_else = if request.selector.is_empty() { "zone" } else { &request.selector };
        request.selector = ["owner=", &request.key, " or ", or_else].concat();
        request.tags.insert("job".to_owned(), request.key.clone());
        request.tenant = format!("team{}", self.rng.random_range(0..MANY_TENANTS));
    }

    /// A request that is to wait, with a tenant, a user and mostly a walltime. With a `selector`, it is for CPUs.
    pub(super) fn patient_request(&mut self, selector: Option<&str>) -> pb::ResourceRequest {
        let wants_gpus = selector.is_none() && self.rng.random_ratio(1, WAITING_PER_GPU_REQUEST);
        let mut request = if wants_gpus { self.for_gpus(false) } else { self.for_cpus() };
        self.complete(&mut request);
        request.selector = selector.map_or(request.selector, str::to_owned);
        request.walltime_ms = self.pick(&WALLTIME_HOURS).map(|hours| self.ttl_ms + hours * 3_600_000);
        request.tenant = self.pick(&TENANTS).to_owned();
        request.user = format!("user{}", self.rng.random_range(0..USERS_PER_TENANT));
        request
    }

    /// Gives a request memory to go with its CPUs, a key, and perhaps a lease.
    pub fn complete(&mut self, request: &mut pb::ResourceRequest) {
        request.memory_bytes = (request.cpu_millis() * self.pick(&MIB_PER_CORE) / 1000) << 20;
        request.ttl_ms = self.rng.random_ratio(1, 2).then_some(self.ttl_ms);
        self.next_key += 1;
        request.key = format!("{:x}", self.next_key);
    }

    /// The zone and the class of a random node.
    pub fn labels(&mut self) -> (&'static str, &'static str) {
        let like = self.rng.random_range(0..self.nodes);
        (ZONES[like % ZONES.len()], PATTERN[like % PATTERN.len()].class)
    }

    fn for_cpus(&mut self) -> pb::ResourceRequest {
        let cpu = self.pick(&CPU_MILLIS);
        let mut request = pb::ResourceRequest { cpu_millis: Some(cpu), ..Default::default() };
        let (zone, class) = self.labels();
        match self.rng.random_range(0..20) {
            0..2 => request.max_cpu_millis = Some(2 * cpu),
            2..4 => request.selector = ["zone=", zone].concat(),
            4 => request.selector = ["zone=", zone, " or class=", class].concat(),
            5 => request.scratch_bytes = 10 << 30,
            6 => request.bandwidth_mbps = 500,
            _ => {}
        }
        request
    }

    /// One in four names a model anyway.
    pub fn for_gpus(&mut self, names_model: bool) -> pb::ResourceRequest {
        let like = self.gpus[self.rng.random_range(0..self.gpus.len())];
        let mut gpu = pb::GpuRequest::default();
        if like.sharing.is_some() && self.rng.random_ratio(3, 4) {
            gpu.millis = self.pick(&[125, 250, 250, 500]);
        } else {
            gpu.count = self.pick(&[1, 1, 1, 1, 1, 2, 2, 4]).min(like.count / 2);
        }
        if names_model || self.rng.random_ratio(1, 4) {
            gpu.models = vec![like.model.to_owned()];
        }
        // Four cores to a card.
        let cpu_millis = Some(4 * i64::from(1000 * gpu.count + gpu.millis));
        pb::ResourceRequest { cpu_millis, gpu: Some(gpu), ..Default::default() }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())]
    }
}
