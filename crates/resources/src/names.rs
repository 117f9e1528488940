//! Names, and the small maps that are keyed by them.

use serde::{Deserialize, Serialize};

/// Cheap to clone, and inline up to 23 bytes, which most names are.
pub type Name = smol_str::SmolStr;

/// A sorted, immutable map. A million allocations carry these, and a `BTreeMap` of one entry takes
/// ten times the memory. An empty one takes a word.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NameMap<V>(thin_vec::ThinVec<(Name, V)>);

impl<V> NameMap<V> {
    pub fn get(&self, name: &str) -> Option<&V> {
        let at = self.0.binary_search_by(|(key, _)| key.as_str().cmp(name)).ok()?;
        Some(&self.0[at].1)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut V> {
        let at = self.0.binary_search_by(|(key, _)| key.as_str().cmp(name)).ok()?;
        Some(&mut self.0[at].1)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &V)> {
        self.0.iter().map(|(name, value)| (name, value))
    }

    /// About where its entries lie, for a prefetch.
    pub fn address(&self) -> *const (Name, V) {
        self.0.as_ptr()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// About how many bytes it takes, given what each value points to.
    pub fn weight(&self, of_value: impl Fn(&V) -> usize) -> usize {
        self.0.iter().map(|entry| size_of_val(entry) + entry.0.len() + of_value(&entry.1)).sum()
    }

    pub fn map<W>(&self, mut f: impl FnMut(&V) -> W) -> NameMap<W> {
        NameMap(self.0.iter().map(|(name, value)| (name.clone(), f(value))).collect())
    }
}

impl<V> Default for NameMap<V> {
    fn default() -> Self {
        Self(thin_vec::ThinVec::new())
    }
}

/// Of entries with one name, the first stays.
impl<V> FromIterator<(Name, V)> for NameMap<V> {
    fn from_iter<I: IntoIterator<Item = (Name, V)>>(entries: I) -> Self {
        let mut entries: Vec<_> = entries.into_iter().collect();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|a, b| a.0 == b.0);
        Self(entries.into())
    }
}
