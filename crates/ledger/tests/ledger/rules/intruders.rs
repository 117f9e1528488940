//! Cards that a process uses without a grant.

use super::gpus::{cards, fraction, gpu_node, ids};
use super::*;

/// With a process on each of the cards at those positions.
fn intruded(mut node: NodeCapacity, cards: impl IntoIterator<Item = usize>) -> NodeCapacity {
    for at in cards {
        let intruder = Intruder { pid: 100 + at as u32, user: "eve".into(), command: "miner".into() };
        node.gpus[at].intruders = [intruder].into();
    }
    node
}

fn named(rejection: &Rejection) -> Vec<(&str, &str)> {
    rejection.intrusions.iter().map(|it| (it.node.as_str(), it.gpu.as_str())).collect()
}

#[test]
fn an_intruded_card_gets_no_grant_of_any_kind_until_it_clears() {
    let mut rig = Rig::new([intruded(gpu_node(2, Some(4)), [0])]);
    for request in [cards(1), fraction(250)] {
        let granted = rig.grant(&request);
        assert_eq!(ids(&granted), ["g1"]);
        rig.release(granted.id).unwrap();
    }
    for request in [cards(2), gang_of(2, cards(1)), asking(Demand { exclusive: true, ..Demand::one_core() })]
    {
        let rejection = rig.reject(&request);
        assert_eq!((rejection.kind, named(&rejection)), (RejectionKind::NotNow, vec![("a", "g0")]));
    }
    rig.report(report(gpu_node(2, Some(4)))).unwrap();
    assert_eq!(ids(&rig.grant(cards(2))), ["g0", "g1"]);
}

#[test]
fn never_counts_an_intruded_card_and_blames_nobody() {
    let rejection = Rig::new([intruded(gpu_node(2, None), [0, 1])]).reject(cards(3));
    assert_eq!((rejection.kind, named(&rejection)), (RejectionKind::Never, vec![]));
    assert!(rejection.to_string().ends_with("has 2 of the 3 whole GPUs needed"), "{rejection}");
}

#[test]
fn the_holder_of_an_intruded_card_keeps_it_without_an_alert_and_cannot_grow_on_it() {
    let mut rig = Rig::new([gpu_node(1, Some(4))]);
    let holder = rig.grant(fraction(250));
    rig.report(report(intruded(gpu_node(1, Some(4)), [0]))).unwrap();
    rig.restart();
    assert_eq!(rig.alerts(&holder), []);
    let to = |millis| {
        let change = PlacementChange { gpu: Some(GpuMillis(millis)), ..PlacementChange::default() };
        Resize { fingerprint: millis, placements: vec![change], ..Resize::default() }
    };
    let Ok(Decision::Rejected(rejection)) = rig.resize(holder.id, &to(500)) else { panic!("it grows") };
    assert_eq!((rejection.kind, named(&rejection)), (RejectionKind::NotNow, vec![("a", "g0")]));
    assert!(matches!(rig.resize(holder.id, &to(100)), Ok(Decision::Granted(_))));
}

#[test]
fn an_intruder_is_not_named_where_cards_are_to_spare() {
    let mut rig = Rig::new([intruded(gpu_node(2, None), [0])]);
    rig.grant(cores(64));
    assert_eq!(named(&rig.reject(cards(1))), []);
}

#[test]
fn a_rejection_names_eight_intruders_at_most_and_their_text_cannot_steer_a_terminal() {
    let mut node = intruded(gpu_node(12, None), 0..12);
    node.gpus[0].intruders[0].command = "x\x1b[2J\n".into();
    let rejection = Rig::new([node]).reject(cards(1));
    assert_eq!(rejection.intrusions.len(), 8);
    let first = "In use without a grant: GPU g0 of a by process 100 (x\\u{1b}[2J\\n) of user eve; GPU g1";
    assert!(rejection.to_string().contains(first), "{rejection}");
}
