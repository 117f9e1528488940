//! How much of each resource something holds or asks for, summed over its nodes.

use std::collections::BTreeMap;

use allotment_resources::{Count, Name, NameMap, ResourceAllocated, ResourceRequest};
use serde::{Deserialize, Serialize};

use crate::Allocation;

/// What a quota can limit.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    Cpu,
    Memory,
    Gpu,
    Scratch,
    Bandwidth,
    Allocations,
    Named(Name),
    Pool(Name),
}

const FIXED: [Resource; 6] = [
    Resource::Cpu,
    Resource::Memory,
    Resource::Gpu,
    Resource::Scratch,
    Resource::Bandwidth,
    Resource::Allocations,
];

/// Each resource in its smallest unit. A million grants of the largest size would overflow 64 bits.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Holdings {
    /// In the order of [`FIXED`].
    fixed: [u128; 6],
    /// Without those that are zero.
    named: BTreeMap<Resource, u128>,
}

impl Holdings {
    /// Its companions count too.
    pub fn of(allocation: &Allocation) -> Self {
        Self::of_parts(allocation.placements.iter().chain(allocation.companions()), &allocation.details.pools)
    }

    pub(crate) fn of_parts<'a>(
        placements: impl Iterator<Item = &'a ResourceAllocated>,
        pools: &NameMap<Count>,
    ) -> Self {
        let mut tally = Self::one(pools);
        for it in placements {
            tally.count(
                [it.cpu.0, it.memory.0, it.gpu_millis().0, it.scratch.0, it.bandwidth.0],
                &it.resources,
                1,
            );
        }
        tally
    }

    /// The least that a grant of the request would hold. An amount that depends on the node counts as 1.
    pub fn least(request: &ResourceRequest) -> Self {
        let mut tally = Self::one(&request.pools);
        for (it, processes) in request.need.demands() {
            let gpu = it.gpu.as_ref().map_or(0, |gpu| gpu.amount.millis().map_or(1, |millis| millis.0));
            tally.count(
                [it.cpu.min.0, it.memory.0, gpu, it.scratch.0, it.bandwidth.0],
                &it.resources,
                processes,
            );
        }
        for it in request.rules.iter().filter_map(|rule| rule.companion()) {
            tally.count([it.cpu.min.0, it.memory.0, 0, it.scratch.0, it.bandwidth.0], &it.resources, 1);
        }
        tally
    }

    fn one(pools: &NameMap<Count>) -> Self {
        let mut tally = Self { fixed: [0, 0, 0, 0, 0, 1], named: BTreeMap::new() };
        pools
            .iter()
            .for_each(|(name, count)| _ = tally.named.insert(Resource::Pool(name.clone()), count.0.into()));
        tally
    }

    fn count(&mut self, amounts: [u64; 5], named: &NameMap<Count>, times: u64) {
        let times = u128::from(times);
        self.fixed.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += u128::from(amount) * times);
        for (name, count) in named.iter().filter(|(_, count)| count.0 > 0) {
            *self.named.entry(Resource::Named(name.clone())).or_default() += u128::from(count.0) * times;
        }
    }

    /// It saturates.
    pub fn get(&self, resource: &Resource) -> u64 {
        let fixed = FIXED.iter().position(|it| it == resource).map(|at| &self.fixed[at]);
        fixed.or_else(|| self.named.get(resource)).map_or(0, |&sum| sum.try_into().unwrap_or(u64::MAX))
    }

    /// Those that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, u64)> {
        let all = FIXED.into_iter().chain(self.named.keys().cloned());
        all.map(|resource| (resource.clone(), self.get(&resource))).filter(|&(_, amount)| amount > 0)
    }

    /// Whether it is of no allocation.
    pub(crate) fn is_empty(&self) -> bool {
        self.fixed[5] == 0
    }

    /// CPU, memory and GPUs, by which tenants' shares are compared.
    pub(crate) fn dominant_kinds(&self) -> [u128; 3] {
        [self.fixed[0], self.fixed[1], self.fixed[2]]
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.fixed.iter_mut().zip(other.fixed).for_each(|(sum, amount)| *sum += amount);
        other
            .named
            .iter()
            .for_each(|(resource, amount)| *self.named.entry(resource.clone()).or_default() += amount);
    }

    /// It stops at zero.
    pub(crate) fn subtract(&mut self, other: &Self) {
        self.fixed.iter_mut().zip(other.fixed).for_each(|(sum, amount)| *sum = sum.saturating_sub(amount));
        for (resource, amount) in &other.named {
            match self.named.get_mut(resource) {
                Some(sum) if *sum > *amount => *sum -= amount,
                _ => _ = self.named.remove(resource),
            }
        }
    }
}
