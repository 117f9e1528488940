//! The API's messages as `--json` prints them and the dashboard reads them.
//! The keys are the proto's field names.
//!
//! It differs from protobuf's own JSON so that scripts stay simple: every key is always there, 64-bit
//! numbers are numbers, enums are words, and whatever is unset is `null`.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde::{Serialize, Serializer, ser::SerializeMap};

use crate::pb;
use crate::words::Word;

pub trait ToJson {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error>;
}

/// Hands a message to serde.
pub struct Json<'a, T>(pub &'a T);

impl<T: ToJson> Serialize for Json<'_, T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.write(out)
    }
}

impl<T: ToJson> ToJson for Vec<T> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter().map(Json))
    }
}

impl ToJson for prost::bytes::Bytes {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self)
    }
}

impl<T: ToJson> ToJson for BTreeMap<String, T> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.iter().map(|(key, value)| (key, Json(value))))
    }
}

impl ToJson for Box<pb::Shape> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        pb::Shape::write(self, out)
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Json).serialize(out)
    }
}

impl<W: Word> ToJson for W {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.word().serialize(out)
    }
}

macro_rules! plain {
    ($($plain:ty),*) => {$(
        impl ToJson for $plain {
            fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                self.serialize(out)
            }
        }
    )*};
}

plain!(bool, u8, i32, i64, u32, u64, f64, String);

/// The build script calls it for each message.
macro_rules! object {
    ($message:ty, $self:ident, $($key:literal: $value:expr,)*) => {
        impl ToJson for $message {
            fn write<S: Serializer>(&$self, out: S) -> Result<S::Ok, S::Error> {
                #[allow(unused_mut, reason = "some messages have no fields")]
                let mut object = out.serialize_map(None)?;
                $(object.serialize_entry($key, &$value)?;)*
                object.end()
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/json.rs"));

/// An event, with the ledger that numbers it.
pub struct EventJson<'a> {
    event: &'a pb::Event,
    r#type: String,
    ledger_id: &'a str,
}

impl<'a> EventJson<'a> {
    pub fn new(event: &'a pb::Event, ledger_id: &'a str) -> Self {
        Self { event, r#type: event.r#type().word_or_unknown(), ledger_id }
    }
}

impl Deref for EventJson<'_> {
    type Target = pb::Event;

    fn deref(&self) -> &pb::Event {
        self.event
    }
}

impl Serialize for EventJson<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.write(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_numbers_enums_are_words_and_unset_is_null() {
        let mut renewal = pb::Renewal { ttl_ms: Some(i64::MAX), ..Default::default() };
        renewal.set_status(pb::RenewalStatus::WalltimeOver);
        assert_eq!(
            serde_json::to_string(&Json(&renewal)).unwrap(),
            r#"{"id":"","status":"walltime_over","ttl_ms":9223372036854775807,"walltime_left_ms":null}"#
        );
    }

    #[test]
    fn an_event_names_its_ledger_and_has_a_key_for_each_kind_of_subject() {
        let subject = Some(pb::event::Subject::Judgement(pb::Judgement::default()));
        let event = pb::Event { seq: 7, r#type: 999, subject, ..Default::default() };
        let json = serde_json::to_string(&EventJson::new(&event, "3fa9c1")).unwrap();
        let start =
            r#"{"seq":7,"type":"unknown","ledger_id":"3fa9c1","unix_ms":0,"actor":"","end_reason":null,"#;
        assert!(json.starts_with(start), "{json}");
        assert!(json.contains(r#""pool":null,"judgement":{"allocation_id":"","verdict":null}"#), "{json}");
    }
}
