//! How a request enters the queue, stays in it and leaves it.

use super::*;

const FOR_NODES: Wait = Wait { timeout: None, for_nodes: true };

/// With the allocation that fills it.
fn full() -> (Hall, AllocationId) {
    let mut hall = Hall::new([node("a", 2)]);
    let all = hall.grant(cores(2));
    (hall, all)
}

#[test]
fn a_waiting_request_holds_nothing_and_gets_all_of_it_at_once() {
    let mut hall = Hall::new([node("a", 4), node("b", 4)]);
    hall.set_pool(&"licence".into(), Count(1)).unwrap();
    let busy = hall.grant(cores(1));
    let before = hall.view();
    let gang = hall.queue(gang_of(2, cores(4)).with(|it| it.pools = counted("licence", 1)));
    hall.reject(cores(4));
    assert!(hall.view().nodes().eq(before.nodes()) && hall.view().pools().eq(before.pools()));

    hall.end(busy);
    let allocation = hall.granted_to(gang).unwrap();
    assert_eq!((allocation.placements.len(), &allocation.details.pools), (2, &counted("licence", 1)));
}

#[test]
fn a_request_that_fits_does_not_wait() {
    let mut hall = Hall::new([node("a", 1)]);
    assert!(is_granted(hall.offer(cores(1), Wait::default())));
    assert_eq!(hall.order(), []);
}

#[test]
fn places_outlast_a_restart_under_each_policy() {
    for (policy, from_snapshot) in QueuePolicy::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut hall = Hall::with(Settings { queue_patience: secs(100), ..under(policy) }, [node("a", 2)]);
        let all = hall.grant(cores(2).of("busy"));
        let old = hall.queue(cores(2).lasting(9000));
        hall.wait(250);
        hall.queue(cores(1).lasting(500));
        hall.queue(cores(1).lasting(5).of("busy"));
        hall.queue(cores(1).lasting(50));
        hall.queue(cores(1).at(-1));
        let order = hall.order();
        assert_eq!(order[0], old);

        hall.restart(from_snapshot);
        assert_eq!(hall.order(), order, "{policy}");
        hall.end(all);
        assert_eq!(hall.start(old), Some(250), "{policy}");
    }
}

#[test]
fn a_retry_finds_the_same_place_and_later_the_same_grant() {
    let (mut hall, all) = full();
    let request = keyed("once");
    let id = hall.queue(request.clone());
    hall.restart(true);
    assert_eq!(hall.queue(request.clone()), id);
    let other = Keyed { fingerprint: 9, ..request.clone() };
    assert_eq!(
        hall.request(&other, &other.request_key(), false),
        Err(Error::KeyWaits { key: "once".into(), id, fingerprint: 0 })
    );

    hall.end(all);
    let Decision::Repeated(allocation, _) = hall.offer(request, Wait::default()) else { panic!("no repeat") };
    assert_eq!((allocation.id, hall.view().allocations().count()), (hall.grant_of(id), 1));
}

#[test]
fn a_cancelled_request_leaves_and_takes_its_reservation_along() {
    let mut hall = Hall::new([node("a", 2)]);
    hall.grant(cores(1));
    let [large, small] = [2, 1].map(|count| hall.queue(cores(count)));
    assert_eq!([hall.cancel(large), hall.cancel(large)], [Ok(Cancelled::Now), Ok(Cancelled::Already)]);
    assert_eq!(hall.collect(large), Err(Error::Cancelled(large)));
    hall.turn();
    assert_eq!(hall.start(small), Some(0));
}

#[test]
fn a_timeout_ends_the_wait_with_a_reason_and_a_restart_does_not_lengthen_it() {
    let (mut hall, _) = full();
    let id = hall.queue_on(cores(1), Wait { timeout: Some(secs(100)), for_nodes: false });
    hall.wait(99);
    hall.restart(true);
    assert_eq!(hall.order(), [id]);
    hall.wait(1);
    let why = rejection(hall.collect(id).unwrap());
    assert_eq!((why.kind, why.waited), (NotNow, Some(secs(100))));
    assert!(why.to_string().contains("less than 1 CPU free"), "{why}");
}

#[test]
fn a_request_stays_while_its_client_calls_and_leaves_once_it_is_gone() {
    let (mut hall, _) = full();
    let id = hall.queue(cores(1));
    hall.leave(id);
    for _ in 0..3 {
        hall.wait(14);
        assert!(matches!(hall.collect(id), Ok(Decision::Waiting(..))));
    }
    hall.wait(15);
    assert_eq!(hall.collect(id), Err(Error::Abandoned(id)));
}

#[test]
fn a_pause_of_the_broker_costs_no_place_and_no_uncollected_grant() {
    let (mut hall, all) = full();
    let [first, second] = [2, 2].map(|count| hall.queue(cores(count)));
    hall.attended.clear();
    hall.end(all);
    hall.advance(Time(600_000), 600_000);
    hall.resume();
    hall.wait(14);
    assert_eq!((hall.granted_to(first).is_some(), hall.order()), (true, vec![second]));
    hall.wait(1);
    assert_eq!((hall.view().allocations().count(), hall.order()), (0, vec![]));
}

#[test]
fn a_grant_that_races_with_a_cancellation_is_released() {
    for restarts in [false, true] {
        let (mut hall, all) = full();
        let [first, second] = [2, 2].map(|count| hall.queue(cores(count)));
        hall.leave(first);
        hall.end(all);
        assert!(hall.granted_to(first).unwrap().is_uncollected());
        if restarts {
            hall.restart(true);
        }
        assert_eq!(hall.cancel(first), Ok(Cancelled::Now));
        hall.turn();
        assert_eq!(hall.collect(first), Err(Error::Cancelled(first)));
        assert_eq!(hall.cancel(second), Ok(Cancelled::TooLate(hall.grant_of(second))));
    }
}

#[test]
fn a_lease_runs_from_the_collection() {
    let (mut hall, all) = full();
    let id = hall.queue(leased(5));
    hall.leave(id);
    hall.end(all);
    hall.wait(14);
    assert!(matches!(hall.collect(id), Ok(Decision::Repeated(_, Renewal::Renewed { .. }))));
    for (now, is_live) in [(18_999, true), (19_000, false)] {
        hall.advance(Time(now), now as i64);
        hall.tick();
        assert_eq!(hall.granted_to(id).is_some(), is_live);
    }
}

#[test]
fn what_can_never_fit_is_rejected_unless_it_waits_for_nodes_and_blocks_nobody() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 2)]);
        assert_eq!(rejection(hall.offer(cores(8), Wait::default())).kind, Never);
        let large = [cores(8), gang_of(4, cores(2)), licences(1)].map(|it| hall.queue_on(it, FOR_NODES));
        hall.grant(cores(2));

        hall.report(report(node("b", 16))).unwrap();
        hall.set_pool(&"licence".into(), Count(1)).unwrap();
        hall.turn();
        assert_eq!(large.map(|id| hall.start(id)), [Some(0); 3], "{policy}");
    }
}

#[test]
fn a_request_for_a_drained_node_blocks_nobody_and_has_its_place_again_afterwards() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 2), node("b", 2)]);
        hall.grant(cores(1).on("a"));
        let gang = hall.queue(gang_of(2, cores(2)));
        hall.drain(&"a".into(), &"repair".into()).unwrap();
        hall.grant(cores(1));
        hall.undrain(&"a".into()).unwrap();
        assert_eq!(hall.behind(cores(1)), gang, "{policy}");
    }
}

#[test]
fn a_request_whose_cards_intruders_have_blocks_nobody() {
    for policy in QueuePolicy::ALL {
        let mut intruded = gpu_node(1, None);
        intruded.gpus[0].intruders = [Intruder::default()].into();
        let mut hall = Hall::with(under(policy), [intruded]);
        let id = hall.queue(cards(1));
        hall.grant(cores(1));
        hall.report(report(gpu_node(1, None))).unwrap();
        hall.turn();
        assert_eq!(hall.start(id), Some(0), "{policy}");
    }
}

#[test]
fn the_queue_has_a_limit() {
    let mut hall = Hall::with(Settings { max_waiting: 1, ..usual() }, [node("a", 1)]);
    hall.grant(cores(1));
    hall.queue(cores(1));
    assert_eq!(
        hall.request_or_wait(&cores(1), &RequestKey::default(), Wait::default()),
        Err(Error::TooManyWaiting(1))
    );
}
