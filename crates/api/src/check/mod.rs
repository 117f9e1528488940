//! Checks what callers send, and turns it into the ledger's exact types. Past here, nothing is in doubt.

mod booking;
mod decoded_size;
mod fingerprint;
mod gang;
mod node;
mod profile;
mod quota;
mod request;
mod resize;
mod submission;
mod typed;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

pub use allotment_proto::check::*;
use allotment_resources::limits::{MAX_COUNT, MAX_DURATION, MAX_ENTRIES};
use allotment_resources::{Count, Name, NameMap, Selector};
pub use booking::{booking, booking_name};
pub use decoded_size::decoded_size;
pub use fingerprint::{fingerprint, had_fingerprint};
pub use node::node;
pub use profile::{rule, rules, samples, verdict};
pub use quota::quota;
pub use request::{end_reason, key, request, split_terms, wait};
pub use resize::resize;
pub use submission::{
    MAX_LINES_BYTES, ending, round_up_to_cores, runs_jobs_of, signal, submission, walltime, work,
};
pub use typed::typed_request;

/// A number that may be unset.
fn optional(field: &str, value: Option<impl Into<i64>>, range: RangeInclusive<u64>) -> Checked<Option<u64>> {
    value.map(|value| in_range(field, value, range)).transpose()
}

/// Checks each entry of a list, which `check` gets with those before it.
pub fn each<T, U, C: FromIterator<U>>(
    field: impl Display,
    entries: &[T],
    check: impl Fn(&T, &[T]) -> Checked<U>,
) -> Checked<C> {
    let entry = |(at, entry)| check(entry, &entries[..at]).within(format_args!("{field}[{at}]"));
    entries.iter().enumerate().map(entry).collect()
}

/// A float, as the nearest whole number of its parts.
fn scaled(field: &str, value: f64, parts: u64, most: u64) -> Checked<u64> {
    let most = most as f64 / parts as f64;
    if (0.0..=most).contains(&value) {
        Ok((value * parts as f64).round() as u64)
    } else {
        Err(Invalid::new(field, format_args!("is {value:?}, and must be a number from 0 to {most}")))
    }
}

pub fn duration(field: &str, millis: Option<i64>) -> Checked<Option<Duration>> {
    Ok(optional(field, millis, 1..=MAX_DURATION.as_millis() as u64)?.map(Duration::from_millis))
}

fn map<V, W>(
    field: &str,
    entries: &BTreeMap<String, V>,
    most: usize,
    check: impl Fn(std::fmt::Arguments<'_>, &V) -> Checked<W>,
) -> Checked<NameMap<W>> {
    if entries.is_empty() {
        return Ok(NameMap::default());
    }
    at_most(field, entries.len(), most)?;
    let entry = |(key, value): (&String, &V)| {
        Ok((name(format_args!("{field}.key"), key)?, check(format_args!("{field}[{key:?}]"), value)?))
    };
    entries.iter().map(entry).collect()
}

pub(crate) fn texts(field: &str, entries: &BTreeMap<String, String>, most: usize) -> Checked<NameMap<Name>> {
    map(field, entries, most, |field, value| text(field, value))
}

fn counts_or_zeros(field: &str, entries: &BTreeMap<String, i64>) -> Checked<NameMap<Count>> {
    map(field, entries, MAX_ENTRIES, |field, &count| in_range(field, count, 0..=MAX_COUNT).map(Count))
}

/// Without those that are zero.
fn counts(field: &str, entries: &BTreeMap<String, i64>) -> Checked<NameMap<Count>> {
    if entries.is_empty() {
        return Ok(NameMap::default());
    }
    let all = counts_or_zeros(field, entries)?;
    Ok(all.iter().filter(|(_, count)| count.0 > 0).map(|(name, &count)| (name.clone(), count)).collect())
}

/// It is stored, so it must not change between releases. A field that is added later is absent from
/// the encoding of a message that does not set it.
fn hash_of_encoding(message: &impl prost::Message) -> u64 {
    /// Holds a usual request, which saves a pass to measure it.
    const USUAL_BYTES: usize = 128;
    let mut bytes = Vec::with_capacity(USUAL_BYTES);
    message.encode_raw(&mut bytes);
    let hash = blake3::hash(&bytes);
    u64::from_le_bytes(hash.as_bytes().as_chunks::<8>().0[0])
}

pub fn selector(text: &str) -> Checked<Option<Selector>> {
    let parsed = (!text.is_empty()).then(|| text.parse());
    parsed.transpose().map_err(|error| Invalid::new("selector", format_args!("is not valid: {error}")))
}
