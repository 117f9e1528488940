//! `allot backup` of a live broker, and what holds after `allot restore`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use allotment_client::{Client, Request, Stop};
use allotment_tests::pb::{ErrorReason, EventType, RenewalStatus};
use allotment_tests::*;
use tonic::Code;

/// Stops the broker, and starts it from a backup in place of its ledger.
pub(crate) async fn restore(broker: &mut Broker, file: &str) {
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    let restored = broker.sandbox.run(&format!("restore {file} --data-dir data")).await;
    restored.exits(0).complains(&["undrain --restored"]);
    broker.boot().await;
}

#[tokio::test]
async fn a_restored_ledger_keeps_its_grants_and_keys_and_knows_no_later_ones() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 8), node("b", 8)]).await;
    broker.drain("b").await;
    broker.set_pool("licence", 3).await;
    let request = pb::ResourceRequest { ttl_ms: Some(600_000), pools: entry("licence", 1), ..keyed("live") };
    let (live, ended) = (broker.grant(request.clone()).await, broker.grant(keyed("ended")).await);
    broker.release(&ended.id).await.unwrap();
    let before = broker.audit().await;
    let taken = broker.run("backup ledger --json").await.exits(0).json();
    assert_eq!([&taken["seq"], &taken["nodes"], &taken["allocations"]], [7, 2, 1]);
    let later = broker.grant(keyed("later")).await;

    restore(&mut broker, "ledger").await;
    // What a restore wrote must outlast a restart too.
    broker.kill_and_boot().await;
    assert_eq!(broker.audit().await.allocations, before.allocations);
    assert_eq!(broker.grant(request).await, live);
    assert_eq!(broker.renew(&live.id, None).await.status(), RenewalStatus::Renewed);
    assert!(broker.request(keyed("ended")).await.unwrap_err().message().contains(&ended.id));
    assert!(broker.release(&ended.id).await.unwrap().already_ended);
    assert_eq!(broker.renew(&later.id, None).await.status(), RenewalStatus::Unknown);
    assert_refused(broker.release(&later.id).await, Code::NotFound, ErrorReason::UnknownAllocation);

    // The last of them may have joined after the backup, and have grants too.
    broker.report([node("a", 8), node("b", 8), node("c", 8)]).await;
    assert_eq!(broker.rejection(cores(1)).await.kind(), pb::RejectionKind::NotNow);
    let drain = broker.history(broker.status().await.oldest_seq).await.unwrap().remove(0);
    assert_eq!((drain.r#type(), drain.actor.as_str()), (EventType::NodeDrained, "restore"));
    broker.run("nodes a").await.exits(0).prints(&["restored from a backup", "no longer kept"]);
    broker.run("undrain --restored --select name=c").await.exits(0).prints(&["Undrained 1 node"]);
    let licence = pb::ResourceRequest { pools: entry("licence", 1), ..Default::default() };
    broker.kill_and_boot().await;
    assert!(broker.rejection(licence).await.message.contains("drained by a restore"));
    broker.run("undrain --restored").await.exits(0).prints(&["Undrained 1 node and 1 pool; left 1"]);
    broker.run("request --pool licence=2 --dry-run").await.exits(0);
    assert_eq!(broker.run("undrain --all --json").await.exits(0).json()[0]["name"], "b");

    assert_ne!(broker.grant(keyed("later")).await.id, later.id);
    assert!(!broker.release(&live.id).await.unwrap().already_ended);
    assert!(broker.release(&live.id).await.unwrap().already_ended);
    broker.audit().await;
}

#[tokio::test]
async fn tokens_and_event_numbers_only_grow_whichever_backup_is_restored() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 64)]).await;
    broker.run("backup old").await.exits(0);
    let mut last = (broker.grant(cores(1)).await.fencing_token, broker.status().await.seq);
    for (round, file) in ["old", "old", "1", "old"].into_iter().enumerate() {
        restore(&mut broker, file).await;
        assert!(broker.status().await.oldest_seq > last.1);
        broker.run("undrain --restored").await.exits(0);
        let token = broker.grant(cores(1)).await.fencing_token;
        assert!(last.0 < token && token < 1 << 53, "{token} after {last:?}");
        broker.run(&format!("backup {round}")).await.exits(0);
        last = (broker.grant(cores(1)).await.fencing_token, broker.status().await.seq);
    }
    let above = |n: u64| format!("restore 1 --data-dir other --json --numbers-above {n}");
    broker.sandbox.run(&above(5)).await.exits(2).complains(&["must be from"]);
    broker.sandbox.run(&above(1 << 53)).await.exits(2);
    assert_eq!(broker.sandbox.run(&above(1 << 52)).await.exits(0).json()["numbers_above"], 1_u64 << 52);
}

#[tokio::test]
async fn watchers_and_holders_are_told_that_history_has_changed() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    let client = Client::new(broker.brokers());
    let request = Request::new().ttl(Duration::from_secs(3600));
    let acquire = async || client.acquire(&request).await.unwrap().into_result().unwrap();
    let kept = acquire().await;
    broker.run("backup ledger").await.exits(0);
    let forgotten = acquire().await;
    let mut watch = broker.spawn("watch --from 1");
    watch.says(forgotten.id()).await;
    let old = broker.status().await;

    restore(&mut broker, "ledger").await;
    watch.finish().await.exits(1).complains(&[&old.ledger_id, "start again from a snapshot"]);
    for from_seq in 1..=old.seq + 1 {
        assert_refused(broker.history(from_seq).await, Code::FailedPrecondition, ErrorReason::OtherLedger);
    }
    broker.run("watch --from 3").await.exits(1).complains(&["history has changed"]);
    assert_eq!(soon("the later holder to stop", forgotten.stopped()).await, Stop::Ended);
    assert_eq!(kept.must_stop(), None);
    broker.revoke(kept.id(), false).await;
    assert_eq!(soon("the earlier holder to be reached", kept.stopped()).await, Stop::Revoked);
}

#[tokio::test]
async fn a_backup_is_of_one_moment_while_decisions_go_on_and_only_two_run_at_once() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 1000)]).await;
    // Far more than the buffers between the encoder and a reader hold.
    let mut pipeline = Pipeline::open(&broker).await;
    let mut held = pipeline.grant_all(vec![padded(50); 50]).await;
    held.extend(pipeline.grant_all(vec![padded(50); 50]).await);
    let open = async || {
        let mut stream = broker.another().operator().backup(pb::BackupRequest {}).await.unwrap().into_inner();
        (stream.message().await.unwrap().unwrap().data, stream)
    };
    let ((mut file, mut first), second) = (open().await, open().await);
    broker.run("backup third").await.exits(1).complains(&["2 backups are being taken"]);
    assert!(!broker.sandbox.path("third").exists());
    drop(second);
    eventually("a seat", async || (broker.run("backup third").await.code == Some(0)).then_some(())).await;

    pipeline.call(held.iter().map(|allocation| release_call(&allocation.id))).await.unwrap();
    pipeline.grant_all(vec![cores(1); 10]).await;
    while let Some(part) = first.message().await.unwrap() {
        file.extend(part.data);
    }
    broker.sandbox.write("slow", file);
    restore(&mut broker, "slow").await;
    assert!(
        broker
            .audit()
            .await
            .allocations
            .into_keys()
            .eq(BTreeSet::from_iter(held.into_iter().map(|it| it.id)))
    );
}

#[tokio::test]
async fn a_backup_replaces_nothing_unasked_and_goes_through_pipes() {
    let mut broker = Broker::start("").await;
    broker.sandbox.write("taken", "precious");
    broker.run("backup taken").await.exits(2).complains(&["--force"]);
    broker.run("backup data --force").await.exits(2).complains(&["not a plain file"]);
    broker.run("backup nowhere/file").await.exits(1).complains(&["cannot write the backup"]);
    broker.run("backup - --json").await.exits(2);
    Process::spawn_into_closed_pipe(&mut broker.command("backup -")).finish().await.exits(1);
    broker.run("backup new").await.exits(0);
    broker.run("backup new --force").await.exits(0).prints(&["0 nodes"]);
    assert_eq!(fs::metadata(broker.sandbox.path("new")).unwrap().permissions().mode() & 0o777, 0o600);

    let piped = broker.sandbox.path("piped");
    assert!(
        broker.command("backup -").stdout(File::create(&piped).unwrap()).output().unwrap().status.success()
    );
    broker.kill();
    broker.run("backup taken --force").await.exits(1);
    assert_eq!(fs::read_to_string(broker.sandbox.path("taken")).unwrap(), "precious");
    assert!(!format!("{:?}", files_under(&broker.sandbox.path(""))).contains(".allot-backup"));

    fs::remove_dir_all(broker.data_dir()).unwrap();
    let mut restore = broker.sandbox.command("restore - --data-dir data");
    assert!(restore.stdin(File::open(piped).unwrap()).output().unwrap().status.success());
    broker.boot().await;
    broker.set_pool("licence", 1).await;
    assert!(broker.status().await.seq > 1 << 50);
}

#[tokio::test]
async fn a_bad_file_or_a_used_directory_is_refused_and_nothing_changes() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    broker.run("backup good").await.exits(0);
    let good = fs::read(broker.sandbox.path("good")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() - 9] ^= 4;
    let foreign = fs::read(broker.data_dir().join("journal.db")).unwrap();
    let cut = good[..good.len() - 1].to_vec();
    for (bytes, cause) in
        [(cut, "cut short"), (vec![], "cut short"), (flipped, "checksum"), (foreign, "not a backup")]
    {
        broker.sandbox.write("bad", bytes);
        broker.sandbox.run("restore bad --data-dir new").await.exits(2).complains(&[cause]);
    }
    broker.sandbox.run("restore missing --data-dir new").await.exits(2).complains(&["cannot read"]);
    assert!(!broker.sandbox.path("new").exists());

    let later = broker.grant(cores(1)).await;
    broker.sandbox.run("restore good --data-dir data").await.exits(1).complains(&["in use"]);
    broker.kill();
    broker.sandbox.run("restore good --data-dir data").await.exits(1).complains(&["already holds a ledger"]);
    broker.boot().await;
    assert_eq!(broker.allocation(&later.id).await, Some(later));
}
