//! URLs of etcd that are not one cluster.

use allotment_tests::*;

/// A cluster of one, whose ids are those of every other that this makes, as with default installations.
async fn lone_member() -> (Etcd, [Port; 2]) {
    let ports = [Port::reserve(), Port::reserve()];
    // The ids are hashes of this address, which a lone member never calls.
    let same = "--initial-advertise-peer-urls http://127.0.0.1:1 --initial-cluster m0=http://127.0.0.1:1";
    let etcd = Etcd::launch(&[(Vec::new(), ports.each_ref().map(Port::address))], same);
    etcd.is_ready().await;
    (etcd, ports)
}

async fn assert_refused(first: &Etcd, second: &Etcd) {
    let broker = Broker::stopped(&format!("--etcd {},{}", first.urls(), second.urls()));
    broker.serve().finish().await.exits(1).complains(&[&first.urls(), &second.urls(), "not one cluster"]);
}

#[tokio::test]
async fn unrelated_members_with_the_same_ids_are_refused_by_a_broker_and_a_restore() {
    let ((first, _ports), (second, _more)) = tokio::join!(lone_member(), lone_member());
    let ids = async |etcd: &Etcd| {
        let header = &etcd.control("get anything -w json").await.exits(0).json()["header"];
        [&header["cluster_id"], &header["member_id"]].map(|id| id.as_u64().unwrap())
    };
    assert_eq!(ids(&first).await, ids(&second).await);
    assert_refused(&first, &second).await;
    assert_refused(&second, &first).await;

    let source = Broker::start("").await;
    source.run("backup file").await.exits(0);
    let restore = async |urls: &str| source.sandbox.run(&format!("restore file --etcd {urls}")).await;
    restore(&format!("{},{}", first.urls(), second.urls())).await.exits(1).complains(&["not one cluster"]);
    // The refusals have left no ledger, and two names of one member are one cluster.
    restore(&format!("{},{}", first.urls(), first.urls().replace("127.0.0.1", "localhost"))).await.exits(0);
}

#[tokio::test]
async fn a_copy_of_the_cluster_is_refused() {
    let ((first, _ports), (mut copy, _more)) = tokio::join!(lone_member(), lone_member());
    copy.members[0].kill();
    Broker::start(&format!("--etcd {},{}", first.urls(), copy.urls())).await.terminate().await.exits(0);
    super::copy_directory(&first.sandbox.path("m0"), &copy.sandbox.path("m0")).await;
    copy.members[0].start();
    copy.is_ready().await;
    assert_eq!(copy.keys("/allot/head").await, ["/allot/head"]);
    assert_refused(&first, &copy).await;
}

#[tokio::test]
async fn an_unrelated_member_that_was_down_at_the_start_is_reported_and_never_used() {
    let ((mut first, _ports), (mut late, _more)) = tokio::join!(lone_member(), lone_member());
    late.members[0].kill();
    let mut broker = Broker::start(&format!("--etcd {},{} --etcd-lease 2s", first.urls(), late.urls())).await;
    broker.set_pool("licence", 1).await;
    late.members[0].start();
    broker.process().says(&format!("etcd at {} is not used", late.urls())).await;

    first.members[0].kill();
    eventually("the broker to lose etcd", async || (broker.health().await.0 == 503).then_some(())).await;
    first.members[0].start();
    broker.run("request --pool licence=1").await.exits(0);
    assert_eq!(late.keys("/").await, Vec::<String>::new());
}
