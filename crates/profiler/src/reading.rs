//! One round of samples, set against the grant.

use allotment_resources::limits::{MAX_BYTES, MAX_CPU_MILLIS, MAX_GPUS};
use allotment_resources::{Bytes, GpuMillis, Millicores, Name, Sample};

use crate::gather::NodeSamples;
use crate::grant::{CARD, Grant, total};

/// 256 TiB on one card, so that the sum of the longest window fits 64 bits.
const MAX_GPU_MEMORY: u64 = 1 << 48;

/// One resource, over the nodes or cards on which it was measured.
#[derive(Debug, Clone, Copy)]
pub struct Use {
    pub used: u64,
    pub granted: u64,
    /// It was measured on all of them.
    pub whole: bool,
}

impl Use {
    fn sum(of: usize, measured: impl Iterator<Item = (u64, u64)>) -> Option<Self> {
        let (mut used, mut granted, mut count) = (0, 0, 0);
        for part in measured {
            (used, granted, count) = (total([used, part.0]), total([granted, part.1]), count + 1);
        }
        (count > 0).then_some(Self { used, granted, whole: count == of })
    }

    pub fn percent(self) -> Option<f64> {
        (self.granted > 0).then(|| 100.0 * self.used as f64 / self.granted as f64)
    }
}

#[derive(Debug)]
pub struct NodeUse {
    pub node: usize,
    pub cpu: Option<u64>,
    pub memory: Option<u64>,
    pub scratch: Option<u64>,
}

#[derive(Debug)]
pub struct CardUse {
    pub card: usize,
    pub busy: Option<u64>,
    pub memory: Option<u64>,
}

#[derive(Debug)]
pub struct Reading {
    pub nodes: Vec<NodeUse>,
    /// Granted cards only, each at most once.
    pub cards: Vec<CardUse>,
    /// A card that is in use and not granted, and its node.
    pub stray: Option<(usize, Name)>,
    pub cpu: Option<Use>,
    pub memory: Option<Use>,
    pub gpu: Option<Use>,
    pub gpu_memory: Option<Use>,
    pub read: Option<Use>,
    pub written: Option<Use>,
    /// The mean over nodes, in thousandths.
    pub io_wait: Option<u16>,
    /// The sum, with every node's cards. An amount that some node did not measure is left out, since
    /// the rest would pass for all that is used.
    pub sample: Sample,
}

/// Cuts a sample's amounts to what can be, and its cards to what a node can have.
pub fn bounded(mut sample: Sample) -> Sample {
    let cut = |bytes: Option<Bytes>, most| bytes.map(|bytes| bytes.min(Bytes(most)));
    sample.cpu = sample.cpu.map(|cpu| cpu.min(Millicores(MAX_CPU_MILLIS)));
    sample.memory = cut(sample.memory, MAX_BYTES);
    sample.scratch = cut(sample.scratch, MAX_BYTES);
    sample.read = cut(sample.read, MAX_BYTES);
    sample.written = cut(sample.written, MAX_BYTES);
    sample.io_wait = sample.io_wait.map(|wait| wait.min(1000));
    sample.gpus.truncate(MAX_GPUS);
    for gpu in &mut sample.gpus {
        gpu.busy = gpu.busy.map(|busy| busy.min(GpuMillis(CARD)));
        gpu.memory = cut(gpu.memory, MAX_GPU_MEMORY);
    }
    sample
}

impl Reading {
    pub fn new(round: NodeSamples, grant: &Grant) -> Self {
        let (mut nodes, mut cards, mut stray) = (Vec::new(), Vec::<CardUse>::new(), None);
        for &(node, ref sample) in &round {
            nodes.push(NodeUse {
                node,
                cpu: sample.cpu.map(|cpu| cpu.0),
                memory: sample.memory.map(|m| m.0),
                scratch: sample.scratch.map(|bytes| bytes.0),
            });
            let first = cards.len();
            for gpu in &sample.gpus {
                let (busy, memory) = (gpu.busy.map(|busy| busy.0), gpu.memory.map(|memory| memory.0));
                match grant.find_card(node, &gpu.id) {
                    Some(card) if cards[first..].iter().any(|seen| seen.card == card) => {}
                    Some(card) => cards.push(CardUse { card, busy, memory }),
                    None if busy.max(memory) > Some(0) => stray = Some((node, gpu.id.clone())),
                    None => {}
                }
            }
        }

        let (all_nodes, all_cards) = (grant.nodes.len(), grant.cards.len());
        let cpu = Use::sum(all_nodes, nodes.iter().filter_map(|n| Some((n.cpu?, grant.nodes[n.node].cpu))));
        let memory =
            Use::sum(all_nodes, nodes.iter().filter_map(|n| Some((n.memory?, grant.nodes[n.node].memory))));
        let gpu =
            Use::sum(all_cards, cards.iter().filter_map(|c| Some((c.busy?, grant.cards[c.card].millis))));
        let gpu_memory =
            Use::sum(all_cards, cards.iter().filter_map(|c| Some((c.memory?, grant.cards[c.card].memory))));
        let sum = |amount: fn(&Sample) -> Option<(u64, u64)>| {
            Use::sum(all_nodes, round.iter().filter_map(|(_, sample)| amount(sample)))
        };
        let read = sum(|sample| Some((sample.read?.0, 0)));
        let written = sum(|sample| Some((sample.written?.0, 0)));
        let scratch = sum(|sample| Some((sample.scratch?.0, 0)));
        let processes = sum(|sample| Some((sample.processes?.into(), 0)));
        let io_wait =
            sum(|sample| Some((sample.io_wait?.into(), 1))).map(|wait| (wait.used / wait.granted) as u16);

        let whole = |amount: Option<Use>| amount.filter(|amount| amount.whole).map(|amount| amount.used);
        let sample = Sample {
            unix_ms: round.iter().map(|(_, sample)| sample.unix_ms).max().unwrap_or(0),
            cpu: whole(cpu).map(Millicores),
            memory: whole(memory).map(Bytes),
            read: whole(read).map(Bytes),
            written: whole(written).map(Bytes),
            scratch: whole(scratch).map(Bytes),
            io_wait,
            processes: whole(processes).map(|count| count.min(i32::MAX as u64) as u32),
            gpus: round.into_iter().flat_map(|(_, sample)| sample.gpus).collect(),
        };
        Self { nodes, cards, stray, cpu, memory, gpu, gpu_memory, read, written, io_wait, sample }
    }
}
