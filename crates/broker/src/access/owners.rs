//! Asks the kernel which uid owns the other end of a TCP connection within this machine.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2,
};
use netlink_sys::{Socket, protocols::NETLINK_SOCK_DIAG};
use parking_lot::Mutex;
use tokio::net::TcpStream;

/// The loopback device's index in every network namespace. A socket that is bound to no device matches too.
const LOOPBACK: u32 = 1;
/// `INET_DIAG_NOCOOKIE`: whichever socket has the addresses.
const ANY_COOKIE: [u8; 8] = [0xff; 8];
/// A reply describes one socket, in about 120 bytes.
const REPLY_BYTES: usize = 1024;

/// One socket, as the kernel describes it.
struct Entry {
    /// Its own address, and its peer's.
    ends: [SocketAddr; 2],
    state: u8,
    uid: u32,
    inode: u64,
}

impl Entry {
    /// For addresses that no connection has, the kernel answers with a listener on the port. A socket that its
    /// process has closed has no inode, and may show uid 0 whoever had it.
    fn is_open_between(&self, ends: [SocketAddr; 2]) -> bool {
        self.ends.map(canonical) == ends
            && self.inode != 0
            && [TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2].contains(&self.state)
    }
}

pub(super) enum Owners {
    /// One lookup in the kernel's hash table, however many connections there are.
    SockDiag(Mutex<Socket>),
    /// Where netlink is forbidden or the kernel lacks `tcp_diag`. It lists every socket, so callers take turns.
    Proc(tokio::sync::Mutex<()>),
}

impl Owners {
    /// It tries `sock_diag` on the broker's own listener.
    pub fn new(listener: SocketAddr) -> Self {
        let nowhere: IpAddr =
            if listener.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let open = || -> io::Result<_> {
            let socket = Socket::new(NETLINK_SOCK_DIAG)?;
            // Connected to the kernel, it takes no other sender's messages.
            socket.connect(&netlink_sys::SocketAddr::new(0, 0))?;
            socket.set_non_blocking(true)?;
            look_up(&socket, [listener, (nowhere, 0).into()])?.ok_or(io::ErrorKind::Unsupported)?;
            Ok(socket)
        };
        open().map_or_else(|_| Self::Proc(Default::default()), |socket| Self::SockDiag(socket.into()))
    }

    /// `None` if no process in this network namespace has the other end open.
    pub async fn of(&self, stream: &TcpStream) -> io::Result<Option<u32>> {
        let ends = [stream.peer_addr()?, stream.local_addr()?].map(canonical);
        let found = match self {
            Self::SockDiag(socket) => look_up(&socket.lock(), ends)?,
            Self::Proc(turn) => {
                let _turn = turn.lock().await;
                tokio::task::spawn_blocking(move || scan(ends)).await?.map_err(io::Error::other)?
            }
        };
        // After a reset, what the caller sent can still be read while another user's connection has its
        // addresses. None can have them as long as this end is connected, which is when this call succeeds.
        stream.peer_addr()?;
        Ok(found.filter(|entry| entry.is_open_between(ends)).map(|entry| entry.uid))
    }
}

/// An IPv6 socket shows its IPv4 connections with mapped addresses.
fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

/// The kernel has queued its reply by the time that `send` returns, so this never waits.
fn look_up(socket: &Socket, [own, peer]: [SocketAddr; 2]) -> io::Result<Option<Entry>> {
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if own.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: own.ip(),
            source_port: own.port(),
            destination_address: peer.ip(),
            destination_port: peer.port(),
            interface_id: LOOPBACK,
            cookie: ANY_COOKIE,
        },
    }));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    let mut reply = Vec::with_capacity(REPLY_BYTES);
    socket.recv(&mut reply, 0)?;
    match NetlinkMessage::deserialize(&reply).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
            let (header, id) = (&response.header, &response.header.socket_id);
            let ends = [(id.source_address, id.source_port), (id.destination_address, id.destination_port)];
            let (state, uid, inode) = (header.state, header.uid, header.inode.into());
            Ok(Some(Entry { ends: ends.map(Into::into), state, uid, inode }))
        }
        NetlinkPayload::Error(error) if error.to_io().kind() != io::ErrorKind::NotFound => Err(error.to_io()),
        _ => Ok(None),
    }
}

/// Under `/proc/self`, which systemd's `ProcSubset=pid` leaves in view.
fn scan(ends: [SocketAddr; 2]) -> procfs::ProcResult<Option<Entry>> {
    let process = procfs::process::Process::myself()?;
    // A kernel without IPv6 has no second file.
    let sockets = process.tcp()?.into_iter().chain(process.tcp6().unwrap_or_default());
    let entry = |socket: procfs::net::TcpNetEntry| Entry {
        ends: [socket.local_address, socket.remote_address],
        state: socket.state.to_u8(),
        uid: socket.uid,
        inode: socket.inode,
    };
    Ok(sockets.map(entry).find(|entry| entry.is_open_between(ends)))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    /// The caller's end, and the broker's.
    async fn connect(listener: &TcpListener, from: SocketAddr, to: IpAddr) -> (TcpStream, TcpStream) {
        let socket = if from.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(from).unwrap();
        let caller = socket.connect((to, listener.local_addr().unwrap().port()).into()).await.unwrap();
        (caller, listener.accept().await.unwrap().0)
    }

    fn both_ways(listener: &TcpListener) -> [Owners; 2] {
        let usual = Owners::new(listener.local_addr().unwrap());
        assert!(matches!(usual, Owners::SockDiag(_)), "this test needs a kernel with tcp_diag");
        [usual, Owners::Proc(Default::default())]
    }

    fn own_uid() -> Option<u32> {
        Some(rustix::process::geteuid().as_raw())
    }

    #[tokio::test]
    async fn an_end_has_an_owner_until_it_is_closed_in_each_family() {
        let [v4, v6, mapped] =
            ["127.0.0.1", "::1", "::ffff:127.0.0.1"].map(|ip| ip.parse::<IpAddr>().unwrap());
        for (at, to) in [(v4, v4), (v4, mapped), (mapped, v4), (mapped, mapped), (v6, v6)] {
            let listener = match TcpListener::bind((at, 0)).await {
                Err(_) if at == v6 => continue,
                listener => listener.unwrap(),
            };
            for owners in both_ways(&listener) {
                let (mut caller, mut ours) = connect(&listener, (to, 0).into(), to).await;
                assert_eq!(owners.of(&ours).await.unwrap(), own_uid(), "{to} to {at}");
                caller.shutdown().await.unwrap();
                assert_eq!(ours.read(&mut [0]).await.unwrap(), 0);
                assert_eq!(owners.of(&ours).await.unwrap(), own_uid(), "{to} to {at}, half closed");
                drop(caller);
                assert_eq!(owners.of(&ours).await.unwrap(), None, "{to} to {at}, closed");
            }
        }
    }

    #[tokio::test]
    async fn a_later_connection_with_the_same_addresses_does_not_stand_in() {
        let (listener, ip) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Ipv4Addr::LOCALHOST.into());
        for owners in both_ways(&listener) {
            let (caller, reset) = connect(&listener, (ip, 0).into(), ip).await;
            let from = caller.local_addr().unwrap();
            caller.set_zero_linger().unwrap();
            drop(caller);
            let (_caller, later) = connect(&listener, from, ip).await;
            assert!(owners.of(&reset).await.is_err());
            assert_eq!(owners.of(&later).await.unwrap(), own_uid());
        }
    }
}
