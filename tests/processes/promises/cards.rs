//! Conserved, for cards: a grant is of cards that its work can really use, and of all that it says.

use allotment_tests::pb::{ErrorReason, RejectionKind};
use allotment_tests::*;
use tonic::Code;

fn ids(allocation: &pb::Allocation) -> Vec<&str> {
    allocation.placements.iter().flat_map(|it| &it.gpus).map(|gpu| gpu.id.as_str()).collect()
}

/// With process 4242 of ada on the second of two cards.
fn intruded() -> pb::NodeCapacity {
    let mut gpus = gpus(2);
    gpus[1].intruders.push(pb::Intruder { pid: 4242, user: "ada".into(), command: "python".into() });
    pb::NodeCapacity { gpus, ..node("a", 8) }
}

#[tokio::test]
async fn one_process_gets_no_two_mig_instances_unless_it_names_their_model() {
    let broker = Broker::start("").await;
    let instance = |card: pb::GpuDevice| pb::GpuDevice {
        id: format!("MIG-{}", card.index),
        model: "A100-1g.10gb".into(),
        ..card
    };
    broker
        .report([pb::NodeCapacity { gpus: gpus(6).into_iter().map(instance).collect(), ..node("a", 8) }])
        .await;
    assert_eq!(broker.rejection(cards(2)).await.kind(), RejectionKind::Never);
    broker.run("request --processes 2 --gpus-per-process 2").await.exits(4);
    broker.run("request --processes 2 --gpus-per-process 1").await.exits(0);
    broker.run("request --gpus 2 --gpu-model A100-1g.10gb").await.exits(0);
    let one = broker.grant(cards(1)).await;
    broker.run(&format!("resize {} --gpus 2", one.id)).await.exits(2).complains(&["MIG"]);

    broker.report([pb::NodeCapacity { gpus: gpus(2), ..node("b", 8) }]).await;
    assert_eq!(ids(&broker.grant(cards(2)).await), ["GPU-0", "GPU-1"]);
}

#[tokio::test]
async fn a_whole_node_waits_for_its_intruder_and_then_has_every_card() {
    let broker = Broker::start("").await;
    let mut agent = broker.report([intruded()]).await;
    let whole = pb::ResourceRequest { exclusive: true, ..cores(1) };
    let rejection = broker.rejection(whole.clone()).await;
    assert_eq!((rejection.kind(), rejection.intrusions.len()), (RejectionKind::NotNow, 1));

    let waiting = broker.enqueue("whole", whole).await;
    agent.beat([pb::NodeCapacity { gpus: gpus(2), ..node("a", 8) }]).await.unwrap();
    broker.comes_to(1, 0).await;
    let granted = broker.collect(&waiting.id).await.unwrap().result;
    let Some(pb::request_resources_response::Result::Allocation(granted)) = granted else {
        panic!("{granted:?}")
    };
    assert_eq!(ids(&granted), ["GPU-0", "GPU-1"]);
}

#[tokio::test]
async fn only_the_owner_of_an_intruding_process_can_claim_its_card() {
    let mut broker = Broker::start("").await;
    broker.report([intruded()]).await;
    broker.grant(cards(1)).await;
    broker.enqueue("blocked", cards(1)).await;
    let claim = |user: &str, claim_pid| pb::ResourceRequest { user: user.into(), claim_pid, ..cores(1) };
    for refused in
        [claim("bob", 4242), claim("ada", 1), pb::ResourceRequest { exclusive: true, ..claim("ada", 4242) }]
    {
        assert_refused(broker.request(refused).await, Code::InvalidArgument, ErrorReason::InvalidField);
    }
    broker.run("quota set lab --gpus 0").await.exits(0);
    broker.run("request --claim 4242 --user ada --tenant lab").await.exits(4).prints(&["quota"]);

    let claimed = broker.run("request --claim 4242 --user ada --json").await.exits(0).json();
    broker.kill_and_boot().await;
    let claimed = broker.allocation(claimed["allocation"]["id"].as_str().unwrap()).await.unwrap();
    assert_eq!(ids(&claimed), ["GPU-1"]);
    assert_refused(
        broker.request(claim("ada", 4242)).await,
        Code::InvalidArgument,
        ErrorReason::InvalidField,
    );
}
