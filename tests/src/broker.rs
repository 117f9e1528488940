//! An `allot serve` that can be stopped and started again at one address.

use std::{ops::Deref, path::PathBuf, process::Command};

use tokio::net::TcpSocket;

use crate::{Faults, Output, Process, Rpc, Sandbox, keys, operating};

/// A loopback port that refuses connections until a broker listens on it.
///
/// The socket is bound and never listens. Linux then gives the port to nobody who asks for port 0, but
/// lets a server that names it bind it too, so parallel tests cannot take it during a restart.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().to_string()
    }
}

/// Dereferences to an operator's connection to it.
///
/// Unless it is plain, it has TLS and asks for credentials, and its sandbox is [logged in](Sandbox::logged_in).
pub struct Broker {
    process: Option<Process>,
    rpc: Rpc,
    port: Port,
    faults: Option<Faults>,
    is_plain: bool,
    /// For the next `boot`.
    pub flags: String,
    pub sandbox: Sandbox,
}

impl Broker {
    /// Unless `flags` say otherwise, a node that has reported once stays ready for the whole test.
    pub fn stopped(flags: &str) -> Self {
        let plain = Self::stopped_plain(flags);
        let (rpc, sandbox) = (Rpc::over(operating(plain.address())), Sandbox::logged_in());
        keys::install(&sandbox);
        Self { rpc, sandbox, is_plain: false, ..plain }
    }

    /// With no TLS and no credentials, but for what `flags` set up.
    pub fn stopped_plain(flags: &str) -> Self {
        let liveness =
            if flags.contains("--suspect-after") { "" } else { "--suspect-after 1h --lost-after 2h" };
        let port = Port::reserve();
        let (rpc, flags) = (Rpc::connect(&port.address()), format!("{liveness} {flags}"));
        Self { process: None, rpc, port, faults: None, is_plain: true, flags, sandbox: Sandbox::default() }
    }

    pub async fn start(flags: &str) -> Self {
        Self::stopped(flags).booted().await
    }

    pub async fn plain(flags: &str) -> Self {
        Self::stopped_plain(flags).booted().await
    }

    pub async fn start_with_faults(flags: &str) -> Self {
        Self::stopped(flags).with_faults().booted().await
    }

    /// The test then controls its disk and its wall clock, through [`Broker::faults`].
    pub fn with_faults(self) -> Self {
        Self { faults: Some(Faults::build(&self.sandbox)), ..self }
    }

    pub async fn booted(mut self) -> Self {
        self.boot().await;
        self
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// Starts the process, without waiting for it to be ready.
    pub fn serve(&self) -> Process {
        let access = if self.is_plain { "" } else { keys::FLAGS };
        let args = format!("serve --listen {} --data-dir data {access} {}", self.port.address(), self.flags);
        let mut command = self.sandbox.command(&args);
        if let Some(faults) = &self.faults {
            faults.inject(&mut command);
        }
        Process::spawn(&mut command)
    }

    pub async fn boot(&mut self) {
        let mut process = self.serve();
        process.listening().await;
        self.rpc = self.rpc.another();
        self.process = Some(process);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        assert!(self.process().is_running(), "the broker exited by itself");
        self.process = None;
    }

    pub async fn kill_and_boot(&mut self) {
        self.kill();
        self.boot().await;
    }

    pub async fn terminate(&mut self) -> Output {
        self.process.take().expect("the broker was started").terminate().await
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the broker was started")
    }

    pub fn faults(&self) -> &Faults {
        self.faults.as_ref().expect("the broker was started with faults")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.sandbox.path("data")
    }

    /// A client command or an agent, aimed at this broker.
    pub fn command(&self, args: &str) -> Command {
        self.sandbox.command(&format!("{args} --broker {}", self.address()))
    }

    pub fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args))
    }

    pub async fn run(&self, args: &str) -> Output {
        self.spawn(args).finish().await
    }
}

impl Deref for Broker {
    type Target = Rpc;

    fn deref(&self) -> &Rpc {
        &self.rpc
    }
}
