//! Counted resources of every kind in one map, so that sharing them is written once.

use std::collections::BTreeMap;

use allotment_api::{HasAmounts, pb};
use allotment_resources::{Amount, Demand};

use allotment_supervisor::Share;

use crate::print::human;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Amount(Amount),
    Named(String),
    Pool(String),
}

pub const CPU: Resource = Resource::Amount(Amount::Cpu);

/// None is zero.
#[derive(Debug, Clone, Default)]
pub struct Amounts(pub BTreeMap<Resource, i64>);

impl Amounts {
    fn new(node: pb::Amounts, pools: impl IntoIterator<Item = (String, i64)>) -> Self {
        let fixed = Amount::ALL.map(|amount| (Resource::Amount(amount), node.amount(amount).unwrap_or(0)));
        let named = node.resources.into_iter().map(|(name, count)| (Resource::Named(name), count));
        let pools = pools.into_iter().map(|(name, count)| (Resource::Pool(name), count));
        Self(fixed.into_iter().chain(named).chain(pools).filter(|&(_, amount)| amount > 0).collect())
    }

    pub fn of_share(share: &Share) -> Self {
        Self::new(human::sum(&Vec::from_iter(share.placements().cloned())), share.allocation.pools.clone())
    }

    /// With the least CPU that will do.
    pub fn of_request(demand: Option<&Demand>, request: &pb::ResourceRequest) -> Self {
        let int = |amount: u64| i64::try_from(amount).unwrap_or(i64::MAX);
        let node = demand.map(|demand| {
            let resources = demand.resources.iter().map(|(name, count)| (name.to_string(), int(count.0)));
            pb::Amounts { resources: resources.collect(), ..Default::default() }
                .with_amounts(|it| demand.amounts[it])
        });
        Self::new(node.unwrap_or_default(), request.pools.clone())
    }

    pub fn get(&self, resource: &Resource) -> i64 {
        self.0.get(resource).copied().unwrap_or(0)
    }

    pub fn add(&mut self, resource: &Resource, amount: i64) {
        match self.get(resource).saturating_add(amount) {
            ..=0 => self.0.remove(resource),
            sum => self.0.insert(resource.clone(), sum),
        };
    }

    pub fn concerns_a_node(&self) -> bool {
        self.0.keys().any(|resource| !matches!(resource, Resource::Pool(_)))
    }

    /// As a request for just these.
    pub fn to_request(&self) -> pb::ResourceRequest {
        let mut request = pb::ResourceRequest { cpu_millis: Some(0), ..Default::default() };
        for (resource, &amount) in &self.0 {
            match resource {
                Resource::Amount(kind) => request.set_amount(*kind, Some(amount)),
                Resource::Named(name) => _ = request.resources.insert(name.clone(), amount),
                Resource::Pool(name) => _ = request.pools.insert(name.clone(), amount),
            }
        }
        request
    }
}
