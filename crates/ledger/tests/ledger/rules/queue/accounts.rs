//! What tenants and their users have held and used, by day.

use super::*;

const DAY: u64 = 24 * HOUR;
/// An hour of one core or card.
const UNIT: u128 = 1000 * 3_600_000;

/// Each day, with the CPU-hours and GPU-hours granted on it.
fn granted(hall: &Hall, tenant: &str) -> Vec<(i64, u128, u128)> {
    let view = hall.view();
    let days = view.usage().filter(|(name, _)| *name == tenant).flat_map(|(_, days)| days);
    let in_hours = |(day, Totals { granted: Hours { cpu, gpu }, .. })| {
        assert_eq!((cpu % UNIT, gpu % UNIT), (0, 0));
        (day, cpu / UNIT, gpu / UNIT)
    };
    days.map(in_hours).collect()
}

#[test]
fn an_account_counts_what_is_held_for_as_long_as_it_is_and_nothing_for_waiting() {
    let mut hall = Hall::new([gpu_node(2, Some(4))]);
    hall.grant(fraction(500).of("x").lasting(2 * HOUR));
    hall.queue(cards(2).of("y"));
    hall.wait(5 * HOUR);
    assert_eq!([granted(&hall, "x"), granted(&hall, "y")], [[(0, 2, 1)], [(0, 3, 6)]]);
}

#[test]
fn an_account_is_exact_across_restarts_and_resizes() {
    let mut hall = Hall::new([node("a", 8)]);
    let id = hall.grant(cores(2));
    for (count, from_snapshot) in [(8, true), (1, false), (4, true)] {
        hall.wait(7);
        hall.restart(from_snapshot);
        hall.wait(HOUR - 7);
        assert!(is_granted(hall.change(id, to_cores(count))));
    }
    hall.wait(HOUR);
    hall.end(id);
    hall.wait(HOUR);
    hall.restart(false);
    assert_eq!(granted(&hall, ""), [(0, 2 + 8 + 1 + 4, 0)]);
}

#[test]
fn midnight_splits_an_allocation_between_days() {
    let mut hall = Hall::new([node("a", 2)]);
    hall.wait(23 * HOUR);
    hall.grant(cores(2).lasting(DAY + 3 * HOUR));
    hall.wait(3 * DAY);
    assert_eq!(granted(&hall, ""), [(0, 2, 0), (1, 48, 0), (2, 4, 0)]);
}

#[test]
fn an_outage_counts_for_nothing_and_what_follows_it_is_on_its_own_day() {
    let mut hall = Hall::new([node("a", 1)]);
    hall.grant(cores(1));
    hall.wait(2 * HOUR);
    hall.offset_ms += 3 * DAY_MS;
    hall.restart(true);
    hall.tick();
    hall.wait(5 * HOUR);
    assert_eq!(granted(&hall, ""), [(0, 2, 0), (3, 5, 0)]);
    hall.restart(false);
    assert_eq!(granted(&hall, ""), [(0, 2, 0), (3, 5, 0)]);
}

#[test]
fn use_and_grants_are_counted_beside_what_was_held() {
    let mut hall = Hall::new([node("a", 2)]);
    (0..2).for_each(|_| _ = hall.grant(cores(1).of("x")));
    for (tenant, from_snapshot) in [("x", true), ("x", false), ("unknown", true)] {
        hall.record_use(&tenant.into(), &Name::default(), Hours { cpu: 7, gpu: 1 });
        hall.restart(from_snapshot);
    }
    let usage: Vec<_> = hall.view().usage().flat_map(|(_, days)| days).collect();
    assert_eq!(
        usage,
        [(0, Totals { granted: Hours::default(), used: Hours { cpu: 14, gpu: 2 }, grants: 2 })]
    );
}

fn of_user(request: ResourceRequest, user: &str) -> ResourceRequest {
    request.of("lab").with(|it| it.terms_mut().user = user.into())
}

/// Each user of the only tenant, and each day, with the CPU-hours granted on it. They must sum to the tenant's.
fn by_user(hall: &Hall) -> Vec<String> {
    let (view, mut sums, mut rows) = (hall.view(), BTreeMap::<i64, Totals>::new(), Vec::new());
    for ((_, user), days) in view.usage_by_user_after(Default::default()) {
        for (day, totals) in days {
            *sums.entry(day).or_default() += totals;
            rows.push(format!("{user}, day {day}: {}", totals.granted.cpu as f64 / UNIT as f64));
        }
    }
    assert_eq!(Vec::from_iter(sums), Vec::from_iter(view.usage().flat_map(|(_, days)| days)));
    rows
}

#[test]
fn users_accounts_are_exact_across_restarts_resizes_and_an_outage() {
    for from_snapshot in [true, false] {
        let mut hall = Hall::new([node("a", 8)]);
        let id = hall.grant(of_user(cores(2), "bo"));
        hall.wait(HOUR);
        hall.restart(from_snapshot);
        assert_eq!(by_user(&hall), ["bo, day 0: 2"]);
        hall.grant(of_user(cores(1), "ada"));
        hall.grant(of_user(cores(1), "").lasting(HOUR));
        hall.wait(2 * HOUR);
        hall.offset_ms += 3 * DAY_MS;
        hall.restart(from_snapshot);
        assert!(is_granted(hall.change(id, to_cores(5))));
        hall.wait(HOUR);
        hall.restart(from_snapshot);
        assert_eq!(
            by_user(&hall),
            ["(unknown), day 0: 1", "ada, day 0: 2", "ada, day 3: 1", "bo, day 0: 6", "bo, day 3: 5"]
        );
    }
}

#[test]
fn measured_use_goes_to_its_user() {
    let mut hall = Hall::new([node("a", 2)]);
    for (user, cpu) in [("ada", 3), ("bo", 4)] {
        hall.grant(of_user(cores(1), user));
        hall.record_use(&"lab".into(), &user.into(), Hours { cpu, gpu: 0 });
    }
    hall.restart(false);
    let view = hall.view();
    let used = view
        .usage_by_user_after(Default::default())
        .flat_map(|((_, user), days)| days.map(|(_, it)| (user.as_str(), it.used.cpu)));
    assert_eq!(Vec::from_iter(used), [("ada", 3), ("bo", 4)]);
}

#[test]
fn a_day_that_the_tenant_has_dropped_is_gone_for_its_users() {
    let mut hall = Hall::new([node("a", 2)]);
    hall.grant(of_user(cores(1), "ada").lasting(HOUR));
    hall.grant(of_user(cores(1), "bo"));
    for _ in 0..KEEP_DAYS + 2 {
        hall.wait(HOUR);
        hall.offset_ms += DAY_MS - 1000 * HOUR as i64;
    }
    assert_eq!(by_user(&hall)[0], "bo, day 1: 1");
}

#[test]
fn a_standby_counts_for_users_only_after_the_events_of_format_1() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.grant(of_user(cores(1), "ada"));
    hall.wait(HOUR);
    hall.grant(of_user(cores(2), "bo"));
    hall.ledger = Ledger::new(hall.id(), usual());
    hall.ledger.follow_format_1(&hall.journal).unwrap();
    hall.resume();
    hall.cross_check();
    hall.wait(2 * HOUR);
    assert_eq!(by_user(&hall), ["(unknown), day 0: 1", "ada, day 0: 2", "bo, day 0: 4"]);
}
