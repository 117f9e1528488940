//! Requests, keys, pools and rejections.

use super::*;

const UNTIMED: Renewal = Renewal::Renewed { ttl: None, walltime_left: None };

fn with_licences(count: u64, request: ResourceRequest) -> ResourceRequest {
    ResourceRequest { pools: [("licence".into(), Count(count))].into_iter().collect(), ..request }
}

#[test]
fn retry_after_restart_returns_the_same_grant() {
    let mut rig = Rig::new([node("a", 4)]);
    let first = rig.grant(keyed("k"));
    assert_eq!(rig.ask(keyed("k"), false), Ok(Decision::Repeated(first.clone(), UNTIMED)));
    rig.restart();
    assert_eq!(rig.ask(keyed("k"), false), Ok(Decision::Repeated(first, UNTIMED)));
    assert_eq!(rig.free_cores("a"), 3);
}

#[test]
fn a_key_with_another_body_is_an_error_and_another_tenant_has_its_own_keys() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(keyed("k")).id;
    let other_body = Keyed { fingerprint: 1, ..keyed("k") };
    assert_eq!(rig.ask(other_body, false), Err(Error::KeyConflict { key: "k".into(), id, fingerprint: 0 }));
    assert_ne!(rig.grant(Keyed { request: cores(1).of("lab"), ..keyed("k") }).id, id);
}

#[test]
fn a_key_is_kept_while_it_lives_and_then_among_the_newest_ended() {
    let mut rig = Rig::with(Settings { keep_keys: 2, ..Settings::default() }, [node("a", 4)]);
    let living = rig.grant(keyed("living"));
    let [_, second, _] = ["first", "second", "third"].map(|key| {
        let id = rig.grant(keyed(key)).id;
        rig.release(id).unwrap();
        id
    });
    rig.restart();
    assert_eq!(rig.ask(keyed("living"), false), Ok(Decision::Repeated(living, UNTIMED)));
    assert_eq!(
        rig.ask(keyed("second"), false),
        Err(Error::AlreadyEnded { key: "second".into(), id: second })
    );
    rig.wait(39);
    rig.restart();
    assert_eq!(rig.ask(keyed("first"), false), Err(Error::KeyUsed("first".into())));
    rig.wait(2);
    assert_eq!(rig.grant(keyed("first")).id.number, 5, "a forgotten key is a new request, with a new id");
}

fn use_key(rig: &mut Rig, tenant: &str, key: &str) -> Result<AllocationId, Error> {
    let Decision::Granted(grant) = rig.ask(Keyed { request: cores(1).of(tenant), ..keyed(key) }, false)?
    else {
        panic!("there is room")
    };
    rig.release(grant.id).map(|_| grant.id)
}

#[test]
fn one_tenants_load_pushes_out_none_of_anothers_keys() {
    let mut rig = Rig::with(Settings { keep_keys: 10, ..Settings::default() }, [node("a", 4)]);
    let id = use_key(&mut rig, "lab", "nightly").unwrap();
    for round in 0..3 {
        (0..100).for_each(|n| _ = use_key(&mut rig, "ci", &format!("{round}-{n}")).unwrap());
        rig.wait(100);
        rig.restart();
    }
    assert_eq!(use_key(&mut rig, "lab", "nightly"), Err(Error::AlreadyEnded { key: "nightly".into(), id }));
    assert!(use_key(&mut rig, "ci", "0-0").is_ok());
}

#[test]
fn where_keys_come_faster_than_they_may_be_forgotten_the_busiest_tenant_waits() {
    let settings = Settings { keep_keys: 10, max_recent_keys: 4000, ..Settings::default() };
    let mut rig = Rig::with(settings, [node("a", 4)]);
    let used = (0..).take_while(|n| use_key(&mut rig, "ci", &n.to_string()).is_ok()).count();
    assert_eq!((used, use_key(&mut rig, "ci", "new")), (3010, Err(Error::TooManyKeys)));
    assert!(use_key(&mut rig, "lab", "nightly").is_ok());
    for retry in 0..used {
        let refusal = use_key(&mut rig, "ci", &retry.to_string());
        assert!(matches!(refusal, Err(Error::KeyUsed(_) | Error::AlreadyEnded { .. })), "{refusal:?}");
    }
    rig.wait(41);
    assert_eq!(rig.records(), 1 + 10);
    assert!(use_key(&mut rig, "ci", "new").is_ok());
}

#[test]
fn neither_a_rejection_nor_a_dry_run_uses_up_a_key() {
    let mut rig = Rig::new([]);
    rig.reject(keyed("k"));
    rig.report(report(node("a", 1))).unwrap();
    let before = rig.view();
    assert!(matches!(rig.ask(keyed("k"), true), Ok(Decision::Granted(_))));
    assert_eq!(rig.view(), before);
    rig.grant(keyed("k"));
}

#[test]
fn a_repeated_release_frees_nothing_of_the_next_holder() {
    let mut rig = Rig::new([node("a", 1)]);
    let first = rig.grant(cores(1)).id;
    assert_eq!(rig.release(first), Ok(Released::Now));
    rig.restart();
    let second = rig.grant(cores(1)).id;
    assert!(second.number > first.number, "fencing tokens only grow");
    assert_eq!(rig.release(first), Ok(Released::Already));
    assert!(matches!(rig.release(AllocationId { ledger: 8, ..second }), Err(Error::UnknownAllocation(_))));
    assert_eq!(rig.free_cores("a"), 0);
}

#[test]
fn a_pool_and_a_node_are_granted_together_or_not_at_all() {
    let mut rig = Rig::new([node("a", 2)]);
    rig.set_pool(&"licence".into(), Count(2)).unwrap();
    let before = rig.view();
    assert_eq!(rig.reject(with_licences(3, cores(1))).near_miss, None);
    assert_eq!(rig.reject(with_licences(1, cores(3))).pools, []);
    assert_eq!(rig.view(), before);
    assert!(rig.grant(with_licences(2, ResourceRequest::default())).placements.is_empty());
    assert_eq!(rig.reject(with_licences(1, cores(1))).kind, RejectionKind::NotNow);
}

#[test]
fn a_pool_that_shrinks_is_paid_off_before_it_grants_again() {
    let (mut rig, one) = (Rig::new([]), with_licences(1, ResourceRequest::default()));
    rig.set_pool(&"licence".into(), Count(2)).unwrap();
    let (first, second) = (rig.grant(&one).id, rig.grant(&one).id);
    assert_eq!(rig.set_pool(&"licence".into(), Count(1)).unwrap().stock.deficit(), Count(1));
    assert!(matches!(rig.remove_pool(&"licence".into()), Err(Error::PoolInUse { granted: 2, .. })));
    rig.release(first).unwrap();
    rig.reject(&one);
    rig.release(second).unwrap();
    rig.grant(&one);
}

#[test]
fn a_cpu_range_takes_what_the_node_has_up_to_its_top() {
    let mut rig = Rig::new([node("a", 11)]);
    let range = cores(2).up_to(8);
    assert_eq!([(); 2].map(|()| rig.grant(&range).placements[0].amounts[Cpu]), [8000, 3000]);
}

#[test]
fn a_preferred_node_comes_first_and_any_other_will_do() {
    for &policy in Policy::ALL {
        let mut rig = Rig::with(Settings { policy, ..Settings::default() }, [node("a", 4), node("b", 1)]);
        let prefers_b =
            asking(Demand { preferred_nodes: ["unknown".into(), "b".into()].into(), ..Demand::one_core() });
        assert_eq!(
            [(); 2].map(|()| rig.grant(&prefers_b).placements[0].node.clone()),
            ["b", "a"],
            "{policy}"
        );
    }
}

#[test]
fn a_tie_goes_to_the_faster_node() {
    let faster = NodeCapacity { performance: Performance(1500), ..node("fast", 4) };
    assert_eq!(Rig::new([node("slow", 4), faster]).grant(cores(1)).placements[0].node, "fast");
}

#[test]
fn a_node_held_whole_stays_closed_when_it_grows() {
    let mut rig = Rig::new([node("a", 4)]);
    let whole = rig.grant(asking(Demand { exclusive: true, ..Demand::one_core() }));
    assert_eq!(whole.placements[0].amounts[Cpu], 4000);
    rig.report(report(node("a", 8))).unwrap();
    assert_eq!(rig.reject(cores(1)).kind, RejectionKind::NotNow);
}

#[test]
fn a_rejection_names_the_resource_the_need_and_the_best_on_offer() {
    let mut rig = Rig::new([node("small", 2), node("large", 8)]);
    rig.grant(cores(5));
    let rejection = rig.reject(cores(4));
    let cpu =
        ConstraintCount { constraint: Constraint::Amount(Cpu), nodes_failing: 2, need: 4000, best: 3000 };
    assert!(rejection.constraints.contains(&cpu), "{rejection:?}");
    assert!(rejection.to_string().contains("4 CPUs free (best on offer: 3)"), "{rejection}");
    assert_eq!((rejection.kind, rejection.near_miss.unwrap().node), (RejectionKind::NotNow, "large".into()));
    assert_eq!(rig.reject(cores(9)).kind, RejectionKind::Never);
}

#[test]
fn replay_refuses_a_gap_and_a_grant_that_does_not_add_up() {
    let mut rig = Rig::new([node("a", 1)]);
    rig.grant(cores(1));
    let events = rig.take_events();
    let mut replica = Ledger::new(rig.id(), Settings::default());
    assert!(matches!(replica.follow(&events[1..]), Err(ReplayError::OutOfOrder { expected: 1, found: 2 })));
    replica.follow(&events).unwrap();
    assert!(matches!(
        replica.follow(&[Event { seq: 3, ..events[1].clone() }]),
        Err(ReplayError::Arithmetic(_))
    ));
}

#[test]
fn live_grants_on_a_node_have_different_ports_however_far_apart_they_are() {
    let mut rig = Rig::new([node("a", 4)]);
    let mut ports = Vec::new();
    for number in 0..=20_000 {
        let grant = rig.grant(cores(1));
        if number % 10_000 == 0 {
            ports.push(grant.port().unwrap());
            rig.restart();
        } else {
            rig.release(grant.id).unwrap();
        }
    }
    assert_eq!(ports, [20_001, 18_000, 18_001]);
}

/// The table of keys follows only when the events are taken.
#[test]
fn a_key_answers_at_each_stage_within_one_turn() {
    let mut rig = Rig::with(Settings { keep_keys: 1, ..Settings::default() }, [node("a", 2)]);
    let [id, later] = ["first", "second"].map(|key| rig.grant(keyed(key)).id);
    rig.release(id).unwrap();
    assert_eq!(rig.ask(keyed("first"), false), Err(Error::AlreadyEnded { key: "first".into(), id }));
    rig.release(later).unwrap();
    assert_eq!(rig.ask(keyed("first"), false), Err(Error::KeyUsed("first".into())));
}

#[test]
fn a_replay_refuses_a_live_allocation_on_a_node_that_it_lacks() {
    let mut rig = Rig::new([node("a", 1)]);
    rig.grant(cores(1));
    let grant = Event { seq: 1, ..rig.take_events().pop().unwrap() };
    let mut replay = Replay::new(rig.id(), Settings::default());
    replay.apply(&DecodedBatch::decode(&encode_some_events(&[grant], usize::MAX).1).unwrap(), 1).unwrap();
    assert!(matches!(replay.finish(), Err(ReplayError::UnknownNode(name)) if name == "a"));
}

#[test]
fn two_releases_of_one_allocation_that_are_prefetched_together_end_it_once() {
    let mut rig = Rig::new([node("a", 8)]);
    // A debug build packs all but the first few.
    let id = (0..8).map(|_| rig.grant(cores(1)).id).last().unwrap();
    rig.prefetch_endings([id, id].into_iter());
    assert_eq!([id, id].map(|id| rig.release(id)), [Released::Now, Released::Already].map(Ok));
}
