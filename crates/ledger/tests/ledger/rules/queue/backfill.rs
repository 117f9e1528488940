//! Reservations, and what may go ahead of them.

use super::*;

/// `unit(n)` asks for n quarters of something. Two are held for 100 s, and the first in line needs three.
#[track_caller]
fn is_reserved(nodes: &[NodeCapacity], unit: impl Fn(u64) -> ResourceRequest) {
    for policy in [QueuePolicy::Easy, QueuePolicy::Short] {
        let mut hall = Hall::with(under(policy), nodes.to_vec());
        hall.set_pool(&"licence".into(), Count(4)).unwrap();
        hall.grant(unit(2).lasting(100));
        let first = hall.queue(unit(3).lasting(10));
        assert_eq!(hall.behind(unit(2)), first);
        assert_eq!(hall.behind(unit(2).lasting(101)), first);
        let brief = hall.grant(unit(2).lasting(100));
        hall.end(brief);
        hall.grant(unit(1));
        assert_eq!(hall.behind(unit(1)), first);
        let later = hall.queue(unit(1).lasting(500));
        hall.wait(200);
        assert_eq!([hall.start(first), hall.start(later)], [Some(100), Some(110)]);
    }
}

fn roomy(name: &str) -> NodeCapacity {
    NodeCapacity { resources: counted("fpga", 4), ..having_each(4, node(name, 64)) }
}

#[test]
fn a_reservation_keeps_every_amount() {
    is_reserved(&[node("a", 4)], cores);
    for amount in Amount::ALL.into_iter().filter(|&amount| amount != Cpu) {
        is_reserved(&[roomy("a")], |n| cores(1).needing(amount, n * GIB));
    }
}

#[test]
fn a_reservation_keeps_whole_cards_parts_of_one_and_its_slots() {
    is_reserved(&[gpu_node(4, None)], cards);
    is_reserved(&[gpu_node(1, Some(8))], |n| fraction(n * 250));
    is_reserved(&[gpu_node(1, Some(4))], |n| gpus(GpuAmount::Shares(n)));
}

#[test]
fn a_reservation_keeps_named_resources_and_pools() {
    is_reserved(&[roomy("a")], |n| cores(1).demand(|it| it.resources = counted("fpga", n)));
    is_reserved(&[], licences);
}

#[test]
fn a_reservation_keeps_the_nodes_of_a_gang() {
    let nodes = ["a", "b", "c", "d"].map(|name| node(name, 2));
    for unit in [cores(2), cores(2).whole()] {
        let mut hall = Hall::new(nodes.clone());
        hall.grant(gang_of(2, cores(2)).lasting(100));
        let first = hall.queue(gang_of(4, unit));
        assert_eq!(hall.behind(cores(1)), first);
        hall.grant(gang_of(2, cores(2)).lasting(100));
        hall.wait(100);
        assert_eq!(hall.start(first), Some(100));
    }
}

#[test]
fn a_gang_leaves_to_others_the_nodes_that_it_will_not_need() {
    let mut hall = Hall::new(["a", "b", "c", "d"].map(|name| node(name, 2)));
    ["c", "d"].into_iter().for_each(|name| _ = hall.grant(cores(2).on(name).lasting(100)));
    let first = hall.queue(gang_of(3, cores(2)));
    hall.grant(cores(2));
    assert_eq!(hall.behind(cores(2)), first);
}

#[test]
fn nothing_outlasts_the_start_on_a_node_that_is_wanted_whole() {
    let mut hall = Hall::new([roomy("a")]);
    hall.grant(cores(1).lasting(100));
    let first = hall.queue(cores(1).whole());
    assert_eq!(hall.behind(cores(0).needing(Memory, 1)), first);
    hall.grant(cores(8).lasting(100));
    hall.wait(100);
    assert_eq!(hall.start(first), Some(100));
}

#[test]
fn a_part_of_a_card_does_not_spoil_a_card_that_is_wanted_whole() {
    let mut hall = Hall::new([gpu_node(1, Some(4))]);
    hall.grant(fraction(100).lasting(100));
    let first = hall.queue(cards(1));
    assert_eq!(hall.behind(fraction(1)), first);
}

#[test]
fn a_reservation_keeps_each_part_of_a_set() {
    let mut hall = Hall::new([node("a", 4), node("b", 4)]);
    hall.grant(cores(4).on("a").lasting(100));
    let part = |request: ResourceRequest| Part::from(request.need.demands().next().unwrap().0.clone());
    let parts = vec![part(cores(4).on("a")), part(cores(3).on("b"))];
    let first =
        hall.queue(cores(0).with(|it| it.need = Need::Parts(Box::new(Parts { parts, within: None }))));
    assert_eq!(hall.behind(cores(2)), first);
    hall.grant(cores(1));
    hall.wait(100);
    assert_eq!(hall.start(first), Some(100));
}

#[test]
fn a_reservation_keeps_room_for_companions() {
    let judging = NodeCapacity { evaluator_images: ["judge".into()].into(), ..node("b", 1) };
    let mut hall = Hall::new([node("a", 4), judging]);
    hall.grant(cores(4).lasting(100));
    let first = hall.queue(with_rules(cores(4), [rule("check", "judge")]));
    assert_eq!(hall.behind(cores(1)), first);
    hall.wait(100);
    assert_eq!(hall.granted_to(first).unwrap().companions().count(), 1);
}

#[test]
fn the_notice_counts_in_a_walltime_and_the_rejection_says_what_would_pass() {
    let mut hall = Hall::with(Settings { notice: secs(10), ..usual() }, [node("a", 2)]);
    hall.grant(cores(1).lasting(100));
    let first = hall.queue(cores(2));
    hall.wait(40);
    let why = hall.reject(cores(1).lasting(61));
    assert_eq!(why.behind, Some(Ahead { id: first, is_strict: false, gap: Some(secs(60)) }));
    assert!(why.to_string().contains(&first.to_string()), "{why}");
    hall.grant(cores(1).lasting(60));
    hall.wait(100);
    assert_eq!(hall.start(first), Some(110));
}

#[test]
fn a_reservation_without_a_start_lets_pass_what_ends_within_the_patience() {
    let mut hall = Hall::new([node("a", 3)]);
    hall.grant(cores(1).leased());
    let first = hall.queue(cores(3));
    assert_eq!(hall.behind(cores(1).leased()), first);
    let ahead = hall.reject(cores(1).lasting(48 * HOUR + 1)).behind;
    assert_eq!(ahead, Some(Ahead { id: first, is_strict: false, gap: Some(secs(48 * HOUR)) }));
    hall.grant(cores(1).lasting(48 * HOUR));
}

#[test]
fn a_range_of_cpus_gets_only_what_is_spare() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.grant(cores(4).lasting(100));
    hall.queue(cores(6));
    let id = hall.grant(cores(1).up_to(8));
    assert_eq!(hall.allocation(id).unwrap().placements[0].amounts[Cpu], 2000);
}

#[test]
fn a_request_that_does_not_wait_stands_behind_those_of_its_priority_or_higher() {
    let mut hall = Hall::new([node("a", 3)]);
    let one = hall.grant(cores(1));
    let first = hall.queue(cores(3).at(5));
    assert_eq!([hall.behind(cores(1).at(4)), hall.behind(cores(1).at(5))], [first; 2]);
    hall.grant(cores(1).at(6));

    // What is freed goes to a waiting one first, though no call has ended in between.
    hall.cancel(first).unwrap();
    let second = hall.queue(cores(2));
    hall.release(one).unwrap();
    hall.reject(cores(1).lasting(1));
    assert_eq!(hall.start(second), Some(0));
}

#[test]
fn under_fifo_nothing_passes_but_a_higher_priority() {
    let mut hall = Hall::with(under(QueuePolicy::Fifo), [node("a", 2), node("b", 1)]);
    hall.grant(cores(1).on("a").lasting(100));
    let first = hall.queue(cores(2));
    assert_eq!(hall.behind(cores(1).on("b").lasting(1)), first);
    let second = hall.queue(cores(1).on("b"));
    hall.grant(cores(1).at(1).lasting(1));
    hall.wait(100);
    assert_eq!([hall.start(first), hall.start(second)], [Some(100); 2]);
}

/// Eight CPUs, of which two are free and two will be spare at 100 s. With an allocation of two that ends then.
fn with_two_to_spare() -> (Hall, AllocationId, WaitingId) {
    let mut hall = Hall::new([node("a", 8)]);
    let [small, _] = [2, 4].map(|count| hall.grant(cores(count).lasting(100)));
    let first = hall.queue(cores(6));
    (hall, small, first)
}

#[test]
fn an_allocation_grows_only_where_that_delays_nobody() {
    let mut hall = Hall::new([node("a", 8)]);
    let [timed, endless] = [cores(2).lasting(100), cores(1)].map(|it| hall.grant(it));
    let first = hall.queue(cores(6));
    assert_eq!(rejection(hall.change(endless, to_cores(3))).behind.unwrap().id, first);
    assert!(is_granted(hall.change(endless, to_cores(2))) && is_granted(hall.change(timed, to_cores(6))));
    hall.wait(100);
    assert_eq!(hall.start(first), Some(100));
}

#[test]
fn a_walltime_is_extended_only_where_that_delays_nobody() {
    let (mut hall, small, first) = with_two_to_spare();
    assert!(is_granted(hall.change(small, to_last(500))));
    let third = hall.grant(cores(1).lasting(50));
    assert_eq!(rejection(hall.change(third, to_last(101))).behind.unwrap().id, first);
    assert!(is_granted(hall.change(third, to_last(100))));
    hall.wait(499);
    assert_eq!((hall.start(first), hall.allocation(small).is_some()), (Some(100), true));
    hall.wait(1);
    assert_eq!(hall.allocation(small), None);
}

#[test]
fn growing_and_extending_at_once_use_the_spare_room_once() {
    let (mut hall, small, first) = with_two_to_spare();
    let both = Resize { walltime: Some(secs(500)), ..to_cores(4) };
    assert_eq!(rejection(hall.change(small, both)).behind.unwrap().id, first);
}

#[test]
fn an_early_ending_moves_the_start_forward() {
    let mut hall = Hall::new([node("a", 3)]);
    let [_, long] = [100, 1000].map(|seconds| hall.grant(cores(1).lasting(seconds)));
    let first = hall.queue(cores(3));
    assert_eq!(hall.behind(cores(1).lasting(1001)), first);
    hall.end(long);
    assert_eq!(hall.behind(cores(1).lasting(101)), first);
}

#[test]
fn a_grace_counts_towards_the_time_that_a_request_needs() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.grant(cores(2).lasting(100));
    let first = hall.queue(cores(4).lasting(10));
    let graced = |walltime| {
        let mut request = cores(2).lasting(walltime);
        request.terms_mut().grace = Some(secs(60));
        request
    };
    assert_eq!(hall.behind(graced(41)), first);
    hall.grant(graced(40));
    hall.wait(100);
    assert_eq!(hall.start(first), Some(100));
}
