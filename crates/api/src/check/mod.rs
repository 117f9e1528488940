//! Checks what callers send, and turns it into the ledger's exact types. Past here, nothing is in doubt.

mod decoded_size;
mod job;
mod node;
mod profile;
mod quota;
mod request;
mod resize;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use allotment_resources::limits::{MAX_COUNT, MAX_DURATION, MAX_ENTRIES, MAX_NAME, MAX_TEXT};
use allotment_resources::{Count, Name, NameMap, Selector};
pub use decoded_size::decoded_size;
pub use node::node;
pub use profile::{rule, rules, samples, verdict};
pub use quota::quota;
pub use request::{DEFAULT_TENANT, end_reason, request, wait};
pub use resize::resize;

/// A field whose value cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field} {problem}")]
pub struct Invalid {
    /// Its path, such as `request.gpu.count`.
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Display, problem: impl Display) -> Self {
        Self { field: field.to_string(), problem: problem.to_string() }
    }
}

type Checked<T> = Result<T, Invalid>;

/// Puts the enclosing field before an invalid one's path.
pub trait Within {
    #[must_use]
    fn within(self, parent: impl Display) -> Self;
}

impl<T> Within for Checked<T> {
    fn within(self, parent: impl Display) -> Self {
        self.map_err(|invalid| Invalid { field: format!("{parent}.{}", invalid.field), ..invalid })
    }
}

pub fn in_range(field: impl Display, value: impl Into<i64>, range: RangeInclusive<u64>) -> Checked<u64> {
    let value = value.into();
    u64::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
        Invalid::new(field, format_args!("is {value}, and must be from {} to {}", range.start(), range.end()))
    })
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
    let most = MAX_DURATION.as_millis() as u64;
    millis.map(|millis| in_range(field, millis, 1..=most).map(Duration::from_millis)).transpose()
}

pub fn at_most(field: impl Display, entries: usize, most: usize) -> Checked<()> {
    if entries > most {
        let problem = format_args!("has {entries} entries, and may have {most}; give fewer");
        return Err(Invalid::new(field, problem));
    }
    Ok(())
}

fn no_longer(field: &impl Display, text: &str, most: usize) -> Checked<Name> {
    if text.len() > most {
        let problem = format_args!("is {} bytes long, and may be {most}; shorten it", text.len());
        return Err(Invalid::new(field, problem));
    }
    Ok(if text.is_empty() { Name::default() } else { text.into() })
}

/// Free text, such as a reason.
pub fn text(field: impl Display, text: &str) -> Checked<Name> {
    no_longer(&field, text, MAX_TEXT)
}

pub fn optional_name(field: impl Display, text: &str) -> Checked<Name> {
    name_of_at_most(field, text, MAX_NAME)
}

/// It may be empty.
fn name_of_at_most(field: impl Display, text: &str, most: usize) -> Checked<Name> {
    let name = no_longer(&field, text, most)?;
    // Nearly every name is, and that is quick to see.
    if text.bytes().fold(true, |plain, byte| plain & byte.is_ascii_graphic()) {
        return Ok(name);
    }
    if text.contains(char::is_control) {
        return Err(Invalid::new(field, format_args!("is {text:?}; remove its control characters")));
    }
    if text.trim() != text {
        return Err(Invalid::new(field, format_args!("is {text:?}; remove the space around it")));
    }
    Ok(name)
}

pub fn name(field: impl Display, text: &str) -> Checked<Name> {
    required(field, text, MAX_NAME)
}

fn required(field: impl Display, text: &str, most: usize) -> Checked<Name> {
    if text.is_empty() {
        Err(Invalid::new(field, "must not be empty"))
    } else {
        name_of_at_most(field, text, most)
    }
}

pub fn names(field: &str, texts: &[String], most: usize) -> Checked<Vec<Name>> {
    if texts.is_empty() {
        return Ok(Vec::new());
    }
    at_most(field, texts.len(), most)?;
    texts.iter().enumerate().map(|(at, text)| name(format_args!("{field}[{at}]"), text)).collect()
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

/// A number from the wire, as a value of its enum.
pub fn known<E: TryFrom<i32>>(field: &str, number: i32) -> Checked<E> {
    E::try_from(number)
        .map_err(|_| Invalid::new(field, format_args!("is {number}, which this broker does not know")))
}

/// It is stored, so it must not change between releases. A field that is added later is absent from
/// the encoding of a message that does not set it.
fn fingerprint(message: &impl prost::Message) -> u64 {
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
