//! The made-up cluster: unequal machines, in the same order on every run.

use allotment_api::pb::{self, GpuSharingStrategy};

/// One kind of machine.
pub(super) struct Machine {
    pub class: &'static str,
    cores: i32,
    memory_gib: i32,
    pub gpus: Option<Gpus>,
}

pub(super) struct Gpus {
    pub count: i32,
    pub model: &'static str,
    memory_gib: i64,
    pub sharing: Option<(GpuSharingStrategy, i32)>,
}

const SMALL: Machine = Machine { class: "small", cores: 32, memory_gib: 128, gpus: None };
const COMPUTE: Machine = Machine { class: "compute", cores: 96, memory_gib: 384, gpus: None };
const HIGHMEM: Machine = Machine { class: "highmem", cores: 64, memory_gib: 512, gpus: None };
const INFERENCE: Machine = Machine {
    class: "inference",
    cores: 64,
    memory_gib: 256,
    gpus: Some(Gpus {
        count: 4,
        model: "T4",
        memory_gib: 16,
        sharing: Some((GpuSharingStrategy::TimeSharing, 8)),
    }),
};
const TRAINING: Machine = Machine {
    class: "training",
    cores: 128,
    memory_gib: 1024,
    gpus: Some(Gpus { count: 8, model: "A100", memory_gib: 80, sharing: None }),
};
const NOTEBOOK: Machine = Machine {
    class: "notebook",
    cores: 48,
    memory_gib: 192,
    gpus: Some(Gpus { count: 2, model: "L4", memory_gib: 24, sharing: Some((GpuSharingStrategy::Mps, 4)) }),
};

/// Repeats along the cluster. It starts with shared GPUs, so that one node can serve most kinds of request.
pub(super) const PATTERN: [&Machine; 10] =
    [&INFERENCE, &COMPUTE, &SMALL, &HIGHMEM, &TRAINING, &COMPUTE, &SMALL, &NOTEBOOK, &COMPUTE, &HIGHMEM];
/// It shares no factor with the pattern's length, so every zone has every kind of machine.
pub const ZONES: [&str; 3] = ["a", "b", "c"];
/// A full rack of one-unit machines.
pub const RACK: usize = 40;

/// Selects the [`contested_node`].
pub(super) const CONTESTED: &str = "class=contested";

/// One more than the fleet has, for which blocked requests wait.
pub(super) fn contested_node() -> pb::NodeCapacity {
    let labels = [("class".to_owned(), "contested".to_owned())].into();
    pb::NodeCapacity {
        name: "bench-contested".to_owned(),
        labels,
        gpus: Vec::new(),
        gpu_sharing: None,
        ..node(0)
    }
}

pub fn node(number: usize) -> pb::NodeCapacity {
    let machine = PATTERN[number % PATTERN.len()];
    let cards = machine.gpus.iter().flat_map(|gpus| {
        (0..gpus.count).map(|index| pb::GpuDevice {
            id: format!("gpu{index}"),
            index,
            model: gpus.model.to_owned(),
            memory_bytes: gpus.memory_gib << 30,
            ..Default::default()
        })
    });
    let sharing = machine.gpus.as_ref().and_then(|gpus| gpus.sharing);
    let labels = [
        ("class", machine.class.to_owned()),
        ("zone", ZONES[number % ZONES.len()].to_owned()),
        ("rack", format!("r{}", number / RACK)),
    ];
    pb::NodeCapacity {
        name: format!("bench-{number:06}"),
        cpu_cores: machine.cores,
        memory_gb: machine.memory_gib.into(),
        network_bandwidth_gbps: 25.0,
        // Racks come in three generations.
        relative_performance: [1.0, 1.25, 1.5][number / RACK % 3],
        scratch_bytes: 1 << 40,
        gpus: cards.collect(),
        gpu_sharing: sharing.map(|(strategy, clients)| pb::GpuSharingConfig {
            gpu_sharing_strategy: strategy.into(),
            max_shared_clients_per_gpu: clients,
        }),
        labels: labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        // If the bench is killed, a broker that outlives it forgets these nodes by itself.
        ephemeral: true,
        ..Default::default()
    }
}
