//! Lets the calls that a client makes at the same time travel together.
//!
//! A unary call costs both sides many times what its operation does. A few at once go as they are, so that nothing
//! delays them. The others gather while the batches before them are under way.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use allotment_proto::pb::{
    self, job_service_client::JobServiceClient, launcher_service_client::LauncherServiceClient,
    operation::Call, outcome, submit_response,
};
use prost::Message;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::{Response, Status};

use crate::Channel;
use crate::message::message;

/// Calls that may be under way before the next ones gather.
const MOST_ALONE: usize = 2;
/// One for each of the steps that overlap: at the client, at the ledger, and at the disk.
const BATCHES_UNDER_WAY: usize = 3;

/// Those of one connection.
#[derive(Debug, Default)]
pub(crate) struct Batchers {
    operations: Batcher<Call>,
    submissions: Batcher<pb::SubmitRequest>,
}

/// `None` if the broker leaves it to a call of its own.
type Answer<C> = Result<Option<<C as Batched>::Answer>, Status>;
type Queued<C> = (C, oneshot::Sender<Answer<C>>);

pub(crate) trait Batched: Sized + Send + 'static {
    type Answer: Send;
    /// That the API takes in one call.
    const MOST: usize;
    /// In bytes, so that a whole batch is well under gRPC's 4 MiB.
    const LONGEST: usize = (3 << 20) / Self::MOST;

    fn send_all(
        to: Channel,
        calls: Vec<Self>,
    ) -> impl Future<Output = Result<Vec<Answer<Self>>, Status>> + Send;
}

#[derive(Debug)]
struct Batcher<C: Batched> {
    under_way: AtomicUsize,
    queue: OnceLock<mpsc::UnboundedSender<Queued<C>>>,
}

impl<C: Batched> Default for Batcher<C> {
    fn default() -> Self {
        Self { under_way: AtomicUsize::new(0), queue: OnceLock::new() }
    }
}

/// Counts a call for as long as it is awaited.
struct UnderWay<'a>(&'a AtomicUsize);

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<C: Batched> Batcher<C> {
    /// `alone` makes the call by itself. It is boxed, since that is the rare case where size matters.
    async fn send<F: Future<Output = Result<C::Answer, Status>>>(
        &self,
        to: &Channel,
        bytes: usize,
        call: impl FnOnce() -> C,
        alone: impl FnOnce() -> F,
    ) -> Result<C::Answer, Status> {
        let others = self.under_way.fetch_add(1, Ordering::Relaxed);
        let _counted = UnderWay(&self.under_way);
        if others >= MOST_ALONE && bytes <= C::LONGEST {
            let (answer, answered) = oneshot::channel();
            _ = self.queue.get_or_init(|| start(to.without_batchers())).send((call(), answer));
            // No answer comes once the runtime that gathers them has ended.
            if let Some(answer) = answered.await.unwrap_or(Ok(None))? {
                return Ok(answer);
            }
        }
        Box::pin(alone()).await
    }
}

/// The task ends with its batcher.
fn start<C: Batched>(to: Channel) -> mpsc::UnboundedSender<Queued<C>> {
    let (queue, mut queued) = mpsc::unbounded_channel::<Queued<C>>();
    tokio::spawn(async move {
        let (turns, mut batch) = (Arc::new(Semaphore::new(BATCHES_UNDER_WAY)), Vec::new());
        while let Ok(turn) = turns.clone().acquire_owned().await
            && queued.recv_many(&mut batch, C::MOST).await > 0
        {
            let (calls, askers): (Vec<_>, Vec<_>) = batch.drain(..).filter(|it| !it.1.is_closed()).unzip();
            let sending = C::send_all(to.clone(), calls);
            tokio::spawn(async move {
                match sending.await {
                    Ok(answers) => askers.into_iter().zip(answers).for_each(|(asker, it)| _ = asker.send(it)),
                    // A broker of an earlier release. The calls then go alone.
                    Err(status) if status.code() == tonic::Code::Unimplemented => {}
                    Err(status) => askers.into_iter().for_each(|asker| _ = asker.send(Err(status.clone()))),
                }
                drop(turn);
            });
        }
    });
    queue
}

fn status(failure: pb::Failure) -> Status {
    allotment_proto::status(failure.code.into(), failure.reason(), failure.message, None)
}

impl Batched for Call {
    type Answer = outcome::Result;
    const MOST: usize = 1024;

    async fn send_all(to: Channel, calls: Vec<Self>) -> Result<Vec<Answer<Self>>, Status> {
        let operations = calls.into_iter().map(|call| message!(Operation { call: Some(call) })).collect();
        let mut stub = LauncherServiceClient::new(to).max_decoding_message_size(usize::MAX);
        let outcomes = stub.batch(message!(PipelineRequest { operations })).await?.into_inner().outcomes;
        let answer = |outcome: pb::Outcome| match outcome.result {
            Some(outcome::Result::Failure(failure)) => Err(status(failure)),
            result => Ok(result),
        };
        Ok(outcomes.into_iter().map(answer).collect())
    }
}

impl Batched for pb::SubmitRequest {
    type Answer = pb::SubmitResponse;
    const MOST: usize = 256;

    async fn send_all(to: Channel, submissions: Vec<Self>) -> Result<Vec<Answer<Self>>, Status> {
        let mut stub = JobServiceClient::new(to).max_decoding_message_size(usize::MAX);
        let answers =
            stub.submit_batch(message!(SubmitBatchRequest { submissions })).await?.into_inner().answers;
        let answer = |answer: pb::SubmitResponse| match answer.result {
            Some(submit_response::Result::Failure(failure)) => Err(status(failure)),
            _ => Ok(Some(answer)),
        };
        Ok(answers.into_iter().map(answer).collect())
    }
}

/// Each is one attempt at the call of that name.
impl Channel {
    pub(crate) async fn request(
        self,
        call: &pb::RequestResourcesRequest,
    ) -> Result<pb::RequestResourcesResponse, Status> {
        let alone = async || {
            let response = LauncherServiceClient::new(self.clone()).request_resources(call.clone()).await?;
            Ok(outcome::Result::Request(response.into_inner()))
        };
        // A viewer may make a dry run, but no batch.
        let bytes = if call.dry_run { usize::MAX } else { call.encoded_len() };
        match self.batchers.operations.send(&self, bytes, || Call::Request(call.clone()), alone).await? {
            outcome::Result::Request(response) => Ok(response),
            _ => Err(mismatch()),
        }
    }

    pub(crate) async fn release(self, call: &pb::ReleaseRequest) -> Result<pb::ReleaseResponse, Status> {
        let alone = async || {
            let response = LauncherServiceClient::new(self.clone()).release(call.clone()).await?;
            Ok(outcome::Result::Release(response.into_inner()))
        };
        match self
            .batchers
            .operations
            .send(&self, call.id.len(), || Call::Release(call.clone()), alone)
            .await?
        {
            outcome::Result::Release(response) => Ok(response),
            _ => Err(mismatch()),
        }
    }

    pub(crate) async fn submit(self, call: &pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
        let alone =
            async || JobServiceClient::new(self.clone()).submit(call.clone()).await.map(Response::into_inner);
        self.batchers.submissions.send(&self, call.encoded_len(), || call.clone(), alone).await
    }
}

fn mismatch() -> Status {
    Status::internal("the answer is to another kind of operation")
}
