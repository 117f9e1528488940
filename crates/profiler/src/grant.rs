//! What an allocation holds, by node and by card, as the rules need it.

use std::collections::BTreeMap;
use std::ops::Range;

use allotment_resources::{Amount, GpuMillis, Name, ResourceAllocated};

pub const CARD: u64 = GpuMillis::CARD.0;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// By name. The placements of several parts on one node count as one, as their samples do.
    pub nodes: Vec<Node>,
    /// In the order of their nodes.
    pub cards: Vec<Card>,
    pub processes: u64,
    pub cpu: u64,
    pub memory: u64,
    /// It is a set of unlike requests, which no one line of flags asks for.
    pub has_parts: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Node {
    pub name: Name,
    /// At least one.
    pub processes: u64,
    pub cpu: u64,
    pub memory: u64,
    pub scratch: u64,
    pub cards: Range<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Card {
    pub node: usize,
    /// Unique only on its node, since a card that is not probed goes by its index.
    pub id: Name,
    pub index: u32,
    /// At least one.
    pub millis: u64,
    /// Zero if the card's size is unknown.
    pub memory: u64,
}

impl Card {
    pub fn is_part(&self) -> bool {
        self.millis < CARD
    }

    /// `busy` is in thousandths of the whole card. Using more than the grant counts as using all of it.
    pub fn percent_busy(&self, busy: u64) -> f64 {
        (100.0 * busy as f64 / self.millis as f64).min(100.0)
    }

    pub fn percent_full(&self, memory: u64) -> Option<f64> {
        (self.memory > 0).then(|| (100.0 * memory as f64 / self.memory as f64).min(100.0))
    }
}

/// Stops at what the API can carry.
pub fn total(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add).min(i64::MAX as u64)
}

impl Grant {
    pub fn new(placements: &[ResourceAllocated]) -> Self {
        let mut by_node: BTreeMap<&Name, Vec<&ResourceAllocated>> = BTreeMap::new();
        for placement in placements {
            by_node.entry(&placement.node).or_default().push(placement);
        }
        let mut nodes = Vec::with_capacity(by_node.len());
        let mut cards: Vec<Card> = Vec::new();
        for (name, placements) in by_node {
            let first = cards.len();
            for gpu in placements.iter().flat_map(|placement| &placement.gpus) {
                let (millis, memory) = (gpu.millis.0.max(1), gpu.memory.0);
                match cards[first..].iter_mut().find(|card| card.id == gpu.id) {
                    Some(card) => {
                        card.millis = total([card.millis, millis]);
                        card.memory = total([card.memory, memory]);
                    }
                    None => {
                        cards.push(Card {
                            node: nodes.len(),
                            id: gpu.id.clone(),
                            index: gpu.index,
                            millis,
                            memory,
                        });
                    }
                }
            }
            nodes.push(Node {
                name: name.clone(),
                processes: total(placements.iter().map(|placement| placement.processes.max(1).into())),
                cpu: total(placements.iter().map(|placement| placement.amounts[Amount::Cpu])),
                memory: total(placements.iter().map(|placement| placement.amounts[Amount::Memory])),
                scratch: total(placements.iter().map(|placement| placement.amounts[Amount::Scratch])),
                cards: first..cards.len(),
            });
        }
        Self {
            processes: total(nodes.iter().map(|node| node.processes)),
            cpu: total(nodes.iter().map(|node| node.cpu)),
            memory: total(nodes.iter().map(|node| node.memory)),
            has_parts: placements.iter().any(|placement| placement.part != placements[0].part),
            nodes,
            cards,
        }
    }

    pub fn gpu(&self) -> u64 {
        total(self.cards.iter().map(|card| card.millis))
    }

    pub fn gpu_memory(&self) -> u64 {
        total(self.cards.iter().map(|card| card.memory))
    }

    pub fn find_node(&self, name: &str) -> Option<usize> {
        self.nodes.binary_search_by(|node| node.name.as_str().cmp(name)).ok()
    }

    pub fn find_card(&self, node: usize, id: &str) -> Option<usize> {
        self.nodes[node].cards.clone().find(|&card| self.cards[card].id == id)
    }

    /// ` on b`, or nothing if there is one node.
    pub fn on_node(&self, node: usize) -> String {
        if self.nodes.len() > 1 { format!(" on {}", self.nodes[node].name) } else { String::new() }
    }

    /// `GPU 3 on b`.
    pub fn card_name(&self, card: usize) -> String {
        format!("GPU {}{}", self.cards[card].index, self.on_node(self.cards[card].node))
    }

    /// Where each of these cards is in `old`.
    pub fn origins(&self, old: &Self) -> Vec<Option<usize>> {
        let origin = |card: &Card| old.find_card(old.find_node(&self.nodes[card.node].name)?, &card.id);
        self.cards.iter().map(origin).collect()
    }
}

/// What a rule knows of each card. It takes no memory until a card is measured.
#[derive(Debug, Default)]
pub struct PerCard<T>(Vec<T>);

impl<T: Default> PerCard<T> {
    pub fn entry(&mut self, card: usize, grant: &Grant) -> &mut T {
        if self.0.is_empty() {
            self.0 = grant.cards.iter().map(|_| T::default()).collect();
        }
        &mut self.0[card]
    }

    pub fn get(&self, card: usize) -> Option<&T> {
        self.0.get(card)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().enumerate()
    }

    /// Keeps what is known of the cards that stay in a resize.
    pub fn follow(&mut self, origins: &[Option<usize>]) {
        let mut old = std::mem::take(&mut self.0);
        if !old.is_empty() {
            let take =
                |origin: &Option<usize>| origin.map(|at| std::mem::take(&mut old[at])).unwrap_or_default();
            self.0 = origins.iter().map(take).collect();
        }
    }
}
