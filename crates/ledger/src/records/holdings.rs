//! How much of each resource something holds or asks for, summed over its nodes.

use std::collections::BTreeMap;

use allotment_resources::{Amount, Amounts, Count, Name, NameMap, ResourceAllocated, ResourceRequest};
use serde::{Deserialize, Serialize};

use crate::Allocation;

/// What a quota can limit.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Amount(Amount),
    Gpu,
    Allocations,
    Named(Name),
    Pool(Name),
}

/// Each resource in its smallest unit. A million grants of the largest size would overflow 64 bits.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Holdings {
    amounts: Amounts<u128>,
    gpu: u128,
    allocations: u128,
    /// Without those that are zero.
    named: BTreeMap<Resource, u128>,
}

impl Holdings {
    /// Its companions count too.
    #[inline]
    pub fn of(allocation: &Allocation) -> Self {
        Self::of_parts(allocation.all_placements(), &allocation.details.pools)
    }

    #[inline(always)]
    pub(crate) fn of_parts<'a>(
        placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> Self {
        let mut holdings = Self::one(pools);
        for it in placements {
            holdings.count(&it.amounts, it.gpu_millis().0, &it.resources, 1);
        }
        holdings
    }

    /// The least that a grant of the request would hold. An amount that depends on the node counts as 1.
    pub fn least(request: &ResourceRequest) -> Self {
        let mut holdings = Self::one(&request.pools);
        for (it, processes) in request.need.demands() {
            let gpu = it.gpu.as_ref().map_or(0, |gpu| gpu.amount.millis().map_or(1, |millis| millis.0));
            holdings.count(&it.amounts, gpu, &it.resources, processes);
        }
        for it in request.rules.iter().filter_map(|rule| rule.companion()) {
            holdings.count(&it.amounts, 0, &it.resources, 1);
        }
        holdings
    }

    #[inline(always)]
    fn one(pools: &NameMap<Count>) -> Self {
        let mut holdings = Self { allocations: 1, ..Self::default() };
        pools.iter().for_each(|(name, count)| {
            _ = holdings.named.insert(Resource::Pool(name.clone()), count.0.into())
        });
        holdings
    }

    #[inline(always)]
    fn count(&mut self, amounts: &Amounts, gpu: u64, named: &NameMap<Count>, times: u64) {
        let times = u128::from(times);
        self.amounts.iter_mut().for_each(|(amount, sum)| *sum += u128::from(amounts[amount]) * times);
        self.gpu += u128::from(gpu) * times;
        for (name, count) in named.iter().filter(|(_, count)| count.0 > 0) {
            *self.named.entry(Resource::Named(name.clone())).or_default() += u128::from(count.0) * times;
        }
    }

    /// It saturates.
    pub fn get(&self, resource: &Resource) -> u64 {
        let sum = match resource {
            Resource::Amount(amount) => self.amounts[*amount],
            Resource::Gpu => self.gpu,
            Resource::Allocations => self.allocations,
            Resource::Named(_) | Resource::Pool(_) => self.named.get(resource).copied().unwrap_or(0),
        };
        sum.try_into().unwrap_or(u64::MAX)
    }

    /// Those that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, u64)> {
        let fixed =
            Amount::ALL.map(Resource::Amount).into_iter().chain([Resource::Gpu, Resource::Allocations]);
        let all = fixed.chain(self.named.keys().cloned());
        all.map(|resource| (resource.clone(), self.get(&resource))).filter(|&(_, amount)| amount > 0)
    }

    /// Whether it is of no allocation.
    pub(crate) fn is_empty(&self) -> bool {
        self.allocations == 0
    }

    /// CPU, memory and GPUs, by which tenants' shares are compared.
    pub(crate) fn dominant_kinds(&self) -> [u128; 3] {
        [self.amounts[Amount::Cpu], self.amounts[Amount::Memory], self.gpu]
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.combine(other, |sum, more| sum + more);
        other
            .named
            .iter()
            .for_each(|(resource, amount)| *self.named.entry(resource.clone()).or_default() += amount);
    }

    pub(crate) fn times(mut self, count: u64) -> Self {
        let times = |amount: u128| amount.saturating_mul(count.into());
        self.combine(&Self::default(), |amount, _| times(amount));
        self.named.values_mut().for_each(|amount| *amount = times(*amount));
        self
    }

    fn combine(&mut self, other: &Self, by: impl Fn(u128, u128) -> u128) {
        self.amounts.iter_mut().for_each(|(amount, sum)| *sum = by(*sum, other.amounts[amount]));
        (self.gpu, self.allocations) = (by(self.gpu, other.gpu), by(self.allocations, other.allocations));
    }

    /// It stops at zero.
    pub(crate) fn subtract(&mut self, other: &Self) {
        self.combine(other, u128::saturating_sub);
        for (resource, amount) in &other.named {
            match self.named.get_mut(resource) {
                Some(sum) if *sum > *amount => *sum -= amount,
                _ => _ = self.named.remove(resource),
            }
        }
    }
}
