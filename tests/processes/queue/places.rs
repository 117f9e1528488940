//! How a place in the queue is kept and lost, and that a large request is not starved.

use std::cell::Cell;
use std::time::Duration;

use allotment_client::{Answer as Said, Request};
use futures_util::future::join_all;
use pb::{DequeueReason, EndReason, ErrorReason, EventType, operation::Call, outcome::Result as Outcome};
use tokio::time::sleep;
use tonic::Code;

use super::*;

#[tokio::test]
async fn a_whole_node_request_starts_although_small_ones_never_stop_arriving() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    let (client, served) = (connect(&broker), Cell::new(0));
    let stream = async |nth: u64| {
        let small = Request::new().user(format!("u{nth}"));
        let small = if nth.is_multiple_of(2) { small.wait(None) } else { small };
        let small = if nth.is_multiple_of(3) { small } else { small.walltime(Duration::from_secs(30)) };
        loop {
            let answer = client.request(&small).await.unwrap();
            sleep(Duration::from_millis(20 + 3 * nth)).await;
            if let Said::Granted(grant) = answer {
                client.release(&grant.allocation.id).await.unwrap();
                served.set(served.get() + 1);
            }
        }
    };
    let whole = async {
        eventually("a busy node", async || (served.get() > 20).then_some(())).await;
        for terms in ["--cpus 4", "--exclusive --walltime 1h"] {
            let granted = broker.run(&format!("request {terms} --wait --json")).await.exits(0).json();
            assert_ne!(granted["allocation"]["waiting_id"], "", "the node was never to be idle");
            let before = served.get();
            broker.release(granted["allocation"]["id"].as_str().unwrap()).await.unwrap();
            eventually("the small ones to go on", async || (served.get() > before + 8).then_some(())).await;
        }
    };
    tokio::select! {
        () = whole => {}
        _ = join_all((0..16).map(stream)) => unreachable!(),
    }
}

#[tokio::test]
async fn places_survive_the_death_of_the_broker_for_longer_than_the_grace() {
    let (mut broker, mut holder) = full("--wait-grace 3s").await;
    let (mut requests, mut ids) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let (request, id) = start_waiting(&broker, "--cpus 2 --wait --json").await;
        requests.push(request);
        ids.push(id);
    }
    broker.kill();
    sleep(Duration::from_secs(4)).await;
    broker.boot().await;
    // Only clients that attend again keep their places for this long.
    sleep(Duration::from_secs(4)).await;
    assert_eq!(broker.queue().await, ids);
    for (request, id) in requests.into_iter().zip(ids) {
        broker.release(&holder).await.unwrap();
        let granted = request.finish().await.exits(0).json();
        assert_eq!((&granted["allocation"]["waiting_id"], &granted["repeated"]), (&id.into(), &false.into()));
        holder = granted["allocation"]["id"].as_str().unwrap().to_owned();
    }
}

#[tokio::test]
async fn a_killed_clients_request_leaves_and_a_grant_made_to_it_returns() {
    let (broker, holder) = full("--wait-grace 2s").await;
    let mut events = broker.follow(0).await;
    drop(start_waiting(&broker, "--wait").await);
    assert_eq!(events.until(EventType::Dequeued).await.dequeue_reason(), DequeueReason::Abandoned);

    let (mut request, _) = start_waiting(&broker, "--wait").await;
    request.signal(Signal::STOP);
    broker.release(&holder).await.unwrap();
    events.until(EventType::Granted).await;
    drop(request);
    assert_eq!(events.until(EventType::Ended).await.end_reason(), EndReason::NotCollected);
    broker.comes_to(0, 0).await;
}

#[tokio::test]
async fn a_client_that_was_away_when_its_turn_came_asks_again() {
    let (broker, holder) = full("--wait-grace 2s").await;
    let (mut request, _) = start_waiting(&broker, "--wait").await;
    request.signal(Signal::STOP);
    // A call that it has already sent would collect the grant.
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    broker.release(&holder).await.unwrap();
    broker.comes_to(0, 0).await;
    let holder = broker.grant(cores(2)).await.id;
    request.signal(Signal::CONT);
    request.says("waiting again").await;
    broker.release(&holder).await.unwrap();
    request.finish().await.exits(0).prints(&["Granted", "waited"]);
}

#[tokio::test]
async fn a_cancellation_releases_a_grant_unless_it_has_been_collected() {
    let (broker, holder) = full(PATIENT).await;
    let (first, second) = (broker.enqueue("1", cores(1)).await.id, broker.enqueue("2", cores(1)).await.id);
    broker.release(&holder).await.unwrap();
    broker.run("allocations").await.exits(0).prints(&["not yet collected"]);
    let collected = broker.collect(&second).await.unwrap().granted().id;
    broker.run(&format!("cancel {first}")).await.exits(0).prints(&["Cancelled"]);
    for verb in ["cancel", "release"] {
        broker.run(&format!("{verb} {first}")).await.exits(0).prints(&["already left"]);
        broker.run(&format!("{verb} {second}")).await.exits(1).complains(&["already collected", &collected]);
    }
    assert_eq!(Vec::from_iter(broker.audit().await.allocations.into_keys()), [collected]);
}

#[tokio::test]
async fn requests_on_the_pipeline_wait_and_a_repeat_collects() {
    let (broker, holder) = full(PATIENT).await;
    let mut pipeline = Pipeline::open(&broker).await;
    let ask = |key| Call::Request(waiting_call(key, cores(2)));
    let calls = [ask("1"), ask("2"), ask("1"), ask(""), release_call(&holder), ask("1"), ask("2")];
    let outcomes = pipeline.call(calls).await.unwrap();
    let id = |at: usize| match outcomes[at].result.clone() {
        Some(Outcome::Request(response)) => waits(response).id,
        other => panic!("{other:?}"),
    };
    assert_eq!((id(0), id(1)), (id(2), id(6)));
    assert!(matches!(&outcomes[3].result, Some(Outcome::Failure(it)) if it.message.contains("request.key")));
    let granted = outcomes[5].clone().granted();
    assert_eq!((granted.waiting_id, granted.uncollected), (id(0), false));
    assert_eq!(broker.queue().await, [id(1)]);
}

#[tokio::test]
async fn a_snapshot_and_the_later_events_give_the_queue_and_the_quotas() {
    let (broker, holder) = full(PATIENT).await;
    let picture = async || {
        let call = pb::WatchRequest { snapshot: true, no_follow: true, ..Default::default() };
        let mut watcher = broker.watch(call).await.unwrap();
        watcher.rest().await.unwrap();
        (Picture::from_snapshot(&watcher.snapshot).without_sums(), watcher.next_seq)
    };
    broker.enqueue("granted", cores(2)).await;
    let cancelled = broker.enqueue("cancelled", cores(2)).await;
    broker.run("quota set old --cpus 1").await.exits(0);
    let (mut followed, next_seq) = picture().await;
    broker.enqueue("stays", cores(2)).await;
    broker.cancel(&cancelled.id).await.unwrap();
    broker.release(&holder).await.unwrap();
    broker.run("quota remove old").await.exits(0);
    broker.run("quota set new --gpus 1").await.exits(0);
    broker.history(next_seq).await.unwrap().into_iter().for_each(|event| followed.apply(event));
    assert_eq!((followed.waiting.len(), followed.quotas.len()), (1, 1));
    assert_eq!(followed.without_sums(), picture().await.0);

    let printed = broker.run("watch --snapshot --no-follow --json").await.exits(0).json();
    assert_eq!([&printed["waiting"][0]["key"], &printed["quotas"][0]["name"]], ["stays", "new"]);
    let lines = ["queued", "dequeued", "cancelled; 2 CPUs", "quota_set", "new: gpus 1", "waited"];
    broker.run("watch --from 1 --no-follow").await.exits(0).prints(&lines);
}

#[tokio::test]
async fn a_backup_has_the_waiting_requests_and_the_quotas() {
    let (mut broker, holder) = full(PATIENT).await;
    broker.run("quota set default --cpus 2 --max-priority 3").await.exits(0);
    let kept = broker.enqueue("kept", cores(2)).await.id;
    broker.run("backup ledger").await.exits(0);
    let later = broker.enqueue("later", cores(2)).await.id;
    crate::backup::restore(&mut broker, "ledger").await;
    broker.kill_and_boot().await;

    assert_eq!(broker.queue().await, [kept.as_str()]);
    assert_refused(broker.collect(&later).await, Code::NotFound, ErrorReason::NotWaiting);
    broker.run("quota list").await.exits(0).prints(&["cpus 2, max-priority 3"]);
    broker.release(&holder).await.unwrap();
    broker.report([node("a", 2)]).await;
    broker.run("undrain --restored").await.exits(0);
    broker.comes_to(1, 0).await;
    assert_eq!(broker.collect(&kept).await.unwrap().granted().waiting_id, kept);
}

#[tokio::test]
async fn gangs_and_plain_requests_on_one_pipeline_are_each_decided_once_and_in_order() {
    let broker = Broker::start("").await;
    broker.report([node("a", 50), node("b", 50)]).await;
    let pair = || pb::ResourceRequest { parts: vec![cores(1), cores(1)], ..Default::default() };
    let calls = (0..80).map(|at| request_call(if at % 3 == 0 { pair() } else { cores(1) }));
    let outcomes = Pipeline::open(&broker).await.call(calls).await.unwrap();
    let is_granted = |outcome: pb::Outcome| match outcome.result {
        Some(Outcome::Request(answer)) => Answer::decision(answer).is_ok(),
        other => panic!("{other:?}"),
    };
    // Every three take four of the hundred CPUs.
    assert_eq!(
        Vec::from_iter(outcomes.into_iter().map(is_granted)),
        Vec::from_iter((0..80).map(|at| at < 75))
    );
}

#[tokio::test]
async fn a_newcomer_goes_before_a_colleagues_backlog_also_after_a_restart() {
    let mut broker = Broker::start(PATIENT).await;
    broker.report([node("a", 1)]).await;
    let of = |user: &str| pb::ResourceRequest { user: user.into(), ..cores(1) };
    let held = broker.grant(of("ada")).await.id;
    let mut backlog = Vec::new();
    for at in 0..12 {
        backlog.push(broker.enqueue(&format!("ada-{at}"), of("ada")).await.id);
    }
    let newcomer = broker.enqueue("bob", of("bob")).await.id;
    broker.kill();
    broker.boot().await;
    broker.report([node("a", 1)]).await;
    assert_eq!(broker.queue().await[0], newcomer);
    broker.release(&held).await.unwrap();
    assert_eq!(broker.queue().await, backlog);
}

#[tokio::test]
async fn a_waiting_selector_with_a_long_list_follows_the_nodes_labels() {
    let broker = Broker::start(PATIENT).await;
    let zoned = |name, zone: &str| pb::NodeCapacity {
        labels: [("zone".into(), zone.into())].into(),
        ..node(name, 1)
    };
    broker.report([zoned("a", "z0"), zoned("b", "other")]).await;
    let selector = format!("zone in ({})", Vec::from_iter((0..100).map(|at| format!("z{at}"))).join(","));
    let request = pb::ResourceRequest { selector, ..cores(1) };
    let held = broker.grant(request.clone()).await.id;
    let waiting = broker.enqueue("listed", request).await.id;
    broker.report([zoned("a", "other")]).await;
    broker.release(&held).await.unwrap();
    assert_eq!(broker.queue().await, [waiting]);
    broker.report([zoned("b", "z99")]).await;
    let granted = Vec::from_iter(broker.audit().await.allocations.into_values());
    assert_eq!(Vec::from_iter(granted.iter().map(|it| &it.placements[0].node)), ["b"]);
}
