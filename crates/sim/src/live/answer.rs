//! The launcher service's answers, cut down to the fields that a generator reads. The tags are those of
//! `launcher.proto` and `allocation.proto`.

use allotment_api::pb;
use allotment_api::raw_messages::{Encoded, next_item};
use prost::Message;

use super::LiveError;

/// What became of a request or a release.
pub enum Answer {
    Granted(Grant),
    Rejected,
    Released,
}

impl Answer {
    /// Hands each outcome of a `PipelineResponse` to `each`, with its tag.
    pub fn decode_all(message: &Encoded, mut each: impl FnMut(u64, Self)) -> Result<(), LiveError> {
        let (mut rest, garbled) =
            (&*message.0, |error: prost::DecodeError| LiveError::Call(error.to_string()));
        while let Some(item) = next_item(&mut rest).map_err(garbled)? {
            let outcome = Outcome::decode(item).map_err(garbled)?;
            let answer = match outcome {
                Outcome { request: Some(response), .. } => Self::to_request(response),
                Outcome { release: Some(response), .. } => Self::to_release(response)?,
                Outcome { failure: Some(failure), .. } => return Err(LiveError::Call(failure.message)),
                _ => return Err(LiveError::Call("it answered a call that was not made".to_owned())),
            };
            each(outcome.tag, answer);
        }
        Ok(())
    }

    pub(crate) fn to_request(response: RequestResourcesResponse) -> Self {
        response.allocation.map_or(Self::Rejected, Self::Granted)
    }

    pub(crate) fn to_release(response: pb::ReleaseResponse) -> Result<Self, LiveError> {
        if response.already_ended {
            return Err(LiveError::Unbalanced("an allocation ended before it was released".to_owned()));
        }
        Ok(Self::Released)
    }
}

#[derive(Message)]
struct Outcome {
    #[prost(uint64, tag = "1")]
    tag: u64,
    #[prost(message, optional, tag = "2")]
    request: Option<RequestResourcesResponse>,
    #[prost(message, optional, tag = "3")]
    release: Option<pb::ReleaseResponse>,
    #[prost(message, optional, tag = "5")]
    failure: Option<pb::Failure>,
}

#[derive(Message)]
pub(crate) struct RequestResourcesResponse {
    #[prost(message, optional, tag = "1")]
    allocation: Option<Grant>,
}

/// An `Allocation`.
#[derive(Message)]
pub struct Grant {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, repeated, tag = "2")]
    pub(crate) placements: Vec<Placement>,
}

/// A `ResourceAllocated`.
#[derive(Message)]
pub(crate) struct Placement {
    #[prost(int64, tag = "4")]
    pub cpu_millis: i64,
    #[prost(int64, tag = "5")]
    pub memory_bytes: i64,
    #[prost(int64, tag = "6")]
    pub scratch_bytes: i64,
    #[prost(int64, tag = "7")]
    pub bandwidth_mbps: i64,
    #[prost(message, repeated, tag = "8")]
    pub gpus: Vec<Card>,
}

/// A `GpuAllocated`.
#[derive(Message)]
pub(crate) struct Card {
    #[prost(int32, tag = "3")]
    pub millis: i32,
}
