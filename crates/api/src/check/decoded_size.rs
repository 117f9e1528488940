//! Checks, before a message is decoded, how much memory that would take.
//!
//! An empty entry of a list is two or three bytes on the wire and up to 600 once decoded. The limit on a list
//! is checked only after that, by when one message of 4 MiB could have taken a gigabyte.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::{Message, Name};
use prost_types::FileDescriptorSet;
use prost_types::field_descriptor_proto::Label;

use super::{Checked, Invalid};
use crate::next_field;

/// Sixteen times the largest message. One that is full of real samples takes two thirds of it.
const MAX_DECODED: usize = 64 << 20;
/// What a decoded field takes, about: a string, a list or a map.
const FIELD_BYTES: usize = size_of::<String>();
/// A message this short is not looked at, since it decodes to under half of the limit. Nearly every one is.
const HARMLESS_BYTES: usize = 32 << 10;
/// Prost's own limit on nesting.
const MAX_DEPTH: usize = 100;

struct Field {
    name: String,
    is_list: bool,
    /// The full name of its type, unless that is plain.
    kind: String,
}

/// The fields of each of the API's messages, by number. The entries of maps count as plain values.
static MESSAGES: LazyLock<HashMap<String, HashMap<u32, Field>>> = LazyLock::new(|| {
    let set = FileDescriptorSet::decode(crate::DESCRIPTORS).expect("the descriptors are compiled in");
    let messages = set.file.iter().flat_map(|file| file.message_type.iter().map(move |it| (file, it)));
    let described = messages.map(|(file, message)| {
        let fields = message.field.iter().map(|it| {
            let (name, kind) = (it.name().to_owned(), it.type_name().trim_start_matches('.').to_owned());
            (it.number() as u32, Field { name, is_list: it.label() == Label::Repeated, kind })
        });
        (format!("{}.{}", file.package(), message.name()), fields.collect())
    });
    described.collect()
});

/// Refuses the bytes of an `M` that would take too much memory as one. A type that is not the proto's passes.
#[inline]
pub fn decoded_size<M: Name>(encoded: &[u8]) -> Checked<()> {
    if encoded.len() <= HARMLESS_BYTES {
        return Ok(());
    }
    let mut left = MAX_DECODED;
    MESSAGES.get(&M::full_name()).map_or(Ok(()), |fields| spend(encoded, fields, &mut left, 0))
}

fn spend(mut encoded: &[u8], fields: &HashMap<u32, Field>, left: &mut usize, depth: usize) -> Checked<()> {
    // Prost decodes all that it can of a garbled message before it refuses it.
    while let Some(found) = next_field(&mut encoded).map_err(|error| Invalid::new("message", error))? {
        let Some(field) = fields.get(&found.number) else { continue };
        let inner = MESSAGES.get(&field.kind);
        if field.is_list {
            let bytes = FIELD_BYTES * inner.map_or(1, HashMap::len);
            *left = left.checked_sub(bytes).ok_or_else(|| too_many(&field.name))?;
        }
        match inner {
            Some(_) if depth == MAX_DEPTH => {
                return Err(Invalid::new(&field.name, format_args!("nests deeper than {MAX_DEPTH} levels")));
            }
            Some(inner) => spend(found.bytes().unwrap_or_default(), inner, left, depth + 1)?,
            None => {}
        }
    }
    Ok(())
}

fn too_many(field: &str) -> Invalid {
    let most = MAX_DECODED >> 20;
    Invalid::new(
        field,
        format_args!("has so many entries that the message would take over {most} MiB; give fewer"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pb;

    #[test]
    fn a_message_that_is_not_looked_at_cannot_reach_the_limit() {
        let widest = MESSAGES.values().map(HashMap::len).max().unwrap();
        assert!(HARMLESS_BYTES / 2 * widest * FIELD_BYTES <= MAX_DECODED / 2);
    }

    #[test]
    fn a_whole_message_of_real_samples_passes() {
        let sample = pb::Sample {
            unix_ms: 1 << 41,
            cpu_millis: Some(0),
            memory_bytes: Some(1 << 20),
            processes: Some(1),
            ..Default::default()
        };
        let samples = vec![sample; 1000];
        let some = pb::Samples { allocation_id: "3fa9c1-42".into(), samples };
        let count = (4 << 20) / some.encoded_len();
        let one = pb::ProfileRequest { samples: vec![some], ..Default::default() }.encode_to_vec();
        assert_eq!(decoded_size::<pb::ProfileRequest>(&one.repeat(count)), Ok(()));
    }

    #[test]
    fn entries_count_at_any_depth_and_a_garbled_or_deep_message_is_refused() {
        let wrap = |parts| pb::ResourceRequest { parts, ..Default::default() };
        let refusal = |encoded: &[u8]| decoded_size::<pb::ResourceRequest>(encoded).unwrap_err().to_string();

        // No one list is long.
        let wide = wrap(vec![wrap(vec![wrap(vec![wrap(Vec::new()); 50]); 50])]).encode_to_vec().repeat(50);
        assert!(refusal(&wide).starts_with("parts has so many entries"));
        assert!(refusal(&wide[..HARMLESS_BYTES + 1]).starts_with("message failed to decode"));

        let long = pb::ResourceRequest { key: "k".repeat(HARMLESS_BYTES), ..Default::default() };
        let deep = (0..=MAX_DEPTH).fold(long, |part, _| wrap(vec![part]));
        assert_eq!(refusal(&deep.encode_to_vec()), "parts nests deeper than 100 levels");
    }
}
