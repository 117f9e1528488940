//! The keys of row's `resources` table, which workflows and request files share.

use std::time::Duration;

use allotment_input::{Document, Entry, FileError, Value};
use allotment_resources::Scaled;

use super::spec::Spec;
use crate::args::flags;

/// Each key, and the field of [`Spec`] that it sets.
pub const KEYS: [(&str, &str); 6] = [
    ("processes", "processes"),
    ("threads_per_process", "threads_per_process"),
    ("gpus_per_process", "gpus_per_process"),
    ("walltime", "walltime"),
    ("memory_per_cpu_mb", "memory_per_cpu"),
    ("memory_per_gpu_mb", "memory_per_gpu"),
];

/// Whose rules a file follows.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Row,
    /// Durations are read as the flags read them, and an amount may stand alone, for `per_submission`.
    Flags,
}

/// The field that the key sets, if it is one of [`KEYS`].
pub fn field(entry: &Entry) -> Option<&'static str> {
    KEYS.iter().find(|(key, _)| entry.is(key)).map(|&(_, field)| field)
}

pub fn read(document: &Document, entry: &Entry, field: &str, dialect: Dialect) -> Result<Spec, FileError> {
    let count = |entry: &Entry, parse: fn(&str) -> Result<u64, &'static str>| {
        let text = document.number(entry)?;
        parse(&text).map_err(|cause| document.refuse(entry, &text, cause))
    };
    let duration = |entry: &Entry| {
        let text = document.text(entry)?;
        let parsed = if dialect == Dialect::Row { walltime(text) } else { flags::period(text) };
        parsed.map_err(|cause| document.refuse(entry, text, cause))
    };
    let mut spec = Spec::default();
    match field {
        "processes" => {
            spec.processes = Some(scaled(document, entry, dialect, |at| count(at, flags::positive))?)
        }
        "walltime" => spec.walltime = Some(scaled(document, entry, dialect, duration)?),
        "threads_per_process" => spec.threads_per_process = Some(count(entry, flags::positive)?),
        "gpus_per_process" => spec.gpus_per_process = Some(count(entry, flags::count)?),
        "memory_per_cpu" => spec.memory_per_cpu = Some(count(entry, flags::count)?),
        _ => spec.memory_per_gpu = Some(count(entry, flags::count)?),
    }
    spec.origins.insert(field.to_owned(), document.origin(entry));
    Ok(spec)
}

fn scaled<T>(
    document: &Document,
    entry: &Entry,
    dialect: Dialect,
    read: impl Fn(&Entry) -> Result<T, FileError>,
) -> Result<Scaled<T>, FileError> {
    let expected = || document.error(entry, "takes exactly one of the keys per_submission and per_directory");
    if !matches!(entry.value, Value::Table(_)) {
        return if dialect == Dialect::Flags {
            read(entry).map(Scaled::PerSubmission)
        } else {
            Err(expected())
        };
    }
    match document.table(entry)?[..] {
        [inner] if inner.is("per_submission") => read(&inner.under(entry)).map(Scaled::PerSubmission),
        [inner] if inner.is("per_directory") => read(&inner.under(entry)).map(Scaled::PerDirectory),
        _ => Err(expected()),
    }
}

/// With the library that row uses, in which `30:00` is thirty hours.
fn walltime(text: &str) -> Result<Duration, String> {
    let parsed = speedate::Duration::parse_str(text.trim())
        .map_err(|_| "row expects HH:MM, HH:MM:SS, \"2 days, HH:MM:SS\" or ISO 8601")?;
    match u64::try_from(parsed.signed_total_ms()) {
        Ok(millis @ 1..) => Ok(Duration::from_millis(millis)),
        _ => Err("it must be longer than zero".to_owned()),
    }
}
