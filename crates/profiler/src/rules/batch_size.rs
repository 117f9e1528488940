//! BatchSize: the CPUs, the GPUs and their memory all have room to spare.
//!
//! Of several cards it takes the busiest and the fullest, since a batch can grow only if it fits them all.

use super::{Context, LONG_PATIENCE, Outcome, Rule, Spec};
use crate::parameters::Parameter;
use crate::reading::{Reading, Use};
use crate::window::{Window, level};
use crate::words::count;

const CPU: Parameter = Parameter::percent("cpu_threshold_p95", 70.0);
const GPU: Parameter = Parameter::percent("gpu_threshold_p95", 70.0);
const GPU_MEMORY: Parameter = Parameter::percent("gpu_memory_threshold_p95", 70.0);
const WINDOW: Parameter = Parameter::window(500.0);

pub const SPEC: Spec = Spec {
    name: "BatchSize",
    parameters: &[CPU, GPU, GPU_MEMORY, WINDOW, LONG_PATIENCE],
    start: |values| {
        Box::new(BatchSize {
            thresholds: [CPU, GPU, GPU_MEMORY].map(|parameter| values.get(parameter)),
            window: values.whole(WINDOW),
            patience: values.whole(LONG_PATIENCE),
            levels: Default::default(),
        })
    },
};

#[derive(Debug)]
struct BatchSize {
    /// This and `levels` are for the CPUs, the GPUs and their memory.
    thresholds: [f64; 3],
    window: u64,
    patience: u64,
    levels: [Window; 3],
}

impl BatchSize {
    fn all_are_low(&self) -> bool {
        self.levels.iter().zip(self.thresholds).all(|(level, threshold)| level.percentile(95) < threshold)
    }
}

impl Rule for BatchSize {
    fn observe(&mut self, reading: &Reading, Context { grant, .. }: Context) -> bool {
        let cards = || reading.cards.iter().map(|used| (&grant.cards[used.card], used));
        let busiest = cards().filter_map(|(card, used)| Some(card.percent_busy(used.busy?))).reduce(f64::max);
        let fullest = cards().filter_map(|(card, used)| card.percent_full(used.memory?)).reduce(f64::max);
        let (Some(cpu), Some(gpu), Some(memory)) = (reading.cpu.and_then(Use::percent), busiest, fullest)
        else {
            return false;
        };
        let mut is_due = false;
        for (window, level) in self.levels.iter_mut().zip([cpu, gpu, memory]) {
            is_due = window.push(level, self.window, self.patience);
        }
        is_due && self.all_are_low()
    }

    fn judge(&self, context: Context) -> Outcome {
        let first = &self.levels[0];
        if first.seen < self.patience {
            let what = "CPU use, GPU use and the memory of a card of known size together";
            return context.gpu_shortfall(what, first.seen, self.patience);
        }
        let [cpu, gpu, memory] = self.levels.each_ref().map(|window| level(window.percentile(95)));
        let levels = format!(
            "over {}, the p95 was {cpu} of the granted CPU, {gpu} of the GPU and {memory} of its memory.",
            count(first.held(), "sample"),
        );
        if !self.all_are_low() {
            return Outcome::Fine(format!("Not everything has room to spare: {levels}"));
        }
        Outcome::Found {
            message: format!("Everything has room to spare: {levels}"),
            advice: "Raise the batch size, or ask for a smaller card or a part of one.".to_owned(),
        }
    }
}
