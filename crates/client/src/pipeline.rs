//! The stream that carries many operations without a round trip each.

use std::time::Duration;

use allotment_proto::pb::{self, launcher_service_client::LauncherServiceClient as Stub, operation::Call};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{
    Client, Error, Request,
    message::{message, millis},
    retry::Miss,
};

/// The most operations that the API takes in one message.
const OPERATIONS_PER_MESSAGE: usize = 4096;
/// Enough to keep the connection busy while the caller builds its next message.
const QUEUED_MESSAGES: usize = 8;

/// One call on a [pipeline](Client::pipeline). It is safe to send again, as is a clone of it.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Operation(pb::Operation);

impl Operation {
    /// Like [`Client::request`], but one that [waits](Request::wait) has its place as its outcome. Send it again
    /// within the broker's `wait_grace` to keep that place, and to collect the grant.
    pub fn request(request: &Request) -> Self {
        Self::of(Call::Request(request.clone().into_call(false)))
    }

    /// Like [`Client::release`].
    pub fn release(id: impl Into<String>) -> Self {
        Self::of(Call::Release(message!(ReleaseRequest { id: id.into() })))
    }

    /// Like [`Client::renew`].
    pub fn renew(id: impl Into<String>, ttl: Option<Duration>) -> Self {
        Self::of(Call::Renew(message!(RenewRequest { ids: vec![id.into()], ttl_ms: ttl.map(millis) })))
    }

    /// A number of your choice, which the outcome carries back.
    pub fn tag(mut self, tag: u64) -> Self {
        self.0.tag = tag;
        self
    }

    fn of(call: Call) -> Self {
        Self(message!(Operation { call: Some(call) }))
    }
}

/// Sends operations. Dropping it ends the pipeline, once every outcome has been received.
#[derive(Debug)]
pub struct PipelineSender {
    client: Client,
    messages: mpsc::Sender<pb::PipelineRequest>,
}

/// Receives one outcome for each operation, in order. A broker stops reading operations while
/// their outcomes are not read.
#[derive(Debug)]
pub struct PipelineReceiver {
    client: Client,
    responses: Streaming<pb::PipelineResponse>,
}

impl Client {
    /// Opens a pipeline, for launchers that make thousands of calls a second.
    ///
    /// Unlike the other calls it repeats nothing. When the pipeline breaks, open another and send again each
    /// [`Operation`] that has no outcome.
    pub async fn pipeline(&self) -> Result<(PipelineSender, PipelineReceiver), Error> {
        let open = async |channel| {
            let (messages, queue) = mpsc::channel(QUEUED_MESSAGES);
            let responses = Stub::new(channel).pipeline(ReceiverStream::new(queue)).await?;
            Ok((messages, responses.into_inner()))
        };
        let (messages, responses) = self.retry(self.timeout(), open).await?;
        Ok((
            PipelineSender { client: self.clone(), messages },
            PipelineReceiver { client: self.clone(), responses },
        ))
    }
}

impl PipelineSender {
    /// Queues any number of operations, and waits while the broker is behind.
    pub async fn send(&mut self, operations: impl IntoIterator<Item = Operation>) -> Result<(), Error> {
        let mut operations = operations.into_iter().map(|operation| operation.0).peekable();
        while operations.peek().is_some() {
            let operations = operations.by_ref().take(OPERATIONS_PER_MESSAGE).collect();
            if self.messages.send(message!(PipelineRequest { operations })).await.is_err() {
                return Err(self
                    .client
                    .unreachable(&Miss::Broken("the pipeline is closed".to_owned()), true));
            }
        }
        Ok(())
    }
}

impl PipelineReceiver {
    /// The next outcomes, or `None` at the end. It is cancel safe.
    pub async fn next(&mut self) -> Result<Option<Vec<pb::Outcome>>, Error> {
        let response = self.responses.message().await.map_err(|status| self.client.broken(&status))?;
        Ok(response.map(|response| response.outcomes))
    }
}
