//! Units, and the round values at which a plot's axes are labelled.

use std::time::Duration;

use allotment_resources::text::{format_duration, format_millis, format_size};

/// So many steps at most, whose labels still fit a phone.
const STEPS: u64 = 4;
const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// Steps of time that read well, between a second and a day.
const CLOCK_STEPS: [u64; 17] = [
    SECOND,
    2 * SECOND,
    5 * SECOND,
    10 * SECOND,
    15 * SECOND,
    30 * SECOND,
    MINUTE,
    2 * MINUTE,
    5 * MINUTE,
    10 * MINUTE,
    15 * MINUTE,
    30 * MINUTE,
    HOUR,
    2 * HOUR,
    3 * HOUR,
    6 * HOUR,
    12 * HOUR,
];

#[derive(Debug, Clone, Copy)]
pub enum Unit {
    /// Thousandths of a core or a card.
    Millis,
    Bytes,
    BytesPerSecond,
}

/// The least of 1, 2, 5, 10, 20 and so on that is at least `least`.
fn decimal_step(least: u64) -> u64 {
    let power = 10u64.pow(least.max(1).ilog10());
    [1, 2, 5, 10]
        .map(|factor| power.saturating_mul(factor))
        .into_iter()
        .find(|&step| step >= least)
        .unwrap_or(least)
}

impl Unit {
    pub fn show(self, amount: u64) -> String {
        match self {
            // Three decimals are noise beside whole cores.
            Self::Millis if amount >= 10_000 => format_millis(amount.saturating_add(50) / 100 * 100),
            Self::Millis if amount >= 1000 => format_millis((amount + 5) / 10 * 10),
            Self::Millis => format_millis(amount),
            Self::BytesPerSecond if amount > 0 => format!("{}/s", format_size(amount)),
            Self::Bytes | Self::BytesPerSecond => format_size(amount),
        }
    }

    /// From zero to `most` or the first round value above it.
    pub fn ticks(self, most: u64) -> Vec<u64> {
        let least = most.div_ceil(STEPS);
        let step = match self {
            Self::Millis if most == 1000 => least,
            Self::Millis => decimal_step(least),
            Self::Bytes | Self::BytesPerSecond => least.next_power_of_two(),
        };
        (0..=most.div_ceil(step).max(1)).map(|at| step.saturating_mul(at)).collect()
    }
}

/// From zero up to `end_ms`, with their labels.
pub fn time_ticks(end_ms: u64) -> impl Iterator<Item = (u64, String)> {
    let least = end_ms.div_ceil(STEPS + 1);
    let step = match CLOCK_STEPS.into_iter().find(|&step| step >= least) {
        _ if least <= SECOND / 2 => decimal_step(least),
        Some(step) => step,
        None => DAY * decimal_step(least.div_ceil(DAY)),
    };
    (0..=end_ms / step).map(move |at| {
        let label = match at * step {
            0 => "0".to_owned(),
            ms if step < SECOND => format!("{}s", format_millis(ms)),
            ms => format_duration(Duration::from_millis(ms)),
        };
        (at * step, label)
    })
}
