//! Cards that are shared, fail or vanish.

use super::*;

pub fn gpu_node(cards: u32, clients: Option<u16>) -> NodeCapacity {
    let sharing = clients.map(|max_shared_clients_per_gpu| GpuSharingConfig {
        gpu_sharing_strategy: GpuSharingStrategy::TimeSharing,
        max_shared_clients_per_gpu,
    });
    let card = |index| GpuDevice { id: format!("g{index}").into(), index, sharing, ..GpuDevice::default() };
    NodeCapacity { gpus: (0..cards).map(card).collect(), ..node("a", 64) }
}

pub fn gpus(amount: GpuAmount) -> ResourceRequest {
    asking(Demand {
        gpu: Some(GpuRequest { amount, models: Box::default(), no_instances: false }),
        ..Demand::one_core()
    })
}

pub fn cards(count: u64) -> ResourceRequest {
    gpus(GpuAmount::Cards { count, min_memory: Bytes(0) })
}

pub fn fraction(millis: u64) -> ResourceRequest {
    gpus(GpuAmount::Fraction(GpuMillis(millis)))
}

pub fn ids(allocation: &Allocation) -> Vec<&str> {
    allocation.placements[0].gpus.iter().map(|gpu| gpu.id.as_str()).collect()
}

#[test]
fn a_full_node_that_goes_from_eight_gpus_to_six_tells_two_holders_and_still_grants_cpus() {
    let mut rig = Rig::new([gpu_node(8, None)]);
    let holders: Vec<_> = (0..8).map(|_| rig.grant(cards(1))).collect();
    rig.report(report(gpu_node(6, None))).unwrap();

    let told: Vec<_> =
        holders.iter().filter(|holder| rig.alerts(holder) == [AlertKind::GpuMissing]).collect();
    assert_eq!(told.iter().flat_map(|holder| ids(holder)).collect::<Vec<_>>(), ["g6", "g7"]);
    assert_eq!(AmountSums::deficit(&rig.node("a").unwrap().available).gpu, 2000);
    rig.grant(cores(4));

    for holder in told {
        rig.release(holder.id).unwrap();
        assert_eq!(rig.reject(cards(1)).kind, RejectionKind::NotNow);
    }
    assert_eq!(AmountSums::deficit(&rig.node("a").unwrap().available), AmountSums::default());
}

#[test]
fn a_card_that_fails_its_probe_leaves_the_others_usable_and_returns_when_healthy() {
    let mut rig = Rig::new([gpu_node(3, None)]);
    let holder = rig.grant(cards(1));
    let mut failing = gpu_node(3, None);
    failing.gpus[..2].iter_mut().for_each(|card| card.unhealthy = true);
    rig.report(report(failing)).unwrap();
    assert_eq!(rig.alerts(&holder), [AlertKind::GpuUnhealthy]);
    assert_eq!(ids(&rig.grant(cards(1))), ["g2"]);
    rig.reject(cards(1));

    rig.report(report(gpu_node(3, None))).unwrap();
    assert_eq!(rig.alerts(&holder), []);
    assert_eq!(ids(&rig.grant(cards(1))), ["g1"]);
}

#[test]
fn a_card_that_vanishes_and_returns_is_still_its_holders() {
    let mut rig = Rig::new([gpu_node(1, None)]);
    let holder = rig.grant(cards(1));
    rig.report(report(gpu_node(0, None))).unwrap();
    rig.restart();
    rig.report(report(gpu_node(1, None))).unwrap();
    assert_eq!(rig.alerts(&holder), []);
    assert_eq!(rig.reject(cards(1)).kind, RejectionKind::NotNow);
}

#[test]
fn two_gpus_of_a_time_shared_node_are_two_distinct_cards() {
    assert_eq!(ids(&Rig::new([gpu_node(2, Some(8))]).grant(cards(2))), ["g0", "g1"]);
    assert_eq!(Rig::new([gpu_node(1, Some(8))]).reject(cards(2)).kind, RejectionKind::Never);
}

#[test]
fn a_fraction_that_fits_the_total_but_no_single_card_is_rejected_saying_so() {
    let mut rig = Rig::new([gpu_node(2, Some(8))]);
    rig.grant(fraction(600));
    rig.grant(fraction(600));
    let rejection = rig.reject(fraction(600));
    assert!(rejection.to_string().contains("single"), "{rejection}");
    let shortfall = Shortfall { of: Constraint::GpuMillis, need: 600, offered: 400 };
    assert_eq!(
        (rejection.kind, rejection.near_miss.unwrap().shortfalls),
        (RejectionKind::NotNow, vec![shortfall])
    );
}

#[test]
fn only_a_card_with_sharing_on_is_granted_in_part() {
    assert_eq!(Rig::new([gpu_node(2, None)]).reject(fraction(500)).kind, RejectionKind::Never);
}

#[test]
fn a_card_takes_no_more_clients_than_its_cap() {
    let mut rig = Rig::new([gpu_node(1, Some(2))]);
    rig.grant(fraction(1));
    rig.grant(fraction(1));
    assert_eq!(rig.reject(fraction(1)).kind, RejectionKind::NotNow);
}

#[test]
fn the_model_and_the_room_must_be_on_the_same_card() {
    let mut mixed = gpu_node(2, None);
    (mixed.gpus[0].model, mixed.gpus[1].model) = ("A100".into(), "T4".into());
    let mut rig = Rig::new([mixed]);
    let amount = GpuAmount::Cards { count: 1, min_memory: Bytes(0) };
    let a100 = asking(Demand {
        gpu: Some(GpuRequest { amount, models: ["a100".into()].into(), no_instances: false }),
        ..Demand::one_core()
    });
    assert_eq!(ids(&rig.grant(&a100)), ["g0"]);
    assert_eq!(rig.reject(&a100).kind, RejectionKind::NotNow);
}
