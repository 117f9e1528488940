//! The tabs: for each, its rows and its columns. A new one is a function here, and a line in [`all`].

use std::cmp::Reverse;

use allotment_client::pb::{self, EventType, NodeState};
use jiff::Timestamp;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::header::bar;
use super::model::Node;
use super::sheet::{Column, Key, Sheet, Tab, text};
use crate::commands::{allocations, nodes, watch};
use crate::{
    args::words::Word,
    print::{booking, human, job, waiting},
};

/// Tenths, near enough, in little room.
const BAR: usize = 8;

pub fn all() -> Vec<Box<dyn Tab>> {
    vec![
        Box::new(nodes()),
        Box::new(allocations()),
        Box::new(events()),
        Box::new(queue()),
        Box::new(bookings()),
        Box::new(jobs()),
    ]
}

fn plain(words: impl AsRef<str>) -> Line<'static> {
    text(words).into()
}

fn falling<'a>(amount: i64) -> Key<'a> {
    Key::Falling(Reverse(amount))
}

fn nodes() -> Sheet<Node> {
    type Of = Column<Node>;
    Sheet {
        title: "Nodes",
        empty: "There are no nodes. Run `allot agent` on one.",
        rows: |model| model.nodes.values().collect(),
        words: |Node { record, .. }| {
            let models = human::join(" ", record.gpus.iter().map(|gpu| gpu.model.clone()));
            [
                record.name.clone(),
                human::node_state(record),
                human::pairs(&record.labels),
                models,
                notes(record),
            ]
            .join(" ")
        },
        allocation_id: |_| None,
        columns: vec![
            Of::new("NAME", 0, |node| plain(&node.record.name)),
            Of::new("STATE", 1, |node| state(&node.record))
                .sorted_by(|node| falling(2 * i64::from(node.record.state) + i64::from(node.record.drained))),
            Of::new("GRANTS", 6, |node| plain(node.granted.allocations.to_string()))
                .sorted_by(|node| falling(node.granted.allocations)),
            Of::new("CPUS", 2, |node| gauge(cpus(node), human::millis)).sorted_by(|node| fullest(cpus(node))),
            Of::new("MEMORY", 4, |node| gauge(memory(node), human::size))
                .sorted_by(|node| fullest(memory(node))),
            Of::new("GPUS", 3, cards).sorted_by(|node| falling(node.granted.gpu_millis())),
            Of::new("MODEL", 7, |node| plain(node.record.gpus.first().map_or("", |gpu| &gpu.model))),
            Of::new("NOTES", 5, |node| plain(notes(&node.record))),
        ],
    }
}

fn notes(node: &pb::Node) -> String {
    nodes::notes(node, &pb::ResourceAvailable::default())
}

fn state(node: &pb::Node) -> Line<'static> {
    plain(human::node_state(node)).fg(match node.state() {
        NodeState::Ready if node.drained => Color::Blue,
        NodeState::Ready => Color::Green,
        NodeState::Lost => Color::Red,
        _ => Color::Yellow,
    })
}

/// What is granted, and the capacity.
fn cpus(node: &Node) -> (i64, i64) {
    (node.granted.cpu_millis, node.record.capacity.as_ref().map_or(0, |capacity| capacity.cpu_millis))
}

fn memory(node: &Node) -> (i64, i64) {
    (node.granted.memory_bytes, node.record.capacity.as_ref().map_or(0, |capacity| capacity.memory_bytes))
}

/// By thousandths. An amount that is unknown comes last.
fn fullest<'a>((part, whole): (i64, i64)) -> Key<'a> {
    falling(if whole > 0 { (1000.0 * part as f64 / whole as f64) as i64 } else { -1 })
}

fn gauge((granted, capacity): (i64, i64), show: fn(i64) -> String) -> Line<'static> {
    if granted == 0 && capacity == 0 {
        return Line::default();
    }
    bar(granted, capacity, BAR) + text(format!(" {}", share(show(granted), &show(capacity))))
}

/// `3/8`, or `12/64 GiB` where the units are the same.
fn share(part: String, whole: &str) -> String {
    let unit = whole.rfind(' ').map_or("", |at| &whole[at..]);
    format!("{}/{whole}", part.strip_suffix(unit).unwrap_or(&part))
}

/// A mark for each card. The help explains them.
fn cards(node: &Node) -> Line<'static> {
    let mark = |gpu: &pb::GpuDevice| -> Span<'static> {
        match node.granted.cards.get(&gpu.id).copied().unwrap_or(0) {
            _ if gpu.unhealthy => "x".red().bold(),
            _ if !gpu.intruders.is_empty() => "!".yellow().bold(),
            0 => "○".dim(),
            human::WHOLE.. => "●".cyan(),
            _ => "◐".cyan(),
        }
    };
    let (count, granted) = (node.record.gpus.len(), human::millis(node.granted.gpu_millis()));
    let marks: Line<'_> = node.record.gpus.iter().map(mark).collect();
    if count == 0 { marks } else { marks + text(format!(" {granted}/{count}")) }
}

fn allocations() -> Sheet<pb::Allocation> {
    type Of = Column<pb::Allocation>;
    Sheet {
        title: "Allocations",
        empty: "There are no live allocations.",
        rows: |model| model.allocations.values().collect(),
        words: |it| {
            let nodes = Vec::from_iter(human::nodes(it)).join(" ");
            [it.id.clone(), holder(it), nodes, troubles(it), terms(it)].join(" ")
        },
        allocation_id: |it| Some(&it.id),
        columns: vec![
            Of::new("ID", 0, |it| {
                // A narrow window has no room for the notes that say why.
                if troubles(it).is_empty() { plain(&it.id) } else { plain(&it.id).yellow() }
            }),
            Of::new("HOLDER", 1, |it| plain(holder(it))).sorted_by(|it| Key::Rising(&it.tenant, &it.user)),
            Of::new("NODE", 5, |it| plain(human::nodes_of(it)))
                .sorted_by(|it| Key::Rising(it.placements.first().map_or("", |first| &first.node), "")),
            Of::new("AGE", 4, |it| plain(human::age(Timestamp::now().as_millisecond() - it.granted_unix_ms))),
            Of::new("LEASE", 7, |it| plain(it.ttl_ms.map(human::duration).unwrap_or_default())),
            Of::new("WALLTIME", 9, |it| plain(it.walltime_ms.map(human::duration).unwrap_or_default())),
            Of::new("CPUS", 2, |it| usage(used(it).cpu_millis, human::total(it).cpu_millis, human::millis))
                .sorted_by(|it| falling(human::total(it).cpu_millis)),
            Of::new("MEMORY", 6, |it| {
                usage(used(it).memory_bytes, human::total(it).memory_bytes, human::size)
            })
            .sorted_by(|it| falling(human::total(it).memory_bytes)),
            Of::new("GPUS", 3, |it| usage(used(it).gpu_millis, human::total(it).gpu_millis, human::millis))
                .sorted_by(|it| falling(human::total(it).gpu_millis)),
            Of::new("UNUSED", 10, |it| {
                plain(unused(it).map(|share| format!("{share}%")).unwrap_or_default())
            })
            .sorted_by(|it| falling(unused(it).unwrap_or(-1))),
            Of::new("NOTES", 8, |it| {
                let (troubles, terms) = (troubles(it), terms(it));
                let gap = human::when(!troubles.is_empty() && !terms.is_empty(), "; ");
                text(troubles).yellow() + text(gap + &terms)
            }),
        ],
    }
}

fn holder(allocation: &pb::Allocation) -> String {
    human::join("/", [allocation.tenant.clone(), allocation.user.clone()])
}

fn troubles(allocation: &pb::Allocation) -> String {
    human::join("; ", [human::troubles(allocation), allocations::waste(allocation)])
}

fn terms(allocation: &pb::Allocation) -> String {
    let (pools, tags) = (human::pools(&allocation.pools), human::pairs(&allocation.tags));
    human::join("; ", [pools, human::standing(allocation), tags])
}

fn used(allocation: &pb::Allocation) -> pb::Used {
    allocation.used.unwrap_or_default()
}

/// `0.5/2`, or `-/2` without a recent sample.
fn usage(used: Option<i64>, granted: i64, show: fn(i64) -> String) -> Line<'static> {
    match used {
        None | Some(0) if granted == 0 => Line::default(),
        None => "-/".dim() + text(show(granted)),
        Some(used) if used > granted => plain(share(show(used), &show(granted))).yellow(),
        Some(used) => plain(share(show(used), &show(granted))),
    }
}

/// In percent: of its GPUs if it has any, as with its cost, and else of its CPUs.
fn unused(allocation: &pb::Allocation) -> Option<i64> {
    let (used, granted) = (allocation.used?, human::total(allocation));
    let (used, granted) = match granted.gpu_millis {
        0 => (used.cpu_millis?, granted.cpu_millis),
        gpus => (used.gpu_millis?, gpus),
    };
    (granted - used).max(0).saturating_mul(100).checked_div(granted)
}

fn queue() -> Sheet<pb::WaitingRequest> {
    type Of = Column<pb::WaitingRequest>;
    Sheet {
        title: "Queue",
        empty: "No request is waiting.",
        rows: |model| model.queue.iter().collect(),
        words: |it| {
            [&it.id, &it.tenant, &it.user, &waiting::asks(it), &waiting::why(it), &human::pairs(&it.tags)]
                .map(String::as_str)
                .join(" ")
        },
        allocation_id: |_| None,
        columns: vec![
            Of::new("PLACE", 1, |it| plain(it.place.to_string())),
            Of::new("ID", 0, |it| plain(&it.id)),
            Of::new("FOR", 3, |it| plain(human::join("/", [it.tenant.clone(), it.user.clone()])))
                .sorted_by(|it| Key::Rising(&it.tenant, &it.user)),
            Of::new("PRIORITY", 7, |it| plain(human::nonzero(it.priority.into(), |n| n.to_string()))),
            Of::new("ASKS", 2, |it| plain(waiting::asks(it))),
            Of::new("WAITED", 4, |it| plain(waiting::waited(it))).sorted_by(|it| falling(-it.queued_unix_ms)),
            Of::new("STARTS", 6, |it| plain(waiting::start(it))),
            Of::new("WHY", 5, |it| plain(waiting::why(it))),
        ],
    }
}

fn bookings() -> Sheet<pb::Booking> {
    type Of = Column<pb::Booking>;
    Sheet {
        title: "Bookings",
        empty: "There are no bookings or scheduled drains.",
        rows: |model| {
            let mut bookings: Vec<_> = model.bookings.values().collect();
            bookings.sort_by_key(|it| it.from_unix_ms);
            bookings
        },
        words: |it| booking::summary(it, pb::BookingEnd::Unspecified),
        allocation_id: |_| None,
        columns: vec![
            Of::new("NAME", 0, |it| {
                if it.warning.is_empty() { plain(&it.name) } else { plain(&it.name).yellow() }
            }),
            Of::new("STATE", 1, |it| plain(booking::state(it))),
            Of::new("FROM", 6, |it| plain(human::time(it.from_unix_ms))),
            Of::new("UNTIL", 4, |it| plain(it.until_unix_ms.map(human::time).unwrap_or_default())),
            Of::new("HOLDS", 2, |it| plain(booking::holds(it))),
            Of::new("NODES", 3, |it| plain(booking::nodes(it))),
            Of::new("FOR", 5, |it| plain(booking::users(it)))
                .sorted_by(|it| Key::Rising(&it.tenant, &it.user)),
            Of::new("WARNING", 7, |it| plain(&it.warning).yellow()),
        ],
    }
}

fn jobs() -> Sheet<pb::Job> {
    type Of = Column<pb::Job>;
    Sheet {
        title: "Jobs",
        empty: "No job waits, runs or has just ended. `allot submit` starts one.",
        rows: |model| model.jobs.iter().collect(),
        words: |it| {
            [&it.id.to_string(), &it.name, &it.tenant, &it.user, &it.node, &job::standing(it)]
                .map(String::as_str)
                .join(" ")
        },
        allocation_id: |_| None,
        columns: vec![
            Of::new("ID", 0, |it| plain(it.id.to_string())),
            Of::new("NAME", 2, |it| plain(&it.name)).sorted_by(|it| Key::Rising(&it.name, "")),
            Of::new("FOR", 3, |it| plain(human::join("/", [it.tenant.clone(), it.user.clone()])))
                .sorted_by(|it| Key::Rising(&it.tenant, &it.user)),
            Of::new("STATE", 1, |it| plain(it.state().word_or_unknown()))
                .sorted_by(|it| falling(-i64::from(it.state))),
            Of::new("TASKS", 4, |it| plain(human::when(job::is_array(it), &job::counts(it)))),
            Of::new("NODE", 7, |it| plain(&it.node)),
            Of::new("TOOK", 5, |it| plain(job::took(it))),
            Of::new("WHY", 6, |it| plain(&it.reason)),
        ],
    }
}

fn events() -> Sheet<pb::Event> {
    type Of = Column<pb::Event>;
    Sheet {
        title: "Events",
        empty: "Nothing has happened yet.",
        rows: |model| model.events.iter().collect(),
        words: |event| {
            [event.r#type().word_or_unknown(), event.actor.clone(), watch::subject(event)].join(" ")
        },
        allocation_id: |_| None,
        columns: vec![
            Of::new("SEQ", 4, |event| plain(event.seq.to_string()).dim()),
            Of::new("TIME", 2, |event| {
                plain(human::time(event.unix_ms).rsplit(' ').next().unwrap_or_default())
            }),
            Of::new("EVENT", 0, kind).sorted_by(|event| Key::Rising(event.r#type().as_str_name(), "")),
            Of::new("BY", 3, |event| plain(&event.actor)).sorted_by(|event| Key::Rising(&event.actor, "")),
            Of::new("WHAT", 1, |event| plain(watch::subject(event))),
        ],
    }
}

fn kind(event: &pb::Event) -> Line<'static> {
    use EventType::*;
    plain(event.r#type().word_or_unknown()).fg(match event.r#type() {
        Granted | NodeJoined | NodeReady => Color::Green,
        Revoked | Alerted | NodeSuspect | NodeRebooted | BookingMoved | BookingWarned => Color::Yellow,
        NodeLost | MassSilenceBegan => Color::Red,
        NodeDrained | Queued | Booked => Color::Blue,
        _ => Color::Reset,
    })
}
