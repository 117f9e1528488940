//! The processes under a subreaper, and the containers that go with them: reaping them, and ending them.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus, thread, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::{
    ContainerError, Containers, Mark, Moment, Work,
    confinement::Confinement,
    containers::Found,
    grant::Deadline,
    processes::{self, Process, descendants},
    sys::{Usage, wait_for_any},
};

/// Most trees end within a few of the first. They grow for one that does not, since each look may read all of /proc.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(2))
    .with_max_delay(Duration::from_millis(200))
    .without_max_times();
/// Outlasts a restart of a container engine.
const ENGINE_OUTAGE: Duration = Duration::from_secs(30);
/// For Podman's monitors, which are in the cgroup, to record that their containers were killed. It would list those for ever.
const MONITORS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Tree {
    /// Until it is reaped, so the id is never another process's.
    pub command: Option<Pid>,
    pub status: Option<ExitStatus>,
    pub usage: Usage,
    containers: Option<Containers>,
    mark: Option<Mark>,
    confinement: Option<Confinement>,
    /// Children from before the exec, such as the `tee` of a shell's `> >(tee log)`.
    pub strangers: Vec<Process>,
    /// When to stop asking an engine that does not answer.
    give_up: Option<Moment>,
}

impl Tree {
    /// From here on, an orphaned descendant becomes this process's child.
    pub fn root_here(work: &Work) -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let strangers = if waitid(WaitId::All, peek).is_ok() { descendants(&[]) } else { Vec::new() };
        let (containers, mark, confinement) = (work.containers.clone(), work.mark, work.confinement.clone());
        Ok(Self { containers, mark, confinement, strangers, ..Self::default() })
    }

    /// For a subreaper that has no other children.
    pub fn of_command(command: Option<Pid>, confinement: Option<Confinement>) -> Self {
        Self { command, confinement, ..Self::default() }
    }

    /// Tells `changed` of each change of the command, and says whether any process is left.
    pub fn reap(&mut self, mut changed: impl FnMut(ExitStatus)) -> bool {
        loop {
            match wait_for_any(&mut self.usage) {
                Ok(Some((pid, status))) if Pid::from_raw(pid) == self.command => {
                    if has_ended(status) {
                        (self.command, self.status) = (None, Some(status));
                    }
                    changed(status);
                }
                Ok(Some(_)) => {}
                Ok(None) => return self.strangers.is_empty() || !descendants(&self.strangers).is_empty(),
                Err(_) => return false,
            }
        }
    }

    /// The containers that may be running, by `look`. An engine that stays silent is an error.
    pub fn find_containers(
        &mut self,
        look: impl FnOnce(&Containers) -> Result<Found, ContainerError>,
    ) -> Result<Found, ContainerError> {
        match self.containers.as_ref().map_or(Ok(Found::Nothing), look) {
            Ok(found) => {
                self.give_up = None;
                Ok(found)
            }
            Err(error) if self.give_up.is_some_and(Moment::has_passed) => Err(error),
            Err(_) => {
                self.give_up.get_or_insert(Moment::now() + ENGINE_OUTAGE);
                Ok(Found::Running)
            }
        }
    }

    /// SIGTERM to all, and SIGKILL from `kill_at` on. It blocks until no process is left, however long
    /// that takes: one that cannot be killed still uses the resources. `refused` hears of the first such.
    pub fn end(
        &mut self,
        kill_at: Moment,
        mut changed: impl FnMut(ExitStatus),
        refused: impl FnOnce(String),
    ) -> Result<(), ContainerError> {
        let (mut refused, mark) = (Some(refused), self.mark);
        let mut note = |refusal: Option<String>| {
            if let Some(refusal) = refusal
                && let Some(refused) = refused.take()
            {
                mark.into_iter().for_each(Mark::ask_for_help);
                refused(refusal);
            }
        };
        note(processes::terminate(&descendants(&self.strangers)));
        let found = self.find_containers(|containers| containers.signal("TERM", Some(kill_at)));
        note(found.ok().and_then(Found::refusal));
        let mut pauses = PAUSES.build();
        let (mut kill_at, mut spares_monitors) =
            (kill_at, self.containers.is_some() && self.confinement.is_some());
        loop {
            if kill_at.has_passed() && std::mem::take(&mut spares_monitors) {
                _ = self.find_containers(|containers| containers.signal("KILL", None));
                kill_at = Moment::now() + MONITORS;
            }
            let (processes, late) = (self.reap(&mut changed), kill_at.has_passed());
            let found = if late {
                // The agent reaches what runs as another user, or forks faster than it is found.
                let is_killed = processes && self.confinement.as_ref().is_some_and(Confinement::kill);
                note(processes::kill(&descendants(&self.strangers), kill_at).filter(|_| !is_killed));
                self.find_containers(|containers| containers.signal("KILL", None))
            } else if processes {
                Ok(Found::Running)
            } else {
                self.find_containers(|containers| containers.find(Some(kill_at)))
            };
            if !processes && !found.as_ref().is_ok_and(Found::any) {
                return found.map(drop);
            }
            note(found.ok().and_then(Found::refusal));
            let pause = pauses.next().unwrap_or_default();
            thread::sleep(if late { pause } else { pause.min(kill_at.next_wait()) });
            if !late && kill_at.has_passed() {
                pauses = PAUSES.build();
            }
        }
    }
}

/// As opposed to stopped or continued.
pub fn has_ended(status: ExitStatus) -> bool {
    status.code().is_some() || status.signal().is_some()
}

/// When to send SIGKILL, for a stop that begins now. A late start, as after a suspend, gains no time.
pub fn kill_time(deadline: Option<Deadline>, grace: Duration) -> Moment {
    let now = Moment::now();
    deadline.map_or(now, |deadline| deadline.at.min(now)) + grace
}
