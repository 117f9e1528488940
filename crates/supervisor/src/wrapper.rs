//! The wrapper: the process that stands for the command to its caller, and for the holder to the broker.

use std::{
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    pin::pin,
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use nix::sys::signal::Signal::{self, SIGCHLD, SIGCONT, SIGTSTP};
use rustix::{
    io::{Errno, FdFlags, fcntl_setfd},
    process::{self, Pid, kill_process},
};
use tokio::{io::unix::AsyncFd, sync::mpsc, task::spawn_blocking};

use crate::{
    Connection, ContainerError, Error, Exit, Grant, Machine, Moment, Process, Warning, Work,
    grant::{Cause, News},
    keeper,
    link::{Link, Order, Plan, Report, THIS_PROGRAM},
    part, processes,
    signals::{Signals, suffer},
    sys,
    tree::{Tree, has_ended, kill_time},
    witness::Witness,
};

/// After this long, someone wonders why the run has not ended.
const LINGERING: Duration = Duration::from_secs(2);

/// Of the processes that a command has left running.
const MOST_NAMED: usize = 3;

/// Every command that runs in an allocation has its id there.
pub const ALLOCATION_VARIABLE: &str = "ALLOT_ALLOCATION";

pub struct Wrapper {
    signals: Signals,
    connection: Connection,
    /// Prints a line for the user, which may hold any text.
    warn: fn(&str),
}

impl Wrapper {
    /// Takes over this process's signals. Call it on a runtime that has started no thread.
    pub fn new(machine: &Machine, connection: Connection, warn: fn(&str)) -> Result<Self, Error> {
        if machine.pid_namespace == 0 {
            return Err(Error::NoProc);
        }
        Ok(Self { signals: Signals::take_over()?, connection, warn })
    }

    /// Awaits `work` while there is no command, unless a signal comes that would end this process.
    pub async fn unless_signalled<T>(&self, work: impl Future<Output = T>) -> Result<T, Exit> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                (signal, _) = self.signals.next() => match signal {
                    SIGTSTP => suffer(SIGTSTP),
                    _ if self.signals.is_fatal(signal) => return Err(Exit::by(signal)),
                    _ => {}
                },
                done = &mut work => return Ok(done),
            }
        }
    }

    /// Releases a grant that this process owns, and in which nothing runs. A signal cuts the wait short.
    pub async fn release(&self, grant: &Grant) {
        self.finish(grant, grant.refused).await;
    }

    async fn finish(&self, grant: &Grant, cause: Option<Cause>) {
        let Some(release) = grant.release() else { return };
        let mut sending = pin!(release.send(&grant.client, cause));
        let sent = match self.unless_signalled(&mut sending).await {
            Ok(sent) => sent,
            // It may be the very signal that ended the command, so a broker that is up still gets its moment.
            Err(_) => tokio::time::timeout(LINGERING / 2, sending).await.unwrap_or(Err("interrupted".into())),
        };
        if let Err(cause) = sent {
            (self.warn)(&release.failure_message(&cause));
        }
    }

    /// Runs `work` until its whole tree has ended, and then releases, also after an error.
    pub async fn run(&self, work: Work, grant: Grant) -> Result<Exit, Error> {
        let (program, confinement) = (work.program.to_string_lossy().into_owned(), work.confinement.clone());
        let (mut run, tree) = match Run::start(self, work, grant.clone()) {
            Ok(started) => started,
            Err(error) => {
                self.release(&grant).await;
                return Err(error.into());
            }
        };
        let (sender, news) = mpsc::unbounded_channel();
        let over = tokio::select! {
            biased;
            over = run.see_through(tree, news) => over,
            never = grant.clone().follow(sender) => match never {},
        };
        // If the agent is not there, it finds the cgroup empty when it is back.
        if let Some(confinement) = confinement
            && let Ok(Some(words)) = self.unless_signalled(confinement.close(grant.is_owned())).await
        {
            (self.warn)(&format!("{} was killed, {words}", grant.allocation().id));
            run.cut_off = Some(Cause::OutOfMemory);
        }
        match (over, grant.release()) {
            (Ok(()), _) => self.finish(&grant, run.cut_off).await,
            (Err(error), Some(release)) => (self.warn)(&release.failure_message(&error.to_string())),
            (Err(error), None) => (self.warn)(&format!("containers may be left: {error}")),
        }
        run.link.send(&Order::Dismissed);
        // It fails if the keeper died and has been reaped with the tree.
        let _ = run.keeper.wait();
        match (run.status, run.not_started) {
            (Some(status), _) => Ok(Exit::of(status, run.cut_off.is_some())),
            (None, Some(cause)) if Errno::from_io_error(&cause) == Some(Errno::NOLINK) => {
                Err(Error::NotConfined)
            }
            (None, Some(cause)) => Err(Error::NotStarted { program, cause }),
            (None, None) => Err(Error::KeeperDied),
        }
    }
}

struct Run<'a> {
    wrapper: &'a Wrapper,
    grant: Grant,
    keeper: Child,
    link: Link,
    reported: AsyncFd<OwnedFd>,
    witness: Option<Witness>,
    command: Option<Pid>,
    status: Option<ExitStatus>,
    not_started: Option<io::Error>,
    /// Whether a SIGTSTP has come since the last SIGCONT.
    suspending: bool,
    stop_leftovers: bool,
    /// Why the keeper was told to stop the work, which may have ended by itself before that.
    stopping: Option<Cause>,
    /// Why it did stop it.
    cut_off: Option<Cause>,
    /// When to say why this process is still here.
    explain_at: Option<Moment>,
    warning: Option<Warning>,
    /// The end of the walltime of which the command has been warned.
    warned_of: Option<Moment>,
    /// For a command that has been warned of its preemption: when to stop it.
    preempted_at: Option<Moment>,
}

impl<'a> Run<'a> {
    /// The keeper starts nothing before it has the plan, and exits if this fails before that.
    fn start(wrapper: &'a Wrapper, work: Work, grant: Grant) -> io::Result<(Self, Tree)> {
        let tree = Tree::root_here(&work)?;
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut command = Command::new(THIS_PROGRAM);
        command.arg0(keeper::NAME).arg(theirs.as_raw_fd().to_string());
        command.args(part::keeper_arguments(&work));
        sys::prepare(&mut command, sys::Birth::default());
        let keeper = command.spawn()?;
        drop(theirs);
        sys::let_go_of_descriptors()?;
        let witness = Some(Witness::start(&keeper, &work, grant.grace())?);
        let (stop_leftovers, warning) = (work.stop_leftovers, work.warning);
        let link = Link::new(ours);
        let reported = sys::readiness(&link)?;
        let (signals, release) = (wrapper.signals.changes.clone(), grant.release());
        let (deadline, grace, connection) = (grant.deadline(), grant.grace(), wrapper.connection.clone());
        link.send(&Plan { work, signals, deadline, grace, release, connection });
        link.stop_blocking().expect("an open socket can be made non-blocking");
        let run = Self {
            wrapper,
            grant,
            keeper,
            link,
            reported,
            witness,
            command: None,
            status: None,
            not_started: None,
            suspending: false,
            stop_leftovers,
            stopping: None,
            cut_off: None,
            explain_at: None,
            warning,
            warned_of: None,
            preempted_at: None,
        };
        Ok((run, tree))
    }

    async fn see_through(
        &mut self,
        tree: Tree,
        mut news: mpsc::UnboundedReceiver<News>,
    ) -> Result<(), ContainerError> {
        loop {
            let unwarned = self
                .grant
                .walltime_over()
                .filter(|&end| Some(end) != self.warned_of && self.stopping.is_none());
            let warn_at = self.warning.zip(unwarned).map(|(warning, end)| end - warning.ahead);
            tokio::select! {
                biased;
                (signal, sender) = self.wrapper.signals.next() => self.pass_on(signal, sender),
                report = receive(&mut self.link, &self.reported) => match report {
                    Ok(Report::Started(pid)) => self.command = Pid::from_raw(pid),
                    Ok(Report::NotStarted(number)) => self.not_started = Some(io::Error::from_raw_os_error(number)),
                    Ok(Report::Changed(status)) => self.mirror(ExitStatus::from_raw(status)),
                    Ok(Report::Overdue(cause)) => self.stop(cause, cause.words()),
                    Ok(Report::Refused(refusal)) => (self.wrapper.warn)(&with_remedy(&refusal)),
                    Ok(Report::Over(over, cut_off)) => {
                        (self.witness, self.cut_off) = (None, self.cut_off.or(cut_off));
                        return over;
                    }
                    Err(_) => return self.take_over(tree).await,
                },
                Some(news) = news.recv() => self.heed(news),
                () = arrival(warn_at) => {
                    self.warned_of = unwarned;
                    self.send_warning();
                }
                () = arrival(self.preempted_at) => {
                    self.preempted_at = None;
                    self.stop(Cause::Revoked, Cause::Revoked.words());
                }
                () = arrival(self.explain_at) => {
                    self.explain_at = None;
                    self.explain();
                }
            }
        }
    }

    fn explain(&self) {
        let left = processes::with_descendants(Process::with_id(self.keeper.id()).as_slice());
        let named: Vec<_> = left.iter().skip(1).take(MOST_NAMED).filter_map(|it| it.describe()).collect();
        let what = match left.len().saturating_sub(1) {
            0 => "its containers".to_owned(),
            1 => format!("process {}", named.concat()),
            2..=MOST_NAMED => format!("processes {}", named.join(", ")),
            all => format!("processes {} and {} more", named.join(", "), all - MOST_NAMED),
        };
        (self.wrapper.warn)(&format!(
            "the command has ended; waiting for what it left running: {what}. Ctrl-C stops that, and \
             --stop-leftovers would have"
        ));
    }

    fn pass_on(&mut self, signal: Signal, sender: u32) {
        if signal == SIGCHLD {
            // A stopped keeper would enforce no deadline.
            let _ = kill_process(Pid::from_child(&self.keeper), process::Signal::CONT);
            return;
        }
        let to_group = self.witness.as_mut().and_then(|witness| witness.heard(signal).ok());
        if to_group.is_none() {
            self.witness = None;
        }
        self.suspending = signal == SIGTSTP || (self.suspending && signal != SIGCONT);
        if signal == SIGCONT && sender == self.keeper.id() {
            return;
        }
        let (number, to_group) = (signal as i32, to_group == Some(true));
        let cancels = self.wrapper.signals.cancels(signal);
        self.stop_leftovers |= cancels;
        self.link.send(&Order::Signal { number, to_group, cancels });
        if signal == SIGTSTP && (self.status.is_some() || self.command_is_stopped()) {
            suffer(SIGTSTP);
        }
    }

    /// The shell sees only this process, so it stops when job control has stopped the command: not
    /// before an editor has restored the terminal, and not at all for a command that ignores Ctrl-Z.
    fn mirror(&mut self, status: ExitStatus) {
        if has_ended(status) {
            (self.command, self.status) = (None, Some(status));
            self.explain_at = (self.stopping.is_none() && !self.stop_leftovers && status.code().is_some())
                .then(|| Moment::now() + LINGERING);
        } else if status.stopped_signal().is_some_and(|signal| self.suspending || signal == SIGTSTP as i32)
            && self.command_is_stopped()
        {
            suffer(SIGTSTP);
        }
    }

    /// A report may be stale by the time that it is read.
    fn command_is_stopped(&self) -> bool {
        let stat = |pid: Pid| procfs::process::Process::new(pid.as_raw_pid())?.stat();
        self.command.is_some_and(|pid| stat(pid).is_ok_and(|stat| stat.state == 'T'))
    }

    fn heed(&mut self, news: News) {
        match news {
            News::Renewed(lease) => {
                self.grant.lease = lease;
                self.link.send(&Order::Deadline(self.grant.deadline()));
            }
            News::Extended(walltime_ends) => {
                self.grant.walltime_ends = walltime_ends;
                self.link.send(&Order::Deadline(self.grant.deadline()));
            }
            // Both the watch and a renewal tell of it.
            News::Stop(Cause::Revoked, _) if self.preempted_at.is_some() => {}
            News::Stop(Cause::Revoked, words) if self.warns_of_preemption() => {
                let ahead = self.warning.map(|it| it.ahead).unwrap_or_default();
                self.send_warning();
                // The keeper stops it sooner if its lease runs out, which can no longer be renewed.
                self.preempted_at = Some(Moment::now() + ahead);
                (self.stopping, self.cut_off) = (Some(Cause::Revoked), Some(Cause::Revoked));
                let (id, seconds) = (&self.grant.allocation().id, ahead.as_secs_f64());
                (self.wrapper.warn)(&format!(
                    "warning the command in {id}, and stopping it within {seconds} s: {words}"
                ));
            }
            News::Stop(cause, words) => self.stop(cause, &words),
            News::Alert(alert) => (self.wrapper.warn)(&format!("{}: {alert}", self.grant.allocation().id)),
        }
    }

    fn warns_of_preemption(&self) -> bool {
        let allocation = self.grant.allocation();
        self.warning.is_some() && self.stopping.is_none() && (allocation.preemptible || allocation.borrowed)
    }

    fn send_warning(&self) {
        self.warning.iter().for_each(|it| {
            self.link.send(&Order::Signal { number: it.signal, to_group: false, cancels: false })
        });
    }

    /// The order goes first, because printing can block.
    fn stop(&mut self, cause: Cause, words: &str) {
        self.link.send(&Order::Stop(cause));
        self.explain_at = None;
        if self.stopping.is_none() {
            self.stopping = Some(cause);
            (self.wrapper.warn)(&format!("stopping the command in {}: {words}", self.grant.allocation().id));
        }
    }

    /// The keeper is dead, and its children are this process's.
    async fn take_over(&mut self, mut tree: Tree) -> Result<(), ContainerError> {
        tree.strangers.extend(self.witness.as_ref().and_then(Witness::process));
        tree.command = self.command;
        let kill_at = kill_time(self.grant.deadline(), self.grant.grace());
        let (was_running, warn) = (tree.reap(drop), self.wrapper.warn);
        let refused = move |refusal: String| warn(&with_remedy(&refusal));
        let ending = spawn_blocking(move || (tree.end(kill_at, drop, refused), tree.status));
        self.stop(Cause::SupervisorDied, Cause::SupervisorDied.words());
        let (over, status) = ending.await.expect("ending a tree does not panic");
        self.cut_off = self.stopping.filter(|_| was_running || self.status.is_none());
        (self.status, self.witness) = (self.status.or(status), None);
        over
    }
}

async fn arrival(moment: Option<Moment>) {
    match moment {
        Some(moment) => moment.arrival().await,
        None => std::future::pending().await,
    }
}

fn with_remedy(refusal: &str) -> String {
    format!("{refusal}; waiting for it to end. The node's agent stops it if it can, or else stop it as root")
}

/// It is cancel safe.
async fn receive(link: &mut Link, reported: &AsyncFd<OwnedFd>) -> io::Result<Report> {
    loop {
        let mut ready = reported.readable().await?;
        match link.receive()? {
            Some(report) => return Ok(report),
            None => ready.clear_ready(),
        }
    }
}
