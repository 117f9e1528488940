//! Verdicts, which outlast their allocation, and the idle alert.

use super::*;

fn profiled() -> ResourceRequest {
    with_rules(cores(1), [rule("first", BUILTIN), rule("second", BUILTIN)])
}

fn verdict(status: RuleStatus, message: &str) -> Verdict {
    Verdict { status, message: message.into(), ..Verdict::default() }
}

#[test]
fn a_final_status_stands_and_only_a_change_is_an_event() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(profiled()).id;
    let steps = [
        (verdict(RuleStatus::InProgress, ""), 0),
        (verdict(RuleStatus::IssuesFound, "idle"), 1),
        (verdict(RuleStatus::IssuesFound, "idle"), 0),
        (verdict(RuleStatus::IssuesFound, "idle throughout"), 1),
        (verdict(RuleStatus::Stopped, "restarted"), 0),
    ];
    for (verdict, events) in steps {
        rig.take_events();
        rig.judge(id.number, 1, verdict.clone());
        assert_eq!(rig.take_events().len(), events, "{verdict:?}");
    }
    let expected = Verdict { name: "second".into(), ..verdict(RuleStatus::IssuesFound, "idle throughout") };
    assert_eq!(rig.profiled(id).unwrap().0.details.rules[1].verdict, expected);
}

#[test]
fn the_verdicts_of_the_last_to_end_outlive_a_restart_and_hold_nothing() {
    let mut rig = Rig::with(Settings { keep_reports: 2, ..Settings::default() }, [node("a", 4)]);
    let ids = [profiled(), profiled(), profiled(), cores(1)].map(|request| rig.grant(&request).id);
    assert_eq!(rig.profiled(ids[3]), Err(Error::NoReport(ids[3].to_string().into())));
    for at in [1, 0, 2, 3] {
        rig.release(ids[at]).unwrap();
    }
    rig.judge(ids[0].number, 0, verdict(RuleStatus::Stopped, "too few samples"));
    rig.restart();

    let status = |id| rig.profiled(id).ok().map(|(it, ended)| (it.details.rules[0].verdict.status, ended));
    assert_eq!(
        ids.map(status),
        [Some((RuleStatus::Stopped, true)), None, Some((RuleStatus::InProgress, true)), None]
    );
    assert_eq!(status(AllocationId { ledger: 1, ..ids[0] }), None);
    assert_eq!((rig.free_cores("a"), rig.allocation(ids[0])), (4, None));
}

#[test]
fn history_replays_under_a_smaller_keep_reports() {
    let mut rig = Rig::new([node("a", 4)]);
    let id = rig.grant(profiled()).id;
    rig.release(id).unwrap();
    rig.judge(id.number, 0, verdict(RuleStatus::Stopped, ""));
    let mut replayed = Ledger::new(rig.id(), Settings { keep_reports: 0, ..Settings::default() });
    replayed.follow(&rig.take_events()).unwrap();
    assert_eq!((replayed.profiled(id).ok(), replayed.view().allocations().count()), (None, 0));
}

#[test]
fn the_idle_alert_stays_through_a_resize_and_a_change_of_its_node_until_it_is_cleared() {
    let mut rig = Rig::new([node("a", 4)]);
    let holder = rig.grant(cores(2));
    rig.set_idle(holder.id, true);
    let change = with_cores(1);
    rig.resize(holder.id, &Resize { placements: vec![change], ..Resize::default() }).unwrap();
    rig.report(report(node("a", 8))).unwrap();
    assert_eq!(rig.alerts(&holder), [AlertKind::Idle]);
    rig.set_idle(holder.id, false);
    assert_eq!(rig.alerts(&holder), []);
}
