//! Durable: no reply or event is sent before the state that it rests on is on disk.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use allotment_journal::{Batch, Commit, Journal, SqliteJournal};
use allotment_tests::*;
use futures_util::{
    FutureExt,
    future::{join_all, select_all},
};
use tokio::time::{sleep, timeout};
use tonic::Code;

/// Ample for a reply that does not wait for its sync to arrive.
const QUIET: Duration = Duration::from_millis(700);

/// What launchers were told before the broker died.
#[derive(Default)]
struct Told {
    /// By key.
    granted: BTreeMap<String, pb::Allocation>,
    /// By key: whether the release was acknowledged.
    releasing: BTreeMap<String, bool>,
    unanswered: Vec<String>,
}

/// Requests under fresh keys and releases two grants of three, until the connection breaks.
async fn launch(rpc: Rpc, name: String, told: &RefCell<Told>) {
    for n in 0.. {
        let key = format!("{name}-{n}");
        let Ok(answer) = rpc.request(keyed(&key)).await else {
            return told.borrow_mut().unanswered.push(key);
        };
        let allocation = answer.granted();
        told.borrow_mut().granted.insert(key.clone(), allocation.clone());
        if n % 3 != 0 {
            let acknowledged = rpc.release(&allocation.id).await.is_ok();
            told.borrow_mut().releasing.insert(key, acknowledged);
        }
    }
}

#[tokio::test]
async fn kill_9_under_load_loses_nothing_that_was_acknowledged() {
    // A short history has the broker take snapshots and trim as it goes.
    let mut broker = Broker::start("--keep-events 50").await;
    broker.report(nodes(10, 10_000)).await;
    let told = RefCell::new(Told::default());

    for round in 0..3 {
        let earlier = told.borrow().granted.len();
        let launchers = join_all((0..16).map(|n| launch(broker.another(), format!("{round}-{n}"), &told)));
        let killer = async {
            eventually("some load", async || (told.borrow().granted.len() > earlier + 200).then_some(()))
                .await;
            broker.kill();
        };
        tokio::join!(launchers, killer);
        broker.boot().await;

        let mut known = told.take();
        let newest_token = known.granted.values().map(|held| held.fencing_token).max().unwrap();
        let next = broker.grant(keyed(&format!("after-{round}"))).await;
        assert!(next.fencing_token > newest_token);
        assert!(known.granted.values().all(|held| held.id != next.id));
        known.granted.insert(next.key.clone(), next);

        // A call with an unknown outcome is sent again, which settles it.
        for key in known.unanswered.drain(..) {
            known.granted.insert(key.clone(), broker.grant(keyed(&key)).await);
        }
        for (key, acknowledged) in known.releasing.iter_mut().filter(|(_, acknowledged)| !**acknowledged) {
            *acknowledged = broker.release(&known.granted[key].id).await.is_ok();
        }
        let live = known.granted.values().filter(|held| !known.releasing.contains_key(&held.key));
        assert_eq!(
            broker.audit().await.allocations,
            live.map(|held| (held.id.clone(), held.clone())).collect()
        );

        let retries = known.granted.keys().map(|key| request_call(keyed(key)));
        let outcomes = Pipeline::open(&broker).await.call(retries).await.unwrap();
        for ((key, held), outcome) in known.granted.iter().zip(outcomes) {
            match &outcome.result {
                Some(pb::outcome::Result::Failure(failure)) if known.releasing.contains_key(key) => {
                    assert_eq!(failure.reason(), pb::ErrorReason::AlreadyEnded);
                }
                _ => assert_eq!((&outcome.granted(), known.releasing.get(key)), (held, None)),
            }
        }
        told.replace(known);
    }
}

/// Lets the calls run while the disk is stalled, and fails if any of them finishes.
macro_rules! assert_waiting {
    ($($call:ident),*) => {
        let calls = [$($call.as_mut().map(|_| stringify!($call)).boxed_local()),*];
        if let Ok((name, ..)) = timeout(QUIET, select_all(calls)).await {
            panic!("`{name}` finished before the sync that it rests on");
        }
    };
}

#[tokio::test]
async fn nothing_that_rests_on_a_grant_escapes_before_its_sync() {
    let broker = Broker::start_with_faults("").await;
    broker.report([node("a", 1)]).await;
    let mut watcher = broker.follow(0).await;

    // The pipeline is decided in order, so the grant takes the last core whenever the rest arrive.
    let mut pipeline = Pipeline::open(&broker).await;
    broker.faults().set_disk(Disk::Stalled);
    let mut grant = Box::pin(pipeline.grant_all([keyed("k")]));
    let mut event = Box::pin(watcher.event());
    assert_waiting!(grant, event);
    broker.faults().struck().await;

    let mut rejection = Box::pin(broker.rejection(cores(1)));
    let mut retry = Box::pin(broker.grant(keyed("k")));
    let mut conflict = Box::pin(broker.request(pb::ResourceRequest { priority: 1, ..keyed("k") }));
    // A read may wait or may show the past, but it may not show the grant.
    let mut shows_the_grant = Box::pin(async {
        while broker.allocation_pages(Default::default()).await.concat().is_empty() {
            sleep(QUIET / 10).await;
        }
    });
    let mut snapshot_has_the_grant = Box::pin(async {
        let request = pb::WatchRequest { snapshot: true, no_follow: true, ..Default::default() };
        loop {
            let mut watcher = broker.watch(request.clone()).await.unwrap();
            watcher.rest().await.unwrap();
            if !Picture::from_snapshot(&watcher.snapshot).allocations.is_empty() {
                break;
            }
            sleep(QUIET / 10).await;
        }
    });
    assert_waiting!(grant, event, rejection, retry, conflict, shows_the_grant, snapshot_has_the_grant);

    broker.faults().set_disk(Disk::Working);
    assert_eq!(grant.await, [retry.await]);
    assert_eq!(event.await.r#type(), pb::EventType::Granted);
    assert_eq!(rejection.await.kind(), pb::RejectionKind::NotNow);
    assert_refused(conflict.await, Code::AlreadyExists, pb::ErrorReason::KeyConflict);
    soon("the reads", async { tokio::join!(shows_the_grant, snapshot_has_the_grant) }).await;
}

#[tokio::test]
async fn no_other_change_is_acknowledged_before_its_sync() {
    let broker = Broker::start_with_faults("").await;
    broker.report([node("a", 3)]).await;
    let held = Pipeline::open(&broker).await.grant_all(vec![leased(600_000); 3]).await;

    broker.faults().set_disk(Disk::Stalled);
    let mut release = Box::pin(broker.release(&held[0].id));
    let mut second_release = Box::pin(broker.release(&held[0].id));
    let mut longer_lease = Box::pin(broker.renew(&held[1].id, Some(900_000)));
    let mut revoke = Box::pin(broker.revoke(&held[2].id, false));
    let mut drain = Box::pin(broker.drain("a"));
    let mut pool = Box::pin(broker.set_pool("licence", 1));
    let mut join = Box::pin(broker.report([node("b", 1)]));
    assert_waiting!(release, second_release, longer_lease, revoke, drain, pool, join);
    broker.faults().struck().await;

    broker.faults().set_disk(Disk::Working);
    assert_ne!(release.await.unwrap().already_ended, second_release.await.unwrap().already_ended);
    assert_eq!(longer_lease.await.ttl_ms, Some(900_000));
    tokio::join!(revoke, drain, pool, join);
}

#[tokio::test]
async fn a_full_disk_acknowledges_nothing_and_serves_again_once_there_is_room() {
    survives(Disk::Full).await;
}

#[tokio::test]
async fn a_failing_sync_acknowledges_nothing_and_serves_again_once_it_works() {
    survives(Disk::FailingSyncs).await;
}

async fn survives(fault: Disk) {
    let mut broker = Broker::start_with_faults("").await;
    broker.report([node("a", 2)]).await;
    let earlier = broker.grant(keyed("earlier")).await;
    assert_eq!(broker.health().await, (200, true));

    broker.faults().set_disk(fault);
    assert_eq!(broker.request(keyed("doubtful")).await.unwrap_err().code(), Code::Unavailable);
    broker.faults().struck().await;
    broker.health_becomes(false).await;
    for request in [keyed("doubtful"), cores(1)] {
        assert_eq!(broker.request(request).await.unwrap_err().code(), Code::Unavailable);
    }
    assert_eq!(broker.release(&earlier.id).await.unwrap_err().code(), Code::Unavailable);

    broker.faults().set_disk(Disk::Working);
    broker.health_becomes(true).await;
    let settled = broker.grant(keyed("doubtful")).await;
    let picture = broker.audit().await;
    assert_eq!(picture.allocations, [earlier, settled].map(|held| (held.id.clone(), held)).into());
    let history = broker.history(1).await.unwrap();
    assert_eq!(Vec::from_iter(history.iter().map(|event| event.seq)), [1, 2, 3]);

    broker.kill_and_boot().await;
    assert_eq!(broker.audit().await, picture);
    assert_eq!(broker.history(1).await.unwrap(), history);
}

#[tokio::test]
async fn a_sound_record_that_cannot_be_replayed_keeps_the_broker_from_serving() {
    let stopped_after_a_grant = async |nodes: &[&str]| {
        let mut broker = Broker::start("").await;
        for (name, cores) in nodes.iter().zip(1..) {
            broker.report([node(name, cores)]).await;
        }
        broker.grant(cores(nodes.len() as i64)).await;
        broker.kill();
        let journal = SqliteJournal::open(&broker.data_dir()).unwrap();
        let grant = journal.reader().unwrap().batches(nodes.len() as u64 + 1, 0).unwrap().remove(0).payload;
        (broker, journal, grant)
    };
    let ((.., second_event), (.., third_event)) =
        (stopped_after_a_grant(&["a"]).await, stopped_after_a_grant(&["a", "b"]).await);

    for (cause, payload) in [
        ("where event 3 was due", second_event),
        ("is granted twice", third_event),
        ("does not decode", b"no event".to_vec()),
    ] {
        let (broker, mut journal, _) = stopped_after_a_grant(&["a"]).await;
        // The journal writes it, so its checksum and its place are right.
        let batches = [Batch { first_seq: 3, count: 1, payload }];
        journal.commit(&Commit { batches: &batches, ..Commit::default() }).unwrap();
        drop(journal);

        let output = broker.serve().finish().await.exits(1).complains(&["damaged", cause]);
        assert!(!(output.stdout + &output.stderr).contains("listening"));
    }
}
