//! Random nodes and demands. Amounts are small, so that exact fits and near misses are common.

use std::sync::Arc;

use allotment_resources::*;
use proptest::{collection::vec, option, prelude::*, sample::select, sample::subsequence};

pub const RESOURCES: [&str; 2] = ["fpga", "nic"];
pub const CARDS: [&str; 4] = ["g0", "g1", "g2", "g3"];
const HALF_CORE: u64 = 500;

pub fn sharing(clients: u16) -> GpuSharingConfig {
    GpuSharingConfig { gpu_sharing_strategy: GpuSharingStrategy::Mps, max_shared_clients_per_gpu: clients }
}

fn device() -> impl Strategy<Value = GpuDevice> {
    let clients = option::weighted(0.7, select(&[1, 2, 3, 7, 1000]));
    (select(&["T4", "A100"]), select(&[0, 999, 16_000]), prop::bool::weighted(0.15), clients).prop_map(
        |(model, memory, unhealthy, clients)| GpuDevice {
            model: model.into(),
            memory: Bytes(memory),
            unhealthy,
            sharing: clients.map(sharing),
            ..GpuDevice::default()
        },
    )
}

fn amounts(below: u64) -> impl Strategy<Value = Amounts> {
    vec(0..below, Amount::ALL.len()).prop_map(|mut units| {
        units[Amount::Cpu as usize] *= HALF_CORE;
        Amounts::leading(&units)
    })
}

fn counts(chance: f64, most: u64) -> impl Strategy<Value = NameMap<Count>> {
    vec(option::weighted(chance, 1..=most), RESOURCES.len()).prop_map(|counts| {
        RESOURCES.iter().zip(counts).filter_map(|(&name, count)| Some((name.into(), Count(count?)))).collect()
    })
}

prop_compose! {
    pub fn capacity()(
        amounts in amounts(24),
        performance in select(&[500, 1000, 2000]),
        ids in subsequence(&CARDS, 0..=CARDS.len()),
        devices in vec(device(), CARDS.len()),
        images in subsequence(&["cuda", "debian"], 0..=2),
        labels in subsequence(&[("ssd", ""), ("zone", "a")], 0..=2),
        resources in counts(0.8, 5),
    ) -> Arc<NodeCapacity> {
        let gpus = ids.into_iter().zip(devices).zip(0..);
        Arc::new(NodeCapacity {
            name: "node".into(),
            address: "node.example".into(),
            amounts,
            performance: Performance(performance),
            gpus: gpus.map(|((id, device), index)| GpuDevice { id: id.into(), index, ..device }).collect(),
            images: images.into_iter().map(Name::from).collect(),
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            resources,
            evaluator_images: Box::default(),
        })
    }
}

fn gpu_request() -> impl Strategy<Value = GpuRequest> {
    let amount = prop_oneof![
        (1..=3u64, select(&[0, 0, 999, 1000]))
            .prop_map(|(count, memory)| GpuAmount::Cards { count, min_memory: Bytes(memory) }),
        select(&[1, 250, 334, 500, 999]).prop_map(|millis| GpuAmount::Fraction(GpuMillis(millis))),
        (1..=4u64).prop_map(GpuAmount::Shares),
        select(&[1, 500, 999, 8000, 8001]).prop_map(|bytes| GpuAmount::Memory(Bytes(bytes))),
    ];
    (amount, option::weighted(0.2, select(&["t4", "A100"]))).prop_map(|(amount, model)| GpuRequest {
        no_instances: false,
        amount,
        models: model.map(Name::from).into_iter().collect(),
    })
}

/// Each selector that demands use, with its meaning for a node that has (`ssd`, `zone=a`).
type Meaning = fn(bool, bool) -> bool;
pub const SELECTORS: [(&str, Meaning); 4] = [
    ("ssd", |ssd, _| ssd),
    ("not zone=a", |_, zone| !zone),
    ("ssd and zone=a", |ssd, zone| ssd && zone),
    ("zone=a or not ssd", |ssd, zone| zone || !ssd),
];

prop_compose! {
    pub fn demand()(
        (amounts, more) in (amounts(4), 0..6u64),
        gpu in option::of(gpu_request()),
        resources in counts(0.2, 2),
        image in option::weighted(0.15, Just(Name::from("cuda"))),
        selector in option::weighted(0.2, 0..SELECTORS.len()),
        performance in select(&[0, 0, 0, 1000]),
        exclusive in prop::bool::weighted(0.05),
    ) -> Demand {
        Demand {
            amounts,
            more_cpu: more * HALF_CORE,
            gpu,
            resources,
            image,
            selector: selector.map(|at| SELECTORS[at].0.parse().unwrap()),
            min_performance: Performance(performance),
            exclusive,
            ..Demand::default()
        }
    }
}

/// A node after some demands, and the grants that it made.
pub fn busy_node() -> impl Strategy<Value = (ResourceAvailable, Vec<ResourceAllocated>)> {
    (capacity(), vec(demand(), 0..8)).prop_map(|(capacity, demands)| {
        let mut node = ResourceAvailable::new(capacity);
        let grants = demands.iter().filter_map(|demand| node.subtract_request(demand).ok()).collect();
        (node, grants)
    })
}
