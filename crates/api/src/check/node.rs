//! Checks a `NodeCapacity`.

use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_ledger::{AgentIdentity, NodeReport};
use allotment_resources::limits::{
    MAX_BYTES, MAX_CLIENTS_PER_GPU, MAX_CPU_MILLIS, MAX_ENTRIES, MAX_EVALUATOR_IMAGE, MAX_GPUS, MAX_IMAGES,
    MAX_INTRUDERS, MAX_LABELS, MAX_NAME, MAX_PERFORMANCE, MAX_REPORT,
};
use allotment_resources::{
    Amount, Amounts, BUILTIN, Bytes, GpuDevice, GpuSharingConfig, GpuSharingStrategy, Intruder, Millicores,
    NAME_LABEL, Name, NameMap, NodeCapacity, Performance,
};
use prost::Message;

use super::{
    Checked, Invalid, Within, at_most, counts, each, in_range, name, names, no_longer, optional,
    optional_name, required, scaled, texts,
};
use crate::pb;

const GIB: u64 = 1 << 30;
const MBPS_PER_GBPS: u64 = 1000;

pub fn node(node: &pb::NodeCapacity) -> Checked<NodeReport> {
    let name = name("name", &node.name)?;
    let address = optional_name("address", &node.address)?;
    let cores = in_range("cpu_cores", node.cpu_cores, 0..=MAX_CPU_MILLIS / Millicores::CORE.0)?;
    let millis = optional("cpu_millis", node.cpu_millis, 0..=MAX_CPU_MILLIS)?;
    let mut images = names("images", &node.images, MAX_IMAGES)?;
    names("other_names", &node.other_names, MAX_ENTRIES)?;
    images.sort();
    images.dedup();
    let capacity = NodeCapacity {
        address: if address.is_empty() { name.clone() } else { address },
        amounts: Amounts::try_from_fn(|amount| match amount {
            Amount::Cpu => Ok(millis.unwrap_or(cores * Millicores::CORE.0)),
            Amount::Memory => scaled("memory_gb", node.memory_gb, GIB, amount.most()),
            Amount::Scratch => in_range(amount.field(), node.scratch_bytes, 0..=amount.most()),
            Amount::Bandwidth => {
                scaled("network_bandwidth_gbps", node.network_bandwidth_gbps, MBPS_PER_GBPS, amount.most())
            }
        })?,
        performance: performance(node.relative_performance)?,
        gpus: gpus(node)?,
        images: images.into(),
        labels: labels(node)?,
        resources: counts("resources", &node.resources)?,
        evaluator_images: evaluator_images(&node.evaluator_images)?,
        name,
    };
    if node.encoded_len() > MAX_REPORT {
        let problem = format_args!("make the report larger than {MAX_REPORT} bytes; shorten them");
        return Err(Invalid::new("labels", format_args!("with the images and GPU links {problem}")));
    }
    let agent = node.agent.as_ref().map(agent).transpose().within("agent")?.unwrap_or_default();
    Ok(NodeReport { capacity: Arc::new(capacity), ephemeral: node.ephemeral, agent })
}

fn evaluator_images(images: &[String]) -> Checked<Box<[Name]>> {
    at_most("evaluator_images", images.len(), MAX_ENTRIES)?;
    let checked = images.iter().enumerate().map(|(at, image)| {
        let field = format_args!("evaluator_images[{at}]");
        if image == BUILTIN {
            return Err(Invalid::new(
                field,
                "is `builtin`, which stands for the broker's own rules; rename it",
            ));
        }
        required(field, image, MAX_EVALUATOR_IMAGE)
    });
    Ok(checked.collect::<Checked<BTreeSet<_>>>()?.into_iter().collect())
}

fn performance(relative: f64) -> Checked<Performance> {
    let scaled = scaled("relative_performance", relative, Performance::REFERENCE.0, MAX_PERFORMANCE)?;
    Ok(if relative == 0.0 { Performance::REFERENCE } else { Performance(scaled.max(1)) })
}

fn agent(agent: &pb::AgentIdentity) -> Checked<AgentIdentity> {
    optional_name("instance", &agent.instance)?;
    Ok(AgentIdentity {
        id: optional_name("id", &agent.id)?,
        boot_id: optional_name("boot_id", &agent.boot_id)?,
        host: optional_name("host", &agent.host)?,
        pid_namespace: agent.pid_namespace,
    })
}

fn labels(node: &pb::NodeCapacity) -> Checked<NameMap<Name>> {
    let labels = texts("labels", &node.labels, MAX_LABELS)?;
    if labels.get(NAME_LABEL).is_some_and(|value| *value != node.name) {
        return Err(Invalid::new(
            "labels",
            "may not set `name`, which is always the node's name; use another key",
        ));
    }
    let others = labels.iter().filter(|(key, _)| *key != NAME_LABEL);
    Ok(others.map(|(key, value)| (key.clone(), value.clone())).collect())
}

fn gpus(node: &pb::NodeCapacity) -> Checked<Box<[GpuDevice]>> {
    let shared = node.gpu_sharing.as_ref().map(sharing).transpose().within("gpu_sharing")?.flatten();
    if node.gpus.is_empty() && node.gpu_available {
        return Ok(Box::new([GpuDevice { id: "0".into(), sharing: shared, ..GpuDevice::default() }]));
    }
    at_most("gpus", node.gpus.len(), MAX_GPUS)?;
    each("gpus", &node.gpus, |gpu, earlier| device(gpu, earlier, shared))
}

fn device(
    gpu: &pb::GpuDevice,
    earlier: &[pb::GpuDevice],
    shared: Option<GpuSharingConfig>,
) -> Checked<GpuDevice> {
    let id = name("id", &gpu.id)?;
    // The ids are joined by commas in CUDA_VISIBLE_DEVICES, where one must not pass for two.
    if id.contains(|c: char| c == ',' || c.is_whitespace()) {
        return Err(Invalid::new("id", format_args!("is {id:?}, and may hold no comma or space")));
    }
    if earlier.iter().any(|other| other.id == id) {
        return Err(Invalid::new(
            "id",
            format_args!("repeats {id:?}; list a card once, and set its sharing"),
        ));
    }
    at_most("intruders", gpu.intruders.len(), MAX_INTRUDERS)?;
    Ok(GpuDevice {
        id,
        index: in_range("index", gpu.index, 0..=i32::MAX as u64)? as u32,
        model: optional_name("model", &gpu.model)?,
        memory: Bytes(in_range("memory_bytes", gpu.memory_bytes, 0..=MAX_BYTES)?),
        unhealthy: gpu.unhealthy,
        links: names("links", &gpu.links, MAX_GPUS)?.into(),
        sharing: gpu.sharing.as_ref().map(sharing).transpose().within("sharing")?.unwrap_or(shared),
        intruders: each("intruders", &gpu.intruders, |one, _| intruder(one))?,
    })
}

/// Any character will do, or a user could have a node's report refused by the name of a program.
fn intruder(intruder: &pb::Intruder) -> Checked<Intruder> {
    Ok(Intruder {
        pid: intruder.pid,
        user: no_longer(&"user", &intruder.user, MAX_NAME)?,
        command: no_longer(&"command", &intruder.command, MAX_NAME)?,
    })
}

/// With neither field set, sharing is off.
fn sharing(sharing: &pb::GpuSharingConfig) -> Checked<Option<GpuSharingConfig>> {
    let gpu_sharing_strategy = match sharing.gpu_sharing_strategy.try_into() {
        Ok(pb::GpuSharingStrategy::TimeSharing) => GpuSharingStrategy::TimeSharing,
        Ok(pb::GpuSharingStrategy::Mps) => GpuSharingStrategy::Mps,
        Ok(pb::GpuSharingStrategy::Unspecified) if sharing.max_shared_clients_per_gpu == 0 => {
            return Ok(None);
        }
        _ => {
            let problem = "must be time sharing or MPS, beside max_shared_clients_per_gpu";
            return Err(Invalid::new("gpu_sharing_strategy", problem));
        }
    };
    let clients =
        in_range("max_shared_clients_per_gpu", sharing.max_shared_clients_per_gpu, 1..=MAX_CLIENTS_PER_GPU)?;
    Ok(Some(GpuSharingConfig { gpu_sharing_strategy, max_shared_clients_per_gpu: clients as u16 }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FromInternal;

    #[test]
    fn a_card_has_a_few_intruders_whose_programs_may_have_any_name() {
        let intruder = pb::Intruder { pid: 7, user: String::new(), command: " x\n".into() };
        let card = |count| pb::GpuDevice {
            id: "g".into(),
            intruders: vec![intruder.clone(); count],
            ..Default::default()
        };
        let report = |count| {
            node(&pb::NodeCapacity { name: "n".into(), gpus: vec![card(count)], ..Default::default() })
        };
        assert_eq!(pb::GpuDevice::from_internal(&report(4).unwrap().capacity.gpus[0]), card(4));
        assert_eq!(report(5).unwrap_err().field, "gpus[0].intruders");
    }
}
