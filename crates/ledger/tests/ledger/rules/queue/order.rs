//! Priority, then the tenant's share, then the policy.

use super::*;

fn full(settings: Settings) -> (Hall, AllocationId) {
    let mut hall = Hall::with(settings, [node("a", 8)]);
    let all = hall.grant(cores(8).of("other"));
    (hall, all)
}

fn short() -> Settings {
    Settings { queue_patience: secs(1000), ..under(QueuePolicy::Short) }
}

fn held(hall: &Hall, tenant: &str) -> usize {
    hall.view().allocations().filter(|it| it.tenant == tenant).count()
}

#[test]
fn priority_comes_before_the_share_and_the_share_before_the_policy() {
    for policy in QueuePolicy::ALL {
        let (mut hall, _) = full(under(policy));
        let low = hall.queue(cores(1).lasting(1).at(-1));
        let of_busy = hall.queue(cores(1).lasting(1).of("other"));
        let of_idle = hall.queue(cores(8));
        let high = hall.queue(cores(8).of("other").at(1));
        assert_eq!(hall.order(), [high, of_idle, of_busy, low], "{policy}");
    }
}

#[test]
fn tenants_take_turns_by_their_weights() {
    for (weight, expected) in [(1000, [4, 4]), (3000, [2, 6])] {
        let (mut hall, all) = full(usual());
        hall.limit("y", Quota { weight: Some(weight), ..Quota::default() });
        ["x", "y"].iter().for_each(|tenant| (0..8).for_each(|_| _ = hall.queue(cores(1).of(tenant))));
        hall.end(all);
        assert_eq!([held(&hall, "x"), held(&hall, "y")], expected);
    }
}

#[test]
fn the_share_is_that_of_the_dominant_resource() {
    let mut hall = Hall::new([having(Memory, 4 * GIB, gpu_node(2, None))]);
    hall.grant(cards(1).of("half"));
    hall.grant(cores(1).needing(Memory, 3 * GIB).of("most"));
    hall.grant(cores(16).of("quarter"));
    let [most, half, quarter] = ["most", "half", "quarter"].map(|it| hall.queue(cores(64).of(it)));
    assert_eq!(hall.order(), [quarter, half, most]);
}

#[test]
fn past_usage_counts_and_fades() {
    for (pause, heavy_is_first) in [(0, false), (1000, true)] {
        let mut hall = Hall::with(Settings { share_half_life: secs(100), ..usual() }, [node("a", 8)]);
        hall.grant(cores(8).of("heavy").lasting(300));
        hall.wait(300 + pause);
        hall.grant(cores(1).of("light").lasting(100));
        hall.wait(100);
        hall.restart(true);
        hall.grant(cores(8));
        let [heavy, _] = ["heavy", "light"].map(|it| hall.queue(cores(1).of(it)));
        assert_eq!(hall.order()[0] == heavy, heavy_is_first);
    }
}

#[test]
fn short_favours_short_and_small_work_and_the_others_go_by_arrival() {
    for policy in QueuePolicy::ALL {
        let (mut hall, _) = full(Settings { queue_policy: policy, ..short() });
        let requests = [cores(1), cores(8).lasting(900), cores(1).lasting(900), cores(8).lasting(100)];
        let mut expected = requests.map(|it| hall.queue(it));
        if policy == QueuePolicy::Short {
            expected.reverse();
        }
        assert_eq!(hall.order(), expected, "{policy}");
    }
}

#[test]
fn short_learns_how_long_a_users_work_really_runs() {
    let mut hall = Hall::with(short(), [node("a", 1)]);
    let by = |user: &str| cores(1).lasting(900).with(|it| it.terms_mut().user = user.into());
    for (user, runs_for) in [("slow", 800), ("quick", 5)] {
        // So that both have the same share in the end, the quick one runs as long in all.
        for _ in 0..800 / runs_for {
            let Decision::Granted(run) = hall.offer(by(user), Wait::default()) else { panic!("not granted") };
            hall.wait(runs_for);
            hall.end(run.id);
        }
    }
    hall.grant(cores(1));
    let [slow, quick] = ["slow", "quick"].map(|user| hall.queue(by(user)));
    assert_eq!(hall.order(), [quick, slow]);
}

#[test]
fn short_takes_a_user_of_whom_it_knows_nothing_to_be_like_a_colleague() {
    let mut hall = Hall::with(short(), [node("a", 1)]);
    let by = |user: &str| cores(1).lasting(900).with(|it| it.terms_mut().user = user.into());
    // Neither has waited yet, so nothing is learnt of these.
    for (user, runs_for) in [("heavy", 800), ("light", 600)] {
        let run = hall.grant(by(user));
        hall.wait(runs_for);
        hall.end(run);
    }
    let Decision::Granted(brief) = hall.offer(by("heavy"), Wait::default()) else { panic!("not granted") };
    hall.wait(2);
    hall.end(brief.id);
    hall.grant(cores(1));
    let [heavy, light] = ["heavy", "light"].map(|user| hall.queue(by(user)));
    assert_eq!(hall.order(), [light, heavy]);
}

#[test]
fn short_passes_a_request_over_only_until_it_is_due() {
    let (mut hall, _) = full(short());
    let long = hall.queue(cores(8));
    for (pause, expected) in [(999, true), (1, false)] {
        hall.wait(pause);
        let brief = hall.queue(cores(1).lasting(1));
        assert_eq!(hall.order() == [brief, long], expected, "at {:?}", hall.now());
        hall.cancel(brief).unwrap();
    }
}

#[test]
fn a_new_policy_reorders_those_who_wait() {
    let (mut hall, _) = full(usual());
    let [long, brief] = [900, 9].map(|seconds| hall.queue(cores(1).lasting(seconds)));
    hall.configure(short());
    assert_eq!(hall.order(), [brief, long]);
    hall.configure(usual());
    assert_eq!(hall.order(), [long, brief]);
}

#[test]
fn a_swing_of_the_shares_does_not_give_away_what_was_kept_for_the_first() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 2)]);
        hall.grant(cores(2).of("big").lasting(1000));
        hall.wait(1000);
        let running = hall.grant(cores(1).of("ci").lasting(60));
        let [large, small] = [cores(2).of("big"), cores(1).of("ci").lasting(600)].map(|it| hall.queue(it));
        hall.end(running);
        assert_eq!([hall.start(large), hall.start(small)], [Some(1000), None], "{policy}");
    }
}

#[test]
fn brief_work_of_a_tenant_that_holds_little_passes_a_large_request_only_so_often() {
    let mut hall = Hall::new([gpu_node(1, None)]);
    hall.grant(cards(1).of("big"));
    let mut running = hall.grant(cores(40).of("ci"));
    let large = hall.queue(cores(63).of("big"));
    let mut passes = 0;
    while hall.start(large).is_none() {
        let next = hall.queue(cores(40).of("ci"));
        hall.wait(1);
        hall.end(running);
        running = hall.start(next).map_or(running, |_| hall.grant_of(next));
        passes += 1;
        assert!(passes < 40);
    }
    assert!(passes > 30);
}
