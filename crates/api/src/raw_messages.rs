//! The agent, launcher and operator services as the broker serves them: the same on the wire, but with
//! reports, requests, events and the pipeline's items left encoded.
//!
//! A decoded item takes many times its bytes. One at a time they stay in the cache, and a message
//! of a million empty ones is refused before it takes a gigabyte. A report that repeats itself is
//! never decoded at all.

use std::marker::PhantomData;

use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message, Name};
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::{check, field};
pub use partial::{HeartbeatRequest, NodeCapacity as Named};

/// The proto's messages with only some of their fields, or with a list left encoded, as `build.rs` lists them.
/// Their package is not the proto's, so [`decoded_size`](check::decoded_size) passes them.
pub mod partial {
    tonic::include_proto!("allot.partial");
}

/// The field of a `PipelineRequest` or a `PipelineResponse`.
pub const ITEMS: u32 = field::pipeline_request::OPERATIONS;
const _: () = assert!(ITEMS == field::pipeline_response::OUTCOMES);

/// Any message, as its bytes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Encoded(pub Bytes);

impl Message for Encoded {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn merge(&mut self, mut buffer: impl Buf) -> Result<(), DecodeError> {
        self.0 = buffer.copy_to_bytes(buffer.remaining());
        Ok(())
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        unreachable!("no message has it as a field")
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// Whoever decodes it must check its [`decoded_size`](check::decoded_size).
impl Name for Encoded {
    const NAME: &str = "Encoded";
    const PACKAGE: &str = module_path!();
}

/// Takes the next `Operation` or `Outcome` off the front of a message of the pipeline.
#[inline]
pub fn next_item<'a>(message: &mut &'a [u8]) -> Result<Option<&'a [u8]>, DecodeError> {
    while let Some(field) = crate::next_field(message)? {
        if field.number == ITEMS {
            return field.bytes().map(Some);
        }
    }
    Ok(None)
}

/// Prost's codec with buffers that start small. Tonic's own are 8 KiB each way for every call, and for
/// every agent's or watcher's stream.
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Codec<T, U> {
    /// Holds a usual request or grant.
    const FIRST_BYTES: usize = 512;
    /// Tonic's default: the most of a stream that it gathers into one write.
    const YIELD_BYTES: usize = 32 * 1024;

    fn buffers() -> BufferSettings {
        BufferSettings::new(Self::FIRST_BYTES, Self::YIELD_BYTES)
    }
}

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Decoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<T, U>::raw_encoder(Self::buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder(ProstCodec::<T, U>::raw_decoder(Self::buffers()))
    }
}

/// Prost's, after a check of the message's [`decoded_size`](check::decoded_size).
pub struct Decoder<U>(ProstDecoder<U>);

impl<U: Name + Default> tonic::codec::Decoder for Decoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        // Tonic gathers a message in one piece.
        check::decoded_size::<U>(buffer.chunk())?;
        self.0.decode(buffer)
    }

    fn buffer_settings(&self) -> BufferSettings {
        self.0.buffer_settings()
    }
}

include!(concat!(env!("OUT_DIR"), "/allot.v1.rs"));

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{pb, seeded};

    #[test]
    fn items_are_found_among_unknown_fields_and_a_cut_one_is_an_error() {
        let mut message: &[u8] = b"\x10\x07\x0a\x02ab\x1a\x01x\x0a\x00\x10\x07";
        assert_eq!([(); 3].map(|()| next_item(&mut message).unwrap()), [Some(&b"ab"[..]), Some(b""), None]);
        for mut garbled in [&b"\x0a\x03ab"[..], b"\x0a", b"\x08\x01", b"\x00"] {
            assert!(next_item(&mut garbled).is_err());
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_items_are_those_that_the_generated_code_reads(
            items in vec((any::<u64>(), "[a-z]{0,200}"), 0..8),
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..3),
        ) {
            let mut bytes = Vec::new();
            for (tag, id) in items {
                prost::encoding::uint64::encode(1000, &tag, &mut bytes);
                let call = Some(pb::operation::Call::Release(pb::ReleaseRequest { id, ..Default::default() }));
                pb::PipelineRequest { operations: vec![pb::Operation { tag, call }] }.encode_raw(&mut bytes);
            }
            for (at, byte) in damage {
                bytes.insert(at.index(bytes.len() + 1), byte);
            }
            let mut rest = &bytes[..];
            let read: Result<Vec<_>, _> =
                std::iter::from_fn(|| next_item(&mut rest).transpose()).map(|item| Message::decode(item?)).collect();
            prop_assert_eq!(read.ok(), pb::PipelineRequest::decode(&bytes[..]).ok().map(|it| it.operations));
        }
    }
}
