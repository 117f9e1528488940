//! Nodes and pools.

use allotment_ledger::{AmountSums, Node, NodeRecord, Pool};
use allotment_resources::{GpuDevice, GpuMillis, Intruder, Performance, ResourceAvailable};

use super::{counts, int, strategy, string, texts};
use crate::{FromInternal, HasAmounts, IntoProto, pb};

/// Without what follows from the grants.
impl FromInternal<&NodeRecord> for pb::Node {
    fn from_internal(record: &NodeRecord) -> Self {
        let node = &*record.capacity;
        let capacity = pb::Amounts {
            gpu_millis: int(node.gpus.len() as u64 * GpuMillis::CARD.0),
            resources: counts(&node.resources),
            ..Default::default()
        }
        .with_amounts(|amount| node.amounts[amount]);
        Self {
            name: string(&node.name),
            state: pb::NodeState::from_internal(record.state).into(),
            drained: record.drained.is_some(),
            drain_reason: record.drained.as_ref().map(string).unwrap_or_default(),
            ephemeral: record.ephemeral,
            incarnation: record.incarnation,
            address: string(&node.address),
            capacity: Some(capacity),
            gpus: node.gpus.iter().map(IntoProto::into_proto).collect(),
            relative_performance: node.performance.0 as f64 / Performance::REFERENCE.0 as f64,
            images: node.images.iter().map(string).collect(),
            evaluator_images: node.evaluator_images.iter().map(string).collect(),
            labels: texts(&node.labels),
            machine: Some(pb::Machine {
                host: string(&record.agent.host),
                boot_id: string(&record.agent.boot_id),
                pid_namespace: record.agent.pid_namespace,
            }),
            ..Self::default()
        }
    }
}

impl FromInternal<&Node> for pb::Node {
    fn from_internal(node: &Node) -> Self {
        let mut available = pb::ResourceAvailable::from_internal(&node.available);
        for at in node.renamed_gpus_in_use() {
            available.gpu_millis -= i64::from(std::mem::take(&mut available.gpus[at].millis));
        }
        Self {
            available: Some(available),
            deficit: Some((&AmountSums::deficit(&node.available)).into_proto()),
            allocations: int(node.allocations),
            ..node.record.as_ref().into_proto()
        }
    }
}

impl FromInternal<&GpuDevice> for pb::GpuDevice {
    fn from_internal(gpu: &GpuDevice) -> Self {
        Self {
            id: string(&gpu.id),
            index: gpu.index as i32,
            model: string(&gpu.model),
            memory_bytes: int(gpu.memory.0),
            unhealthy: gpu.unhealthy,
            links: gpu.links.iter().map(string).collect(),
            sharing: gpu.sharing.map(|sharing| pb::GpuSharingConfig {
                gpu_sharing_strategy: strategy(sharing.gpu_sharing_strategy),
                max_shared_clients_per_gpu: sharing.max_shared_clients_per_gpu.into(),
            }),
            intruders: gpu.intruders.iter().map(IntoProto::into_proto).collect(),
        }
    }
}

impl FromInternal<&Intruder> for pb::Intruder {
    fn from_internal(intruder: &Intruder) -> Self {
        Self { pid: intruder.pid, user: string(&intruder.user), command: string(&intruder.command) }
    }
}

impl FromInternal<&ResourceAvailable> for pb::ResourceAvailable {
    fn from_internal(available: &ResourceAvailable) -> Self {
        let gpus = available.gpu().iter().map(|card| pb::GpuAvailable {
            id: string(&card.id),
            millis: card.millis.free().0 as i32,
            slots_taken: card.clients.into(),
            missing: card.is_missing(),
        });
        Self {
            gpu_millis: int(available.gpu().iter().map(|card| card.millis.free().0).sum::<u64>()),
            resources: counts(&available.resources().map(|stock| stock.free())),
            gpus: gpus.collect(),
            held_exclusively: available.is_held_exclusively(),
            ..Self::default()
        }
        .with_amounts(|amount| available.free(amount))
    }
}

impl FromInternal<&AmountSums> for pb::Amounts {
    fn from_internal(amounts: &AmountSums) -> Self {
        Self {
            gpu_millis: int(amounts.gpu),
            resources: amounts.resources.iter().map(|(name, &count)| (string(name), int(count))).collect(),
            ..Self::default()
        }
        .with_amounts(|amount| amounts.amounts[amount])
    }
}

impl FromInternal<Pool> for pb::Pool {
    fn from_internal(pool: Pool) -> Self {
        Self {
            name: string(&pool.name),
            capacity: int(pool.stock.capacity.0),
            available: int(pool.available().0),
            deficit: int(pool.stock.deficit().0),
            drained: pool.drained,
        }
    }
}
