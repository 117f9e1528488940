//! `allot nodes NAME`: one node in full, with its history.

use allotment_client::{
    Error, Filter,
    pb::{self, EventType, event::Subject},
};
use allotment_resources::text::printable;
use allotment_supervisor::confinement::Enforced;
use anyhow::bail;
use serde_json::json;

use super::history;
use crate::{
    args::{connect::ClientArgs, words::Word},
    commands::allocations,
    print::{human, json::Json, output, table},
};

/// Grants are left out, since they would bury these.
const OWN_EVENTS: [EventType; 9] = [
    EventType::NodeJoined,
    EventType::NodeUpdated,
    EventType::NodeRebooted,
    EventType::NodeReady,
    EventType::NodeSuspect,
    EventType::NodeLost,
    EventType::NodeDrained,
    EventType::NodeUndrained,
    EventType::NodeRemoved,
];
/// More would push the rest off the screen.
const ALLOCATIONS_SHOWN: usize = 20;

pub async fn show(name: &str, history: &history::Args, connection: &ClientArgs) -> anyhow::Result<()> {
    let (client, filter) = (connection.client(), Filter::new().node(name));
    let registered = match client.node(name).await {
        Err(Error::UnknownNode(_)) => None,
        found => Some(found?),
    };
    let held = client.allocations(&filter).await?;
    let history = history.read(&client, &filter, &OWN_EVENTS).await?;
    let removal = history.last.as_ref().filter(|last| last.r#type() == EventType::NodeRemoved);
    let node = match (&registered, history.last.as_ref().and_then(|last| last.subject.as_ref())) {
        (Some(node), _) if removal.is_none() => node,
        (_, Some(Subject::Node(node))) => node,
        _ => bail!("there is no node {name:?}, {}; `allot nodes` lists them", history.searched()),
    };

    if connection.json {
        return output::print_json(&json!({
            "node": Json(node), "removed": removal.is_some(), "allocations": Json(&held), "history": history.json(),
        }));
    }
    let state = match removal {
        Some(event) => format!("was removed at {}, by {}", human::time(event.unix_ms), event.actor),
        None => {
            format!("is {}{}", node.state().word_or_unknown(), human::when(node.drained, ", and drained"))
        }
    };
    let sections = [
        human::section(&printable(&format!("{name} {state}")), &fields(node)),
        human::section("GPUs", &gpus(node, &held)),
        human::section("Allocations", &listing(&held)),
        history.describe(),
    ];
    output::print_line(human::join("\n\n", sections))
}

fn fields(node: &pb::Node) -> String {
    let capacity = node.capacity.clone().unwrap_or_default();
    let free = node.available.clone().unwrap_or_default();
    // A node that was removed has only a capacity.
    let of =
        |free, total: String| human::when(node.available.is_some(), &format!("{free} free of ")) + &total;
    let enforces = Enforced::describe(&node.labels);
    let mut fields = vec![
        ("address", node.address.clone()),
        ("host", node.machine.as_ref().map(|machine| machine.host.clone()).unwrap_or_default()),
        ("incarnation", node.incarnation.to_string()),
        ("performance", node.relative_performance.to_string()),
        ("grants", human::when(node.available.is_some(), &node.allocations.to_string())),
    ];
    fields.extend(human::portions(&free, free.gpu_millis, &capacity, of));
    for (name, &total) in capacity.resources.iter().filter(|(_, total)| **total != 0) {
        fields.push((name, of(free.resources.get(name).unwrap_or(&0).to_string(), total.to_string())));
    }
    fields.extend([
        ("enforces", human::when(enforces.is_empty(), "nothing") + &enforces),
        ("labels", human::pairs(&node.labels)),
        ("images", node.images.join(", ")),
        ("evaluators", node.evaluator_images.join(", ")),
        ("notes", super::notes(node, &free)),
    ]);
    table::fields(&fields)
}

fn gpus(node: &pb::Node, held: &[pb::Allocation]) -> String {
    let row = |gpu: &pb::GpuDevice| {
        let free = node.available.iter().flat_map(|free| &free.gpus).find(|free| free.id == gpu.id);
        let holds = |placement: &pb::ResourceAllocated| {
            placement.node == node.name && placement.gpus.iter().any(|card| card.id == gpu.id)
        };
        let holders: Vec<_> =
            held.iter().filter(|allocation| allocation.placements.iter().any(holds)).collect();
        let sharing = gpu.sharing.map(|sharing| {
            let strategy = sharing.gpu_sharing_strategy().word_or_unknown();
            format!("{strategy}, up to {}", sharing.max_shared_clients_per_gpu)
        });
        [
            gpu.index.to_string(),
            gpu.id.clone(),
            gpu.model.clone(),
            human::nonzero(gpu.memory_bytes, human::size),
            free.map(|free| human::millis(free.millis.into())).unwrap_or_default(),
            sharing.unwrap_or_default(),
            human::when(gpu.unhealthy, "unhealthy"),
            human::some_of(holders.iter().map(|allocation| allocation.id.as_str())),
        ]
    };
    let header = ["CARD", "ID", "MODEL", "MEMORY", "FREE", "SHARING", "HEALTH", "HELD BY"];
    table::columns(header, node.gpus.iter().map(row))
}

fn listing(held: &[pb::Allocation]) -> String {
    let (shown, rest) = held.split_at(held.len().min(ALLOCATIONS_SHOWN));
    let more = format!("\n{} more; `allot allocations --node` lists them all.", rest.len());
    human::when(!shown.is_empty(), &allocations::listing(shown)) + &human::when(!rest.is_empty(), &more)
}
