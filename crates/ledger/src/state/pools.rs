//! Pools: counted resources that belong to no node.

use allotment_resources::{ArithmeticError, Count, Name, NameMap, Stock};

use crate::records::Accounting;
use crate::{RejectionKind, ReplayError, Shortfall};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pool {
    pub name: Name,
    pub stock: Stock<Count>,
    /// By a restore, which knows no later grants. It grants nothing until it is set again.
    pub drained: bool,
}

impl Pool {
    pub fn available(&self) -> Count {
        if self.drained { Count(0) } else { self.stock.free() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Pools {
    stocks: imbl::OrdMap<Name, Stock<Count>>,
    drained: imbl::OrdSet<Name>,
}

impl Pools {
    pub fn iter(&self) -> impl Iterator<Item = Pool> {
        self.stocks.keys().map(|name| self.get(name))
    }

    pub fn len(&self) -> usize {
        self.stocks.len()
    }

    pub fn find(&self, name: &Name) -> Option<Pool> {
        self.stocks.contains_key(name).then(|| self.get(name))
    }

    pub fn get(&self, name: &Name) -> Pool {
        Pool { name: name.clone(), stock: self.stock(name), drained: self.drained.contains(name) }
    }

    pub fn drain(&mut self, name: Name) {
        self.drained.insert(name);
    }

    pub fn any_is_drained(&self, wanted: &NameMap<Count>) -> bool {
        wanted.iter().any(|(name, _)| self.drained.contains(name))
    }

    fn stock(&self, name: &Name) -> Stock<Count> {
        self.stocks.get(name).copied().unwrap_or_default()
    }

    /// The pools that cannot give what is `wanted`: now, or even when nothing is granted.
    pub fn shortfalls(&self, wanted: &NameMap<Count>, kind: RejectionKind) -> Vec<Shortfall<Name>> {
        let short = wanted.iter().filter_map(|(name, &Count(need))| {
            let Count(offered) = match kind {
                RejectionKind::NotNow => self.get(name).available(),
                RejectionKind::Never => self.stock(name).capacity,
            };
            (offered < need).then(|| Shortfall { of: name.clone(), need, offered })
        });
        short.collect()
    }

    pub fn set(&mut self, name: &Name, capacity: Count) {
        self.stocks.entry(name.clone()).or_default().capacity = capacity;
        self.drained.remove(name);
    }

    pub fn remove(&mut self, name: &Name) {
        self.stocks.remove(name);
        self.drained.remove(name);
    }

    /// Whether all that is `wanted` is free.
    pub fn have(&self, wanted: &NameMap<Count>) -> bool {
        wanted.iter().all(|(name, &count)| count <= self.get(name).available())
    }

    pub fn count(&mut self, counts: &NameMap<Count>, change: Accounting) -> Result<(), ReplayError> {
        for (name, &count) in counts.iter() {
            let stock = self.stocks.get_mut(name).ok_or_else(|| ReplayError::UnknownPool(name.clone()))?;
            match change {
                Accounting::Subtract if count > stock.free() => {
                    return Err(ArithmeticError::NotAvailable.into());
                }
                Accounting::AddBack if count > stock.granted() => {
                    return Err(ArithmeticError::NotGranted.into());
                }
                Accounting::AddBack => stock.put_back(count),
                Accounting::Subtract | Accounting::Restore => stock.take(count),
            }
        }
        Ok(())
    }
}
