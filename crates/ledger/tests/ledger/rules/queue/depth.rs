//! Queues that are longer than a pass looks.

use super::*;

/// More than a tick's pass looks at.
const MANY: usize = 1500;

/// Their clients neither attend nor collect.
fn crowd(hall: &mut Hall, request: &ResourceRequest) {
    for _ in 0..MANY {
        let decision =
            hall.request_or_wait(request, &RequestKey::default(), Wait { timeout: None, for_nodes: true });
        assert!(matches!(decision, Ok(Decision::Waiting(..))));
    }
}

#[test]
fn the_only_request_that_fits_is_found_far_back() {
    let mut hall = Hall::new([node("a", 1), node("b", 1)]);
    let [_, on_b] = ["a", "b"].map(|name| hall.grant(cores(1).on(name)));
    crowd(&mut hall, &cores(1).on("a"));
    let last = hall.queue(cores(1).on("b"));
    hall.end(on_b);
    (0..4).for_each(|_| hall.tick());
    assert_eq!(hall.start(last), Some(0));
}

#[test]
fn requests_that_are_over_their_quota_or_parked_do_not_hide_the_first() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 2)]);
        hall.set_pool(&"licence".into(), Count(9)).unwrap();
        hall.limit("lab", at_most(Resource::Pool("licence".into()), 1));
        let [_, one] = [licences(1), cores(1)].map(|it| hall.grant(it.of("lab")));
        crowd(&mut hall, &licences(1).of("lab").at(1));
        crowd(&mut hall, &cores(9).of("lab").at(1));
        let first = hall.queue(cores(2).of("lab"));
        assert_eq!(hall.behind(cores(1)), first, "{policy}");

        hall.restart(true);
        hall.wait(0);
        assert_eq!(hall.behind(cores(1)), first, "{policy}");
        hall.end(one);
        assert_eq!(hall.start(first), Some(0), "{policy}");
    }
}

#[test]
fn a_request_far_back_among_those_over_their_quota_starts_once_it_is_within_it() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 2)]);
        hall.set_pool(&"licence".into(), Count(9)).unwrap();
        let limits = [(Resource::Pool("licence".into()), 1), (Resource::Amount(Cpu), 1000)].into();
        hall.limit("lab", Quota { limits, ..Quota::default() });
        let [_, one] = [licences(1), cores(1)].map(|it| hall.grant(it.of("lab")));
        crowd(&mut hall, &licences(1).of("lab"));
        let last = hall.queue(cores(1).of("lab"));
        hall.end(one);
        (0..4).for_each(|_| hall.tick());
        assert_eq!(hall.start(last), Some(0), "{policy}");
    }
}

#[test]
fn more_can_start_than_one_pass_grants_and_no_newcomer_gets_in_between() {
    let mut hall = Hall::new([node("a", MANY as u64)]);
    let all = hall.grant(cores(MANY as u64));
    crowd(&mut hall, &cores(1));
    hall.release(all).unwrap();
    hall.reject(cores(1).lasting(1));
    hall.wait(0);
    assert_eq!(hall.starts.len(), MANY);
}
