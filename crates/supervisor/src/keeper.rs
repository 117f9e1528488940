//! The keeper: the command's parent. It ends the tree at its deadline, when it is told to, or when the
//! wrapper dies, and in the last case it also releases the resources.

use std::{
    env,
    ffi::CStr,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::{Command, ExitStatus},
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl::set_name,
        signal::{SigSet, SigmaskHow, Signal},
        signalfd::SignalFd,
    },
    unistd::{self, dup2_stderr, getpgid, getpgrp},
};
use rustix::process::{self, Pid, getppid, kill_process, kill_process_group, setsid};

use crate::{
    ContainerError, Mark, Moment,
    grant::{Cause, Release},
    link::{Link, Order, Plan, Report},
    signals::{self, FORWARDED},
    sys,
    tree::{Tree, kill_time},
};

/// Unlike the wrapper's, so that `pkill -9 allot` leaves one process to clean up.
pub const NAME: &str = "(keeper)";
pub const SHORT_NAME: &CStr = c"keeper";

/// Between listings of the containers that outlive the command, each of which starts a program.
const CONTAINER_POLL: Duration = Duration::from_secs(1);

pub fn main() -> io::Result<()> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    set_name(SHORT_NAME)?;
    let socket = env::args().nth(1).and_then(|fd| sys::inherited(fd.parse().ok()?));
    let mut link = Link::new(socket.ok_or(io::ErrorKind::InvalidInput)?.into());
    let plan: Plan = link.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    link.stop_blocking()?;
    let _locks = plan.work.locks.and_then(sys::inherited);
    plan.work.mark.map(Mark::announce);
    let mut keeper = Keeper {
        tree: Tree::root_here(&plan.work)?,
        children: signals::reader([Signal::SIGCHLD])?,
        wrapper: Wrapper { link, pid: getppid(), group: getpgrp() },
        cancelled: plan.work.stop_leftovers,
        cut_off: None,
        plan,
    };
    let over = match keeper.start(mask) {
        Ok(()) => keeper.keep(),
        Err(error) => {
            let number = error.raw_os_error().unwrap_or(Errno::EINVAL as i32);
            keeper.wrapper.link.send(&Report::NotStarted(number));
            Ok(())
        }
    };
    keeper.finish(over)
}

struct Wrapper {
    link: Link,
    pid: Option<Pid>,
    /// 0 where the group's leader is outside this pid namespace, which `Pid` cannot hold.
    group: unistd::Pid,
}

impl Wrapper {
    fn tell(&self, status: ExitStatus) {
        self.link.send(&Report::Changed(status.into_raw()));
        // It stops when the command does, so it must go on when the command does.
        if status.stopped_signal().is_none() {
            self.wake();
        }
    }

    fn wake(&self) {
        if let Some(pid) = self.pid.filter(|_| getppid() == self.pid) {
            let _ = kill_process(pid, process::Signal::CONT);
        }
    }
}

struct Keeper {
    plan: Plan,
    wrapper: Wrapper,
    tree: Tree,
    children: SignalFd,
    cancelled: bool,
    cut_off: Option<Cause>,
}

impl Keeper {
    /// `mask` is the wrapper's. After an error there is no command.
    fn start(&mut self, mut mask: SigSet) -> io::Result<()> {
        let Plan { work, signals: changes, release, .. } = &self.plan;
        let mut command = Command::new(&work.program);
        command.args(&work.arguments);
        for (name, value) in &work.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        signals::named(&changes.blocked).for_each(|signal| mask.remove(signal));
        let birth = sys::Birth {
            takes_terminal: false,
            mask: Some(mask),
            ignored: signals::named(&changes.were_ignored).collect(),
            work_of: work.mark,
            // With no agent behind them, this is all that is left if all supervisors are killed.
            on_parent_death: (!release.as_ref().is_some_and(Release::is_held)).then_some(Signal::SIGTERM),
            confinement: work.confinement.clone(),
        };
        sys::prepare(&mut command, birth);

        // The group has had these, and the command was not yet in it.
        let pending = signals::reader(FORWARDED)?;
        let early: Vec<_> = std::iter::from_fn(|| signals::take(&pending).ok()?).collect();
        let pid = Pid::from_child(&command.spawn()?);
        self.tree.command = Some(pid);
        self.wrapper.link.send(&Report::Started(pid.as_raw_pid()));
        // The command runs, so it is kept even if one of these fails.
        let _ = setsid();
        let _ = sys::let_go_of_descriptors();
        let _ = File::options().write(true).open("/dev/null").map(dup2_stderr);
        early.into_iter().for_each(|(signal, _)| self.forward(signal as i32, false));
        Ok(())
    }

    /// Returns when the tree has ended.
    fn keep(&mut self) -> Result<(), ContainerError> {
        let mut next_listing = Moment::now();
        loop {
            let processes = self.tree.reap(|status| self.wrapper.tell(status));
            let by = self.plan.deadline.map(|deadline| deadline.at);
            if !processes && next_listing.has_passed() {
                if !self.tree.find_containers(|containers| containers.find(by))?.any() {
                    return Ok(());
                }
                next_listing = Moment::now() + CONTAINER_POLL;
            }
            let ordered = self.obey();
            let deadline = self.plan.deadline;
            let overdue = deadline.filter(|deadline| deadline.at.has_passed()).map(|deadline| deadline.cause);
            if let Some(cause) = overdue {
                self.wrapper.link.send(&Report::Overdue(cause));
            }
            self.cut_off = ordered.or(overdue);
            let abandoned =
                self.tree.status.is_some_and(|status| self.cancelled || status.signal().is_some());
            if self.cut_off.is_some() || abandoned {
                let (kill_at, wrapper) = (kill_time(deadline, self.plan.grace), &self.wrapper);
                let refused = |refusal| wrapper.link.send(&Report::Refused(refusal));
                return self.tree.end(kill_at, |status| wrapper.tell(status), refused);
            }
            let deadline = deadline.map(|deadline| deadline.at);
            self.wait(deadline.into_iter().chain((!processes).then_some(next_listing)).min());
        }
    }

    /// Carries out the orders that have come, and says why to stop the tree, if it is to be stopped.
    fn obey(&mut self) -> Option<Cause> {
        loop {
            match self.wrapper.link.receive() {
                Ok(None) => return None,
                Ok(Some(Order::Deadline(deadline))) => self.plan.deadline = deadline,
                Ok(Some(Order::Signal { number, to_group, cancels })) => {
                    self.cancelled |= cancels;
                    self.forward(number, to_group);
                }
                Ok(Some(Order::Stop(cause))) => return Some(cause),
                Ok(Some(Order::Dismissed)) | Err(_) => return Some(Cause::SupervisorDied),
            }
        }
    }

    fn forward(&self, number: i32, to_group: bool) {
        let (Some(command), Some(signal)) = (self.tree.command, process::Signal::from_named_raw(number))
        else {
            return;
        };
        let _ = match getpgid(Some(unistd::Pid::from_raw(command.as_raw_pid()))) {
            Ok(group) if to_group && group == self.wrapper.group => Ok(()),
            // It has made a group of its own, as `timeout` does, which without the wrapper would be the job's.
            Ok(group) if to_group && group.as_raw() == command.as_raw_pid() => {
                kill_process_group(command, signal)
            }
            _ => kill_process(command, signal),
        };
    }

    /// Until an order comes or a child changes, and not past `moment`.
    fn wait(&self, moment: Option<Moment>) {
        let rounded_up = |moment: Moment| moment.next_wait() + Duration::from_millis(1);
        let timeout = moment.and_then(|moment| PollTimeout::try_from(rounded_up(moment)).ok());
        let mut sources =
            [self.wrapper.link.as_fd(), self.children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        while poll(&mut sources, timeout.unwrap_or(PollTimeout::NONE)) == Err(Errno::EINTR) {}
        let _ = signals::take(&self.children);
    }

    /// Stays until the wrapper has released, to do it in its place if it dies.
    fn finish(mut self, over: Result<(), ContainerError>) -> io::Result<()> {
        self.wrapper.link.send(&Report::Over(over.clone(), self.cut_off));
        self.wrapper.wake();
        loop {
            match self.wrapper.link.receive() {
                Ok(Some(Order::Dismissed)) => return Ok(()),
                Ok(Some(_)) => {}
                Ok(None) => self.wait(None),
                Err(_) => break,
            }
        }
        let removed = self.plan.work.temporary.iter().try_for_each(fs::remove_file);
        if let (Some(release), Ok(())) = (self.plan.release, over) {
            // A signal to the whole group may end the command a moment before the wrapper.
            let with_wrapper =
                self.tree.status.and_then(|status| status.signal()).map(|_| Cause::SupervisorDied);
            release.send_over(self.plan.connection, self.cut_off.or(with_wrapper))?;
        }
        removed
    }
}
