//! What tells this machine, this boot and this set of visible processes from all others.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use procfs::{ProcResult, process::Process};
use rustix::thread::CapabilitySet;

/// Linux fixes this inode number.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Machine {
    pub host: String,
    /// Empty where the kernel has none, and then a reboot looks like a restart.
    pub boot_id: String,
    /// 0 if /proc is missing, or shows another namespace than this process's.
    pub pid_namespace: u64,
}

impl Machine {
    pub fn this() -> Self {
        let own_proc = Process::myself().is_ok_and(|me| u32::try_from(me.pid) == Ok(std::process::id()));
        let namespace = fs::metadata("/proc/self/ns/pid").ok().filter(|_| own_proc);
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            boot_id: procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().to_owned(),
            pid_namespace: namespace.map_or(0, |namespace| namespace.ino()),
        }
    }

    /// Whether its processes can all end, and an agent start again, with no reboot.
    pub fn is_container(&self) -> bool {
        self.pid_namespace != INITIAL_PID_NAMESPACE
    }

    /// The same, without the pid namespace unless other users' processes are visible in it. One that
    /// cannot see a process must not conclude that it has ended.
    pub fn for_agent() -> Self {
        let mut machine = Self::this();
        if machine.boot_id.is_empty() || !sees_other_users().unwrap_or(false) {
            machine.pid_namespace = 0;
        }
        machine
    }
}

fn sees_other_users() -> ProcResult<bool> {
    let me = Process::myself()?;
    let (mounts, status) = (me.mountinfo()?, me.status()?);
    let Some(proc) = mounts.iter().rfind(|mount| mount.mount_point == Path::new("/proc")) else {
        return Ok(false);
    };
    let option = |name: &str| proc.super_options.get(name).and_then(Option::as_deref);
    let in_group = option("gid").and_then(|gid| gid.parse().ok()).is_some_and(|gid: u32| {
        status.fgid == gid || status.groups.iter().any(|&group| i64::from(group) == i64::from(gid))
    });
    let may_trace = CapabilitySet::from_bits_retain(status.capeff).contains(CapabilitySet::SYS_PTRACE);
    Ok(may_trace || shows_others(option("hidepid"), in_group))
}

/// What proc(5) says of each value of `hidepid`, for a process in its `gid` or not.
fn shows_others(hidepid: Option<&str>, in_group: bool) -> bool {
    match hidepid {
        None | Some("0" | "off") => true,
        Some("1" | "noaccess" | "2" | "invisible") => in_group,
        Some(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidepid_hides_processes_from_all_but_its_group() {
        assert!(shows_others(None, false) && shows_others(Some("off"), false));
        assert!(shows_others(Some("invisible"), true) && !shows_others(Some("invisible"), false));
        assert!(!shows_others(Some("1"), false) && !shows_others(Some("ptraceable"), true));
    }
}
