//! OverUse: the allocation takes more than it was granted, sample after sample, on some node or card.

use allotment_resources::text::format_size;

use super::{Context, Outcome, Rule, Spec};
use crate::grant::Grant;
use crate::parameters::{Kind, Parameter};
use crate::reading::Reading;
use crate::words::{count, millis, percent};

/// CPU time is counted in ticks, and pages that processes share are counted for each.
const TOLERANCE: Parameter = Parameter { name: "tolerance", kind: Kind::Margin, default: 10.0 };
/// Five seconds at the default period, which a burst at start-up does not last.
const PATIENCE: Parameter = Parameter::patience(10.0);
/// In thousandths of a core. Less harms no neighbour, however small the grant.
const NEGLIGIBLE_CPU: u64 = 50;

pub const SPEC: Spec = Spec {
    name: "OverUse",
    parameters: &[TOLERANCE, PATIENCE],
    start: |values| {
        Box::new(OverUse {
            tolerance: values.get(TOLERANCE),
            patience: values.whole(PATIENCE),
            streaks: Default::default(),
        })
    },
};

#[derive(Debug, Clone, Copy)]
enum Limit {
    Cpu,
    Memory,
    Scratch,
    SharedTime,
    SharedMemory,
    Cards,
}

impl Limit {
    const ALL: [Self; 6] =
        [Self::Cpu, Self::Memory, Self::Scratch, Self::SharedTime, Self::SharedMemory, Self::Cards];

    /// What must be measured before the rule can say that the grant was kept.
    fn needs(self, grant: &Grant) -> Option<&'static str> {
        let mut parts = grant.cards.iter().filter(|card| card.is_part());
        match self {
            Self::Cpu => Some("CPU use"),
            Self::Memory => (grant.memory > 0).then_some("memory"),
            Self::SharedTime => parts.next().map(|_| "the use of the shared GPU"),
            Self::SharedMemory => parts.find(|card| card.memory > 0).map(|_| "the memory of the shared GPU"),
            // Scratch is measured only on nodes that confine.
            Self::Scratch | Self::Cards => None,
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::Cpu => "Ask for more with `--cpus`, or run fewer threads.",
            Self::Memory => "Ask for more with `--memory`, or the node may run out.",
            Self::Scratch => "Ask for more with `--scratch`, or the node's disk may fill.",
            Self::SharedTime | Self::SharedMemory => {
                "Ask for more of the card with `--gpus`: others share it."
            }
            Self::Cards => "Use only the cards in `CUDA_VISIBLE_DEVICES`, and ask for more with `--gpus`.",
        }
    }
}

#[derive(Debug)]
struct OverUse {
    tolerance: f64,
    patience: u64,
    streaks: [Streak; Limit::ALL.len()],
}

#[derive(Debug, Default)]
struct Streak {
    seen: u64,
    length: u64,
    /// What was seen when it first lasted long enough.
    finding: Option<String>,
}

/// The use of one node or card.
struct Measure {
    at: usize,
    used: u64,
    granted: u64,
}

impl OverUse {
    /// `None` if it was not measured, and else the place that is furthest over, if any is.
    fn worst(&self, measures: impl Iterator<Item = Measure>, negligible: u64) -> Option<Option<Measure>> {
        let mut measures = measures.peekable();
        measures.peek()?;
        let is_over = |m: &Measure| {
            m.used > negligible && 100.0 * m.used as f64 > (100.0 + self.tolerance) * m.granted as f64
        };
        Some(measures.filter(is_over).max_by_key(|m| m.used.saturating_sub(m.granted)))
    }

    /// `None` if it was not measured, and else what was taken beyond the grant, if anything was.
    fn excess(&self, limit: Limit, reading: &Reading, grant: &Grant) -> Option<Option<String>> {
        let nodes = reading.nodes.iter().map(|used| (used, &grant.nodes[used.node]));
        let cards = reading.cards.iter().map(|used| (used, &grant.cards[used.card]));
        let parts = cards.filter(|(_, card)| card.is_part());
        let measure = |at, used: Option<u64>, granted| Some(Measure { at, used: used?, granted });
        let sized = |m: &Measure| m.granted > 0;
        Some(match limit {
            Limit::Cpu => {
                let measures = nodes.filter_map(|(used, node)| measure(used.node, used.cpu, node.cpu));
                self.worst(measures, NEGLIGIBLE_CPU)?.map(|m| {
                    let (used, granted) = (millis(m.used, "CPU"), millis(m.granted, "CPU"));
                    format!("{used}{} with {granted} granted", grant.on_node(m.at))
                })
            }
            Limit::Memory | Limit::Scratch => {
                let what = if let Limit::Memory = limit { "memory" } else { "scratch" };
                let measures = nodes.filter_map(|(used, node)| match limit {
                    Limit::Memory => measure(used.node, used.memory, node.memory),
                    _ => measure(used.node, used.scratch, node.scratch),
                });
                self.worst(measures.filter(sized), 0)?.map(|m| {
                    let (used, granted) = (format_size(m.used), format_size(m.granted));
                    format!("{used} of {what}{} with {granted} granted", grant.on_node(m.at))
                })
            }
            Limit::SharedTime => {
                let measures = parts.filter_map(|(used, card)| measure(used.card, used.busy, card.millis));
                self.worst(measures, 0)?.map(|m| {
                    let (used, granted) = (m.used as f64 / 10.0, m.granted as f64 / 10.0);
                    format!("{used}% of the time of {} with {granted}% granted", grant.card_name(m.at))
                })
            }
            Limit::SharedMemory => {
                let measures = parts.filter_map(|(used, card)| measure(used.card, used.memory, card.memory));
                self.worst(measures.filter(sized), 0)?.map(|m| {
                    let (used, granted) = (format_size(m.used), format_size(m.granted));
                    format!("{used} of the memory of {} with {granted} granted", grant.card_name(m.at))
                })
            }
            Limit::Cards => reading
                .stray
                .as_ref()
                .map(|(node, id)| format!("the card {id:?}{}, which is not granted", grant.on_node(*node))),
        })
    }
}

impl Rule for OverUse {
    fn observe(&mut self, reading: &Reading, context: Context) -> bool {
        for limit in Limit::ALL {
            if self.streaks[limit as usize].finding.is_some() {
                continue;
            }
            let Some(excess) = self.excess(limit, reading, context.grant) else { continue };
            let streak = &mut self.streaks[limit as usize];
            streak.seen += 1;
            streak.length = if excess.is_some() { streak.length + 1 } else { 0 };
            streak.finding = excess.filter(|_| streak.length >= self.patience);
        }
        self.streaks.iter().any(|streak| streak.finding.is_some())
    }

    fn needs_whole_life(&self, outcome: &Outcome) -> bool {
        !outcome.is_found()
    }

    fn judge(&self, context: Context) -> Outcome {
        let limits = || Limit::ALL.into_iter().zip(&self.streaks);
        let (findings, mut advice): (Vec<_>, Vec<_>) =
            limits().filter_map(|(limit, streak)| Some((streak.finding.as_deref()?, limit.advice()))).unzip();
        let in_a_row = format!("{} in a row", count(self.patience, "sample"));
        if !findings.is_empty() {
            advice.dedup();
            let message = format!("It was over its grant for {in_a_row}, and used {}.", findings.join("; "));
            return Outcome::Found { message, advice: advice.join(" ") };
        }
        let mut needed =
            limits().filter_map(|(limit, streak)| Some((limit.needs(context.grant)?, streak.seen)));
        match needed.find(|&(_, seen)| seen < self.patience) {
            Some((what, seen)) => context.shortfall(what, seen, self.patience),
            None => {
                let (grant, tolerance) = (context.grant, percent(self.tolerance));
                let mut message =
                    format!("It was never more than {tolerance} over its grant for {in_a_row}.");
                if grant.nodes.iter().any(|node| node.cpu < NEGLIGIBLE_CPU) {
                    message += &format!(" Up to {} do not count.", millis(NEGLIGIBLE_CPU, "CPU"));
                }
                if grant.memory == 0 {
                    message += " Its memory was not judged, since none is granted.";
                }
                Outcome::Fine(message)
            }
        }
    }
}
