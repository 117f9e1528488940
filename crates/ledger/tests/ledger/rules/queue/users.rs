//! Within a tenant, users take turns, and each may have limits.

use super::*;

fn by(user: &str, request: ResourceRequest) -> ResourceRequest {
    request.with(|it| it.terms_mut().user = user.into())
}

/// Ends the one live allocation after each `length`, and gives the users of the next so many.
fn turns(hall: &mut Hall, length: u64, count: usize) -> Vec<Name> {
    let live = |hall: &Hall| hall.view().allocations().next().unwrap();
    let turn = |_| {
        hall.wait(length);
        hall.end(live(hall).id);
        live(hall).user.clone()
    };
    (0..count).map(turn).collect()
}

/// One core to share: that of the node, or of the tenant's quota.
fn halls() -> impl Iterator<Item = (Hall, String)> {
    QueuePolicy::ALL.into_iter().flat_map(|policy| {
        [1, 64].map(|cpus| {
            let mut hall =
                Hall::with(Settings { wait_grace: secs(HOUR), ..under(policy) }, [node("a", cpus)]);
            if cpus > 1 {
                hall.limit("", cores_at_most(1));
            }
            (hall, format!("{policy} on {cpus}"))
        })
    })
}

#[test]
fn a_newcomer_has_one_of_the_next_two_turns_however_long_a_colleagues_requests_have_waited() {
    for (request, before) in [(cores(1), 0), (cores(1), 12), (cores(1).lasting(HOUR), 12)] {
        for (mut hall, case) in halls() {
            (0..25).for_each(|_| _ = hall.offer(by("ada", request.clone()), Wait::default()));
            turns(&mut hall, 10, before);
            hall.queue(by("bob", request.clone()));
            assert!(turns(&mut hall, 10, 2).contains(&"bob".into()), "{case}, after {before}");
        }
    }
}

#[test]
fn two_users_who_flood_the_queue_take_turns() {
    for (mut hall, case) in halls() {
        for user in ["ada", "bob"] {
            (0..20).for_each(|_| _ = hall.offer(by(user, cores(1)), Wait::default()));
        }
        let of_bob = turns(&mut hall, 10, 20).iter().filter(|user| *user == "bob").count();
        assert!((9..=11).contains(&of_bob), "{case}: {of_bob}");
    }
}

#[test]
fn users_share_what_comes_free_at_once() {
    let mut hall = Hall::new([node("a", 8)]);
    let all = hall.grant(cores(8));
    for user in ["ada", "bob"] {
        (0..8).for_each(|_| _ = hall.queue(by(user, cores(1))));
    }
    hall.end(all);
    assert_eq!(hall.view().allocations().filter(|it| it.user == "bob").count(), 4);
}

fn two_each() -> Hall {
    let mut hall = Hall::new([node("a", 8)]);
    hall.limit("", Quota { user_limits: cores_at_most(2).limits, ..Quota::default() });
    hall
}

#[test]
fn a_user_at_the_limit_waits_and_colleagues_pass() {
    let mut hall = two_each();
    let held = hall.grant(by("ada", cores(2)));
    let why = hall.reject(by("ada", cores(1)));
    assert!(why.kind == NotNow && why.to_string().contains("ada"), "{why}");
    assert_eq!(hall.reject(by("bob", cores(3))).kind, Never);
    assert!(rejection(hall.change(held, to_cores(3))).quota.is_some());
    let waiting: Vec<_> = (0..20).map(|_| hall.queue(by("ada", cores(2)))).collect();
    let range = hall.grant(by("bob", cores(1).up_to(8)));
    assert_eq!(hall.allocation(range).unwrap().placements[0].amounts[Cpu], 2000);
    hall.end(held);
    assert_eq!([hall.start(waiting[0]), hall.start(waiting[1])], [Some(0), None]);
}

#[test]
fn what_is_left_of_a_users_limit_is_kept_for_that_users_earlier_request() {
    let mut hall = two_each();
    hall.grant(by("ada", cores(1)));
    hall.queue(by("ada", cores(2)));
    assert!(hall.reject(by("ada", cores(1))).quota.is_some());
    hall.grant(by("bob", cores(1)));
}

#[test]
fn an_urgent_request_preempts_its_own_users_work_to_get_within_the_limit() {
    let mut hall = two_each();
    let [own, _] = ["ada", "bob"].map(|user| hall.grant(by(user, cores(2).preemptible())));
    hall.queue(by("ada", cores(1).at(1)));
    assert_eq!(hall.revoked(), [own]);
}
