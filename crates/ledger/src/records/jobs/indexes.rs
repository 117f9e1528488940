//! The indexes of an array, as ranges. A task's *position* counts them from 0.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IndexRange {
    pub first: u32,
    /// It is one of the indexes.
    pub last: u32,
    pub step: u32,
}

impl IndexRange {
    pub fn count(self) -> u64 {
        u64::from((self.last - self.first) / self.step) + 1
    }
}

/// Each range has the position of its first index.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indexes(Box<[(u32, IndexRange)]>);

/// Only 0.
impl Default for Indexes {
    fn default() -> Self {
        Self::new(&[IndexRange { first: 0, last: 0, step: 1 }])
    }
}

impl Indexes {
    /// There is at least one range, and each begins after the last has ended.
    pub fn new(ranges: &[IndexRange]) -> Self {
        let place = |next: &mut u32, &range: &IndexRange| {
            Some((std::mem::replace(next, *next + range.count() as u32), range))
        };
        Self(ranges.iter().scan(0, place).collect())
    }

    pub fn ranges(&self) -> impl Iterator<Item = IndexRange> {
        self.0.iter().map(|&(_, range)| range)
    }

    pub fn count(&self) -> u32 {
        self.0.last().map_or(0, |&(position, range)| position + range.count() as u32)
    }

    /// `position` is below the count.
    pub fn at(&self, position: u32) -> u32 {
        let (start, range) = self.0[self.0.partition_point(|&(start, _)| start <= position) - 1];
        range.first + (position - start) * range.step
    }

    pub fn position(&self, index: u32) -> Option<u32> {
        let &(start, range) = self.0.get(self.0.partition_point(|(_, range)| range.last < index))?;
        let offset = index.checked_sub(range.first).filter(|it| it.is_multiple_of(range.step))?;
        Some(start + offset / range.step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_indexes_are_each_others_inverse() {
        let range = |first, last, step| IndexRange { first, last, step };
        let indexes = Indexes::new(&[range(1, 7, 3), range(8, 8, 1), range(u32::MAX - 2, u32::MAX, 2)]);
        let all: Vec<_> = (0..indexes.count()).map(|position| indexes.at(position)).collect();
        assert_eq!(all, [1, 4, 7, 8, u32::MAX - 2, u32::MAX]);
        for index in (0..12).chain(u32::MAX - 4..=u32::MAX) {
            assert_eq!(indexes.position(index), all.iter().position(|&it| it == index).map(|it| it as u32));
        }
    }
}
