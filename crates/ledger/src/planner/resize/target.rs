//! Works out what a change makes of one placement: what it keeps, and what it takes beyond that.

use allotment_resources::{
    Amounts, Bytes, Count, Demand, GpuAllocated, GpuAmount, GpuMillis, GpuRequest, ResourceAllocated,
    ResourceAvailable, is_instance,
};

use super::{PlacementChange, excess, overlay};
use crate::records::NodeId;

const CARD: u64 = GpuMillis::CARD.0;

/// A changed placement: what it is to be, but for the cards that it has yet to get.
pub(super) struct Target {
    pub at: usize,
    pub node: NodeId,
    pub placement: ResourceAllocated,
    more_gpus: Option<GpuRequest>,
}

/// A field of a change, and what is wrong with it.
type Problem = (&'static str, &'static str);

impl Target {
    pub fn new(
        at: usize,
        node: NodeId,
        old: &ResourceAllocated,
        change: &PlacementChange,
        available: &ResourceAvailable,
    ) -> Result<Self, Problem> {
        if old.exclusive {
            return Err(("node", "is held whole, so it can only be released"));
        }
        let processes = change.processes.unwrap_or(old.processes);
        let share = |units: u64| {
            (u128::from(units) * u128::from(processes) / u128::from(old.processes)).min(u64::MAX.into())
                as u64
        };
        let mut gpus = old.gpus.to_vec();
        if change.release_gpus.iter().any(|id| gpus.iter().all(|gpu| gpu.id != *id)) {
            return Err(("release_gpus", "names a card that the placement does not hold"));
        }
        gpus.retain(|gpu| !change.release_gpus.contains(&gpu.id));
        let scaled = change.release_gpus.is_empty().then(|| share(old.gpu_millis().0));
        let more_gpus = match change.gpu.map(|millis| millis.0).or(scaled) {
            Some(millis) => change_gpus(&mut gpus, millis, processes, available)?,
            None => None,
        };
        let placement = ResourceAllocated {
            processes,
            amounts: Amounts::from_fn(|amount| change.amounts[amount].unwrap_or(share(old.amounts[amount]))),
            resources: overlay(&old.resources.map(|count| Count(share(count.0))), &change.resources),
            gpus: gpus.into(),
            ..old.clone()
        };
        Ok(Self { at, node, placement, more_gpus })
    }

    /// What it holds both before and afterwards.
    pub fn kept(&self, old: &ResourceAllocated) -> ResourceAllocated {
        let new = &self.placement;
        let resources = new
            .resources
            .iter()
            .filter_map(|(name, &count)| Some((name.clone(), count.min(*old.resources.get(name)?))));
        ResourceAllocated {
            amounts: Amounts::from_fn(|amount| new.amounts[amount].min(old.amounts[amount])),
            gpus: if new.gpu_millis() > old.gpu_millis() { old.gpus.clone() } else { new.gpus.clone() },
            resources: resources.collect(),
            ..new.clone()
        }
    }

    /// What it takes beyond that, but for more of the same shared card.
    pub fn more(&self, old: &ResourceAllocated) -> Demand {
        let new = &self.placement;
        Demand {
            amounts: Amounts::from_fn(|amount| new.amounts[amount].saturating_sub(old.amounts[amount])),
            gpu: self.more_gpus.clone(),
            resources: excess(&new.resources, &old.resources),
            ..Demand::default()
        }
    }

    pub fn grows(&self, old: &ResourceAllocated) -> bool {
        self.more_gpus.is_some() || self.kept(old) != self.placement
    }
}

/// Changes the held cards towards `millis`, and returns the request for those that are still lacking.
fn change_gpus(
    gpus: &mut Vec<GpuAllocated>,
    millis: u64,
    processes: u32,
    available: &ResourceAvailable,
) -> Result<Option<GpuRequest>, Problem> {
    let node = available.capacity();
    let models = gpus.iter().filter_map(|gpu| Some(node.gpu(&gpu.id)?.model.clone())).collect();
    let amount = match &mut gpus[..] {
        [part] if part.millis.0 == millis => None,
        [part] if part.sharing.is_some() && (1..CARD).contains(&millis) => {
            let memory = node.gpu(&part.id).map_or(0, |device| device.memory.0 * millis / CARD);
            (part.millis, part.memory) = (GpuMillis(millis), Bytes(memory));
            None
        }
        [part] if part.sharing.is_some() && millis > 0 => {
            return Err(("gpu_millis", "cannot turn a part of a card into whole cards; release it first"));
        }
        [] if (1..CARD).contains(&millis) => Some(GpuAmount::Fraction(GpuMillis(millis))),
        _ if !millis.is_multiple_of(CARD) => {
            return Err(("gpu_millis", "would split a whole card; give a multiple of 1000"));
        }
        held => {
            let count = (millis / CARD).saturating_sub(held.len() as u64);
            gpus.truncate((millis / CARD) as usize);
            (count > 0).then_some(GpuAmount::Cards { count, min_memory: Bytes(0) })
        }
    };
    let no_instances = millis / CARD > processes.into();
    if no_instances && amount.is_some() && gpus.iter().any(|gpu| is_instance(&gpu.id)) {
        return Err(("gpu_millis", "would give a process several MIG instances, and it can use only one"));
    }
    Ok(amount.map(|amount| GpuRequest { amount, models, no_instances }))
}
