//! Which allocations are revoked for a waiting request, and when their resources pass on.

use super::*;

fn spot(count: u64) -> ResourceRequest {
    cores(count).preemptible()
}

#[test]
fn a_victim_is_told_and_keeps_its_resources_until_its_lease_and_notice_are_over() {
    let mut hall = Hall::with(Settings { notice: secs(10), ..usual() }, [node("a", 2)]);
    let victim = hall.grant(spot(2));
    let urgent = hall.queue(cores(2).at(1));
    assert_eq!(hall.renew(victim, None), Renewal::Revoked);
    let reason = hall.allocation(victim).unwrap().details.revoked.clone().unwrap();
    assert!(reason.contains(&urgent.to_string()), "{reason}");
    hall.wait(100);
    assert_eq!(hall.start(urgent), Some(70));
}

#[test]
fn no_victim_could_be_spared() {
    let mut hall = Hall::new([node("a", 7), node("b", 1)]);
    let [large, ..] = [spot(4), spot(2), spot(1), spot(1)].map(|it| hall.grant(it));
    let urgent = hall.queue(cores(4).at(1));
    assert_eq!(hall.revoked(), [large]);
    hall.end(large);
    assert_eq!(hall.start(urgent), Some(0));
}

#[test]
fn the_borrowed_go_first_then_the_lowest_and_the_youngest() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.limit("lab", lending(0));
    let [borrowed, old, young, high] =
        [cores(1).leased().of("lab").at(3), spot(1), spot(1), spot(1).at(1)].map(|it| hall.grant(it));
    (0..4).for_each(|_| _ = hall.queue(cores(1).at(2)));
    assert_eq!(hall.revoked(), [borrowed, young, old, high]);
}

#[test]
fn nobody_is_preempted_if_the_request_still_would_not_fit() {
    let mut hall = Hall::new([node("a", 4)]);
    let [victim, unmarked] = [spot(3), cores(1).leased().at(-9)].map(|it| hall.grant(it));
    hall.queue(cores(4).at(9));
    hall.wait(100);
    assert_eq!(hall.revoked(), []);
    hall.end(unmarked);
    assert_eq!(hall.revoked(), [victim]);
}

#[test]
fn only_a_waiting_request_of_a_higher_priority_and_within_its_quota_preempts() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.limit("lab", lending(2));
    hall.grant(spot(4));
    hall.reject(cores(1).at(9));
    hall.queue(cores(1));
    hall.queue(cores(3).leased().of("lab").at(9));
    hall.queue(cores(1).whole().leased().of("lab").at(9));
    hall.wait(5);
    assert_eq!(hall.revoked(), []);
}

#[test]
fn a_tenant_within_its_quota_takes_back_what_another_has_borrowed() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.limit("lab", lending(2));
    let [_, borrowed] = [(); 2].map(|()| hall.grant(cores(2).leased().of("lab")));
    hall.queue(cores(2).of("owner"));
    assert_eq!(hall.revoked(), [borrowed]);
}

#[test]
fn victims_are_found_for_cards_pools_and_gangs() {
    let mut hall = Hall::new([gpu_node(1, Some(4)), node("b", 64)]);
    hall.set_pool(&"licence".into(), Count(1)).unwrap();
    let held = [fraction(100), fraction(100), licences(1), cores(40).on("b"), cores(1).on("b")];
    let ids = held.map(|it| hall.grant(it.preemptible()));
    hall.queue(cards(1).at(1).with(|it| it.pools = counted("licence", 1)));
    hall.queue(gang_of(2, cores(50)).at(1));
    let mut revoked = hall.revoked();
    revoked.sort_by_key(|id| id.number);
    assert_eq!(revoked, ids[..4]);
}

#[test]
fn there_is_no_second_set_of_victims_while_the_first_leaves() {
    let mut hall = Hall::new([node("a", 4), node("b", 4)]);
    hall.grant(spot(4).on("b"));
    let victims = [1, 1].map(|count| hall.grant(spot(count).on("a")));
    let urgent = hall.queue(cores(4).at(1));
    assert_eq!(hall.behind(cores(1).lasting(30)), urgent);
    hall.wait(20);
    hall.end(victims[0]);
    hall.restart(true);
    hall.wait(20);
    hall.end(victims[1]);
    assert_eq!((hall.revoked(), hall.start(urgent)), (victims.to_vec(), Some(40)));
}

#[test]
fn several_waiters_each_keep_their_own_victims() {
    let mut hall = Hall::new([node("a", 2), node("b", 4), node("c", 4)]);
    let [_, large, small] =
        [spot(4).on("c"), spot(4).on("b"), spot(2).on("a").at(-1)].map(|it| hall.grant(it));
    let waiters = [2, 4].map(|count| hall.queue(cores(count).at(1)));
    hall.restart(false);
    hall.wait(100);
    assert_eq!((hall.revoked(), waiters.map(|id| hall.start(id))), (vec![small, large], [Some(60); 2]));
}

#[test]
fn a_request_preempts_though_one_before_it_waits_for_something_else() {
    let mut hall = Hall::new([node("a", 2), node("b", 2)]);
    hall.grant(cores(2).on("a").lasting(HOUR));
    let victim = hall.grant(spot(2));
    hall.queue(cores(2).on("a").at(1));
    let second = hall.queue(cores(1).at(1));
    hall.wait(1);
    assert_eq!(hall.revoked(), [victim]);
    hall.end(victim);
    assert_eq!(hall.start(second), Some(1));
}

#[test]
fn nobody_is_preempted_for_what_is_about_to_be_free() {
    let mut hall = Hall::with(Settings { notice: secs(10), ..usual() }, [node("a", 2)]);
    hall.grant(cores(1).lasting(100));
    hall.grant(spot(1));
    hall.wait(100);
    let urgent = hall.queue(cores(1).at(1));
    hall.wait(10);
    assert_eq!((hall.revoked(), hall.start(urgent)), (vec![], Some(110)));
}

#[test]
fn an_urgent_request_preempts_its_tenants_own_work_to_get_within_the_quota() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 64)]);
        hall.limit("lab", cores_at_most(4));
        hall.grant(spot(8).of("other"));
        let [_, _, third, fourth] = [(); 4].map(|()| hall.grant(spot(1).of("lab")));
        hall.queue(spot(1).of("lab"));
        let urgent = hall.queue(cores(2).of("lab").at(1));
        assert_eq!(hall.revoked(), [third, fourth], "{policy}");
        hall.end(fourth);
        hall.restart(true);
        hall.wait(1);
        hall.end(third);
        assert_eq!((hall.start(urgent), hall.revoked().len()), (Some(1), 2), "{policy}");
    }
}

#[test]
fn it_preempts_none_and_blocks_nobody_if_it_would_still_be_over_the_quota() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 64)]);
        hall.limit("lab", cores_at_most(4));
        let [victim, kept] = [spot(1), cores(3)].map(|it| hall.grant(it.of("lab")));
        hall.queue(cores(4).of("lab").at(1));
        hall.wait(5);
        hall.grant(cores(60).of("other"));
        assert_eq!(hall.revoked(), [], "{policy}");
        hall.end(kept);
        hall.wait(1);
        assert_eq!(hall.revoked(), [victim], "{policy}");
    }
}
