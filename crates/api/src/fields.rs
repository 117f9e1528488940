//! Reads and writes a protobuf message field by field, in one pass and with nothing built first.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encoded_len_varint, skip_field};
use prost::{DecodeError, Message};

use crate::raw_messages::Encoded;

/// One field of an encoded message.
pub struct Field<'a> {
    pub number: u32,
    /// With its key.
    pub whole: &'a [u8],
    kind: WireType,
    /// Without its length, if it has one.
    value: &'a [u8],
}

impl<'a> Field<'a> {
    /// Of a string or a message.
    pub fn bytes(&self) -> Result<&'a [u8], DecodeError> {
        prost::encoding::check_wire_type(WireType::LengthDelimited, self.kind).map(|()| self.value)
    }

    pub fn integer(&self) -> Result<u64, DecodeError> {
        prost::encoding::check_wire_type(WireType::Varint, self.kind)?;
        decode_varint(&mut { self.value })
    }
}

/// Takes a field off the front of a message.
#[inline(always)]
pub fn next_field<'a>(message: &mut &'a [u8]) -> Result<Option<Field<'a>>, DecodeError> {
    let start = *message;
    if start.is_empty() {
        return Ok(None);
    }
    let (number, kind) = decode_key(message)?;
    let mut value = *message;
    match (kind, value) {
        // Nearly every field is one of these two.
        (WireType::Varint, _) => _ = decode_varint(message)?,
        (WireType::LengthDelimited, [length @ ..0x80, rest @ ..]) if usize::from(*length) <= rest.len() => {
            (value, *message) = rest.split_at((*length).into());
        }
        _ => {
            skip_field(kind, number, message, DecodeContext::default())?;
            if kind == WireType::LengthDelimited {
                let length = decode_varint(&mut value)?;
                value = &value[..length as usize];
            }
        }
    }
    Ok(Some(Field { number, whole: &start[..start.len() - message.len()], kind, value }))
}

/// A message that is being written. As in proto3, a field at its default is left out.
#[derive(Debug, Default)]
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn key(&mut self, field: u32, kind: WireType) {
        self.varint((field << 3 | kind as u32).into());
    }

    /// For any integer or enum, with a negative one extended to 64 bits.
    #[inline]
    pub fn number(&mut self, field: u32, value: u64) {
        self.optional(field, (value != 0).then_some(value));
    }

    #[inline]
    pub(crate) fn optional(&mut self, field: u32, value: Option<u64>) {
        if let Some(value) = value {
            self.key(field, WireType::Varint);
            self.varint(value);
        }
    }

    #[inline]
    pub(crate) fn text(&mut self, field: u32, text: &str) {
        if !text.is_empty() {
            self.key(field, WireType::LengthDelimited);
            self.varint(text.len() as u64);
            self.0.extend_from_slice(text.as_bytes());
        }
    }

    /// A field whose content `write` gives.
    #[inline]
    pub fn nested(&mut self, field: u32, write: impl FnOnce(&mut Self)) {
        self.key(field, WireType::LengthDelimited);
        self.0.push(0);
        let start = self.0.len();
        write(self);
        let length = self.0.len() - start;
        if length < 0x80 {
            self.0[start - 1] = length as u8;
        } else {
            // The length takes more than the byte that was kept for it.
            self.varint(length as u64);
            self.0.remove(start - 1);
            self.0[start - 1..].rotate_right(encoded_len_varint(length as u64));
        }
    }

    /// All the fields that `message` sets.
    pub fn all_of(&mut self, message: &impl Message) {
        message.encode_raw(&mut self.0);
    }

    pub fn message(&mut self, field: u32, message: &impl Message) {
        self.nested(field, |fields| fields.all_of(message));
    }
}

impl From<Fields> for Encoded {
    fn from(fields: Fields) -> Self {
        Self(fields.0.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::field::{allocation, revoke_response};
    use crate::{pb, seeded};

    /// Of any length on the wire, and often zero.
    fn number() -> impl Strategy<Value = u64> {
        (any::<u64>(), 0..80_u32).prop_map(|(bits, shift)| bits.checked_shr(shift).unwrap_or(0))
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_bytes_are_those_of_the_generated_code(
            fencing_token in number(),
            // Around the sizes at which a length takes another byte.
            key_bytes in prop_oneof![0..2_usize, 90..130_usize, 16_340..16_390_usize],
            priority: i32,
            ttl_ms in prop::option::of(number()),
            cpu_hours in 0.0..1e9,
        ) {
            let (key, cost) = ("k".repeat(key_bytes), pb::Cost { cpu_hours, gpu_hours: 0.0 });
            let mut fields = Fields::default();
            fields.nested(revoke_response::ALLOCATION, |fields| {
                fields.number(allocation::FENCING_TOKEN, fencing_token);
                fields.text(allocation::KEY, &key);
                fields.number(allocation::PRIORITY, priority as u64);
                fields.optional(allocation::TTL_MS, ttl_ms);
                fields.message(allocation::COST, &cost);
                fields.number(allocation::REVISION, fencing_token);
            });
            let (ttl_ms, cost, revision) = (ttl_ms.map(u64::cast_signed), Some(cost), fencing_token);
            let allocation = pb::Allocation { fencing_token, key, priority, ttl_ms, cost, revision, ..Default::default() };
            let response = pb::RevokeResponse { allocation: Some(allocation), ..Default::default() };
            prop_assert_eq!(fields.0, response.encode_to_vec());
        }
    }
}
