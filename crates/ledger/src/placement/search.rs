//! Walks the nodes that pass a filter, by intersecting bitmaps a few hundred nodes at a time.

use std::cmp::Reverse;

use allotment_resources::{Bytes, Demand, GpuAmount, GpuRequest};
use fixedbitset::{Block, FixedBitSet};
use smallvec::SmallVec;

use super::filter::{Filter, Test};
use super::index::Index;
use super::ladder::Ladder;
use crate::node::NodeId;
use crate::nodes::Nodes;
use crate::{Constraint, Node};

/// A cache line of each bitmap.
const STRIDE: usize = 8;

/// Once a node fits, how much further along the table a better one is looked for. In a full cluster the
/// next that fits may be far away.
const REACH: usize = 2048;

/// A set of nodes that a policy can narrow and walk.
#[derive(Clone)]
pub(super) struct Search<'a> {
    nodes: &'a Nodes,
    pub demand: &'a Demand,
    bitmaps: SmallVec<[&'a [Block]; 8]>,
    /// The nodes to leave out.
    without: &'a [Block],
    /// The amounts whose rungs hold nodes that fall short.
    between_rungs: SmallVec<[(&'a Ladder, u64); 4]>,
}

impl<'a> Search<'a> {
    pub fn new(nodes: &'a Nodes, demand: &'a Demand, filter: &'a Filter<'a>) -> Self {
        let mut search =
            Self { nodes, demand, bitmaps: SmallVec::new(), without: &[], between_rungs: SmallVec::new() };
        for (constraint, test) in &filter.tests {
            match (constraint, test) {
                // One bitmap stands for these three.
                (Constraint::Ready, _) => search.bitmaps.push(nodes.index.open.as_slice()),
                (Constraint::Undrained | Constraint::NotHeld, _) => {}
                (_, Test::Among(set)) => search.bitmaps.push(set.as_slice()),
                (_, Test::AtLeast(ladder, need)) => search.require(ladder, *need),
            }
        }
        if search.bitmaps.is_empty() {
            search.bitmaps.push(nodes.index.all.as_slice());
        }
        search
    }

    pub fn index(&self) -> &'a Index {
        &self.nodes.index
    }

    fn require(&mut self, ladder: &'a Ladder, need: u64) {
        self.bitmaps.push(ladder.rung(ladder.level(need)).as_slice());
        if !ladder.is_exact(need) {
            self.between_rungs.push((ladder, need));
        }
    }

    pub fn among(&self, nodes: &'a FixedBitSet) -> Self {
        let mut narrowed = self.clone();
        narrowed.bitmaps.push(nodes.as_slice());
        narrowed
    }

    /// `need` is not 0.
    pub fn with_at_least(&self, ladder: &'a Ladder, need: u64) -> Self {
        let mut narrowed = self.clone();
        narrowed.require(ladder, need);
        narrowed
    }

    /// `amount` lies on a rung. It replaces any earlier such bound.
    pub fn with_less_than(&self, ladder: &'a Ladder, amount: u64) -> Self {
        Self { without: ladder.rung(ladder.level(amount)).as_slice(), ..self.clone() }
    }

    /// Narrows to the fitting nodes that have `enough` or, failing that, are on the highest rung that
    /// has any. Every fitting node has `least`. It is `None` if nothing fits.
    pub fn with_most(&self, ladder: &'a Ladder, least: u64, enough: u64) -> Option<Self> {
        let non_empty = |search: Self| search.fitting().next().is_some().then(|| search.clone());
        non_empty(self.with_at_least(ladder, enough)).or_else(|| {
            let mut best = non_empty(self.clone())?;
            let (mut reached, mut highest) = (ladder.level(least), ladder.level(enough).min(ladder.height()));
            while reached < highest {
                let level = (reached + highest).div_ceil(2);
                match non_empty(self.among(ladder.rung(level))) {
                    Some(narrowed) => (best, reached) = (narrowed, level),
                    None => highest = level - 1,
                }
            }
            Some(best)
        })
    }

    /// The nodes that pass every test of the index, in the order of the table.
    pub fn candidates(&self) -> impl Iterator<Item = NodeId> {
        self.ones().filter(|&id| self.has_amounts(id))
    }

    fn ones(&self) -> Ones<'_> {
        let blocks = self.bitmaps.iter().map(|bitmap| bitmap.len()).min().unwrap_or(0);
        let (bitmaps, without) = (&self.bitmaps, self.without);
        Ones {
            bitmaps,
            among: None,
            between_rungs: &self.between_rungs,
            without,
            blocks,
            strictest: 0,
            next: 0,
            stride: [0; STRIDE],
            at: STRIDE,
        }
    }

    fn has_amounts(&self, id: NodeId) -> bool {
        self.between_rungs.iter().all(|(ladder, need)| ladder.value(id) >= *need)
    }

    pub fn node(&self, id: NodeId) -> &'a Node {
        &self.nodes[id]
    }

    /// Only a request for certain cards can pass the index on a node that does not fit it. Others need
    /// no visit to the node, which is a cache miss.
    fn fits(&self, candidate: NodeId) -> bool {
        let any_card = |gpu: &GpuRequest| {
            gpu.models.is_empty()
                && !gpu.no_instances
                && !matches!(gpu.amount, GpuAmount::Cards { min_memory: Bytes(1..), .. })
        };
        self.demand.gpu.as_ref().is_none_or(any_card)
            || self.node(candidate).available.can_fulfill(self.demand)
    }

    /// The candidates that can fulfil the demand.
    pub fn fitting(&self) -> impl Iterator<Item = NodeId> {
        self.candidates().filter(|&id| self.fits(id))
    }

    /// Of the first `most` fitting nodes that are within reach of the very first, the one that costs
    /// least. A tie goes to the faster node.
    pub fn cheapest<C: Ord>(&self, most: usize, cost: impl Fn(NodeId) -> C) -> Option<NodeId> {
        let speed = &self.index().performance;
        let score = |id| (cost(id), Reverse(speed.value(id)), id);
        let mut walk = self.ones();
        let first = walk.find(|&id| self.has_amounts(id) && self.fits(id))?;
        walk.stop_near(first.at() + REACH.max(most));
        let best_of = |walk: Ones<'_>, most| {
            walk.filter(|&id| self.has_amounts(id) && self.fits(id)).take(most).map(score).min()
        };
        let best = best_of(walk.clone(), most - 1).into_iter().chain([score(first)]).min()?;
        // The first few may all be slow ones.
        let faster = speed.level(best.1.0) + 1;
        let challenger = (faster <= speed.height())
            .then(|| best_of(walk.among(speed.rung(faster).as_slice()), most))
            .flatten();
        challenger.into_iter().chain([best]).min().map(|(.., id)| id)
    }
}

/// The bits that are set in all of some bitmaps, and not in one more.
#[derive(Clone)]
struct Ones<'a> {
    bitmaps: &'a [&'a [Block]],
    among: Option<&'a [Block]>,
    between_rungs: &'a [(&'a Ladder, u64)],
    without: &'a [Block],
    blocks: usize,
    /// Which of the bitmaps to try first.
    strictest: usize,
    /// The block after those in `stride`.
    next: usize,
    stride: [Block; STRIDE],
    at: usize,
}

/// With zeros past the end of the bitmap.
fn stride_of(bitmap: &[Block], from: usize) -> [Block; STRIDE] {
    let rest = bitmap.get(from..).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| *rest.get(at).unwrap_or(&0)))
}

fn both(a: [Block; STRIDE], b: [Block; STRIDE]) -> [Block; STRIDE] {
    std::array::from_fn(|at| a[at] & b[at])
}

fn is_empty(stride: [Block; STRIDE]) -> bool {
    stride.iter().fold(0, |any, bits| any | bits) == 0
}

impl<'a> Ones<'a> {
    /// Ends the walk with the stride that holds `place`.
    fn stop_near(&mut self, place: usize) {
        self.blocks = self.blocks.min(place.div_ceil(Block::BITS as usize));
    }

    /// Narrows the rest of a walk that has begun.
    fn among(self, bitmap: &'a [Block]) -> Self {
        Self { stride: both(self.stride, stride_of(bitmap, self.next - STRIDE)), among: Some(bitmap), ..self }
    }

    /// Moves to the next stride that has a bit set.
    fn advance(&mut self) -> Option<()> {
        while self.next < self.blocks {
            let from = self.next;
            self.next += STRIDE;
            let mut stride = self.among.map_or([Block::MAX; STRIDE], |among| stride_of(among, from));
            // The bitmap that ruled out the last stride is likely to rule out this one, and spare the others.
            let (earlier, later) = self.bitmaps.split_at(self.strictest);
            let ruled_out = later.iter().chain(earlier).position(|bitmap| {
                stride = both(stride, stride_of(bitmap, from));
                is_empty(stride)
            });
            if let Some(at) = ruled_out {
                self.strictest = if at < later.len() { self.strictest + at } else { at - later.len() };
                continue;
            }
            stride = both(stride, stride_of(self.without, from).map(|block| !block));
            for (ladder, need) in self.between_rungs {
                stride =
                    std::array::from_fn(|at| if ladder.ceiling(from + at) < *need { 0 } else { stride[at] });
            }
            if !is_empty(stride) {
                (self.stride, self.at) = (stride, 0);
                return Some(());
            }
        }
        None
    }
}

impl Iterator for Ones<'_> {
    type Item = NodeId;

    fn next(&mut self) -> Option<NodeId> {
        loop {
            match self.stride.get_mut(self.at) {
                None => self.advance()?,
                Some(0) => self.at += 1,
                Some(bits) => {
                    let bit = bits.trailing_zeros();
                    *bits &= *bits - 1;
                    return Some(NodeId((self.next - STRIDE + self.at) as u32 * Block::BITS + bit));
                }
            }
        }
    }
}
