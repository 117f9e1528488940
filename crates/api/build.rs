//! Generates what follows from the proto, so that no list of its fields is kept by hand: the numbers of
//! `field`, the objects of `json`, the enums of `words`, and the servers and messages of `raw_messages`.

use std::{env, error::Error, fs, path::PathBuf};

use allotment_resources::Amount;
use heck::{ToSnakeCase, ToUpperCamelCase};
use prost_types::{FileDescriptorProto, FileDescriptorSet, field_descriptor_proto::Type};
use protox::prost_reflect::{DescriptorPool, EnumDescriptor, FieldDescriptor, MessageDescriptor};

/// The messages of `raw_messages::partial`, with the fields that each keeps. Without a list, it keeps all.
const PARTIAL: &[(&str, &[&str])] = &[
    ("HeartbeatRequest", &[]),
    ("NodeCapacity", &["name"]),
    // What a load generator reads of an answer.
    ("Outcome", &["tag", "request", "release", "failure"]),
    ("RequestResourcesResponse", &["allocation"]),
    ("Allocation", &["id", "placements", "waiting_id"]),
    ("ResourceAllocated", &["cpu_millis", "memory_bytes", "scratch_bytes", "bandwidth_mbps", "gpus"]),
    ("GpuAllocated", &["millis"]),
    ("WaitingRequest", &["id"]),
    ("WatchResponse", &["events"]),
    ("Event", &["allocation"]),
];
/// The fields of those messages that stay bytes.
const ENCODED: [(&str, &str); 1] = [("HeartbeatRequest", "nodes")];

/// The keys that open a JSON object. The others follow in the proto's order.
const FIRST_KEYS: [(&str, &str); 4] = [
    (
        "Node",
        "name state drained drain_reason ephemeral incarnation address capacity available deficit allocations",
    ),
    ("GetStatusResponse", "seq role ledger_id oldest_seq version policy"),
    ("SnapshotPart", "seq last"),
    ("Event", "seq type ledger_id unix_ms actor end_reason node allocation pool judgement dequeue_reason"),
];

fn main() -> Result<(), Box<dyn Error>> {
    // `proto` is a link to the repository's folder, which `cargo package` copies in.
    println!("cargo:rerun-if-changed=proto");
    let files = ["agent", "launcher", "operator", "access", "jobs", "runner"]
        .map(|name| format!("allot/v1/{name}.proto"));
    let mut set = protox::compile(&files, ["proto"])?;
    let pool = DescriptorPool::from_file_descriptor_set(set.clone())?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let messages = || pool.all_messages().filter(|message| !message.is_map_entry());
    let outermost = messages().filter(|message| message.parent_message().is_none());
    fs::write(out.join("field.rs"), String::from_iter(outermost.map(field_numbers)))?;
    // An event is printed only with its ledger's id, as an `EventJson`.
    let printed =
        messages().filter(|message| !["WatchResponse", "ListEventsResponse"].contains(&message.name()));
    fs::write(out.join("json.rs"), String::from_iter(printed.map(json_object)))?;
    fs::write(out.join("words.rs"), String::from_iter(pool.all_enums().map(words)))?;

    // The broker serves that one as `allotment-proto` generates it.
    set.file.iter_mut().for_each(|file| file.service.retain(|service| service.name() != "AccessService"));
    set.file.push(partial_messages(&set));
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .build_client(false)
        .bytes(".allot.partial.HeartbeatRequest.nodes")
        .extern_path(".allot.v1", "crate::pb")
        .extern_path(".allot.v1.HeartbeatRequest", "crate::raw_messages::HeartbeatRequest")
        .extern_path(".allot.v1.RequestResourcesRequest", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.RequestResourcesResponse", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.ListAllocationsResponse", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.PipelineRequest", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.PipelineResponse", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.WatchResponse", "crate::raw_messages::Encoded")
        .codec_path("crate::raw_messages::Codec")
        .compile_fds_with_config(set, config)?;
    Ok(())
}

/// Copies of the [`PARTIAL`] messages in a package of their own, where they refer to each other.
fn partial_messages(set: &FileDescriptorSet) -> FileDescriptorProto {
    let copies = set.file.iter().flat_map(|file| &file.message_type).filter_map(|message| {
        let (name, kept) = PARTIAL.iter().find(|(name, _)| *name == message.name())?;
        let mut copy = message.clone();
        copy.field.retain(|field| kept.is_empty() || kept.contains(&field.name()));
        for field in &mut copy.field {
            if ENCODED.contains(&(name, field.name())) {
                (field.r#type, field.type_name) = (Some(Type::Bytes.into()), None);
            } else if PARTIAL.iter().any(|(name, _)| field.type_name().split('.').nth(3) == Some(name)) {
                field.type_name = Some(field.type_name().replace(".allot.v1.", ".allot.partial."));
            }
        }
        Some(copy)
    });
    let (package, syntax) = (Some("allot.partial".to_owned()), Some("proto3".to_owned()));
    FileDescriptorProto { package, syntax, message_type: copies.collect(), ..Default::default() }
}

fn field_numbers(message: MessageDescriptor) -> String {
    let constant =
        |it: FieldDescriptor| format!("pub const {}: u32 = {};\n", it.name().to_uppercase(), it.number());
    let items = message.fields().map(constant).chain(message.child_messages().map(field_numbers));
    // In the order of `Amount::ALL`, for a message that has them all.
    let amounts = Amount::ALL.map(|amount| message.get_field_by_name(amount.field()).map(|it| it.number()));
    let amounts: Option<Vec<u32>> = amounts.into_iter().collect();
    let items =
        items.chain(amounts.map(|all| format!("pub const AMOUNTS: [u32; {}] = {all:?};\n", all.len())));
    format!("pub mod r#{} {{\n{}}}\n", message.name().to_snake_case(), String::from_iter(items))
}

fn json_object(message: MessageDescriptor) -> String {
    let mut own_type = rust_path(message.full_name());
    let declared =
        message.descriptor_proto().field.iter().filter_map(|it| message.get_field_by_name(it.name()));
    let mut entries: Vec<_> = declared.map(|field| (field.name().to_owned(), json_value(&field))).collect();
    if message.name() == "Event" {
        own_type = "EventJson<'_>".to_owned();
        entries.retain(|(key, _)| key != "type");
        entries.extend(["type", "ledger_id"].map(|key| (key.to_owned(), format!("self.r#{key}"))));
    }
    let first = FIRST_KEYS.iter().find(|(name, _)| *name == message.name()).map_or("", |(_, keys)| keys);
    entries.sort_by_key(|(key, _)| first.split(' ').position(|it| it == key).unwrap_or(usize::MAX));
    let entries = entries.iter().map(|(key, value)| format!("    {key:?}: {value},\n"));
    format!("object!({own_type}, self,\n{});\n", String::from_iter(entries))
}

/// The Rust expression that reads a field of `self`.
fn json_value(field: &FieldDescriptor) -> String {
    let name = field.name();
    if let Some(oneof) = field.containing_oneof().filter(|oneof| !oneof.is_synthetic()) {
        let (variant, oneof) =
            (rust_path(oneof.full_name()) + "::" + &name.to_upper_camel_case(), oneof.name());
        return format!("if let Some({variant}(it)) = &self.r#{oneof} {{ Some(Json(it)) }} else {{ None }}");
    }
    // An enum is a number in its field, and has a method of the same name.
    match field.kind().as_enum() {
        Some(_) if field.is_list() => format!("Json(&Vec::from_iter(self.r#{name}()))"),
        Some(_) => format!("Json(&self.r#{name}())"),
        None => format!("Json(&self.r#{name})"),
    }
}

fn words(kind: EnumDescriptor) -> String {
    let prefix = kind.name().to_snake_case() + "_";
    let arms = kind.values().filter(|value| value.number() != 0).map(|value| {
        let word = value.name().to_lowercase().replacen(&prefix, "", 1);
        // These are spelled as in SageMaker, whose rules they come from.
        let word = if kind.name() == "RuleStatus" { word.to_upper_camel_case() } else { word };
        format!(", {} => {word:?}", value.number())
    });
    format!("words!({}{});\n", rust_path(kind.full_name()), String::from_iter(arms))
}

/// `allot.v1.Event.subject` is `pb::event::Subject`.
fn rust_path(full_name: &str) -> String {
    let mut parts: Vec<_> = full_name.split('.').skip(2).map(str::to_snake_case).collect();
    let name = parts.pop().unwrap_or_default().to_upper_camel_case();
    format!("pb::{}{name}", String::from_iter(parts.iter().map(|part| format!("{part}::"))))
}
