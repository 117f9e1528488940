//! A quota's fields: their flags, their names in the API, and how people read them.

use std::time::Duration;

use allotment_api::{HasAmounts, pb};
use allotment_resources::Amount;
use allotment_resources::text::{parse_bandwidth, parse_cpus, parse_gpus, parse_size};

use crate::{args::flags, print::human};

const LIMITS: &str = "The most that its allocations may hold together";
const TERMS: &str = "Terms of each request";
const SHARING: &str = "Sharing";
/// The flag, and the field in the API, that go before the name of a limit on each user, and of one on bookings.
const SCOPES: [(&str, &str); 2] = [("per-user", "per_user"), ("booked", "booked")];
/// The flags that those do not go with.
const NOT_LIMITS: [&str; 8] = [
    "waiting",
    "weight",
    "borrow",
    "max_priority",
    "default_walltime",
    "max_walltime",
    "cpus_per_gpu",
    "memory_per_gpu",
];

/// Each flag but those of amounts, and its field in the API.
const FIELDS: [(&str, &str); 10] = [
    ("allocations", "allocations"),
    ("waiting", "waiting"),
    ("max-priority", "max_priority"),
    ("default-walltime", "default_walltime_ms"),
    ("max-walltime", "max_walltime_ms"),
    ("cpus-per-gpu", "cpu_millis_per_gpu"),
    ("memory-per-gpu", "memory_bytes_per_gpu"),
    ("weight", "weight"),
    ("borrow", "borrow"),
    ("max-booking", "max_booking_ms"),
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
    #[arg(long, help_heading = LIMITS, conflicts_with_all = NOT_LIMITS, conflicts_with = "max_booking")]
    per_user: bool,

    /// The same, on the sum of the tenant's bookings; --allocations then counts bookings
    #[arg(long, help_heading = LIMITS, conflicts_with_all = NOT_LIMITS, conflicts_with = "per_user")]
    booked: bool,

    /// The longest that one booking may last [default: the longest walltime]
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    max_booking: Option<Duration>,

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
        match SCOPES.iter().zip([self.per_user, self.booked]).find(|(_, is_chosen)| *is_chosen) {
            Some(((_, scope), _)) if !field.starts_with(scope) && field != "max_booking_ms" => {
                format!("{scope}.{field}")
            }
            _ => field,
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
        let limits = match limits {
            limits if limits == pb::Limits::default() => pb::Quota::default(),
            limits if self.per_user => pb::Quota { per_user: Some(limits), ..Default::default() },
            limits if self.booked => pb::Quota { booked: Some(limits), ..Default::default() },
            limits => limits.into(),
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
            max_booking_ms: self.max_booking.map(millis),
            ..limits
        })
    }
}

fn fields() -> impl Iterator<Item = (&'static str, &'static str)> {
    human::by_flag("gpu_millis", Amount::field).into_iter().chain(FIELDS).chain(SCOPES)
}

/// The API's name for what `--unset` names, which may be that name already.
pub fn field(flag: &str) -> Result<String, String> {
    match flag.split_once('.') {
        Some((kind @ ("resource" | "pool"), name)) => return Ok(format!("{kind}s.{name}")),
        Some(("resources" | "pools", _)) => return Ok(flag.to_owned()),
        Some((first, limit))
            if let Some((_, scope)) = SCOPES.iter().find(|it| first == it.0 || first == it.1) =>
        {
            return Ok(format!("{scope}.{}", field(limit)?));
        }
        _ => {}
    }
    let known = fields().find(|(known, field)| *known == flag.replace('_', "-") || *field == flag);
    known.map(|(_, field)| field.to_owned()).ok_or_else(|| {
        let flags = human::join(", ", fields().map(|(flag, _)| flag.to_owned()));
        format!("expected resource.NAME, pool.NAME, per-user.LIMIT, booked.LIMIT or one of {flags}")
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
        quota.max_booking_ms.map(human::duration),
    ];
    let plain = amounts.into_iter().chain(FIELDS.map(|(flag, _)| flag).into_iter().zip(values));
    let plain = plain.filter_map(|(flag, value)| Some((flag.to_owned(), value?)));
    let named =
        [("resource", &quota.resources), ("pool", &quota.pools)].into_iter().flat_map(|(kind, limits)| {
            limits.iter().map(move |(name, most)| (format!("{kind}.{name}"), most.to_string()))
        });
    let scoped = SCOPES.into_iter().zip([&quota.per_user, &quota.booked]).flat_map(|((scope, _), limits)| {
        let limits = limits.iter().flat_map(|limits| shown(&limits.clone().into()));
        limits.map(move |(flag, most)| (format!("{scope}.{flag}"), most))
    });
    plain.chain(named).chain(scoped).collect()
}

/// `cpus 64, max-walltime 2d`.
pub fn in_a_line(quota: &pb::Quota) -> String {
    human::join(", ", shown(quota).into_iter().map(|(flag, value)| format!("{flag} {value}")))
}
