//! The nodes and the requests of the cases.

use std::time::SystemTime;

use allotment_api::{millis, pb};

use super::client::{node_name, scattered};

const HOUR_MS: i64 = 3_600_000;
/// The label that groups nodes.
const RACK: &str = "rack";
/// The most that a set may have.
const PARTS: usize = 16;
/// As many names as fit in the 64 KiB of a selector.
const MAX_EXCLUDED: usize = 8000;

pub fn nodes(count: usize, cpus: usize, per_rack: usize) -> Vec<pb::NodeCapacity> {
    let node = |number| pb::NodeCapacity {
        name: node_name(number),
        cpu_cores: cpus as i32,
        memory_gb: 64.0,
        labels: [(RACK.to_owned(), format!("r{}", number / per_rack))].into(),
        ..Default::default()
    };
    (0..count).map(node).collect()
}

/// Preemptible allocations have a lease instead of a walltime.
#[derive(Clone, Copy)]
pub struct Filling {
    pub per_node: usize,
    pub cpus: usize,
    pub preemptible: bool,
}

impl Filling {
    /// No two walltimes are the same. They end between one and eleven hours from now.
    pub fn requests(self, nodes: usize) -> impl Iterator<Item = pb::ResourceRequest> {
        let count = nodes * self.per_node;
        let walltime = move |number| HOUR_MS + 10 * HOUR_MS * scattered(number, count) as i64 / count as i64;
        (0..count).map(move |number| pb::ResourceRequest {
            // Node by node, since grants far apart can have the same port, and finding another is slow.
            preferred_nodes: vec![node_name(number / self.per_node)],
            preemptible: self.preemptible,
            ttl_ms: self.preemptible.then_some(HOUR_MS),
            walltime_ms: (!self.preemptible).then(|| walltime(number)),
            ..cpus(self.cpus)
        })
    }
}

/// A driver of 2 CPUs and 96 workers, which is 2 CPUs more than a rack has free.
pub fn driver_and_workers() -> pb::ResourceRequest {
    within_rack(pb::ResourceRequest { parts: vec![cpus(2), gang(96, 1)], ..Default::default() })
}

pub fn gang_of_128() -> pb::ResourceRequest {
    within_rack(gang(128, 1))
}

/// Each part excludes other nodes, and fits somewhere by itself. Only the last, of 12.5 CPUs, fails in a rack
/// that has 12 free, so a search that takes the parts in turn does nearly all of its work in every rack.
pub fn set_with_selectors(nodes: usize, excluded: usize) -> pb::ResourceRequest {
    let excluded = excluded.min(MAX_EXCLUDED);
    let part = |part| {
        let names: Vec<_> =
            (0..excluded).map(|at| node_name(scattered(part * excluded + at, nodes))).collect();
        let selector = format!("name notin ({})", names.join(","));
        let processes = if part + 1 == PARTS { gang(25, 1) } else { cpus(1) };
        pb::ResourceRequest { selector, cpu_millis: Some(500), ..processes }
    };
    within_rack(pb::ResourceRequest { parts: (0..PARTS).map(part).collect(), ..Default::default() })
}

/// Takes every CPU of the cluster.
pub fn whole_cluster(nodes: &[pb::NodeCapacity], priority: i32) -> pb::ResourceRequest {
    let each = nodes[0].cpu_cores as usize;
    let request = if nodes.len() == 1 { cpus(each) } else { gang(nodes.len(), each) };
    pb::ResourceRequest { priority, walltime_ms: Some(HOUR_MS), ..request }
}

/// Of the 3 CPUs that each node has free, for an hour. They start between one and eleven hours from now.
pub fn bookings(nodes: usize) -> impl Iterator<Item = pb::BookRequest> {
    let now = millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    (0..nodes).map(move |number| pb::BookRequest {
        name: format!("booking-{number}"),
        request: Some(pb::ResourceRequest { preferred_nodes: vec![node_name(number)], ..cpus(3) }),
        from_unix_ms: Some(
            now + HOUR_MS + 10 * HOUR_MS * scattered(nodes - number, nodes) as i64 / nodes as i64,
        ),
        length_ms: HOUR_MS,
        ..Default::default()
    })
}

/// Of a whole rack, from now. The search for the earliest start goes through nearly every ending and booking.
pub fn booking_of_a_gang() -> pb::BookRequest {
    let request = Some(pb::ResourceRequest { walltime_ms: None, ..within_rack(gang(32, 8)) });
    pb::BookRequest { name: "rack".to_owned(), request, length_ms: HOUR_MS, ..Default::default() }
}

fn cpus(count: usize) -> pb::ResourceRequest {
    pb::ResourceRequest { cpu_millis: Some(1000 * count as i64), ..Default::default() }
}

fn gang(processes: usize, cpus_each: usize) -> pb::ResourceRequest {
    let count = Some(pb::processes::Count::PerSubmission(processes as i64));
    let job = Some(pb::Resources { processes: Some(pb::Processes { count }), ..Default::default() });
    pb::ResourceRequest { job, ..cpus(cpus_each) }
}

/// With a walltime, so that those behind it can have an estimated start.
fn within_rack(request: pb::ResourceRequest) -> pb::ResourceRequest {
    let gang = Some(pb::Gang { within: RACK.to_owned(), ..Default::default() });
    pb::ResourceRequest { gang, walltime_ms: Some(HOUR_MS), ..request }
}
