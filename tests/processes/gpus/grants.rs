//! Requests for detected cards, and for parts of them.

use allotment_tests::pb::RejectionKind;

use super::*;

impl Rig {
    /// The one card that `allot request` gets with these flags, and the thousandths of it.
    async fn part(&self, flags: &str) -> (String, i64) {
        let answer = self.broker.run(&format!("request {flags} --json")).await.exits(0).json();
        let gpu = &answer["allocation"]["placements"][0]["gpus"][0];
        (gpu["id"].as_str().unwrap().to_owned(), gpu["millis"].as_i64().unwrap())
    }
}

#[tokio::test]
async fn eight_quarters_fill_two_cards_and_the_ninth_is_told_why_not() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent(QUARTERS).await;
    for holder in 0..8 {
        assert_eq!(rig.part("--gpus 0.25").await, (uuid(holder / 4), 250));
    }
    rig.broker.run("request --gpus 0.25").await.exits(3).prints(&["0.25 GPU free on a single shared card"]);
    assert_eq!(rig.broker.node("a").await.unwrap().available.unwrap().gpu_millis, 0);
    rig.broker.audit().await;
}

#[tokio::test]
async fn a_fraction_takes_the_fullest_card_that_holds_all_of_it() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent(QUARTERS).await;
    let first = rig.broker.grant(card_fraction(600)).await;
    assert_eq!(rig.part("--gpus 0.6").await.0, uuid(1));

    // The node has 0.8 left, and no card has 0.5.
    let rejection = rig.broker.rejection(card_fraction(500)).await;
    assert_eq!(rejection.kind(), RejectionKind::NotNow);
    assert!(rejection.message.contains("0.5 GPU free on a single shared card"), "{rejection:?}");
    rig.broker.release(&first.id).await.unwrap();
    assert_eq!(rig.part("--gpus 0.3").await.0, uuid(1));
    assert_eq!(rig.part("--gpus 1").await, (uuid(0), 1000));
}

#[tokio::test]
async fn two_gpus_of_a_time_shared_node_are_two_cards() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent(QUARTERS).await;
    assert_eq!(rig.broker.rejection(cards(3)).await.kind(), RejectionKind::Never);
    assert_eq!(granted(&rig.broker.grant(cards(2)).await), [0, 1].map(uuid));
}

#[tokio::test]
async fn shares_and_memory_are_parts_of_a_shared_card() {
    let rig = Rig::new("card 0; card 1 gib=40").await;
    let _agent = rig.agent("--share-gpu 1=mps:8").await;
    assert_eq!(rig.part("--gpu-shares 3").await, (uuid(1), 375));
    assert_eq!(rig.part("--gpu-memory 10G").await, (uuid(1), 250));
    rig.broker.run("request --gpu-shares 4").await.exits(3);
    rig.broker.run("request --gpu-memory 20G").await.exits(3);
    rig.broker.run("request --gpu-shares 9").await.exits(4);
    assert_eq!(rig.part("--gpus 1 --gpu-memory 60G").await, (uuid(0), 1000));
}

#[tokio::test]
async fn any_model_of_a_list_will_do() {
    let rig = Rig::new("card 0 name=Tesla T4; card 1 name=NVIDIA H100 80GB HBM3; card 2").await;
    let _agent = rig.agent("").await;
    assert_eq!(rig.part("--gpus 1 --gpu-model a100").await.0, uuid(2));
    assert_eq!(rig.part("--gpus 1 --gpu-model A100,H100").await.0, uuid(1));
    rig.broker.run("request --gpus 1 --gpu-model A100,H100").await.exits(3);
    rig.broker.run("request --gpus 1 --gpu-model A10").await.exits(4).prints(&["model"]);
}

#[tokio::test]
async fn several_cards_are_linked_ones() {
    // A pair, three behind a switch, one with no NVLink, and one whose links are down.
    let rig = Rig::new(
        "card 0; card 1 fabric=2 unplugged=1; card 2 fabric=2; card 3 fabric=1; card 4 fabric=2; \
         card 5 fabric=1; card 6 fabric=2",
    )
    .await;
    let _agent = rig.agent("").await;
    let links: [&[u32]; 7] = [&[], &[], &[4, 6], &[5], &[2, 6], &[3], &[2, 4]];
    for (gpu, peers) in rig.gpus("a").await.iter().zip(links) {
        assert_eq!(gpu.links, Vec::from_iter(peers.iter().copied().map(uuid)), "{}", gpu.id);
    }
    assert_eq!(granted(&rig.broker.grant(cards(3)).await), [2, 4, 6].map(uuid));
    assert_eq!(granted(&rig.broker.grant(cards(2)).await), [3, 5].map(uuid));
    // Links are a preference.
    assert_eq!(granted(&rig.broker.grant(cards(2)).await), [0, 1].map(uuid));
}

#[tokio::test]
async fn changing_the_sharing_under_live_grants_loses_nothing() {
    let rig = Rig::new("card 0").await;
    let mut agent = rig.agent(QUARTERS).await;
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(rig.broker.grant(card_fraction(200)).await);
    }

    for (flags, has_room) in [
        ("--share-gpu 0=mps:2", false),
        ("", false),
        (&format!("{QUARTERS} --share-gpu 0=off"), false),
        ("--share-gpu 0=mps:10", true),
    ] {
        agent.terminate().await.exits(0);
        agent = rig.agent(flags).await;
        let picture = rig.broker.audit().await;
        assert!(held.iter().all(|grant| picture.allocations[&grant.id] == *grant), "{flags}");
        assert_eq!(rig.broker.node("a").await.unwrap().available.unwrap().gpu_millis, 400);
        rig.broker.rejection(cards(1)).await;
        rig.broker.rejection(card_fraction(401)).await;
        if has_room {
            held.push(rig.broker.grant(card_fraction(400)).await);
        } else {
            rig.broker.rejection(card_fraction(100)).await;
        }
    }
    for grant in held {
        rig.broker.release(&grant.id).await.unwrap();
    }
    rig.broker.grant(cards(1)).await;
}

#[tokio::test]
async fn a_command_gets_its_card_by_uuid_with_the_limits_of_mps() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent("--share-gpu 1=mps:4").await;
    let mut command = rig.broker.command("run --node a --gpu-shares 1");
    Process::spawn(command.args(["--", "/usr/bin/env"])).finish().await.exits(0).prints(&[
        &format!("CUDA_VISIBLE_DEVICES={}\n", uuid(1)),
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25\n",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=20480M\n",
    ]);
}

#[tokio::test]
async fn a_command_gets_its_card_by_index_while_the_cards_are_in_pci_order() {
    for (machine, visible) in
        [("card 0; card 1 gib=40", "1".to_owned()), ("card 0 bus=9; card 1 gib=40", uuid(1))]
    {
        let rig = Rig::new(machine).await;
        let _agent = rig.agent("").await;
        rig.part("--gpus 1 --gpu-memory 60G").await;
        let mut command = rig.broker.command("run --gpus 1");
        Process::spawn(command.args(["--", "/usr/bin/env"]))
            .finish()
            .await
            .exits(0)
            .prints(&[&format!("CUDA_VISIBLE_DEVICES={visible}\n"), &format!("ALLOT_GPUS={}\n", uuid(1))]);
    }
}
