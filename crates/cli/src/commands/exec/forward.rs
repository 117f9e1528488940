//! `--forward`: carries the connections to a port of this machine to a port of the node. Each is a step of its own.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use allotment_api::pb;
use allotment_supervisor::jobs::{Conversation, Ends, FRAME_BYTES};
use anyhow::Context;
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::route::Route;
use super::step;
use crate::print::output;

/// A browser opens six to a server, and a notebook one more for each kernel.
const MAX_CONNECTIONS: usize = 256;

#[derive(Clone, Copy)]
pub struct Ports {
    local: u16,
    remote: u16,
}

pub fn ports(text: &str) -> Result<Ports, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let port = |text: &str| text.trim().parse().ok().filter(|&port| port != 0);
    let both = port(local).zip(port(remote));
    both.map(|(local, remote)| Ports { local, remote })
        .ok_or("expected a port, such as 8888, or LOCAL:REMOTE")
}

pub struct Forwards(Vec<(TcpListener, u16)>);

impl Forwards {
    /// Before any wait for a grant, so that a port in use is told at once.
    pub async fn bind(all: &[Ports]) -> anyhow::Result<Self> {
        let mut listeners = Vec::new();
        for Ports { local, remote } in all {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, *local)).await;
            let failed = || {
                format!("cannot listen on port {local} here; choose another, as in --forward 18888:{remote}")
            };
            listeners.push((listener.with_context(failed)?, *remote));
        }
        Ok(Self(listeners))
    }

    /// `place` names the allocation and the placement.
    pub async fn serve(&self, route: &Route, place: &pb::Step) -> Infallible {
        let accepted = self.0.iter().map(|(listener, port)| {
            stream::poll_fn(|context| listener.poll_accept(context).map(Result::ok))
                .map(|(socket, _)| (socket, *port))
        });
        let carry = async |(socket, port): (TcpStream, u16)| {
            let step = pb::Step {
                allocation_id: place.allocation_id.clone(),
                placement: place.placement,
                port: port.into(),
                ..Default::default()
            };
            match carry(route, step, socket).await {
                Ok(ending) if ending.state() == pb::JobState::Failed => output::tell(&ending.reason),
                Ok(_) => {}
                Err(error) => output::tell(&format!("cannot forward port {port}: {error:#}")),
            }
        };
        stream::select_all(accepted).for_each_concurrent(MAX_CONNECTIONS, carry).await;
        std::future::pending().await
    }
}

async fn carry(route: &Route, step: pb::Step, socket: TcpStream) -> anyhow::Result<pb::Ending> {
    socket.set_nodelay(true)?;
    let (conversation, Ends { outgoing, incoming, urgent }) = Conversation::new(drop);
    let (mut reader, mut writer) = socket.into_split();
    let sending = async {
        let mut buffer = vec![0; FRAME_BYTES];
        loop {
            let length = reader.read(&mut buffer).await.unwrap_or(0);
            if outgoing
                .send(pb::Frame { data: buffer[..length].to_vec(), ..Default::default() })
                .await
                .is_err()
                || length == 0
            {
                return std::future::pending().await;
            }
        }
    };
    let take = async |frame: pb::Frame| {
        if writer.write_all(&frame.data).await.is_err() {
            _ = urgent.send(pb::Frame { stop: true, ..Default::default() });
        } else if frame.data.is_empty() {
            _ = writer.shutdown().await;
        }
    };
    tokio::select! {
        ending = step::converse(route, step, conversation, incoming, take) => ending,
        never = sending => never,
    }
}
