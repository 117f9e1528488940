//! A tenant's limits and defaults, and borrowing beyond them.

use super::*;

fn lab(quota: Quota) -> Hall {
    let mut hall = Hall::new([NodeCapacity {
        amounts: Amounts::from_fn(|_| 64 * GIB).with(Cpu, 64_000),
        resources: counted("fpga", 64),
        ..gpu_node(8, Some(4))
    }]);
    hall.set_pool(&"licence".into(), Count(64)).unwrap();
    hall.limit("lab", quota);
    hall
}

#[track_caller]
fn excess(rejection: Rejection) -> (RejectionKind, Excess) {
    assert!(rejection.to_string().contains("over the quota of tenant lab"), "{rejection}");
    (rejection.kind, rejection.quota.unwrap().excesses.remove(0))
}

#[test]
fn each_resource_has_its_limit_and_the_rejection_names_it() {
    let cases = [
        (Resource::Amount(Cpu), 1000, cores(1), "allows 2 CPU"),
        (Resource::Gpu, 1000, cards(1), "allows 2 GPU"),
        (Resource::Gpu, 300, fraction(300), "allows 0.6 GPU"),
        (
            Resource::Named("fpga".into()),
            2,
            cores(1).demand(|it| it.resources = counted("fpga", 2)),
            "4 fpga",
        ),
        (Resource::Pool("licence".into()), 2, licences(2), "4 of pool licence"),
        (Resource::Allocations, 1, cores(1), "allows 2 allocation"),
    ];
    let words = |amount: Amount| format!("{} of {}", amount.format(2 * GIB), amount.name());
    let others = Amount::ALL.into_iter().filter(|&amount| amount != Cpu);
    let others = others.map(|it| (Resource::Amount(it), GIB, cores(1).needing(it, GIB), words(it)));
    let cases = cases.map(|(resource, asked, request, words)| (resource, asked, request, words.to_owned()));
    for (resource, asked, request, words) in cases.into_iter().chain(others) {
        let (mut hall, request) = (lab(at_most(resource.clone(), 2 * asked)), request.of("lab"));
        let [first, _] = [(); 2].map(|()| hall.grant(request.clone()));
        hall.restart(true);
        let why = hall.reject(request.clone());
        assert!(why.to_string().contains(&words), "{why}");
        assert_eq!(
            excess(why),
            (NotNow, Excess::Amount { resource, asked, held: 2 * asked, most: 2 * asked, user: None })
        );
        let waiting = hall.queue(request.clone());
        hall.grant(request.of("other"));
        hall.end(first);
        assert_eq!(hall.start(waiting), Some(0));
    }
}

#[test]
fn what_is_larger_than_the_quota_never_fits_and_does_not_wait() {
    let mut hall = lab(cores_at_most(2));
    let judged = with_rules(cores(2), [rule("check", "judge")]);
    hall.report(report(NodeCapacity { evaluator_images: ["judge".into()].into(), ..node("b", 1) })).unwrap();
    for request in [cores(3), gang_of(3, cores(1)), cores(1).whole().on("a"), judged] {
        let decision = hall.offer(request.of("lab"), Wait { timeout: None, for_nodes: true });
        assert_eq!(excess(rejection(decision)).0, Never);
    }
}

#[test]
fn shares_of_a_card_count_as_what_they_take() {
    let mut hall = lab(at_most(Resource::Gpu, 600));
    hall.grant(gpus(GpuAmount::Shares(2)).of("lab"));
    assert_eq!(excess(hall.reject(gpus(GpuAmount::Shares(1)).of("lab"))).0, NotNow);
}

#[test]
fn a_range_of_cpus_and_a_resize_stop_at_the_quota() {
    let mut hall = lab(cores_at_most(4));
    let one = hall.grant(cores(1).of("lab"));
    let range = hall.grant(cores(1).of("lab").up_to(9));
    assert_eq!(hall.allocation(range).unwrap().placements[0].amounts[Cpu], 3000);
    assert_eq!(excess(rejection(hall.change(one, to_cores(2)))).0, NotNow);

    hall.limit("lab", cores_at_most(1));
    assert!(is_granted(hall.change(range, to_cores(2))), "it may shrink, though not by enough");
}

#[test]
fn priority_and_the_number_that_wait_have_limits() {
    let mut hall = lab(Quota { max_priority: Some(2), max_waiting: Some(1), ..cores_at_most(1) });
    assert_eq!(
        excess(hall.reject(cores(1).of("lab").at(3))),
        (Never, Excess::Priority { asked: 3, most: 2 })
    );
    hall.grant(cores(1).of("lab").at(2));
    hall.queue(cores(1).of("lab"));
    let second = rejection(hall.offer(cores(1).of("lab"), Wait::default()));
    assert_eq!(excess(second), (NotNow, Excess::Waiting { most: 1 }));
}

#[test]
fn a_walltime_has_a_default_and_a_longest_up_to_which_it_may_be_extended() {
    let longest = Quota { max_walltime: Some(secs(100)), ..Quota::default() };
    let mut hall = lab(Quota { default_walltime: Some(secs(10)), ..longest.clone() });
    hall.limit("other", longest);
    let [id, other] = ["lab", "other"].map(|tenant| hall.grant(cores(1).of(tenant)));
    assert_eq!(
        [id, other].map(|id| hall.allocation(id).unwrap().walltime),
        [Some(secs(10)), Some(secs(100))]
    );
    let too_long = (Never, Excess::Walltime { asked: secs(101), most: secs(100) });
    assert_eq!(excess(hall.reject(cores(1).of("lab").lasting(101))), too_long);
    assert_eq!(excess(rejection(hall.change(id, to_last(101)))), too_long);
    assert!(is_granted(hall.change(id, to_last(100))));
    hall.restart(false);
    hall.wait(99);
    assert!(hall.allocation(id).is_some());
}

#[test]
fn a_gpu_brings_default_cpus_and_memory_unless_the_request_states_its_own() {
    let (cpu_per_gpu, memory_per_gpu) = (Some(Millicores(4000)), Some(Bytes(8 * GIB)));
    let mut hall = lab(Quota { cpu_per_gpu, memory_per_gpu, ..Quota::default() });
    let silent = |request: ResourceRequest| request.with(|it| it.omits_cpu = 1);
    let cases = [
        (silent(cards(2)), (8000, 16 * GIB)),
        (silent(fraction(250)), (1000, 2 * GIB)),
        (silent(gang_of(2, cards(1))), (8000, 16 * GIB)),
        (cards(1).needing(Memory, GIB), (1000, GIB)),
        (silent(cores(1)), (1000, 0)),
    ];
    for (request, expected) in cases {
        let id = hall.grant(request.of("lab"));
        let placement = &hall.allocation(id).unwrap().placements[0];
        assert_eq!((placement.amounts[Cpu], placement.amounts[Memory]), expected);
    }
}

#[test]
fn a_change_at_run_time_reaches_those_who_wait_and_ends_no_allocation() {
    let mut hall = lab(cores_at_most(1));
    hall.grant(cores(1).of("lab"));
    let waiting: Vec<_> = (0..20).map(|_| hall.queue(cores(1).of("lab"))).collect();
    hall.limit("lab", cores_at_most(20));
    assert_eq!(hall.order(), waiting[19..]);
    hall.limit("lab", Quota { max_priority: Some(-1), ..Quota::default() });
    assert_eq!((hall.order(), hall.view().allocations().count()), (waiting[19..].to_vec(), 20));
    hall.limit("lab", Quota::default());
    assert_eq!((hall.order(), hall.quota("lab")), (vec![], None));
}

#[test]
fn every_tenants_quota_fills_in_what_its_own_leaves_unset() {
    let mut hall = lab(cores_at_most(4));
    hall.limit(EVERY_TENANT, Quota { max_priority: Some(0), ..cores_at_most(1) });
    hall.restart(true);
    hall.grant(cores(4).of("lab"));
    assert!(matches!(excess(hall.reject(cores(1).of("lab").at(1))).1, Excess::Priority { .. }));
    ["x", "y"].iter().for_each(|tenant| _ = hall.grant(cores(1).of(tenant)));
    assert!(hall.reject(cores(1).of("x")).quota.is_some());
}

#[test]
fn what_is_left_of_a_quota_is_kept_for_an_earlier_request_from_requests_and_growth() {
    let mut hall = lab(cores_at_most(4));
    let one = hall.grant(cores(1).of("lab"));
    let by = hall.queue(cores(4).of("lab"));
    let kept = (NotNow, Excess::Kept { resource: Resource::Amount(Cpu), by });
    assert_eq!(excess(hall.reject(cores(1).of("lab"))), kept);
    assert_eq!(excess(rejection(hall.change(one, to_cores(2)))), kept);
    hall.grant(licences(1).of("lab"));
    hall.grant(cores(1).of("lab").at(1));
}

#[test]
fn backfill_cannot_take_the_quota_that_the_first_in_line_needs() {
    let mut hall = Hall::new([node("a", 4), node("b", 4)]);
    hall.limit("lab", cores_at_most(5));
    hall.grant(cores(4).on("a").lasting(100));
    let by = hall.queue(cores(4).on("a").of("lab"));
    assert_eq!(
        excess(hall.reject(cores(2).of("lab"))).1,
        Excess::Kept { resource: Resource::Amount(Cpu), by }
    );
    hall.grant(cores(1).of("lab").up_to(4));
    hall.wait(100);
    assert_eq!(hall.start(by), Some(100));
}

#[test]
fn borrowing_needs_the_quotas_leave_and_a_lease() {
    let mut hall = lab(cores_at_most(1));
    assert_eq!(hall.reject(cores(2).of("lab").leased()).kind, Never);
    hall.limit("lab", lending(1));
    let why = hall.reject(cores(2).of("lab"));
    assert!(why.to_string().contains("With a lease, it could borrow"), "{why}");
    let ids = [2, 1, 1].map(|count| hall.grant(cores(count).of("lab").leased()));
    assert_eq!(ids.map(|id| hall.allocation(id).unwrap().details.borrowed), [true, false, true]);
    let lab = &hall.view().tenants()[0];
    assert_eq!([&lab.held, &lab.borrowed].map(|it| it.get(&Resource::Amount(Cpu))), [4000, 3000]);
}

#[test]
fn tenants_are_listed_by_name_while_they_have_a_quota_or_an_account() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.grant(cores(1).of("d"));
    ["c", "b", "a", "d"].into_iter().for_each(|tenant| hall.limit(tenant, cores_at_most(1)));
    hall.grant(cores(1).of("a"));
    for tenant in ["a", "c"] {
        hall.limit(tenant, Quota::default());
    }
    let view = hall.view();
    let after = |name: &str| view.tenants_after(name.into()).map(|it| it.tenant).collect::<Vec<_>>();
    assert_eq!(after(""), ["a", "b", "d"]);
    assert_eq!(after("a"), ["b", "d"]);
    assert_eq!(view.usage_after("a".into()).map(|(tenant, _)| &**tenant).collect::<Vec<_>>(), ["d"]);
}

#[test]
fn only_what_nobody_waits_for_is_borrowed_whatever_the_priority() {
    let mut hall = Hall::new([node("a", 2)]);
    hall.limit("lab", lending(0));
    let one = hall.grant(cores(1));
    let owner = hall.queue(cores(2).at(-9));
    let borrower = hall.queue(cores(1).of("lab").leased().at(9));
    hall.end(one);
    assert_eq!(hall.order(), [borrower]);
    hall.end(hall.grant_of(owner));
    assert!(hall.granted_to(borrower).unwrap().details.borrowed);
}

#[test]
fn a_request_that_waited_gets_the_longest_walltime_that_was_set_meanwhile() {
    let mut hall = Hall::new([node("a", 1)]);
    let holder = hall.grant(cores(1));
    let id = hall.queue(cores(1).of("lab"));
    hall.limit("lab", Quota { max_walltime: Some(secs(60)), ..Quota::default() });
    hall.end(holder);
    assert_eq!(hall.granted_to(id).unwrap().walltime, Some(secs(60)));
}

#[test]
fn a_whole_node_that_is_beyond_the_quota_is_never_granted_even_while_it_is_busy() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.limit("lab", cores_at_most(4));
    hall.grant(cores(1));
    assert_eq!(excess(hall.reject(cores(1).whole().of("lab"))).0, Never);
    hall.limit("lab", cores_at_most(8));
    assert_eq!(hall.reject(cores(1).whole().of("lab")).kind, NotNow);
}
