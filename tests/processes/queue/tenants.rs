//! Quotas, and what one tenant can learn of another or do to it.

use pb::ErrorReason;
use serde_json::json;
use tonic::Code;

use super::*;

#[tokio::test]
async fn a_quota_limits_fills_in_says_so_and_changes_at_run_time() {
    let mut broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(2), ..node("a", 16) }]).await;
    broker.run("quota set * --max-priority 0 --max-walltime 2h --default-walltime 1h").await.exits(0);
    let set = broker.run("quota set lab --cpus 4 --memory 8G --cpus-per-gpu 3 --memory-per-gpu 2G").await;
    set.exits(0).prints(&["8 GiB"]);
    broker.kill_and_boot().await;

    let granted =
        broker.run("request --tenant lab --gpus 1 --json").await.exits(0).json()["allocation"].take();
    let (id, taken) = (granted["id"].as_str().unwrap(), &granted["placements"][0]);
    assert_eq!(
        [&taken["cpu_millis"], &taken["memory_bytes"], &granted["walltime_ms"]],
        [3000, 2 * GIB, 3_600_000]
    );
    for (flags, code, words) in [
        ("--cpus 2", 3, "it allows 4 CPU, the tenant holds 3 CPU, and this needs 2 CPU"),
        ("--cpus 5 --wait", 4, "it allows 4 CPU"),
        ("--priority 1", 4, "a priority of 0"),
        ("--walltime 3h", 4, "a walltime of 2h"),
    ] {
        broker
            .run(&format!("request --tenant lab {flags}"))
            .await
            .exits(code)
            .prints(&["quota of tenant lab", words]);
    }
    broker.run(&format!("resize {id} --cpus 5")).await.exits(4).prints(&["quota"]);
    broker.run(&format!("resize {id} --walltime 3h")).await.exits(4).prints(&["quota"]);
    broker.run(&format!("resize {id} --walltime 2h")).await.exits(0);
    broker
        .run("quota list")
        .await
        .exits(0)
        .prints(&["3 CPUs, 2 GiB memory, 1 GPU in 1 allocation", "max-walltime 2h"]);

    let (request, _) = start_waiting(&broker, "--tenant lab --cpus 2 --wait").await;
    // The reason agrees with the rejection beside it, also while no node could serve it.
    for change in ["drain a", "undrain a"] {
        broker.run(change).await.exits(0);
        assert_eq!(broker.run("queue --json").await.json()[0]["reason"], "quota");
    }
    let quota =
        broker.run("quota set lab --unset cpus --borrow=false --json").await.exits(0).json()["quota"].take();
    assert_eq!(
        json!([quota["cpu_millis"], quota["memory_bytes"], quota["borrow"]]),
        json!([null, 8 * GIB, false])
    );
    request.finish().await.exits(0).complains(&["over the quota"]);
    broker.run("quota remove lab").await.exits(0).prints(&["no quota of its own"]);
    broker.run("request --tenant lab --memory 9G").await.exits(0);
}

#[tokio::test]
async fn limits_on_each_user_are_set_inherited_and_unset_apart_from_the_tenants() {
    let mut broker = Broker::start("").await;
    broker.run("quota set * --per-user --allocations 9").await.exits(0);
    broker.run("quota set lab --gpus 8").await.exits(0);
    broker
        .run("quota set lab --per-user --gpus 2 --cpus 4 --pool matlab=1")
        .await
        .exits(0)
        .prints(&["per-user.gpus"]);
    broker.kill_and_boot().await;
    let all = "gpus 8, per-user.cpus 4, per-user.gpus 2, per-user.allocations 9, per-user.pool.matlab 1";
    broker.run("quota list").await.exits(0).prints(&[all]);
    broker.run("watch --from 1 --no-follow").await.exits(0).prints(&["per-user.gpus 2"]);

    for (flags, left) in [
        ("--per-user --unset gpus", json!([8000, null, 4000])),
        ("--unset per-user.cpus", json!([8000, null, null])),
    ] {
        let quota =
            broker.run(&format!("quota set lab {flags} --json")).await.exits(0).json()["quota"].take();
        assert_eq!(
            json!([quota["gpu_millis"], quota["per_user"]["gpu_millis"], quota["per_user"]["cpu_millis"]]),
            left
        );
    }
    assert!(
        broker.run("quota set lab --unset per-user --json").await.exits(0).json()["quota"]["per_user"]
            .is_null()
    );
    for flags in
        ["--per-user", "--per-user --waiting 1", "--per-user --max-walltime 1h", "--unset per-user.weight"]
    {
        broker.run(&format!("quota set lab {flags}")).await.exits(2);
    }
}

#[tokio::test]
async fn one_tenant_can_neither_see_nor_touch_anothers_request_quota_or_usage() {
    let broker = Secured::start(PATIENT).await;
    broker.as_operator().report([node("a", 2)]).await;
    let own = broker.with_token(&broker.token("own --role launcher --tenant secret").await);
    let token = broker.token("other --role launcher --tenant other").await;
    let other = broker.with_token(&token);
    broker.operate("quota set secret --cpus 7").await.exits(0);
    let holder = own.grant(cores(2)).await.id;
    let id = own.enqueue("k", cores(1)).await.id;
    let assert_shut_out = async || {
        let (code, reason) = (Code::PermissionDenied, ErrorReason::PermissionDenied);
        assert_refused(other.collect(&id).await, code, reason);
        assert_refused(other.cancel(&id).await, code, reason);
        assert_refused(other.launcher().attend(pb::AttendRequest { id: id.clone() }).await, code, reason);
    };
    assert_shut_out().await;
    for line in [
        "queue",
        "usage",
        "usage --by user",
        "quota list",
        "watch --from 1 --no-follow",
        "watch --snapshot --no-follow",
    ] {
        let line = format!("{line} --json");
        broker.operate(&line).await.exits(0).prints(&["secret"]);
        let seen = broker.run_with(&token, &line).await.exits(0).stdout;
        assert!(!seen.contains("secret"), "{line} shows {seen}");
    }
    for line in [
        "usage --tenant secret",
        "usage --tenant secret --by user",
        "queue --tenant secret",
        "quota set other --cpus 9",
    ] {
        broker.run_with(&token, line).await.exits(1);
    }
    own.release(&holder).await.unwrap();
    assert_shut_out().await;
    assert_eq!(own.collect(&id).await.unwrap().granted().tenant, "secret");
}
