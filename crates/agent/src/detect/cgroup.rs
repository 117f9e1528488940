//! The limits of this process's control groups and of their ancestors, in versions 1 and 2.
//!
//! A file that is absent, or that says `max` or `-1`, sets no limit.

use std::fs;
use std::path::{Component, Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

use super::cpus::parse_list;

/// The directory of every visible group that holds this process, in every hierarchy, the nearest first.
#[derive(Debug)]
pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    /// `root` is `/`, or a tree that stands in for it.
    pub fn under(root: &Path) -> Self {
        let memberships = ProcessCGroups::from_read(read(&root.join("proc/self/cgroup")).as_bytes());
        let memberships = memberships.map_or(Vec::new(), |all| all.0);
        let mounts = read(&root.join("proc/self/mountinfo"));
        let mut dirs = Vec::new();
        for mount in mounts.lines().filter_map(|line| MountInfo::from_line(line).ok()) {
            if let Some(group) = memberships.iter().find_map(|membership| group(&mount, membership)) {
                let top = root.join(unescape(&mount.mount_point.to_string_lossy()).trim_start_matches('/'));
                dirs.extend(group.ancestors().map(|ancestor| top.join(ancestor)));
            }
        }
        Self(dirs)
    }

    /// What the groups leave of `cpus` whole CPUs, in thousandths.
    pub fn cpu_millis(&self, cpus: u64) -> u64 {
        let quotas = self.0.iter().flat_map(|dir| {
            let file = |name| read(&dir.join(name));
            [
                file("cpu.max").split_once(' ').and_then(|(quota, period)| quota_millis(quota, period)),
                quota_millis(&file("cpu.cfs_quota_us"), &file("cpu.cfs_period_us")),
            ]
        });
        // Only the nearest set counts: an ancestor's lacks the CPUs that it has given to a partition.
        let set = self.0.iter().find_map(|dir| {
            ["cpuset.cpus.effective", "cpuset.effective_cpus"]
                .into_iter()
                .find_map(|name| Some(parse_list(&read(&dir.join(name)))?.len() as u64 * 1000))
        });
        quotas.flatten().chain(set).fold(cpus * 1000, u64::min)
    }

    /// What the groups leave of `bytes` of memory.
    pub fn memory_bytes(&self, bytes: u64) -> u64 {
        let limits = self.0.iter().flat_map(|dir| {
            let file = |name| read(&dir.join(name));
            // Version 1 also gives the limits of ancestors that a container cannot see.
            let stat = file("memory.stat");
            let inherited = stat.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit "));
            // Past `memory.high`, work is all but stopped.
            [
                &file("memory.max"),
                &file("memory.high"),
                &file("memory.limit_in_bytes"),
                inherited.unwrap_or(""),
            ]
            .map(number)
        });
        limits.flatten().fold(bytes, u64::min)
    }
}

/// Where under the mount a membership points, if it does. In a container, the mount's root is the container's group.
fn group<'a>(mount: &MountInfo, membership: &'a ProcessCGroup) -> Option<&'a Path> {
    let same_hierarchy = match (mount.fs_type.as_str(), membership.controllers.first()) {
        ("cgroup2", None) => true,
        // A controller is in one hierarchy only.
        ("cgroup", Some(controller)) => mount.super_options.contains_key(controller),
        _ => false,
    };
    let group = Path::new(&membership.pathname).strip_prefix(unescape(&mount.root)).ok()?;
    // A process outside its cgroup namespace sees a path that climbs out of the mount.
    (same_hierarchy && group.components().all(|part| part != Component::ParentDir)).then_some(group)
}

/// The kernel writes these four characters in octal, and `procfs` leaves them so.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

fn quota_millis(quota: &str, period: &str) -> Option<u64> {
    number(quota)?.saturating_mul(1000).checked_div(number(period)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: (u64, u64) = (64_000, 1 << 40);
    const V2: &str =
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n";

    fn limits(cgroup: &str, mountinfo: &str, files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/self/cgroup", cgroup), ("proc/self/mountinfo", mountinfo)].iter().chain(files)
        {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let groups = Cgroups::under(root.path());
        (groups.cpu_millis(HOST.0 / 1000), groups.memory_bytes(HOST.1))
    }

    #[test]
    fn without_a_lower_limit_the_host_counts() {
        assert_eq!(limits("", "", &[]), HOST);
        let unlimited =
            [("cg/cpu.max", "max 100000"), ("cg/memory.max", "max"), ("cg/cpuset.cpus.effective", "")];
        assert_eq!(limits("0::/", V2, &unlimited), HOST);
        assert_eq!(
            limits("0::/", V2, &[("cg/cpu.max", "9900000 100000"), ("cg/memory.max", "9000000000000")]),
            HOST
        );
    }

    #[test]
    fn a_version_2_container_reports_its_own_limits() {
        let files = [("cg/cpu.max", "200000 100000"), ("cg/memory.max", "536870912")];
        assert_eq!(limits("0::/", V2, &files), (2000, 512 << 20));
        assert_eq!(limits("0::/", V2, &[files[1], ("cg/memory.high", "4096")]).1, 4096);
        assert_eq!(limits("0::/../elsewhere", V2, &files), HOST);
    }

    #[test]
    fn the_least_ancestor_counts_and_a_sibling_does_not() {
        let files = [
            ("cg/a/cpu.max", "75000 50000"),
            ("cg/a/b:c/cpu.max", "400000 100000"),
            ("cg/a/b:c/memory.max", "7000"),
            ("cg/a/b:c/d/memory.max", "9000"),
            ("cg/a/sibling/memory.max", "1"),
        ];
        assert_eq!(limits("0::/a/b:c/d", V2, &files), (1500, 7000));
    }

    #[test]
    fn a_cpu_set_counts_its_members() {
        assert_eq!(limits("0::/a", V2, &[("cg/a/cpuset.cpus.effective", "0-3,8,10-11")]).0, 7000);
        let v1 = "31 22 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset";
        assert_eq!(limits("3:cpuset:/a", v1, &[("cg/cpuset/a/cpuset.effective_cpus", "2-3")]).0, 2000);
    }

    #[test]
    fn a_partition_has_the_cpus_that_its_parent_has_given_up() {
        let files = [("cg/cpuset.cpus.effective", "0-1"), ("cg/a/cpuset.cpus.effective", "2-63")];
        assert_eq!(limits("0::/a/b", V2, &files).0, 62_000);
    }

    #[test]
    fn each_version_1_controller_has_its_own_group() {
        let mounts = "31 22 0:27 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                      32 22 0:28 / /cg/memory rw - cgroup cgroup rw,memory\n\
                      33 22 0:29 / /cg/unified rw - cgroup2 cgroup2 rw";
        let files = [
            ("cg/cpu,cpuacct/x/cpu.cfs_quota_us", "50000"),
            ("cg/cpu,cpuacct/x/cpu.cfs_period_us", "100000"),
            ("cg/cpu,cpuacct/x/y/cpu.cfs_quota_us", "-1"),
            ("cg/cpu,cpuacct/x/y/cpu.cfs_period_us", "100000"),
            ("cg/memory/memory.limit_in_bytes", "9223372036854771712"),
            ("cg/memory/m/memory.limit_in_bytes", "4096"),
            ("cg/memory/x/y/memory.limit_in_bytes", "1"),
        ];
        assert_eq!(limits("0::/x\n5:cpu,cpuacct:/x/y\n4:memory:/m", mounts, &files), (500, 4096));
    }

    #[test]
    fn a_version_1_container_finds_its_group_at_the_top_of_the_mount() {
        let mount = "32 22 0:28 /pods/a\\134x2db /my\\040cg ro - cgroup cgroup rw,memory";
        let own = ("my cg/memory.limit_in_bytes", "8192");
        assert_eq!(limits("4:memory:/pods/a\\x2db", mount, &[own]).1, 8192);
        let inherited = ("my cg/memory.stat", "cache 0\nhierarchical_memory_limit 4096");
        assert_eq!(limits("4:memory:/pods/a\\x2db", mount, &[own, inherited]).1, 4096);
    }
}
