//! The API's values in words and units for people. The caller makes the result printable.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    time::Duration,
};

use allotment_api::{HasAmounts, pb};
use allotment_resources::Amount;
use allotment_resources::text::{format_duration, format_millis, format_size};
use jiff::{Timestamp, tz::TimeZone};

use crate::args::words::Word;

/// Thousandths of a core or a card.
pub const WHOLE: i64 = 1000;
/// As many as leave room for the rest of a line.
const NAMED: usize = 4;

pub fn millis(millis: i64) -> String {
    format_millis(millis.unsigned_abs())
}

pub fn size(bytes: i64) -> String {
    format_size(bytes.unsigned_abs())
}

pub fn duration(ms: i64) -> String {
    format_duration(Duration::from_millis(ms.unsigned_abs()))
}

/// Local time, to the second.
pub fn time(unix_ms: i64) -> String {
    local_time(unix_ms, "%F %T")
}

/// The same with its offset, for a time that may lie beyond a change of the clocks. It can be typed again.
pub fn zoned_time(unix_ms: i64) -> String {
    local_time(unix_ms, "%F %T%:z")
}

fn local_time(unix_ms: i64, form: &str) -> String {
    let local = |at: Timestamp| at.to_zoned_datetime(TimeZone::system()).strftime(form).to_string();
    Timestamp::from_millisecond(unix_ms).map(local).unwrap_or_default()
}

/// `45s`, `12m`, `3h20m`, `2d5h`: the larger a span, the coarser.
pub fn age(ms: i64) -> String {
    const SECOND: i64 = 1000;
    const MINUTE: i64 = 60 * SECOND;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    let step = match ms {
        ..MINUTE => SECOND,
        MINUTE..DAY => MINUTE,
        DAY.. => HOUR,
    };
    // Two machines' clocks may differ.
    duration(ms.max(0) / step * step)
}

/// `1 node`, `2 nodes`.
pub fn plural(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The amount, or nothing for zero.
pub fn nonzero(amount: i64, show: impl Fn(i64) -> String) -> String {
    if amount == 0 { String::new() } else { show(amount) }
}

/// The text, or nothing.
pub fn when(condition: bool, text: &str) -> String {
    if condition { text.to_owned() } else { String::new() }
}

/// Joins the parts that are not empty.
pub fn join(separator: &str, parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(separator)
}

/// `a=1, b=2`.
pub fn pairs(map: &BTreeMap<String, impl Display>) -> String {
    join(", ", map.iter().map(|(key, value)| format!("{key}={value}")))
}

/// A value for each amount and for GPUs, by the name of its flag, in the order in which they are shown.
pub type ByFlag<T = String> = [(&'static str, T); Amount::ALL.len() + 1];

pub fn by_flag<T: Clone>(gpus: T, value: impl Fn(Amount) -> T) -> ByFlag<T> {
    std::array::from_fn(|at| match at {
        0 => ("cpus", value(Amount::Cpu)),
        1 => ("memory", value(Amount::Memory)),
        2 => ("gpus", gpus.clone()),
        _ => (Amount::ALL[at - 1].name(), value(Amount::ALL[at - 1])),
    })
}

/// Each amount, or nothing for zero.
pub fn held(amounts: &impl HasAmounts, gpus: String) -> ByFlag {
    let units = amounts.amounts();
    by_flag(gpus, |amount| when(units[amount] > 0, &amount.format(units[amount])))
}

/// Each amount of a part beside that of the whole, or nothing where both are zero.
pub fn portions(
    part: &impl HasAmounts,
    gpu_millis: i64,
    whole: &pb::Amounts,
    beside: impl Fn(String, String) -> String,
) -> ByFlag {
    let gpus =
        when(gpu_millis != 0 || whole.gpu_millis != 0, &beside(millis(gpu_millis), millis(whole.gpu_millis)));
    let (part, whole) = (part.amounts(), whole.amounts());
    by_flag(gpus, |it| {
        when(part[it] > 0 || whole[it] > 0, &beside(it.format(part[it]), it.format(whole[it])))
    })
}

/// What an allocation holds over all of its nodes.
pub fn total(allocation: &pb::Allocation) -> pb::Amounts {
    sum(&allocation.placements)
}

pub fn sum(placements: &[pb::ResourceAllocated]) -> pb::Amounts {
    let sum = |amount| placements.iter().map(|it| it.amounts()[amount]).fold(0, u64::saturating_add);
    let mut total = pb::Amounts::default().with_amounts(sum);
    for placement in placements {
        total.gpu_millis += placement.gpus.iter().map(|gpu| i64::from(gpu.millis)).sum::<i64>();
        for (name, count) in &placement.resources {
            *total.resources.entry(name.clone()).or_default() += count;
        }
    }
    total
}

pub fn processes(placements: &[pb::ResourceAllocated]) -> i64 {
    placements.iter().map(|placement| i64::from(placement.processes)).sum()
}

pub fn has_parts(allocation: &pb::Allocation) -> bool {
    allocation.placements.iter().any(|placement| placement.part > 0)
}

/// Each once, though several parts may share a node.
pub fn nodes(allocation: &pb::Allocation) -> BTreeSet<&str> {
    allocation.placements.iter().map(|placement| placement.node.as_str()).collect()
}

/// `a,b`, or `a,b,c,d and 60 more`.
pub fn nodes_of(allocation: &pb::Allocation) -> String {
    some_of(nodes(allocation).into_iter())
}

/// The same for any names.
pub fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(NAMED);
    let named = join(",", names.take(NAMED).map(str::to_owned));
    named + &when(more > 0, &format!(" and {more} more"))
}

/// `12 CPU-hours`, or nothing without a walltime.
pub fn cost(allocation: &pb::Allocation) -> String {
    let cost = allocation.cost.unwrap_or_default();
    let hours = |hours: f64, unit| nonzero((hours * 1000.0).round() as i64, |n| plural(millis(n), unit));
    join(", ", [hours(cost.cpu_hours, "CPU-hour"), hours(cost.gpu_hours, "GPU-hour")])
}

/// `card 0 (GPU-5f2c)`, or `0.25 of card 0` where its id is its index.
pub fn gpu(gpu: &pb::GpuAllocated) -> String {
    with_aside(&card(gpu), &when(gpu.id != gpu.index.to_string(), &gpu.id))
}

/// The same without the id.
pub fn card(gpu: &pb::GpuAllocated) -> String {
    let part =
        if i64::from(gpu.millis) == WHOLE { String::new() } else { millis(gpu.millis.into()) + " of " };
    format!("{part}card {}", gpu.index)
}

/// Whatever an allocation's holder should know: that it is revoked, and its alerts.
pub fn troubles(allocation: &pb::Allocation) -> String {
    let alerts = allocation.alerts.iter().map(|alert| {
        join(": ", [alert.kind().word_or_unknown(), join(" ", [alert.node.clone(), alert.gpu_id.clone()])])
    });
    let revoked = when(allocation.revoked, &with_aside("revoked", &allocation.revoke_reason));
    join("; ", std::iter::once(revoked).chain(alerts))
}

/// Whether an allocation may be preempted, whether its client knows of it, its booking and its job.
pub fn standing(allocation: &pb::Allocation) -> String {
    let marks = [
        (allocation.preemptible, "preemptible"),
        (allocation.borrowed, "borrowed"),
        (allocation.uncollected, "not yet collected"),
        (!allocation.booking.is_empty(), &format!("in booking {}", allocation.booking)),
        (allocation.job_id != 0, &format!("of job {}", allocation.job_id)),
    ];
    join(", ", marks.map(|(applies, word)| when(applies, word)))
}

/// `12m as 3fa9c1-q42`, or nothing for an allocation that has not come from the queue.
pub fn waited(allocation: &pb::Allocation) -> String {
    when(
        !allocation.waiting_id.is_empty(),
        &format!("{} as {}", age(allocation.waited_ms), allocation.waiting_id),
    )
}

/// `2 CPUs, pool matlab=1`.
pub fn amounts_and_pools(of_nodes: Option<&pb::Amounts>, counts: &BTreeMap<String, i64>) -> String {
    join(", ", [of_nodes.map(ToString::to_string).unwrap_or_default(), pools(counts)])
}

/// `pool matlab=1`, or nothing without any.
pub fn pools(counts: &BTreeMap<String, i64>) -> String {
    when(!counts.is_empty(), &format!("pool {}", pairs(counts)))
}

/// `python (pid 4121, ada)`.
pub fn intruder(intruder: &pb::Intruder) -> String {
    let whose = join(", ", [format!("pid {}", intruder.pid), intruder.user.clone()]);
    join(" ", [intruder.command.clone(), format!("({whose})")])
}

/// `ready`, or `ready,drained`.
pub fn node_state(node: &pb::Node) -> String {
    node.state().word_or_unknown() + &when(node.drained, ",drained")
}

/// A title, and its lines indented; or nothing without any.
pub fn section(title: &str, lines: &str) -> String {
    when(!lines.is_empty(), &format!("{title}\n  {}", lines.replace('\n', "\n  ")))
}

/// `drained (new disks)`.
pub fn with_aside(what: &str, aside: &str) -> String {
    if aside.is_empty() { what.to_owned() } else { format!("{what} ({aside})") }
}
