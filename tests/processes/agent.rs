//! `allot agent`, against a real broker.

mod names;

use std::fs;

use allotment_tests::pb::{EventType, NodeState};
use allotment_tests::*;

/// A broker tells a clone from a restart by whether the first agent falls silent, so these tests wait for that.
const LIVENESS: &str = "--suspect-after 2s --lost-after 1h";
const AGENT: &str = "agent --name a --state-dir state --cpus 4 --memory 8G";

#[tokio::test]
async fn an_agent_may_start_before_its_broker_and_outlives_its_restart() {
    let mut broker = Broker::stopped(LIVENESS);
    let mut agent = broker.spawn(AGENT);
    agent.says("refused").await;
    broker.boot().await;
    broker.node_becomes("a", NodeState::Ready).await;

    // A broker with an empty ledger knows the node only if the agent comes back.
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    broker.boot().await;
    broker.node_becomes("a", NodeState::Ready).await;
    agent.terminate().await.exits(0);
}

#[tokio::test]
async fn a_restarted_agent_is_one_node_with_the_same_grants() {
    let broker = Broker::start(LIVENESS).await;
    let mut agent = broker.spawn(AGENT);
    broker.node_becomes("a", NodeState::Ready).await;
    let held = broker.grant(cores(3)).await;

    for (signal, address) in [(Signal::TERM, "after-term"), (Signal::KILL, "after-kill")] {
        agent.signal(signal);
        agent.finish().await;
        agent = broker.spawn(&format!("{AGENT} --address {address}"));
        let back = |node: &pb::Node| node.address == address && node.state() == NodeState::Ready;
        let node = eventually("the new agent's report", async || broker.node("a").await.filter(back)).await;

        assert_eq!((node.incarnation, node.available.unwrap().cpu_millis), (1, 1000));
        let picture = broker.audit().await;
        assert_eq!((picture.nodes.len(), Vec::from_iter(picture.allocations.values())), (1, vec![&held]));
    }
}

#[tokio::test]
async fn a_second_machine_is_refused_the_name_and_the_first_does_not_flap() {
    // A secured broker refuses the namesake sooner, when it joins.
    let broker = Broker::plain(LIVENESS).await;
    let mut first = broker.spawn(&format!("{AGENT} --address 192.0.2.1"));
    broker.node_becomes("a", NodeState::Ready).await;

    // One is cloned from the first one's disk, and the other only has the same name.
    fs::create_dir(broker.sandbox.path("cloned")).unwrap();
    for file in files_under(&broker.sandbox.path("state")) {
        fs::copy(&file, broker.sandbox.path("cloned").join(file.file_name().unwrap())).unwrap();
    }
    for state_dir in ["cloned", "namesake"] {
        let second = broker
            .run(&format!("agent --name a --state-dir {state_dir} --cpus 64 --address 192.0.2.2"))
            .await;
        second.exits(1).complains(&[
            "192.0.2.1",
            "192.0.2.2",
            broker.sandbox.path(state_dir).to_str().unwrap(),
        ]);
    }
    assert!(first.is_running());
    assert_eq!(
        Vec::from_iter(broker.history(1).await.unwrap().iter().map(pb::Event::r#type)),
        [EventType::NodeJoined]
    );
}

#[tokio::test]
async fn with_no_flags_it_offers_what_it_detects() {
    let broker = Broker::start("").await;
    let _agent = broker.spawn("agent");
    let node =
        eventually("a node", async || broker.node_pages(Default::default()).await.concat().pop()).await;

    // The standard library heeds the affinity mask and the cgroup too, and rounds down to whole cores.
    let cores = std::thread::available_parallelism().unwrap().get() as i64;
    let capacity = node.capacity.unwrap();
    assert_eq!((capacity.cpu_millis / 1000).max(1), cores);
    assert!(capacity.memory_bytes > 0 && !node.address.is_empty());
    assert!(
        !files_under(&broker.sandbox.path("home")).is_empty(),
        "its identity is kept in the home directory"
    );
}

#[tokio::test]
async fn flags_override_what_it_detects() {
    let broker = Broker::start("").await;
    let _agent = broker.spawn(
        "agent --name a --address a.example --cpus 2.5 --memory 3000MiB --scratch 1T --bandwidth 25Gbps \
         --performance 1.5 --image cuda --label zone=a --resource fpga=2 --gpus 2 --gpu-model A100 \
         --gpu-memory 80G --gpu-sharing mps --max-clients-per-gpu 4",
    );
    let node = broker.node_becomes("a", NodeState::Ready).await;

    let expected = pb::Amounts {
        cpu_millis: 2500,
        memory_bytes: 3000 << 20,
        scratch_bytes: 1024 * GIB,
        bandwidth_mbps: 25_000,
        gpu_millis: 2000,
        resources: entry("fpga", 2),
    };
    assert_eq!((node.capacity, node.relative_performance), (Some(expected), 1.5));
    assert_eq!(
        (&*node.address, &*node.labels["zone"], node.images),
        ("a.example", "a", vec!["cuda".to_owned()])
    );
    let mps = pb::GpuSharingConfig {
        gpu_sharing_strategy: pb::GpuSharingStrategy::Mps.into(),
        max_shared_clients_per_gpu: 4,
    };
    for card in node.gpus {
        assert_eq!((&*card.model, card.memory_bytes, card.sharing), ("A100", 80 * GIB, Some(mps)));
    }
    broker
        .run("agent --name b --state-dir b --gpus 1 --gpu-sharing mps")
        .await
        .exits(2)
        .complains(&["--max-clients-per-gpu"]);
}

#[tokio::test]
async fn it_offers_exactly_the_cards_in_cuda_visible_devices() {
    let broker = Broker::start("").await;
    for (name, visible) in
        [("indices", &["4", "5", "6"][..]), ("uuids", &["GPU-aa11", "GPU-bb22"]), ("empty", &[])]
    {
        let mut command = broker.command(&format!("agent --name {name} --state-dir {name} --no-nvml"));
        let _agent = Process::spawn(command.env("CUDA_VISIBLE_DEVICES", visible.join(",")));
        let node = broker.node_becomes(name, NodeState::Ready).await;
        assert_eq!(Vec::from_iter(node.gpus.iter().map(|card| &card.id)), visible);
    }
}

#[tokio::test]
async fn an_ephemeral_node_leaves_at_shutdown_or_with_its_last_grant() {
    let broker = Broker::start("").await;
    for busy in [false, true] {
        let agent = broker.spawn(&format!("{AGENT} --ephemeral"));
        broker.node_becomes("a", NodeState::Ready).await;
        let held = if busy { Some(broker.grant(cores(1)).await) } else { None };
        agent.terminate().await.exits(0);

        if let Some(held) = held {
            broker.rejection(cores(1)).await;
            assert!(!broker.release(&held.id).await.unwrap().already_ended);
        }
        assert_eq!(broker.node("a").await, None);
    }
}

#[tokio::test]
async fn stopped_agents_make_no_mass_silence() {
    let broker = Broker::start("--suspect-after 1s --lost-after 1500ms").await;
    let stopped = nodes(5, 1);
    let leaving = Vec::from_iter(stopped.iter().map(|node| node.name.clone()));
    broker.report(stopped).await.send(pb::HeartbeatRequest { leaving, ..Default::default() }).await.unwrap();
    assert!(!broker.status().await.mass_silence);
    broker.node_becomes("n0004", NodeState::Lost).await;

    // Nor do those that were lost long ago keep a machine that fails now from being lost.
    broker.report([node("failing", 1)]).await;
    broker.node_becomes("failing", NodeState::Lost).await;
}

#[tokio::test]
async fn scratch_that_grants_have_filled_counts_once_and_what_they_leave_behind_is_not_offered() {
    let broker = Broker::start("").await;
    let with_free =
        |gib| [pb::NodeCapacity { scratch_bytes: gib * GIB, scratch_is_free: true, ..node("a", 4) }];
    let free = async || broker.node("a").await.unwrap().available.unwrap().scratch_bytes / GIB;
    let mut agent = broker.report(with_free(100)).await;
    let held = broker.grant(pb::ResourceRequest { scratch_bytes: 60 * GIB, ..cores(1) }).await;
    // The last is more than the grant can have written.
    for (on_disk, left) in [(70, 40), (40, 40), (25, 25)] {
        agent.beat(with_free(on_disk)).await.unwrap();
        assert_eq!(free().await, left);
    }
    broker.release(&held.id).await.unwrap();
    agent.beat(with_free(25)).await.unwrap();
    assert_eq!(free().await, 25);
}

#[tokio::test]
async fn pages_that_forked_workers_share_count_once() {
    const HELD: i64 = 64 << 20;
    let broker = Broker::start("--sample-period 50ms").await;
    let mut agent = broker.spawn(AGENT);
    agent.says("reporting").await;
    let held = broker.grant(cores(1)).await;
    // So that no sample is older than the forks.
    agent.signal(Signal::STOP);
    let script = format!(
        "import os, time\ndata, parent = b'x' * {HELD}, os.getpid()\nchild = any(os.fork() == 0 for _ in range(7))\n\
         print(end='' if child else 'forked\\n', flush=True)\nwhile not child or os.getppid() == parent: time.sleep(0.2)"
    );
    let mut python = std::process::Command::new("python3");
    let mut workers = Process::spawn(python.args(["-c", &script]).env("ALLOT_ALLOCATION", &held.id));
    workers.says("forked").await;
    agent.signal(Signal::CONT);
    let memory = async || broker.allocation(&held.id).await?.used?.memory_bytes;
    let once = async || memory().await.filter(|bytes| (HELD..2 * HELD).contains(bytes));
    eventually("the data to count once", once).await;
}
