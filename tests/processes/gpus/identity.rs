//! A card is granted once, whatever it is called and whoever offers it.

use allotment_tests::pb::{NodeState, RejectionKind};

use super::*;

impl Rig {
    async fn free_gpu_millis(&self) -> i64 {
        self.broker.node("a").await.unwrap().available.unwrap().gpu_millis
    }

    /// `allot up` of a user with a home and a temporary directory of their own.
    fn up(&self, user: &Sandbox, visible: &str, flags: &str) -> Process {
        let path = |name| self.broker.sandbox.path(name);
        let mut command =
            user.command(&format!("up --cpus 1 --nvml-library {} {flags}", path(LIBRARY).display()));
        command.env("NVML_MACHINE", path("machine")).env("NVML_ROUNDS", path("rounds"));
        Process::spawn(command.env("CUDA_VISIBLE_DEVICES", visible))
    }
}

#[tokio::test]
async fn cards_that_return_under_other_ids_wait_for_their_grants() {
    const DECLARED: &str = "--no-nvml --gpus 2";
    let (whole, split) = ("card 0; card 1", "card 0 mig=1 slots=1; card 1 mig=1 slots=1");
    let mut rig = Rig::new(whole).await;
    let mut agent = rig.join(&mut rig.bare_command("a", DECLARED)).await;
    // With what is free once the first of two grants has ended. Declared cards have no known order.
    for (machine, flags, free) in
        [(whole, "", 1000), (split, "", 1000), (whole, "", 1000), (whole, DECLARED, 0)]
    {
        let held = [rig.broker.grant(cards(1)).await, rig.broker.grant(cards(1)).await];
        agent.terminate().await.exits(0);
        rig.set(machine);
        agent =
            rig.join(rig.bare_command("a", flags).env("LD_LIBRARY_PATH", rig.broker.sandbox.path(""))).await;
        assert_eq!(rig.broker.rejection(cards(1)).await.kind(), RejectionKind::NotNow, "{machine} {flags}");
        rig.broker.run("nodes").await.exits(0).prints(&["0/2", "withheld"]);

        rig.broker.release(&held[0].id).await.unwrap();
        rig.broker.kill_and_boot().await;
        assert_eq!(rig.free_gpu_millis().await, free, "{machine} {flags}");
        rig.broker.rejection(cards(2)).await;
        rig.broker.release(&held[1].id).await.unwrap();
        assert_eq!(rig.free_gpu_millis().await, 2000);
        // It has reached the new broker, and so can take its leave.
        eventually("the agent's return", async || {
            (agent.stderr().matches("reporting").count() > 1).then_some(())
        })
        .await;
    }
    rig.broker.audit().await;
}

#[tokio::test]
async fn a_card_is_on_one_node_at_a_time() {
    let serial = fresh_serial();
    let rig = Rig::new(&format!("driver serial={serial}; card 0; card 1")).await;
    let first = rig.agent("").await;
    let second = Process::spawn(&mut rig.command("b", "")).finish().await;
    second.exits(1).complains(&[&long_uuid(serial, 0), "the node \"a\"", "CUDA_VISIBLE_DEVICES"]);

    // The first gives a card up while it is granted, and then stops.
    let held = rig.broker.grant(cards(1)).await;
    first.terminate().await.exits(0);
    let first = rig.join(rig.command("a", "").env("CUDA_VISIBLE_DEVICES", "1")).await;
    first.terminate().await.exits(0);
    let mut second = Process::spawn(&mut rig.command("b", ""));
    second.says("is granted on the node \"a\"").await;
    assert_eq!(rig.broker.node("b").await, None);

    rig.broker.release(&held.id).await.unwrap();
    rig.broker.node_becomes("b", NodeState::Ready).await;
    Process::spawn(&mut rig.command("a", "")).finish().await.exits(1).complains(&["the node \"b\""]);
}

#[tokio::test]
async fn a_second_up_is_led_to_the_broker_that_has_its_cards() {
    let rig = Rig::new(&format!("driver serial={}; card 0; card 1; card 2", fresh_serial())).await;
    let (ada, bob) = (Sandbox::default(), Sandbox::default());
    let mut first = rig.up(&ada, "0", "--listen 127.0.0.1:0");
    let address = first.listening().await;
    // It need not answer.
    first.signal(Signal::STOP);
    for listen in [&address, "127.0.0.1:0"] {
        let second = rig.up(&bob, "1,0", &format!("--listen {listen}")).finish().await;
        second.exits(1).complains(&["GPU 0", &format!("nodes --broker {address}")]);
    }

    let _agent = rig.join(rig.command("a", "").env("CUDA_VISIBLE_DEVICES", "2")).await;
    let beside_a_cluster = rig.up(&bob, "2", "--listen 127.0.0.1:0").finish().await;
    beside_a_cluster.exits(1).complains(&["GPU 2", rig.broker.address()]);

    drop(first);
    rig.up(&bob, "0,1", "--listen 127.0.0.1:0").says("Allotment is up").await;
}
