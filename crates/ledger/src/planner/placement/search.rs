//! Walks the nodes that pass a filter, by intersecting bitmaps a few hundred nodes at a time.

use std::cmp::Reverse;

use allotment_resources::{Demand, GpuRequest};
use fixedbitset::{Block, FixedBitSet};
use smallvec::SmallVec;

use super::filter::{Filter, Test};
use crate::planner::Cluster;
use crate::records::NodeId;
use crate::state::index::{Index, Ladder, Measure};
use crate::{Constraint, Node, RejectionKind};

/// A cache line of each bitmap.
const STRIDE: usize = 8;
const BLOCK: usize = Block::BITS as usize;

/// Once a node fits, how much further along the table a better one is looked for. In a full cluster the
/// next that fits may be far away.
const REACH: usize = 2048;

/// A set of nodes that a policy can narrow and walk.
#[derive(Clone)]
pub(super) struct Search<'a> {
    nodes: &'a Cluster<'a>,
    pub demand: &'a Demand,
    bitmaps: SmallVec<[&'a [Block]; 8]>,
    /// The nodes to leave out.
    without: &'a [Block],
    /// The amounts whose rungs hold nodes that fall short.
    between_rungs: SmallVec<[(&'a Ladder, u64); 4]>,
    /// Set if the index is wrong about some nodes: those of them that pass, in order.
    changed: Option<Vec<NodeId>>,
}

impl<'a> Search<'a> {
    pub fn new(nodes: &'a Cluster<'a>, demand: &'a Demand, filter: &'a Filter<'a>) -> Self {
        let changed = (filter.kind == RejectionKind::NotNow && !nodes.changed().is_empty()).then(|| {
            nodes.budget.spend(nodes.changed().len() / 2);
            let usable = nodes.changed().iter().filter(|(id, _)| nodes.index().usable.contains(id.at()));
            usable.filter(|(_, node)| node.available.can_fulfill(demand)).map(|(&id, _)| id).collect()
        });
        let (bitmaps, between_rungs) = (SmallVec::new(), SmallVec::new());
        let mut search = Self { nodes, demand, bitmaps, without: &[], between_rungs, changed };
        for (constraint, test) in &filter.tests {
            match (constraint, test) {
                // One bitmap stands for these two.
                (Constraint::Ready, _) => search.bitmaps.push(nodes.index().usable.as_slice()),
                (Constraint::Undrained, _) => {}
                (_, Test::Among(set)) => search.bitmaps.push(set.as_slice()),
                (_, Test::AtLeast(ladder, need)) => search.require(ladder, *need),
            }
        }
        if search.bitmaps.is_empty() {
            search.bitmaps.push(nodes.index().all.as_slice());
        }
        search
    }

    pub fn index(&self) -> &'a Index {
        self.nodes.index()
    }

    fn require(&mut self, ladder: &'a Ladder, need: u64) {
        self.bitmaps.push(ladder.rung(ladder.level(need)).as_slice());
        if !ladder.is_exact(need) {
            self.between_rungs.push((ladder, need));
        }
    }

    pub fn free(&self, id: NodeId, measure: Measure) -> u64 {
        self.nodes.free(id, measure)
    }

    pub fn is_idle(&self, id: NodeId) -> bool {
        let changed = self.nodes.changed().get(&id);
        changed.map_or_else(|| self.index().idle.contains(id.at()), |node| node.available.is_vacant())
    }

    /// A copy, with those of the changed nodes that pass a further test.
    fn narrowed(&self, passes: impl Fn(NodeId) -> bool) -> Self {
        Self {
            bitmaps: SmallVec::from_slice(&self.bitmaps),
            between_rungs: SmallVec::from_slice(&self.between_rungs),
            changed: self.changed.as_ref().map(|ids| ids.iter().copied().filter(|&id| passes(id)).collect()),
            ..*self
        }
    }

    pub fn idle(&self) -> Self {
        let mut narrowed = self.narrowed(|id| self.is_idle(id));
        narrowed.bitmaps.push(self.index().idle.as_slice());
        narrowed
    }

    /// `nodes` must not depend on grants, as the index does not know of the changed ones.
    pub fn among(&self, nodes: &'a FixedBitSet) -> Self {
        let mut narrowed = self.narrowed(|id| nodes.contains(id.at()));
        narrowed.bitmaps.push(nodes.as_slice());
        narrowed
    }

    /// `need` is not 0.
    pub fn with_at_least(&self, measure: Measure, need: u64) -> Self {
        let mut narrowed = self.narrowed(|id| self.free(id, measure) >= need);
        narrowed.require(&self.index().free[measure], need);
        narrowed
    }

    /// `amount` lies on a rung. There may be only one such bound.
    pub fn with_less_than(&self, measure: Measure, amount: u64) -> Self {
        let ladder = &self.index().free[measure];
        Self {
            without: ladder.rung(ladder.level(amount)).as_slice(),
            ..self.narrowed(|id| self.free(id, measure) < amount)
        }
    }

    fn on_rung(&self, measure: Measure, level: usize) -> Self {
        let ladder = &self.index().free[measure];
        let mut narrowed = self.narrowed(|id| ladder.level(self.free(id, measure)) >= level);
        narrowed.bitmaps.push(ladder.rung(level).as_slice());
        narrowed
    }

    /// Narrows to the fitting nodes that have `enough` or, failing that, are on the highest rung that
    /// has any. Every fitting node has `least`. It is `None` if nothing fits.
    pub fn with_most(&self, measure: Measure, least: u64, enough: u64) -> Option<Self> {
        let ladder = &self.index().free[measure];
        let non_empty = |search: Self| search.fitting().next().is_some().then(|| search.clone());
        non_empty(self.with_at_least(measure, enough)).or_else(|| {
            let mut best = non_empty(self.clone())?;
            let (mut reached, mut highest) = (ladder.level(least), ladder.level(enough).min(ladder.height()));
            while reached < highest {
                let level = (reached + highest).div_ceil(2);
                match non_empty(self.on_rung(measure, level)) {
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

    /// Those that pass, but for amounts that lie between rungs. `nodes` is at least as long as one of its bitmaps.
    pub fn add_to(&self, nodes: &mut FixedBitSet) {
        let mut ones = self.ones();
        while ones.advance().is_some() {
            nodes.as_mut_slice()[ones.next - STRIDE..]
                .iter_mut()
                .zip(ones.stride)
                .for_each(|(all, bits)| *all |= bits);
        }
    }

    fn ones(&self) -> Ones<'_, 'a> {
        let indexed = self.bitmaps.iter().map(|bitmap| bitmap.len()).min().unwrap_or(0);
        let last_changed = self.changed.as_deref().and_then(<[_]>::last);
        let blocks = indexed.max(last_changed.map_or(0, |id| id.at() / BLOCK + 1));
        Ones { search: self, among: None, blocks, strictest: 0, next: 0, stride: [0; STRIDE], at: STRIDE }
    }

    fn has_amounts(&self, id: NodeId) -> bool {
        self.between_rungs.iter().all(|(ladder, need)| ladder.value(id) >= *need)
            || self.changed.as_ref().is_some_and(|ids| ids.binary_search(&id).is_ok())
    }

    pub fn node(&self, id: NodeId) -> &'a Node {
        &self.nodes[id]
    }

    /// Only a request for certain cards, or one on a booked node, can pass the index and not fit. Others need
    /// no visit to the node, which is a cache miss.
    fn fits(&self, candidate: NodeId) -> bool {
        (self.demand.gpu.as_ref().is_none_or(GpuRequest::takes_any_card) && !self.nodes.is_booked(candidate))
            || (!self.nodes.is_closed(candidate) && self.node(candidate).available.has_room_for(self.demand))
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
        let best_of = |walk: Ones<'_, '_>, most| {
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

/// The bits that are set in all of a search's bitmaps.
#[derive(Clone)]
struct Ones<'s, 'a> {
    search: &'s Search<'a>,
    among: Option<&'a [Block]>,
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

impl<'a> Ones<'_, 'a> {
    /// Ends the walk with the stride that holds `place`.
    fn stop_near(&mut self, place: usize) {
        self.blocks = self.blocks.min(place.div_ceil(BLOCK));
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
            let mut stride = self.indexed(from);
            if let Some(passing) = &self.search.changed {
                let (first, end) = (NodeId((from * BLOCK) as u32), NodeId((self.next * BLOCK) as u32));
                for (id, _) in self.search.nodes.changed().range(first..end) {
                    let (block, bit) = (&mut stride[id.at() / BLOCK - from], 1 << (id.at() % BLOCK));
                    *block = if passing.binary_search(id).is_ok() { *block | bit } else { *block & !bit };
                }
            }
            stride = self.among.map_or(stride, |among| both(stride, stride_of(among, from)));
            if !is_empty(stride) {
                (self.stride, self.at) = (stride, 0);
                return Some(());
            }
        }
        None
    }

    /// Passes over the strides in which two bitmaps share no node, as in the full front of a large cluster.
    fn skip_disjoint(&mut self, one: &[Block], other: &[Block]) {
        let [one, other] =
            [one, other].map(|it| it.get(self.next..self.blocks.min(it.len())).unwrap_or_default());
        let pairs = one.as_chunks().0.iter().zip(other.as_chunks().0);
        self.next += STRIDE * pairs.take_while(|&(&one, &other)| is_empty(both(one, other))).count();
    }

    /// What the index says of the stride that starts at this block.
    fn indexed(&mut self, from: usize) -> [Block; STRIDE] {
        let mut stride = [Block::MAX; STRIDE];
        // The bitmap that ruled out the last stride is likely to rule out this one, and spare the others.
        let (earlier, later) = self.search.bitmaps.split_at(self.strictest);
        let ruled_out = later.iter().chain(earlier).position(|bitmap| {
            stride = both(stride, stride_of(bitmap, from));
            is_empty(stride)
        });
        if let Some(at) = ruled_out {
            self.strictest = if at < later.len() { self.strictest + at } else { at - later.len() };
            if self.search.changed.is_none() {
                self.skip_disjoint(later[0], self.search.bitmaps[self.strictest]);
            }
            return stride;
        }
        stride = both(stride, stride_of(self.search.without, from).map(|block| !block));
        for (ladder, need) in &self.search.between_rungs {
            stride = std::array::from_fn(|at| if ladder.ceiling(from + at) < *need { 0 } else { stride[at] });
        }
        stride
    }
}

impl Iterator for Ones<'_, '_> {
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
