//! Runs a step's processes, and joins their streams and signals to this process's.

use std::cell::{Cell, RefCell};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use allotment_api::pb::{self, JobState};
use allotment_supervisor::jobs::{Conversation, Ends, pump};
use anyhow::{Context, bail};
use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use nix::sys::signal::Signal;
use ratatui::crossterm::terminal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{Receiver, Sender, UnboundedSender};

use super::route::Route;

/// For the keeper to hear that its last frame has arrived, and so to end.
const FAREWELL: Duration = Duration::from_millis(500);
/// Past it, a part of a line is printed as one.
const LONGEST_LINE: usize = 64 << 10;
const PASSED_ON: [Signal; 7] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGWINCH,
];

pub fn window() -> pb::WindowSize {
    let (columns, rows) = terminal::size().ok().filter(|&(columns, _)| columns > 0).unwrap_or((80, 24));
    pb::WindowSize { rows: rows.into(), columns: columns.into() }
}

/// Starts one process, gives each piece of its output to `take`, and gives its ending.
pub async fn converse(
    route: &Route,
    step: pb::Step,
    conversation: Conversation,
    mut incoming: Receiver<pb::Frame>,
    mut take: impl AsyncFnMut(pb::Frame),
) -> anyhow::Result<pb::Ending> {
    let has_ended = Cell::new(false);
    let mut talking = std::pin::pin!(route.converse(
        pb::Step { id: rand::random_range(1..=u64::MAX), ..step },
        conversation,
        &has_ended
    ));
    let mut reading = std::pin::pin!(async {
        while let Some(mut frame) = incoming.recv().await {
            let ending = frame.ending.take();
            take(frame).await;
            if ending.is_some() {
                has_ended.set(true);
                return ending;
            }
        }
        None
    });
    tokio::select! {
        biased;
        Some(ending) = &mut reading => {
            _ = tokio::time::timeout(FAREWELL, talking).await;
            Ok(ending)
        }
        // The ending may have come just before the link broke for good.
        Err(error) = &mut talking => reading.await.ok_or(error),
    }
}

pub struct StreamOptions {
    pub has_labels: bool,
    /// The ranks that get standard input.
    pub fed: std::ops::Range<usize>,
}

/// `failed` gets the rank of each process that does, until it says to stop the others. The first failure is the step's ending.
pub async fn run(
    route: &Route,
    steps: Vec<pb::Step>,
    StreamOptions { has_labels, fed: fed_ranks }: StreamOptions,
    mut failed: impl FnMut(usize, &pb::Ending) -> bool,
) -> anyhow::Result<pb::Ending> {
    let is_raw = steps[0].terminal.is_some() && io::stdin().is_terminal();
    let mut signals = stream::SelectAll::new();
    for which in PASSED_ON
        .into_iter()
        .filter(|&it| !crate::process::signals::is_ignored(SignalKind::from_raw(it as i32)))
    {
        let mut caught = signal(SignalKind::from_raw(which as i32)).context("cannot handle a signal")?;
        signals.push(stream::poll_fn(move |context| caught.poll_recv(context)).map(move |()| which));
    }
    let _restores = is_raw.then(RawMode::enter).transpose()?;
    let (urgent, running) = (RefCell::new(Vec::<UnboundedSender<_>>::new()), FuturesUnordered::new());
    let tell_all = |frame: pb::Frame| urgent.borrow().iter().for_each(|it| _ = it.send(frame.clone()));
    let (mut fed, width) = (Vec::new(), (steps.len() - 1).to_string().len());
    for (rank, step) in steps.into_iter().enumerate() {
        let (conversation, Ends { outgoing, incoming, urgent: to_rank }) = Conversation::new(drop);
        urgent.borrow_mut().push(to_rank);
        if fed_ranks.contains(&rank) {
            fed.push(outgoing.clone());
        } else {
            _ = outgoing.try_send(pb::Frame::default());
        }
        let (label, mut rests) = (has_labels.then(|| format!("{rank:width$}: ")), [Vec::new(), Vec::new()]);
        let take = async move |frame: pb::Frame| {
            for (rest, is_stderr) in rests.iter_mut().zip([false, true]) {
                let data = if is_stderr == frame.is_stderr { &frame.data[..] } else { &[] };
                // Only the ending has no data.
                let bytes = label
                    .as_ref()
                    .map_or_else(|| data.to_vec(), |it| labelled(it, rest, data, frame.data.is_empty()));
                if !bytes.is_empty() && !write(bytes, is_stderr).await {
                    tell_all(pb::Frame { signal: Signal::SIGPIPE as i32, ..Default::default() });
                }
            }
        };
        running
            .push(async move { (converse(route, step, conversation, incoming, take).await, rank, outgoing) });
    }
    send_input(fed);
    let (mut running, mut first, mut interruptions) = (running, None::<anyhow::Result<pb::Ending>>, 0);
    // A stop is not kept for a keeper that is out of reach, so it is said again.
    let (mut is_stopping, mut again) = (false, tokio::time::interval(Duration::from_secs(1)));
    let stop = pb::Frame { stop: true, ..Default::default() };
    loop {
        tokio::select! {
            ended = running.next() => {
                let Some((ending, rank, _)) = ended else { return first.expect("a step has a process") };
                let is_success = |it: &anyhow::Result<pb::Ending>| it.as_ref().is_ok_and(|it| it.state() == JobState::Succeeded);
                if !is_success(&ending) && !is_stopping && ending.as_ref().map_or(true, |it| failed(rank, it)) {
                    is_stopping = true;
                    again.reset_immediately();
                }
                if first.as_ref().is_none_or(is_success) {
                    first = Some(ending);
                }
            }
            Some(which) = signals.next() => match which {
                Signal::SIGWINCH => tell_all(pb::Frame { window: is_raw.then(window), ..Default::default() }),
                Signal::SIGINT if interruptions >= 2 => bail!("interrupted; the work is stopped after its grace"),
                Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP if which != Signal::SIGINT || interruptions == 1 => {
                    (is_stopping, interruptions) = (true, 2);
                    again.reset_immediately();
                }
                _ => {
                    interruptions += u32::from(which == Signal::SIGINT);
                    tell_all(pb::Frame { signal: which as i32, ..Default::default() });
                }
            },
            _ = again.tick(), if is_stopping => tell_all(stop.clone()),
        }
    }
}

/// The slowest reader sets the pace.
fn send_input(mut ranks: Vec<Sender<pb::Frame>>) {
    if ranks.is_empty() {
        return;
    }
    let (outgoing, mut frames) = tokio::sync::mpsc::channel::<pb::Frame>(1);
    std::thread::spawn(move || {
        while let Some(frame) = frames.blocking_recv().filter(|_| !ranks.is_empty()) {
            ranks.retain(|rank| rank.blocking_send(frame.clone()).is_ok());
        }
    });
    // In the background of a shell, reading its terminal would stop this process.
    let is_behind =
        rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    std::thread::spawn(move || {
        if !is_behind {
            pump(io::stdin().lock(), false, &outgoing);
        }
        _ = outgoing.blocking_send(pb::Frame::default());
    });
}

/// The whole lines of `rest` and `data`, each after the label. What is left stays in `rest`, unless it `is_last`.
fn labelled(label: &str, rest: &mut Vec<u8>, data: &[u8], is_last: bool) -> Vec<u8> {
    rest.extend_from_slice(data);
    if rest.last().is_some_and(|&last| last != b'\n') && (is_last || rest.len() > LONGEST_LINE) {
        rest.push(b'\n');
    }
    let whole = rest.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let lines: Vec<_> = rest.drain(..whole).collect();
    lines
        .split_inclusive(|&byte| byte == b'\n')
        .flat_map(|line| [label.as_bytes(), line])
        .collect::<Vec<_>>()
        .concat()
}

/// On another thread, since a slow reader must not keep the job from being attended. False if nobody reads.
async fn write(bytes: Vec<u8>, is_stderr: bool) -> bool {
    let write = move || {
        let mut out: Box<dyn Write> =
            if is_stderr { Box::new(io::stderr().lock()) } else { Box::new(io::stdout().lock()) };
        out.write_all(&bytes).and_then(|()| out.flush()).is_ok()
    };
    tokio::task::spawn_blocking(write).await.unwrap_or(false)
}

/// While it lasts, keys such as Ctrl-C go to the remote terminal.
struct RawMode;

impl RawMode {
    fn enter() -> anyhow::Result<Self> {
        terminal::enable_raw_mode().map(|()| Self).context("cannot set the terminal up")
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = terminal::disable_raw_mode();
    }
}
