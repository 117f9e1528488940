//! An agent that may use only a part of its machine.
//!
//! Making a control group takes a privilege that tests lack. So the agent runs in a mount namespace, where its
//! `/proc/self/cgroup` and `/proc/self/mountinfo` lead to a tree of plain files.

use std::{fs, path::Path, process::Command};

use allotment_tests::*;

const MIB: i64 = 1 << 20;

/// Starts `command` under `wrapper`, after `setup` has changed the mounts or the host name that it will see.
pub fn unshared(setup: &str, wrapper: &str, command: &Command) -> Process {
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--map-root-user",
        "--mount",
        "--uts",
        "sh",
        "-ec",
        &format!("{setup}; exec {wrapper} \"$@\""),
        "sh",
    ]);
    unshare
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(command.get_current_dir().unwrap());
    unshare.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Process::spawn(unshare.env("PATH", "/usr/bin:/bin"))
}

/// The node of an agent that starts after `setup`, in a directory that has these files, and its log.
async fn node_after(setup: &str, flags: &str, files: &[(&str, &str)]) -> (pb::Node, String) {
    let broker = Broker::start("").await;
    write_tree(&broker.sandbox.path(""), files);
    let mut agent =
        unshared(setup, "", &broker.command(&format!("agent --name a --state-dir state {flags}")));
    agent.says("reporting a").await;
    (broker.node("a").await.unwrap(), agent.stderr())
}

fn write_tree(root: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
}

/// This machine's /proc/meminfo, as if it had this many GiB, of which `huge` are in the pool of huge pages.
fn meminfo(total: i64, huge: i64) -> String {
    let real = fs::read_to_string("/proc/meminfo").unwrap();
    let rest = real.lines().filter(|line| !line.starts_with("MemTotal:") && !line.starts_with("Hugetlb:"));
    format!("MemTotal: {} kB\nHugetlb: {} kB\n{}\n", total << 20, huge << 20, Vec::from_iter(rest).join("\n"))
}

/// The CPU and memory that an agent offers under `wrapper`, in the groups that these files describe.
async fn offer(wrapper: &str, groups: &str, mounts: &[&str], files: &[(&str, &str)]) -> (i64, i64) {
    let broker = Broker::start("").await;
    let sandbox = &broker.sandbox;
    let mount = |line: &&str| format!("30 22 0:26 / {}/{line}\n", sandbox.path("groups").display());
    sandbox.write("mountinfo", mounts.iter().map(mount).collect::<String>());
    sandbox.write("cgroup", groups);
    write_tree(&sandbox.path("groups"), files);
    sandbox.write("meminfo", meminfo(100, 0));

    let setup = "mount --bind cgroup /proc/$$/cgroup; mount --bind mountinfo /proc/$$/mountinfo; \
                 mount --bind meminfo /proc/meminfo";
    let mut agent = unshared(setup, wrapper, &broker.command("agent --name a --state-dir state --gpus 0"));
    agent.says("reporting a").await;
    let capacity = broker.node_becomes("a", pb::NodeState::Ready).await.capacity.unwrap();
    (capacity.cpu_millis, capacity.memory_bytes)
}

#[tokio::test]
async fn it_offers_the_least_of_its_host_its_cpu_set_and_its_groups() {
    let version_2 = ["unified rw - cgroup2 cgroup2 rw"];
    let quotas = [
        ("unified/pod/cpu.max", "50000 100000"),
        ("unified/pod/memory.max", "max"),
        ("unified/pod/box/cpu.max", "200000 100000"),
        ("unified/pod/box/memory.max", "536870912"),
    ];
    assert_eq!(offer("", "0::/pod/box", &version_2, &quotas).await, (500, 512 * MIB));

    let version_1 = [
        "cpu rw - cgroup cgroup rw,cpu",
        "cpuset rw - cgroup cgroup rw,cpuset",
        "memory rw - cgroup cgroup rw,memory",
    ];
    let one_cpu = [
        ("cpu/box/cpu.cfs_quota_us", "200000"),
        ("cpu/box/cpu.cfs_period_us", "100000"),
        ("cpuset/box/cpuset.effective_cpus", "3"),
        ("memory/pod/memory.limit_in_bytes", "536870912"),
        ("memory/pod/box/memory.limit_in_bytes", "1073741824"),
    ];
    let groups = "3:cpuset:/box\n2:cpu:/box\n1:memory:/pod/box";
    assert_eq!(offer("", groups, &version_1, &one_cpu).await, (1000, 512 * MIB));

    // Its group allows more than any host has, and its affinity one CPU.
    let vast = [("unified/cpu.max", "100000000000 100000"), ("unified/memory.max", "1125899906842624")];
    let pinned = format!("taskset --cpu-list {}", allowed_cpus()[0]);
    assert_eq!(offer(&pinned, "0::/", &version_2, &vast).await, (1000, 100 * GIB - 2560 * MIB));
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}

#[tokio::test]
async fn memory_is_offered_once_and_without_huge_pages_or_the_systems_part() {
    let setup = "mount --bind meminfo /proc/meminfo; mkdir ram; mount -t tmpfs -o size=10g tmpfs ram; export TMPDIR=ram";
    let offered = async |flags, total, huge| {
        let capacity =
            node_after(setup, flags, &[("meminfo", &meminfo(total, huge))]).await.0.capacity.unwrap();
        (capacity.memory_bytes / MIB, capacity.scratch_bytes / MIB)
    };
    // The system keeps 512 MiB and 2%, or a quarter.
    assert_eq!(offered("", 1, 0).await, (768, 0));
    assert_eq!(offered("", 2, 1).await, (768, 0));
    let (memory, scratch) = offered("--scratch-dir ram", 25, 0).await;
    assert_eq!(scratch, 9728);
    assert!(memory <= (24 - 10) * 1024, "{memory}");
}

#[tokio::test]
async fn scratch_that_others_have_filled_is_not_offered() {
    let setup = "mkdir disk; mount -t tmpfs -o size=30m tmpfs disk; head -c 10M /dev/zero > disk/theirs";
    let (node, _) = node_after(setup, "--scratch-dir disk", &[]).await;
    assert_eq!(node.capacity.unwrap().scratch_bytes, 19 * MIB);
}

#[tokio::test]
async fn isolated_cpus_are_not_offered_and_cores_are_labelled() {
    // The first CPU shares its core with one that this process may not use, and the others are isolated.
    let cpus = allowed_cpus();
    let isolated = Vec::from_iter(cpus[1..].iter().map(usize::to_string)).join(",");
    let siblings = (format!("cpu/cpu{}/topology/thread_siblings_list", cpus[0]), format!("{},4000", cpus[0]));
    let files = [("cpu/isolated", &*isolated), (&siblings.0, &siblings.1)];
    let (node, _) = node_after("mount --bind cpu /sys/devices/system/cpu", "", &files).await;
    assert_eq!(node.capacity.unwrap().cpu_millis, 1000);
    assert_eq!((&*node.labels["cpu.cores"], &*node.labels["cpu.threads_per_core"]), ("1", "2"));
}

#[tokio::test]
async fn a_card_without_nvml_is_pointed_out() {
    // On a machine that has the library, the loader must not find it.
    let setup = "mount --bind pci /sys/bus/pci/devices; \
                 for lib in $(/sbin/ldconfig -p | awk '/libnvidia-ml/ { print $NF }'); do mount --bind /dev/null $lib; done";
    let card = [("pci/0000:3b:00.0/vendor", "0x10de\n"), ("pci/0000:3b:00.0/class", "0x030200\n")];
    let (node, log) = node_after(setup, "", &card).await;
    assert!(log.contains("libnvidia-ml.so"), "{log}");
    assert_eq!(node.labels["gpu.problem"], "nvml");
    assert!(!node_after(setup, "--gpus 0", &card).await.0.labels.contains_key("gpu.problem"));
}
