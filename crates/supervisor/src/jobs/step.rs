//! The streams of a step, which threads of its keeper carry to and from its client.

use std::fs::File;
use std::io::{self, Read, Write, pipe};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use allotment_proto::pb;
use anyhow::Context;
use futures_util::StreamExt;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::{Conversation, Ends, Link, messages, pump};

/// How long the output of a step that has ended waits for a client that is away.
const LINGER: Duration = Duration::from_secs(30);
/// Ends the input of a terminal.
const END_OF_FILE: u8 = 4;

/// For the keeper's main thread.
pub enum News {
    /// Signals, sizes and stops.
    Urgent(pb::Frame),
    /// The far end of a forwarded connection has closed it.
    Closed,
    /// The client has had all the output, or is gone.
    Over,
}

pub struct Step {
    pub relays: UnboundedSender<UnixStream>,
    tell: Arc<dyn Fn(News) + Send + Sync>,
    ends: Option<Ends>,
    outgoing: Option<mpsc::Sender<pb::Frame>>,
    readers: Vec<JoinHandle<()>>,
    terminal: Option<OwnedFd>,
    connection: Option<TcpStream>,
    has_ended: Arc<AtomicBool>,
}

impl Step {
    /// Without `patience`, it waits for its client for as long as it runs.
    pub fn new(patience: Option<Duration>, tell: impl Fn(News) + Send + Sync + 'static) -> io::Result<Self> {
        let (tell, has_ended) = (Arc::new(tell), Arc::<AtomicBool>::default());
        let ((relays, sockets), urgent, over, ended) =
            (mpsc::unbounded_channel(), tell.clone(), tell.clone(), has_ended.clone());
        let (conversation, ends) = Conversation::new(move |frame| urgent(News::Urgent(frame)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().spawn(move || {
            runtime.block_on(converse(conversation, sockets, patience, &ended));
            over(News::Over);
        })?;
        let outgoing = Some(ends.outgoing.clone());
        Ok(Self {
            relays,
            tell,
            ends: Some(ends),
            outgoing,
            readers: Vec::new(),
            terminal: None,
            connection: None,
            has_ended,
        })
    }

    pub fn connect(&mut self, command: &mut Command, terminal: Option<pb::WindowSize>) -> io::Result<()> {
        let Some(size) = terminal else {
            let ((input, to_input), (from_output, output), (from_error, error)) = (pipe()?, pipe()?, pipe()?);
            command.stdin(input).stdout(output).stderr(error);
            self.read(from_output, false, || {})?;
            self.read(from_error, true, || {})?;
            return self.write(to_input, drop);
        };
        let pty = nix::pty::openpty(None, None)?;
        [&pty.master, &pty.slave].into_iter().try_for_each(|end| fcntl_setfd(end, FdFlags::CLOEXEC))?;
        command.stdin(pty.slave.try_clone()?).stdout(pty.slave.try_clone()?).stderr(pty.slave);
        self.read(File::from(pty.master.try_clone()?), false, || {})?;
        self.write(File::from(pty.master.try_clone()?), |mut terminal| {
            _ = terminal.write_all(&[END_OF_FILE])
        })?;
        self.terminal = Some(pty.master);
        self.resize(size);
        Ok(())
    }

    /// The keeper connects, and not the agent, since a server on loopback may go by who is calling.
    pub fn forward(&mut self, port: u16) -> anyhow::Result<()> {
        let loopback: [SocketAddr; 2] =
            [(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()];
        let connection = TcpStream::connect(&loopback[..])
            .with_context(|| format!("cannot reach port {port} of the node"))?;
        connection.set_nodelay(true)?;
        let tell = self.tell.clone();
        self.read(connection.try_clone()?, false, move || tell(News::Closed))?;
        self.write(connection.try_clone()?, |connection| _ = connection.shutdown(Shutdown::Write))?;
        self.connection = Some(connection);
        Ok(())
    }

    fn read(
        &mut self,
        source: impl Read + Send + 'static,
        is_stderr: bool,
        then: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let outgoing = self.outgoing.clone().expect("it has not ended");
        let reading = move || {
            pump(source, is_stderr, &outgoing);
            then();
        };
        thread::Builder::new().spawn(reading).map(|reader| self.readers.push(reader))
    }

    fn write<W: Write + Send + 'static>(&mut self, mut sink: W, close: fn(W)) -> io::Result<()> {
        let mut incoming = self.ends.take().expect("it has one input").incoming;
        let writing = move || {
            while let Some(frame) = incoming.blocking_recv().filter(|frame| !frame.data.is_empty())
                && sink.write_all(&frame.data).is_ok()
            {}
            close(sink);
        };
        thread::Builder::new().spawn(writing).map(drop)
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn resize(&self, pb::WindowSize { rows, columns }: pb::WindowSize) {
        let size = Winsize { ws_row: rows as u16, ws_col: columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
        self.terminal.iter().for_each(|terminal| _ = tcsetwinsize(terminal, size));
    }

    /// Sends the ending after the rest of the output, which may take a slow client long.
    pub fn finish(&mut self, ending: pb::Ending) -> io::Result<()> {
        self.has_ended.store(true, Relaxed);
        self.connection.take().inspect(|connection| _ = connection.shutdown(Shutdown::Both));
        let (readers, outgoing, _) =
            (std::mem::take(&mut self.readers), self.outgoing.take(), self.ends.take());
        let sending = move || {
            readers.into_iter().for_each(|reader| _ = reader.join());
            if let Some(outgoing) = outgoing {
                _ = outgoing.blocking_send(pb::Frame { ending: Some(ending), ..Default::default() });
            }
        };
        thread::Builder::new().spawn(sending).map(drop)
    }
}

async fn converse(
    mut conversation: Conversation,
    mut sockets: UnboundedReceiver<UnixStream>,
    patience: Option<Duration>,
    has_ended: &AtomicBool,
) {
    let mut next = None;
    loop {
        let socket = match next.take() {
            Some(socket) => socket,
            None => match tokio::time::timeout(patience.unwrap_or(LINGER), sockets.recv()).await {
                Ok(Some(socket)) => socket,
                Err(_) if patience.is_none() && !has_ended.load(Relaxed) => continue,
                _ => return,
            },
        };
        let Ok(socket) = socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket))
        else {
            continue;
        };
        let (sink, stream) = messages(socket);
        tokio::select! {
            is_done = conversation.over(Link::new(sink, stream.boxed())) => if is_done { return },
            socket = sockets.recv() => next = socket,
        }
    }
}
