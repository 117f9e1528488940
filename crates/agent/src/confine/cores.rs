//! Picks the cores for pinned work. A CPU is a hardware thread, and a core has one or more.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::detect::parse_list;

pub type Cpus = BTreeSet<usize>;

/// By NUMA node.
#[derive(Debug, Default)]
pub struct Cores(BTreeMap<u32, BTreeSet<Cpus>>);

impl Cores {
    /// `system` is `/sys/devices/system`, or a tree that stands in for it.
    pub fn read(system: &Path, usable: &Cpus) -> Self {
        let list = |file: &Path| parse_list(&fs::read_to_string(file).ok()?);
        let numa = |entry: fs::DirEntry| {
            Some((
                entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?,
                list(&entry.path().join("cpulist"))?,
            ))
        };
        let nodes: Vec<(u32, _)> =
            fs::read_dir(system.join("node")).into_iter().flatten().flatten().filter_map(numa).collect();
        let mut cores = Self::default();
        for &cpu in usable {
            let siblings = list(&system.join(format!("cpu/cpu{cpu}/topology/thread_siblings_list")));
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(&cpu)).map_or(0, |it| it.0);
            cores.0.entry(node).or_default().insert(&siblings.unwrap_or_else(|| [cpu].into()) & usable);
        }
        cores
    }

    pub fn all(&self) -> Cpus {
        self.0.values().flatten().flatten().copied().collect()
    }

    pub fn nodes_of(&self, cpus: &Cpus) -> Vec<u32> {
        self.0
            .iter()
            .filter(|(_, cores)| cores.iter().any(|core| !core.is_disjoint(cpus)))
            .map(|it| *it.0)
            .collect()
    }

    /// `count` CPUs, as whole cores and at most one part of a core. They are on one NUMA node if one has enough: one of
    /// `near` if it can be, and the fullest, which keeps the others whole.
    pub fn pick(&self, count: usize, taken: &Cpus, near: &[u32]) -> Option<Cpus> {
        let free = |cores: &BTreeSet<Cpus>| cores.iter().flatten().filter(|cpu| !taken.contains(cpu)).count();
        let mut nodes: Vec<_> =
            self.0.iter().map(|(node, cores)| (near.contains(node), free(cores), cores)).collect();
        nodes.sort_by_key(|&(is_near, free, _)| (!is_near, Reverse(free)));
        // Work with cards on both sockets should have cores on both.
        let alone = nodes
            .iter()
            .filter(|it| it.1 >= count && (it.0 || near.len() < 2))
            .min_by_key(|it| (!it.0, it.1));
        let nodes = alone.map_or(&nodes[..], std::slice::from_ref);
        let cores: Vec<_> = nodes.iter().flat_map(|it| it.2).collect();
        let mut picked = Cpus::new();
        for core in cores.iter().filter(|core| core.is_disjoint(taken)) {
            if picked.len() + core.len() <= count {
                picked.extend(*core);
            }
        }
        // The rest comes from cores that are already divided, if there are any.
        let mut rest: Vec<_> = cores.iter().filter(|core| core.is_disjoint(&picked)).collect();
        rest.sort_by_key(|core| core.is_disjoint(taken));
        let missing = count - picked.len();
        picked.extend(rest.into_iter().flat_map(|core| core.difference(taken)).take(missing));
        (picked.len() == count).then_some(picked)
    }
}

pub fn list(cpus: &Cpus) -> String {
    Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of four cores with two threads each, numbered as Intel's are, or with neighbours as siblings.
    fn machine(adjacent: bool, usable: &str) -> Cores {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        for cpu in 0..16 {
            let siblings = if adjacent {
                format!("{}-{}", cpu & !1, cpu | 1)
            } else {
                format!("{},{}", cpu % 8, cpu % 8 + 8)
            };
            write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), siblings);
        }
        for (node, cpus) in
            if adjacent { ["0-7", "8-15"] } else { ["0-3,8-11", "4-7,12-15"] }.iter().enumerate()
        {
            write(format!("node/node{node}/cpulist"), cpus.to_string());
        }
        write("node/online".into(), "0-1".into());
        Cores::read(root.path(), &parse_list(usable).unwrap())
    }

    #[test]
    fn whole_cores_come_from_one_node_near_the_cards() {
        for (adjacent, usable, count, taken, near, picked) in [
            (false, "0-15", 4, "", &[][..], Some("0,1,8,9")),
            (true, "0-15", 4, "", &[], Some("0,1,2,3")),
            (false, "0-15", 4, "", &[1], Some("4,5,12,13")),
            (false, "0-15", 2, "4,12", &[], Some("5,13")),
            (false, "0-15", 8, "0,8", &[0], Some("4,5,6,7,12,13,14,15")),
            (false, "0-15", 10, "", &[1], Some("0,4,5,6,7,8,12,13,14,15")),
            (false, "0-15", 3, "1", &[0], Some("0,8,9")),
            (true, "2-15", 6, "", &[], Some("2,3,4,5,6,7")),
            (true, "0-15", 16, "3", &[], None),
        ] {
            let found = machine(adjacent, usable).pick(count, &parse_list(taken).unwrap_or_default(), near);
            assert_eq!(found.as_ref().map(list).as_deref(), picked, "{count} beside {taken:?} near {near:?}");
        }
    }

    #[test]
    fn a_machine_that_tells_nothing_has_a_core_for_each_cpu() {
        let cores = Cores::read(Path::new("/not/there"), &[0, 1, 2].into());
        assert_eq!(cores.pick(2, &[1].into(), &[]), Some([0, 2].into()));
    }
}
