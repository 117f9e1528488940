//! What allocations use of their cards.

use allotment_tests::pb::{NodeState, RuleStatus};

use super::*;

const MIB: i64 = 1 << 20;

impl Rig {
    /// Waits until the allocation uses these thousandths of a card, and these MiB.
    async fn uses(&self, held: &pb::Allocation, millis: Option<i64>, mib: Option<i64>) {
        eventually(&format!("{} to use {millis:?} and {mib:?} MiB", held.id), async || {
            let used = self.broker.allocation(&held.id).await.unwrap().used?;
            ((used.gpu_millis, used.gpu_memory_bytes) == (millis, mib.map(|mib| mib * MIB))).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_card_at_five_percent_trips_low_utilization_and_a_busy_one_does_not() {
    let rig = Rig::new("card 0 busy=5 used=300; card 1 busy=95 used=70000").await;
    let _agent = rig.agent("").await;
    let mut ids = Vec::new();
    for _ in 0..2 {
        let answer =
            rig.broker.run("request --gpus 1 --rule LowGPUUtilization:patience=8,window=8 --json").await;
        ids.push(answer.exits(0).json()["allocation"]["id"].as_str().unwrap().to_owned());
    }
    for (id, millis, mib, status) in
        [(&ids[0], 50, 300, RuleStatus::IssuesFound), (&ids[1], 950, 70000, RuleStatus::NoIssuesFound)]
    {
        rig.uses(&rig.broker.allocation(id).await.unwrap(), Some(millis), Some(mib)).await;
        let report = async || {
            let request = pb::GetReportRequest { id: id.clone(), with_files: false };
            rig.broker.launcher().get_report(request).await.unwrap().into_inner()
        };
        eventually("enough samples", async || (report().await.samples > 20).then_some(())).await;
        rig.broker.release(id).await.unwrap();
        assert_eq!(report().await.allocation.unwrap().verdicts[0].status(), status);
    }
}

#[tokio::test]
async fn a_shared_card_is_divided_by_process_where_the_driver_allows() {
    let rig = Rig::new("card 0").await;
    let _agent = rig.agent(QUARTERS).await;
    let (first, second) =
        (rig.broker.grant(card_fraction(500)).await, rig.broker.grant(card_fraction(250)).await);
    let idle = rig.broker.grant(card_fraction(250)).await;
    let clients = [&first, &first, &second].map(|held| Client::start("train", Some(held)));
    let [a, b, c] = clients.each_ref().map(|client| client.pid);
    let card =
        format!("card 0 busy=70 used=9000 computing={a}:40:1000,{b}:0:500,{c}:25:64 drawing={a}:0:1000");
    rig.set(&card);
    rig.uses(&first, Some(400), Some(1500)).await;
    rig.uses(&second, Some(250), Some(64)).await;
    rig.uses(&idle, Some(0), Some(0)).await;

    rig.set(&format!("{card} undivided=1"));
    rig.uses(&first, None, Some(1500)).await;
}

#[tokio::test]
async fn a_driver_that_garbles_its_lists_of_processes_is_not_asked_for_them() {
    let rig = Rig::new("driver version=535.54.03; card 0; card 1").await;
    let mut agent = rig.agent(QUARTERS).await;
    agent.says("535.54.03 garbles").await;
    let (part, whole) = (rig.broker.grant(card_fraction(500)).await, rig.broker.grant(cards(1)).await);
    let client = Client::start("train", Some(&part));
    rig.set(&format!("card 0 busy=70 used=900 computing={}:40:900; card 1 busy=20 used=30", client.pid));
    rig.uses(&whole, Some(200), Some(30)).await;
    rig.uses(&part, None, None).await;
}

#[tokio::test]
async fn mps_clients_and_mig_instances_have_memory_and_no_utilization() {
    let rig = Rig::new("card 0; card 1 mig=1 slots=1 used=77").await;
    let _agent = rig.agent("--share-gpu 0=mps:4").await;
    let (part, instance) = (rig.broker.grant(card_fraction(250)).await, rig.broker.grant(cards(1)).await);
    let clients = [Client::start("nvidia-cuda-mps-server", None), Client::start("train", Some(&part))];
    let [server, client] = clients.each_ref().map(|client| client.pid);
    rig.set(&format!(
        "card 0 busy=60 computing={server}:60:30 mps={client}:0:800; card 1 mig=1 slots=1 used=77"
    ));
    rig.uses(&part, None, Some(800)).await;
    rig.uses(&instance, None, Some(77)).await;
}

#[tokio::test]
async fn use_of_anothers_card_shows_for_both() {
    let rig = Rig::new("card 0").await;
    let _agent = rig.agent("").await;
    let (holder, guest) = (rig.broker.grant(cards(1)).await, rig.broker.grant(cores(1)).await);
    let client = Client::start("train", Some(&guest));
    rig.set(&format!("card 0 busy=30 used=200 computing={}:30:100", client.pid));
    rig.uses(&guest, Some(300), Some(100)).await;
    rig.uses(&holder, Some(300), Some(200)).await;
}

#[tokio::test]
async fn a_card_that_hangs_is_unmeasured_and_holds_up_nothing_else() {
    let rig = Rig::new("card 0 busy=10; card 1 busy=20").await;
    let mut agent = rig.agent("").await;
    let (hung, sound) = (rig.broker.grant(cards(1)).await, rig.broker.grant(cards(1)).await);
    rig.uses(&hung, Some(100), Some(0)).await;

    rig.set("card 0 busy=10 hang=1; card 1 busy=30");
    rig.uses(&hung, None, None).await;
    rig.uses(&sound, Some(300), Some(0)).await;
    let _client = Client::start("train", Some(&hung));
    let memory =
        async || rig.broker.allocation(&hung.id).await?.used?.memory_bytes.filter(|bytes| *bytes > 0);
    eventually("the memory of a new process", memory).await;
    assert_eq!(rig.broker.node("a").await.unwrap().state(), NodeState::Ready);
    assert!(agent.is_running());
    agent.terminate().await.exits(0);
}

#[tokio::test]
async fn work_that_cannot_be_found_does_not_pass_for_idle() {
    let rig = Rig::new("card 0").await;
    let _agent = rig.agent(QUARTERS).await;
    let held = rig.broker.grant(card_fraction(500)).await;
    rig.uses(&held, Some(0), Some(0)).await;
    let launcher = Client::start("launcher", None);
    rig.set(&format!("card 0 busy=90 computing={}:90:100", launcher.pid));
    rig.uses(&held, None, None).await;
    assert_eq!(rig.broker.allocation(&held.id).await.unwrap().used.unwrap().cpu_millis, None);
}
