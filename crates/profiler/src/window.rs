//! The latest values of a percentage, and their percentiles.

use std::collections::VecDeque;

use crate::words::percent;

/// A window is judged each time that this part of it is new, which keeps the cost of a sample constant.
const JUDGED_EVERY: usize = 8;
/// Values are kept in hundredths of a percent.
const SCALE: f64 = 100.0;

/// A percentile in words. It is rounded down, so that one below a threshold never reads as equal to it.
pub fn level(percentile: f64) -> String {
    // A window keeps nothing above that.
    if percentile >= 100.0 {
        "100% or more".to_owned()
    } else {
        percent(((percentile * SCALE).round() / 10.0).floor() / 10.0)
    }
}

#[derive(Debug, Default)]
pub struct Window {
    values: VecDeque<u16>,
    /// All that were ever pushed.
    pub seen: u64,
    due: u64,
}

impl Window {
    /// Whether it is time to judge: at `patience`, however few of `size` there are, and often after that.
    pub fn push(&mut self, percent: f64, size: u64, patience: u64) -> bool {
        if self.values.len() as u64 >= size {
            self.values.pop_front();
        }
        self.values.push_back((percent.min(100.0) * SCALE) as u16);
        self.seen += 1;
        let is_due = self.seen >= patience.max(self.due);
        if is_due {
            self.due = self.seen + (self.values.len() / JUDGED_EVERY) as u64;
        }
        is_due
    }

    pub fn held(&self) -> u64 {
        self.values.len() as u64
    }

    /// Takes the higher of two neighbours, so that one dip among a few values is not their 5th percentile.
    pub fn percentile(&self, rank: usize) -> f64 {
        let Some(last) = self.values.len().checked_sub(1) else { return 0.0 };
        let mut values: Vec<u16> = self.values.iter().copied().collect();
        f64::from(*values.select_nth_unstable((last * rank).div_ceil(100)).1) / SCALE
    }
}
