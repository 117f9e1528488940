//! Which devices an agent offers, and what it says of them.

use super::*;

#[tokio::test]
async fn the_loader_finds_the_library_and_cards_are_described() {
    let rig = Rig::new("card 7; card 3 gib=24 plain=1 name=NVIDIA GeForce RTX 4090").await;
    let _agent =
        rig.join(rig.bare_command("a", "").env("LD_LIBRARY_PATH", rig.broker.sandbox.path(""))).await;

    let card = |card, index, model: &str, gib| pb::GpuDevice {
        id: uuid(card),
        index,
        model: model.into(),
        memory_bytes: gib * GIB,
        ..Default::default()
    };
    let node = rig.broker.node("a").await.unwrap();
    assert_eq!(node.gpus, [card(7, 0, "A100", 80), card(3, 1, "RTX 4090", 24)]);
    assert_eq!(node.labels["gpu.product"], "NVIDIA A100-SXM4-80GB, NVIDIA GeForce RTX 4090");
}

#[tokio::test]
async fn it_says_nothing_of_nvml_unless_that_fails() {
    let rig = Rig::new("card 0").await;
    // The machine's own library, which most do not have.
    let agent = rig.join(&mut rig.bare_command("a", "")).await;
    assert!(!ids(&rig.gpus("a").await).contains(&uuid(0)));
    assert!(!agent.stderr().contains("NVML"), "{}", agent.stderr());

    rig.broker.sandbox.write(LIBRARY, "not a library");
    let agent = rig.join(rig.bare_command("b", "").env("LD_LIBRARY_PATH", rig.broker.sandbox.path(""))).await;
    assert!(agent.stderr().contains("NVML fails"), "{}", agent.stderr());
    assert_eq!(rig.gpus("b").await, []);
}

#[tokio::test]
async fn a_failing_library_is_named_once_and_tried_again() {
    let rig = Rig::new("driver init=9; card 0; card 1").await;
    let agent = rig.join(rig.command("a", "").env("CUDA_VISIBLE_DEVICES", "1")).await;
    rig.probed().await;
    assert_eq!(rig.gpus("a").await, []);
    assert_eq!(agent.stderr().matches("driver is not loaded").count(), 1, "{}", agent.stderr());

    // A count is the operator's word, and its ids must not change under their holders.
    let _declared = rig.join(&mut rig.command("b", "--gpus 2")).await;
    rig.set("card 0; card 1");
    rig.shows(&[1], &[]).await;
    rig.probed().await;
    assert_eq!(ids(&rig.gpus("b").await), ["0", "1"]);
}

#[tokio::test]
async fn exactly_the_visible_devices_are_offered_by_uuid() {
    let rig = Rig::new(&(plain_cards(0..7) + "card 7 mig=1 slots=0x5")).await;
    let instances = ["MIG-cd70-77aa".to_owned(), "MIG-cd72-77aa".to_owned()];
    for (name, visible, offered) in [
        ("indexes", "4,5,6", &[4, 5, 6].map(uuid)[..]),
        ("uuids", "GPU-ab1-5f2c, GPU-ab3-5f2c", &[1, 3].map(uuid)),
        ("prefixes", "GPU-ab2,gpu-AB5,2", &[2, 5].map(uuid)),
        ("instance", "MIG-cd72", &instances[1..]),
        ("parent", "7", &instances),
        ("cut", "1,-1,2", &[uuid(1)]),
        ("empty", "", &[]),
    ] {
        let _agent = rig.join(rig.command(name, "").env("CUDA_VISIBLE_DEVICES", visible)).await;
        assert_eq!(ids(&rig.gpus(name).await), offered, "{visible}");
    }

    let mut agent = rig.join(rig.command("typo", "").env("CUDA_VISIBLE_DEVICES", "0,GPU-ff")).await;
    agent.says("\"GPU-ff\", which is no GPU of this machine").await;
    assert_eq!(ids(&rig.gpus("typo").await), [uuid(0)]);
    let vague = Process::spawn(rig.command("vague", "").env("CUDA_VISIBLE_DEVICES", "GPU-ab"));
    vague.finish().await.exits(2).complains(&["CUDA_VISIBLE_DEVICES", "several UUIDs"]);
}

#[tokio::test]
async fn an_index_keeps_its_card_when_the_others_shift() {
    let rig = Rig::new(&plain_cards(0..4)).await;
    let _agent = rig.join(rig.command("a", "").env("CUDA_VISIBLE_DEVICES", "1,2")).await;
    rig.set(&plain_cards([0, 2, 3]));
    assert_eq!(rig.shows(&[2], &[]).await[0].index, 1);
}

#[tokio::test]
async fn the_order_is_labelled_only_while_cuda_surely_numbers_the_cards_alike() {
    let rig = Rig::new("card 0; card 1").await;
    // The cards that it does not offer count too.
    let _agent = rig.join(rig.command("a", "").env("CUDA_VISIBLE_DEVICES", "1")).await;
    let becomes = async |machine: &str, order: Option<&str>| {
        rig.set(machine);
        let label = async || rig.broker.node("a").await.unwrap().labels.remove("gpu.order");
        let what = format!("the order {order:?} of `{machine}`");
        eventually(&what, async || (label().await.as_deref() == order).then_some(())).await;
    };
    for doubtful in [
        "card 0 bus=9; card 1",
        "card 0 plain=1; card 1",
        "card 0 mig=1 slots=1; card 1",
        "card 0 lost=1; card 1",
        "card 0 ecc=1; card 1",
        "card 0; card 1; card 2 lost=1",
        "driver count=999; card 0; card 1",
    ] {
        becomes("card 0; card 1", Some("pci")).await;
        becomes(doubtful, None).await;
    }
    becomes("card 0; card 1", Some("pci")).await;
    let _declared = rig.join(&mut rig.command("b", "--gpus 3")).await;
    assert!(!rig.broker.node("b").await.unwrap().labels.contains_key("gpu.order"));
}

#[tokio::test]
async fn a_jetsons_card_gets_the_prefix_and_may_be_named_without_it() {
    let (rig, id) = (Rig::new("driver serial=7 bare=1; card 0 plain=1").await, long_uuid(7, 0));
    let _agent = rig.agent(&format!("--share-gpu {}=mps:2", &id["GPU-".len()..])).await;
    let node = rig.broker.node("a").await.unwrap();
    assert_eq!((ids(&node.gpus), &*node.labels["gpu.order"]), (vec![id], "pci"));
    assert!(node.gpus[0].sharing.is_some());
}

#[tokio::test]
async fn a_split_card_offers_its_instances_and_not_itself() {
    let rig = Rig::new("card 0 mig=1 slots=0x49; card 1 mig=1; card 2").await;
    let mut agent = rig.agent("").await;
    agent.says("a process can use only one").await;
    agent.says("GPU 1 has MIG on and no instances").await;

    let gpus = rig.gpus("a").await;
    assert_eq!(ids(&gpus), ["MIG-cd00-77aa", "MIG-cd03-77aa", "MIG-cd06-77aa", &uuid(2)]);
    assert_eq!((&*gpus[2].model, gpus[2].memory_bytes, gpus[2].index), ("A100-1g.10gb", 10 * GIB, 0));
    rig.broker.run("request --gpus 2 --gpu-model A100").await.exits(4);
    rig.broker
        .run("request --gpus 1 --gpu-model a100-1g.10gb --select gpu.mig")
        .await
        .exits(0)
        .prints(&["MIG-cd0"]);

    rig.set("card 0 mig=1 slots=0x49 lost=1; card 1; card 2");
    let health = async || Vec::from_iter(rig.gpus("a").await.iter().map(|gpu| gpu.unhealthy));
    let expected = [true, true, true, false, false];
    eventually("the instances to fail with their card", async || (health().await == expected).then_some(()))
        .await;
}

#[tokio::test]
async fn flags_override_what_nvml_says() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent("--gpus 1 --gpu-model big --gpu-memory 70G --label gpu.product=ours").await;
    let node = rig.broker.node("a").await.unwrap();
    assert_eq!(ids(&node.gpus), [uuid(0)]);
    assert_eq!((&*node.gpus[0].model, node.gpus[0].memory_bytes), ("big", 70 * GIB));
    assert_eq!(node.labels["gpu.product"], "ours");

    let _more = rig.join(&mut rig.command("more", "--gpus 3")).await;
    assert_eq!(ids(&rig.gpus("more").await), [&uuid(0), &uuid(1), "2"]);
    let _none = rig.join(&mut rig.command("none", "--gpus 0")).await;
    assert_eq!(rig.gpus("none").await, []);
    let mut command = rig.bare_command("blind", "--no-nvml --gpus 1");
    let _blind = rig.join(command.env("LD_LIBRARY_PATH", rig.broker.sandbox.path(""))).await;
    assert_eq!(ids(&rig.gpus("blind").await), ["0"]);
}

#[tokio::test]
async fn a_card_may_be_shared_in_its_own_way_or_not_at_all() {
    let rig = Rig::new("card 0; card 1; card 2; card 3 mig=1 slots=3").await;
    let _agent = rig
        .agent(
            "--gpu-sharing time-sharing --max-clients-per-gpu 8 --share-gpu 1=MPS:4 --share-gpu GPU-ab2=off \
             --share-gpu MIG-cd31=off --share-gpu 3=time_sharing:2",
        )
        .await;
    let mps =
        pb::GpuSharingConfig { gpu_sharing_strategy: pb::GpuSharingStrategy::Mps.into(), ..time_sharing(4) };
    assert_eq!(
        Vec::from_iter(rig.gpus("a").await.iter().map(|gpu| gpu.sharing)),
        [Some(time_sharing(8)), Some(mps), None, Some(time_sharing(2)), None]
    );
}

#[tokio::test]
async fn bad_flags_are_refused_with_their_cause() {
    let broker = Broker::stopped("");
    for (flags, cause) in [
        ("--share-gpu 0=mps", "GPU=mps:N"),
        ("--share-gpu 0=mps:0", "1 to 1000"),
        ("--share-gpu 0=fair:2", "GPU=time-sharing:N"),
        ("--share-gpu first=off", "an index or a UUID"),
        ("--share-gpu 0=off --share-gpu 0=mps:2", "more than once"),
        ("--no-nvml --gpus 2 --share-gpu 2=mps:2", "no GPU of this machine"),
        ("--no-nvml --share-gpu 0=mps:2", "add --gpus N"),
        ("--nvml-library missing.so", "no such file"),
        ("--gpu-probe-period 0s", "longer than zero"),
    ] {
        broker.run(&format!("agent {flags}")).await.exits(2).complains(&[cause]);
    }
}
