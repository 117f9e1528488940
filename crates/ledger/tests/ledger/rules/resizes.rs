//! Releasing a part of an allocation, and growing it.

use super::*;

fn shared_card() -> NodeCapacity {
    let sharing =
        GpuSharingConfig { gpu_sharing_strategy: GpuSharingStrategy::Mps, max_shared_clients_per_gpu: 4 };
    let card = GpuDevice { id: "g0".into(), sharing: Some(sharing), ..GpuDevice::default() };
    NodeCapacity { gpus: [card].into(), ..node("a", 8) }
}

fn half_a_card(cores: u64) -> ResourceRequest {
    let gpu = Some(GpuRequest {
        amount: GpuAmount::Fraction(GpuMillis(500)),
        models: Box::default(),
        no_instances: false,
    });
    asking(Demand { gpu, ..Demand::of(Amounts::default().with(Cpu, cores * 1000)) })
}

fn to(revision: u64, cores: u64, gpu_millis: u64) -> Resize {
    let placements = vec![PlacementChange { gpu: Some(GpuMillis(gpu_millis)), ..with_cores(cores) }];
    Resize { revision, fingerprint: cores * 1000 + gpu_millis, placements, ..Resize::default() }
}

#[track_caller]
fn rejected(rig: &mut Rig, id: AllocationId, resize: &Resize) -> RejectionKind {
    match rig.resize(id, resize) {
        Ok(Decision::Rejected(rejection)) => rejection.kind,
        other => panic!("not rejected: {other:?}"),
    }
}

#[test]
fn a_resize_that_is_retried_after_a_restart_is_made_once() {
    let mut rig = Rig::new([node("a", 8)]);
    let id = rig.grant(cores(6)).id;
    let Ok(Decision::Granted(first)) = rig.resize(id, &to(0, 2, 0)) else { panic!("it does not shrink") };
    rig.restart();
    assert!(matches!(rig.resize(id, &to(0, 2, 0)), Ok(Decision::Repeated(again, _)) if again == first));
    assert_eq!(rig.resize(id, &to(0, 3, 0)), Err(Error::StaleRevision { id, revision: 1 }));
    assert_eq!(rig.free_cores("a"), 6);
}

#[test]
fn a_revoked_allocation_shrinks_on_a_drained_node_in_deficit_that_lost_its_card() {
    let mut rig = Rig::new([shared_card()]);
    let (id, reason) = (rig.grant(half_a_card(8)).id, Name::from("repair"));
    rig.report(report(node("a", 2))).unwrap();
    rig.drain(&"a".into(), &reason).unwrap();
    rig.revoke(id, &reason, false).unwrap();
    let Ok(Decision::Granted(less)) = rig.resize(id, &to(0, 4, 250)) else { panic!("it does not shrink") };
    assert_eq!(rig.alerts(&less), [AlertKind::GpuMissing]);
    assert_eq!(rig.resize(id, &to(1, 5, 250)), Err(Error::Revoked(id)));
    rig.resize(id, &to(1, 1, 0)).unwrap();
    assert_eq!((rig.alerts(&less), rig.free_cores("a")), (Vec::new(), 1));
}

#[test]
fn growth_is_never_if_waiting_for_others_cannot_help() {
    let mut rig = Rig::new([shared_card()]);
    let id = rig.grant(half_a_card(1)).id;
    rig.set_pool(&"seats".into(), Count(1)).unwrap();
    let pools: NameMap<Count> = [("seats".into(), Count(1))].into_iter().collect();
    rig.grant(&ResourceRequest { pools: pools.clone(), ..half_a_card(1) });
    assert_eq!(rejected(&mut rig, id, &to(0, 1, 600)), RejectionKind::NotNow);
    assert_eq!(rejected(&mut rig, id, &Resize { pools, ..to(0, 9, 500) }), RejectionKind::Never);
    rig.report(report(node("a", 8))).unwrap();
    assert_eq!(rejected(&mut rig, id, &to(0, 1, 600)), RejectionKind::Never);
}

#[test]
fn memory_does_not_shrink_below_what_confined_work_uses() {
    let mut rig = Rig::new([having_each(1, node("a", 8))]);
    let id = rig.grant(asking(Demand::of(Amounts::default().with(Cpu, 1000).with(Amount::Memory, 900)))).id;
    let to_bytes = |bytes| {
        let change = PlacementChange {
            amounts: Amounts::default().with(Amount::Memory, Some(bytes)),
            ..Default::default()
        };
        Resize { placements: vec![change], memory_in_use: vec![("a".into(), 500)], ..Resize::default() }
    };
    assert!(
        matches!(rig.resize(id, &to_bytes(499)), Err(Error::Unfit { problem, .. }) if problem.contains("uses 500 B"))
    );
    assert!(matches!(rig.resize(id, &to_bytes(500)), Ok(Decision::Granted(_))));
}
