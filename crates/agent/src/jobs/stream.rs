//! The stream on which the broker gives the node its work.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::pb::{self, runner_service_client::RunnerServiceClient};
use allotment_client::Channel;
use allotment_supervisor::{Moment, jittered};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};
use tonic::Status;

use super::Runner;

/// Between messages, each of which tells the broker the node's clock.
const QUIET: Duration = Duration::from_secs(5);
/// Between calls. Jitter may double it.
const PAUSE: Duration = Duration::from_millis(200);
/// The broker stops filling one at a sixteenth of this, and its last order has work and an allocation.
const LONGEST_RESPONSE: usize = 16 << 20;

impl Runner {
    pub(super) async fn converse(self: &Arc<Self>, mut connections: watch::Receiver<Option<Channel>>) {
        while let Some(channel) = connections.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) {
            tokio::select! {
                _ = self.over(channel) => {
                    self.allocations.lock().lose_broker();
                    _ = timeout(jittered(PAUSE), connections.changed()).await;
                }
                _ = connections.changed() => self.allocations.lock().lose_broker(),
            }
        }
    }

    async fn over(self: &Arc<Self>, channel: Channel) -> Result<Infallible, Status> {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let first = self.greeting(reports.clone());
        // A message with no news asks for renewals.
        let request = |vacated: Vec<_>| pb::RunJobsRequest {
            renew: vacated.is_empty(),
            vacated,
            clock_ms: Moment::now().ms(),
            ..Default::default()
        };
        let requests = tokio_stream::once(first).chain(UnboundedReceiverStream::new(outgoing).map(request));
        let mut client = RunnerServiceClient::new(channel).max_decoding_message_size(LONGEST_RESPONSE);
        let mut responses = client.run_jobs(requests).await?.into_inner();
        let mut due = std::pin::pin!(sleep_until(Instant::now() + QUIET));
        loop {
            tokio::select! {
                response = responses.message() => {
                    let response = response?.ok_or_else(|| Status::unavailable("the broker ended the stream"))?;
                    let lease_ends = response.orders.iter().filter_map(|order| order.deadlines?.lease_end_ms);
                    let left = lease_ends.map(|end| end - Moment::now().ms()).filter(|&left| left > 0).min();
                    // Several tries fit in what is left of the shortest lease.
                    let renewal = left.map(|left| Instant::now() + Duration::from_millis((left as u64 / 4).max(20)));
                    if let Some(sooner) = renewal.filter(|&it| it < due.deadline()) {
                        due.as_mut().reset(sooner);
                    }
                    self.on_response(response);
                }
                () = &mut due => {
                    _ = reports.send(Vec::new());
                    due.as_mut().reset(Instant::now() + QUIET);
                }
            }
        }
    }

    fn greeting(&self, reports: mpsc::UnboundedSender<Vec<pb::NodeAllocation>>) -> pb::RunJobsRequest {
        let (allocations, node) = (&mut *self.allocations.lock(), self.node());
        allocations.by_id.retain(|_, local| local.is_held());
        allocations.reports = Some(reports);
        let listed = |is_vacated| {
            let some =
                allocations.by_id.iter().filter(|(_, local)| local.vacated.is_cancelled() == is_vacated);
            some.map(|(id, local)| local.report(&node, id)).collect()
        };
        pb::RunJobsRequest {
            occupied: listed(false),
            vacated: listed(true),
            instance: self
                .report
                .borrow()
                .agent
                .as_ref()
                .map(|agent| agent.instance.clone())
                .unwrap_or_default(),
            clock_ms: Moment::now().ms(),
            renew: true,
            nodes: vec![node],
        }
    }
}
