//! An ordered table keyed by numbers that are given out in turn, of which a copy takes constant time.
//!
//! It is a radix tree whose copies share their pages until one of them writes. A persistent B-tree would
//! do the same job, but it searches each page, and so meets several cache misses where this meets one.

// It has no weak count, so `make_mut` takes no atomic write.
use triomphe::Arc;

use super::prefetch;

const BITS: u32 = u64::BITS.ilog2();

/// Up to 64 items, of which only those that are present take room.
#[derive(Debug, Clone)]
struct Page<T> {
    present: u64,
    items: Vec<T>,
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self { present: 0, items: Vec::new() }
    }
}

impl<T> Page<T> {
    /// Where the item of `digit` is, or else where it would go.
    fn find(&self, digit: u32) -> Result<usize, usize> {
        // Pages of nodes are mostly full, and not every x86-64 has an instruction that counts bits.
        if self.present == u64::MAX {
            return Ok(digit as usize);
        }
        let at = (self.present & !(u64::MAX << digit)).count_ones() as usize;
        if self.present >> digit & 1 == 1 { Ok(at) } else { Err(at) }
    }

    fn insert(&mut self, digit: u32, at: usize, item: T) -> usize {
        self.present |= 1 << digit;
        self.items.insert(at, item);
        at
    }

    fn remove(&mut self, digit: u32, at: usize) -> T {
        self.present &= !(1 << digit);
        // Or one long-lived item would keep the room of all that came with it.
        if self.items.len() * 3 <= self.items.capacity() && self.items.capacity() > 4 {
            self.items.shrink_to_fit();
        }
        self.items.remove(at)
    }
}

/// No tree below the root is empty.
#[derive(Debug, Clone)]
enum Tree<V> {
    Leaf(Page<V>),
    Branch(Page<Arc<Tree<V>>>),
}

fn digit(key: u64, level: u32) -> u32 {
    (key >> (level * BITS)) as u32 % u64::BITS
}

impl<V: Clone> Tree<V> {
    fn empty(level: u32) -> Arc<Self> {
        Arc::new(if level == 0 { Self::Leaf(Page::default()) } else { Self::Branch(Page::default()) })
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::Leaf(Page { present: 0, .. }) | Self::Branch(Page { present: 0, .. }))
    }

    fn remove(&mut self, key: u64, level: u32) -> Option<V> {
        let digit = digit(key, level);
        match self {
            Self::Leaf(page) => Some(page.remove(digit, page.find(digit).ok()?)),
            Self::Branch(page) => {
                let at = page.find(digit).ok()?;
                let removed = Arc::make_mut(&mut page.items[at]).remove(key, level - 1);
                if page.items[at].is_empty() {
                    page.remove(digit, at);
                }
                removed
            }
        }
    }

    /// `prefix` is the digits above this level.
    fn for_each(&self, prefix: u64, visit: &mut impl FnMut(u64, &V)) {
        let keys = |present: u64| {
            (0..64).filter(move |digit| present >> digit & 1 == 1).map(|digit| prefix << BITS | digit)
        };
        match self {
            Self::Leaf(page) => {
                keys(page.present).zip(&page.items).for_each(|(key, value)| visit(key, value))
            }
            Self::Branch(page) => {
                keys(page.present).zip(&page.items).for_each(|(key, tree)| tree.for_each(key, visit))
            }
        }
    }

    /// The values from `key` on, of the first leaf that has any; with the first key of that leaf.
    fn run_from(&self, key: u64, level: u32) -> Option<(u64, &[V])> {
        let own = digit(key, level);
        let shift = level * BITS;
        let first_of = |digit: u32| (key >> shift >> BITS << BITS | u64::from(digit)) << shift;
        match self {
            Self::Leaf(page) => {
                let (Ok(at) | Err(at)) = page.find(own);
                (at < page.items.len()).then(|| (first_of(0), &page.items[at..]))
            }
            Self::Branch(page) => (own..u64::BITS).find_map(|digit| {
                page.items[page.find(digit).ok()?].run_from(key.max(first_of(digit)), level - 1)
            }),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Table<V> {
    root: Arc<Tree<V>>,
    /// The root's, counted from 0 at the leaves.
    level: u32,
    len: usize,
    /// A walk shows it each page's values before it gives them.
    ahead: fn(&V),
}

impl<V: Clone> Default for Table<V> {
    fn default() -> Self {
        Self::prefetching(|_| ())
    }
}

impl<V: Clone> Table<V> {
    /// For values that point elsewhere, which `ahead` prefetches.
    pub fn prefetching(ahead: fn(&V)) -> Self {
        Self { root: Tree::empty(0), level: 0, len: 0, ahead }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn spans(&self, key: u64) -> bool {
        key >> (self.level * BITS) >> BITS == 0
    }

    pub fn get(&self, key: u64) -> Option<&V> {
        let (mut tree, mut level) = (self.spans(key).then_some(&self.root)?, self.level);
        loop {
            match &**tree {
                Tree::Leaf(page) => return page.items.get(page.find(digit(key, 0)).ok()?),
                Tree::Branch(page) => tree = &page.items[page.find(digit(key, level)).ok()?],
            }
            level -= 1;
        }
    }

    /// Those that are there. It goes down a level at a time for all, so that the misses overlap.
    pub fn get_many<'a>(&'a self, keys: &[u64]) -> impl Iterator<Item = &'a V> {
        let mut trees = Vec::with_capacity(keys.len());
        trees.extend(keys.iter().filter(|&&key| self.spans(key)).map(|&key| (key, &self.root)));
        for level in (1..=self.level).rev() {
            trees.retain_mut(|(key, tree)| {
                let Tree::Branch(page) = &***tree else { return false };
                page.find(digit(*key, level))
                    .map(|at| *tree = &page.items[at])
                    .inspect(|()| prefetch(*tree))
                    .is_ok()
            });
            trees.iter().for_each(|(_, tree)| prefetch(&***tree));
        }
        let mut values = Vec::with_capacity(trees.len());
        for (key, tree) in trees {
            if let Tree::Leaf(page) = &**tree
                && let Ok(at) = page.find(digit(key, 0))
            {
                // A removal moves those after it.
                prefetch(&page.items[at..]);
                values.push(&page.items[at]);
            }
        }
        values.into_iter()
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut V> {
        let (mut tree, mut level) = (self.spans(key).then_some(&mut self.root)?, self.level);
        loop {
            match Arc::make_mut(tree) {
                Tree::Leaf(page) => return page.find(digit(key, 0)).ok().map(|at| &mut page.items[at]),
                Tree::Branch(page) => {
                    tree = page.find(digit(key, level)).ok().map(|at| &mut page.items[at])?
                }
            }
            level -= 1;
        }
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, key: u64, value: V) -> Option<V> {
        while !self.spans(key) {
            let items: Vec<_> = (self.len > 0).then(|| self.root.clone()).into_iter().collect();
            self.root = Arc::new(Tree::Branch(Page { present: items.len() as u64, items }));
            self.level += 1;
        }
        let (mut tree, mut level) = (&mut self.root, self.level);
        loop {
            let digit = digit(key, level);
            match Arc::make_mut(tree) {
                Tree::Leaf(page) => match page.find(digit) {
                    Ok(at) => return Some(std::mem::replace(&mut page.items[at], value)),
                    Err(at) => {
                        page.insert(digit, at, value);
                        self.len += 1;
                        return None;
                    }
                },
                Tree::Branch(page) => {
                    level -= 1;
                    let at = page.find(digit).unwrap_or_else(|at| page.insert(digit, at, Tree::empty(level)));
                    tree = &mut page.items[at];
                }
            }
        }
    }

    pub fn remove(&mut self, key: u64) -> Option<V> {
        let root = self.spans(key).then_some(&mut self.root)?;
        Arc::make_mut(root).remove(key, self.level).inspect(|_| self.len -= 1)
    }

    pub fn for_each(&self, mut visit: impl FnMut(u64, &V)) {
        self.root.for_each(0, &mut visit);
    }

    /// In the order of their keys.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.values_from(Some(0))
    }

    pub fn values_after(&self, key: u64) -> impl Iterator<Item = &V> {
        self.values_from(key.checked_add(1))
    }

    fn values_from(&self, key: Option<u64>) -> impl Iterator<Item = &V> {
        let run = |key: Option<u64>| self.root.run_from(key.filter(|&key| self.spans(key))?, self.level);
        std::iter::successors(run(key), move |(leaf, _)| run(leaf.checked_add(1 << BITS)))
            .inspect(|(_, values)| values.iter().for_each(self.ahead))
            .flat_map(|(_, values)| values)
    }
}

impl<V: Clone + Send + Sync + 'static> Table<V> {
    /// Lets go of each page as it passes, so that what the table's copies have dropped can be freed.
    pub fn into_values(self) -> impl Iterator<Item = V> {
        fn values<V: Clone + Send + Sync + 'static>(
            tree: Arc<Tree<V>>,
            ahead: fn(&V),
        ) -> Box<dyn Iterator<Item = V> + Send> {
            match Arc::unwrap_or_clone(tree) {
                Tree::Leaf(page) => {
                    page.items.iter().for_each(ahead);
                    Box::new(page.items.into_iter())
                }
                Tree::Branch(page) => {
                    Box::new(page.items.into_iter().flat_map(move |tree| values(tree, ahead)))
                }
            }
        }
        values(self.root, self.ahead)
    }
}

impl<V: Clone> std::ops::Index<u64> for Table<V> {
    type Output = V;

    fn index(&self, key: u64) -> &V {
        self.get(key).expect("the key is in the table")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_and_its_earlier_copies_behave_as_ordered_maps() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut table, mut map, mut copies) = (Table::default(), BTreeMap::new(), Vec::new());
        let bases = [0, 4000, 1 << 18, 1 << 40, u64::MAX - 199];
        for step in 0..20_000 {
            // The bases come into use one by one, so that it is also asked for keys past its root.
            let base = bases[rng.random_range(0..bases.len())];
            let (key, in_use) = (base + rng.random_range(0..200), base <= bases[step / 4000]);
            match rng.random_range(0..8) {
                0..3 if in_use && step % 2000 < 1000 => {
                    assert_eq!(table.insert(key, step), map.insert(key, step))
                }
                0..6 => assert_eq!(table.remove(key), map.remove(&key)),
                6 => assert_eq!(table.get_mut(key).map(|it| *it += 1), map.get_mut(&key).map(|it| *it += 1)),
                _ => assert!(table.values_after(key).eq(map.iter().filter(|it| *it.0 > key).map(|it| it.1))),
            }
            assert!(table.get_many(&[key, key / 2]).eq([key, key / 2].iter().filter_map(|key| map.get(key))));
            assert_eq!((table.get(key), table.len()), (map.get(&key), map.len()));
            if step % 500 == 0 {
                copies.push((table.clone(), map.clone()));
            }
        }
        assert!(copies.iter().all(|(table, map)| table.values().eq(map.values())));
        assert!(copies.into_iter().all(|(table, map)| table.into_values().eq(map.into_values())));
        let mut entries = Vec::new();
        table.for_each(|key, &value| entries.push((key, value)));
        assert_eq!(entries, Vec::from_iter(map.clone()));
        map.keys().for_each(|&key| _ = table.remove(key));
        assert!(table.root.is_empty());
    }
}
