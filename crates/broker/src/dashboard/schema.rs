//! The API's calls and messages, by which the page reads protobuf's JSON: that leaves defaults out, and quotes numbers.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use prost_reflect::{FieldDescriptor, Kind};
use serde_json::{Value, json};

use crate::connect::POOL;

/// A script that exports `calls`, each with its path and its answer's type, and `messages`, each with its fields.
pub(super) static MODULE: LazyLock<String> = LazyLock::new(|| {
    let services = Vec::from_iter(POOL.services().filter(|it| it.package_name() == "allot.v1"));
    let calls = services.iter().flat_map(|service| {
        let path = |name: &str| format!("{}/{name}", service.full_name());
        service
            .methods()
            .map(move |it| (it.name().to_owned(), json!([path(it.name()), it.output().full_name()])))
    });
    let messages = POOL.all_messages().filter(|it| it.package_name() == "allot.v1" && !it.is_map_entry());
    let messages = messages.map(|it| (it.full_name().to_owned(), Value::from_iter(it.fields().map(field))));
    let [calls, messages] = [json!(BTreeMap::from_iter(calls)), json!(BTreeMap::from_iter(messages))];
    format!("export const calls = {calls};\nexport const messages = {messages};\n")
});

/// Its name, its key in the JSON, how many values it has, and their kind, with the name of an enum or a message.
fn field(field: FieldDescriptor) -> Value {
    let (count, kind) = match field.kind() {
        Kind::Message(entry) if field.is_map() => ("map", entry.map_entry_value_field().kind()),
        kind if field.is_list() => ("list", kind),
        kind => (if field.supports_presence() { "optional" } else { "one" }, kind),
    };
    let (kind, name) = match &kind {
        Kind::Message(it) => ("message", it.full_name()),
        Kind::Enum(it) => ("enum", it.name()),
        Kind::Bool => ("bool", ""),
        Kind::String | Kind::Bytes => ("text", ""),
        _ => ("number", ""),
    };
    json!([field.name(), field.json_name(), count, kind, name])
}
