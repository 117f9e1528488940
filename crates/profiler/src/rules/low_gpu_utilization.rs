//! LowGPUUtilization: a card is seldom busy, or is busy in bursts with stalls between them.

use super::{Context, LONG_PATIENCE, Outcome, Rule, Spec};
use crate::grant::PerCard;
use crate::parameters::Parameter;
use crate::reading::Reading;
use crate::window::{Window, level};
use crate::words::{count, percent};

const THRESHOLD_P95: Parameter = Parameter::percent("threshold_p95", 70.0);
const THRESHOLD_P5: Parameter = Parameter::percent("threshold_p5", 10.0);
const WINDOW: Parameter = Parameter::window(500.0);

pub const SPEC: Spec = Spec {
    name: "LowGPUUtilization",
    parameters: &[THRESHOLD_P95, THRESHOLD_P5, WINDOW, LONG_PATIENCE],
    start: |values| {
        Box::new(LowGpuUtilization {
            threshold_p95: values.get(THRESHOLD_P95),
            threshold_p5: values.get(THRESHOLD_P5),
            window: values.whole(WINDOW),
            patience: values.whole(LONG_PATIENCE),
            cards: PerCard::default(),
        })
    },
};

#[derive(Debug)]
struct LowGpuUtilization {
    threshold_p95: f64,
    threshold_p5: f64,
    window: u64,
    patience: u64,
    cards: PerCard<Window>,
}

impl Rule for LowGpuUtilization {
    fn observe(&mut self, reading: &Reading, Context { grant, .. }: Context) -> bool {
        let mut found = false;
        for used in &reading.cards {
            let Some(busy) = used.busy else { continue };
            let window = self.cards.entry(used.card, grant);
            if window.push(grant.cards[used.card].percent_busy(busy), self.window, self.patience) {
                found |=
                    window.percentile(95) < self.threshold_p95 || window.percentile(5) < self.threshold_p5;
            }
        }
        found
    }

    fn judge(&self, context: Context) -> Outcome {
        let ready = || self.cards.iter().filter(|(_, window)| window.seen >= self.patience);
        let lowest = |rank| {
            let levels = ready().map(|(card, window)| (window.percentile(rank), card, window));
            levels.min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let (Some((p95, card, window)), Some((p5, stalling, bursts))) = (lowest(95), lowest(5)) else {
            let have = self.cards.iter().map(|(_, window)| window.seen).max().unwrap_or(0);
            return context.gpu_shortfall("GPU use", have, self.patience);
        };
        if p95 < self.threshold_p95 {
            let low = ready().filter(|(_, window)| window.percentile(95) < self.threshold_p95).count();
            let others = match context.grant.cards.len() {
                1 => String::new(),
                all => format!(" That holds for {low} of the {all} cards."),
            };
            return Outcome::Found {
                message: format!(
                    "{} is underused: over {}, its p95 was {} of the grant, below {}.{others}",
                    context.grant.card_name(card),
                    count(window.held(), "sample"),
                    level(p95),
                    percent(self.threshold_p95),
                ),
                advice: "Give it more work at a time, with larger batches or faster input, or ask for fewer \
                         cards or a part of one."
                    .to_owned(),
            };
        }
        if p5 < self.threshold_p5 {
            return Outcome::Found {
                message: format!(
                    "{} stalls between bursts: over {}, its p95 was {} of the grant and its p5 {}, below {}.",
                    context.grant.card_name(stalling),
                    count(bursts.held(), "sample"),
                    level(bursts.percentile(95)),
                    level(p5),
                    percent(self.threshold_p5),
                ),
                advice: "Look for what it waits on, such as loading data, writing checkpoints or other \
                         workers, and overlap that with its work."
                    .to_owned(),
            };
        }
        Outcome::Fine(format!(
            "Over the latest window, the lowest p95 of a measured card was {} of the grant, and the lowest p5 {}.",
            level(p95),
            level(p5),
        ))
    }

    fn follow(&mut self, origins: &[Option<usize>]) {
        self.cards.follow(origins);
    }
}
