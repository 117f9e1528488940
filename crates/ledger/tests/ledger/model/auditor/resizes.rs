//! Resizes: what an allocation is to become, and whether there is room for that.
//!
//! The ledger fits differences into what is free. The auditor compares the totals afterwards with capacity.

use std::collections::BTreeMap;
use std::sync::Arc;

use allotment_ledger::RejectionKind::{Never, NotNow};
use allotment_ledger::*;
use allotment_resources::*;

use super::fit::{Offer, count, needs};
use super::requests::expected_placement;
use super::{Answer, Auditor};

/// A placement that stays.
struct Wanted<'a> {
    old: &'a ResourceAllocated,
    /// Without the cards that it has yet to get.
    new: ResourceAllocated,
    more_cards: Option<Demand>,
}

type Measure<'a> = Box<dyn Fn(&ResourceAllocated) -> u64 + 'a>;

impl Wanted<'_> {
    /// The measures that rise, each with the node's capacity.
    fn rising(&self, node: &NodeCapacity, kind: RejectionKind) -> Vec<(Measure<'_>, u64)> {
        let mut amounts: Vec<(Measure, u64)> = Vec::new();
        for (amount, &capacity) in node.amounts.iter() {
            amounts.push((Box::new(move |placed| placed.amounts[amount]), capacity));
        }
        for (name, _) in self.new.resources.iter() {
            amounts.push((Box::new(|placed| count(&placed.resources, name)), count(&node.resources, name)));
        }
        for gpu in &self.new.gpus {
            let is_usable =
                |card: &&GpuDevice| !card.unhealthy && (kind == Never || card.intruders.is_empty());
            let is_shared =
                node.gpus.iter().filter(is_usable).any(|card| card.id == gpu.id && card.sharing.is_some());
            let millis = |placed: &ResourceAllocated| {
                placed.gpus.iter().filter(|held| held.id == gpu.id).map(|held| held.millis.0).sum()
            };
            amounts.push((Box::new(millis), if is_shared { 1000 } else { 0 }));
        }
        amounts.retain(|(amount, _)| amount(&self.new) > amount(self.old));
        amounts
    }

    fn grows(&self) -> bool {
        self.more_cards.is_some() || !self.rising(&NodeCapacity::default(), Never).is_empty()
    }
}

impl Auditor {
    pub(super) fn check_resize(&self, id: AllocationId, resize: &Resize, answer: &Answer, events: &[Event]) {
        let resized = self.judge_resize(id, resize, answer);
        let expected = resized.map(|new| Change::Allocation(AllocationChange::Resized, new));
        let changes = events.iter().map(|event| &event.change);
        let changes: Vec<_> = changes.filter(|change| matches!(change, Change::Allocation(..))).collect();
        assert_eq!(changes, Vec::from_iter(&expected), "Atomic: a resize is one event, or none");
    }

    /// The allocation afterwards, if it changes.
    fn judge_resize(&self, id: AllocationId, resize: &Resize, answer: &Answer) -> Option<Arc<Allocation>> {
        let is = |expected: Answer| {
            assert_eq!(*answer, expected);
            None
        };
        let is_unfit = || {
            assert!(matches!(answer, Answer::Failed(Error::Unfit { .. })), "it makes no sense: {answer:?}");
            None
        };
        let Some(old) = self.live(id) else {
            return is(Answer::Failed(Error::UnknownAllocation(id.to_string().into())));
        };
        if old.revision() == resize.revision + 1
            && old.details.last_resize.as_ref().unwrap().fingerprint == resize.fingerprint
        {
            return is(Answer::Decision(Decision::Repeated(old.clone(), self.renewal(id, None))));
        } else if old.revision() != resize.revision {
            return is(Answer::Failed(Error::StaleRevision { id, revision: old.revision() }));
        }
        let Some(wanted) = self.wanted(old, &resize.placements) else { return is_unfit() };
        let added = if let Need::Parts(set) = &resize.add { Some(&**set) } else { None };
        let more_pools: Vec<_> =
            resize.pools.iter().filter(|(name, new)| new.0 > count(&old.details.pools, name)).collect();
        if old.details.revoked.is_some()
            && (added.is_some() || !more_pools.is_empty() || wanted.iter().any(Wanted::grows))
        {
            return is(Answer::Failed(Error::Revoked(id)));
        }

        let pools_fit = |kind| {
            more_pools.iter().all(|(name, new)| {
                let others = if kind == NotNow {
                    self.pool_granted(name) - count(&old.details.pools, name)
                } else {
                    0
                };
                others + new.0 <= self.pools.get(*name).copied().unwrap_or(0)
            })
        };
        let nodes_fit = |kind| {
            wanted.iter().all(|one| self.has_room(old, one, &wanted, kind))
                && added.is_none_or(|set| self.set_fits(set, kind))
        };
        if !(pools_fit(NotNow) && nodes_fit(NotNow)) {
            let Answer::Decision(Decision::Rejected(rejection)) = answer else {
                panic!("Conserved: it does not fit, and the answer is {answer:?}");
            };
            let kind = if pools_fit(Never) && nodes_fit(Never) { NotNow } else { Never };
            let nodes_are_blamed =
                rejection.set.is_some() || rejection.near_miss.iter().any(|near| !near.shortfalls.is_empty());
            assert_eq!(
                (rejection.kind, rejection.pools.is_empty(), nodes_are_blamed),
                (kind, pools_fit(kind), !nodes_fit(kind)),
                "Explained: {rejection}"
            );
            return None;
        }

        let pools = overlay(&old.details.pools, &resize.pools, |count| count);
        if pools.is_empty() && added.is_none() && wanted.iter().all(holds_nothing) {
            return is_unfit();
        }
        let Answer::Decision(Decision::Granted(given)) = answer else {
            panic!("Complete: it fits, and the answer is {answer:?}");
        };
        let (stay, new) = given.placements.split_at(wanted.len());
        for (one, given) in wanted.iter().zip(stay) {
            let mut gpus = one.new.gpus.to_vec();
            if let Some(demand) = &one.more_cards {
                let offer = self.afterwards(old, &one.new.node, &wanted, NotNow);
                let more = ResourceAllocated { gpus: given.gpus[gpus.len()..].into(), ..given.clone() };
                gpus.extend(expected_placement(&offer, demand, &more).gpus);
            }
            assert_eq!(*given, ResourceAllocated { gpus: gpus.into(), ..one.new.clone() }, "Atomic");
        }
        match added {
            Some(set) => self.check_parts(set, new, old.placements.last().map_or(0, |last| last.part + 1)),
            None => assert_eq!(new, []),
        }
        let mut expected =
            Allocation { placements: given.placements.clone(), ..old.with(|details| details.pools = pools) };
        let has_changed = expected != **old;
        if has_changed {
            let stays = |was: &&allotment_resources::ResourceAllocated| {
                given.placements.iter().any(|is| (&is.node, is.part) == (&was.node, was.part))
            };
            let vacated =
                old.placements.iter().filter(|was| !stays(was)).map(|was| was.node.clone()).collect();
            let (revision, fingerprint) = (old.revision() + 1, resize.fingerprint);
            expected.details.last_resize =
                Some(Box::new(allotment_ledger::LastResize { revision, fingerprint, vacated }));
            expected.details.alerts = self.alerts(&expected).into();
        }
        assert_eq!(**given, expected);
        has_changed.then(|| given.clone())
    }

    /// The node, with the allocation as it is to be. For `Never`, nothing else is on it.
    fn afterwards<'a>(
        &'a self,
        old: &'a Allocation,
        node: &Name,
        all: &'a [Wanted],
        kind: RejectionKind,
    ) -> Offer<'a> {
        let node = &self.nodes[node];
        let others = node.grants.iter().filter(|&(&number, _)| kind == NotNow && number != old.id.number);
        Offer::new(node, Never)
            .heeding_intruders(kind == NotNow)
            .less(super::companions_of(old))
            .less(others.flat_map(|(_, placed)| placed))
            .less(all.iter().map(|one| &one.new))
    }

    fn has_room(&self, old: &Allocation, one: &Wanted, all: &[Wanted], kind: RejectionKind) -> bool {
        let offer = self.afterwards(old, &one.new.node, all, kind);
        let is_open =
            kind == Never || (offer.record.state == NodeState::Ready && offer.record.drained.is_none());
        !one.grows()
            || (is_open
                && one
                    .rising(&offer.record.capacity, kind)
                    .iter()
                    .all(|(amount, most)| offer.granted(amount) <= *most)
                && one.more_cards.iter().all(|demand| offer.meets(&needs(demand, Never), demand)))
    }

    /// `None` if the changes do not go with the allocation.
    fn wanted<'a>(&self, old: &'a Allocation, changes: &[PlacementChange]) -> Option<Vec<Wanted<'a>>> {
        let mut by_position = BTreeMap::new();
        for change in changes {
            let is_named = |placed: &ResourceAllocated| {
                ["", &placed.node].contains(&&*change.node)
                    && [None, Some(placed.part)].contains(&change.part)
            };
            let named: Vec<_> =
                (0..old.placements.len()).filter(|&at| is_named(&old.placements[at])).collect();
            if named.len() != 1 || by_position.insert(named[0], change).is_some() {
                return None;
            }
        }
        let each = old.placements.iter().enumerate().filter_map(|(at, old)| match by_position.get(&at) {
            None => Some(Some(Wanted { old, new: old.clone(), more_cards: None })),
            Some(change) if change.release => None,
            Some(change) => Some(changed(old, change, &self.nodes[&old.node].record.capacity)),
        });
        each.collect()
    }
}

fn changed<'a>(
    old: &'a ResourceAllocated,
    change: &PlacementChange,
    node: &NodeCapacity,
) -> Option<Wanted<'a>> {
    let holds = |id: &Name| old.gpus.iter().any(|gpu| gpu.id == *id);
    if old.exclusive || !change.release_gpus.iter().all(holds) {
        return None;
    }
    let processes = change.processes.unwrap_or(old.processes);
    let scale = |amount: u64| amount * u64::from(processes) / u64::from(old.processes);
    let mut gpus: Vec<_> =
        old.gpus.iter().filter(|gpu| !change.release_gpus.contains(&gpu.id)).cloned().collect();
    let held: u64 = gpus.iter().map(|gpu| gpu.millis.0).sum();
    let unless_named = if change.release_gpus.is_empty() { scale(held) } else { held };
    let millis = change.gpu.map_or(unless_named, |millis| millis.0);
    let has_part = gpus.iter().any(|gpu| gpu.sharing.is_some());
    let mut more = None;
    match millis {
        _ if millis == held => {}
        0 => gpus.clear(),
        1..1000 if has_part => {
            let card = node.gpus.iter().find(|card| card.id == gpus[0].id);
            gpus[0].millis = GpuMillis(millis);
            gpus[0].memory = Bytes(card.map_or(0, |card| card.memory.0) * millis / 1000);
        }
        1..1000 if held == 0 => more = Some(GpuAmount::Fraction(GpuMillis(millis))),
        _ if has_part || !millis.is_multiple_of(1000) => return None,
        _ if millis < held => gpus.truncate(millis as usize / 1000),
        _ => more = Some(GpuAmount::Cards { count: (millis - held) / 1000, min_memory: Bytes(0) }),
    }
    let models = node.gpus.iter().filter(|card| holds(&card.id)).map(|card| card.model.clone()).collect();
    let gpu = more.map(|amount| GpuRequest { amount, models, no_instances: false });
    let new = ResourceAllocated {
        processes,
        amounts: Amounts::from_fn(|amount| change.amounts[amount].unwrap_or(scale(old.amounts[amount]))),
        resources: overlay(&old.resources, &change.resources, scale),
        gpus: gpus.into(),
        ..old.clone()
    };
    Some(Wanted { old, new, more_cards: gpu.is_some().then(|| Demand { gpu, ..Demand::default() }) })
}

fn overlay(old: &NameMap<Count>, named: &NameMap<Count>, scale: impl Fn(u64) -> u64) -> NameMap<Count> {
    let mut counts: BTreeMap<_, _> =
        old.iter().map(|(name, count)| (name.clone(), Count(scale(count.0)))).collect();
    counts.extend(named.iter().map(|(name, &count)| (name.clone(), count)));
    counts.into_iter().filter(|(_, count)| count.0 > 0).collect()
}

fn holds_nothing(Wanted { new, more_cards, .. }: &Wanted) -> bool {
    new.amounts == Amounts::default()
        && new.gpus.is_empty()
        && new.resources.is_empty()
        && !new.exclusive
        && more_cards.is_none()
}
