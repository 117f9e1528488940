//! The one port, and the Unix sockets beside it.

use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use crate::connection_slots::Who;

/// Room for the agents that reconnect together after a restart. The kernel may lower it.
const BACKLOG: u32 = 16_384;
/// Long enough for other connections to close and free a file descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Listeners {
    pub address: SocketAddr,
    port: TcpListener,
    sockets: Vec<(UnixListener, PathBuf)>,
}

pub(crate) enum Accepted {
    Tcp(TcpStream, IpAddr),
    /// With the user's id.
    Unix(UnixStream, u32),
}

impl Accepted {
    pub fn who(&self) -> Who {
        match *self {
            Self::Tcp(_, ip) => Who::Address(ip),
            Self::Unix(_, uid) => Who::User(uid),
        }
    }
}

impl Listeners {
    /// Binds the first of `addresses` that is free.
    pub fn bind(addresses: &[SocketAddr]) -> io::Result<Self> {
        let bind = |&address: &SocketAddr| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let none = Err(io::ErrorKind::AddrNotAvailable.into());
        let port = addresses.iter().fold(none, |bound, address| bound.or_else(|_| bind(address)))?;
        Ok(Self { address: port.local_addr()?, port, sockets: Vec::new() })
    }

    /// Whoever can reach its directory may connect.
    pub fn add_socket(&mut self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let is_left_over = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && std::os::unix::net::UnixStream::connect(path)
                .is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused);
        if is_left_over {
            fs::remove_file(path)?;
        }
        self.sockets.push((UnixListener::bind(path)?, path.to_owned()));
        fs::set_permissions(path, Permissions::from_mode(0o666))
    }

    pub async fn accept(&self) -> Accepted {
        loop {
            match std::future::poll_fn(|context| self.poll_accept(context)).await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection; raise the limit on open files");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// The sockets come first, so that an operator on this machine gets through a flood from the network.
    fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        for (socket, _) in &self.sockets {
            if let Poll::Ready((stream, _)) = socket.poll_accept(context)? {
                return Poll::Ready(stream.peer_cred().map(|peer| Accepted::Unix(stream, peer.uid())));
            }
        }
        self.port.poll_accept(context).map_ok(|(stream, from)| {
            // It fails only on a connection that is already closed.
            let _ = stream.set_nodelay(true);
            Accepted::Tcp(stream, from.ip().to_canonical())
        })
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        // The next start removes one that stays.
        self.sockets.iter().for_each(|(_, path)| _ = fs::remove_file(path));
    }
}
