//! Checks a `ResourceRequest`.

use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_ledger::{EVERY_TENANT, EndReason, Wait};
use allotment_resources::limits::{
    MAX_BYTES, MAX_CLIENTS_PER_GPU, MAX_CPU_MILLIS, MAX_ENTRIES, MAX_GPUS_ASKED, MAX_PERFORMANCE,
};
use allotment_resources::{
    Amount, Amounts, Bytes, ContainerRuntime, Demand, GpuAmount, GpuMillis, GpuRequest, Holder, Millicores,
    Name, Need, Performance, ResourceRequest, Terms,
};

use super::{
    Checked, DEFAULT_TENANT, Invalid, Within, counts, duration, gang, in_range, known, name, names, optional,
    optional_name, rules, scaled, selector, texts,
};
use crate::{HasAmounts, pb};

/// A mark below this is exact as a double, and so in JSON.
const MARKS: u64 = 1 << 52;

/// Declares the fields that hold for a whole allocation, and not for a part of it.
macro_rules! terms {
    ($($field:ident),*) => {
        /// The request's pools and terms, and the rest of it.
        pub fn split_terms(request: &pb::ResourceRequest) -> (pb::ResourceRequest, pb::ResourceRequest) {
            let (mut terms, mut rest) = (pb::ResourceRequest::default(), request.clone());
            $(std::mem::swap(&mut terms.$field, &mut rest.$field);)*
            (terms, rest)
        }

        /// The name of each, and whether it is set.
        pub(super) fn terms_set(request: &pb::ResourceRequest) -> impl Iterator<Item = (&str, bool)> {
            let unset = pb::ResourceRequest::default();
            [$((stringify!($field), request.$field != unset.$field)),*].into_iter()
        }
    };
}

// A field that is added to the request must be listed here too, if it is a term.
terms! {
    pools, key, ttl_ms, walltime_ms, tenant, user, tags, priority, preemptible, supervised, holder, profiler_rules,
    booking, grace_ms
}

/// All but its key.
pub fn request(request: &pb::ResourceRequest) -> Checked<ResourceRequest> {
    let pools = counts("pools", &request.pools)?;
    let (need, job_walltime) = if !request.parts.is_empty() {
        (gang::set(request)?, None)
    } else if gang::is_gang(request) {
        gang::gang(request)?
    } else {
        (single(request, !pools.is_empty())?, None)
    };
    let tenant = optional_name("tenant", &request.tenant)?;
    if tenant == EVERY_TENANT {
        return Err(Invalid::new(
            "tenant",
            "is \"*\", which stands for every tenant in quotas; choose a name",
        ));
    }
    if request.preemptible && request.ttl_ms.is_none() {
        return Err(Invalid::new(
            "preemptible",
            "needs a lease, or nothing could bring its resources back; set ttl_ms",
        ));
    }
    let omits_cpu = |part: &pb::ResourceRequest| {
        let threads = part.job.as_ref().and_then(|job| job.threads_per_process);
        u16::from(part.cpu_millis.or(part.max_cpu_millis).or(threads).is_none())
    };
    let parts = if request.parts.is_empty() { std::slice::from_ref(request) } else { &request.parts };
    let terms = Terms {
        tenant: if tenant.is_empty() { DEFAULT_TENANT } else { tenant },
        user: optional_name("user", &request.user)?,
        ttl: duration("ttl_ms", request.ttl_ms)?,
        walltime: duration("walltime_ms", request.walltime_ms)?.or(job_walltime),
        tags: texts("tags", &request.tags, MAX_ENTRIES)?,
        priority: request.priority,
        holder: request.holder.as_ref().map(holder).transpose().within("holder")?.map(Box::new),
        preemptible: request.preemptible,
        supervised: request.supervised,
        booking: optional_name("booking", &request.booking)?,
        grace: duration("grace_ms", request.grace_ms)?,
        job: 0,
    };
    Ok(ResourceRequest {
        claim_pid: claim_pid(request, &need)?,
        omits_cpu: parts.iter().rfold(0, |bits, part| bits << 1 | omits_cpu(part)),
        need,
        pools,
        terms: Arc::new(terms),
        rules: rules("profiler_rules", &request.profiler_rules)?,
    })
}

pub fn key(text: &[u8], waits: bool) -> Checked<Name> {
    const FIELD: &str = "request.key";
    if text.is_empty() && waits {
        return Err(Invalid::new(FIELD, "must be set for a request that waits, or a retry would wait twice"));
    }
    optional_name(FIELD, str::from_utf8(text).map_err(|_| Invalid::new(FIELD, "must be UTF-8"))?)
}

pub fn wait(wait: &pb::Wait, request: &ResourceRequest) -> Checked<Wait> {
    if request.claim_pid.is_some() {
        return Err(Invalid::new("wait", "does not go with claim_pid, whose cards are in use now; drop it"));
    }
    Ok(Wait { timeout: duration("wait.timeout_ms", wait.timeout_ms)?, for_nodes: wait.for_nodes })
}

/// The reason that a release gives, if any.
pub fn end_reason(release: &pb::ReleaseRequest) -> Checked<Option<EndReason>> {
    Ok(Some(match known("end_reason", release.end_reason)? {
        pb::EndReason::Unspecified => return Ok(None),
        pb::EndReason::Released => EndReason::Released,
        pb::EndReason::WalltimeOver => EndReason::WalltimeOver,
        pb::EndReason::LeaseExpired => EndReason::LeaseExpired,
        pb::EndReason::Revoked => EndReason::Revoked,
        pb::EndReason::Killed => EndReason::Killed,
        pb::EndReason::OutOfMemory => EndReason::OutOfMemory,
        pb::EndReason::Forced => EndReason::Forced,
        _ => {
            let problem = "is not one that a release can give; use RELEASED, WALLTIME_OVER, LEASE_EXPIRED, \
                           REVOKED, KILLED, OUT_OF_MEMORY or FORCED";
            return Err(Invalid::new("end_reason", problem));
        }
    }))
}

fn claim_pid(request: &pb::ResourceRequest, need: &Need) -> Checked<Option<u32>> {
    match (request.claim_pid, need) {
        (0, _) => Ok(None),
        (pid, Need::Node(Demand { gpu: None, exclusive: false, .. })) => Ok(Some(pid)),
        _ => Err(Invalid::new(
            "claim_pid",
            "takes the cards of one process, so it does not go with other GPUs, a whole node, a gang or parts",
        )),
    }
}

fn single(request: &pb::ResourceRequest, takes_pools: bool) -> Checked<Need> {
    let demand = demand(request)?;
    if request.claim_pid != 0 {
        return Ok(Need::Node(demand));
    }
    let no_cpu = demand.most_cpu() == 0 || (request.cpu_millis.is_none() && request.max_cpu_millis.is_none());
    let pools_alone = !request.pools.is_empty()
        && no_cpu
        && demand == Demand::of(Amounts::default().with(Amount::Cpu, demand.most_cpu()));
    if !takes_pools && (pools_alone || takes_nothing(&demand)) {
        let field = if pools_alone { "pools" } else { "cpu_millis" };
        return Err(Invalid::new(field, "is 0 and nothing else is asked for; ask for some of something"));
    }
    Ok(if pools_alone { Need::NoNode } else { Need::Node(demand) })
}

fn holder(holder: &pb::Holder) -> Checked<Holder> {
    if holder.mark == 0 || holder.mark >= MARKS || !holder.mark.is_multiple_of(2) {
        return Err(Invalid::new(
            "mark",
            format_args!("is {}, and must be even, above 0 and below 2^52", holder.mark),
        ));
    }
    if holder.pid_namespace == 0 {
        return Err(Invalid::new("pid_namespace", "is 0, so no agent answers for it; take a lease instead"));
    }
    Ok(Holder {
        node: name("node", &holder.node)?,
        boot_id: name("boot_id", &holder.boot_id)?,
        pid_namespace: holder.pid_namespace,
        mark: holder.mark,
        container_runtime: match known("container_runtime", holder.container_runtime)? {
            pb::ContainerRuntime::Unspecified => None,
            pb::ContainerRuntime::Docker => Some(ContainerRuntime::Docker),
            pb::ContainerRuntime::Podman => Some(ContainerRuntime::Podman),
        },
    })
}

pub(super) fn takes_nothing(demand: &Demand) -> bool {
    demand.amounts.is_zero() && demand.gpu.is_none() && demand.resources.is_empty() && !demand.exclusive
}

pub(super) fn demand(request: &pb::ResourceRequest) -> Checked<Demand> {
    let performance =
        scaled("min_performance", request.min_performance, Performance::REFERENCE.0, MAX_PERFORMANCE)?;
    let (cpu, more_cpu) = cpu(request)?;
    Ok(Demand {
        amounts: Amounts::try_from_fn(|amount| match amount {
            Amount::Cpu => Ok(cpu),
            _ => in_range(amount.field(), request.amount(amount).unwrap_or(0), 0..=amount.most()),
        })?,
        more_cpu,
        gpu: request.gpu.as_ref().map(gpu).transpose().within("gpu")?.flatten(),
        resources: counts("resources", &request.resources)?,
        image: Some(optional_name("image", &request.image)?).filter(|image| !image.is_empty()),
        evaluator: None,
        selector: selector(&request.selector)?,
        min_performance: Performance(performance),
        exclusive: request.exclusive,
        preferred_nodes: once_each(names("preferred_nodes", &request.preferred_nodes, MAX_ENTRIES)?),
    })
}

/// In the order in which each first comes.
fn once_each(names: Vec<Name>) -> Box<[Name]> {
    let mut seen = BTreeSet::new();
    names.into_iter().filter(|name| seen.insert(name.clone())).collect()
}

/// The least, and how much more it would take.
fn cpu(request: &pb::ResourceRequest) -> Checked<(u64, u64)> {
    let min = optional("cpu_millis", request.cpu_millis, 0..=MAX_CPU_MILLIS)?.unwrap_or(Millicores::CORE.0);
    let max = optional("max_cpu_millis", request.max_cpu_millis, 0..=MAX_CPU_MILLIS)?.unwrap_or(min);
    if max < min {
        let problem = format_args!("is {max}, which is less than cpu_millis ({min})");
        return Err(Invalid::new("max_cpu_millis", problem));
    }
    if min == 0 && max > 0 {
        return Err(Invalid::new(
            "cpu_millis",
            "is 0, so the range could be granted no CPU; start it above 0",
        ));
    }
    Ok((min, max - min))
}

fn gpu(gpu: &pb::GpuRequest) -> Checked<Option<GpuRequest>> {
    let count = in_range("count", gpu.count, 0..=MAX_GPUS_ASKED)?;
    let millis = in_range("millis", gpu.millis, 0..=GpuMillis::CARD.0 - 1)?;
    let shares = in_range("shares", gpu.shares, 0..=MAX_CLIENTS_PER_GPU)?;
    let memory = in_range("memory_bytes", gpu.memory_bytes, 0..=MAX_BYTES)?;
    let models = names("models", &gpu.models, MAX_ENTRIES)?;
    let amount = match (count, millis, shares, memory) {
        (0, 0, 0, 0) if models.is_empty() => return Ok(None),
        (0, 0, 0, 0) => {
            return Err(Invalid::new("models", "needs an amount beside it, such as a count of 1"));
        }
        (0, 0, 0, _) => GpuAmount::Memory(Bytes(memory)),
        (_, 0, 0, _) => GpuAmount::Cards { count, min_memory: Bytes(memory) },
        (0, _, 0, 0) => GpuAmount::Fraction(GpuMillis(millis)),
        (0, 0, _, 0) => GpuAmount::Shares(shares),
        _ => {
            let amounts =
                [("count", count), ("millis", millis), ("shares", shares), ("memory_bytes", memory)];
            let set: Vec<_> =
                amounts.iter().filter(|(_, value)| *value > 0).map(|(field, _)| field).collect();
            return Err(Invalid::new(
                set[0],
                format_args!("does not go with gpu.{}; set one of them", set[1]),
            ));
        }
    };
    Ok(Some(GpuRequest { amount, models: models.into(), no_instances: count > 1 }))
}
