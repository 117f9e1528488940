//! Plays the agent of many nodes, on one stream.

use std::time::Duration;

use allotment_api::{pb, raw_messages::HeartbeatRequest};
use allotment_client::Channel;
use prost::Message;
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{LiveError, wire};

/// Keeps a message under gRPC's 4 MiB when every node has 128 cards, and keeps a beat short beside
/// the grants whose latency is being measured.
const NODES_PER_MESSAGE: usize = 64;

/// Nodes that stay ready until this is stopped or dropped.
pub struct Heartbeats {
    task: JoinSet<Result<(), LiveError>>,
    stop: CancellationToken,
}

impl Heartbeats {
    /// Returns once every node has joined, in the order given.
    pub async fn start(channel: Channel, nodes: &[pb::NodeCapacity]) -> Result<Self, LiveError> {
        let (requests, outgoing) = mpsc::channel(1);
        let mut responses =
            wire::streaming(channel, "/allot.v1.AgentService/Heartbeat", ReceiverStream::new(outgoing))
                .await?;
        let (mut beats, mut period) = (Vec::new(), Duration::ZERO);
        for some in nodes.chunks(NODES_PER_MESSAGE) {
            let nodes = some.iter().map(|node| node.encode_to_vec().into()).collect();
            let version = env!("CARGO_PKG_VERSION").to_owned();
            let beat = HeartbeatRequest { nodes, version, ..Default::default() };
            // If the stream is gone, its responses say why.
            let _ = requests.send(beat.clone()).await;
            period = next_period(&mut responses).await?.ok_or(LiveError::Closed)?;
            beats.push(beat);
        }
        let (mut task, stop) = (JoinSet::new(), CancellationToken::new());
        let stopped = stop.clone();
        task.spawn(async move {
            // Real agents neither beat in step nor wait for each other's answers.
            let gap = period / beats.len().max(1) as u32;
            let mut turns = tokio::time::interval(gap.max(Duration::from_micros(1)));
            let send = stopped.run_until_cancelled(async move {
                for beat in beats.iter().cycle() {
                    turns.tick().await;
                    let _ = requests.send(beat.clone()).await;
                }
            });
            let receive = async {
                while next_period(&mut responses).await?.is_some() {}
                if stopped.is_cancelled() { Ok(()) } else { Err(LiveError::Closed) }
            };
            tokio::try_join!(async { Ok(send.await) }, receive).map(drop)
        });
        Ok(Self { task, stop })
    }

    /// Waits for the beats in flight, which could otherwise bring back a node that is removed next.
    /// Fails if the beats had already stopped.
    pub async fn stop(mut self) -> Result<(), LiveError> {
        self.stop.cancel();
        self.task.join_next().await.and_then(Result::ok).unwrap_or(Err(LiveError::Closed))
    }
}

/// The period that the next response asks for, unless the stream has ended.
async fn next_period(
    responses: &mut Streaming<pb::HeartbeatResponse>,
) -> Result<Option<Duration>, LiveError> {
    let Some(response) = responses.message().await? else { return Ok(None) };
    match response.refusals.into_iter().next() {
        Some(refusal) => Err(LiveError::NodeRefused(refusal.message)),
        None => Ok(Some(Duration::from_millis(response.period_ms.unsigned_abs()))),
    }
}
