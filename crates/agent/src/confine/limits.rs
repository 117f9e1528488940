//! What each cgroup's files should say, given the grants. No I/O.
//!
//! ```text
//! work ─┬─ ALLOCATION ─┬─ a leaf for each run
//!       │              └─ the ALLOCATION of a run inside a run ── …
//!       └─ shared ── each ALLOCATION that has no grant of memory ── …
//! ```

use std::collections::BTreeMap;
use std::path::PathBuf;

use allotment_api::pb;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::cores::{self, Cpus};

/// The kernel's greatest, which stands for the whole node.
const FULL_WEIGHT: u64 = 10_000;
/// Out of what the agent leaves to the system, so that a shell still starts on a node whose memory is all granted.
const LEAST_SHARED_MEMORY: u64 = 128 << 20;
/// Threads count too, and a JVM or a browser has hundreds.
const LEAST_TASKS: u64 = 1024;

/// What an allocation has on this node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub cpu_millis: u64,
    pub memory: u64,
    pub has_scratch: bool,
    /// Each card's index and id.
    pub gpus: Vec<(i32, String)>,
}

impl Grant {
    pub fn of(placements: &[pb::ResourceAllocated]) -> Self {
        let sum = |amount: fn(&pb::ResourceAllocated) -> i64| {
            placements.iter().map(|it| amount(it).unsigned_abs()).fold(0, u64::saturating_add)
        };
        Self {
            cpu_millis: sum(|it| it.cpu_millis),
            memory: sum(|it| it.memory_bytes),
            has_scratch: sum(|it| it.scratch_bytes) > 0,
            gpus: placements.iter().flat_map(|it| &it.gpus).map(|it| (it.index, it.id.clone())).collect(),
        }
    }
}

/// All that an agent must know of an allocation's cgroup after a restart.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupNote {
    pub grant: Grant,
    /// Empty unless it is pinned.
    pub cpus: Cpus,
    pub has_containers: bool,
    /// By user.
    pub scratch: BTreeMap<u32, PathBuf>,
}

/// What the node offers.
pub struct Node {
    pub cpu_millis: u64,
    pub memory: u64,
    pub cpus: Cpus,
    /// The most that the kernel allows on the whole machine.
    pub tasks: u64,
}

pub type Limit = (Cgroup, &'static str, String);

pub fn limits(
    records: &BTreeMap<&Cgroup, &CgroupNote>,
    work: &Cgroup,
    shared: &Cgroup,
    node: &Node,
) -> Vec<Limit> {
    let outer = |cgroup: &Cgroup| {
        records.get_key_value(&Cgroup(cgroup.0.parent()?.to_owned())).map(|(at, it)| (*at, *it))
    };
    // With those of the runs inside it, and for `shared`.
    let mut totals = BTreeMap::<&Cgroup, [u64; 2]>::new();
    for (&cgroup, CgroupNote { grant, .. }) in records {
        let line = std::iter::successors(Some(cgroup), |it| Some(outer(it)?.0));
        for at in line.chain(shared.contains(cgroup).then_some(shared)) {
            let [cpu, memory] = totals.entry(at).or_default();
            (*cpu, *memory) = (cpu.saturating_add(grant.cpu_millis), memory.saturating_add(grant.memory));
        }
    }
    let granted = records.values().map(|it| it.grant.memory).fold(0, u64::saturating_add);
    let ungranted = node.memory.saturating_sub(granted).max(LEAST_SHARED_MEMORY);
    let pinned: Cpus = records.values().flat_map(|it| &it.cpus).copied().collect();
    // The grants of other work add up to no more than what is left, unless the node offers more CPUs than it has.
    let unpinned =
        cores::list(Some(&(&node.cpus - &pinned)).filter(|it| !it.is_empty()).unwrap_or(&node.cpus));
    let part = |whole: u64, cpu: u64| whole.saturating_mul(cpu.min(node.cpu_millis)) / node.cpu_millis.max(1);
    let weight = |cpu| part(FULL_WEIGHT, cpu).max(1).to_string();

    let [shared_cpu, protected] = totals.get(shared).copied().unwrap_or_default();
    let mut limits = vec![
        (work.clone(), "pids.max", (node.tasks / 4 * 3).to_string()),
        (work.clone(), "memory.low", granted.to_string()),
        (work.clone(), "memory.swap.max", "0".to_owned()),
        (shared.clone(), "cpu.weight", weight(shared_cpu)),
        (shared.clone(), "memory.low", protected.to_string()),
        (shared.clone(), "memory.max", ungranted.saturating_add(protected).to_string()),
    ];
    for (&cgroup, record) in records {
        let ([cpu, memory], is_inner) = (totals[cgroup], outer(cgroup).is_some());
        // A run inside a run was granted only what the outer ones lack.
        let lent = std::iter::successors(outer(cgroup), |it| outer(it.0)).map(|it| it.1.grant.memory);
        let most = match record.grant.memory {
            0 if is_inner || shared.contains(cgroup) => "max".to_owned(),
            0 => ungranted.saturating_add(memory).to_string(),
            _ => lent.fold(memory, u64::saturating_add).to_string(),
        };
        let mut files = vec![
            ("memory.oom.group", u8::from(!record.has_containers).to_string()),
            ("memory.max", most),
            ("memory.low", memory.to_string()),
        ];
        if !is_inner {
            let cpus = if record.cpus.is_empty() { unpinned.clone() } else { cores::list(&record.cpus) };
            let tasks = part(node.tasks / 2, cpu).max(LEAST_TASKS);
            files.extend([
                ("cpu.weight", weight(cpu)),
                ("cpuset.cpus", cpus),
                ("pids.max", tasks.to_string()),
            ]);
        }
        limits.extend(files.into_iter().map(|(file, value)| (cgroup.clone(), file, value)));
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// On 4 CPUs and 16 GiB. Each has its path under `work`, its CPU, its GiB and its pinned CPUs.
    fn value(all: &[(&str, u64, u64, &[usize])], path: &str, file: &str) -> Option<String> {
        let record = |&(path, cpu_millis, memory, cpus): &(&str, u64, u64, &[usize])| {
            let grant = Grant { cpu_millis, memory: memory * GIB, ..Grant::default() };
            (
                Cgroup::at(path),
                CgroupNote { grant, cpus: cpus.iter().copied().collect(), ..CgroupNote::default() },
            )
        };
        let records: Vec<_> = all.iter().map(record).collect();
        let node = Node { cpu_millis: 4000, memory: 16 * GIB, cpus: (0..4).collect(), tasks: 80_000 };
        let limits = limits(
            &records.iter().map(|(at, it)| (at, it)).collect(),
            &Cgroup::at(""),
            &Cgroup::at("shared"),
            &node,
        );
        limits.into_iter().find(|it| (&it.0, it.1) == (&Cgroup::at(path), file)).map(|it| it.2)
    }

    #[test]
    fn work_without_memory_shares_the_rest_and_has_its_cpu_all_the_same() {
        let all = [("a", 1500, 6, &[][..]), ("shared/b", 500, 0, &[]), ("shared/c", 1, 0, &[])];
        for (path, file, expected) in [
            ("a", "memory.max", 6 * GIB),
            ("a", "memory.low", 6 * GIB),
            ("shared", "memory.max", 10 * GIB),
            ("a", "cpu.weight", 3750),
            ("shared", "cpu.weight", 1252),
            ("shared/c", "cpu.weight", 2),
            ("a", "pids.max", 15_000),
            ("shared/c", "pids.max", LEAST_TASKS),
        ] {
            assert_eq!(value(&all, path, file), Some(expected.to_string()), "{path} {file}");
        }
        assert_eq!(
            value(&[("a", 1, 16, &[])], "shared", "memory.max"),
            Some(LEAST_SHARED_MEMORY.to_string())
        );
    }

    #[test]
    fn an_inner_run_adds_its_grant_to_the_outer_one() {
        let all = [
            ("a", 1000, 4, &[][..]),
            ("a/b", 1000, 2, &[]),
            ("a/c", 0, 1, &[]),
            ("shared/d", 1000, 0, &[]),
            ("shared/d/e", 0, 3, &[]),
        ];
        for (path, memory) in [("a", 7), ("a/b", 6), ("a/c", 5), ("shared/d/e", 3), ("shared", 9)] {
            assert_eq!(value(&all, path, "memory.max"), Some((memory * GIB).to_string()), "{path}");
        }
        assert_eq!(
            (value(&all, "a", "cpu.weight").unwrap(), value(&all, "a/b", "cpu.weight")),
            ("5000".into(), None)
        );
    }

    #[test]
    fn other_work_leaves_pinned_cpus() {
        let all = [("a", 2000, 1, &[0, 2][..]), ("shared/b", 1000, 0, &[])];
        assert_eq!(["a", "shared/b"].map(|it| value(&all, it, "cpuset.cpus").unwrap()), ["0,2", "1,3"]);
    }
}
