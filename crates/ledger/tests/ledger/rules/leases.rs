//! Leases, walltimes and revoking. The notice period is ten seconds.

use super::*;

/// The allocation lasts for `seconds` more, and no longer.
#[track_caller]
fn assert_ends_after(rig: &mut Rig, seconds: u64, reason: EndReason) {
    rig.wait(seconds - 1);
    assert_eq!(rig.endings(), []);
    rig.wait(1);
    assert_eq!((rig.endings(), rig.free_cores("a")), (vec![reason], 4));
}

#[test]
fn a_lease_that_is_never_renewed_runs_from_the_grant() {
    let mut rig = Rig::new([node("a", 4)]);
    rig.wait(1000);
    let id = rig.grant(leased(60)).id;
    assert_ends_after(&mut rig, 70, EndReason::LeaseExpired);
    assert_eq!((rig.renew(id, None), rig.release(id)), (Renewal::Unknown, Ok(Released::Already)));
}

#[test]
fn a_renewal_moves_the_deadline_and_writes_nothing() {
    let mut rig = Rig::new([node("a", 4)]);
    let (id, seq) = (rig.grant(leased(60)).id, rig.seq());
    rig.wait(50);
    assert_eq!(rig.renew(id, None), Renewal::Renewed { ttl: Some(secs(60)), walltime_left: None });
    rig.renew(id, Some(secs(1)));
    assert_eq!(rig.seq(), seq);
    assert_ends_after(&mut rig, 70, EndReason::LeaseExpired);
}

#[test]
fn a_longer_period_outlives_a_restart() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(leased(60)).id;
    rig.renew(id, Some(secs(600)));
    rig.restart();
    assert_ends_after(&mut rig, 610, EndReason::LeaseExpired);
}

#[test]
fn a_restart_or_a_pause_gives_a_lease_a_whole_period() {
    for interruption in [Rig::restart, |rig: &mut Rig| rig.resume()] {
        let mut rig = Rig::new([node("a", 4)]);
        rig.grant(leased(60));
        rig.wait(69);
        interruption(&mut rig);
        assert_ends_after(&mut rig, 70, EndReason::LeaseExpired);
    }
}

#[test]
fn steps_of_the_wall_clock_change_no_lease() {
    let mut rig = Rig::new([node("a", 4)]);
    rig.grant(leased(60));
    for unix_ms in [i64::MAX, i64::MIN] {
        rig.advance(Time(0), unix_ms);
        rig.tick(|_| None);
    }
    assert_ends_after(&mut rig, 70, EndReason::LeaseExpired);
}

#[test]
fn a_walltime_ends_a_grant_whatever_its_renewals_and_restarts() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(leased(60).lasting(100)).id;
    rig.wait(50);
    assert_eq!(rig.renew(id, None), Renewal::Renewed { ttl: Some(secs(60)), walltime_left: Some(secs(50)) });
    rig.wait(50);
    rig.restart();
    assert_eq!(rig.renew(id, None), Renewal::WalltimeOver);
    assert_ends_after(&mut rig, 10, EndReason::WalltimeOver);
}

#[test]
fn revoking_refuses_renewal_and_frees_only_when_the_lease_runs_out() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(leased(60)).id;
    rig.wait(30);
    rig.revoke(id, &"maintenance".into(), false).unwrap();
    assert_eq!(rig.renew(id, None), Renewal::Revoked);
    assert_ends_after(&mut rig, 40, EndReason::LeaseExpired);
}

#[test]
fn revoking_a_grant_without_a_lease_frees_nothing_until_it_is_forced() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(cores(4)).id;
    rig.revoke(id, &"maintenance".into(), false).unwrap();
    rig.wait(3600);
    rig.reject(cores(1));
    assert_eq!(rig.revoke(id, &"maintenance".into(), true), Ok(Revocation::Ended(Released::Now)));
    assert_eq!((rig.endings(), rig.free_cores("a")), (vec![EndReason::Forced], 4));
}

#[test]
fn more_leases_than_one_tick_handles_all_end() {
    let mut rig = Rig::new([node("a", 3000)]);
    (0..3000).for_each(|_| drop(rig.grant(leased(60))));
    rig.wait(70);
    assert_eq!((rig.endings().len(), rig.free_cores("a")), (3000, 3000));
}
