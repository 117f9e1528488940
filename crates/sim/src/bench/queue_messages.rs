//! What the clients of waiting requests hear from the broker. Only the fields that they read are decoded.

use allotment_api::field::{outcome, request_resources_response as response};
use allotment_api::raw_messages::partial::{WaitingRequest, WatchResponse, event::Subject};
use allotment_api::raw_messages::{Encoded, next_item};
use allotment_api::{next_field, pb};
use futures_util::{Stream, TryStreamExt};
use prost::{DecodeError, Message};

use crate::live::{Answer, EmptyBroker, Grant, LiveError, wire};

/// What became of a call on the pipeline. A request that may wait is never to be rejected.
pub enum Outcome {
    Granted(Grant),
    /// With the id that it has in the queue.
    Waiting(String),
    Released,
    Renewed,
}

impl Outcome {
    /// Hands each outcome of a `PipelineResponse` to `each`.
    pub fn decode_all(message: &Encoded, mut each: impl FnMut(Self)) -> Result<(), LiveError> {
        let mut rest = &*message.0;
        while let Some(item) = next_item(&mut rest).map_err(garbled)? {
            each(Self::decode(item)?);
        }
        Ok(())
    }

    fn decode(item: &[u8]) -> Result<Self, LiveError> {
        match one_of(item, &[outcome::REQUEST, outcome::RELEASE, outcome::RENEW, outcome::FAILURE])? {
            (outcome::REQUEST, body) => {
                match one_of(body, &[response::ALLOCATION, response::WAITING, response::REJECTION])? {
                    (response::ALLOCATION, body) => decode(body).map(Self::Granted),
                    (response::WAITING, body) => Ok(Self::Waiting(decode::<WaitingRequest>(body)?.id)),
                    (_, body) => Err(LiveError::Call(decode::<pb::Rejection>(body)?.message)),
                }
            }
            (outcome::RELEASE, body) => Answer::to_release(decode(body)?).map(|_| Self::Released),
            (outcome::RENEW, _) => Ok(Self::Renewed),
            (_, body) => Err(LiveError::Call(decode::<pb::Failure>(body)?.message)),
        }
    }
}

/// The grants from the queue, from now on.
pub async fn watch_grants(
    broker: &EmptyBroker,
) -> Result<impl Stream<Item = Result<Vec<Grant>, LiveError>> + use<>, LiveError> {
    let from_seq = broker.status().await?.seq + 1;
    let call =
        pb::WatchRequest { from_seq, types: vec![pb::EventType::Granted.into()], ..Default::default() };
    let path = "/allot.v1.OperatorService/Watch";
    let responses = wire::streaming(broker.channel.clone(), path, tokio_stream::once(call)).await?;
    Ok(responses.err_into().map_ok(|response: WatchResponse| {
        let grants = response.events.into_iter().filter_map(|event| event.subject);
        grants.map(|Subject::Allocation(grant)| grant).filter(|grant| !grant.waiting_id.is_empty()).collect()
    }))
}

/// The number and the bytes of the field that is set, of those of a `oneof`.
fn one_of<'a>(mut message: &'a [u8], numbers: &[u32]) -> Result<(u32, &'a [u8]), LiveError> {
    while let Some(field) = next_field(&mut message).map_err(garbled)? {
        if numbers.contains(&field.number) {
            return Ok((field.number, field.bytes().map_err(garbled)?));
        }
    }
    Err(LiveError::Call("it gave an empty answer".to_owned()))
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, LiveError> {
    T::decode(bytes).map_err(garbled)
}

fn garbled(error: DecodeError) -> LiveError {
    LiveError::Call(error.to_string())
}
