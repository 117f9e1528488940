//! Each operation, against sums that are worked out here from the capacity and the grants.

use std::collections::BTreeSet;

use allotment_resources::Amount::Cpu;
use allotment_resources::*;
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::strategies::{CARDS, RESOURCES, SELECTORS, busy_node, capacity, demand};

/// The plain amounts, each named resource, then each card's thousandths.
fn amounts(grant: &ResourceAllocated) -> Vec<i64> {
    let plain = Amount::ALL.map(|amount| grant.amounts[amount]);
    let named = RESOURCES.map(|name| grant.resources.get(name).map_or(0, |count| count.0));
    let cards = CARDS.map(|id| grant.gpus.iter().filter(|gpu| gpu.id == id).map(|gpu| gpu.millis.0).sum());
    plain.into_iter().chain(named).chain(cards).map(|amount| amount as i64).collect()
}

/// Capacity less grants, in the order of [`amounts`]. A deficit is negative.
fn balance(node: &NodeCapacity, grants: &[ResourceAllocated]) -> Vec<i64> {
    let plain = Amount::ALL.map(|amount| node.amounts[amount]);
    let named = RESOURCES.map(|name| node.resources.get(name).map_or(0, |count| count.0));
    let cards = CARDS.map(|id| if node.gpu(id).is_some() { 1000 } else { 0 });
    let totals = plain.into_iter().chain(named).chain(cards).enumerate();
    totals
        .map(|(at, total)| total as i64 - grants.iter().map(|grant| amounts(grant)[at]).sum::<i64>())
        .collect()
}

/// What the node itself says, in the same form.
fn shown(node: &ResourceAvailable) -> Vec<i64> {
    fn signed<Q: Quantity>(stock: Stock<Q>) -> i64 {
        assert!(stock.free().units() == 0 || stock.deficit().units() == 0);
        stock.free().units() as i64 - stock.deficit().units() as i64
    }
    let plain = Amount::ALL.map(|amount| signed(node.amounts[amount]));
    let named = RESOURCES.map(|name| signed(node.resource(name)));
    let cards =
        CARDS.map(|id| node.gpu().iter().find(|card| card.id == id).map_or(0, |card| signed(card.millis)));
    plain.into_iter().chain(named).chain(cards).collect()
}

/// The thousandths and the client slots that the grants hold of a card.
fn held(grants: &[ResourceAllocated], id: &str) -> (u64, u64) {
    let parts = grants.iter().flat_map(|grant| &grant.gpus).filter(|gpu| gpu.id == id);
    parts.fold((0, 0), |(millis, slots), gpu| (millis + gpu.millis.0, slots + u64::from(gpu.slots)))
}

fn card_serves(device: &GpuDevice, (millis, slots): (u64, u64), request: &GpuRequest) -> bool {
    let clients = device.sharing.map_or(0, |sharing| sharing.max_shared_clients_per_gpu.into());
    let has_room = |more_millis, more_slots| slots + more_slots <= clients && millis + more_millis <= 1000;
    !device.unhealthy
        && request.models.iter().all(|model| model.to_uppercase() == device.model)
        && match request.amount {
            GpuAmount::Cards { min_memory, .. } => slots == 0 && device.memory >= min_memory,
            GpuAmount::Fraction(part) => has_room(part.0, 1),
            GpuAmount::Shares(n) => clients > 0 && has_room(1000 * n / clients, n),
            GpuAmount::Memory(bytes) => {
                device.memory.0 > 0 && has_room((1000 * bytes.0).div_ceil(device.memory.0), 1)
            }
        }
}

fn fits(node: &NodeCapacity, grants: &[ResourceAllocated], demand: &Demand) -> bool {
    let plain = Amount::ALL.map(|amount| demand.amounts[amount]);
    let named = RESOURCES.map(|name| demand.resources.get(name).map_or(0, |count| count.0));
    let mut needs = plain.into_iter().chain(named).zip(balance(node, grants));
    let has = |key| node.labels.get(key).is_some();
    needs.all(|(need, left)| need as i64 <= left.max(0))
        && grants.iter().all(|grant| !grant.exclusive && !demand.exclusive)
        && node.performance >= demand.min_performance
        && demand.image.iter().all(|image| node.images.contains(image))
        && SELECTORS
            .iter()
            .all(|(text, means)| demand.selector != text.parse().ok() || means(has("ssd"), has("zone")))
        && demand.gpu.iter().all(|request| {
            let cards = node.gpus.iter().filter(|card| card_serves(card, held(grants, &card.id), request));
            cards.count() as u64
                >= if let GpuAmount::Cards { count, .. } = request.amount { count } else { 1 }
        })
}

#[derive(Debug, Clone)]
enum Step {
    Ask(Demand),
    AddBack(Index),
    Resize(std::sync::Arc<NodeCapacity>),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => demand().prop_map(Step::Ask),
        2 => any::<Index>().prop_map(Step::AddBack),
        1 => capacity().prop_map(Step::Resize),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn available_is_capacity_less_grants_through_any_history(first in capacity(), steps in vec(step(), 0..30)) {
        let (mut node, mut grants) = (ResourceAvailable::new(first), Vec::new());
        for step in steps {
            match step {
                Step::Ask(demand) => {
                    let (before, fit) = (node.clone(), fits(node.capacity(), &grants, &demand));
                    prop_assert_eq!(node.can_fulfill(&demand), fit);
                    match node.subtract_request(&demand) {
                        Ok(grant) => {
                            prop_assert!(fit);
                            // A grant takes nothing below zero, and deepens no deficit.
                            for (taken, left) in amounts(&grant).into_iter().zip(shown(&node)) {
                                prop_assert!(taken == 0 || left >= 0);
                            }
                            grants.push(grant);
                        }
                        Err(error) => {
                            prop_assert_eq!((fit, error, &node), (false, ArithmeticError::NotAvailable, &before));
                        }
                    }
                }
                Step::AddBack(_) if grants.is_empty() => {}
                Step::AddBack(at) => node.add_back(&grants.swap_remove(at.index(grants.len())))?,
                Step::Resize(capacity) => node.resize(capacity),
            }
            prop_assert_eq!(shown(&node), balance(node.capacity(), &grants));
            let mut restored = ResourceAvailable::new(node.capacity().clone());
            grants.iter().for_each(|grant| restored.restore(grant));
            prop_assert_eq!(&restored, &node);
        }
    }

    #[test]
    fn add_back_undoes_subtract((before, _) in busy_node(), demand in demand()) {
        for grant in [before.minimum(&demand), before.maximum(&demand)].into_iter().flatten() {
            let mut node = before.clone();
            prop_assert!(node.can_fulfill_allocated(&grant));
            node.subtract(&grant)?;
            node.add_back(&grant)?;
            prop_assert_eq!(&node, &before);
        }
    }

    #[test]
    fn minimum_and_maximum_differ_in_cpu_alone((node, grants) in busy_node(), demand in demand()) {
        let demand = Demand { exclusive: false, ..demand };
        let (least, most) = (node.minimum(&demand), node.maximum(&demand));
        prop_assert_eq!(least.is_some(), fits(node.capacity(), &grants, &demand));
        prop_assert_eq!(&most, &node.clone().subtract_request(&demand).ok());
        if let Some(least) = least {
            prop_assert_eq!(
                (least.amounts, &least.resources, least.image.as_deref()),
                (demand.amounts, &demand.resources, demand.image.as_ref())
            );
            let cpu = (demand.amounts[Cpu] + demand.more_cpu).min(balance(node.capacity(), &grants)[Cpu as usize] as u64);
            prop_assert_eq!(most, Some(ResourceAllocated { amounts: least.amounts.with(Cpu, cpu), ..least }));
        }
    }

    #[test]
    fn an_exact_amount_is_taken_only_if_all_of_it_is_free((before, grants) in busy_node(), demand in demand()) {
        let Some(wanted) = ResourceAvailable::new(before.capacity().clone()).maximum(&demand) else {
            return Ok(());
        };
        let cards_have_room = wanted.gpus.iter().all(|gpu| {
            let sharing = gpu.sharing.and(before.capacity().gpu(&gpu.id).unwrap().sharing);
            held(&grants, &gpu.id).1 + u64::from(gpu.slots) <= sharing.map_or(1, |s| s.max_shared_clients_per_gpu.into())
        });
        let free = cards_have_room
            && grants.iter().all(|grant| !grant.exclusive && !wanted.exclusive)
            && amounts(&wanted).into_iter().zip(balance(before.capacity(), &grants)).all(|(need, left)| need <= left);
        let mut node = before.clone();
        prop_assert_eq!(node.can_fulfill_allocated(&wanted), free);
        prop_assert_eq!(node.subtract(&wanted).is_ok(), free);
        prop_assert_eq!(node == before, !free);
    }

    #[test]
    fn add_backs_pay_off_a_deficit_first((mut node, mut grants) in busy_node(), smaller in capacity()) {
        node.resize(smaller.clone());
        while let Some(grant) = grants.pop() {
            let before = node.amounts;
            node.add_back(&grant)?;
            for (amount, &returned) in grant.amounts.iter() {
                let (free, deficit) = (before[amount].free(), before[amount].deficit());
                prop_assert_eq!(node.amounts[amount].deficit(), deficit.saturating_sub(returned));
                prop_assert_eq!(node.free(amount), free + returned.saturating_sub(deficit));
            }
        }
        prop_assert_eq!(node, ResourceAvailable::new(smaller));
    }

    #[test]
    fn a_second_add_back_invents_no_capacity((mut node, mut grants) in busy_node()) {
        while let Some(grant) = grants.pop() {
            node.add_back(&grant)?;
            let still_held = |at: usize| grants.iter().map(|other| amounts(other)[at]).sum::<i64>();
            if grants.is_empty() || amounts(&grant).iter().enumerate().any(|(at, &amount)| amount > still_held(at)) {
                let before = node.clone();
                prop_assert_eq!(node.add_back(&grant), Err(ArithmeticError::NotGranted));
                prop_assert_eq!(&node, &before);
            }
        }
    }

    #[test]
    fn subtract_all_leaves_nothing((before, grants) in busy_node()) {
        prop_assume!(grants.iter().all(|grant| !grant.exclusive));
        let mut node = before.clone();
        let all = node.subtract_all()?;
        prop_assert_eq!(&all, &before.all());
        prop_assert_eq!(&shown(&node)[..Amount::ALL.len() + RESOURCES.len()], [0; Amount::ALL.len() + RESOURCES.len()]);
        prop_assert_eq!(node.num_gpu(), 0);
        node.add_back(&all)?;
        prop_assert_eq!(node, before);
    }

    #[test]
    fn an_exclusive_request_takes_all_and_keeps_growth_too(first in capacity(), later in capacity(), other in demand()) {
        let mut node = ResourceAvailable::new(first);
        let all = node.all();
        let whole = Demand { exclusive: true,  ..Demand::default() };
        prop_assert_eq!(node.subtract_request(&whole)?, ResourceAllocated { exclusive: true, ..all });
        node.resize(later);
        prop_assert!(!node.can_fulfill(&other));
    }

    #[test]
    fn multiplicities_count_the_grants_that_each_card_can_still_take((node, grants) in busy_node()) {
        let expected: BTreeSet<_> = node.capacity().gpus.iter().filter_map(|card| {
            let (millis, slots) = held(&grants, &card.id);
            let clients = card.sharing.map_or(1, |sharing| sharing.max_shared_clients_per_gpu.into());
            (!card.unhealthy && millis < 1000 && slots < clients).then(|| (&card.id, clients - slots))
        }).collect();
        prop_assert_eq!(node.num_gpu(), expected.iter().map(|(_, slots)| slots).sum::<u64>());
        prop_assert_eq!(node.gpu_with_multiplicities().collect::<BTreeSet<_>>(), expected);
    }
}
