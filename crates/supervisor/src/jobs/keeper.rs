//! The keeper's main loop: starts what it is told to, stops it when it must, and says how it ended.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write, pipe};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allotment_proto::pb::{self, JobState, Stop};
use anyhow::{Context, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use prost::Message;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::{SIGCHLD, SIGTERM};

use super::log::{self, Log};
use super::step::{News, Step};
use super::user::{self, User};
use super::{Note, Start, ending, framed, launch, receive, write_ending};
use crate::confinement::{Confinement, Opened};
use crate::sys::{self, Birth};
use crate::tree::Tree;
use crate::{Mark, Moment};

/// For the agent that has started it to call.
const FIRST_CALL: Duration = Duration::from_secs(30);
/// Between looks at the clock while there is no deadline.
const QUIET: Duration = Duration::from_secs(60);

/// Why a command is stopped: the state in which it ends, and the reason.
type Cause = (JobState, &'static str);

struct Keeper {
    listener: UnixListener,
    agent: Option<UnixStream>,
    /// Signals and the step's threads write to the second.
    wakeups: (UnixStream, Arc<UnixStream>),
    is_terminated: Arc<AtomicBool>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
    next: Option<Box<Start>>,
    /// The most memory that this process is known to have had.
    own_peak_bytes: i64,
    run: Run,
}

/// What lasts as long as one command.
#[derive(Default)]
struct Run {
    /// Until its ending is in the file.
    is_live: bool,
    deadlines: pb::order::Deadlines,
    tree: Tree,
    step: Option<Step>,
    /// A thread is started for one only when it has something to copy.
    quiet_pipes: Vec<(PipeReader, Option<File>)>,
    copiers: Vec<JoinHandle<io::Result<()>>>,
    log: Option<Arc<Mutex<Log>>>,
    /// The user's file that gets its standard error.
    error_file: Option<File>,
    is_warned: bool,
    /// When work that is preempted is to be stopped.
    preempted: Option<Moment>,
    /// It is a step of a job that has a command. At a preemption it is only warned, and ends with that.
    follows_command: bool,
    /// Why the step's client wants it no more.
    unwanted: Option<&'static str>,
    is_closed: bool,
    /// The ending of a step whose client has yet to fetch the last of its output.
    undelivered: Option<pb::Ending>,
    is_delivered: bool,
}

pub(crate) fn main() -> io::Result<()> {
    let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    sys::let_go_of_descriptors()?;
    user::forget_agent();
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [name, mark, logs, rest @ ..] = &arguments[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    // It fails under a hard limit. The work is then found only while its keeper lives, or by its cgroup.
    _ = mark.to_str().and_then(|mark| mark.parse().ok()).map(|mark| Mark(mark).become_work());
    let user = User::assume(&name.to_string_lossy(), Path::new(logs), !rest.is_empty());
    nix::sys::prctl::set_name(c"allot-job")?;
    nix::sys::prctl::set_child_subreaper(true)?;

    let ((wakeups, waker), is_terminated) = (UnixStream::pair()?, Arc::<AtomicBool>::default());
    signal_hook::flag::register(SIGTERM, is_terminated.clone())?;
    for signal in [SIGCHLD, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
    }
    let (wakeups, news) = ((wakeups, Arc::new(waker)), mpsc::channel());
    let mut keeper = Keeper {
        listener,
        agent: None,
        wakeups,
        is_terminated,
        news,
        next: None,
        own_peak_bytes: 0,
        run: Run::default(),
    };
    keeper.wait(FIRST_CALL);
    while let Some(start) = keeper.next_start() {
        let ending = keeper.keep(&user, &start);
        write_ending(&file, &ending)?;
        keeper.run.is_live = false;
        if keeper.agent.as_mut().is_none_or(|agent| agent.write_all(&framed(&ending)).is_err()) {
            keeper.agent = None;
            file.sync_data()?;
        }
        if let Some(step) = &mut keeper.run.step {
            keeper.run.undelivered = Some(ending.clone());
            step.finish(ending)?;
            while !keeper.run.is_delivered && !keeper.is_terminated.load(Relaxed) {
                keeper.wait(QUIET);
            }
            break;
        }
        // It must not keep a file system from being unmounted.
        std::env::set_current_dir("/")?;
    }
    Ok(())
}

impl Keeper {
    /// `None` once the agent has let go of it.
    fn next_start(&mut self) -> Option<Box<Start>> {
        while self.next.is_none() && self.agent.is_some() && !self.is_terminated.load(Relaxed) {
            self.wait(QUIET);
        }
        self.next.take()
    }

    /// Sleeps until anything happens, and sees to it.
    fn wait(&mut self, timeout: Duration) {
        let fixed = [self.wakeups.0.as_fd(), self.listener.as_fd()].into_iter();
        let all = fixed
            .chain(self.run.quiet_pipes.iter().map(|it| it.0.as_fd()))
            .chain(self.agent.iter().map(AsFd::as_fd));
        let mut polled: Vec<_> = all.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        _ = poll(
            &mut polled,
            PollTimeout::try_from(timeout + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX),
        );
        let events: Vec<_> = polled.iter().map(|it| it.revents().unwrap_or(PollFlags::empty())).collect();
        let (pipes, agent) = events[2..].split_at(self.run.quiet_pipes.len());
        for (at, events) in pipes.iter().enumerate().rev().filter(|(_, events)| !events.is_empty()) {
            let pipe = self.run.quiet_pipes.remove(at);
            if events.contains(PollFlags::POLLIN) {
                self.run.copy(pipe);
            }
        }
        if !events[0].is_empty() {
            _ = self.wakeups.0.read(&mut [0; 64]);
            self.news.1.try_iter().for_each(|news| self.run.hear(news));
        }
        // All that one agent has said comes before the next one's call.
        if agent.first().is_some_and(|events| !events.is_empty()) {
            match self.agent.as_mut().map(receive) {
                Some(Ok(note)) => self.heed(note),
                _ => self.agent = None,
            }
        } else if !events[1].is_empty()
            && let Ok((mut socket, _)) = self.listener.accept()
        {
            match receive(&mut socket) {
                Ok(note) if note.is_relay => _ = self.run.step.as_ref().map(|step| step.relays.send(socket)),
                // It keeps a step's socket for as long as this connection lasts.
                Ok(_) if let Some(ending) = &self.run.undelivered => {
                    self.agent = socket.write_all(&framed(ending)).is_ok().then_some(socket);
                }
                // A later agent has nothing to hear from a keeper that is done, and reads its file.
                Ok(note) if note.start.is_some() || self.run.is_live => {
                    self.agent = Some(socket);
                    self.heed(note);
                }
                _ => {}
            }
        }
    }

    fn heed(&mut self, note: Note) {
        if note.start.is_some() {
            (self.next, self.run) = (note.start, Run { is_live: true, ..Run::default() });
        }
        self.run.deadlines = note.deadlines.unwrap_or(self.run.deadlines);
        self.run.signal(note.signal, note.spares_children);
    }

    fn keep(&mut self, user: &anyhow::Result<User>, start: &Start) -> pb::Ending {
        let began = Instant::now();
        let cgroup: Option<(Confinement, Opened)> = serde_json::from_slice(&start.cgroup).ok();
        let outcome = self.start_and_wait(user, start, cgroup.as_ref());
        self.run.tree.command = None;
        let (status, usage) = (self.run.tree.status, self.run.tree.usage);
        let mut ending = match outcome {
            Err(error) => ending(JobState::Failed, &format!("{error:#}")),
            Ok(Some((state, reason))) => ending(state, reason),
            Ok(None) if status.is_none_or(|it| it.success()) => ending(JobState::Succeeded, ""),
            Ok(None) => ending(JobState::Failed, ""),
        };
        let mut peak = None;
        if let Some((confinement, _)) = &cgroup {
            let peak_file = std::fs::read_to_string(confinement.leaf.join("memory.peak"));
            peak = peak_file.ok().and_then(|text| text.trim().parse().ok());
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            if let Some(words) =
                runtime.ok().and_then(|it| it.block_on(confinement.close(start.step.is_none())))
            {
                ending = super::ending(JobState::OutOfMemory, &words);
            }
        }
        while !self.run.quiet_pipes.is_empty() {
            self.wait(QUIET);
        }
        let lost = self
            .run
            .copiers
            .drain(..)
            .filter_map(|copier| copier.join().ok()?.err())
            .reduce(|first, _| first);
        match (lost, self.run.log.take().and_then(|log| log.lock().cut.take())) {
            (Some(error), _) if ending.state() == JobState::Succeeded => {
                ending =
                    super::ending(JobState::Failed, &format!("cannot write all of its output file: {error}"));
            }
            (_, Some(error)) if ending.reason.is_empty() => {
                ending.reason = format!("its log is cut short: {error}")
            }
            _ => {}
        }
        // Whoever reads only that file would wonder why it breaks off.
        if let Some(mut file) = self.run.error_file.take().filter(|_| ending.state() != JobState::Succeeded) {
            let why = match ending.state() {
                JobState::Cancelled if self.run.preempted.is_some() => "it was preempted",
                JobState::Cancelled => "it was cancelled or requeued",
                _ => &ending.reason,
            };
            _ = (!why.is_empty())
                .then(|| file.write_all(format!("allot: the job has stopped: {why}\n").as_bytes()));
        }
        pb::Ending {
            exit_code: status.and_then(|it| it.code()),
            signal: status.and_then(|it| it.signal()),
            took_ms: began.elapsed().as_millis().max(1) as i64,
            cpu_time_ms: usage.cpu.as_millis() as i64,
            peak_memory_bytes: peak.or_else(|| self.beyond_own_memory(usage.peak_memory_bytes)).unwrap_or(0),
            ..ending
        }
    }

    /// The kernel counts a child's peak from its parent's, so a smaller one is not known.
    fn beyond_own_memory(&mut self, peak_bytes: i64) -> Option<i64> {
        /// The two are counted in different ways.
        const MARGIN: i64 = 1 << 20;
        if peak_bytes > self.own_peak_bytes + MARGIN {
            self.own_peak_bytes =
                (procfs::process::Process::myself().ok()?.status().ok()?.vmhwm? << 10).cast_signed();
        }
        Some(peak_bytes).filter(|&peak| peak > self.own_peak_bytes + MARGIN)
    }

    /// Gives the state and the reason if it had to stop the command.
    fn start_and_wait(
        &mut self,
        user: &anyhow::Result<User>,
        start: &Start,
        cgroup: Option<&(Confinement, Opened)>,
    ) -> anyhow::Result<Option<Cause>> {
        if start.step.is_some() {
            self.run.follows_command = start.assignment.as_ref().is_some_and(|it| !it.log.is_empty());
            let (news, waker) = (self.news.0.clone(), self.wakeups.1.clone());
            let patience = start.patience_ms.map(|ms| Duration::from_millis(ms.unsigned_abs()));
            self.run.step = Some(Step::new(patience, move |it| _ = (news.send(it), (&*waker).write(&[0])))?);
        }
        let user = user.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let work = match start.step.as_ref().and_then(|step| step.work.clone()) {
            Some(work) => work,
            None => pb::Work::decode(&start.work[..])?,
        };
        if let Some((cause, _)) = self.due(&pb::Work::default()).0 {
            return Ok(Some(cause));
        }
        self.run.preempted = None;
        let port = start.step.as_ref().map_or(0, |step| step.port as u16);
        let _files = match &mut self.run.step {
            Some(step) if port != 0 => step.forward(port).map(|()| launch::Files::default())?,
            _ => {
                let unconfined = Opened::default();
                let (command, files) =
                    launch::prepare(user, start, &work, cgroup.map_or(&unconfined, |it| &it.1))?;
                self.run.spawn(command, user, start, &work, cgroup.map(|it| it.0.clone()))?;
                files
            }
        };
        let waits_for_leftovers = start.step.as_ref().is_some_and(|step| step.waits_for_leftovers);
        let (mut cause, mut patience) = (None, self.due(&work).1);
        let is_left = loop {
            self.wait(patience);
            let is_left = self.run.tree.reap(drop);
            if self.run.is_closed || (self.run.tree.status.is_some() && !(is_left && waits_for_leftovers)) {
                break is_left;
            }
            (cause, patience) = self.due(&work);
            if cause.is_some() {
                break is_left;
            }
        };
        if is_left {
            self.run.stop(cause.map_or_else(Moment::now, |(_, since)| since));
        }
        // A command that exits when it is warned, or when the machine shuts down, has not done its work.
        let is_cut_short =
            self.is_terminated.load(Relaxed) && self.run.tree.status.is_some_and(|it| !it.success());
        let preempted = self.run.preempted.filter(|_| !self.run.follows_command);
        let implied = preempted.map(|_| (JobState::Cancelled, "")).or(is_cut_short.then_some(TERMINATED));
        Ok(cause.map(|(cause, _)| cause).or(implied))
    }

    /// Sends a warning that is due. It gives why the command must stop and since when, and how soon to look again.
    fn due(&mut self, work: &pb::Work) -> (Option<(Cause, Moment)>, Duration) {
        let (run, now) = (&mut self.run, Moment::now());
        let [walltime, lease] =
            [run.deadlines.walltime_end_ms, run.deadlines.lease_end_ms].map(|it| it.map(Moment::from_ms));
        let ahead = Duration::from_millis(if work.warning_signal == 0 {
            0
        } else {
            work.warning_ahead_ms.unsigned_abs()
        });
        let (stop, as_ordered) = (run.deadlines.stop(), (JobState::Cancelled, ""));
        if stop == Stop::Preempted {
            run.preempted.get_or_insert(now + ahead);
        }
        let warning = walltime.into_iter().chain(run.preempted).min().map(|end| end - ahead);
        let warning = warning.filter(|_| work.warning_signal != 0 && !run.is_warned);
        if warning.is_some_and(|at| at <= now) {
            run.is_warned = true;
            if work.warning_target() != pb::SignalTarget::Steps {
                run.signal(work.warning_signal, work.warning_target() == pb::SignalTarget::Command);
            }
        }
        let lapsed =
            (JobState::NodeFailed, "its node was out of touch with the broker for longer than its lease");
        let causes = [
            walltime.map(|at| ((JobState::TimedOut, "its walltime ran out"), at)),
            lease.map(|at| (if stop == Stop::Unspecified { lapsed } else { as_ordered }, at)),
            run.preempted.filter(|_| !run.follows_command).map(|at| (as_ordered, at)),
            matches!(stop, Stop::Now | Stop::Gone).then_some((as_ordered, now)),
            run.unwanted.map(|why| ((JobState::Cancelled, why), now)),
            self.is_terminated.load(Relaxed).then_some((TERMINATED, now)),
        ];
        let first = causes.into_iter().flatten().min_by_key(|&(_, at)| at);
        let next = first.map(|(_, at)| at).into_iter().chain(warning).min();
        (first.filter(|&(_, at)| at <= now), next.map_or(QUIET, Moment::next_wait))
    }
}

const TERMINATED: Cause = (JobState::NodeFailed, "its keeper got SIGTERM, as when the node shuts down");

impl Run {
    fn spawn(
        &mut self,
        mut command: Command,
        user: &User,
        start: &Start,
        work: &pb::Work,
        confinement: Option<Confinement>,
    ) -> anyhow::Result<()> {
        let terminal = start.step.as_ref().and_then(|step| step.terminal);
        if let Some(step) = &mut self.step {
            step.connect(&mut command, terminal)?;
        } else {
            let name = start.assignment.as_ref().map(|it| it.log.clone()).unwrap_or_default();
            self.log = Some(Arc::new(Mutex::new(Log::new(user.logs.clone(), name))));
            let mut add_pipe = |pattern: &str| -> anyhow::Result<_> {
                let (own, (reader, writer)) = (launch::open_output(pattern, work.truncate, start)?, pipe()?);
                self.error_file = own.as_ref().map(File::try_clone).transpose()?;
                self.quiet_pipes.push((reader, own));
                Ok(writer)
            };
            let output = add_pipe(&work.output)?;
            // One pipe keeps the two in order.
            let error = if work.error.is_empty() { output.try_clone()? } else { add_pipe(&work.error)? };
            command.stdin(Stdio::null()).stdout(output).stderr(error);
        }
        if terminal.is_none() {
            command.process_group(0);
        }
        // Without it, the child is made without a copy of this process, in half the time.
        if terminal.is_some() || confinement.is_some() {
            let birth = Birth {
                confinement: confinement.clone(),
                takes_terminal: terminal.is_some(),
                ..Birth::default()
            };
            sys::prepare(&mut command, birth);
        }
        let child = command
            .spawn()
            .with_context(|| format!("{} {:?}", super::CANNOT_START, command.get_program()))?;
        self.tree = Tree::of_command(Pid::from_raw(child.id() as i32), confinement);
        Ok(())
    }

    fn copy(&mut self, (pipe, own): (PipeReader, Option<File>)) {
        let Some(log) = self.log.clone() else { return };
        match std::thread::Builder::new().spawn(move || log::copy(pipe, &log, own)) {
            Ok(copier) => self.copiers.push(copier),
            Err(error) => self.log.iter().for_each(|log| log.lock().cut = Some(error.kind().into())),
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Urgent(frame) => {
                self.signal(frame.signal, false);
                self.step.iter().zip(frame.window).for_each(|(step, size)| step.resize(size));
                self.unwanted = self.unwanted.or(frame.stop.then_some("its client stopped it"));
            }
            News::Closed => self.is_closed = true,
            News::Over => (self.is_delivered, self.unwanted) = (true, Some("its client is gone")),
        }
    }

    fn signal(&self, signal: i32, spares_children: bool) {
        if let Some((command, signal)) = self.tree.command.zip(Signal::from_named_raw(signal)) {
            _ = if spares_children {
                kill_process(command, signal)
            } else {
                kill_process_group(command, signal)
            };
        }
    }

    /// Its grace counts from `since`.
    fn stop(&mut self, since: Moment) {
        // An interactive shell ignores SIGTERM.
        if self.step.as_ref().is_some_and(Step::has_terminal) {
            self.signal(Signal::HUP.as_raw(), false);
        }
        std::mem::take(&mut self.quiet_pipes).into_iter().for_each(|pipe| self.copy(pipe));
        _ = self.tree.end(since + Duration::from_millis(self.deadlines.grace_ms.unsigned_abs()), drop, drop);
    }
}
