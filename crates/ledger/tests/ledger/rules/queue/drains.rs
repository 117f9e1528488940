//! Scheduled drains.

use super::*;

impl Hall {
    fn drain_at(&mut self, node: &str, from: u64, seconds: Option<u64>) -> Name {
        let drain =
            self.schedule_drain(&node.into(), &"disks".into(), Some(from as i64 * 1000), seconds.map(secs));
        self.turn();
        drain.unwrap().name.clone()
    }

    fn is_drained(&self, node: &str) -> bool {
        self.node(node).unwrap().record.drained.is_some()
    }
}

#[test]
fn a_node_gets_only_what_ends_before_its_drain_and_comes_back_after_it() {
    let mut hall = Hall::new([node("a", 4), node("b", 1)]);
    let drain = hall.drain_at("a", HOUR, Some(HOUR));
    assert_eq!(drain, "drain:a:1970-01-01T01:00:00Z");
    assert_eq!(hall.node_for(cores(1)), "b");
    assert_eq!(hall.kept_for(cores(1)), (drain.to_string(), Some(HOUR - 1)));
    assert_eq!(hall.earliest(cores(2), HOUR - 60, 120), Some(2 * HOUR));
    hall.grant(cores(2).lasting(HOUR - 1));
    let waiter = hall.queue(cores(4));
    hall.wait(HOUR);
    assert!(hall.is_drained("a") && hall.node("a").unwrap().allocations == 0);
    hall.restart(true);
    hall.wait(HOUR);
    assert_eq!((hall.is_drained("a"), hall.start(waiter)), (false, Some(2 * HOUR)));
}

#[test]
fn it_warns_of_work_that_would_outlast_it_and_ends_only_what_is_preemptible() {
    let mut hall = Hall::new([node("a", 4)]);
    let (firm, preemptible) = (hall.grant(cores(1)), hall.grant(cores(1).preemptible()));
    let drain = hall.drain_at("a", 100, None);
    assert_eq!(hall.warning(&drain), "work on node a may run into its time");
    hall.wait(30);
    assert_eq!(hall.revoked(), []);
    hall.wait(70);
    assert_eq!(hall.revoked(), [preemptible]);
    // Without an end, it is now a drain like any other.
    assert!(hall.is_drained("a") && hall.booking(&drain).is_none() && hall.allocation(firm).is_some());
}

#[test]
fn the_bookings_of_its_node_move_or_warn() {
    let mut hall = Hall::new([node("a", 4), node("b", 2)]);
    hall.booked("small", cores(2).demand(|it| it.preferred_nodes = ["a".into()].into()), HOUR, HOUR);
    hall.booked("large", cores(4), 2 * HOUR, HOUR);
    hall.booked("later", cores(4), 3 * HOUR, HOUR);
    assert_eq!(hall.nodes_of("small"), "a");
    let drain = hall.drain_at("a", 60, Some(3 * HOUR - 60));
    hall.wait(120);
    assert_eq!((hall.nodes_of("small"), hall.warning("later")), ("b".into(), String::new()));
    assert!(hall.warning("large").starts_with("node a is to be drained"));
    hall.unbook(&drain).unwrap();
    hall.wait(1);
    assert_eq!((hall.is_drained("a"), hall.warning("large")), (false, String::new()));
}

#[test]
fn its_end_undoes_no_other_drain_and_an_undrain_ends_only_those_that_have_started() {
    let mut hall = Hall::new(["a", "b", "c"].map(|it| node(it, 4)));
    ["a", "b", "c"].into_iter().for_each(|node| _ = hall.drain_at(node, 10, Some(10)));
    hall.drain_at("b", 15, Some(10));
    let later = hall.drain_at("c", 100, Some(10));
    hall.wait(12);
    hall.drain(&"a".into(), &Name::default()).unwrap();
    hall.undrain(&"c".into()).unwrap();
    assert_eq!(hall.node_for(cores(1).lasting(5)), "c");
    hall.wait(10);
    assert_eq!(["a", "b", "c"].map(|it| hall.is_drained(it)), [true, true, false]);
    hall.wait(10);
    assert_eq!(["a", "b"].map(|it| hall.is_drained(it)), [true, false]);
    assert!(hall.booking(&later).is_some());
}
