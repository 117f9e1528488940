//! A quota's fields: their flags, their names in the API, and how people read them.

use std::time::Duration;

use allotment_api::{HasAmounts, pb};
use allotment_resources::Amount;
use allotment_resources::text::{parse_bandwidth, parse_cpus, parse_gpus, parse_size};

use crate::{args::flags, print::human};

const LIMITS: &str = "The most that its allocations may hold together";
const TERMS: &str = "Terms of each request";
const SHARING: &str = "Sharing";
/// The flag, and the field in the API, that go before the name of a limit on each user.
const PER_USER: (&str, &str) = ("per-user", "per_user");

/// Each flag but those of amounts, and its field in the API.
const FIELDS: [(&str, &str); 9] = [
    ("allocations", "allocations"),
    ("waiting", "waiting"),
    ("max-priority", "max_priority"),
    ("default-walltime", "default_walltime_ms"),
    ("max-walltime", "max_walltime_ms"),
    ("cpus-per-gpu", "cpu_millis_per_gpu"),
    ("memory-per-gpu", "memory_bytes_per_gpu"),
    ("weight", "weight"),
    ("borrow", "borrow"),
];

#[derive(clap::Args)]
pub struct QuotaArgs {
    /// Cores, such as 64 or 0.5
    #[arg(long, value_name = "N", value_parser = parse_cpus, allow_hyphen_values = true, help_heading = LIMITS)]
    cpus: Option<u64>,

    /// Memory, such as 512G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true, help_heading = LIMITS)]
    memory: Option<u64>,

    /// GPUs, such as 8 or 1.5
    #[arg(long, value_name = "N", value_parser = parse_gpus, allow_hyphen_values = true, help_heading = LIMITS)]
    gpus: Option<u64>,

    /// Scratch disk, such as 2T
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true, help_heading = LIMITS)]
    scratch: Option<u64>,

    /// Network bandwidth, such as 10Gbps
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth)]
    #[arg(allow_hyphen_values = true, help_heading = LIMITS)]
    bandwidth: Option<u64>,

    /// A counted resource of nodes, such as fpga=2; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted, help_heading = LIMITS)]
    resource: Vec<(String, u64)>,

    /// A count from a pool, such as matlab=4; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted, help_heading = LIMITS)]
    pool: Vec<(String, u64)>,

    /// Live allocations
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true, help_heading = LIMITS)]
    allocations: Option<u64>,

    /// Waiting requests
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true, help_heading = LIMITS)]
    waiting: Option<u64>,

    /// Put this command's limits, but for --waiting, on each user of the tenant, and have --unset name such limits
    #[arg(long, help_heading = LIMITS, conflicts_with_all = ["waiting", "weight", "borrow", "max_priority"])]
    #[arg(conflicts_with_all = ["default_walltime", "max_walltime", "cpus_per_gpu", "memory_per_gpu"])]
    per_user: bool,

    /// The highest priority
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = TERMS)]
    max_priority: Option<i32>,

    /// The walltime of a request that has none [default: the longest]
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    default_walltime: Option<Duration>,

    /// The longest walltime, up to which a holder may extend
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    max_walltime: Option<Duration>,

    /// Cores for each GPU, in a request that states none
    #[arg(long, value_name = "N", value_parser = parse_cpus, allow_hyphen_values = true, help_heading = TERMS)]
    cpus_per_gpu: Option<u64>,

    /// Memory for each GPU, in a request that states none
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true, help_heading = TERMS)]
    memory_per_gpu: Option<u64>,

    /// Its fair share beside other tenants', from 0.001 to 1000000 [default: 1]
    #[arg(long, value_name = "X", allow_hyphen_values = true, help_heading = SHARING)]
    weight: Option<f64>,

    /// Let requests that have a lease go over the limits on idle capacity, and be preempted
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, help_heading = SHARING)]
    borrow: Option<bool>,
}

impl QuotaArgs {
    /// What a field of `--unset` means beside these flags.
    pub fn unset(&self, field: String) -> String {
        if self.per_user && !field.starts_with(PER_USER.1) {
            format!("{}.{field}", PER_USER.1)
        } else {
            field
        }
    }

    pub fn into_quota(self) -> anyhow::Result<pb::Quota> {
        fn signed(amount: impl TryInto<i64>) -> i64 {
            amount.try_into().unwrap_or(i64::MAX)
        }
        let counts = |flag, pairs: Vec<(String, u64)>| {
            flags::distinct(flag, pairs.into_iter().map(|(name, count)| (name, signed(count))).collect())
        };
        let millis = |time: Duration| signed(time.as_nanos().div_ceil(1_000_000));
        let limits = pb::Limits {
            cpu_millis: self.cpus.map(signed),
            memory_bytes: self.memory.map(signed),
            scratch_bytes: self.scratch.map(signed),
            bandwidth_mbps: self.bandwidth.map(signed),
            gpu_millis: self.gpus.map(signed),
            resources: counts("--resource", self.resource)?,
            pools: counts("--pool", self.pool)?,
            allocations: self.allocations.map(signed),
        };
        let limits = if self.per_user && limits != pb::Limits::default() {
            pb::Quota { per_user: Some(limits), ..Default::default() }
        } else {
            limits.into()
        };
        Ok(pb::Quota {
            waiting: self.waiting.map(signed),
            max_priority: self.max_priority,
            default_walltime_ms: self.default_walltime.map(millis),
            max_walltime_ms: self.max_walltime.map(millis),
            cpu_millis_per_gpu: self.cpus_per_gpu.map(signed),
            memory_bytes_per_gpu: self.memory_per_gpu.map(signed),
            weight: self.weight,
            borrow: self.borrow,
            ..limits
        })
    }
}

fn fields() -> impl Iterator<Item = (&'static str, &'static str)> {
    human::by_flag("gpu_millis", Amount::field).into_iter().chain(FIELDS).chain([PER_USER])
}

/// The API's name for what `--unset` names, which may be that name already.
pub fn field(flag: &str) -> Result<String, String> {
    match flag.split_once('.') {
        Some((kind @ ("resource" | "pool"), name)) => return Ok(format!("{kind}s.{name}")),
        Some(("resources" | "pools", _)) => return Ok(flag.to_owned()),
        Some((first, limit)) if first == PER_USER.0 || first == PER_USER.1 => {
            return Ok(format!("{}.{}", PER_USER.1, field(limit)?));
        }
        _ => {}
    }
    let known = fields().find(|(known, field)| *known == flag.replace('_', "-") || *field == flag);
    known.map(|(_, field)| field.to_owned()).ok_or_else(|| {
        let flags = human::join(", ", fields().map(|(flag, _)| flag.to_owned()));
        format!("expected resource.NAME, pool.NAME, per-user.LIMIT or one of {flags}")
    })
}

/// Names the flag, before a message of the broker's that starts with a field, such as `quota.weight`.
pub fn blame(message: &str) -> String {
    let field = message.strip_prefix("quota.").and_then(|rest| rest.split(' ').next());
    match fields().find(|(_, known)| Some(*known) == field) {
        Some((flag, _)) => format!("invalid --{flag}: {message}"),
        None => message.to_owned(),
    }
}

/// Each field that is set, by its flag's name.
pub fn shown(quota: &pb::Quota) -> Vec<(String, String)> {
    let count = |count: i64| count.to_string();
    let limit = |amount: Amount| quota.amount(amount).map(|most| amount.format(most.unsigned_abs()));
    let amounts = human::by_flag(quota.gpu_millis.map(human::millis), limit);
    let values: [_; FIELDS.len()] = [
        quota.allocations.map(count),
        quota.waiting.map(count),
        quota.max_priority.map(|priority| priority.to_string()),
        quota.default_walltime_ms.map(human::duration),
        quota.max_walltime_ms.map(human::duration),
        quota.cpu_millis_per_gpu.map(human::millis),
        quota.memory_bytes_per_gpu.map(human::size),
        quota.weight.map(|weight| weight.to_string()),
        quota.borrow.map(|borrow| borrow.to_string()),
    ];
    let plain = amounts.into_iter().chain(FIELDS.map(|(flag, _)| flag).into_iter().zip(values));
    let plain = plain.filter_map(|(flag, value)| Some((flag.to_owned(), value?)));
    let named =
        [("resource", &quota.resources), ("pool", &quota.pools)].into_iter().flat_map(|(kind, limits)| {
            limits.iter().map(move |(name, most)| (format!("{kind}.{name}"), most.to_string()))
        });
    let per_user = quota.per_user.iter().flat_map(|limits| shown(&limits.clone().into()));
    plain.chain(named).chain(per_user.map(|(flag, most)| (format!("{}.{flag}", PER_USER.0), most))).collect()
}

/// `cpus 64, max-walltime 2d`.
pub fn in_a_line(quota: &pb::Quota) -> String {
    human::join(", ", shown(quota).into_iter().map(|(flag, value)| format!("{flag} {value}")))
}
