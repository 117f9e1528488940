//! The demo's machines. Every name says that it is made up, and no address leads anywhere.

use allotment_api::jobs::{ANY_USER, ROOT_LABEL, USER_LABEL};
use allotment_api::pb::{self, GpuSharingStrategy};

pub(super) const DRAINED: &str = "demo-a100-07";
pub(super) const TO_DRAIN: &str = "demo-cpu-03";
pub(super) const SILENT: &str = "demo-cpu-14";
const WITH_A_BROKEN_CARD: &str = "demo-h100-04";
const NODES_PER_RACK: usize = 5;

struct Class {
    name: &'static str,
    nodes: usize,
    cores: i32,
    memory_gib: i32,
    /// How many, their model, and the memory of each in GiB.
    cards: (i32, &'static str, i64),
    sharing: Option<(GpuSharingStrategy, i32)>,
}

const CPU: Class =
    Class { name: "cpu", nodes: 20, cores: 64, memory_gib: 256, cards: (0, "", 0), sharing: None };
const CLASSES: [Class; 6] = [
    Class { name: "h100", nodes: 12, cores: 112, memory_gib: 1024, cards: (8, "H100", 80), sharing: None },
    Class { name: "a100", nodes: 13, cores: 64, memory_gib: 512, cards: (4, "A100", 40), sharing: None },
    Class {
        name: "l4",
        nodes: 6,
        cores: 32,
        cards: (4, "L4", 24),
        sharing: Some((GpuSharingStrategy::Mps, 4)),
        ..CPU
    },
    Class {
        name: "t4",
        nodes: 4,
        cores: 32,
        memory_gib: 128,
        cards: (2, "T4", 16),
        sharing: Some((GpuSharingStrategy::TimeSharing, 8)),
    },
    CPU,
    Class { name: "mem", nodes: 4, cores: 96, memory_gib: 1536, ..CPU },
];

pub(super) fn nodes() -> Vec<pb::NodeCapacity> {
    CLASSES.iter().flat_map(|class| (0..class.nodes).map(|at| class.node(at))).collect()
}

impl Class {
    fn node(&self, at: usize) -> pb::NodeCapacity {
        let (name, (cards, model, card_gib)) = (format!("demo-{}-{:02}", self.name, at + 1), self.cards);
        let card = |index| pb::GpuDevice {
            id: format!("gpu{index}"),
            index,
            model: model.to_owned(),
            memory_bytes: card_gib << 30,
            unhealthy: name == WITH_A_BROKEN_CARD && index == cards - 1,
            ..Default::default()
        };
        let labels = [
            ("class", self.name.to_owned()),
            ("rack", format!("{}-{}", self.name, at / NODES_PER_RACK + 1)),
            ("zone", ["east", "west"][at / NODES_PER_RACK % 2].to_owned()),
            ("demo", "true".to_owned()),
        ];
        // A job on the silent one would never start.
        let jobs = [(USER_LABEL, ANY_USER), (ROOT_LABEL, "true")].into_iter().filter(|_| name != SILENT);
        let labels = labels.into_iter().chain(jobs.map(|(key, value)| (key, value.to_owned())));
        pb::NodeCapacity {
            address: format!("{name}.invalid"),
            cpu_cores: self.cores,
            memory_gb: self.memory_gib.into(),
            network_bandwidth_gbps: 100.0,
            scratch_bytes: 2 << 40,
            gpus: (0..cards).map(card).collect(),
            gpu_sharing: self.sharing.map(|(strategy, clients)| pb::GpuSharingConfig {
                gpu_sharing_strategy: strategy.into(),
                max_shared_clients_per_gpu: clients,
            }),
            labels: labels.map(|(key, value)| (key.to_owned(), value)).collect(),
            name,
            ..Default::default()
        }
    }
}
