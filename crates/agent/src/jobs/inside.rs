//! The socket on which a job's processes start steps. The kernel says who is calling, so a job needs no credential.
//!
//! A caller sends `AttachRequest`s. The answers are `RelayRequest`s, with frames or a refusal. To a step with no id, the
//! answer is one frame whose data is the allocation.

use std::sync::Arc;
use std::time::Duration;

use allotment_api::pb::{self, runner_service_client::RunnerServiceClient};
use allotment_client::Error;
use allotment_supervisor::jobs::messages;
use futures_util::{SinkExt, StreamExt};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::{Runner, uid_of};

/// For a caller to speak, and for the broker to pass its last word on.
const PATIENCE: Duration = Duration::from_secs(5);

impl Runner {
    pub(super) async fn serve_steps(self: &Arc<Self>) {
        let listener = loop {
            match UnixListener::bind(format!("\0{}", self.step_socket)) {
                Ok(listener) => break listener,
                Err(error) => tracing::warn!(
                    "jobs cannot start steps, as @{} cannot be bound: {error}",
                    self.step_socket
                ),
            }
            sleep(PATIENCE).await;
        };
        let mut slots = crate::UserSlots::default();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                sleep(PATIENCE / 50).await;
                continue;
            };
            let (this, uid) = (self.clone(), socket.peer_cred().map(|peer| peer.uid()));
            if let Some((uid, slot)) = uid.ok().and_then(|uid| Some((uid, slots.take(uid, MAX_RANKS)?))) {
                tokio::spawn(async move { (this.serve_step(socket, uid).await, slot) });
            }
        }
    }

    async fn serve_step(&self, socket: UnixStream, uid: u32) -> Option<()> {
        let (mut answers, mut calls) = messages::<pb::RelayRequest, pb::AttachRequest>(socket);
        let step = timeout(PATIENCE, calls.next()).await.ok()??.step?;
        let known = |local: &super::allocations::NodeAllocation| {
            Some((local.allocation.clone()?, local.assignment.clone()?.user))
        };
        let known = self.allocations.lock().by_id.get(&step.allocation_id).and_then(known);
        let mut answer = async |message: pb::RelayRequest| answers.send(message).await.ok();
        let refusal = |refusal, retry| pb::RelayRequest { refusal, retry, ..Default::default() };
        let allocation = match known {
            // The broker may have yet to tell a new agent.
            None => {
                return answer(refusal(format!("{} is no job's on this node", step.allocation_id), true))
                    .await;
            }
            Some((allocation, user)) if uid_of(&user).await == Some(uid) => allocation,
            Some(_) => {
                return answer(refusal(format!("{} is another user's", step.allocation_id), false)).await;
            }
        };
        if step.id == 0 {
            let frame = pb::Frame { data: allocation.encode_to_vec(), ..Default::default() };
            return answer(pb::RelayRequest { frame: Some(frame), ..Default::default() }).await;
        }
        let failure = |error: Error| {
            refusal(error.to_string(), matches!(error, Error::Unreachable { .. } | Error::RateLimited(_)))
        };
        let (client, first) =
            (self.client(), pb::AttachInsideRequest { node: self.node(), step: Some(step), frame: None });
        let call = async |to, requests| RunnerServiceClient::new(to).attach_inside(requests).await;
        let (requests, mut frames) = match client.open_streams(first, call).await {
            Ok(opened) => opened,
            Err(error) => return answer(failure(error)).await,
        };
        let to_step = async {
            let send =
                async |frame| requests.send(pb::AttachInsideRequest { frame, ..Default::default() }).await;
            while let Some(call) = calls.next().await {
                _ = send(call.frame).await;
            }
            // A caller keeps its end open for as long as it lives.
            _ = send(Some(pb::Frame { stop: true, ..Default::default() })).await;
            sleep(PATIENCE).await;
            None
        };
        let to_caller = async {
            loop {
                match frames.message().await {
                    Ok(frame) => {
                        _ = answer(pb::RelayRequest { frame: Some(frame?), ..Default::default() }).await
                    }
                    Err(status) => return answer(failure(client.stream_error(&status))).await,
                }
            }
        };
        tokio::select! { done = to_step => done, done = to_caller => done }
    }
}

/// Of one user's connections: a step has one for each of its processes.
const MAX_RANKS: usize = 8192;
