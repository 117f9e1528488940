//! The launcher service's answers, of which only the fields that a generator reads are decoded.

use allotment_api::pb;
pub use allotment_api::raw_messages::partial::Allocation as Grant;
use allotment_api::raw_messages::partial::{
    Outcome, RequestResourcesResponse, outcome, request_resources_response,
};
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
            let answer = match outcome.result {
                Some(outcome::Result::Request(response)) => Self::to_request(response),
                Some(outcome::Result::Release(response)) => Self::to_release(response)?,
                Some(outcome::Result::Failure(failure)) => return Err(LiveError::Call(failure.message)),
                None => return Err(LiveError::Call("it answered a call that was not made".to_owned())),
            };
            each(outcome.tag, answer);
        }
        Ok(())
    }

    pub(crate) fn to_request(response: RequestResourcesResponse) -> Self {
        response.result.map_or(Self::Rejected, |request_resources_response::Result::Allocation(grant)| {
            Self::Granted(grant)
        })
    }

    pub(crate) fn to_release(response: pb::ReleaseResponse) -> Result<Self, LiveError> {
        if response.already_ended {
            return Err(LiveError::Unbalanced("an allocation ended before it was released".to_owned()));
        }
        Ok(Self::Released)
    }
}
