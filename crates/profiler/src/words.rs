//! Amounts and lists as they read in verdicts and reports.

use std::time::Duration;

use allotment_resources::text::{format_duration, format_millis};

/// `1 sample`, `3 samples`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Thousandths of a core or a card: `1 CPU`, `0.25 GPUs`.
pub fn millis(millis: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_millis(millis), if millis == 1000 { "" } else { "s" })
}

/// To a tenth: `5%`, `69.9%`.
pub fn percent(percent: f64) -> String {
    format!("{}%", (percent * 10.0).round() / 10.0)
}

/// In its two largest units: `1.5s` reads `2s`, and `1h30m12s` reads `1h30m`.
pub fn span(ms: u64) -> String {
    let step = match ms {
        0..1000 => 1,
        1000..3_600_000 => 1000,
        3_600_000..86_400_000 => 60_000,
        _ => 3_600_000,
    };
    format_duration(Duration::from_millis(ms.saturating_add(step / 2) / step * step))
}

/// `a`, `a and b`, `a, b and c`.
pub fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>, last_joint: &str) -> String {
    let items: Vec<T> = items.into_iter().collect();
    match items.iter().map(T::as_ref).collect::<Vec<_>>().as_slice() {
        [] => String::new(),
        [only] => (*only).to_owned(),
        [rest @ .., last] => format!("{} {last_joint} {last}", rest.join(", ")),
    }
}
