//! The Profile stream, on the connection on which the heartbeats are accepted.
//!
//! A message waits for the answer to the last, so a broker that reads none cannot have the connection's
//! window filled with them, which the heartbeats need too.

use std::convert::Infallible;
use std::thread::Thread;
use std::time::Duration;

use allotment_api::pb::{self, agent_service_client::AgentServiceClient};
use allotment_client::Channel;
use allotment_resources::text::printable;
use allotment_supervisor::jittered;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::orders::Orders;
use crate::evaluators::Evaluators;

/// Far longer than a broker takes that still answers heartbeats.
const PATIENCE: Duration = Duration::from_secs(30);
/// Between calls. Jitter may double it.
const PAUSE: Duration = Duration::from_millis(500);
/// A stream's first answer holds every custom rule that runs here, each of up to 128 KiB.
const MAX_RESPONSE: usize = 64 << 20;

pub struct Link {
    pub node: String,
    pub instance: String,
    pub orders: watch::Sender<Option<Orders>>,
    /// To wake when the list changes.
    pub sampler: Option<Thread>,
    /// An empty one asks for the list.
    pub batches: mpsc::Receiver<Vec<pb::Samples>>,
    pub evaluators: Evaluators,
}

impl Link {
    pub async fn run(mut self, mut connections: watch::Receiver<Option<Channel>>) {
        loop {
            let connection = connections.borrow_and_update().clone();
            let use_it = async {
                match connection {
                    Some(channel) => self.keep_calling(channel).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                changed = connections.changed() => if changed.is_err() { return },
                never = use_it => match never {},
            }
        }
    }

    async fn keep_calling(&mut self, channel: Channel) -> Infallible {
        let mut warned = false;
        loop {
            let Err(status) = self.converse(channel.clone()).await;
            let cause = printable(status.message());
            match status.code() {
                Code::InvalidArgument if !std::mem::replace(&mut warned, true) => {
                    tracing::warn!("the broker refuses this node's usage: {cause}");
                }
                _ => tracing::debug!("the stream of usage has ended: {cause}"),
            }
            sleep(jittered(PAUSE)).await;
        }
    }

    async fn converse(&mut self, channel: Channel) -> Result<Infallible, Status> {
        let silent = || Status::deadline_exceeded("no answer");
        // They would pass for present usage.
        while self.batches.try_recv().is_ok() {}
        let (requests, outgoing) = mpsc::channel(1);
        requests.try_send(self.request(Vec::new(), true)).expect("a new channel has room");
        let mut client = AgentServiceClient::new(channel).max_decoding_message_size(MAX_RESPONSE);
        let call = timeout(PATIENCE, client.profile(ReceiverStream::new(outgoing))).await;
        let mut responses = call.map_err(|_| silent())??.into_inner();
        // The report period is known while no answer is awaited.
        let (mut sent, mut period) = (Instant::now(), None);
        loop {
            // An answer may have come unasked, before the last message had left.
            let may_send = period.is_some() && requests.capacity() > 0;
            let samples = tokio::select! {
                response = responses.message() => {
                    period = Some(self.heed(response?.ok_or_else(|| Status::unavailable("the broker ended it"))?));
                    continue;
                }
                Some(batch) = self.batches.recv(), if may_send => batch,
                () = self.evaluators.changed(), if may_send => Vec::new(),
                () = sleep_until(sent + period.filter(|_| may_send).unwrap_or(PATIENCE)) => {
                    if may_send { Vec::new() } else { return Err(silent()) }
                }
            };
            requests
                .try_send(self.request(samples, false))
                .map_err(|_| Status::unavailable("it takes no more"))?;
            (sent, period) = (Instant::now(), None);
        }
    }

    fn request(&mut self, samples: Vec<pb::Samples>, is_first: bool) -> pb::ProfileRequest {
        let results = self.evaluators.results(is_first);
        pb::ProfileRequest { node: self.node.clone(), instance: self.instance.clone(), samples, results }
    }

    /// Returns the longest time between messages.
    fn heed(&mut self, mut response: pb::ProfileResponse) -> Duration {
        let orders = Orders::after(self.orders.borrow().as_ref(), &mut response);
        let period = orders.report_period;
        self.orders.send_replace(Some(orders));
        if let Some(sampler) = self.sampler.as_ref().filter(|_| response.has_grants) {
            sampler.unpark();
        }
        self.evaluators.follow(response.evaluations);
        period
    }
}
