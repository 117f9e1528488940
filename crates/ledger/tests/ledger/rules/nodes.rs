//! Identity, silence, draining and removal. Nodes are suspect after 15 s, and lost after 120 s.

use NodeState::{Lost, Ready, Suspect};

use super::*;

fn from(agent: AgentIdentity) -> NodeReport {
    NodeReport { agent, ..report(node("a", 4)) }
}

fn ephemeral(name: &str) -> NodeReport {
    NodeReport { ephemeral: true, ..report(node(name, 4)) }
}

/// A cluster of `nodes`, of which the first `silent` are not heard.
fn cluster(nodes: usize, silent: usize) -> Rig {
    let mut rig = Rig::new((0..nodes).map(|number| node(&format!("n{number}"), 4)));
    rig.silent = (0..silent).map(|number| format!("n{number}").into()).collect();
    rig
}

#[test]
fn an_agent_that_restarts_keeps_one_node_and_its_grants() {
    let mut rig = Rig::new([node("a", 4)]);
    let held = rig.grant(cores(3));
    rig.leave("a");
    assert_eq!(rig.reject(cores(1)).kind, RejectionKind::NotNow);
    rig.report(report(node("a", 4))).unwrap();
    assert_eq!((rig.view().nodes().count(), rig.node("a").unwrap().record.incarnation), (1, 1));
    assert_eq!((rig.state("a"), rig.free_cores("a"), rig.alerts(&held)), (Some(Ready), 1, vec![]));
}

#[test]
fn an_unchanged_heartbeat_makes_no_event() {
    let mut rig = Rig::new([node("a", 4)]);
    rig.report(report(node("a", 4))).unwrap();
    rig.wait(3600);
    assert_eq!(rig.seq(), 1);
}

#[test]
fn a_cloned_machine_is_refused_and_the_first_does_not_flap() {
    let mut rig = Rig::new([node("a", 4)]);
    for _ in 0..50 {
        let (clone, stranger) = (agent("id-1", "boot-2", "host-2"), agent("id-2", "boot-2", "host-2"));
        assert_eq!(rig.report(from(clone)), Err(Refusal::Contested { holder: "host-1 (a)".into() }));
        assert_eq!(rig.report(from(stranger)), Err(Refusal::NameTaken { holder: "host-1 (a)".into() }));
        rig.wait(5);
    }
    assert_eq!(rig.seq(), 1);
}

#[test]
fn a_reboot_is_noticed_and_its_holders_are_told_for_good() {
    let mut rig = Rig::new([node("a", 4)]);
    let before = rig.grant(cores(1));
    rig.silent = vec!["a".into()];
    rig.wait(15);
    rig.report(from(agent("id-1", "boot-2", "host-1"))).unwrap();
    let after = rig.grant(cores(1));
    rig.wait(15);
    rig.report(from(agent("id-1", "boot-2", "host-1"))).unwrap();
    assert_eq!(rig.node("a").unwrap().record.incarnation, 2);
    assert_eq!((rig.alerts(&before), rig.alerts(&after)), (vec![AlertKind::NodeRebooted], vec![]));
}

#[test]
fn a_silent_node_turns_suspect_then_lost_and_its_grants_stand() {
    let mut rig = cluster(1, 1);
    let held = rig.grant(cores(1));
    for (seconds, state) in [(14, Ready), (1, Suspect), (104, Suspect), (1, Lost), (3600, Lost)] {
        rig.wait(seconds);
        assert_eq!(rig.state("n0"), Some(state), "at {:?}", rig.now());
    }
    assert_eq!(rig.alerts(&held), [AlertKind::NodeLost]);
    assert_eq!(rig.reject(cores(1)).kind, RejectionKind::NotNow);
    rig.report(report(node("n0", 4))).unwrap();
    assert_eq!((rig.alerts(&held), rig.free_cores("n0")), (vec![], 3));
}

#[test]
fn a_new_identity_takes_a_lost_name_and_its_grants() {
    let mut rig = Rig::new([node("a", 4)]);
    let (held, newcomer) = (rig.grant(cores(3)), from(agent("id-2", "boot-2", "host-2")));
    rig.silent = vec!["a".into()];
    rig.wait(119);
    assert!(rig.report(newcomer.clone()).is_err());
    rig.wait(1);
    rig.report(newcomer).unwrap();
    assert_eq!((rig.free_cores("a"), rig.alerts(&held)), (1, vec![AlertKind::NodeRebooted]));
}

#[test]
fn a_restart_gives_every_node_a_fresh_grace_period() {
    let mut rig = cluster(1, 1);
    rig.wait(14);
    rig.restart();
    rig.wait(14);
    assert_eq!(rig.state("n0"), Some(Ready));
    rig.wait(100);
    rig.restart();
    rig.wait(119);
    assert_eq!(rig.state("n0"), Some(Suspect));
}

#[test]
fn mass_silence_takes_more_than_half_and_at_least_five() {
    for (nodes, silent, is_mass) in [(9, 5, true), (10, 5, false), (4, 4, false), (5, 5, true)] {
        let mut rig = cluster(nodes, silent);
        rig.wait(3600);
        let (view, lost) = (rig.view(), if is_mass { 0 } else { silent });
        assert_eq!((view.mass_silence, view.summary().lost), (is_mass, lost), "{silent} of {nodes}");
    }
}

#[test]
fn mass_silence_is_seen_even_when_the_first_tick_comes_late() {
    let mut rig = cluster(9, 9);
    rig.advance(Time(3_600_000), 0);
    rig.wait(60);
    assert_eq!((rig.view().mass_silence, rig.view().summary().lost), (true, 0));
}

#[test]
fn when_mass_silence_ends_the_stragglers_get_a_whole_period() {
    let mut rig = cluster(9, 5);
    rig.wait(3600);
    rig.silent.pop();
    rig.report(report(node("n4", 4))).unwrap();
    rig.wait(119);
    assert_eq!((rig.view().mass_silence, rig.view().summary().lost), (false, 0));
    rig.wait(1);
    assert_eq!(rig.view().summary().lost, 4);
}

#[test]
fn silent_ephemeral_nodes_are_no_mass_silence_and_are_removed() {
    let mut rig = Rig::new([]);
    rig.silent = (0..9).map(|number| format!("vm{number}").into()).collect();
    rig.silent.clone().iter().for_each(|name| rig.report(ephemeral(name)).unwrap());
    rig.wait(719);
    assert_eq!((rig.view().mass_silence, rig.view().summary().lost), (false, 9));
    rig.wait(1);
    assert_eq!(rig.view().nodes().count(), 0);
}

#[test]
fn a_lost_ephemeral_node_revokes_its_grants_and_waits_for_them() {
    let mut rig = Rig::new([]);
    rig.report(ephemeral("vm")).unwrap();
    let id = rig.grant(cores(1)).id;
    rig.silent = vec!["vm".into()];
    rig.wait(3600);
    assert_eq!((rig.renew(id, None), rig.state("vm")), (Renewal::Revoked, Some(Lost)));
    rig.release(id).unwrap();
    rig.wait(15);
    assert_eq!(rig.state("vm"), None);
}

#[test]
fn an_ephemeral_node_leaves_at_shutdown_or_with_its_last_grant() {
    let mut rig = Rig::new([]);
    rig.report(ephemeral("busy")).unwrap();
    let held = rig.grant(cores(1));
    rig.report(ephemeral("idle")).unwrap();
    rig.leave("busy");
    rig.leave("idle");
    assert_eq!((rig.state("busy"), rig.state("idle"), rig.is_live(&held)), (Some(Lost), None, true));
    rig.release(held.id).unwrap();
    assert_eq!(rig.state("busy"), None);
}

#[test]
fn a_drain_stops_new_grants_and_outlasts_heartbeats_and_restarts() {
    let mut rig = Rig::new([node("a", 4)]);
    let held = rig.grant(cores(1));
    rig.drain(&"a".into(), &"new disks".into()).unwrap();
    rig.restart();
    rig.report(report(node("a", 8))).unwrap();
    assert_eq!((rig.reject(cores(1)).kind, rig.is_live(&held)), (RejectionKind::NotNow, true));
    rig.undrain(&"a".into()).unwrap();
    rig.grant(cores(7));
}

#[test]
fn removing_a_node_with_grants_needs_force_and_returns_their_pools() {
    let mut rig = Rig::new([node("a", 4)]);
    rig.set_pool(&"licence".into(), Count(1)).unwrap();
    rig.grant(&ResourceRequest { pools: [("licence".into(), Count(1))].into_iter().collect(), ..cores(1) });
    assert_eq!(
        rig.remove_node(&"a".into(), false),
        Err(Error::NodeInUse { node: "a".into(), allocations: 1 })
    );
    assert_eq!(rig.remove_node(&"a".into(), true), Ok(1));
    assert_eq!((rig.endings(), rig.state("a")), (vec![EndReason::NodeRemoved], None));
    assert_eq!(rig.view().pools().map(|pool| pool.stock.free()).collect::<Vec<_>>(), [Count(1)]);
}

#[test]
fn a_node_that_shrinks_shows_a_deficit_that_releases_pay_off_first() {
    let mut rig = Rig::new([node("a", 8)]);
    let [first, second, _] = [3, 3, 2].map(|count| rig.grant(cores(count)).id);
    rig.report(report(node("a", 4))).unwrap();
    rig.restart();
    let balance = |rig: &Rig| {
        (rig.free_cores("a"), AmountSums::deficit(&rig.node("a").unwrap().available).amounts[Cpu])
    };
    assert_eq!(balance(&rig), (0, 4000));
    rig.release(first).unwrap();
    assert_eq!(balance(&rig), (0, 1000));
    rig.release(second).unwrap();
    assert_eq!(balance(&rig), (2, 0));
}
