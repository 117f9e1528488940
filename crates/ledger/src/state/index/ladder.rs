//! An index of one amount over all nodes, which answers "who has at least this much?" with a bitmap.
//!
//! Amounts are sorted into levels, four to each doubling, and each rung is the set of nodes at or above
//! a level. A change of amount flips one bit on each rung that it crosses. The amounts that people ask
//! for mostly lie on a rung; for the others, the rung below is a superset, and the column settles it.

use fixedbitset::{Block, FixedBitSet};

use crate::records::NodeId;

const LEVELS_PER_DOUBLING: u64 = 4;
/// Up to here, each unit is a level.
const LINEAR: u64 = 2 * LEVELS_PER_DOUBLING;
const BLOCK: usize = Block::BITS as usize;

pub(super) static NOBODY: FixedBitSet = FixedBitSet::new();

/// A bitmap is copied whenever it grows, so it grows by an eighth.
#[inline]
pub(super) fn insert(nodes: &mut FixedBitSet, id: NodeId) {
    if id.at() >= nodes.len() {
        nodes.grow(id.at() + id.at() / 8 + 1);
    }
    nodes.insert(id.at());
}

#[derive(Debug)]
pub(crate) struct Ladder {
    /// The step between the lowest rungs.
    unit: u64,
    values: Vec<u64>,
    /// The most in each block of a bitmap, which settles a whole block where the nodes are alike.
    ceilings: Vec<u64>,
    /// `rungs[n]` holds the nodes at level n + 1 or above. Level 0 is "none", and level 1 is "some".
    rungs: Vec<FixedBitSet>,
}

impl Ladder {
    pub const fn new(unit: u64) -> Self {
        Self { unit, values: Vec::new(), ceilings: Vec::new(), rungs: Vec::new() }
    }

    pub fn value(&self, id: NodeId) -> u64 {
        self.values.get(id.at()).copied().unwrap_or(0)
    }

    pub fn prefetch(&self, id: NodeId) {
        self.values.get(id.at()).inspect(|value| crate::state::prefetch(*value));
        self.ceilings.get(id.at() / BLOCK).inspect(|ceiling| crate::state::prefetch(*ceiling));
    }

    /// The rungs that the node will join when it gets so much `more`. It reads what [`prefetch`](Self::prefetch) asks for.
    pub fn prefetch_rungs(&self, id: NodeId, more: u64) {
        let levels = self.level(self.value(id))..self.level(self.value(id).saturating_add(more));
        let blocks = self
            .rungs
            .get(levels)
            .into_iter()
            .flatten()
            .filter_map(|rung| rung.as_slice().get(id.at() / BLOCK));
        blocks.for_each(crate::state::prefetch);
    }

    pub fn level(&self, value: u64) -> usize {
        let units = value / self.unit;
        if units < LINEAR {
            return units as usize + usize::from(value > 0);
        }
        let shift = units.ilog2() - LEVELS_PER_DOUBLING.ilog2();
        (u64::from(shift) * LEVELS_PER_DOUBLING + (units >> shift)) as usize + 1
    }

    /// The highest level that any node has had.
    pub fn height(&self) -> usize {
        self.rungs.len()
    }

    pub fn set(&mut self, id: NodeId, value: u64) {
        let old = self.value(id);
        if old == value {
            return;
        }
        if self.values.len() <= id.at() {
            self.ceilings.resize(id.at() / BLOCK + 1, 0);
            self.values.resize(self.ceilings.len() * BLOCK, 0);
        }
        self.values[id.at()] = value;
        let (block, ceiling) = (self.block(id.at() / BLOCK), self.ceilings[id.at() / BLOCK]);
        if value > ceiling {
            self.ceilings[id.at() / BLOCK] = value;
        } else if old == ceiling && !block.contains(&old) {
            self.ceilings[id.at() / BLOCK] = block.iter().copied().fold(0, u64::max);
        }
        let (from, to) = (self.level(old), self.level(value));
        if self.rungs.len() < to {
            self.rungs.resize(to, FixedBitSet::new());
        }
        if from < to {
            self.rungs[from..to].iter_mut().for_each(|rung| insert(rung, id));
        } else {
            self.rungs[to..from].iter_mut().for_each(|rung| rung.remove(id.at()));
        }
    }

    fn block(&self, block: usize) -> &[u64] {
        &self.values[block * BLOCK..][..BLOCK]
    }

    pub fn ceiling(&self, block: usize) -> u64 {
        self.ceilings.get(block).copied().unwrap_or(0)
    }

    /// The nodes at `level`, which is not 0, or above.
    pub fn rung(&self, level: usize) -> &FixedBitSet {
        self.rungs.get(level - 1).unwrap_or(&NOBODY)
    }

    /// Whether the rung of `need`, which is not 0, holds only nodes that have that much.
    pub fn is_exact(&self, need: u64) -> bool {
        self.level(need - 1) != self.level(need) && self.level(need) > 0
    }

    /// Exactly the nodes that have `need`, which is not 0.
    pub fn at_least(&self, need: u64) -> FixedBitSet {
        let level = self.level(need);
        let mut nodes = self.rung(level).clone();
        if !self.is_exact(need) {
            let above = self.rung(level + 1).as_slice();
            for (block, bits) in nodes.as_mut_slice().iter_mut().enumerate() {
                if self.ceiling(block) < need {
                    *bits = 0;
                } else if above.get(block) != Some(bits) {
                    let has = |bits: Block, &value: &u64| bits << 1 | Block::from(value >= need);
                    *bits = self.block(block).iter().rfold(0, has);
                }
            }
        }
        nodes
    }

    /// The first of `nodes` that has the most, unless none of them has any.
    pub fn best_among(&self, nodes: &FixedBitSet) -> Option<NodeId> {
        let reached = self.rungs.partition_point(|rung| !rung.is_disjoint(nodes));
        let top = self.rungs[..reached].last()?.as_slice().iter().zip(nodes.as_slice());
        let (mut most, mut best) = (0, None);
        for (block, mut bits) in top.map(|(rung, nodes)| rung & nodes).enumerate() {
            while bits != 0 && self.ceiling(block) > most {
                let at = block * BLOCK + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                if self.values[at] > most {
                    (most, best) = (self.values[at], Some(NodeId(at as u32)));
                }
            }
        }
        best
    }
}

/// Ignores the room that is left over from nodes and amounts that are gone.
impl PartialEq for Ladder {
    fn eq(&self, other: &Self) -> bool {
        let mut ids = (0..self.values.len().max(other.values.len())).map(|at| NodeId(at as u32));
        let mut levels = 1..=self.height().max(other.height());
        ids.all(|id| {
            (self.value(id), self.ceiling(id.at() / BLOCK))
                == (other.value(id), other.ceiling(id.at() / BLOCK))
        }) && levels.all(|level| self.rung(level).ones().eq(other.rung(level).ones()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_answers_as_a_walk_over_the_values_would() {
        use rand::{RngExt, SeedableRng};
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut ladder, mut values) = (Ladder::new(1), [0; 200]);
        for _ in 0..3000 {
            let at = rng.random_range(0..values.len());
            values[at] = if rng.random_ratio(1, 20) { rng.random_range(0..90) } else { 65 };
            ladder.set(NodeId(at as u32), values[at]);
            let need = rng.random_range(60..90);
            assert!(ladder.at_least(need).ones().eq((0..values.len()).filter(|&at| values[at] >= need)));
            let nodes: FixedBitSet = (0..values.len()).filter(|_| rng.random()).collect();
            let best =
                nodes.ones().filter(|&at| values[at] > 0).min_by_key(|&at| std::cmp::Reverse(values[at]));
            assert_eq!(ladder.best_among(&nodes).map(NodeId::at), best);
        }
    }

    #[test]
    fn levels_rise_by_single_steps_and_common_amounts_lie_on_rungs() {
        let ladder = Ladder::new(125);
        assert!((1..300_000).all(|value| ladder.level(value) - ladder.level(value - 1) <= 1));
        for cores in [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128] {
            assert!(ladder.is_exact(cores * 1000), "{cores}");
        }
        assert!(!ladder.is_exact(9000));
    }
}
