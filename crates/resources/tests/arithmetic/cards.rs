//! Whole cards, shares and card memory.

use std::{collections::BTreeSet, sync::Arc};

use allotment_resources::*;
use proptest::prelude::*;

use crate::strategies::sharing;

fn node(cards: u32, clients: u16, memory: u64) -> ResourceAvailable {
    let card = |index| GpuDevice {
        id: format!("g{index}").into(),
        index,
        memory: Bytes(memory),
        sharing: Some(sharing(clients)),
        ..GpuDevice::default()
    };
    ResourceAvailable::new(Arc::new(NodeCapacity {
        gpus: (0..cards).map(card).collect(),
        ..Default::default()
    }))
}

fn asking(amount: GpuAmount) -> Demand {
    let gpu = Some(GpuRequest { amount, models: Box::default(), no_instances: false });
    Demand { gpu, ..Demand::default() }
}

fn shares_of_clients() -> impl Strategy<Value = (u64, u16)> {
    prop_oneof![1..=16u16, 1..=1000u16].prop_flat_map(|m| (1..=u64::from(m), Just(m)))
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn shares_take_their_part_rounded_down_and_a_slot_each((n, m) in shares_of_clients()) {
        let (mut node, m) = (node(1, m, 0), u64::from(m));
        let grant = node.subtract_request(&asking(GpuAmount::Shares(n)))?;
        prop_assert_eq!((grant.gpus[0].millis.0, u64::from(grant.gpus[0].slots)), (1000 * n / m, n));
        // Rounding never costs a share, and never adds one.
        prop_assert!(!node.can_fulfill(&asking(GpuAmount::Shares(m - n + 1))));
        prop_assert!(n == m || node.can_fulfill(&asking(GpuAmount::Shares(m - n))));
    }

    #[test]
    fn shares_get_their_exact_part_of_the_memory((n, m) in shares_of_clients(), each in 1..1u64 << 40) {
        let grant = node(1, m, each * u64::from(m)).minimum(&asking(GpuAmount::Shares(n))).unwrap();
        prop_assert_eq!(grant.gpus[0].memory, Bytes(each * n));
    }

    #[test]
    fn cards_come_from_one_linked_group_if_any_is_large_enough(
        groups in prop::collection::vec(0..4u8, 1..12), count in 1..5u64
    ) {
        let peers = |at: usize| (0..groups.len()).filter(|&peer| groups[peer] == groups[at]).collect::<Vec<_>>();
        let card = |at: usize| GpuDevice {
            id: format!("g{at}").into(),
            index: at as u32,
            links: peers(at).iter().map(|peer| format!("g{peer}").into()).collect(),
            ..GpuDevice::default()
        };
        let capacity = NodeCapacity { gpus: (0..groups.len()).map(card).collect(), ..Default::default() };
        let asked = asking(GpuAmount::Cards { count, min_memory: Bytes(0) });
        let gpus = ResourceAvailable::new(Arc::new(capacity)).minimum(&asked).unwrap_or_default().gpus;
        let used: BTreeSet<_> = gpus.iter().map(|gpu| groups[gpu.index as usize]).collect();
        prop_assert_eq!(used.len() == 1, (0..groups.len()).any(|at| peers(at).len() as u64 >= count));
    }

    #[test]
    fn card_memory_rounds_up_to_a_thousandth(
        (asked, memory) in (1..=limits::MAX_BYTES).prop_flat_map(|memory| (1..=memory, Just(memory)))
    ) {
        let node = node(1, 4, memory);
        let gpu = node.minimum(&asking(GpuAmount::Memory(Bytes(asked)))).unwrap().gpus[0].clone();
        prop_assert!(gpu.memory.0 >= asked && gpu.millis.0 * memory >= asked * 1000);
        prop_assert!((gpu.millis.0 - 1) * memory < asked * 1000);
        prop_assert!(!node.can_fulfill(&asking(GpuAmount::Memory(Bytes(memory + 1)))));
    }

    #[test]
    fn whole_cards_are_distinct_however_many_slots_each_has(cards in 1..9u32, count in 1..9u64, clients in 1..50u16) {
        let grant = node(cards, clients, 0).minimum(&asking(GpuAmount::Cards { count, min_memory: Bytes(0) }));
        prop_assert_eq!(grant.is_some(), count <= cards.into());
        if let Some(grant) = grant {
            prop_assert_eq!(grant.gpus.iter().map(|gpu| &gpu.id).collect::<BTreeSet<_>>().len() as u64, count);
            prop_assert_eq!(grant.gpu_millis().0, 1000 * count);
        }
    }

    #[test]
    fn an_allocation_that_names_a_card_twice_is_refused(millis in 1..1000u64) {
        let mut node = node(2, 8, 0);
        let once = node.minimum(&asking(GpuAmount::Fraction(GpuMillis(millis)))).unwrap();
        let twice = ResourceAllocated { gpus: [once.gpus[0].clone(), once.gpus[0].clone()].into(), ..once.clone() };
        prop_assert_eq!(node.subtract(&twice), Err(ArithmeticError::NotAvailable));
        node.subtract(&once)?;
        prop_assert_eq!(node.add_back(&twice), Err(ArithmeticError::NotGranted));
    }

    #[test]
    fn a_fraction_never_spans_cards(cards in 2..5u32, taken in 501..1000u64) {
        let mut node = node(cards, 8, 0);
        for _ in 0..cards {
            node.subtract_request(&asking(GpuAmount::Fraction(GpuMillis(taken))))?;
        }
        prop_assert!(node.can_fulfill(&asking(GpuAmount::Fraction(GpuMillis(1000 - taken)))));
        prop_assert!(!node.can_fulfill(&asking(GpuAmount::Fraction(GpuMillis(1001 - taken)))));
    }
}
