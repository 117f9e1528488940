//! Finds the cgroup that is delegated to the agent, and moves processes into it. Nothing outside it is ever written.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};

use super::ConfineOptions;
use super::cgroup::{Cgroup, MOUNT};

/// For the processes that were in the delegated cgroup: one that hands controllers down may hold none.
const OWN: &str = "own";
const CONTROLLERS: [&str; 5] = ["memory", "cpu", "pids", "cpuset", "io"];

#[derive(Debug)]
pub struct Delegation {
    pub root: Cgroup,
    pub controllers: Vec<&'static str>,
    /// It may move any user's processes. Otherwise systemd moves its own user's for it.
    pub is_privileged: bool,
    /// Whether its unit was started for this agent, and is to end with it.
    is_ours: bool,
    _lock: File,
}

impl Delegation {
    /// `tag` is the same at each start of this node's agent. An error says what is missing.
    pub fn claim(options: &ConfineOptions, tag: &str) -> anyhow::Result<Self> {
        let is_v2 = statfs(MOUNT).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC);
        ensure!(is_v2, "{MOUNT} is not cgroup v2; boot with systemd.unified_cgroup_hierarchy=1");
        let (root, is_ours) = match (&options.cgroup, options.asks_systemd) {
            (Some(dir), _) => (Cgroup(std::fs::canonicalize(dir).with_context(|| no_cgroup(dir))?), false),
            (None, false) => (own_unit().context(NOT_DELEGATED)?, false),
            (None, true) => {
                own_unit().map_or_else(|| start_unit(tag).map(|it| (it, true)), |it| Ok((it, false)))?
            }
        };
        ensure!(root.0.join("cgroup.type").exists(), no_cgroup(&root.0));
        ensure!(root.0.join("cgroup.kill").exists(), "it takes Linux 5.14 or later");
        let lock = File::open(&root.0)?;
        ensure!(
            lock.try_lock().is_ok(),
            "another agent has {}; give each its own --cgroup",
            root.0.display()
        );

        let own = root.child(OWN);
        own.create().context("the cgroup is not this agent's to write")?;
        root.read("cgroup.procs")?.lines().try_for_each(|pid| own.write("cgroup.procs", pid))?;
        let enable = |name: &&str| root.write("cgroup.subtree_control", &format!("+{name}")).is_ok();
        let controllers: Vec<_> = CONTROLLERS.into_iter().filter(enable).collect();
        ensure!(controllers.contains(&"memory"), "{} lacks the memory controller", root.0.display());
        let is_privileged =
            geteuid().is_root() || capabilities(None)?.effective.contains(CapabilitySet::DAC_OVERRIDE);
        Ok(Self { root, controllers, is_privileged, is_ours, _lock: lock })
    }

    /// The kernel also asks for the right to write the cgroup above both places, which for a login session is root's.
    pub fn attach(&self, pid: i32, to: &Cgroup) -> anyhow::Result<()> {
        match to.write("cgroup.procs", &pid.to_string()) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !self.is_privileged => {}
            written => return Ok(written?),
        }
        let unit =
            to.0.ancestors().filter(|it| unit_name(it).is_some()).last().context("it is in no unit")?;
        let (name, beneath) =
            (unit_name(unit).unwrap_or_default(), format!("/{}", to.0.strip_prefix(unit)?.display()));
        let method = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager AttachProcessesToUnit";
        let mut call = Command::new("busctl");
        output(call.arg("call").args(method.split(' ')).args(["ssau", name, &beneath, "1", &pid.to_string()]))
            .map(drop)
    }

    /// For an agent that stops and leaves no work.
    pub fn give_up(&self) {
        if self.is_ours {
            self.root.kill();
        }
    }
}

const NOT_DELEGATED: &str = "the agent has no delegated cgroup; run it as allot-agent.service or in a unit with Delegate=yes, or name one with --cgroup";

fn no_cgroup(dir: &Path) -> String {
    format!(
        "{} is no delegated cgroup; start the unit that has it, such as allot-work.service",
        dir.display()
    )
}

fn unit_name(dir: &Path) -> Option<&str> {
    dir.file_name()?.to_str().filter(|name| name.ends_with(".service") || name.ends_with(".scope"))
}

/// That of the unit in which this process runs, if it has `Delegate=yes`. With `DelegateSubgroup=`, it is one level up.
fn own_unit() -> Option<Cgroup> {
    let own = Cgroup::of_process(std::process::id().cast_signed()).ok()?;
    let (unit, name) = own.0.ancestors().take(2).find_map(|dir| Some((dir, unit_name(dir)?)))?;
    let is_a_users = unit.ancestors().skip(1).any(|dir| unit_name(dir).is_some());
    (property(is_a_users, name, "Delegate").ok()? == "yes").then(|| Cgroup(unit.to_owned()))
}

/// A unit beside the agent, which stays in its login session: moving out would let systemd end it at logout.
fn start_unit(tag: &str) -> anyhow::Result<Cgroup> {
    let (name, is_a_users) = (format!("allot-work-{tag}.service"), !geteuid().is_root());
    let mut start = systemd("systemd-run", is_a_users);
    start.args(["--quiet", "--collect", "--unit", &name, "--description", "Work that Allotment confines"]);
    let properties = "Type=exec Delegate=yes OOMPolicy=continue TasksMax=infinity MemoryLow=infinity";
    let of_system = ["Slice=-.slice", "CPUWeight=300"].into_iter().filter(|_| !is_a_users);
    start.args(properties.split(' ').chain(of_system).map(|it| format!("--property={it}")));
    // It fails if the unit is still there, with the work of an earlier agent.
    let started = output(start.args(["sleep", "infinity"]));
    match (property(is_a_users, &name, "ControlGroup"), started) {
        (Ok(path), _) if !path.is_empty() => Ok(Cgroup::at(&path)),
        (_, Err(error)) | (Err(error), _) => Err(error.context("systemd gives it no cgroup")),
        _ => bail!("systemd gives it no cgroup"),
    }
}

fn property(is_a_users: bool, unit: &str, name: &str) -> anyhow::Result<String> {
    output(systemd("systemctl", is_a_users).args(["show", "--value", "--property", name, "--", unit]))
}

fn systemd(program: &str, is_a_users: bool) -> Command {
    let mut command = Command::new(program);
    command.args(is_a_users.then_some("--user"));
    command
}

fn output(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned())
}
