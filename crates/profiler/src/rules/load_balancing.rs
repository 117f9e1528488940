//! LoadBalancing: two cards are loaded unalike.
//!
//! The distance between two histograms is their total variation: 0 if they are equal, and 1 if they
//! have no bin in common.

use super::{Context, LONG_PATIENCE, Outcome, Rule, Spec};
use crate::grant::PerCard;
use crate::parameters::{Kind, Parameter};
use crate::reading::Reading;
use crate::words::percent;

const THRESHOLD: Parameter = Parameter { name: "threshold", kind: Kind::Fraction, default: 0.5 };
/// At 0, 25, 50, 75 and 100%. Finer ones would set apart cards that differ by a few percent.
const BINS: usize = 5;
/// Percentage points from one bin to the next.
const SPACING: f64 = 100.0 / (BINS - 1) as f64;

pub const SPEC: Spec = Spec {
    name: "LoadBalancing",
    parameters: &[THRESHOLD, LONG_PATIENCE],
    start: |values| {
        Box::new(LoadBalancing {
            threshold: values.get(THRESHOLD),
            patience: values.whole(LONG_PATIENCE),
            cards: PerCard::default(),
        })
    },
};

#[derive(Debug)]
struct LoadBalancing {
    threshold: f64,
    patience: u64,
    cards: PerCard<Histogram>,
}

#[derive(Debug, Default)]
struct Histogram {
    seen: u64,
    bins: [f64; BINS],
}

impl Histogram {
    /// Splits the sample between its two nearest bins, so that no edge lies between 74% and 76%.
    fn add(&mut self, percent: f64) {
        self.seen += 1;
        for (at, bin) in self.bins.iter_mut().enumerate() {
            *bin += (1.0 - (percent / SPACING - at as f64).abs()).max(0.0);
        }
    }

    /// The part of it that is in the bins whose bits are set.
    fn share(&self, set: u32) -> f64 {
        (0..BINS).filter(|at| set >> at & 1 == 1).map(|at| self.bins[at]).sum::<f64>() / self.seen as f64
    }

    fn mean(&self) -> f64 {
        (0..BINS).map(|at| self.bins[at] * at as f64 * SPACING).sum::<f64>() / self.seen as f64
    }
}

type Card<'a> = (usize, &'a Histogram);

impl LoadBalancing {
    /// The two cards that are furthest apart, and their distance. That is the most by which their shares of
    /// any set of bins differ, so trying each set finds it without trying each pair of cards.
    fn furthest<'a>(&'a self, cards: impl Iterator<Item = usize>) -> Option<(f64, Card<'a>, Card<'a>)> {
        let known = cards.filter_map(|card| Some((card, self.cards.get(card)?)));
        let ready: Vec<Card> = known.filter(|(_, histogram)| histogram.seen >= self.patience).collect();
        if ready.len() < 2 {
            return None;
        }
        // A set and its complement give one distance, so the last bin stays out.
        let spreads = (1..1 << (BINS - 1)).filter_map(|set| {
            let shares = || ready.iter().map(move |&card| (card.1.share(set), card));
            let low = shares().min_by(|a, b| a.0.total_cmp(&b.0))?;
            let high = shares().max_by(|a, b| a.0.total_cmp(&b.0))?;
            Some(((high.0 - low.0).min(1.0), low.1, high.1))
        });
        spreads.max_by(|a, b| a.0.total_cmp(&b.0))
    }
}

impl Rule for LoadBalancing {
    fn observe(&mut self, reading: &Reading, Context { grant, .. }: Context) -> bool {
        if grant.cards.len() < 2 {
            return false;
        }
        for used in &reading.cards {
            if let Some(busy) = used.busy {
                self.cards.entry(used.card, grant).add(grant.cards[used.card].percent_busy(busy));
            }
        }
        self.furthest(reading.cards.iter().map(|used| used.card)).is_some_and(|pair| pair.0 > self.threshold)
    }

    fn judge(&self, context: Context) -> Outcome {
        let grant = context.grant;
        if grant.cards.len() == 1 {
            return Outcome::NotApplicable("One GPU is granted, and it takes two to compare.".to_owned());
        }
        let Some((distance, a, b)) = self.furthest(0..grant.cards.len()) else {
            let mut seen: Vec<u64> = self.cards.iter().map(|(_, histogram)| histogram.seen).collect();
            seen.sort_unstable();
            let second_most = seen.iter().rev().nth(1).copied().unwrap_or(0);
            return context.gpu_shortfall("the use of two GPUs", second_most, self.patience);
        };
        // Rounded up, less the noise of the sums, so that one above the threshold never reads as equal to it.
        let shown = (distance * 100.0 - 1e-6).ceil().abs() / 100.0;
        if distance <= self.threshold {
            return Outcome::Fine(format!(
                "The measured cards' loads differ by at most {shown:.2}, on a scale of 0 to 1."
            ));
        }
        let (busier, other) = if a.1.mean() >= b.1.mean() { (a, b) } else { (b, a) };
        Outcome::Found {
            message: format!(
                "{} was {} busy on average and {} was {}. Their histograms differ by {shown:.2}, more than {}.",
                grant.card_name(busier.0),
                percent(busier.1.mean()),
                grant.card_name(other.0),
                percent(other.1.mean()),
                self.threshold,
            ),
            advice: "Split the work evenly, and check that each process uses a card of its own.".to_owned(),
        }
    }

    fn follow(&mut self, origins: &[Option<usize>]) {
        self.cards.follow(origins);
    }
}
