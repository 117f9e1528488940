//! Requests that wait for different things neither shield nor block each other, and nothing is kept idle in vain.

use super::*;

const WEEK: u64 = 168 * HOUR;

fn with_licence(request: ResourceRequest) -> ResourceRequest {
    request.with(|it| it.pools = counted("licence", 1))
}

/// Two CPUs, of which one is taken for two seconds each second. Says when `waiter` started, within a minute.
fn start_in_a_stream(hall: &mut Hall, waiter: ResourceRequest, priority: i32) -> Option<u64> {
    let small = cores(1).lasting(2).at(priority);
    hall.grant(small.clone());
    let id = hall.queue(waiter);
    for _ in 0..60 {
        hall.wait(1);
        hall.offer(small.clone(), Wait::default());
    }
    hall.start(id)
}

#[test]
fn a_request_that_waits_a_week_for_a_licence_shields_nobody_from_those_behind_it() {
    for (first, priority) in [(licences(1), -5), (with_licence(cores(1)), -5), (with_licence(cores(2)), 10)] {
        for ahead in [1, 40] {
            let mut hall = Hall::new([node("a", 2)]);
            hall.set_pool(&"licence".into(), Count(1)).unwrap();
            hall.grant(licences(1).lasting(WEEK));
            (0..ahead).for_each(|_| _ = hall.queue(first.clone().at(10)));
            assert_eq!(
                start_in_a_stream(&mut hall, cores(2).at(10), priority),
                Some(2),
                "{ahead} of {first:?}"
            );
        }
    }
}

#[test]
fn nor_does_one_that_waits_for_a_card_or_for_other_nodes() {
    for first in [cards(1).needing(Cpu, 0), cores(1).on("b")] {
        let mut hall = Hall::new([
            node("a", 2),
            NodeCapacity { name: "b".into(), ..having(Cpu, 1000, gpu_node(1, None)) },
        ]);
        hall.grant(cards(1).needing(Cpu, 1000).lasting(HOUR));
        hall.queue(first);
        assert_eq!(start_in_a_stream(&mut hall, cores(2), 0), Some(2));
    }
}

#[test]
fn the_first_of_each_priority_has_a_reservation() {
    let mut hall = Hall::new([node("a", 3)]);
    hall.grant(cores(1).lasting(HOUR));
    hall.queue(cores(3).at(20));
    assert_eq!(start_in_a_stream(&mut hall, cores(2).lasting(60).at(10), -5), Some(2));
}

#[test]
fn no_cpu_is_kept_for_a_request_until_it_can_have_its_licence() {
    for held in [licences(1), licences(1).lasting(HOUR)] {
        let mut hall = Hall::new([node("a", 2)]);
        hall.set_pool(&"licence".into(), Count(1)).unwrap();
        let licence = hall.grant(held);
        let first = hall.queue(with_licence(cores(2)));
        let other = hall.grant(cores(2));
        hall.end(licence);
        assert_eq!(hall.behind(licences(1)), first);
        hall.end(other);
        assert_eq!(hall.start(first), Some(0));
    }
}

#[test]
fn a_start_that_is_a_week_away_binds_work_without_a_walltime_only_in_its_last_two_days() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.grant(cores(1).lasting(WEEK));
    let first = hall.queue(cores(8));
    assert_eq!(hall.behind(cores(1).lasting(WEEK + 1)), first);
    let [one, two] = [(); 2].map(|()| hall.grant(cores(1)));
    hall.wait(HOUR);
    [one, two].into_iter().for_each(|id| hall.end(id));
    hall.wait(WEEK - 49 * HOUR);
    assert_eq!(hall.behind(cores(1)), first);
    hall.wait(48 * HOUR);
    assert_eq!(hall.start(first), Some(WEEK));
}

#[test]
fn one_forgotten_cpu_does_not_keep_the_cluster_idle_for_a_request_for_all_of_it() {
    let mut hall = Hall::new((0..100).map(|at| node(&format!("n{at}"), 8)));
    let forgotten = hall.grant(cores(1));
    let [first, _] = [(); 2].map(|()| hall.queue(gang_of(800, cores(1))));
    let for_years = || cores(1).at(-100).lasting(10 * 52 * WEEK);
    assert_eq!([hall.behind(cores(1)), hall.behind(for_years())], [first; 2]);

    hall.wait(30);
    let other = hall.grant(gang_of(799, cores(1)));
    hall.wait(10);
    hall.end(other);
    hall.wait(WEEK);
    assert_eq!(hall.behind(for_years()), first);
    let other = hall.grant(cores(1));

    hall.end(forgotten);
    assert_eq!(hall.behind(cores(1)), first);
    hall.end(other);
    assert!(hall.start(first).is_some());
}

#[test]
fn what_a_lapsed_reservation_holds_back_is_promised_no_start_and_preempts_nothing() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.grant(cores(1));
    let first = hall.queue(cores(8));
    let for_years = hall.queue(cores(7).at(-100).lasting(10 * 52 * WEEK));
    hall.wait(31);
    let listed = &hall.list_queue().entries[1];
    assert_eq!((listed.waiting.id, listed.start, &listed.reserved_nodes[..]), (for_years, None, &[][..]));

    let victim = hall.grant(cores(1).at(-200).preemptible());
    hall.wait(1);
    let preempted_for = hall.allocation(victim).unwrap().details.preempted_for;
    assert_eq!(preempted_for, None);
    hall.cancel(first).unwrap();
    hall.wait(1);
    assert_eq!(hall.allocation(victim).unwrap().details.preempted_for, Some(for_years));
}

#[test]
fn a_drain_goes_on_while_allocations_keep_ending() {
    let mut hall = Hall::new([node("a", 8)]);
    let held: Vec<_> = (0..8).map(|_| hall.grant(cores(1))).collect();
    let first = hall.queue(cores(8));
    for id in held {
        hall.wait(20);
        assert!(hall.start(first).is_none() && !is_granted(hall.ask(cores(1))));
        hall.end(id);
    }
    assert_eq!(hall.start(first), Some(160));
}

#[test]
fn work_inside_an_allocation_passes_only_the_requests_that_wait_for_that_without_a_limit() {
    let inside = |id: AllocationId, request: ResourceRequest| {
        let tag = (allotment_resources::INSIDE_TAG.into(), id.to_string().into());
        request.with(|it| it.terms_mut().tags = [tag].into_iter().collect())
    };
    let mut hall = Hall::new([node("a", 2)]);
    let outer = hall.grant(cores(1));
    let first = hall.queue(cores(2).at(5));
    assert_eq!(hall.behind(inside(outer, cores(1)).with(|it| it.terms_mut().user = "other".into())), first);
    assert_eq!(hall.behind(inside(outer, cores(1)).of("other")), first);
    let inner = hall.grant(inside(outer, cores(1)));
    hall.end(inner);
    assert_eq!(hall.behind(inside(inner, cores(1))), first);
    hall.end(outer);
    assert_eq!(hall.start(first), Some(0));

    // A start that is known stays.
    let mut hall = Hall::new([node("a", 2)]);
    let outer = hall.grant(cores(1).lasting(HOUR));
    let first = hall.queue(cores(2));
    assert_eq!(hall.behind(inside(outer, cores(1))), first);

    // It could start beside the outer allocation, so a stream of inner ones must not starve it.
    let mut hall = Hall::new([node("a", 4)]);
    let outer = hall.grant(cores(1));
    hall.grant(cores(2));
    let first = hall.queue(cores(3));
    assert_eq!(hall.behind(inside(outer, cores(1))), first);

    let mut hall = Hall::new([node("a", 1)]);
    hall.set_pool(&"licence".into(), Count(2)).unwrap();
    let outer = hall.grant(licences(1));
    let first = hall.queue(licences(2));
    assert_eq!(hall.behind(licences(1)), first);
    hall.grant(inside(outer, licences(1)));
}
