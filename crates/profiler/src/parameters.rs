//! A rule's parameters: their ranges, their defaults, and their values as people type them.

use allotment_resources::limits::MAX_BYTES;
use allotment_resources::text::parse_size;

/// Sixteen years at the default period, so longer than any lease.
const MAX_PATIENCE: f64 = 1e9;
/// A window is kept sample by sample for each card. This one is 83 minutes at the default period.
const MAX_WINDOW: f64 = 10_000.0;
/// Eleven times the amount is past any useful margin.
const MAX_MARGIN: f64 = 1000.0;

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Patience,
    Window,
    Percent,
    /// A percentage on top of an amount, which may pass 100.
    Margin,
    Fraction,
    Size,
}

#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub default: f64,
}

impl Parameter {
    pub const fn patience(default: f64) -> Self {
        Self { name: "patience", kind: Kind::Patience, default }
    }

    pub const fn window(default: f64) -> Self {
        Self { name: "window", kind: Kind::Window, default }
    }

    pub const fn percent(name: &'static str, default: f64) -> Self {
        Self { name, kind: Kind::Percent, default }
    }
}

impl Kind {
    pub fn parse(self, text: &str) -> Option<f64> {
        let number = |text: &str, low: f64, high: f64| {
            text.trim().parse().ok().filter(|value| (low..=high).contains(value))
        };
        let whole = |high| number(text, 1.0, high).filter(|value: &f64| value.fract() == 0.0);
        let percentage = text.trim().strip_suffix('%');
        match self {
            Self::Patience => whole(MAX_PATIENCE),
            Self::Window => whole(MAX_WINDOW),
            Self::Percent => number(percentage.unwrap_or(text), 0.0, 100.0),
            Self::Margin => number(percentage.unwrap_or(text), 0.0, MAX_MARGIN),
            Self::Fraction => match percentage {
                Some(percentage) => number(percentage, 0.0, 100.0).map(|value| value / 100.0),
                None => number(text, 0.0, 1.0),
            },
            Self::Size => parse_size(text).ok().filter(|&bytes| bytes <= MAX_BYTES).map(|bytes| bytes as f64),
        }
    }

    pub fn range(self) -> String {
        match self {
            Self::Patience => format!("a whole number of samples from 1 to {MAX_PATIENCE}"),
            Self::Window => format!("a whole number of samples from 1 to {MAX_WINDOW}"),
            Self::Percent => "a percentage from 0 to 100".to_owned(),
            Self::Margin => format!("a percentage from 0 to {MAX_MARGIN}"),
            Self::Fraction => "a number from 0 to 1".to_owned(),
            Self::Size => "a size with its unit, such as 100KiB, from 0 to 4PiB".to_owned(),
        }
    }
}

/// The values that were given for one rule. Of two for one parameter, the first counts.
#[derive(Debug, Default)]
pub struct Values(pub Vec<(&'static str, f64)>);

impl Values {
    pub fn get(&self, parameter: Parameter) -> f64 {
        self.0.iter().find(|(name, _)| *name == parameter.name).map_or(parameter.default, |given| given.1)
    }

    pub fn whole(&self, parameter: Parameter) -> u64 {
        self.get(parameter) as u64
    }
}
