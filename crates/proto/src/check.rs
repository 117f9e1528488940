//! Checks of single fields: numbers, names and enums.

use std::fmt::Display;
use std::ops::RangeInclusive;

use allotment_resources::Name;
use allotment_resources::limits::{MAX_NAME, MAX_TEXT};

pub const DEFAULT_TENANT: Name = Name::new_inline("default");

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

pub type Checked<T> = Result<T, Invalid>;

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

pub fn at_most(field: impl Display, entries: usize, most: usize) -> Checked<()> {
    if entries > most {
        let problem = format_args!("has {entries} entries, and may have {most}; give fewer");
        return Err(Invalid::new(field, problem));
    }
    Ok(())
}

pub fn no_longer(field: &impl Display, text: &str, most: usize) -> Checked<Name> {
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
pub fn name_of_at_most(field: impl Display, text: &str, most: usize) -> Checked<Name> {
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

pub fn required(field: impl Display, text: &str, most: usize) -> Checked<Name> {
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

/// A number from the wire, as a value of its enum.
pub fn known<E: TryFrom<i32>>(field: &str, number: i32) -> Checked<E> {
    E::try_from(number)
        .map_err(|_| Invalid::new(field, format_args!("is {number}, which this broker does not know")))
}
