//! What recent requests for GPUs looked like, and how much of a node's GPUs more like them would waste.
//!
//! It is learnt from the requests that have arrived, is never stored, and only ranks nodes that fit.

use std::collections::VecDeque;

use allotment_resources::{Amount, Card, Demand, GpuAmount, GpuMillis, Name, ResourceAvailable};
use foldhash::HashMap;

use crate::state::index::Index;

const CARD: usize = GpuMillis::CARD.0 as usize;
/// Enough to see the rare shapes, and few enough to follow a change in the work.
const WINDOW: usize = 2048;
/// Learning takes tens of microseconds, so it is done at each doubling, and then this often.
const LEARN_EVERY: u64 = 512;
/// How many requests for a part of a card a gap is taken to meet before the cluster is full.
const CHANCES: i32 = 6;
/// The share of the GPUs that a node's CPU or memory cannot feed at the mean ratio which is really lost.
/// Some requests need less than the mean.
const STRANDED_SHARE: f32 = 0.5;

struct Sample {
    gpu: u64,
    cpu: u64,
    memory: u64,
    models: Box<[Name]>,
}

pub(crate) struct Mix {
    recent: VecDeque<Sample>,
    seen: u64,
    /// By the thousandths that are free on a card: how many of them are likely to stay unused.
    gap_waste: Vec<f32>,
    /// For each thousandth of a GPU.
    cpu_per_gpu: f32,
    memory_per_gpu: f32,
    /// By model, in lower case: the demand that insists on it, over its share of the cards.
    scarcity: HashMap<Name, f32>,
}

impl Default for Mix {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            seen: 0,
            gap_waste: gap_waste(&[]),
            cpu_per_gpu: 0.0,
            memory_per_gpu: 0.0,
            scarcity: HashMap::default(),
        }
    }
}

/// The part of a node's state that waste depends on, in thousandths of a GPU but for CPU and memory.
#[derive(Clone, Copy)]
struct Left {
    cpu: f32,
    memory: f32,
    gpu: f32,
    in_gaps: f32,
}

impl Mix {
    /// Notes a request for so many thousandths of a GPU.
    pub fn observe(&mut self, demand: &Demand, GpuMillis(gpu): GpuMillis, index: &Index) {
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        let models = demand.gpu.as_ref().map(|gpu| gpu.models.clone()).unwrap_or_default();
        self.recent.push_back(Sample {
            gpu,
            cpu: demand.amounts[Amount::Cpu],
            memory: demand.amounts[Amount::Memory],
            models,
        });
        self.seen += 1;
        if self.seen.is_power_of_two() || self.seen.is_multiple_of(LEARN_EVERY) {
            self.learn(index);
        }
    }

    fn learn(&mut self, index: &Index) {
        let sum = |of: fn(&Sample) -> u64| self.recent.iter().map(|sample| of(sample) as f32).sum::<f32>();
        let gpu = sum(|sample| sample.gpu);
        (self.cpu_per_gpu, self.memory_per_gpu) = (sum(|it| it.cpu) / gpu, sum(|it| it.memory) / gpu);

        let mut counts = [0.0; CARD];
        self.recent.iter().filter(|it| it.gpu < CARD as u64).for_each(|it| counts[it.gpu as usize] += 1.0);
        self.gap_waste =
            gap_waste(&counts.into_iter().enumerate().filter(|&(_, n)| n > 0.0).collect::<Vec<_>>());

        self.scarcity.clear();
        let all_cards = index.cards() as f32;
        for sample in self.recent.iter().filter(|sample| !sample.models.is_empty()) {
            let mut models: Vec<Name> = sample.models.iter().map(Index::model_key).collect();
            models.sort();
            models.dedup();
            let cards: u64 = models.iter().map(|model| index.cards_of(model)).sum();
            for model in models {
                *self.scarcity.entry(model).or_default() +=
                    sample.gpu as f32 / gpu * all_cards / cards.max(1) as f32;
            }
        }
    }

    /// The CPU that so many cards are likely to need beside them.
    pub fn cpu_for(&self, cards: u64) -> u64 {
        (self.cpu_per_gpu * (cards * GpuMillis::CARD.0) as f32) as u64
    }

    /// Zero for a model that no request insists on, and 1 if those that do would fill it as they fill all.
    pub fn scarcity(&self, model: &Name) -> f32 {
        self.scarcity.get(&Index::model_key(model)).copied().unwrap_or(0.0)
    }

    /// By how many thousandths of a GPU granting `demand` would raise the node's likely waste.
    pub fn added_waste(&self, available: &ResourceAvailable, demand: &Demand) -> f32 {
        let spare = |card: &Card| if card.is_idle() { CARD } else { card.spare_millis().0 as usize };
        let cards = available.gpu();
        let before = Left {
            cpu: available.cpu().free() as f32,
            memory: available.memory().free() as f32,
            gpu: cards.iter().map(spare).sum::<usize>() as f32,
            in_gaps: cards.iter().map(|card| self.gap_waste[spare(card)]).sum(),
        };
        let cpu = (before.cpu - demand.most_cpu() as f32).max(0.0);
        let mut after = Left { cpu, memory: before.memory - demand.amounts[Amount::Memory] as f32, ..before };
        match demand.gpu.as_ref().map(|gpu| gpu.amount) {
            None => {}
            Some(GpuAmount::Cards { count, .. }) => after.gpu -= (count * GpuMillis::CARD.0) as f32,
            // It goes on the fullest card that fits.
            Some(part) => {
                let fitting =
                    cards.iter().filter_map(|card| Some((spare(card), card.price(part)?.0.0 as usize)));
                if let Some((free, taken)) = fitting.min() {
                    after.gpu -= taken as f32;
                    after.in_gaps += self.gap_waste[free - taken] - self.gap_waste[free];
                }
            }
        }
        self.waste(after) - self.waste(before)
    }

    /// What stays in the gaps of part-used cards, and what is stranded by a lack of CPU or memory.
    fn waste(&self, left: Left) -> f32 {
        // A ratio of zero gives infinity or NaN, and `min` and `max` pass over both.
        let fed = (left.cpu / self.cpu_per_gpu).min(left.memory / self.memory_per_gpu);
        left.in_gaps + STRANDED_SHARE * (left.gpu - left.in_gaps - fed).max(0.0)
    }
}

/// From how often each size of part was asked for. A gap either meets a part that fits it, and leaves a
/// smaller gap, or is lost whole. An idle card is no gap.
fn gap_waste(parts: &[(usize, f32)]) -> Vec<f32> {
    let all: f32 = parts.iter().map(|&(_, count)| count).sum();
    let mut waste = vec![0.0; CARD + 1];
    for gap in 1..CARD {
        let fitting = parts.iter().take_while(|&&(size, _)| size <= gap);
        let (count, left) = fitting
            .fold((0.0, 0.0), |(n, left), &(size, count)| (n + count, left + count * waste[gap - size]));
        waste[gap] = gap as f32;
        if count > 0.0 {
            let unmet = (1.0 - count / all).powi(CHANCES);
            waste[gap] = unmet * gap as f32 + (1.0 - unmet) * left / count;
        }
    }
    waste
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_wastes_what_the_known_parts_would_leave_of_it() {
        let waste = gap_waste(&[(300, 5.0)]);
        assert_eq!([250, 300, 700, 1000].map(|gap| waste[gap]), [250.0, 0.0, 100.0, 0.0]);
    }
}
