//! Between SQLite and etcd, and the refusals that keep a ledger from being left behind.

use allotment_tests::*;

#[tokio::test]
async fn a_backup_moves_a_ledger_to_etcd_and_back() {
    let (etcd, mut broker) = (Etcd::start("", "").await, Broker::start("").await);
    let (local, shared) =
        (broker.flags.clone(), format!("{} --etcd {} --etcd-lease 10m", broker.flags, etcd.urls()));
    broker.report([node("a", 4)]).await;
    let mut held = vec![broker.grant(keyed("first")).await];
    for (flags, place) in
        [(shared.clone(), format!("--etcd {}", etcd.urls())), (local, "--data-dir data".to_owned())]
    {
        broker.run("backup file --force").await.exits(0);
        broker.terminate().await.exits(0);
        if place.contains("data") {
            // The ledger that was moved is still there, and out of date.
            broker.flags.clone_from(&flags);
            broker.serve().finish().await.exits(1).complains(&["is in etcd"]);
            for name in ["journal.db", "format", "high-water"] {
                std::fs::remove_file(broker.data_dir().join(name)).unwrap();
            }
        }
        broker.flags = flags;
        broker.serve().finish().await.exits(1).complains(&["`allot restore"]);

        broker.sandbox.run(&format!("restore file {place}")).await.exits(0);
        broker.sandbox.run(&format!("restore file {place}")).await.exits(1).complains(&["already"]);
        broker.boot().await;
        assert_eq!(broker.grant(keyed("first")).await, held[0]);
        broker.run("undrain --restored").await.exits(0);
        held.push(broker.grant(cores(1)).await);
        assert_eq!(broker.audit().await.allocations.len(), held.len());
    }
    assert!(held.is_sorted_by(|a, b| a.fencing_token < b.fencing_token));
    broker.terminate().await.exits(0);
    broker.flags = shared;
    broker.serve().finish().await.exits(1).complains(&["one of its own"]);
}

#[tokio::test]
async fn a_ledger_that_is_deleted_or_damaged_is_not_taken_for_an_empty_one() {
    let etcd = Etcd::start("", "").await;
    let mut broker = etcd.broker("").await;
    broker.report([node("a", 4)]).await;
    broker.grant(cores(1)).await;
    broker.terminate().await.exits(0);
    let first_batch = etcd.keys("/allot/batch").await.remove(0);
    for (damage, complaint) in [
        (format!("put {first_batch} something-else-altogether"), "fails its checksum"),
        (format!("del {first_batch}"), "event 1 is missing"),
        ("del /allot/head".to_owned(), "its head is missing"),
        ("del --prefix /allot/".to_owned(), "etcd has no ledger"),
    ] {
        etcd.control(&damage).await.exits(0);
        broker.serve().finish().await.exits(1).complains(&[complaint]);
    }
    // A broker on a new machine cannot know.
    let _newcomer = etcd.broker("").await;
    broker.serve().finish().await.exits(1).complains(&["etcd has another ledger"]);
}

#[tokio::test]
async fn an_etcd_that_went_back_while_its_brokers_were_down_is_refused() {
    let mut etcd = Etcd::start("", "").await;
    let (mut leader, mut standby) = (etcd.broker("").await, etcd.broker("").await);
    leader.report([node("a", 4)]).await;
    let [dir, copy] = ["m0", "copy"].map(|name| etcd.sandbox.path(name));
    etcd.members[0].kill();
    super::copy_directory(&dir, &copy).await;
    etcd.members[0].start();
    etcd.is_ready().await;
    leader.run("request --cpus 1").await.exits(0);
    let has_followed = async || (standby.status().await.allocations == 1).then_some(());
    eventually("the standby to follow", has_followed).await;

    leader.kill();
    standby.kill();
    etcd.members[0].kill();
    super::copy_directory(&copy, &dir).await;
    etcd.members[0].start();
    for broker in [leader, standby] {
        broker.serve().finish().await.exits(1).complains(&["an older copy of the ledger", "`allot restore`"]);
    }
}

#[tokio::test]
async fn two_brokers_do_not_share_a_data_directory() {
    let etcd = Etcd::start("", "").await;
    let mut first = etcd.broker("").await;
    let place = format!("--data-dir {} --etcd {}", first.data_dir().display(), etcd.urls());
    let second = first.sandbox.run(&format!("serve --listen 127.0.0.1:0 {place}")).await;
    second.exits(1).complains(&[first.data_dir().to_str().unwrap(), "in use"]);
    first.terminate().await.exits(0);
    first.boot().await;
}

#[tokio::test]
async fn a_mistake_in_the_settings_is_named() {
    for (flags, complaint) in [
        ("--etcd 2379", "not a URL"),
        ("--etcd-prefix /x", "no etcd"),
        ("--etcd localhost:1 --etcd-lease 1s", "etcd_lease"),
        ("--etcd localhost:1 --etcd-user me", "ALLOT_ETCD_PASSWORD"),
        ("--etcd localhost:1 --etcd-ca missing.crt", "missing.crt"),
        ("--etcd localhost:1 --etcd-key some.key", "etcd_cert"),
    ] {
        Broker::stopped(flags).serve().finish().await.exits(2).complains(&[complaint]);
    }
}
