//! A launcher's pipelined stream.

use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::pb::{self, operation::Call};
use crate::{Answer, Rpc, soon};

pub struct Pipeline {
    requests: mpsc::UnboundedSender<pb::PipelineRequest>,
    responses: Streaming<pb::PipelineResponse>,
}

pub fn request_call(request: pb::ResourceRequest) -> Call {
    Call::Request(pb::RequestResourcesRequest { request: Some(request), ..Default::default() })
}

pub fn release_call(id: &str) -> Call {
    Call::Release(pb::ReleaseRequest { id: id.into(), ..Default::default() })
}

impl Pipeline {
    pub async fn open(rpc: &Rpc) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        let responses =
            rpc.launcher().pipeline(UnboundedReceiverStream::new(receiver)).await.unwrap().into_inner();
        Self { requests, responses }
    }

    /// Sends one message.
    pub fn send(&self, operations: Vec<pb::Operation>) {
        // If the stream has ended, the response says why.
        _ = self.requests.send(pb::PipelineRequest { operations });
    }

    /// Reads until there are `count` outcomes.
    pub async fn outcomes(&mut self, count: usize) -> Result<Vec<pb::Outcome>, Status> {
        let mut outcomes = Vec::new();
        while outcomes.len() < count {
            let response = soon("outcomes", self.responses.message()).await?;
            outcomes.extend(response.ok_or_else(|| Status::cancelled("the stream ended"))?.outcomes);
        }
        Ok(outcomes)
    }

    /// Sends `calls` as one message, and checks that each gets its outcome, in order.
    pub async fn call(&mut self, calls: impl IntoIterator<Item = Call>) -> Result<Vec<pb::Outcome>, Status> {
        let operations: Vec<_> =
            calls.into_iter().zip(0..).map(|(call, tag)| pb::Operation { tag, call: Some(call) }).collect();
        let count = operations.len();
        self.send(operations);
        let outcomes = self.outcomes(count).await?;
        assert!(outcomes.iter().map(|outcome| outcome.tag).eq(0..count as u64), "outcomes out of order");
        Ok(outcomes)
    }

    pub async fn grant_all(
        &mut self,
        requests: impl IntoIterator<Item = pb::ResourceRequest>,
    ) -> Vec<pb::Allocation> {
        let outcomes = self.call(requests.into_iter().map(request_call)).await.unwrap();
        outcomes.into_iter().map(Answer::granted).collect()
    }

    /// Has all of `requests` granted, then releases them: two events for each.
    pub async fn cycle(&mut self, requests: impl IntoIterator<Item = pb::ResourceRequest>) {
        let granted = self.grant_all(requests).await;
        for outcome in self.call(granted.iter().map(|allocation| release_call(&allocation.id))).await.unwrap()
        {
            assert!(matches!(outcome.result, Some(pb::outcome::Result::Release(_))), "{outcome:?}");
        }
    }
}
