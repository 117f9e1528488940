//! Waiting requests, tenants and their accounts.

use std::collections::BTreeMap;

use allotment_ledger::{
    Excess, Holdings, Quota, Rejection, RejectionKind, Resource, Standing, Totals, Wait, Waiting,
};
use allotment_resources::ResourceRequest;

use super::{counts, int, millis, string, texts};
use crate::{FromInternal, HasAmounts, IntoProto, pb};

/// The ledger counts thousandths, times milliseconds.
const PER_HOUR: f64 = 1000.0 * 3600.0 * 1000.0;

impl FromInternal<&Waiting> for pb::WaitingRequest {
    fn from_internal(waiting: &Waiting) -> Self {
        let request = &waiting.request;
        let needs = needs(request, waiting.wait);
        Self {
            id: waiting.id.to_string(),
            key: string(&waiting.key),
            tenant: string(&request.tenant),
            user: string(&request.user),
            tags: texts(&request.tags),
            queued_unix_ms: waiting.queued_unix_ms,
            job_id: request.job,
            shape: Some(Box::new((&request.need).into_proto())),
            priority: needs.priority,
            wait: needs.wait,
            walltime_ms: needs.walltime_ms,
            preemptible: needs.preemptible,
            asked: needs.asked,
            exclusive: needs.exclusive,
            pools: needs.pools,
            booking: needs.booking,
            processes: needs.processes,
            ..Default::default()
        }
    }
}

/// What a request asks for, in sum, and nothing of whose it is.
pub fn needs(request: &ResourceRequest, wait: Wait) -> pb::TaskRequest {
    pb::TaskRequest {
        priority: request.priority,
        wait: Some(pb::Wait { timeout_ms: wait.timeout.map(millis), for_nodes: wait.for_nodes }),
        walltime_ms: request.walltime.map(millis),
        preemptible: request.preemptible,
        asked: pb::Holdings::from_internal(&Holdings::least(request)).amounts,
        exclusive: request.need.demands().any(|(demand, _)| demand.exclusive),
        pools: counts(&request.pools),
        booking: string(&request.booking),
        processes: int(request.need.demands().map(|(_, processes)| processes).sum::<u64>()),
        shape: None,
    }
}

/// With the reason why it waits.
pub fn waiting_request(waiting: &Waiting, why: Option<&Rejection>, is_parked: bool) -> pb::WaitingRequest {
    let reason = match why {
        Some(Rejection { booked: Some(_), .. }) => pb::WaitReason::Booking,
        None if !waiting.request.booking.is_empty() => pb::WaitReason::Booking,
        Some(Rejection { quota: Some(_), .. }) => pb::WaitReason::Quota,
        _ if is_parked && waiting.request.booking.is_empty() => pb::WaitReason::Nodes,
        None | Some(Rejection { behind: Some(_), .. }) => pb::WaitReason::Behind,
        Some(Rejection { kind: RejectionKind::Never, .. }) => pb::WaitReason::Nodes,
        Some(_) => pb::WaitReason::Resources,
    };
    let explain = |why: &Rejection| {
        let mut rejection: pb::Rejection = why.into_proto();
        // The verdict that it can never fit would read as its end.
        if reason == pb::WaitReason::Nodes && why.kind == RejectionKind::Never && why.quota.is_none() {
            let awaited =
                if why.pools.is_empty() { "a node that can serve it to join" } else { "a pool to grow" };
            rejection.message = format!("it waits for {awaited}: {}", why.causes());
        }
        rejection
    };
    let rejection = why.map(explain);
    pb::WaitingRequest { reason: reason.into(), rejection, ..waiting.into_proto() }
}

/// The named resources and the pools.
fn named(amounts: impl Iterator<Item = (Resource, u64)>) -> [BTreeMap<String, i64>; 2] {
    let [mut resources, mut pools] = [BTreeMap::new(), BTreeMap::new()];
    for (resource, amount) in amounts {
        match resource {
            Resource::Named(name) => resources.insert(string(&name), int(amount)),
            Resource::Pool(name) => pools.insert(string(&name), int(amount)),
            _ => None,
        };
    }
    [resources, pools]
}

impl FromInternal<&Holdings> for pb::Holdings {
    fn from_internal(holdings: &Holdings) -> Self {
        let ([resources, pools], of) = (named(holdings.iter()), |resource| int(holdings.get(&resource)));
        let amounts = pb::Amounts { gpu_millis: of(Resource::Gpu), resources, ..Default::default() }
            .with_amounts(|amount| holdings.get(&Resource::Amount(amount)));
        Self { amounts: Some(amounts), pools, allocations: of(Resource::Allocations) }
    }
}

fn limits(limits: &BTreeMap<Resource, u64>) -> pb::Limits {
    let [resources, pools] = named(limits.clone().into_iter());
    let [gpu_millis, allocations] =
        [Resource::Gpu, Resource::Allocations].map(|it| limits.get(&it).copied().map(int));
    pb::Limits { gpu_millis, resources, pools, allocations, ..Default::default() }
        .with_amounts(|amount| limits.get(&Resource::Amount(amount)).copied())
}

impl FromInternal<&Quota> for pb::Quota {
    fn from_internal(quota: &Quota) -> Self {
        Self {
            waiting: quota.max_waiting.map(int),
            max_priority: quota.max_priority,
            default_walltime_ms: quota.default_walltime.map(millis),
            max_walltime_ms: quota.max_walltime.map(millis),
            cpu_millis_per_gpu: quota.cpu_per_gpu.map(|cpu| int(cpu.0)),
            memory_bytes_per_gpu: quota.memory_per_gpu.map(|memory| int(memory.0)),
            weight: quota.weight.map(|thousandths| thousandths as f64 / 1000.0),
            borrow: quota.borrow,
            per_user: (!quota.user_limits.is_empty()).then(|| limits(&quota.user_limits)),
            booked: (!quota.booked_limits.is_empty()).then(|| limits(&quota.booked_limits)),
            max_booking_ms: quota.max_booking.map(millis),
            ..limits(&quota.limits).into()
        }
    }
}

impl FromInternal<&Standing> for pb::Tenant {
    fn from_internal(standing: &Standing) -> Self {
        Self {
            name: string(&standing.tenant),
            quota: standing.quota.as_deref().map(IntoProto::into_proto),
            in_force: Some((&standing.in_force).into_proto()),
            held: Some((&standing.held).into_proto()),
            borrowed: Some((&standing.borrowed).into_proto()),
            share: standing.share,
        }
    }
}

impl FromInternal<&Excess> for pb::Shortfall {
    fn from_internal(excess: &Excess) -> Self {
        let name = |resource: &Resource| match resource {
            Resource::Amount(amount) => amount.field().to_owned(),
            Resource::Gpu => "gpu_millis".to_owned(),
            Resource::Allocations => "allocations".to_owned(),
            Resource::Named(name) => format!("resources.{name}"),
            Resource::Pool(name) => format!("pools.{name}"),
        };
        let (name, need, offered) = match excess {
            Excess::Amount { resource, asked, held, most, user } => {
                let prefix = if user.is_some() { "per_user." } else { "" };
                (format!("{prefix}{}", name(resource)), int(*asked), int(most.saturating_sub(*held)))
            }
            Excess::Booked { resource, asked, held, most, is_of_user } => {
                let limits = if *is_of_user { "per_user" } else { "booked" };
                (format!("{limits}.{}", name(resource)), int(*asked), int(most.saturating_sub(*held)))
            }
            Excess::BookingLength { asked, most } => {
                ("max_booking_ms".to_owned(), millis(*asked), millis(*most))
            }
            Excess::Kept { resource, .. } => (name(resource), 1, 0),
            Excess::Priority { asked, most } => ("max_priority".to_owned(), (*asked).into(), (*most).into()),
            Excess::Walltime { asked, most } => ("max_walltime_ms".to_owned(), millis(*asked), millis(*most)),
            Excess::Waiting { .. } => ("waiting".to_owned(), 1, 0),
        };
        Self { name, need, offered }
    }
}

impl FromInternal<(&str, Totals)> for pb::UsageRecord {
    fn from_internal((tenant, Totals { granted, used, grants }): (&str, Totals)) -> Self {
        let hours = |units: u128| units as f64 / PER_HOUR;
        Self {
            tenant: tenant.to_owned(),
            user: String::new(),
            period: String::new(),
            cpu_hours_granted: hours(granted.cpu),
            gpu_hours_granted: hours(granted.gpu),
            cpu_hours_used: hours(used.cpu),
            gpu_hours_used: hours(used.gpu),
            grants: int(grants),
        }
    }
}

/// A tenant as events and snapshots have it.
pub fn quota_of(tenant: &str, quota: Option<&Quota>) -> pb::Tenant {
    pb::Tenant { name: tenant.to_owned(), quota: quota.map(IntoProto::into_proto), ..Default::default() }
}
