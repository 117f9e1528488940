//! What requests ask of nodes, and the machines that would serve them.

use allotment_ledger::{MachineGroup, PlannedDemand, Wanted};
use allotment_resources::{Amount, Demand, GpuAmount, Layout, Need, Part, Performance};

use super::{counts, int, string};
use crate::{FromInternal, HasAmounts, IntoProto, pb};

impl FromInternal<&Demand> for pb::Shape {
    fn from_internal(demand: &Demand) -> Self {
        let gpu = demand.gpu.as_ref().map(|gpu| gpu.amount);
        let amounts = pb::Amounts {
            gpu_millis: gpu.and_then(GpuAmount::millis).map_or(0, |millis| int(millis.0)),
            resources: counts(&demand.resources),
            ..Default::default()
        };
        Self {
            amounts: Some(amounts.with_amounts(|amount: Amount| demand.amounts[amount])),
            max_cpu_millis: (demand.more_cpu > 0).then(|| int(demand.most_cpu())),
            gpu_models: demand.gpu.iter().flat_map(|gpu| &gpu.models).map(string).collect(),
            gpu_memory_bytes: match gpu {
                Some(GpuAmount::Cards { min_memory: memory, .. } | GpuAmount::Memory(memory)) => {
                    int(memory.0)
                }
                _ => 0,
            },
            gpu_shares: if let Some(GpuAmount::Shares(shares)) = gpu { int(shares) } else { 0 },
            selector: demand.selector.as_ref().map(ToString::to_string).unwrap_or_default(),
            image: demand.image.as_ref().map(string).unwrap_or_default(),
            min_performance: demand.min_performance.0 as f64 / Performance::REFERENCE.0 as f64,
            exclusive: demand.exclusive,
            preferred_nodes: demand.preferred_nodes.iter().map(string).collect(),
            processes: 1,
            ..Self::default()
        }
    }
}

impl FromInternal<&Part> for pb::Shape {
    fn from_internal(part: &Part) -> Self {
        Self {
            processes: int(part.processes),
            spread: part.layout == Layout::Spread,
            processes_per_node: if let Layout::PerNode(each) = part.layout { int(each) } else { 0 },
            within: part.within.as_ref().map(string).unwrap_or_default(),
            ..(&part.demand).into_proto()
        }
    }
}

impl FromInternal<&Need> for pb::Shape {
    fn from_internal(need: &Need) -> Self {
        match need {
            Need::NoNode => Self::default(),
            Need::Node(demand) => demand.into_proto(),
            Need::Parts(set) if set.parts.len() == 1 => (&set.parts[0]).into_proto(),
            Need::Parts(set) => Self {
                processes: int(set.parts.iter().map(|part| part.processes).sum::<u64>()),
                within: set.within.as_ref().map(string).unwrap_or_default(),
                parts: set.parts.iter().map(IntoProto::into_proto).collect(),
                ..Self::default()
            },
        }
    }
}

impl FromInternal<&Wanted> for pb::Demand {
    fn from_internal(wanted: &Wanted) -> Self {
        Self {
            count: int(wanted.count),
            shape: Some((&wanted.need).into_proto()),
            tasks: int(wanted.tasks),
            oldest_unix_ms: wanted.oldest_unix_ms,
        }
    }
}

impl FromInternal<(&PlannedDemand, &[MachineGroup])> for pb::PlannedDemand {
    fn from_internal((planned, groups): (&PlannedDemand, &[MachineGroup])) -> Self {
        let name = |&group: &usize| string(&groups[group].template.name);
        let mut start = std::collections::BTreeMap::new();
        planned.start.iter().for_each(|group| *start.entry(name(group)).or_default() += 1);
        Self {
            demand: Some((&planned.wanted).into_proto()),
            start,
            unserved: int(planned.unserved),
            groups: planned.groups.iter().map(name).collect(),
        }
    }
}
