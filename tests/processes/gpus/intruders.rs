//! Processes that use a card without a grant.

use super::*;

impl Rig {
    /// Waits until the cards of the node `a` have intruders with these ids.
    async fn accuses(&self, expected: &[&[u32]]) -> Vec<pb::GpuDevice> {
        eventually(&format!("the intruders {expected:?}"), async || {
            let gpus = self.gpus("a").await;
            let pids =
                gpus.iter().map(|gpu| Vec::from_iter(gpu.intruders.iter().map(|intruder| intruder.pid)));
            pids.eq(expected.iter().copied()).then_some(gpus)
        })
        .await
    }
}

#[tokio::test]
async fn an_intruder_is_named_and_keeps_its_card_from_grants_until_it_leaves() {
    let rig = Rig::new("card 0; card 1").await;
    let mut agent = rig.agent("").await;
    let intruder = Client::start("/opt/bin/miner", None);
    rig.set(&format!("card 0 busy=99 computing={}:99:100; card 1", intruder.pid));
    rig.accuses(&[&[intruder.pid], &[]]).await;
    agent.says("without a grant").await;
    // Probes rewrite the report.
    rig.probed().await;

    let user = String::from_utf8(Command::new("id").arg("-un").output().unwrap().stdout).unwrap();
    let named = ["miner", user.trim(), &intruder.pid.to_string()];
    assert_eq!(granted(&rig.broker.grant(cards(1)).await), [uuid(1)]);
    assert!(!rig.broker.run("nodes").await.exits(0).prints(&named).stdout.contains("/opt"));
    rig.broker.run("request --gpus 1").await.exits(3).prints(&named);
    assert_eq!(agent.stderr().matches("without a grant").count(), 1);

    rig.set("card 0; card 1");
    rig.accuses(&[&[], &[]]).await;
    assert_eq!(granted(&rig.broker.grant(cards(1)).await), [uuid(0)]);
}

#[tokio::test]
async fn holders_and_daemons_are_no_intruders_and_work_that_outlives_its_grant_is() {
    let rig = Rig::new(&plain_cards(0..4)).await;
    let agent = rig.agent("--share-gpu 1=time-sharing:4 --gpu-ignore-process backup-agent").await;
    let (part, whole) = (rig.broker.grant(card_fraction(250)).await, rig.broker.grant(cards(1)).await);
    assert_eq!((granted(&whole), granted(&part)), (vec![uuid(0)], vec![uuid(1)]));
    let clients = [
        Client::start("unmarked", None),
        Client::start("train", Some(&part)),
        Client::start("/usr/lib/xorg/Xorg", None),
        Client::start("backup-agent", None),
    ];
    let [unmarked, sharer, xorg, ignored] = clients.each_ref().map(|client| client.pid);
    rig.set(&format!(
        "card 0 computing={unmarked}:0:1; card 1 computing={sharer}:0:1; \
         card 2 drawing={xorg}:0:1 computing={ignored}:0:1; card 3 computing={sharer}:0:1"
    ));
    // The last card is looked at last, so the others have had their turn.
    rig.accuses(&[&[], &[], &[], &[sharer]]).await;

    rig.broker.release(&whole.id).await.unwrap();
    rig.broker.release(&part.id).await.unwrap();
    rig.accuses(&[&[unmarked], &[sharer], &[], &[sharer]]).await;
    assert_eq!(agent.stderr().matches("without a grant").count(), 3, "{}", agent.stderr());
}

#[tokio::test]
async fn a_job_that_the_agent_has_not_heard_of_is_no_intruder() {
    let mut rig = Rig::new("card 0; card 1").await;
    // The agent hears of grants only when it asks.
    rig.broker.flags = "--suspect-after 1h --lost-after 2h --sample-period 1m".to_owned();
    rig.broker.kill_and_boot().await;
    let agent = rig.agent("").await;
    rig.probed().await;
    rig.broker.grant(cards(1)).await;
    let (job, intruder) = (Client::start("train", None), Client::start("miner", None));
    rig.set(&format!("card 0 computing={}:0:1; card 1 computing={}:0:1", job.pid, intruder.pid));
    rig.accuses(&[&[], &[intruder.pid]]).await;
    assert!(!agent.stderr().contains("train"), "{}", agent.stderr());
}

#[tokio::test]
async fn an_odd_name_or_an_unseen_process_is_reported_as_text() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent("").await;
    let odd = Client::start(&format!("\x1b[2J{}", "𝒙".repeat(300)), None);
    // Past the greatest id that Linux gives.
    let (computing, drawing) = (5_000_000, 5_000_001);
    rig.set(&format!(
        "card 0 computing={}:0:1; card 1 computing={computing}:0:1 drawing={drawing}:0:1",
        odd.pid
    ));
    let gpus = rig.accuses(&[&[odd.pid], &[computing]]).await;
    assert!(gpus[0].intruders[0].command.starts_with("\\u{1b}[2J𝒙"), "{gpus:?}");
    assert_eq!(gpus[1].intruders, [pb::Intruder { pid: computing, ..Default::default() }]);
}

#[tokio::test]
async fn a_path_is_no_name_to_ignore() {
    let refused = Broker::stopped("").run("agent --gpu-ignore-process /usr/bin/Xorg").await;
    refused.exits(2).complains(&["without its directory"]);
}

#[tokio::test]
async fn another_allocations_process_on_a_whole_card_is_named_unless_it_runs_inside_the_holder() {
    let rig = Rig::new("card 0; card 1").await;
    let _agent = rig.agent("").await;
    let (outer, _other) = (rig.broker.grant(cards(1)).await, rig.broker.grant(cards(1)).await);
    let guest = rig.broker.grant(cores(1)).await;
    let script = format!("ALLOT_ALLOCATION={} tail -f /dev/null --pid $$ & echo started $!; wait", guest.id);
    let mut shell =
        Process::spawn(Command::new("sh").args(["-c", &script]).env("ALLOT_ALLOCATION", &outer.id));
    let inner: u32 = shell.says("started").await["started ".len()..].trim().parse().unwrap();
    rig.set(&format!("card 0 computing={inner}:0:1; card 1 computing={inner}:0:1"));
    rig.accuses(&[&[], &[inner]]).await;
    rig.broker.run("nodes").await.exits(0).prints(&["card 1 by", "tail"]);
}

#[tokio::test]
async fn a_process_is_no_intruder_while_its_owners_claim_lasts() {
    let rig = Rig::new("card 0").await;
    let _agent = rig.agent("").await;
    let process = Client::start("train", Some(&rig.broker.grant(cores(1)).await));
    rig.set(&format!("card 0 computing={}:0:1", process.pid));
    let user = rig.accuses(&[&[process.pid]]).await.remove(0).intruders.remove(0).user;
    let mut claim = rig.broker.command(&format!("request --claim {} --json", process.pid));
    let answer = Process::spawn(claim.env("USER", user)).finish().await.exits(0).json();
    rig.accuses(&[&[]]).await;
    rig.broker.release(answer["allocation"]["id"].as_str().unwrap()).await.unwrap();
    rig.accuses(&[&[process.pid]]).await;
}
