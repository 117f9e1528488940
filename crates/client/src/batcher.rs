//! Lets the calls that a client makes at the same time travel together.
//!
//! A unary call costs both sides many times what its operation does. A few at once go as they are, so that nothing
//! delays them. The others gather while the batches before them are under way. Each is encoded and decoded by its own
//! task, which has it in the cache.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use allotment_proto::pb::{
    self, job_service_client::JobServiceClient, launcher_service_client::LauncherServiceClient, outcome,
    submit_response,
};
use prost::Message;
use prost::bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::Status;
use tonic::codegen::http::uri::PathAndQuery;

use crate::Channel;

/// Calls that may be under way before the next ones gather.
const MOST_ALONE: usize = 2;
/// One for each of the steps that overlap: at the client, at the ledger, and at the disk.
const BATCHES_UNDER_WAY: usize = 3;
/// Splitting fewer calls than this costs more than their overlap gains.
const SMALLEST_SPLIT: usize = 64;
/// Well under gRPC's 4 MiB.
const BATCH_BYTES: usize = 3 << 20;
/// The fields of an `Operation`.
const REQUEST: u32 = 2;
const RELEASE: u32 = 3;

/// Those of one connection.
#[derive(Debug)]
pub(crate) struct Batchers {
    operations: Batcher,
    submissions: Batcher,
}

impl Default for Batchers {
    fn default() -> Self {
        let batcher = |path, most| Batcher { path, most, under_way: Arc::default(), queue: OnceLock::new() };
        Self {
            operations: batcher("/allot.v1.LauncherService/Batch", 1024),
            submissions: batcher("/allot.v1.JobService/SubmitBatch", 256),
        }
    }
}

/// The request and the response of either call.
#[derive(Message)]
struct Batch {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    items: Vec<Bytes>,
}

type Queued = (Bytes, oneshot::Sender<Result<Bytes, Status>>);

#[derive(Debug)]
struct Batcher {
    path: &'static str,
    /// That the API takes in one call.
    most: usize,
    under_way: Arc<AtomicUsize>,
    queue: OnceLock<mpsc::UnboundedSender<Queued>>,
}

/// Counts a call until it is dropped.
struct Turn<'a> {
    batcher: &'a Batcher,
    is_alone: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.batcher.under_way.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Turn<'_> {
    /// `None` if the call is to be made by itself.
    async fn share<A: Message + Default>(
        &self,
        to: &Channel,
        encode: impl FnOnce() -> Vec<u8>,
    ) -> Result<Option<A>, Status> {
        let item = (!self.is_alone).then(encode).filter(|item| item.len() <= BATCH_BYTES / self.batcher.most);
        let Some(item) = item else { return Ok(None) };
        let (answer, answered) = oneshot::channel();
        _ = self.batcher.queue.get_or_init(|| self.batcher.start(to)).send((item.into(), answer));
        // None comes once the runtime that gathers calls has ended.
        let Ok(answer) = answered.await else { return Ok(None) };
        A::decode(&*answer?).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Batcher {
    fn turn(&self) -> Turn<'_> {
        Turn { batcher: self, is_alone: self.under_way.fetch_add(1, Ordering::Relaxed) < MOST_ALONE }
    }

    /// The task ends with its batcher.
    fn start(&self, to: &Channel) -> mpsc::UnboundedSender<Queued> {
        let (queue, mut queued) = mpsc::unbounded_channel::<Queued>();
        let (to, path, most, under_way) =
            (to.without_batchers(), self.path, self.most, self.under_way.clone());
        let size =
            move || (under_way.load(Ordering::Relaxed) / BATCHES_UNDER_WAY + 1).clamp(SMALLEST_SPLIT, most);
        tokio::spawn(async move {
            let (permits, mut batch) = (Arc::new(Semaphore::new(BATCHES_UNDER_WAY)), Vec::new());
            while let Ok(permit) = permits.clone().acquire_owned().await
                && queued.recv_many(&mut batch, size()).await > 0
            {
                let (items, askers): (_, Vec<_>) = batch.drain(..).filter(|it| !it.1.is_closed()).unzip();
                let sending = send(to.clone(), path, Batch { items });
                tokio::spawn(async move {
                    match sending.await {
                        Ok(answers) => {
                            askers.into_iter().zip(answers.items).for_each(|(to, it)| _ = to.send(Ok(it)))
                        }
                        Err(status) => askers.into_iter().for_each(|to| _ = to.send(Err(status.clone()))),
                    }
                    drop(permit);
                });
            }
        });
        queue
    }
}

async fn send(to: Channel, path: &'static str, batch: Batch) -> Result<Batch, Status> {
    let mut grpc = tonic::client::Grpc::new(to).max_decoding_message_size(usize::MAX);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let (call, codec) = (tonic::Request::new(batch), tonic_prost::ProstCodec::default());
    Ok(grpc.unary(call, PathAndQuery::from_static(path), codec).await?.into_inner())
}

fn operation(field: u32, call: &impl Message) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(prost::encoding::message::encoded_len(field, call));
    prost::encoding::message::encode(field, call, &mut bytes);
    bytes
}

fn status(failure: pb::Failure) -> Status {
    allotment_proto::status(failure.code.into(), failure.reason(), failure.message, None)
}

/// Each is one attempt at the call of that name. The unary calls are boxed, so that a thousand tasks that share batches do
/// not each carry their state.
impl Channel {
    pub(crate) async fn request(
        self,
        call: &pb::RequestResourcesRequest,
    ) -> Result<pb::RequestResourcesResponse, Status> {
        let mut turn = self.batchers.operations.turn();
        // A viewer may make a dry run, but no batch.
        turn.is_alone |= call.dry_run;
        match turn.share::<pb::Outcome>(&self, || operation(REQUEST, call)).await?.and_then(|it| it.result) {
            Some(outcome::Result::Request(response)) => return Ok(response),
            Some(outcome::Result::Failure(failure)) => return Err(status(failure)),
            _ => {}
        }
        let alone = Box::pin(async {
            LauncherServiceClient::new(self.clone()).request_resources(call.clone()).await
        });
        Ok(alone.await?.into_inner())
    }

    pub(crate) async fn release(self, call: &pb::ReleaseRequest) -> Result<pb::ReleaseResponse, Status> {
        let turn = self.batchers.operations.turn();
        match turn.share::<pb::Outcome>(&self, || operation(RELEASE, call)).await?.and_then(|it| it.result) {
            Some(outcome::Result::Release(response)) => return Ok(response),
            Some(outcome::Result::Failure(failure)) => return Err(status(failure)),
            _ => {}
        }
        let alone = Box::pin(async { LauncherServiceClient::new(self.clone()).release(call.clone()).await });
        Ok(alone.await?.into_inner())
    }

    pub(crate) async fn submit(self, call: &pb::SubmitRequest) -> Result<pb::SubmitResponse, Status> {
        let turn = self.batchers.submissions.turn();
        if let Some(answer) = turn.share::<pb::SubmitResponse>(&self, || call.encode_to_vec()).await? {
            return match answer.result {
                Some(submit_response::Result::Failure(failure)) => Err(status(failure)),
                _ => Ok(answer),
            };
        }
        let alone = Box::pin(async { JobServiceClient::new(self.clone()).submit(call.clone()).await });
        Ok(alone.await?.into_inner())
    }
}
