//! Pools: counted resources that belong to no node.

use allotment_resources::{ArithmeticError, Count, Name, NameMap, Stock};

use crate::{Change, Error, Ledger, MAX_POOLS, RejectionKind, ReplayError, Shortfall};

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

    fn get(&self, name: &Name) -> Pool {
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

    fn stock_mut(&mut self, name: &Name) -> Result<&mut Stock<Count>, ReplayError> {
        self.stocks.get_mut(name).ok_or_else(|| ReplayError::UnknownPool(name.clone()))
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

    pub fn subtract(&mut self, counts: &NameMap<Count>) -> Result<(), ReplayError> {
        if counts.iter().any(|(name, &count)| count > self.stock(name).free()) {
            return Err(ArithmeticError::NotAvailable.into());
        }
        self.restore(counts)
    }

    /// Counts an earlier grant, even into deficit.
    pub fn restore(&mut self, counts: &NameMap<Count>) -> Result<(), ReplayError> {
        counts.iter().try_for_each(|(name, &count)| self.stock_mut(name).map(|stock| stock.take(count)))
    }

    pub fn add_back(&mut self, counts: &NameMap<Count>) -> Result<(), ReplayError> {
        if counts.iter().any(|(name, &count)| count > self.stock(name).granted()) {
            return Err(ArithmeticError::NotGranted.into());
        }
        counts.iter().try_for_each(|(name, &count)| self.stock_mut(name).map(|stock| stock.put_back(count)))
    }
}

impl Ledger {
    /// Creates a pool or changes its capacity, also to less than is granted. It opens one that is drained.
    pub fn set_pool(&mut self, name: &Name, capacity: Count) -> Result<Pool, Error> {
        match self.pools.stocks.get(name) {
            None if self.pools.stocks.len() >= MAX_POOLS => return Err(Error::TooManyPools),
            Some(stock) if stock.capacity == capacity && !self.pools.drained.contains(name) => {}
            _ => self.emit(Change::PoolSet(name.clone(), capacity)),
        }
        Ok(self.pools.get(name))
    }

    pub fn remove_pool(&mut self, name: &Name) -> Result<(), Error> {
        let stock = *self.pools.stocks.get(name).ok_or_else(|| Error::UnknownPool(name.clone()))?;
        if stock.granted().0 > 0 {
            return Err(Error::PoolInUse { pool: name.clone(), granted: stock.granted().0 });
        }
        self.emit(Change::PoolRemoved(name.clone(), stock.capacity));
        Ok(())
    }
}
