//! Messages as protobuf's standard JSON, which follows from the descriptors, and the frames of a stream.

use std::sync::LazyLock;

use allotment_api::Invalid;
use allotment_resources::text::clip;
use axum::body::Bytes;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde_json::json;
use tonic::Status;

use super::error;

/// Of a field's path, and of the parser's complaint. Either may quote the whole body.
const QUOTED_BYTES: usize = 300;
/// The flag of the envelope that ends a stream.
const END: u8 = 2;

pub(crate) static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let mut pool = DescriptorPool::global();
    for set in [
        allotment_api::DESCRIPTORS,
        tonic_types::pb::FILE_DESCRIPTOR_SET,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
    ] {
        pool.decode_file_descriptor_set(set).expect("the descriptors are compiled in");
    }
    pool
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Codec {
    Json,
    Binary,
}

impl Codec {
    /// Gives the message's binary form. An empty body is an empty message.
    pub fn read(self, body: Bytes, kind: MessageDescriptor) -> Result<Bytes, Status> {
        if self == Self::Binary || body.is_empty() {
            return Ok(body);
        }
        // As editors on Windows save a file.
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        let (mut json, mut track) =
            (serde_json::Deserializer::from_slice(body), serde_path_to_error::Track::new());
        let message =
            DynamicMessage::deserialize(kind, serde_path_to_error::Deserializer::new(&mut json, &mut track));
        let message = message.and_then(|message| json.end().map(|()| message)).map_err(|error| {
            let path = track.path().to_string();
            let field =
                Some(path.trim_end_matches(['.', '?'])).filter(|it| !it.is_empty()).unwrap_or("the body");
            Invalid::new(
                clip(field, QUOTED_BYTES),
                format_args!("cannot be read: {}", clip(&error.to_string(), QUOTED_BYTES)),
            )
        });
        Ok(message?.encode_to_vec().into())
    }

    pub fn write(self, message: Bytes, kind: MessageDescriptor) -> Result<Bytes, Status> {
        if self == Self::Binary {
            return Ok(message);
        }
        let json =
            DynamicMessage::decode(kind, message).ok().and_then(|message| serde_json::to_vec(&message).ok());
        json.map(Bytes::from).ok_or_else(|| Status::internal("the answer cannot be written as JSON"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    /// A unary call.
    Whole,
    /// A stream of the protocol, where each message follows a flag and its length.
    Envelopes,
    /// A stream for `curl`: the call is plain JSON, and each answer is a line.
    Lines,
}

fn envelope(flag: u8, message: &[u8]) -> Bytes {
    [&[flag], &(message.len() as u32).to_be_bytes()[..], message].concat().into()
}

impl Framing {
    pub fn content_type(self, codec: Codec) -> &'static str {
        match (self, codec) {
            (Self::Whole, Codec::Json) => "application/json",
            (Self::Whole, Codec::Binary) => "application/proto",
            (Self::Envelopes, Codec::Json) => "application/connect+json",
            (Self::Envelopes, Codec::Binary) => "application/connect+proto",
            (Self::Lines, _) => "application/x-ndjson",
        }
    }

    pub fn unwrap(self, body: Bytes) -> Result<Bytes, Status> {
        match (self, body.split_first_chunk::<5>()) {
            (Self::Whole | Self::Lines, _) => Ok(body),
            (_, Some((&[0, length @ ..], message)))
                if u32::from_be_bytes(length) as usize == message.len() =>
            {
                Ok(body.slice(5..))
            }
            _ => Err(Invalid::new(
                "the body",
                "must be one envelope that is not compressed; or send it as application/json",
            )
            .into()),
        }
    }

    pub fn wrap(self, message: &[u8]) -> Bytes {
        if self == Self::Lines { [message, b"\n"].concat().into() } else { envelope(0, message) }
    }

    /// The last frame of a stream.
    pub fn end(self, failure: Option<&Status>) -> Bytes {
        let end = failure.map_or(json!({}), |status| json!({ "error": error::json(status) })).to_string();
        match (self, failure) {
            (Self::Lines, None) => Bytes::new(),
            (Self::Lines, Some(_)) => self.wrap(end.as_bytes()),
            _ => envelope(END, end.as_bytes()),
        }
    }
}
