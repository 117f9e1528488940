//! The calls that make up a case.

use std::cell::Cell;
use std::time::{Duration, Instant};

use allotment_api::pb::launcher_service_client::LauncherServiceClient;
use allotment_api::pb::{self, operation::Call, request_resources_response};
use allotment_sim::bench::SETUP_WINDOW;
use allotment_sim::live::{Answer, EmptyBroker, Pipeline};
use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::scale::cluster::{ask, granted, release};

/// After each grant and each release of the trickle, which makes about 20 of each a second.
const TRICKLE_PAUSE: Duration = Duration::from_millis(23);
/// A cycle's grant ends long before any reservation starts, so backfill lets it pass the queue.
const CYCLE_WALLTIME_MS: i64 = 60_000;
/// Enough that thousands join the queue within a second or two, and too few to be a flood.
const ENQUEUES_IN_FLIGHT: usize = 8;
const POLL_PERIOD: Duration = Duration::from_millis(10);

pub fn node_name(number: usize) -> String {
    format!("n{number:06}")
}

/// A place below `count` that is far from that of the number before. The factor is a prime, so each comes up.
pub fn scattered(number: usize, count: usize) -> usize {
    number * 7919 % count
}

pub struct Client {
    pub broker: EmptyBroker,
    nodes: usize,
    cycles: Cell<usize>,
}

impl Client {
    pub fn new(broker: EmptyBroker, nodes: usize) -> Self {
        Self { broker, nodes, cycles: Cell::new(0) }
    }

    /// Returns the ids of the allocations.
    pub async fn grant_all(
        &self,
        requests: impl Iterator<Item = pb::ResourceRequest>,
    ) -> Result<Vec<String>> {
        let call = |request| pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
        self.pipeline(requests.map(call).map(Call::Request)).await
    }

    pub async fn release_all(&self, ids: &[String]) -> Result<()> {
        let call = |id: &String| Call::Release(pb::ReleaseRequest { id: id.clone(), ..Default::default() });
        self.pipeline(ids.iter().map(call)).await.map(drop)
    }

    /// Takes ids off the front and releases each by a call of its own, for at most `duration`. Returns the
    /// releases a second.
    pub async fn release_one_by_one(&self, ids: &mut &[String], duration: Duration) -> Result<f64> {
        let (start, before) = (Instant::now(), ids.len());
        while start.elapsed() < duration
            && let Some(id) = ids.split_off_first()
        {
            release(&self.broker.channel, id.clone()).await?;
        }
        Ok((before - ids.len()) as f64 / start.elapsed().as_secs_f64())
    }

    /// Fails unless each of them has to wait.
    pub async fn enqueue(&self, requests: impl Iterator<Item = pb::ResourceRequest>) -> Result<()> {
        let enqueue = async |(number, request)| {
            let request = Some(pb::ResourceRequest { key: format!("waiting-{number}"), ..request });
            let call =
                pb::RequestResourcesRequest { request, dry_run: false, wait: Some(pb::Wait::default()) };
            match self.launcher().request_resources(call).await?.into_inner().result {
                Some(request_resources_response::Result::Waiting(_)) => Ok(()),
                Some(request_resources_response::Result::Rejection(it)) => bail!("rejected: {}", it.message),
                _ => bail!("a request that was to wait is granted"),
            }
        };
        stream::iter(requests.enumerate())
            .map(enqueue)
            .buffer_unordered(ENQUEUES_IN_FLIGHT)
            .try_collect()
            .await
    }

    /// Returns the rejection, if it is refused.
    pub async fn book(&self, call: pb::BookRequest) -> Result<Option<pb::Rejection>> {
        Ok(match self.launcher().book(call).await?.into_inner().result {
            Some(pb::book_response::Result::Rejection(it)) => Some(it),
            _ => None,
        })
    }

    /// Fails unless each of them is made.
    pub async fn book_all(&self, calls: impl Iterator<Item = pb::BookRequest>) -> Result<()> {
        let book = async |call| self.book(call).await?.map_or(Ok(()), |it| bail!("refused: {}", it.message));
        stream::iter(calls).map(book).buffer_unordered(ENQUEUES_IN_FLIGHT).try_collect().await
    }

    /// Real changes on ever other nodes, after which a planner cannot just repeat its last answer.
    pub async fn trickle(&self, duration: Duration) -> Result<f64> {
        self.cycle(duration, Some(TRICKLE_PAUSE)).await
    }

    /// Takes a CPU and releases it, one call at a time. Returns the cycles a second.
    pub async fn cycle(&self, duration: Duration, pause: Option<Duration>) -> Result<f64> {
        let (start, before) = (Instant::now(), self.cycles.get());
        let pause = async || {
            if let Some(pause) = pause {
                sleep(pause).await;
            }
        };
        while start.elapsed() < duration {
            let number = self.cycles.replace(self.cycles.get() + 1);
            let request = pb::ResourceRequest {
                preferred_nodes: vec![node_name(scattered(number, self.nodes))],
                walltime_ms: Some(CYCLE_WALLTIME_MS),
                ..Default::default()
            };
            let id = granted(ask(&self.broker.channel, request).await?).context("a free CPU is refused")?;
            pause().await;
            release(&self.broker.channel, id).await?;
            pause().await;
        }
        Ok((self.cycles.get() - before) as f64 / start.elapsed().as_secs_f64())
    }

    /// Lists the whole queue on a new connection, as `allot queue` does, and counts its requests. `on_page`
    /// is called as each page arrives.
    pub async fn list_queue(&self, mut on_page: impl FnMut()) -> Result<usize> {
        let channel = self.broker.another_channel();
        let mut operator = pb::operator_service_client::OperatorServiceClient::new(channel);
        let (mut call, mut listed) = (pb::ListQueueRequest::default(), 0);
        loop {
            let page = operator.list_queue(call.clone()).await?.into_inner();
            on_page();
            listed += page.requests.len();
            if page.next_page_token.is_empty() {
                return Ok(listed);
            }
            call.page_token = page.next_page_token;
        }
    }

    pub async fn until_revoked(&self, id: &str) -> Result<()> {
        loop {
            let response =
                self.launcher().get_allocation(pb::GetAllocationRequest { id: id.to_owned() }).await?;
            if response.into_inner().allocation.is_some_and(|allocation| allocation.revoked) {
                return Ok(());
            }
            sleep(POLL_PERIOD).await;
        }
    }

    /// Returns the status from then.
    pub async fn until_none_waits(&self) -> Result<pb::GetStatusResponse> {
        loop {
            let status = self.broker.status().await?;
            if status.waiting == 0 {
                return Ok(status);
            }
            sleep(POLL_PERIOD).await;
        }
    }

    fn launcher(&self) -> LauncherServiceClient<allotment_client::Channel> {
        LauncherServiceClient::new(self.broker.channel.clone())
    }

    /// Returns the ids of what is granted, and fails if anything is rejected.
    async fn pipeline(&self, calls: impl Iterator<Item = Call>) -> Result<Vec<String>> {
        let mut pipeline = Pipeline::open(self.broker.channel.clone()).await?;
        let mut operations = calls.map(|call| pb::Operation { tag: 0, call: Some(call) });
        let (mut ids, mut in_flight, mut rejected) = (Vec::new(), 0, 0);
        loop {
            while in_flight < SETUP_WINDOW
                && let sent @ 1.. = pipeline.send(operations.by_ref().take(Pipeline::BATCH))
            {
                in_flight += sent;
            }
            if in_flight == 0 {
                ensure!(rejected == 0, "{rejected} requests that were to fill the cluster are rejected");
                return Ok(ids);
            }
            let record = |_, answer| {
                in_flight -= 1;
                match answer {
                    Answer::Granted(grant) => ids.push(grant.id),
                    Answer::Rejected => rejected += 1,
                    Answer::Released => {}
                }
            };
            pipeline.receive(record).await?;
        }
    }
}
