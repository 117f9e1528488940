//! Gangs and sets of parts.

use super::*;

fn part(processes: u64, cores: u64, layout: Layout) -> Part {
    let demand = Demand::of(Amounts::default().with(Cpu, cores * 1000));
    Part { demand, processes, layout, within: None }
}

fn set(parts: impl IntoIterator<Item = Part>) -> ResourceRequest {
    let parts = Parts { parts: parts.into_iter().collect(), within: None };
    ResourceRequest { need: Need::Parts(Box::new(parts)), ..ResourceRequest::default() }
}

fn cluster(cores: impl IntoIterator<Item = u64>) -> Rig {
    Rig::new(cores.into_iter().enumerate().map(|(at, cores)| node(&format!("n{at}"), cores)))
}

fn lie(allocation: &Allocation) -> Vec<(u32, &str, u32)> {
    allocation.placements.iter().map(|placed| (placed.part, &*placed.node, placed.processes)).collect()
}

fn only(most: u64, need: u64) -> Option<SetShortfall> {
    Some(SetShortfall::Processes { part: None, need, most, within: None })
}

#[test]
fn of_two_gangs_that_each_want_the_whole_cluster_one_gets_all_and_the_other_nothing() {
    let (mut rig, gang) = (cluster([8, 4, 2]), set([part(7, 2, Layout::Pack)]));
    let first = rig.grant(&gang);
    assert_eq!(lie(&first), [(0, "n0", 4), (0, "n1", 2), (0, "n2", 1)]);
    let (before, rejection) = (rig.view(), rig.reject(&gang));
    assert_eq!((rejection.kind, rejection.set), (RejectionKind::NotNow, only(0, 7)));
    assert_eq!(rig.view(), before);
    rig.release(first.id).unwrap();
    assert_eq!(lie(&rig.grant(&gang)), lie(&first));
}

#[test]
fn the_most_that_fit_counts_a_smaller_remainder() {
    let mut rig = cluster([4, 2]);
    assert_eq!(rig.reject(set([part(7, 1, Layout::PerNode(4))])).set, only(6, 7));
    assert_eq!(lie(&rig.grant(set([part(6, 1, Layout::PerNode(4))]))), [(0, "n0", 4), (0, "n1", 2)]);
}

#[test]
fn a_gang_tries_preferred_nodes_in_order() {
    let mut gang = part(2, 1, Layout::Pack);
    gang.demand.preferred_nodes = ["n1".into(), "n0".into(), "n2".into()].into();
    assert_eq!(lie(&cluster([2, 4, 8]).grant(set([gang]))), [(0, "n1", 2)]);
}

#[test]
fn a_set_is_granted_where_taking_its_parts_in_turn_fails() {
    // Alone, both large processes would go on the first node, and leave room for only one small one.
    let granted = cluster([7, 3]).grant(set([part(2, 3, Layout::Pack), part(2, 2, Layout::Pack)]));
    assert_eq!(lie(&granted), [(0, "n0", 1), (0, "n1", 1), (1, "n0", 2)]);
}

#[test]
fn a_search_that_stops_at_its_limit_says_so_and_does_not_say_never() {
    // Each node takes one process, so there is always one too many.
    let pigeons = |holes: u64| {
        cluster((0..holes).map(|_| 3)).reject(set((0..=holes).map(|_| part(1, 2, Layout::Pack))))
    };
    let (small, large) = (pigeons(3), pigeons(12));
    assert_eq!((small.kind, small.set), (RejectionKind::Never, Some(SetShortfall::Together)));
    assert!(large.to_string().contains("stopped at its limit"), "{large}");
    assert_eq!((large.kind, large.set), (RejectionKind::NotNow, Some(SetShortfall::SearchLimit)));
}

#[test]
fn an_allocation_has_a_limit_on_placements_that_a_wish_to_spread_does_not_break() {
    let most = MAX_PLACEMENTS as u64;
    let mut rig = cluster((0..most + 100).map(|_| 1));
    let mut placements = |processes, layout| match rig.ask(set([part(processes, 1, layout)]), true)? {
        Decision::Granted(allocation) => Ok(allocation.placements.len()),
        other => panic!("not granted: {other:?}"),
    };
    assert_eq!(placements(most, Layout::Spread), Ok(MAX_PLACEMENTS));
    assert_eq!(placements(most + 1, Layout::Pack), Err(Error::TooLarge));

    rig.report(report(node("large", 64))).unwrap();
    let granted = rig.grant(set([part(most + 1, 1, Layout::Spread)]));
    assert!(granted.placements.len() <= MAX_PLACEMENTS);
}

#[test]
fn each_node_of_a_gang_gives_linked_cards() {
    let card = |index: u32| GpuDevice {
        id: format!("g{index}").into(),
        index,
        links: [format!("g{}", (index + 2) % 4).into()].into(),
        ..GpuDevice::default()
    };
    let mut rig =
        Rig::new(["a", "b"].map(|name| NodeCapacity { gpus: (0..4).map(card).collect(), ..node(name, 8) }));
    let mut gang = part(4, 1, Layout::PerNode(2));
    let amount = GpuAmount::Cards { count: 1, min_memory: Bytes(0) };
    gang.demand.gpu = Some(GpuRequest { amount, models: Box::default(), no_instances: false });
    for pair in [[0, 2], [1, 3]] {
        let granted = rig.grant(set([gang.clone()]));
        let cards = granted.placements.iter().flat_map(|placed| &placed.gpus);
        assert_eq!(cards.map(|gpu| gpu.index).collect::<Vec<_>>(), pair.repeat(2));
    }
}
