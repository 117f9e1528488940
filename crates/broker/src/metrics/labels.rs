//! Keeps the names that users choose from making series without end.

use std::ops::AddAssign;

use allotment_api::{IntoProto, pb};
use allotment_resources::text::clip;
use allotment_resources::{Name, Need};
use foldhash::HashMap;

/// Of each kind. More than a graph can show, and a page of metrics stays under a megabyte.
const MAX_NAMES: usize = 100;
/// Stands for all further names.
const OTHER: &str = "(other)";

/// The first names of a kind that scrapes have met. They keep their places while the broker runs, since
/// a limit on each scrape alone would let passing names pile up in Prometheus.
#[derive(Default)]
pub(super) struct Labels(HashMap<Name, usize>);

/// Sums by label, for one scrape.
pub(super) struct Sums<'a, T> {
    labels: &'a mut Labels,
    /// By place. The last is for all others.
    sums: Vec<Option<T>>,
}

impl Labels {
    pub fn sums<T>(&mut self) -> Sums<'_, T> {
        Sums { labels: self, sums: (0..=MAX_NAMES).map(|_| None).collect() }
    }

    fn place(&mut self, name: &Name) -> usize {
        let next = self.0.len();
        match self.0.get(name) {
            Some(&place) => place,
            None if next == MAX_NAMES || name == OTHER => MAX_NAMES,
            None => *self.0.entry(name.clone()).or_insert(next),
        }
    }
}

impl<T: Default + AddAssign> Sums<'_, T> {
    pub fn add(&mut self, name: &Name, amount: T) {
        *self.sums[self.labels.place(name)].get_or_insert_default() += amount;
    }

    /// Sorted, and without the names to which nothing was added.
    pub fn finish(mut self) -> Vec<(Name, T)> {
        let places = self.labels.0.iter().map(|(name, &place)| (name.clone(), place));
        let places = places.chain([(Name::new_static(OTHER), MAX_NAMES)]);
        let mut rows: Vec<_> = places.filter_map(|(name, at)| Some((name, self.sums[at].take()?))).collect();
        rows.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        rows
    }
}

/// As `allot demand` has it.
pub(super) fn shape(need: &Need) -> Name {
    const LONGEST: usize = 1024;
    let shape: pb::Shape = need.into_proto();
    clip(&shape.to_string(), LONGEST).into()
}
