//! The launchers' pipelined stream, in batches whose items are encoded and decoded one at a time.

use allotment_api::raw_messages::{Encoded, ITEMS};
use allotment_api::{Fields, pb};
use allotment_client::Channel;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::{Answer, LiveError, wire};

/// Sending never waits, so the caller bounds what it has in flight.
pub struct Pipeline {
    requests: mpsc::UnboundedSender<Encoded>,
    responses: Streaming<Encoded>,
}

impl Pipeline {
    pub const PATH: &str = "/allot.v1.LauncherService/Pipeline";
    /// Large enough to hide the cost of a message, and small enough that the broker decides one
    /// while the next is written.
    pub const BATCH: usize = 512;
    /// Holds a batch of usual requests.
    const BUFFER_BYTES: usize = 64 * Self::BATCH;

    pub async fn open(channel: Channel) -> Result<Self, LiveError> {
        let (requests, outgoing) = mpsc::unbounded_channel();
        let responses = wire::streaming(channel, Self::PATH, UnboundedReceiverStream::new(outgoing)).await?;
        Ok(Self { requests, responses })
    }

    /// A message of the operations, and their number.
    pub fn encode(operations: impl Iterator<Item = pb::Operation>) -> (Encoded, usize) {
        let mut message = Fields::with_capacity(Self::BUFFER_BYTES);
        let count = operations.map(|operation| message.message(ITEMS, &operation)).count();
        (message.into(), count)
    }

    /// Sends the operations, if there are any, as one message, and counts them.
    pub fn send(&mut self, operations: impl Iterator<Item = pb::Operation>) -> usize {
        let (message, count) = Self::encode(operations);
        if count > 0 {
            // If the stream is gone, `receive` says why.
            let _ = self.requests.send(message);
        }
        count
    }

    /// Hands the next answers to `each`, with their tags. Cancelling it loses none.
    pub async fn receive(&mut self, each: impl FnMut(u64, Answer)) -> Result<(), LiveError> {
        Answer::decode_all(&self.responses.message().await?.ok_or(LiveError::Closed)?, each)
    }
}
