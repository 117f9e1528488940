//! GPUMemoryIncrease: a card's mean memory over one window is well above that over the window before.

use std::collections::VecDeque;

use allotment_resources::text::format_size;

use super::{Context, LONG_PATIENCE, Outcome, Rule, Spec};
use crate::grant::PerCard;
use crate::parameters::Parameter;
use crate::reading::Reading;
use crate::words::percent;

const INCREASE: Parameter = Parameter::percent("increase", 5.0);
const WINDOW: Parameter = Parameter::window(10.0);

pub const SPEC: Spec = Spec {
    name: "GPUMemoryIncrease",
    parameters: &[INCREASE, WINDOW, LONG_PATIENCE],
    start: |values| {
        Box::new(GpuMemoryIncrease {
            increase: values.get(INCREASE),
            window: values.whole(WINDOW) as usize,
            // One sample cannot rise.
            patience: values.whole(LONG_PATIENCE).max(2),
            cards: PerCard::default(),
            largest: None,
        })
    },
};

#[derive(Debug)]
struct GpuMemoryIncrease {
    increase: f64,
    window: usize,
    patience: u64,
    cards: PerCard<Sums>,
    largest: Option<Rise>,
}

/// Running totals before each of the latest samples, so that any stretch's sum is one subtraction.
#[derive(Debug, Default)]
struct Sums {
    seen: u64,
    total: u64,
    before: VecDeque<u64>,
}

#[derive(Debug)]
struct Rise {
    percent: f64,
    card: String,
    from: u64,
    to: u64,
    of: &'static str,
}

impl Sums {
    fn push(&mut self, memory: u64, window: usize) {
        if self.before.len() == 2 * window {
            self.before.pop_front();
        }
        self.before.push_back(self.total);
        self.total = self.total.wrapping_add(memory);
        self.seen += 1;
    }

    /// Of the earlier half and the later one. It needs two samples.
    fn means(&self) -> (u64, u64) {
        let (held, half) = (self.before.len(), self.before.len() / 2);
        let (start, middle) = (self.before[held - 2 * half], self.before[held - half]);
        (middle.wrapping_sub(start) / half as u64, self.total.wrapping_sub(middle) / half as u64)
    }
}

impl Rule for GpuMemoryIncrease {
    fn observe(&mut self, reading: &Reading, Context { grant, .. }: Context) -> bool {
        for used in &reading.cards {
            let Some(memory) = used.memory else { continue };
            let sums = self.cards.entry(used.card, grant);
            sums.push(memory, self.window);
            if sums.seen < self.patience {
                continue;
            }
            let (from, to) = sums.means();
            let (base, of) = match grant.cards[used.card].memory {
                0 => (from, "what it held before"),
                granted => (granted, "the grant"),
            };
            let percent = if base == 0 { 0.0 } else { 100.0 * to.saturating_sub(from) as f64 / base as f64 };
            if self.largest.as_ref().is_none_or(|largest| percent > largest.percent) {
                self.largest = Some(Rise { percent, card: grant.card_name(used.card), from, to, of });
            }
        }
        self.largest.as_ref().is_some_and(|rise| rise.percent > self.increase)
    }

    fn judge(&self, context: Context) -> Outcome {
        let Some(rise) = &self.largest else {
            let have = self.cards.iter().map(|(_, sums)| sums.seen).max().unwrap_or(0);
            return context.gpu_shortfall("GPU memory", have, self.patience);
        };
        if rise.percent <= self.increase {
            return Outcome::Fine(format!(
                "From sample {} on, no card's mean memory rose by more than {} of {} from one window to the next.",
                self.patience,
                percent(self.increase),
                rise.of,
            ));
        }
        Outcome::Found {
            message: format!(
                "The mean memory in use on {} jumped from {} to {}, by {} of {}.",
                rise.card,
                format_size(rise.from),
                format_size(rise.to),
                percent(rise.percent),
                rise.of,
            ),
            advice:
                "If the work did not change then, look for a leak, such as tensors kept from one step to \
                     the next, before the card runs out."
                    .to_owned(),
        }
    }

    fn follow(&mut self, origins: &[Option<usize>]) {
        self.cards.follow(origins);
    }
}
