//! The body of a call over HTTP, in JSON or in an envelope. A first line names its message.
#![no_main]
#![expect(dead_code, reason = "only what reads a call is fuzzed")]

#[path = "../../crates/broker/src/connect/codec.rs"]
mod codec;
#[path = "../../crates/broker/src/connect/error.rs"]
mod error;

use allotment_api::{check, pb};
use axum::body::Bytes;
use codec::{Codec, Framing, POOL};
use prost::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(end) = bytes.iter().position(|&byte| byte == b'\n') else { return };
    let name = String::from_utf8_lossy(&bytes[..end]);
    let Some(kind) = POOL.get_message_by_name(&format!("allot.v1.{name}")) else { return };
    let body = Bytes::copy_from_slice(&bytes[end + 1..]);

    if let Ok(message) = Framing::Envelopes.unwrap(body.clone()) {
        assert_eq!(Framing::Envelopes.wrap(&message), body);
    }
    match Codec::Json.read(body, kind.clone()) {
        Ok(message) => {
            let json = Codec::Json.write(message.clone(), kind.clone()).unwrap();
            Codec::Json.read(json, kind).unwrap();
            _ = pb::SubmitRequest::decode(message).map(check::submission);
        }
        Err(status) => {
            // A complaint never quotes the whole body.
            assert!(status.message().len() < 4096);
            Framing::Lines.end(Some(&status));
        }
    }
});
