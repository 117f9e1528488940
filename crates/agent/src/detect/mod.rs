//! What work can have of this machine, as far as this process may use it. Everything here blocks, and sends nothing.

mod cgroup;
mod cpus;
mod network;

use std::fs;
use std::path::Path;

use allotment_resources::limits::MAX_BYTES;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use procfs::{Current, Meminfo};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use self::cgroup::Cgroups;
pub use self::cpus::{Topology, parse_list, topology, usable as usable_cpus};
pub use self::network::{Link, default_link};
use crate::Error;

/// For the daemons of a server, and the agent.
const SYSTEM_MEMORY: u64 = 512 << 20;
/// The kernel's own tables and buffers grow with the memory, by about one part in this many.
const KERNEL_PART: u64 = 50;
/// A very small machine keeps no more than one part in this many.
const MOST_KEPT_PART: u64 = 4;

const NVIDIA_VENDOR: &str = "0x10de";
/// How the class of a PCI display or 3D controller begins.
const DISPLAY_CLASS: &str = "0x03";

/// The least of the host's CPUs, those that work can run on, and this process's cgroups' sets and quotas.
pub fn cpu_millis() -> Result<u64, Error> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let cpus = found(system.map(|system| system.cpus().len() as u64), "CPUs", "--cpus")?;
    let cpus = cpus::usable().map_or(cpus, |usable| cpus.min(usable.len() as u64));
    Ok(Cgroups::under(Path::new("/")).cpu_millis(cpus))
}

/// The host's memory, less its pool of huge pages and the system's part, within this process's cgroups' limits.
pub fn memory_bytes() -> Result<u64, Error> {
    let ordinary = |info: Meminfo| {
        // Before Linux 4.16, only pages of the default size are told.
        let default_size = info.hugepages_total.zip(info.hugepagesize).map(|(pages, size)| pages * size);
        info.mem_total.saturating_sub(info.hugetlb.or(default_size).unwrap_or(0))
    };
    let bytes = found(Meminfo::current().map(ordinary), "memory", "--memory")?;
    let kept = (SYSTEM_MEMORY + bytes / KERNEL_PART).min(bytes / MOST_KEPT_PART);
    // In whole MiB, which read better.
    Ok(Cgroups::under(Path::new("/")).memory_bytes((bytes - kept) >> 20 << 20))
}

/// A file system for scratch.
#[derive(Debug, Clone, Copy, Default)]
pub struct Scratch {
    /// To a user other than root.
    pub free_bytes: u64,
    /// How much memory its files can take: its size if it is a tmpfs, and otherwise none.
    pub memory_bytes: u64,
}

/// That which holds `dir`.
pub fn scratch(dir: &Path) -> Result<Scratch, Error> {
    let size = rustix::fs::statvfs(dir.join("."))
        .map_err(|errno| Error::Scratch { dir: dir.to_owned(), cause: errno.into() })?;
    // Some network file systems claim exabytes.
    let bytes = |blocks: u64| blocks.saturating_mul(size.f_frsize).min(MAX_BYTES);
    let is_in_memory = statfs(dir).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
    Ok(Scratch {
        free_bytes: bytes(size.f_bavail),
        memory_bytes: bytes(size.f_blocks) * u64::from(is_in_memory),
    })
}

/// Whether the machine has an NVIDIA GPU that is not kept for a virtual machine, whatever its driver.
pub fn has_nvidia_gpu() -> bool {
    let is_gpu = |device: fs::DirEntry| {
        let (path, driver) = (device.path(), fs::read_link(device.path().join("driver")).unwrap_or_default());
        let begins =
            |file, start| fs::read_to_string(path.join(file)).is_ok_and(|text| text.starts_with(start));
        begins("vendor", NVIDIA_VENDOR) && begins("class", DISPLAY_CLASS) && !driver.ends_with("vfio-pci")
    };
    // A Jetson's is on no PCI bus.
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(is_gpu)
        || Path::new("/dev/nvgpu").exists()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn found(amount: Result<u64, impl ToString>, what: &'static str, flags: &'static str) -> Result<u64, Error> {
    match amount {
        Ok(0) => Err(Error::Detection { what, cause: "the system reports none".to_owned(), flags }),
        Ok(amount) => Ok(amount),
        Err(error) => Err(Error::Detection { what, cause: error.to_string(), flags }),
    }
}
