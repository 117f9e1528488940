//! Answers the broker's dials: calls back, and carries a step's frames or a log.

use std::sync::Arc;

use allotment_api::pb::{self, runner_service_client::RunnerServiceClient};
use allotment_supervisor::jobs::messages;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::mpsc::Sender;
use tonic::Streaming;

use super::Runner;
use super::allocations::NodeAllocations;

pub type Callback = (Sender<pb::RelayRequest>, Streaming<pb::Frame>);

impl Runner {
    pub(super) fn answer(self: &Arc<Self>, allocations: &mut NodeAllocations, dial: pb::Dial) {
        let allowed = self.policy.check(&dial.user).map_err(|why| (why, false));
        let started = allowed.and_then(|()| {
            dial.step.as_ref().map_or(Ok(()), |step| self.start_step(allocations, &dial, step))
        });
        let running = allocations.by_id.get(&dial.follow_allocation_id).map(|local| local.vacated.clone());
        let this = self.clone();
        tokio::spawn(async move {
            match (started, &dial.step) {
                (Err((why, retry)), _) => this.refuse(dial.ticket, why, retry).await,
                (Ok(()), Some(step)) => this.carry_step(dial.ticket, step).await,
                (Ok(()), None) => this.send_log(&dial, running).await,
            }
        });
    }

    async fn call_back_with(&self, first: pb::RelayRequest) -> Option<Callback> {
        let call = async |to, requests| RunnerServiceClient::new(to).relay(requests).await;
        self.client().open_streams(first, call).await.ok()
    }

    pub(super) async fn call_back(&self, ticket: u64) -> Option<Callback> {
        self.call_back_with(pb::RelayRequest { ticket, ..Default::default() }).await
    }

    pub(super) async fn refuse(&self, ticket: u64, refusal: String, retry: bool) {
        let callback =
            self.call_back_with(pb::RelayRequest { ticket, refusal, retry, ..Default::default() }).await;
        if let Some((_requests, mut frames)) = callback {
            _ = frames.message().await;
        }
    }

    async fn carry_step(&self, ticket: u64, step: &pb::Step) {
        let Ok(socket) = self.keepers.relay_to(&step.allocation_id, step.id).await else {
            return self
                .refuse(ticket, "the step is gone, and how it ended is not known".into(), false)
                .await;
        };
        let Some((requests, mut frames)) = self.call_back(ticket).await else { return };
        let (mut to_keeper, mut from_keeper) = messages::<pb::Frame, pb::Frame>(socket);
        let to_client = async move {
            while let Some(frame) = from_keeper.next().await
                && requests.send(pb::RelayRequest { frame: Some(frame), ..Default::default() }).await.is_ok()
            {
            }
            // The broker then ends the other direction, once it has passed all of this on.
            drop(requests);
            std::future::pending().await
        };
        let to_node = async {
            while let Ok(Some(frame)) = frames.message().await {
                _ = to_keeper.send(frame).await;
            }
        };
        tokio::select! { () = to_client => {}, () = to_node => {} }
    }
}
