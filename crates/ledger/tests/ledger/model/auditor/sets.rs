//! Sets: whether unlike parts fit together, by trying every mix of them on every node and every card.

use std::collections::BTreeSet;

use allotment_ledger::RejectionKind::{Never, NotNow};
use allotment_ledger::*;
use allotment_resources::*;

use super::fit::{Offer, is_suitable, needs};
use super::gangs::{times, value};
use super::requests::take;
use super::{Auditor, Seen};

/// A number of processes for each part.
type Mix = Vec<u64>;

impl Auditor {
    pub(super) fn set_fits(&self, set: &Parts, kind: RejectionKind) -> bool {
        self.misfit_alone(set, kind).is_none() && (set.parts.len() == 1 || self.fit_together(set, &[], kind))
    }

    fn misfit_alone(&self, set: &Parts, kind: RejectionKind) -> Option<SetShortfall> {
        set.parts.iter().enumerate().find_map(|(at, part)| {
            let (need, most, within) = (part.processes, self.most(part, kind), part.within.clone());
            let part = (set.parts.len() > 1).then_some(at);
            (most < need).then_some(SetShortfall::Processes { part, need, most, within })
        })
    }

    /// Whether the ledger has an excuse for not knowing: the set is not tiny, or its parts vie for cards.
    pub(super) fn search_may_stop(&self, set: &Parts, kind: RejectionKind) -> bool {
        let want_cards = set.parts.iter().filter(|part| part.demand.gpu.is_some()).count();
        let is_large = self.nodes.len() > 3 && set.parts.iter().map(|part| part.processes).sum::<u64>() > 5;
        set.parts.len() > 1 && (want_cards > 1 || is_large) && self.misfit_alone(set, kind).is_none()
    }

    /// `is_never` tells whether something other than the set can never be granted.
    pub(super) fn check_set_rejection(&self, set: &Parts, is_never: bool, rejection: &Rejection) {
        let kind = rejection.kind;
        if is_never || self.set_fits(set, Never) {
            assert_eq!(kind, if is_never { Never } else { NotNow }, "Explained: {rejection}");
        } else {
            assert!(kind == Never || self.search_may_stop(set, Never), "Explained: {rejection}");
        }
        let may_be_unsaid = match rejection.set {
            Some(SetShortfall::SearchLimit) => kind == NotNow,
            None => is_never,
            _ => false,
        };
        if !(may_be_unsaid && self.search_may_stop(set, kind)) {
            let together = || (!self.set_fits(set, kind)).then_some(SetShortfall::Together);
            assert_eq!(
                rejection.set,
                self.misfit_alone(set, kind).or_else(together),
                "Explained: {rejection}"
            );
        }
    }

    /// The set's label does not bind the `companions`.
    pub(super) fn fit_together(&self, set: &Parts, companions: &[Part], kind: RejectionKind) -> bool {
        let bound = set.parts.len();
        let set = &Parts { parts: [&set.parts, companions].concat(), within: set.within.clone() };
        let nodes: Vec<_> =
            self.nodes.values().map(|node| (node, mixes(node, kind, &set.parts, &[]))).collect();
        // Each way to choose a value for each part's label, and last for the set's.
        let mut choices = vec![Vec::new()];
        for within in set.parts.iter().map(|part| &part.within).chain([&set.within]) {
            let values: BTreeSet<_> = self.nodes.values().map(|node| value(node, within)).collect();
            let longer =
                |choice: &Vec<_>| values.iter().map(|&value| [choice, &[value][..]].concat()).collect();
            choices = choices.iter().flat_map::<Vec<_>, _>(longer).collect();
        }
        let goal: Mix = set.parts.iter().map(|part| part.processes).collect();
        choices.iter().any(|choice| {
            let mut reached = BTreeSet::from([vec![0; goal.len()]]);
            for (node, mixes) in &nodes {
                let may_take = |at: usize| {
                    value(node, &set.parts[at].within) == choice[at]
                        && (at >= bound || value(node, &set.within) == choice[goal.len()])
                };
                let is_within = |mix: &&Mix| (0..goal.len()).all(|at| mix[at] == 0 || may_take(at));
                let sums = |mix| reached.iter().filter_map(move |so_far| add(&set.parts, so_far, mix));
                reached = mixes.iter().filter(is_within).flat_map(|mix: &Mix| sums(&mix[..])).collect();
                if reached.contains(&goal) {
                    return true;
                }
            }
            false
        })
    }
}

/// The processes placed so far with those of one more node, if the parts allow that.
fn add(parts: &[Part], so_far: &[u64], mix: &[u64]) -> Option<Mix> {
    let sums = parts.iter().zip(so_far).zip(mix).map(|((part, &so_far), &count)| {
        let is_allowed = match part.layout {
            Layout::PerNode(each) => {
                count == 0 || count == each || (count == part.processes % each && so_far % each == 0)
            }
            _ => true,
        };
        (is_allowed && so_far + count <= part.processes).then_some(so_far + count)
    });
    sums.collect()
}

/// Every mix of `parts` that the node can take beside `taken`.
fn mixes(node: &Seen, kind: RejectionKind, parts: &[Part], taken: &[ResourceAllocated]) -> BTreeSet<Mix> {
    let Some((part, rest)) = parts.split_first() else { return BTreeSet::from([Mix::new()]) };
    let mut found = BTreeSet::new();
    let mut note = |count: u64, taken: &[ResourceAllocated]| {
        found.extend(mixes(node, kind, rest, taken).into_iter().map(|mix| [vec![count], mix].concat()));
    };
    note(0, taken);
    let offer = Offer::new(node, kind).less(taken);
    let is_barred = taken.iter().any(|other| other.exclusive || part.demand.exclusive);
    for count in 1..=part.processes {
        let share = times(&part.demand, count);
        if is_barred || !offer.meets(&needs(&share, kind), &share) {
            break;
        }
        let cards_matter = rest.iter().any(|part| part.demand.gpu.is_some());
        for gpus in if cards_matter { card_choices(&offer, &share) } else { vec![Vec::new()] } {
            let placed = ResourceAllocated {
                node: node.record.capacity.name.clone(),
                amounts: share.amounts,
                gpus: gpus.into(),
                resources: share.resources.clone(),
                exclusive: share.exclusive,
                ..ResourceAllocated::default()
            };
            note(count, &[taken, &[placed]].concat());
        }
    }
    found
}

/// Each set of cards that would serve `demand`. Of cards that are alike, the first stand for all.
fn card_choices(offer: &Offer, demand: &Demand) -> Vec<Vec<GpuAllocated>> {
    let Some(gpu) = &demand.gpu else { return vec![Vec::new()] };
    let count = if let GpuAmount::Cards { count, .. } = gpu.amount { count } else { 1 };
    let cards = offer.record.capacity.gpus.iter().filter(|card| !card.unhealthy && is_suitable(card, demand));
    let kind = |card: &GpuDevice| (card.model.clone(), card.memory, card.sharing, offer.on_card(&card.id));
    let cards: Vec<_> = cards.filter_map(|card| Some((kind(card), take(offer, card, gpu.amount)?))).collect();
    let chosen = |mask: u32| (0..cards.len()).filter(move |at| mask >> at & 1 == 1);
    let masks = (0..1_u32 << cards.len()).filter(|&mask| {
        u64::from(mask.count_ones()) == count
            && chosen(mask)
                .all(|at| (0..at).all(|other| mask >> other & 1 == 1 || cards[other].0 != cards[at].0))
    });
    masks.map(|mask| chosen(mask).map(|at| cards[at].1.clone()).collect()).collect()
}
