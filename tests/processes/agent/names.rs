//! One machine under several names, and under several brokers.

use std::process::Command;

use super::*;
use crate::confined::unshared;

fn on_host(host: &str, agent: Command) -> Process {
    unshared(&format!("hostname {host}"), "", &agent)
}

#[tokio::test]
async fn a_machine_with_a_new_host_name_keeps_its_node_its_grants_and_its_certificate() {
    let broker = Secured::start(LIVENESS).await;
    let (operator, agent) = (broker.as_operator(), "agent --state-dir state --no-nvml --gpus 1");
    let first = on_host("before", broker.command(&format!("{agent} --join {}", broker.join_token)));
    operator.node_becomes("before", NodeState::Ready).await;
    operator.grant(cards(1)).await;
    first.terminate().await.exits(0);

    let mut second = on_host("after", broker.command(agent));
    second.says("reporting before").await;
    operator.rejection(cards(1)).await;
    assert_eq!(operator.status().await.nodes, 1);
    assert_eq!(operator.node("before").await.unwrap().machine.unwrap().host, "after");
}

#[tokio::test]
async fn a_renamed_node_joins_when_the_old_name_has_no_grants() {
    let broker = Broker::start(LIVENESS).await;
    let start =
        |name: &str| broker.spawn(&format!("agent --name {name} --state-dir state --no-nvml --gpus 1"));
    let mut agent = start("a");
    agent.says("reporting").await;
    // The second turn goes back to a name that the broker knows.
    for (old, new) in [("a", "b"), ("b", "a")] {
        let held = broker.grant(cards(1)).await;
        drop(agent);
        broker.node_becomes(old, NodeState::Suspect).await;
        agent = start(new);
        agent.says(&format!("this machine is also the node \"{old}\"")).await;
        broker.rejection(cards(1)).await;
        broker.release(&held.id).await.unwrap();
        agent.says("reporting").await;
    }

    // Agents that run side by side divide their machine.
    broker.grant(cards(1)).await;
    start("c").says("reporting").await;
}

#[tokio::test]
async fn a_second_up_offers_cpus_only_if_it_is_told_how_many() {
    let (ada, bob) = (Sandbox::default(), Sandbox::default());
    let up = |user: &Sandbox, flags: &str| {
        let mut command = user.command(&format!("up --listen 127.0.0.1:0 --gpus 0 {flags}"));
        Process::spawn(command.env("TMPDIR", ada.path("")))
    };
    let mut first = up(&ada, "");
    let address = first.listening().await;
    up(&bob, "").finish().await.exits(1).complains(&["CPUs", &format!("nodes --broker {address}"), "--cpus"]);
    assert!(!bob.path("home").exists(), "it leaves no second ledger");
    up(&bob, "--cpus 1").says("Allotment is up").await;
}
