//! One leads, and another takes over.

use std::time::Duration;

use allotment_client::{Client, Request, Update, Watch};
use allotment_tests::pb::{BrokerRole, ErrorReason, EventType, NodeState, RenewalStatus};
use allotment_tests::*;
use tokio::time::sleep;
use tonic::Code;

async fn pair(etcd: &Etcd, flags: &str) -> (Broker, Broker) {
    let first = etcd.broker(flags).await;
    first.role_becomes(BrokerRole::Leader).await;
    first.report([node("a", 4)]).await;
    (first, etcd.broker(flags).await)
}

fn both(first: &Broker, second: &Broker) -> String {
    format!("{},{}", first.address(), second.address())
}

#[tokio::test]
async fn a_standby_follows_says_so_and_serves_nothing() {
    let etcd = Etcd::start("", "").await;
    let (leader, standby) = pair(&etcd, "").await;
    let held = leader.grant(cores(1)).await;
    let seq = leader.status().await.seq;
    let status =
        eventually("the grant", async || Some(standby.status().await).filter(|it| it.seq == seq)).await;
    assert_eq!((status.role(), status.allocations), (BrokerRole::Standby, 1));
    assert!(status.leader.contains(leader.address()), "{status:?}");
    assert_eq!(standby.run("status --json").await.exits(0).json()["role"], "standby");

    assert_refused(standby.request(cores(1)).await, Code::Unavailable, ErrorReason::NotLeader);
    assert_refused(standby.release(&held.id).await, Code::Unavailable, ErrorReason::NotLeader);
    assert_refused(standby.history(1).await, Code::Unavailable, ErrorReason::NotLeader);
    assert_eq!(standby.health().await, (200, true));
    for (broker, code, gauge) in [(&leader, 200, "allot_leader 1"), (&standby, 503, "allot_leader 0")] {
        assert_eq!(broker.get("/healthz?leader").await.0, code);
        assert!(broker.get("/metrics").await.1.contains(gauge));
    }

    let list = both(&standby, &leader);
    let run = async |args: &str| leader.sandbox.run(&format!("{args} --broker {list}")).await.exits(0);
    run("status")
        .await
        .prints(&[&format!("{} standby", standby.address()), &format!("{} leader", leader.address())]);
    assert_eq!(run("status --json").await.json()["role"], "leader");
    run(&format!("release {}", held.id)).await;
}

#[tokio::test]
async fn after_a_kill_clients_agents_and_watchers_go_on_with_the_standby() {
    let etcd = Etcd::start("", "").await;
    let flags = "--etcd-lease 3s --suspect-after 20s --notice 0s";
    let mut first = etcd.broker(flags).await;
    first.role_becomes(BrokerRole::Leader).await;
    let second = etcd.broker(flags).await;
    let list = both(&first, &second);
    let mut agent = second.sandbox.spawn(&format!("agent --name a --cpus 4 --broker {list}"));
    let client = Client::new(operating(&list));
    let mut watcher = client.watch(Watch::new().from_seq(1)).await.unwrap();
    let mut next_event = async || match soon("an event", watcher.next()).await.unwrap() {
        Some(Update::Event(event)) => event,
        other => panic!("{other:?}"),
    };
    assert_eq!(next_event().await.r#type(), EventType::NodeJoined);
    let ask = async |request: Request| client.request(&request).await.unwrap().into_result().unwrap();
    let before = ask(Request::new().key("job")).await.allocation;

    first.kill();
    let again = ask(Request::new().key("job")).await;
    assert_eq!((&again.allocation, again.repeated), (&before, true));
    let after = ask(Request::new()).await.allocation;
    assert!(after.fencing_token > before.fencing_token);
    for (seq, held) in [(2, before), (3, after)] {
        let event = next_event().await;
        assert_eq!((event.seq, event.subject), (seq, Some(pb::event::Subject::Allocation(held))));
    }
    agent.says(&format!("to the broker at {}", second.address())).await;
    first.boot().await;
    first.role_becomes(BrokerRole::Standby).await;
}

#[tokio::test]
async fn a_clean_stop_hands_over_without_waiting_for_the_lease() {
    let etcd = Etcd::start("", "").await;
    let (mut first, mut second) = pair(&etcd, "--keep-events 5").await;
    let mut held = Vec::new();
    for _ in 0..3 {
        for _ in 0..10 {
            first.release(&first.grant(cores(1)).await.id).await.unwrap();
        }
        held.push(first.grant(cores(1)).await);
        first.terminate().await.exits(0);
        second.role_becomes(BrokerRole::Leader).await;
        assert!(second.audit().await.allocations.values().eq(&held));
        first.boot().await;
        first.role_becomes(BrokerRole::Standby).await;
        std::mem::swap(&mut first, &mut second);
    }
    assert!(first.status().await.oldest_seq > 1);
}

#[tokio::test]
async fn a_deposed_leader_acknowledges_nothing_though_its_lease_lasts() {
    let etcd = Etcd::start("", "").await;
    let (mut first, second) = pair(&etcd, "").await;
    let request = pb::ResourceRequest { key: "job".into(), ..leased(600_000) };
    let (held, mut watcher) = (first.grant(request.clone()).await, first.follow(0).await);
    let mut beats = first.report([node("b", 1)]).await;
    let rpc = Rpc::clone(&first);
    first.process().signal(Signal::STOP);
    etcd.control("del /allot/leader").await.exits(0);
    second.role_becomes(BrokerRole::Leader).await;
    second.revoke(&held.id, true).await;

    // None of these would write. They are in its sockets when it wakes.
    let (renewal, mut launcher) = (pb::RenewRequest { ids: vec![held.id], ttl_ms: None }, rpc.launcher());
    let wake = async {
        sleep(Duration::from_millis(300)).await;
        first.process().signal(Signal::CONT);
    };
    let (renewed, repeated, rejected, beaten, ()) = tokio::join!(
        launcher.renew(renewal),
        rpc.request(request),
        rpc.request(cores(9)),
        beats.beat([node("b", 1)]),
        wake
    );
    for refusal in [renewed.err(), repeated.err(), rejected.err(), beaten.err(), watcher.rest().await.err()] {
        assert_eq!(refusal.map(|status| status.code()), Some(Code::Unavailable));
    }
    first.role_becomes(BrokerRole::Standby).await;
}

#[tokio::test]
async fn a_failover_expires_no_lease_and_loses_no_node() {
    let etcd = Etcd::start("", "").await;
    let (mut first, second) = pair(&etcd, "--suspect-after 6s --lost-after 6s --notice 0s").await;
    let agent = FakeAgent::start(&first, [node("b", 4)]).await;
    let held = first.grant(leased(6000)).await;
    // By the stored time and the last that the standby heard, both have then run out.
    for _ in 0..7 {
        sleep(Duration::from_secs(1)).await;
        first.renew(&held.id, None).await;
    }
    first.kill();
    drop(agent);
    etcd.control("del /allot/leader").await.exits(0);
    second.role_becomes(BrokerRole::Leader).await;
    sleep(Duration::from_millis(300)).await;
    assert_eq!(second.node("b").await.unwrap().state(), NodeState::Ready);
    assert_eq!(second.renew(&held.id, None).await.status(), RenewalStatus::Renewed);
}

#[tokio::test]
async fn without_etcd_health_fails_and_the_broker_leads_again_when_it_is_back() {
    let mut etcd = Etcd::start("", "").await;
    let mut broker = etcd.broker("--etcd-lease 2s").await;
    let client = Client::new(broker.brokers());
    client.set_pool("licence", 1).await.unwrap();
    etcd.members[0].kill();
    broker.health_becomes(false).await;
    broker.process().says("cannot use etcd at").await;
    etcd.members[0].start();
    assert_eq!(eventually("the pool", async || client.pools().await.ok()).await.len(), 1);
}

#[tokio::test]
async fn a_full_etcd_is_named_with_its_remedy_and_loses_nothing() {
    let etcd = Etcd::start("--quota-backend-bytes 200000", "").await;
    let mut broker = etcd.broker("").await;
    broker.report([node("a", 10_000)]).await;
    let mut granted = 0;
    let noise = || {
        (0..4).map(|at| (at.to_string(), (0..60).map(|_| format!("{:x}", rand::random::<u64>())).collect()))
    };
    while broker.request(pb::ResourceRequest { tags: noise().collect(), ..cores(1) }).await.is_ok() {
        granted += 1;
    }
    assert!(broker.process().says("space exceeded").await.contains("raise its quota"));
    broker.health_becomes(false).await;
    assert!(granted > 0 && etcd.keys("/allot/batch").await.len() >= granted);
}
