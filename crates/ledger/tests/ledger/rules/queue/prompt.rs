//! No request and no queue holds other calls up. The work is counted in steps, and not timed.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::MOST_STEPS;

fn racks(nodes: usize, each: usize, cpus: u64) -> Hall {
    let in_rack = |at: usize| NodeCapacity {
        labels: [("rack".into(), format!("r{}", at / each).into())].into_iter().collect(),
        ..node(&format!("n{at}"), cpus)
    };
    Hall::new((0..nodes).map(in_rack))
}

/// Each part is so many processes of so many CPUs.
fn set_in_rack(parts: &[(u64, u64)]) -> ResourceRequest {
    let part = |&(processes, cpus)| Part {
        processes,
        ..Demand::of(Amounts::default().with(Cpu, cpus * 1000)).into()
    };
    let set = Parts { parts: parts.iter().map(part).collect(), within: Some("rack".into()) };
    cores(0).with(|it| it.need = Need::Parts(Box::new(set)))
}

impl Hall {
    #[track_caller]
    fn promptly<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.steps();
        let result = call(self);
        assert!(self.steps() - before <= MOST_STEPS, "one turn took {} steps", self.steps() - before);
        result
    }

    /// Until the queue has no work left, a millisecond at a time.
    #[track_caller]
    fn finish_work(&mut self) {
        for _ in 0..5000 {
            let next = self.now() + Duration::from_millis(1);
            self.advance(next, 0);
            self.promptly(Self::tick);
            if self.queue_rest().is_none() {
                return;
            }
        }
        panic!("its work has no end");
    }
}

#[test]
fn a_set_finds_the_empty_rack_beside_one_that_is_too_full() {
    let mut hall = racks(32, 16, 8);
    (0..16).for_each(|at| _ = hall.grant(cores(4).on(&format!("n{at}"))));
    let id = hall.promptly(|hall| hall.grant(set_in_rack(&[(8, 2), (56, 1)])));
    assert!(
        hall.allocation(id).unwrap().placements.iter().all(|it| it.node[1..].parse::<u32>().unwrap() >= 16)
    );
}

#[test]
fn a_queue_of_sets_that_nearly_fit_costs_each_turn_a_slice() {
    let mut hall = racks(320, 32, 8);
    let held: Vec<_> =
        (0..320).map(|at| hall.grant(cores(5).on(&format!("n{at}")).lasting(HOUR + at))).collect();
    let sets: Vec<_> =
        (0..100).map(|_| hall.promptly(|hall| hall.queue(set_in_rack(&[(1, 2), (96, 1)])))).collect();
    hall.finish_work();
    let mut listing = hall.promptly(|hall| hall.queue_snapshot()).into_listing();
    while hall.promptly(|hall| hall.explain(&mut listing)) {}
    assert_eq!(listing.entries[0].start, Some(Time(1000 * HOUR)));
    assert!(listing.entries.iter().all(|entry| entry.why.is_some()));
    hall.promptly(|hall| hall.end(held[300]));
    hall.finish_work();
    assert!(hall.start(sets[0]).is_some() && hall.start(sets[1]).is_none());
}

#[test]
fn a_waiting_set_goes_on_from_where_its_search_met_the_limit() {
    // In each rack the sum is enough and each part fits alone, but only in the last do they fit together.
    let mut hall = racks(2400, 2, 4);
    let last = hall.grant(cores(4).on("n2399"));
    (0..2398).for_each(|at| _ = hall.grant(cores(1).on(&format!("n{at}"))));
    let set = hall.promptly(|hall| hall.queue(set_in_rack(&[(1, 2); 3])));
    hall.finish_work();
    hall.promptly(|hall| hall.end(last));
    assert_eq!(hall.start(set), None, "one search is enough, so this shows nothing");
    hall.finish_work();
    assert!(hall.start(set).is_some());
}

#[test]
fn thousands_of_victims_are_chosen_in_slices_and_each_release_costs_little() {
    let mut hall = racks(50, 50, 100);
    let victims: Vec<_> = (0..5000).map(|_| hall.grant(cores(1).preemptible())).collect();
    let urgent = hall.promptly(|hall| hall.queue(gang_of(50, cores(100)).at(1)));
    assert!(hall.revoked().len() < victims.len());
    hall.finish_work();
    assert_eq!(hall.revoked().len(), victims.len());
    let before = hall.steps();
    victims.iter().for_each(|&id| hall.end(id));
    assert!(hall.steps() - before < 100 * victims.len() as u64, "{}", hall.steps() - before);
    hall.finish_work();
    assert!(hall.start(urgent).is_some());
}

#[test]
fn cycles_on_a_node_with_thousands_of_allocations_do_not_plan_anew() {
    let mut hall = Hall::new([node("a", 5001)]);
    (0..5000).for_each(|at| _ = hall.grant(cores(1).lasting(HOUR + at)));
    let first = hall.promptly(|hall| hall.queue(cores(5001)));
    // It has no reservation yet, which is no reason to refuse what fits.
    let early = hall.promptly(|hall| hall.grant(cores(1).lasting(60)));
    hall.end(early);
    hall.finish_work();
    let before = hall.steps();
    for _ in 0..1000 {
        let id = hall.grant(cores(1).lasting(60));
        hall.end(id);
    }
    assert!(hall.steps() - before < 1000 * 20, "{}", hall.steps() - before);
    assert_eq!(hall.behind(cores(1)), first);
}

#[test]
fn cycles_on_other_nodes_cost_the_queue_nothing() {
    let mut hall = Hall::new([node("a", 1), node("b", 1)]);
    hall.grant(cores(1).on("a").lasting(HOUR));
    (0..100).for_each(|_| _ = hall.queue(gang_of(1, cores(1).on("a"))));
    hall.finish_work();
    let before = hall.steps();
    for _ in 0..100 {
        let id = hall.grant(cores(1));
        hall.end(id);
    }
    assert_eq!(hall.steps(), before);
}

/// It changes a set at random, and keeps each change that makes it cost more.
#[test]
fn a_search_for_costly_requests_and_queues_finds_none() {
    for seed in 0..3 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut hall = racks(256, [2, 8, 64][seed as usize], 8);
        for at in 0..256 {
            let request = cores(rng.random_range(1..8)).on(&format!("n{at}"));
            hall.grant(if rng.random() { request.preemptible() } else { request.lasting(HOUR + at) });
        }
        let (mut parts, mut most) = (vec![(2, 2)], 0);
        for _ in 0..60 {
            let (mut changed, part) = (parts.clone(), (1 << rng.random_range(0..6), rng.random_range(1..8)));
            match rng.random_range(0..=changed.len().min(15)) {
                at if at == changed.len() => changed.push(part),
                at => changed[at] = part,
            }
            let mut request = set_in_rack(&changed).at(rng.random_range(0..2));
            if let Need::Parts(set) = &mut request.need {
                set.within.take_if(|_| rng.random_ratio(1, 3));
                set.parts[0].layout =
                    [Layout::Pack, Layout::Spread, Layout::PerNode(1)][rng.random_range(0..3)];
            }
            let before = hall.steps();
            hall.promptly(|hall| hall.request(&request, &RequestKey::default(), true).unwrap());
            if hall.steps() - before >= most {
                (parts, most) = (changed, hall.steps() - before);
            }
            hall.promptly(|hall| hall.offer(request, Wait::default()));
            hall.promptly(Hall::tick);
        }
        assert!(most > 5000, "it found only {most} steps, so it does not search well");
    }
}
