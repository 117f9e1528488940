//! An evaluator's process group, which does not outlive the agent.
//!
//! Beside the evaluator, the group holds a guard: a shell that waits for a pipe from the agent to close, as
//! it does however the agent ends, and then ends the group. While the guard is not reaped, the group's id
//! cannot pass to other processes.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::Mapping;
use crate::confine::{Confinement, EvaluatorCgroup};

/// From SIGTERM to SIGKILL. A container runtime's client needs the first, to pass it on to its container.
const GRACE: Duration = Duration::from_secs(1);
const GUARD: &str = "trap '' HUP INT TERM; read -r line; kill -s TERM 0; sleep 1; kill -s KILL 0";
/// Holds an evaluator back until it is in its cgroup.
const GATE: &str = r#"read -r line && exec "$0" "$@""#;

/// All that an evaluator gets of the agent's environment: what finds programs, and a container engine.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "LC_ALL",
    "TZ",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "DOCKER_CONTEXT",
    "DOCKER_HOST",
    "DOCKER_TLS_VERIFY",
    "CONTAINER_CONNECTION",
    "CONTAINER_HOST",
    "CONTAINERS_CONF",
    "CONTAINERS_STORAGE_CONF",
];

/// Dropping it leaves the ending to the guard.
pub struct Group {
    /// With its three streams piped.
    pub leader: Child,
    guard: Child,
    id: Pid,
    _cgroup: Option<EvaluatorCgroup>,
}

impl Group {
    pub async fn start(
        mapping: &Mapping,
        scratch: &Path,
        confinement: Option<&Arc<Confinement>>,
    ) -> io::Result<Self> {
        let mut leader = command(confinement.map_or(&mapping.program, |_| Path::new("/bin/sh")));
        if confinement.is_some() {
            leader.args(["-c", GATE]).arg(&mapping.program);
        }
        leader.args(&mapping.arguments).current_dir(scratch).env("TMPDIR", scratch).process_group(0);
        let mut leader = leader.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let id =
            leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).ok_or(io::ErrorKind::NotFound)?;

        let mut guard = command(Path::new("/bin/sh"));
        guard.args(["-c", GUARD]).current_dir("/").process_group(id.as_raw_pid());
        let guard = guard.stdout(Stdio::null()).stderr(Stdio::null()).spawn().map_err(|error| {
            let _ = kill_process_group(id, Signal::KILL);
            io::Error::other(format!("its guard, /bin/sh: {error}"))
        })?;
        let mut cgroup = None;
        if let Some((confinement, stdin)) = confinement.zip(leader.stdin.as_mut()) {
            cgroup = Some(confinement.confine_evaluator(id.as_raw_pid()).await.map_err(io::Error::other)?);
            stdin.write_all(b"\n").await?;
        }
        Ok(Self { leader, guard, id, _cgroup: cgroup })
    }

    /// Also what a leader that has exited left behind.
    pub async fn end(mut self) {
        // These fail only if nothing is left to signal, or to wait for.
        let _ = kill_process_group(self.id, Signal::TERM);
        let _ = timeout(GRACE, self.leader.wait()).await;
        let _ = kill_process_group(self.id, Signal::KILL);
        // A process that is stuck in the kernel must not hold up the verdict.
        let _ = timeout(GRACE, async { (self.leader.kill().await, self.guard.wait().await) }).await;
    }
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command.stdin(Stdio::piped());
    command
}
