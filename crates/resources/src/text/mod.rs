//! Amounts as people write and read them: sizes, CPUs, GPUs, bandwidth, durations and times.
//!
//! Parsing is exact decimal arithmetic, and a spelling that other tools read in different ways is
//! refused with both readings shown. Every parsed amount fits an `i64`, as the API needs.

mod amount;
mod decimal;
mod duration;
mod time;

use std::borrow::Cow;

pub use amount::{
    format_bandwidth, format_millis, format_size, parse_bandwidth, parse_cpus, parse_gpus, parse_size,
};
pub use duration::{format_duration, parse_duration};
pub use time::{TimeError, format_time, parse_time};

/// Why a text is not an amount. The caller names the flag or key that held it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TextError {
    #[error("expected {expected}")]
    Malformed { expected: &'static str },
    #[error("it cannot be negative")]
    Negative,
    #[error("it needs a unit, such as {examples}")]
    NoUnit { examples: String },
    #[error("it could mean {first} or {second}")]
    Ambiguous { first: String, second: String },
    #[error("it is finer than {step}, the smallest step")]
    TooFine { step: &'static str },
    #[error("it is too large")]
    TooLarge,
    #[error("months and years have no fixed length; use days, such as 30d")]
    CalendarUnit,
}

/// At most `limit` bytes, with an ellipsis where it is cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit - '…'.len_utf8())])
}

/// Escapes the characters with which a text could steer a terminal, break a line or reorder one.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// Control characters, Unicode's line and paragraph separators, and its `Bidi_Control` set.
pub fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_escapes_what_steers_a_terminal_and_nothing_else() {
        for (text, shown) in [
            ("naïve \"節点\" a\\b", "naïve \"節点\" a\\b"),
            ("a\nb\tc", "a\\nb\\tc"),
            ("\x1b[2J", "\\u{1b}[2J"),
            ("\u{9b}x\u{202e}y\u{2066}", "\\u{9b}x\\u{202e}y\\u{2066}"),
        ] {
            assert_eq!(printable(text), shown);
        }
    }
}
