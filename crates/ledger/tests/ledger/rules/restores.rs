//! A ledger that starts over from a backup.

use super::*;

/// About where a clock puts it.
const FLOOR: u64 = 1_800_000_000_000_000;

fn start_over(rig: &mut Rig, id: u64, floor: u64) {
    rig.start_over(id << 40, floor);
    rig.restart();
    rig.undrain(&"a".into()).unwrap();
}

#[test]
fn ids_of_every_earlier_ledger_stay_known_and_skipped_ones_never_were() {
    let mut rig = Rig::new([node("a", 8)]);
    let (mut live, mut ended) = (Vec::new(), Vec::new());
    for round in 1..=3 {
        live.push(rig.grant(keyed(&format!("live {round}"))).id);
        ended.push(rig.grant(keyed(&format!("ended {round}"))).id);
        rig.release(*ended.last().unwrap()).unwrap();
        start_over(&mut rig, 10 + round, round * FLOOR);
    }
    assert_eq!(live.iter().map(|id| id.number).collect::<Vec<_>>(), [1, FLOOR + 1, 2 * FLOOR + 1]);
    assert!(rig.view().allocations().map(|allocation| allocation.id).eq(live.iter().copied()));
    rig.cross_check();

    for (round, (live, id)) in (1..).zip(live.into_iter().zip(ended)) {
        let key = format!("ended {round}");
        assert_eq!(rig.ask(keyed(&key), false), Err(Error::AlreadyEnded { key: key.into(), id }));
        let retry = rig.ask(keyed(&format!("live {round}")), false);
        assert!(matches!(retry, Ok(Decision::Repeated(again, _)) if again.id == live));
        assert_eq!(
            [live, live, id].map(|id| rig.release(id)),
            [Released::Now, Released::Already, Released::Already].map(Ok)
        );
        let skipped = AllocationId { number: id.number + 1, ..id };
        for unknown in [skipped, AllocationId { ledger: 13, ..skipped }, AllocationId { ledger: 13, ..id }] {
            assert!(matches!(rig.release(unknown), Err(Error::UnknownAllocation(_))), "{unknown}");
        }
    }
}

#[test]
fn the_drains_of_a_restore_replay_from_its_start_and_spare_an_operators() {
    let mut rig = Rig::new([node("a", 1), node("b", 1)]);
    rig.drain(&"b".into(), &"repair".into()).unwrap();
    rig.take_events();
    let mut replica = restored(rig.start_over(9, FLOOR), &Settings::default());
    let [drain] = &rig.take_events()[..] else { panic!("not one event") };
    replica.follow(std::slice::from_ref(drain)).unwrap();
    assert_eq!((drain.seq, drain.actor.as_str(), replica.view()), (FLOOR + 1, "restore", rig.view()));
    let reasons = ["a", "b"].map(|name| replica.node(name).unwrap().record.drained.clone().unwrap());
    assert_eq!(reasons, [RESTORED, "repair"]);
}

#[test]
fn a_node_that_the_backup_lacks_starts_drained_until_it_would_have_been_lost() {
    let mut rig = Rig::new([node("a", 1)]);
    rig.wait(1000);
    start_over(&mut rig, 9, FLOOR);
    let mut joins_drained = |after, name| {
        rig.wait(after);
        rig.report(report(node(name, 1))).unwrap();
        rig.node(name).unwrap().record.drained.is_some()
    };
    assert_eq!([joins_drained(119, "b"), joins_drained(1, "c")], [true, false]);
}

/// The table of keys has only the low bits of a number.
#[test]
fn keys_find_their_own_allocations_among_numbers_that_end_in_the_same_bits() {
    let mut rig = Rig::new([node("a", 8)]);
    let mut live = Vec::new();
    for round in 1..=6 {
        live.push(rig.grant(keyed(&format!("key {round}"))).id);
        start_over(&mut rig, 10 + round, round << 56);
    }
    for (round, id) in (1..).zip(live) {
        let retry = rig.ask(keyed(&format!("key {round}")), false);
        assert!(matches!(retry, Ok(Decision::Repeated(again, _)) if again.id == id), "{id}");
    }
}
