//! Checks what a request needs of nodes: one demand, a job's gang, or a set of parts.

use std::time::Duration;

use allotment_resources::limits::{
    MAX_BYTES, MAX_CPU_MILLIS, MAX_DURATION, MAX_GPUS_ASKED, MAX_PARTS, MAX_PROCESSES,
};
use allotment_resources::{
    Amount, Bytes, Demand, GpuAmount, Layout, Millicores, Name, Need, Part, Parts, Resources, Scaled,
    Selector,
};

use super::request::{demand, takes_nothing, terms_set};
use super::{Checked, Invalid, Within, at_most, duration, each, in_range, optional, optional_name};
use crate::pb::{self, processes::Count, walltime::Length};

const MIB: u64 = 1 << 20;

/// A `gang` that only writes out its defaults makes none.
pub(super) fn is_gang(request: &pb::ResourceRequest) -> bool {
    request.job.is_some()
        || request.directories != 0
        || request.gang.as_ref().is_some_and(|gang| has_layout(gang) || !gang.within.is_empty())
}

fn has_layout(gang: &pb::Gang) -> bool {
    layout(gang, 1).ok() != Some(Layout::Pack)
}

/// With the job's walltime, if it states one.
pub(super) fn gang(request: &pb::ResourceRequest) -> Checked<(Need, Option<Duration>)> {
    let (part, walltime) = part(request, None)?;
    if walltime.is_some() && request.walltime_ms.is_some() {
        return Err(Invalid::new("walltime_ms", "does not go with job.walltime; set one of them"));
    }
    Ok((Need::Parts(Box::new(Parts { parts: vec![part], within: None })), walltime))
}

pub(super) fn set(request: &pb::ResourceRequest) -> Checked<Need> {
    at_most("parts", request.parts.len(), MAX_PARTS)?;
    let sets_amounts = request.cpu_millis.is_some() || demand(request)? != Demand::one_core();
    if sets_amounts || request.job.is_some() || request.directories != 0 {
        return Err(Invalid::new(
            "parts",
            "does not go with amounts, a choice of node or a gang; put those in a part",
        ));
    }
    let gang = request.gang.clone().unwrap_or_default();
    if has_layout(&gang) {
        return Err(Invalid::new(
            "gang",
            "may set only `within` beside parts; give each part its own layout",
        ));
    }
    let within = label(&gang.within)?;
    let mut parts: Vec<Part> = each("parts", &request.parts, |part, _| bare_part(part, within.as_ref()))?;
    if let [only] = &mut parts[..] {
        if only.within.is_some() && within.is_some() && only.within != within {
            return Err(Invalid::new("gang.within", "differs from that of the only part; set one of them"));
        }
        only.within = only.within.take().or(within.clone());
    }
    Ok(Need::Parts(Box::new(Parts { parts, within })))
}

/// A part that has no terms of its own. Its nodes need the label `set_within`.
pub(super) fn bare_part(request: &pb::ResourceRequest, set_within: Option<&Name>) -> Checked<Part> {
    let (part, walltime) = part(request, set_within)?;
    let others = [
        ("parts", !request.parts.is_empty()),
        ("job.walltime", walltime.is_some()),
        ("claim_pid", request.claim_pid != 0),
    ];
    match others.into_iter().chain(terms_set(request)).find(|(_, set)| *set) {
        Some((field, _)) => {
            Err(Invalid::new(field, "belongs to the whole allocation, and not to a part of it"))
        }
        None => Ok(part),
    }
}

fn part(request: &pb::ResourceRequest, set_within: Option<&Name>) -> Checked<(Part, Option<Duration>)> {
    let job = request.job.as_ref().map(resources).transpose().within("job")?.unwrap_or_default();
    let directories = in_range("directories", request.directories, 0..=MAX_PROCESSES)?.max(1);
    let too_large = |field, most: &dyn std::fmt::Display| {
        Invalid::new(
            field,
            format_args!("comes to more than {most} for {directories} directories; split the gang"),
        )
    };
    let processes = job.total_processes(directories).ok().filter(|&total| total <= MAX_PROCESSES);
    let processes = processes.ok_or_else(|| too_large("job.processes", &MAX_PROCESSES))?;
    let walltime = job.walltime.map(|_| {
        let total = job.total_walltime(directories).ok().filter(|&total| total <= MAX_DURATION);
        total.ok_or_else(|| too_large("job.walltime", &format_args!("{} ms", MAX_DURATION.as_millis())))
    });
    let mut demand = process(request, &job, processes)?;
    let gang = request.gang.clone().unwrap_or_default();
    let within = label(&gang.within)?;
    for label in within.iter().chain(set_within) {
        let has = Selector::Has(label.clone());
        demand.selector =
            Some(demand.selector.map_or(has.clone(), |selector| Selector::And(Box::new([selector, has]))));
    }
    let layout = layout(&gang, processes).within("gang")?;
    Ok((Part { demand, processes, layout, within }, walltime.transpose()?))
}

/// What each process needs.
fn process(request: &pb::ResourceRequest, job: &Resources, processes: u64) -> Checked<Demand> {
    let clash =
        |own, of_job: &str| Invalid::new(own, format_args!("does not go with job.{of_job}; set one of them"));
    let mut amounts = request.clone();
    if let Some(threads) = job.threads_per_process
        && amounts.cpu_millis.replace((threads * Millicores::CORE.0) as i64).is_some()
    {
        return Err(clash("cpu_millis", "threads_per_process"));
    }
    if let Some(cards) = job.gpus_per_process.filter(|&cards| cards > 0) {
        let gpu = amounts.gpu.get_or_insert_default();
        if (std::mem::replace(&mut gpu.count, cards as i32), gpu.millis, gpu.shares) != (0, 0, 0) {
            return Err(clash("gpu", "gpus_per_process"));
        }
    }
    let mut demand = demand(&amounts)?;
    // The request's own CPUs and cards count for the job's memory, as its threads and GPUs would.
    let cards = match demand.gpu.as_ref().map(|gpu| gpu.amount) {
        Some(GpuAmount::Cards { count, .. }) if job.memory_per_gpu_mb.is_some() => Some(count),
        _ => job.gpus_per_process,
    };
    let threads = Some(demand.amounts[Amount::Cpu].div_ceil(Millicores::CORE.0));
    let memory =
        Resources { threads_per_process: threads, gpus_per_process: cards, ..*job }.memory_per_process();
    let field = if cards.unwrap_or(0) > 0 { "memory_per_gpu_mb" } else { "memory_per_cpu_mb" };
    match memory.unwrap_or(Some(Bytes(u64::MAX))) {
        Some(_) if demand.amounts[Amount::Memory] > 0 => return Err(clash("memory_bytes", field)),
        Some(memory) if memory.0 > MAX_BYTES => {
            let problem = format_args!("comes to more than {MAX_BYTES} bytes for a process; ask for less");
            return Err(Invalid::new(format_args!("job.{field}"), problem));
        }
        Some(memory) => demand.amounts[Amount::Memory] = memory.0,
        None => {}
    }
    if takes_nothing(&demand) {
        return Err(Invalid::new("cpu_millis", "is 0 and nothing else is asked for a process"));
    }
    if processes > 1 && demand.more_cpu > 0 {
        return Err(Invalid::new("max_cpu_millis", "does not go with several processes, which are alike"));
    }
    if processes > 1 && demand.gpu.as_ref().is_some_and(|gpu| !matches!(gpu.amount, GpuAmount::Cards { .. }))
    {
        return Err(Invalid::new("gpu", "is a part of a card, and several processes take only whole ones"));
    }
    Ok(demand)
}

fn resources(job: &pb::Resources) -> Checked<Resources> {
    let count = |field, value| in_range(field, value, 1..=MAX_PROCESSES);
    let processes = job.processes.and_then(|it| it.count).map(|processes| match processes {
        Count::PerSubmission(all) => count("processes.per_submission", all).map(Scaled::PerSubmission),
        Count::PerDirectory(one) => count("processes.per_directory", one).map(Scaled::PerDirectory),
    });
    let time = |field, millis| duration(field, Some(millis)).map(Option::unwrap_or_default);
    let walltime = job.walltime.and_then(|it| it.length).map(|length| match length {
        Length::PerSubmissionMs(all) => time("walltime.per_submission_ms", all).map(Scaled::PerSubmission),
        Length::PerDirectoryMs(one) => time("walltime.per_directory_ms", one).map(Scaled::PerDirectory),
    });
    Ok(Resources {
        processes: processes.transpose()?,
        threads_per_process: optional(
            "threads_per_process",
            job.threads_per_process,
            1..=MAX_CPU_MILLIS / Millicores::CORE.0,
        )?,
        gpus_per_process: optional("gpus_per_process", job.gpus_per_process, 0..=MAX_GPUS_ASKED)?,
        walltime: walltime.transpose()?,
        memory_per_cpu_mb: optional("memory_per_cpu_mb", job.memory_per_cpu_mb, 0..=MAX_BYTES / MIB)?,
        memory_per_gpu_mb: optional("memory_per_gpu_mb", job.memory_per_gpu_mb, 0..=MAX_BYTES / MIB)?,
    })
}

fn layout(gang: &pb::Gang, processes: u64) -> Checked<Layout> {
    let per_node = in_range("processes_per_node", gang.processes_per_node, 0..=MAX_PROCESSES)?;
    match (super::known("layout", gang.layout)?, per_node) {
        (pb::Layout::Unspecified | pb::Layout::Pack, 0) => Ok(Layout::Pack),
        (pb::Layout::Spread, 0) => Ok(Layout::Spread),
        (pb::Layout::Unspecified, _) => Ok(Layout::PerNode(per_node.min(processes))),
        _ => Err(Invalid::new("processes_per_node", "does not go with gang.layout; set one of them")),
    }
}

fn label(within: &str) -> Checked<Option<Name>> {
    Ok(Some(optional_name("gang.within", within)?).filter(|label| !label.is_empty()))
}
