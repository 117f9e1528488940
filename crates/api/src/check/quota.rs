//! Checks a change to a quota.

use std::collections::BTreeMap;

use allotment_ledger::{Quota, Resource};
use allotment_resources::limits::{MAX_BYTES, MAX_CPU_MILLIS, MAX_ENTRIES};
use allotment_resources::{Amount, Bytes, Millicores};

use super::{Checked, Invalid, Within, at_most, counts_or_zeros, duration, name, optional, scaled};
use crate::{HasAmounts, pb};

const WEIGHT_PARTS: u64 = 1000;
const MAX_WEIGHT: u64 = 1_000_000 * WEIGHT_PARTS;

/// What `old` is to become.
pub fn quota(old: Option<&Quota>, call: &pb::SetQuotaRequest) -> Checked<Quota> {
    let mut kept = old.filter(|_| !call.replace).cloned().unwrap_or_default();
    at_most("unset", call.unset.len(), 8 * MAX_ENTRIES)?;
    call.unset.iter().try_for_each(|field| unset(&mut kept, field))?;
    let quota = fields(&call.quota.clone().unwrap_or_default()).within("quota")?.or(&kept);
    few_enough(&quota.limits).within("quota")?;
    few_enough(&quota.user_limits).within("quota.per_user")?;
    few_enough(&quota.booked_limits).within("quota.booked")?;
    if quota.default_walltime.zip(quota.max_walltime).is_some_and(|(usual, most)| usual > most) {
        return Err(Invalid::new(
            "quota.default_walltime_ms",
            "would be more than max_walltime_ms; change both",
        ));
    }
    Ok(quota)
}

fn few_enough(limits: &BTreeMap<Resource, u64>) -> Checked<()> {
    let count = |kind: fn(&&Resource) -> bool| limits.keys().filter(kind).count();
    at_most("resources", count(|it| matches!(it, Resource::Named(_))), MAX_ENTRIES)?;
    at_most("pools", count(|it| matches!(it, Resource::Pool(_))), MAX_ENTRIES)
}

fn limits(quota: &pb::Quota) -> Checked<BTreeMap<Resource, u64>> {
    let mut limits = BTreeMap::new();
    let amounts = Amount::ALL.map(|it| (it.field(), Resource::Amount(it), quota.amount(it)));
    let others = [
        ("gpu_millis", Resource::Gpu, quota.gpu_millis),
        ("allocations", Resource::Allocations, quota.allocations),
    ];
    for (field, resource, value) in amounts.into_iter().chain(others) {
        limits.extend(optional(field, value, 0..=i64::MAX as u64)?.map(|most| (resource, most)));
    }
    let (resources, pools) =
        (counts_or_zeros("resources", &quota.resources)?, counts_or_zeros("pools", &quota.pools)?);
    limits.extend(resources.iter().map(|(name, most)| (Resource::Named(name.clone()), most.0)));
    limits.extend(pools.iter().map(|(name, most)| (Resource::Pool(name.clone()), most.0)));
    Ok(limits)
}

fn fields(quota: &pb::Quota) -> Checked<Quota> {
    let weight = quota.weight.map(|weight| scaled("weight", weight, WEIGHT_PARTS, MAX_WEIGHT)).transpose()?;
    if weight == Some(0) {
        return Err(Invalid::new("weight", "must be at least 0.001"));
    }
    Ok(Quota {
        limits: limits(quota)?,
        max_waiting: optional("waiting", quota.waiting, 0..=i64::MAX as u64)?,
        max_priority: quota.max_priority,
        default_walltime: duration("default_walltime_ms", quota.default_walltime_ms)?,
        max_walltime: duration("max_walltime_ms", quota.max_walltime_ms)?,
        cpu_per_gpu: optional("cpu_millis_per_gpu", quota.cpu_millis_per_gpu, 1..=MAX_CPU_MILLIS)?
            .map(Millicores),
        memory_per_gpu: optional("memory_bytes_per_gpu", quota.memory_bytes_per_gpu, 0..=MAX_BYTES)?
            .map(Bytes),
        weight,
        borrow: quota.borrow,
        user_limits: limits(&quota.per_user.clone().unwrap_or_default().into()).within("per_user")?,
        booked_limits: limits(&quota.booked.clone().unwrap_or_default().into()).within("booked")?,
        max_booking: duration("max_booking_ms", quota.max_booking_ms)?,
    })
}

/// What the field of that name limits, if it is a limit.
fn limited(field: &str) -> Checked<Option<Resource>> {
    Ok(match field.split_once('.').unwrap_or((field, "")) {
        ("gpu_millis", "") => Some(Resource::Gpu),
        ("allocations", "") => Some(Resource::Allocations),
        ("resources", its) => Some(Resource::Named(name("unset", its)?)),
        ("pools", its) => Some(Resource::Pool(name("unset", its)?)),
        _ => Amount::ALL.into_iter().find(|it| it.field() == field).map(Resource::Amount),
    })
}

fn unset(quota: &mut Quota, field: &str) -> Checked<()> {
    let (limits, limit) = match field.split_once('.') {
        Some(("per_user", limit)) => (&mut quota.user_limits, limit),
        Some(("booked", limit)) => (&mut quota.booked_limits, limit),
        _ => (&mut quota.limits, field),
    };
    match field {
        _ if let Some(resource) = limited(limit)? => _ = limits.remove(&resource),
        "per_user" => quota.user_limits.clear(),
        "booked" => quota.booked_limits.clear(),
        "max_booking_ms" => quota.max_booking = None,
        "waiting" => quota.max_waiting = None,
        "max_priority" => quota.max_priority = None,
        "default_walltime_ms" => quota.default_walltime = None,
        "max_walltime_ms" => quota.max_walltime = None,
        "cpu_millis_per_gpu" => quota.cpu_per_gpu = None,
        "memory_bytes_per_gpu" => quota.memory_per_gpu = None,
        "weight" => quota.weight = None,
        "borrow" => quota.borrow = None,
        _ => {
            let problem = format_args!(
                "holds {:?}; name a field of Quota, resources.NAME, pools.NAME, per_user.LIMIT or booked.LIMIT",
                name("unset", field)?
            );
            return Err(Invalid::new("unset", problem));
        }
    }
    Ok(())
}
