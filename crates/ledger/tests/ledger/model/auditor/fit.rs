//! What one node offers towards a demand, worked out from its record and its grants.

use allotment_ledger::{Constraint, NodeRecord, NodeState, RejectionKind};
use allotment_resources::*;

use super::Seen;

/// Each constraint of a demand, with how much it needs. One that is no amount needs 1.
pub(super) fn needs(demand: &Demand, kind: RejectionKind) -> Vec<(Constraint, u64)> {
    let (now, is_companion) = (kind == RejectionKind::NotNow, demand.evaluator.is_some());
    let mut needs = vec![
        (Constraint::Performance, demand.min_performance.0),
        (
            if is_companion { Constraint::InstanceType } else { Constraint::Selector },
            demand.selector.is_some().into(),
        ),
        (Constraint::Evaluator, is_companion.into()),
        (Constraint::Image, demand.image.is_some().into()),
        (Constraint::Ready, now.into()),
        (Constraint::Undrained, now.into()),
        (Constraint::NotHeld, now.into()),
        (Constraint::Exclusive, (now && demand.exclusive).into()),
    ];
    needs.extend(demand.amounts.iter().map(|(amount, &need)| (Constraint::Amount(amount), need)));
    needs.extend(demand.resources.iter().map(|(name, count)| (Constraint::Resource(name.clone()), count.0)));
    if let Some(gpu) = &demand.gpu {
        needs.push((Constraint::GpuModel, (!gpu.models.is_empty()).into()));
        match gpu.amount {
            GpuAmount::Cards { count, min_memory } => {
                needs.extend([(Constraint::Gpus, count), (Constraint::GpuCardMemory, min_memory.0)]);
            }
            GpuAmount::Fraction(millis) => needs.push((Constraint::GpuMillis, millis.0)),
            GpuAmount::Shares(shares) => needs.push((Constraint::GpuShares, shares)),
            GpuAmount::Memory(bytes) => needs.push((Constraint::GpuMemory, bytes.0)),
        }
    }
    needs.retain(|&(_, need)| need > 0);
    needs
}

/// A node with its grants and intruders or, to judge `Never`, without them.
pub(super) struct Offer<'a> {
    pub record: &'a NodeRecord,
    grants: Vec<&'a ResourceAllocated>,
    heeds_intruders: bool,
}

/// Which cards count towards an amount of GPU.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cards {
    /// For a constraint taken alone.
    All,
    /// Those of the model and the size that the demand asks for.
    Suitable,
}

impl<'a> Offer<'a> {
    pub fn new(node: &'a Seen, kind: RejectionKind) -> Self {
        let grants = node.grants.values().flatten().filter(|_| kind == RejectionKind::NotNow).collect();
        Self { record: &node.record, grants, heeds_intruders: kind == RejectionKind::NotNow }
    }

    pub fn heeding_intruders(self, heeds_intruders: bool) -> Self {
        Self { heeds_intruders, ..self }
    }

    pub fn is_intruded(&self, card: &GpuDevice) -> bool {
        self.heeds_intruders && !card.intruders.is_empty()
    }

    /// With those of `more` that are on this node granted too.
    pub fn less(mut self, more: impl IntoIterator<Item = &'a ResourceAllocated>) -> Self {
        self.grants.extend(more.into_iter().filter(|grant| grant.node == self.record.capacity.name));
        self
    }

    pub fn granted(&self, amount: impl Fn(&ResourceAllocated) -> u64) -> u64 {
        self.grants.iter().map(|grant| amount(grant)).sum()
    }

    /// The thousandths and the client slots in use on a card.
    pub fn on_card(&self, id: &Name) -> (u64, u64) {
        let parts = self.grants.iter().flat_map(|grant| &grant.gpus).filter(|gpu| gpu.id == *id);
        parts.fold((0, 0), |(millis, slots), gpu| (millis + gpu.millis.0, slots + u64::from(gpu.slots)))
    }

    pub fn meets(&self, needs: &[(Constraint, u64)], demand: &Demand) -> bool {
        needs.iter().all(|(constraint, need)| self.of(constraint, demand, Cards::Suitable) >= *need)
    }

    pub fn of(&self, constraint: &Constraint, demand: &Demand, cards: Cards) -> u64 {
        let node = &*self.record.capacity;
        let healthy = node.gpus.iter().filter(|card| !card.unhealthy);
        let usable = healthy.clone().filter(|card| cards == Cards::All || is_suitable(card, demand));
        match constraint {
            &Constraint::Amount(amount) => {
                node.amounts[amount].saturating_sub(self.granted(|grant| grant.amounts[amount]))
            }
            Constraint::Resource(name) => count(&node.resources, name)
                .saturating_sub(self.granted(|grant| count(&grant.resources, name))),
            Constraint::Performance => node.performance.0,
            Constraint::Evaluator => {
                demand.evaluator.iter().all(|it| node.evaluator_images.contains(it)).into()
            }
            Constraint::Selector | Constraint::InstanceType => {
                demand.selector.iter().all(|selector| holds(selector, node)).into()
            }
            Constraint::Image => demand.image.iter().all(|image| node.images.contains(image)).into(),
            Constraint::Ready => (self.record.state == NodeState::Ready).into(),
            Constraint::Undrained => self.record.drained.is_none().into(),
            Constraint::NotHeld => self.grants.iter().all(|grant| !grant.exclusive).into(),
            Constraint::Exclusive => {
                (self.grants.is_empty() && !healthy.clone().any(|card| self.is_intruded(card))).into()
            }
            Constraint::GpuModel => node.gpus.iter().any(|card| is_of_model(card, demand)).into(),
            Constraint::GpuCardMemory => healthy.map(|card| card.memory.0).max().unwrap_or(0),
            Constraint::Gpus => usable.map(|card| self.of_card(constraint, card)).sum(),
            Constraint::GpuMillis | Constraint::GpuShares | Constraint::GpuMemory => {
                usable.map(|card| self.of_card(constraint, card)).max().unwrap_or(0)
            }
        }
    }

    pub fn of_card(&self, constraint: &Constraint, card: &GpuDevice) -> u64 {
        let (millis, slots) = self.on_card(&card.id);
        let (spare, clients) = (1000 - millis, clients(card));
        match constraint {
            _ if self.is_intruded(card) => 0,
            Constraint::Gpus => (slots == 0).into(),
            _ if slots >= clients => 0,
            Constraint::GpuMillis => spare,
            Constraint::GpuMemory => card.memory.0 * spare / 1000,
            _ => (0..=clients - slots).rfind(|shares| 1000 * shares / clients <= spare).unwrap_or(0),
        }
    }
}

pub(super) fn clients(card: &GpuDevice) -> u64 {
    card.sharing.map_or(0, |sharing| sharing.max_shared_clients_per_gpu.into())
}

pub(super) fn count(counts: &NameMap<Count>, name: &Name) -> u64 {
    counts.iter().find(|(other, _)| *other == name).map_or(0, |(_, count)| count.0)
}

fn is_of_model(card: &GpuDevice, demand: &Demand) -> bool {
    let is_named = |model: &Name| model.to_uppercase() == card.model.to_uppercase();
    demand.gpu.iter().all(|gpu| gpu.models.is_empty() || gpu.models.iter().any(is_named))
}

pub(super) fn is_suitable(card: &GpuDevice, demand: &Demand) -> bool {
    let is_too_small = |gpu: &GpuRequest| matches!(gpu.amount, GpuAmount::Cards { min_memory, .. } if card.memory < min_memory);
    is_of_model(card, demand) && !demand.gpu.iter().any(is_too_small)
}

fn holds(selector: &Selector, node: &NodeCapacity) -> bool {
    let name = Name::new_static("name");
    let mut labels = node.labels.iter().chain([(&name, &node.name)]);
    match selector {
        Selector::Has(wanted) => labels.any(|(key, _)| key == wanted),
        Selector::In(wanted, values) => labels.any(|(key, value)| key == wanted && values.contains(value)),
        Selector::Not(term) => !holds(term, node),
        Selector::And(terms) => terms.iter().all(|term| holds(term, node)),
        Selector::Or(terms) => terms.iter().any(|term| holds(term, node)),
    }
}
