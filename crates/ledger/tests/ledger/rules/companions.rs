//! What the evaluators of custom rules hold.

use super::*;

use RejectionKind::{Never, NotNow};

const GIB: u64 = 1 << 30;

/// With 10 GiB of scratch.
fn mapping(image: &str, node: NodeCapacity) -> NodeCapacity {
    NodeCapacity { evaluator_images: [image.into()].into(), ..having(Scratch, 10 * GIB, node) }
}

fn judged(request: ResourceRequest) -> ResourceRequest {
    with_rules(request, [rule("own", BUILTIN), rule("check", "judge")])
}

fn volumes(sizes: impl IntoIterator<Item = u32>) -> ResourceRequest {
    let rules = sizes.into_iter().enumerate().map(|(at, volume_size_in_gb)| ProfilerRuleConfiguration {
        volume_size_in_gb,
        ..rule(&format!("r{at}"), "judge")
    });
    with_rules(cores(1), rules)
}

/// Those of the job, and those of its companions.
fn nodes(allocation: &Allocation) -> (Vec<&str>, Vec<&str>) {
    let job = allocation.placements.iter().map(|placed| placed.node.as_str());
    (job.collect(), allocation.companions().map(|placed| placed.node.as_str()).collect())
}

fn verdict(rejection: Rejection) -> (RejectionKind, Option<CompanionShortfall>) {
    (rejection.kind, rejection.companions)
}

#[test]
fn a_companion_counts_on_its_node_and_is_no_part_of_the_work_or_its_cost() {
    let mut rig = Rig::new([node("a", 4), mapping("judge", node("b", 1))]);
    let request = judged(cores(2)).lasting(3600);
    let Ok(Decision::Granted(dry)) = rig.ask(&request, true) else { panic!("not granted") };
    let held = rig.grant(&request);
    assert_eq!([nodes(&dry), nodes(&held)], [(vec!["a"], vec!["b"]), (vec!["a"], vec!["b"])]);
    assert_eq!(held.cost().cpu_hours, 2.0);
    rig.restart();
    assert_eq!(rig.node("b").unwrap().available.free(Cpu), 900);
    assert_eq!((rig.allocations_on("a"), rig.allocations_on("b")), (vec![held.clone()], vec![]));

    assert!(matches!(rig.remove_node(&"b".into(), false), Err(Error::NodeInUse { .. })));
    rig.wait(3700);
    assert_eq!((rig.is_live(&held), rig.free_cores("b")), (false, 1));
}

#[test]
fn the_job_goes_where_the_policy_would_put_it_alone() {
    for &policy in Policy::ALL {
        let cluster =
            [("a", 16), ("b", 3), ("c", 64)].map(|(name, cores)| mapping("judge", node(name, cores)));
        let mut rig = Rig::with(Settings { policy, ..Settings::default() }, cluster);
        for _ in 0..6 {
            let Ok(Decision::Granted(alone)) = rig.ask(cores(3), true) else { panic!("not granted") };
            assert_eq!(rig.grant(judged(cores(3))).placements, alone.placements, "{policy}");
        }
    }
}

#[test]
fn a_job_that_would_fill_the_only_evaluators_node_goes_elsewhere() {
    let exclusive = asking(Demand { exclusive: true, ..Demand::one_core() });
    for (job, on) in [(cores(4), vec!["b"]), (exclusive, vec!["b"]), (gang_of(7, cores(1)), vec!["b", "a"])] {
        let mut rig = Rig::new([mapping("judge", node("a", 4)), node("b", 4)]);
        assert_eq!(nodes(&rig.grant(judged(job))), (on, vec!["a"]));
    }
}

#[test]
fn a_cpu_range_makes_room_before_the_job_moves() {
    let mut rig = Rig::new([mapping("judge", node("a", 8)), node("b", 2)]);
    let held = rig.grant(judged(cores(2).up_to(8)));
    assert_eq!((nodes(&held), held.placements[0].amounts[Cpu]), ((vec!["a"], vec!["a"]), 7900));
}

#[test]
fn volumes_that_fit_in_only_one_way_are_granted() {
    let mut rig = Rig::new(["a", "b"].map(|name| mapping("judge", node(name, 4))));
    let held = rig.grant(volumes([3, 4, 3, 4, 3, 3]));
    assert!(held.companions().map(|placed| placed.amounts[Scratch] / GIB).eq([3, 4, 3, 4, 3, 3]));
    assert_eq!(verdict(rig.reject(volumes([1]))), (NotNow, Some(CompanionShortfall::Alone("r0".into()))));
    assert_eq!(verdict(rig.reject(volumes([6, 6, 5]))), (Never, Some(CompanionShortfall::Together)));
}

#[test]
fn a_search_that_stops_at_its_limit_says_so() {
    let nodes = (0..12).map(|at| having(Scratch, 30 * GIB, mapping("judge", node(&format!("n{at}"), 4))));
    let rejection = Rig::new(nodes).reject(volumes(16..29));
    assert_eq!(verdict(rejection), (NotNow, Some(CompanionShortfall::SearchLimit)));
}

#[test]
fn a_gang_that_needs_all_of_a_large_cluster_never_has_room_for_a_companion() {
    let mut rig = Rig::new((0..100).map(|at| mapping("judge", node(&format!("n{at}"), 1))));
    let rejection = rig.reject(judged(gang_of(100, cores(1))));
    assert_eq!(verdict(rejection), (Never, Some(CompanionShortfall::Together)));
    assert_eq!(rig.grant(judged(gang_of(99, cores(1)))).placements.len(), 99);
}

#[test]
fn a_companion_that_can_never_fit_outweighs_a_job_that_does_not_fit_now() {
    let labels = [("instance_type".into(), "small".into())].into_iter().collect();
    let mut rig = Rig::new([node("a", 4), NodeCapacity { labels, ..mapping("judge", node("b", 1)) }]);
    let on = |instance_type: &str| {
        let rule =
            ProfilerRuleConfiguration { instance_type: instance_type.into(), ..rule("check", "judge") };
        with_rules(cores(4), [rule])
    };
    rig.grant(on("small"));
    assert_eq!(verdict(rig.reject(on("small"))), (NotNow, None));
    assert_eq!(
        rig.reject(on("large")).to_string(),
        "the request cannot fit in this cluster, even when it is empty: the evaluator of rule check does not \
         fit; all 2 nodes lack its instance_type label; 1 of 2 nodes does not map its image. Nearest: b, which \
         lacks its instance_type label"
    );
}

#[test]
fn an_image_that_no_node_maps_is_refused_with_a_few_that_are() {
    let mut rig = Rig::new((0..10).map(|at| mapping(&format!("i{at}"), node(&format!("n{at}"), 1))));
    let Err(Error::Unfit { field, problem }) = rig.ask(judged(cores(1)), false) else { panic!("taken") };
    assert_eq!(field, "request.profiler_rules[1].rule_evaluator_image");
    assert!(problem.ends_with("builtin, i0, i1, i2, i3, i4, i5, i6, i7, and 2 more"), "{problem}");
}

#[test]
fn growth_into_what_its_own_companion_holds_is_never() {
    let mut rig = Rig::new([mapping("judge", node("a", 4))]);
    let id = rig.grant(judged(cores(1))).id;
    let change = with_cores(4);
    let resized = rig.resize(id, &Resize { placements: vec![change], ..Resize::default() });
    assert!(matches!(resized, Ok(Decision::Rejected(rejection)) if rejection.kind == Never));
}

#[test]
fn a_job_outlasts_the_ephemeral_node_of_its_evaluator() {
    let mut rig = Rig::new([node("a", 4)]);
    rig.report(NodeReport { ephemeral: true, ..report(mapping("judge", node("b", 1))) }).unwrap();
    let held = rig.grant(judged(cores(2)));
    rig.silent.push("b".into());
    rig.wait(3600);
    assert_eq!(rig.alerts(&held), [AlertKind::NodeLost]);
    assert!(matches!(rig.renew(held.id, None), Renewal::Renewed { .. }));
    rig.release(held.id).unwrap();
    rig.wait(60);
    assert_eq!(rig.state("b"), None);
}

#[test]
fn the_verdicts_that_may_come_count_towards_the_size_of_an_allocation() {
    let name = |at| format!("{at:0>250}");
    let mut rig = Rig::new((0..4096).map(|at| node(&name(at), 1)));
    let gang = gang_of(4096, cores(1));
    let rules = (0..20).map(|at| rule(&format!("r{at}"), BUILTIN));
    assert_eq!(rig.ask(with_rules(gang.clone(), rules), false), Err(Error::TooLarge));
    rig.grant(&gang);
}
