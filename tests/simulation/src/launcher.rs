//! A client that makes random calls, and sometimes an operator's. It knows only what it has been answered.

use allotment_api::pb::{self, request_resources_response::Result as Decision};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::booker::Booker;
use crate::{Answer, Call, Dice, Ms};

/// Enough for a mass silence.
pub const NODES: usize = 5;
pub(crate) const POOL: &str = "licence";
const TENANTS: [&str; 2] = ["lab", "ci"];
pub(crate) const USERS: [&str; 3] = ["ada", "bob", "eve"];
/// With a few launchers, the cluster is then often full.
const MOST_HELD: usize = 4;

pub fn node_name(number: usize) -> String {
    format!("n{number}")
}

/// A tenant and a user.
pub(crate) fn owner(dice: &mut Dice) -> (String, String) {
    (TENANTS[dice.random_range(0..TENANTS.len())].into(), USERS[dice.random_range(0..USERS.len())].into())
}

pub(crate) fn job(processes: i64, threads: i64, has_gpus: bool) -> pb::Resources {
    pb::Resources {
        processes: Some(pb::Processes { count: Some(pb::processes::Count::PerSubmission(processes)) }),
        threads_per_process: Some(threads),
        gpus_per_process: has_gpus.then_some(1),
        ..Default::default()
    }
}

/// It is never released, so it is still there when a booking starts unless the broker preempts it.
fn is_service(held: &pb::Allocation) -> bool {
    held.preemptible && held.walltime_ms.is_none() && held.ttl_ms > Some(1500)
}

pub struct Launcher {
    dice: Dice,
    name: String,
    keys: u64,
    held: Vec<pb::Allocation>,
    waiting: Vec<String>,
    /// A few of its earlier calls, to make again.
    past: Vec<Call>,
    booker: Option<Booker>,
}

impl Launcher {
    pub fn new(seed: u64, name: String, books: bool) -> Self {
        Self {
            dice: Dice::seed_from_u64(seed),
            name,
            keys: 0,
            held: Vec::new(),
            waiting: Vec::new(),
            past: Vec::new(),
            booker: books.then(Booker::default),
        }
    }

    /// `unix_ms` is what it takes the broker's wall clock to show.
    pub fn next_call(&mut self, unix_ms: Ms) -> Call {
        if self.booker.is_some() && self.dice.random_ratio(1, 4) {
            let ask = self.ask();
            return self.booker.get_or_insert_default().next_call(&mut self.dice, unix_ms, ask);
        }
        let (held, waiting) =
            (self.held.choose(&mut self.dice).cloned(), self.waiting.choose(&mut self.dice).cloned());
        match (self.dice.random_range(0..100), held, waiting) {
            (0..30, Some(held), _) => Call::Renew(held.id),
            (30..42, Some(held), _) if !is_service(&held) => Call::Release(held.id),
            (30..42, Some(held), _) => Call::Renew(held.id),
            (42..48, Some(held), _) => self.resize(&held),
            (48, Some(held), _) => Call::Revoke { id: held.id, force: self.dice.random() },
            (49..51, Some(held), _) => {
                // As if its holder had died.
                self.held.retain(|other| other.id != held.id || other.ttl_ms.or(other.walltime_ms).is_none());
                Call::Renew(held.id)
            }
            (51..66, _, Some(id)) => Call::Collect(id),
            (66..68, _, Some(id)) => Call::Cancel(id),
            (68, _, Some(id)) => {
                self.waiting.retain(|other| *other != id);
                Call::List
            }
            (69..75, ..) if !self.past.is_empty() => {
                self.past[self.dice.random_range(0..self.past.len())].clone()
            }
            (75..80, ..) => self.operate(),
            (_, Some(held), _) if self.held.len() + self.waiting.len() >= MOST_HELD => {
                if self.dice.random() && !is_service(&held) {
                    Call::Release(held.id)
                } else {
                    Call::Renew(held.id)
                }
            }
            (_, _, Some(id)) if self.waiting.len() >= MOST_HELD => Call::Collect(id),
            _ => Call::Ask(Box::new(self.ask())),
        }
    }

    pub fn learn(&mut self, call: &Call, answer: &Answer) {
        self.booker.iter_mut().for_each(|booker| booker.learn(&mut self.dice, call, answer));
        if matches!(call, Call::Ask(_) | Call::Release(_) | Call::Resize(_) | Call::Book(_)) {
            self.past.insert(0, call.clone());
            self.past.truncate(2 * MOST_HELD);
        }
        if let Call::Collect(id) | Call::Cancel(id) = call {
            self.waiting.retain(|other| other != id);
        }
        let mut hold = |allocation: &pb::Allocation| {
            self.held.retain(|held| held.id != allocation.id);
            self.held.push(allocation.clone());
        };
        match (call, answer) {
            (_, Answer::Decided(response)) => match &response.result {
                Some(Decision::Allocation(allocation)) => hold(allocation),
                Some(Decision::Waiting(request)) if !self.waiting.contains(&request.id) => {
                    self.waiting.push(request.id.clone());
                }
                _ => {}
            },
            (_, Answer::Resized(response)) => {
                if let Some(pb::resize_response::Result::Allocation(allocation)) = &response.result {
                    hold(allocation);
                }
            }
            (Call::Release(id), _) => self.held.retain(|held| held.id != *id),
            (_, Answer::Renewed(renewal)) if renewal.status() == pb::RenewalStatus::Unknown => {
                self.held.retain(|held| held.id != renewal.id);
            }
            _ => {}
        }
    }

    fn ask(&mut self) -> pb::RequestResourcesRequest {
        let (dice, mut request) = (&mut self.dice, pb::ResourceRequest::default());
        self.keys += 1;
        request.key = format!("{}-{}", self.name, self.keys);
        (request.tenant, request.user) = owner(dice);
        if dice.random_ratio(1, 4) {
            request.job =
                Some(job(dice.random_range(2..=8), dice.random_range(1..=3), dice.random_ratio(1, 4)));
        } else {
            let cpu = *[250, 1000, 1000, 2000, 3000, 5000, 9000].choose(dice).expect("there are some");
            (request.cpu_millis, request.max_cpu_millis) =
                (Some(cpu), dice.random_ratio(1, 5).then_some(cpu + 1500));
            request.memory_bytes = dice.random_range(0..4) << 30;
            request.gpu = match dice.random_range(0..6) {
                0 => Some(pb::GpuRequest { count: dice.random_range(1..=2), ..Default::default() }),
                1 | 2 => {
                    Some(pb::GpuRequest { millis: 100 * dice.random_range(1..=7), ..Default::default() })
                }
                _ => None,
            };
        }
        if dice.random_ratio(1, 6) {
            request.pools.insert(POOL.into(), dice.random_range(1..=2));
        }
        request.ttl_ms = dice.random_ratio(3, 4).then(|| dice.random_range(600..2500));
        let must_end = request.ttl_ms.is_none();
        request.walltime_ms = (must_end || dice.random()).then(|| dice.random_range(500..5000));
        request.preemptible = !must_end && dice.random_ratio(1, 3);
        request.grace_ms = dice.random_ratio(1, 6).then(|| dice.random_range(1..600));
        request.priority = dice.random_range(0..3);
        let timeout_ms = dice.random::<bool>().then(|| dice.random_range(300..3000));
        let wait = dice.random_ratio(1, 3).then_some(pb::Wait { timeout_ms, for_nodes: false });
        pb::RequestResourcesRequest { request: Some(request), dry_run: false, wait }
    }

    fn resize(&mut self, held: &pb::Allocation) -> Call {
        let placement = held.placements.choose(&mut self.dice).expect("each request takes a node");
        let change = pb::PlacementChange {
            node: placement.node.clone(),
            cpu_millis: Some(500 * self.dice.random_range(1..=8)),
            ..Default::default()
        };
        let (id, revision) = (held.id.clone(), held.revision);
        Call::Resize(Box::new(pb::ResizeRequest {
            id,
            revision,
            placements: vec![change],
            ..Default::default()
        }))
    }

    fn operate(&mut self) -> Call {
        let dice = &mut self.dice;
        match dice.random_range(0..6) {
            0 | 1 => {
                Call::Drain { node: node_name(dice.random_range(0..NODES)), drained: dice.random_ratio(1, 4) }
            }
            2 => Call::SetPool(pb::SetPoolRequest { name: POOL.into(), capacity: dice.random_range(1..6) }),
            3 => {
                let cpu_millis = Some(1000 * dice.random_range(4..20));
                let per_user = Some(pb::Limits {
                    cpu_millis: Some(1000 * dice.random_range(3..16)),
                    gpu_millis: Some(500 * dice.random_range(1..5)),
                    allocations: Some(dice.random_range(2..8)),
                    ..Default::default()
                });
                let quota = Some(pb::Quota {
                    cpu_millis,
                    per_user,
                    borrow: Some(dice.random()),
                    ..Default::default()
                });
                Call::SetQuota(Box::new(pb::SetQuotaRequest {
                    tenant: TENANTS[0].into(),
                    quota,
                    ..Default::default()
                }))
            }
            4 => Call::Usage { by_user: dice.random() },
            _ => Call::List,
        }
    }
}
