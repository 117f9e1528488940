//! A live broker that is given made-up nodes.

mod answer;
mod heartbeats;
mod pipeline;
pub mod wire;

use allotment_api::pb::{self, operator_service_client::OperatorServiceClient};
use allotment_client::{Brokers, Channel, Endpoint};
use allotment_resources::text::printable;
use tonic::Code;

pub use answer::{Answer, Grant};
pub use heartbeats::Heartbeats;
pub use pipeline::Pipeline;

/// Why a run against a live broker stopped.
#[derive(Debug, thiserror::Error)]
pub enum LiveError {
    #[error("no broker answers at {0}; start one with `allot serve`, or check --broker")]
    Unreachable(String),
    #[error(
        "the broker has nodes ({0}), and real work could land on the made-up ones that this adds; \
         start an empty broker with `allot serve --data-dir NEW_DIR`"
    )]
    HasNodes(i64),
    #[error("the broker refused a node: {}", printable(.0))]
    NodeRefused(String),
    #[error("a call to the broker failed: {}", printable(.0))]
    Call(String),
    #[error("the broker closed a stream before it had answered")]
    Closed,
    #[error("the ledger does not balance: {0}")]
    Unbalanced(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<tonic::Status> for LiveError {
    fn from(status: tonic::Status) -> Self {
        Self::Call(format!("{} ({:?})", status.message(), status.code()))
    }
}

/// A broker that had no nodes when it was reached.
pub struct EmptyBroker {
    endpoint: Endpoint,
    pub channel: Channel,
    pub policy: String,
}

impl EmptyBroker {
    /// Uses the first address that answers.
    pub async fn connect(brokers: &Brokers) -> Result<Self, LiveError> {
        for endpoint in brokers.endpoints() {
            let channel = endpoint.connect_lazy();
            let mut operator = OperatorServiceClient::new(channel.clone());
            let asking = operator.get_status(pb::GetStatusRequest { leader_only: true });
            let status = match tokio::time::timeout(FIRST_ANSWER, asking).await {
                Ok(Ok(status)) => status.into_inner(),
                Ok(Err(refusal))
                    if matches!(refusal.code(), Code::Unauthenticated | Code::PermissionDenied) =>
                {
                    return Err(refusal.into());
                }
                _ => continue,
            };
            if status.nodes > 0 {
                return Err(LiveError::HasNodes(status.nodes));
            }
            return Ok(Self { endpoint, channel, policy: status.policy });
        }
        Err(LiveError::Unreachable(brokers.to_string()))
    }

    /// A connection of its own, which does not queue behind the load on another.
    pub fn another_channel(&self) -> Channel {
        self.endpoint.connect_lazy()
    }

    pub fn operator(&self) -> OperatorServiceClient<Channel> {
        OperatorServiceClient::new(self.channel.clone())
    }

    pub async fn status(&self) -> Result<pb::GetStatusResponse, LiveError> {
        Ok(self.operator().get_status(pb::GetStatusRequest { leader_only: true }).await?.into_inner())
    }
}

/// As long as every client command waits for a silent address.
const FIRST_ANSWER: std::time::Duration = std::time::Duration::from_secs(2);
