//! Bookings at their ends, and after something has gone wrong.

use super::bookings::from;
use super::*;

impl Hall {
    /// Time passes, and a call comes before the next tick.
    fn skip_to(&mut self, second: u64) {
        self.ledger.advance(Time(second * 1000), second as i64 * 1000);
    }
}

#[test]
fn one_that_is_over_grants_nothing_before_the_tick_that_ends_it() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.booked("demo", cores(4), 0, 60);
    let (member, waiter) = (hall.grant(from("demo", cores(4))), hall.queue(from("demo", cores(4))));
    hall.skip_to(60);
    hall.end(member);
    hall.tick();
    assert!(matches!(hall.collect(waiter), Err(Error::BookingEnded { .. })));
}

#[test]
fn its_waiting_requests_do_not_pass_to_the_next_of_its_name() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.booked("demo", cores(4), 0, 60);
    hall.grant(from("demo", cores(4)));
    let waiter = hall.queue(from("demo", cores(4)));
    hall.skip_to(60);
    hall.booked("demo", cores(4).of("other"), HOUR, 60);
    assert!(matches!(hall.collect(waiter), Err(Error::BookingEnded { .. })));
}

#[test]
fn it_moves_or_warns_when_it_is_too_late_to_preempt_in_time() {
    for has_spare in [true, false] {
        let mut hall = Hall::new([node("a", 4)]);
        let late = hall.grant(cores(4).preemptible());
        hall.booked("demo", cores(4), HOUR, HOUR);
        if has_spare {
            hall.report(report(node("b", 4))).unwrap();
        }
        hall.wait(0);
        hall.step_clock(HOUR as i64);
        let expected = if has_spare {
            ("b", "", vec![])
        } else {
            ("a", "work on node a may run into its time", vec![late])
        };
        assert_eq!((&*hall.nodes_of("demo"), &*hall.warning("demo"), hall.revoked()), expected);
    }
}

#[test]
fn what_was_spared_while_it_could_go_in_time_is_not_revoked_later() {
    let mut hall = Hall::new([node("a", 4)]);
    let lease = |seconds| cores(1).preemptible().with(|it| it.terms_mut().ttl = Some(secs(seconds)));
    let (brief, _younger) = (hall.grant(lease(5)), hall.grant(lease(60)));
    hall.booked("demo", cores(3), 100, HOUR);
    hall.wait(100);
    assert_eq!((hall.revoked(), &*hall.warning("demo")), (vec![brief], ""));
    hall.grant(from("demo", cores(3)));
}

#[test]
fn a_part_of_a_card_leaves_its_users_every_slot_and_not_the_whole_card() {
    for clients in [1, 2] {
        let mut hall = Hall::new([gpu_node(1, Some(clients))]);
        hall.booked("demo", fraction(500).needing(Cpu, 4000), 0, HOUR);
        assert_eq!(hall.reject(from("demo", cards(1))).kind, Never);
        (0..clients).for_each(|_| _ = hall.grant(from("demo", fraction(250))));
    }
}

#[test]
fn work_that_already_runs_into_it_cannot_be_extended() {
    let mut hall = Hall::new([node("a", 4)]);
    let (late, beside) =
        (hall.grant(cores(3).leased().lasting(HOUR)), hall.grant(cores(1).lasting(3 * HOUR)));
    hall.booked("demo", cores(3), 2 * HOUR, 2 * HOUR);
    hall.step_clock(HOUR as i64 + 60);
    assert!(!is_granted(hall.change(late, to_last(5 * HOUR))));
    assert!(is_granted(hall.change(beside, to_last(5 * HOUR))));
}

#[test]
fn what_stands_after_it_is_cancelled_cannot_be_extended_past_a_reservation() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.booked("demo", cores(4), 0, 60);
    let member = hall.grant(from("demo", cores(4)));
    hall.unbook(&"demo".into()).unwrap();
    let waiter = hall.queue(cores(4));
    assert_eq!(rejection(hall.change(member, to_last(HOUR))).behind.map(|it| it.id), Some(waiter));
}

#[test]
fn it_does_not_move_to_more_than_its_quota_allows() {
    for (spare, expected) in [(4, "b"), (16, "a")] {
        let mut hall = Hall::new([node("a", 4)]);
        hall.booked("demo", cores(1).whole().of("lab"), HOUR, HOUR);
        // A quota that has been lowered since does not keep it from moving to as much as it had.
        hall.limit("lab", cores_at_most(2));
        hall.report(report(node("b", spare))).unwrap();
        hall.ledger.leave("a");
        hall.wait(1);
        assert_eq!((&*hall.nodes_of("demo"), hall.warning("demo").is_empty()), (expected, expected == "b"));
    }
}

#[test]
fn a_colleague_who_fills_the_quota_does_not_keep_it_from_its_owner() {
    let mut hall = Hall::new([node("a", 16)]);
    hall.limit("t", cores_at_most(4));
    hall.booked("demo", cores(4).of("t"), 60, 60);
    hall.grant(cores(4).of("t").lasting(HOUR));
    hall.wait(60);
    hall.grant(from("demo", cores(4).of("t")));
    assert!(
        hall.request(&cores(1).of("t"), &RequestKey::default(), true)
            .is_ok_and(|it| matches!(it, Decision::Rejected(_)))
    );
}
