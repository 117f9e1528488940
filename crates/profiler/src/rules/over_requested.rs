//! OverRequested: even at its peak, the allocation left much of its grant unused.
//!
//! It judges at the end, since the peak may be yet to come. A gang's processes all get the same, so the
//! node whose processes needed most sets the advice. A set of unlike requests is judged by its totals.

use allotment_resources::Millicores;
use allotment_resources::text::{format_millis, format_size};

use super::{Context, Outcome, Rule, Spec};
use crate::grant::{Grant, PerCard};
use crate::parameters::{Kind, Parameter};
use crate::reading::{Reading, Use};
use crate::words::{list, millis, percent};

/// Clear of one half, so that one thread on two cores is found whatever the noise.
const THRESHOLD: Parameter = Parameter::percent("threshold", 60.0);
/// Samples miss brief peaks, and the next run will differ.
const HEADROOM: Parameter = Parameter { name: "headroom", kind: Kind::Margin, default: 20.0 };
/// Five seconds at the default period. A shorter run is mostly its start-up.
const PATIENCE: Parameter = Parameter::patience(10.0);

const CORE: u64 = Millicores::CORE.0;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// A card is in use from this percentage of its time, above the 1% that an idle one often shows.
const USED_TIME: f64 = 2.0;
/// Or from this percentage of its memory, above what a framework takes on each card that it sees.
const USED_MEMORY: f64 = 10.0;
/// A twentieth of a card, in thousandths, so that the advice is a round fraction.
const FRACTION_STEP: u64 = 50;

pub const SPEC: Spec = Spec {
    name: "OverRequested",
    parameters: &[THRESHOLD, HEADROOM, PATIENCE],
    start: |values| {
        Box::new(OverRequested {
            threshold: values.get(THRESHOLD),
            headroom: values.get(HEADROOM),
            patience: values.whole(PATIENCE),
            ..OverRequested::default()
        })
    },
};

#[derive(Debug, Default)]
struct OverRequested {
    threshold: f64,
    headroom: f64,
    patience: u64,
    cpu: Peak,
    memory: Peak,
    /// Samples that measured every card.
    gpu_seen: u64,
    cards: PerCard<CardPeak>,
}

#[derive(Debug, Default)]
struct Peak {
    /// Samples that measured every node.
    seen: u64,
    total: u64,
    per_process: u64,
}

#[derive(Debug, Default)]
struct CardPeak {
    seen: u64,
    busy: u64,
    memory: Option<u64>,
}

/// Too much of one resource.
struct Surplus {
    used: String,
    /// `None` to ask for none of it.
    flag: Option<String>,
    caveat: &'static str,
}

impl Peak {
    fn add(&mut self, all: Option<Use>, per_process: impl Iterator<Item = u64>) {
        let Some(all) = all else { return };
        self.seen += u64::from(all.whole);
        self.total = self.total.max(all.used);
        self.per_process = per_process.fold(self.per_process, u64::max);
    }

    /// The peak and the grant, as the request's flags count them.
    fn against(&self, granted: u64, grant: &Grant) -> (u64, u64) {
        if grant.has_parts {
            (self.total, granted)
        } else {
            (self.per_process, granted / grant.processes.max(1))
        }
    }
}

impl OverRequested {
    fn is_low(&self, peak: u64, granted: u64) -> bool {
        100.0 * (peak as f64) < self.threshold * granted as f64
    }

    /// The peaks, where there is no advice to give. They may be low all the same.
    fn peaks(&self, grant: &Grant) -> Outcome {
        let (cpu, memory) = (self.cpu.against(grant.cpu, grant), self.memory.against(grant.memory, grant));
        let mut used = Vec::new();
        used.extend((grant.cpu > 0).then(|| cpu_used(cpu.0, cpu.1)));
        used.extend((grant.memory > 0).then(|| memory_used(memory.0, memory.1)));
        let mut message = Vec::from_iter((!used.is_empty()).then(|| at_most(grant, &used)));
        let cards = || self.cards.iter().map(|(card, peak)| (&grant.cards[card], peak));
        let busiest = cards().map(|(card, peak)| card.percent_busy(peak.busy)).reduce(f64::max);
        let fullest = cards().filter_map(|(card, peak)| card.percent_full(peak.memory?)).reduce(f64::max);
        if let Some(busiest) = busiest {
            let full = fullest.map(|full| format!(" and {} full", percent(full))).unwrap_or_default();
            message.push(format!("A granted GPU was at most {} busy{full}.", percent(busiest)));
        }
        let is_low = [cpu, memory].into_iter().any(|(peak, granted)| self.is_low(peak, granted))
            || busiest.is_some_and(|busiest| busiest.max(fullest.unwrap_or(0.0)) < self.threshold);
        if is_low {
            message.push(format!(
                "Much was unused, but no smaller request is advised: advice adds {} of headroom, rounds up, and \
                 keeps one core for each process.",
                percent(self.headroom)
            ));
        }
        Outcome::Fine(message.join(" "))
    }

    /// The peak with its headroom, rounded up, if the grant is far enough above the peak and above that.
    fn enough(&self, peak: u64, granted: u64, round: impl Fn(u64) -> u64) -> Option<u64> {
        let wanted = (peak as f64 * (100.0 + self.headroom) / 100.0).ceil() as u64;
        (self.is_low(peak, granted) && wanted < granted)
            .then(|| round(wanted))
            .filter(|&amount| amount < granted)
    }

    /// One core is what a request gets that names none, so it is never too much.
    fn cpu_surplus(&self, grant: &Grant) -> Option<Surplus> {
        let (peak, granted) = self.cpu.against(grant.cpu, grant);
        let least = if grant.has_parts { grant.processes.saturating_mul(CORE) } else { CORE };
        let round = |cpu: u64| cpu.next_multiple_of(if cpu < 4 * CORE { CORE / 2 } else { CORE }).max(least);
        let cpu = self.enough(peak, granted, round)?;
        Some(Surplus {
            used: cpu_used(peak, granted),
            flag: Some(format!("--cpus {}", format_millis(cpu))),
            caveat: "",
        })
    }

    fn memory_surplus(&self, grant: &Grant) -> Option<Surplus> {
        let (peak, granted) = self.memory.against(grant.memory, grant);
        let round = |bytes: u64| match bytes.div_ceil(MIB) {
            0..=1000 => bytes.max(1).next_multiple_of(50 * MIB),
            1001..=8192 => bytes.next_multiple_of(GIB / 2),
            _ => bytes.next_multiple_of(GIB),
        };
        let flag = match self.enough(peak, granted, round)? {
            bytes if bytes < GIB => format!("--memory {}M", bytes / MIB),
            bytes => format!("--memory {}G", bytes as f64 / GIB as f64),
        };
        Some(Surplus { used: memory_used(peak, granted), flag: Some(flag), caveat: "" })
    }

    /// A card that came late, in a resize, has not had its chance.
    fn is_needed(&self, card: usize, grant: &Grant) -> bool {
        let granted = &grant.cards[card];
        self.cards.get(card).is_none_or(|peak| {
            peak.seen < self.patience
                || granted.percent_busy(peak.busy) >= USED_TIME
                || peak.memory.and_then(|memory| granted.percent_full(memory)) >= Some(USED_MEMORY)
        })
    }

    fn gpu_surplus(&self, grant: &Grant) -> Option<Surplus> {
        let needed: Vec<usize> = (0..grant.cards.len()).filter(|&card| self.is_needed(card, grant)).collect();
        let (cards, granted) = if grant.has_parts {
            (needed.len() as u64, grant.cards.len() as u64)
        } else {
            let by_node = needed.chunk_by(|&a, &b| grant.cards[a].node == grant.cards[b].node);
            let processes = |cards: &[usize]| grant.nodes[grant.cards[cards[0]].node].processes;
            let most = by_node.map(|cards| (cards.len() as u64).div_ceil(processes(cards))).max();
            (most.unwrap_or(0), grant.cards.len() as u64 / grant.processes.max(1))
        };
        // Only a lone process can ask for a part of a card.
        if let ([card], 1) = (&needed[..], grant.processes)
            && let Some(surplus) = self.fraction_surplus(*card, grant)
        {
            return Some(surplus);
        }
        (cards < granted).then(|| Surplus {
            used: match cards {
                0 => "next to no GPU".to_owned(),
                _ => format!("{cards} of {granted} GPUs"),
            },
            flag: (cards > 0).then(|| format!("--gpus {cards}")),
            caveat: "",
        })
    }

    /// A fraction grants time and memory alike, so the greater need decides.
    fn fraction_surplus(&self, card: usize, grant: &Grant) -> Option<Surplus> {
        let (granted, peak) =
            (&grant.cards[card], self.cards.get(card).filter(|peak| peak.seen >= self.patience)?);
        let full = peak.memory.and_then(|memory| granted.percent_full(memory));
        let by_memory = (full.unwrap_or(0.0) * granted.millis as f64 / 100.0).ceil() as u64;
        let round = |millis: u64| millis.max(1).next_multiple_of(FRACTION_STEP);
        let fraction = self.enough(peak.busy.max(by_memory), granted.millis, round)?;
        let time = percent(granted.percent_busy(peak.busy));
        let of = match (grant.cards.len(), granted.is_part()) {
            (1, false) => "its GPU".to_owned(),
            (1, true) => "its part of a GPU".to_owned(),
            (all, _) => format!("one of its {all} GPUs"),
        };
        let by_memory = full.map(|full| format!(" ({} by memory)", percent(full))).unwrap_or_default();
        Some(Surplus {
            used: format!("{time} of {of}{by_memory}"),
            flag: Some(format!("--gpus {}", format_millis(fraction))),
            caveat: match (full, granted.is_part()) {
                (None, _) => {
                    " Check first that its GPU memory, which is unknown, fits that part of a shared card."
                }
                (Some(_), false) => " A part of a GPU needs a node that shares its cards.",
                (Some(_), true) => "",
            },
        })
    }
}

fn cpu_used(peak: u64, granted: u64) -> String {
    format!("{} of {}", format_millis(peak), millis(granted, "CPU"))
}

fn memory_used(peak: u64, granted: u64) -> String {
    format!("{} of {} of memory", format_size(peak), format_size(granted))
}

fn at_most<T: AsRef<str>>(grant: &Grant, used: impl IntoIterator<Item = T>) -> String {
    let who = match grant.processes {
        _ if grant.has_parts => "its parts together",
        1 => "it",
        // Samples are of a whole node.
        _ => "a node's average process",
    };
    format!("At most, {who} used {}.", list(used, "and"))
}

fn finding(surpluses: &[Surplus], grant: &Grant) -> Outcome {
    let scope = match grant.processes {
        _ if grant.has_parts => " over all of its parts".to_owned(),
        1 => String::new(),
        processes => format!(" for each of the {processes} processes"),
    };
    let flags: Vec<&str> = surpluses.iter().filter_map(|surplus| surplus.flag.as_deref()).collect();
    let mut wants = Vec::new();
    wants.extend((!flags.is_empty()).then(|| format!("`{}`{scope}", flags.join(" "))));
    wants.extend((flags.len() < surpluses.len()).then(|| "no GPU".to_owned()));
    let caveats: String = surpluses.iter().map(|surplus| surplus.caveat).collect();
    Outcome::Found {
        message: at_most(grant, surpluses.iter().map(|surplus| &surplus.used)),
        advice: format!("Next time, ask for {}.{caveats}", list(wants, "and")),
    }
}

impl Rule for OverRequested {
    fn observe(&mut self, reading: &Reading, Context { grant, .. }: Context) -> bool {
        let nodes = || reading.nodes.iter().map(|used| (used, grant.nodes[used.node].processes));
        self.cpu
            .add(reading.cpu, nodes().filter_map(|(used, processes)| Some(used.cpu?.div_ceil(processes))));
        self.memory.add(
            reading.memory,
            nodes().filter_map(|(used, processes)| Some(used.memory?.div_ceil(processes))),
        );
        self.gpu_seen += u64::from(reading.gpu.is_some_and(|gpu| gpu.whole));
        for used in &reading.cards {
            let peak = self.cards.entry(used.card, grant);
            peak.seen += u64::from(used.busy.is_some());
            peak.busy = peak.busy.max(used.busy.unwrap_or(0));
            peak.memory = peak.memory.max(used.memory);
        }
        false
    }

    fn judge(&self, context: Context) -> Outcome {
        type Judging = fn(&OverRequested, &Grant) -> Option<Surplus>;
        let grant = context.grant;
        let resources: [(_, _, _, Judging); 3] = [
            ("CPU use", grant.cpu > 0, self.cpu.seen, Self::cpu_surplus),
            ("memory", grant.memory > 0, self.memory.seen, Self::memory_surplus),
            ("GPU use", !grant.cards.is_empty(), self.gpu_seen, Self::gpu_surplus),
        ];
        let granted = resources.into_iter().filter(|resource| resource.1);
        let (ready, short): (Vec<_>, Vec<_>) = granted.partition(|resource| resource.2 >= self.patience);
        let surpluses: Vec<Surplus> = ready.iter().filter_map(|resource| resource.3(self, grant)).collect();
        match short.first() {
            _ if !surpluses.is_empty() => finding(&surpluses, grant),
            Some(&(what, _, seen, _)) => {
                context.shortfall(&format!("{what}{}", context.everywhere()), seen, self.patience)
            }
            None if ready.is_empty() => {
                Outcome::NotApplicable("No CPU, memory or GPU is granted.".to_owned())
            }
            None => self.peaks(grant),
        }
    }

    fn needs_whole_life(&self, _: &Outcome) -> bool {
        true
    }

    fn follow(&mut self, origins: &[Option<usize>]) {
        self.cards.follow(origins);
    }
}
