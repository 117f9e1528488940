//! How running tasks are stopped, and what that is called.

use super::*;

#[tokio::test]
async fn a_task_that_exits_with_0_at_its_walltime_has_timed_out_and_was_warned() {
    let site = Site::start("", &["a"]).await;
    let script = "trap 'echo warned' USR1; trap 'exit 0' TERM; while :; do sleep 0.02; done 2>/dev/null";
    site.submit("--walltime 3s --signal USR1@1s", script).await;
    site.submit("--after 1", "true").await;
    assert_eq!(site.ended(2).await["state"], "cancelled");
    let job = site.job(1).await;
    assert_eq!((history(&job), &job["tasks"][0]["exit_code"]), (vec!["timed_out"], &0.into()));
    assert_eq!(site.logs(1).await, "warned\n");
}

#[tokio::test]
async fn cancelling_stops_the_whole_tree_after_its_grace_and_uses_no_retry() {
    let site = Site::start("", &["a"]).await;
    let script =
        format!("trap 'echo got >signal' USR2; trap '' TERM; setsid sleep 600 & echo $! >daemon; {HOLD}");
    site.submit("--grace 200ms --retries 3", &script).await;
    site.started("1_0.1").await;
    site.run("cancel 1 --signal usr2").await.exits(0);
    site.file("signal").await;
    site.run("cancel 1").await.exits(0);
    site.run("wait 1").await.exits(1).prints(&["cancelled: SIGKILL; cancelled by token:me"]);
    assert!(!is_alive(site.file("daemon").await.trim().parse().unwrap()));
    assert_eq!(
        (history(&site.job(1).await), site.run("allocations -q").await.stdout),
        (vec!["cancelled"], String::new())
    );
    site.run("cancel 1").await.exits(0).prints(&["already ended"]);
    let id = site.run("allocations --ended -q").await.stdout;
    site.run(&format!("allocations {id}")).await.exits(0).prints(&["its task of job 1 was cancelled"]);
}

#[tokio::test]
async fn what_a_command_leaves_is_stopped_and_being_killed_is_not_being_out_of_memory() {
    let site = Site::start("", &["a"]).await;
    site.submit("", "sleep 600 & echo $! >left; kill -9 $$").await;
    site.run("wait 1").await.exits(1).prints(&["failed: SIGKILL"]);
    assert!(!is_alive(site.file("left").await.trim().parse().unwrap()));
    site.submit("", "head -c 150M /dev/zero | tail >/dev/null").await;
    let ending = &site.ended(2).await["tasks"][0]["history"][0]["ending"];
    assert!(
        ending["peak_memory_bytes"].as_i64().unwrap() > 150 << 20
            && ending["cpu_time_ms"].as_i64().unwrap() > 0
    );
}

#[tokio::test]
async fn a_preempted_task_runs_again_unless_it_asked_not_to() {
    let site = Site::start("", &["a"]).await;
    site.submit("--preemptible --signal USR1@30s", &format!("trap 'exit 0' USR1; {HOLD}")).await;
    site.submit("--preemptible --no-requeue", HOLD).await;
    site.started("1_0.1").await;
    site.started("2_0.1").await;
    site.spawn("submit --follow --cpus 2 --priority 1", "true").finish().await.exits(0);
    site.started("1_0.2").await;
    site.release();
    assert_eq!(history(&site.ended(1).await), ["preempted", "succeeded"]);
    assert_eq!(site.ended(2).await["state"], "preempted");
}

#[tokio::test]
async fn ending_a_tasks_allocation_or_its_place_in_the_queue_cancels_it() {
    let site = Site::start("", &["a --cpus 3"]).await;
    let ways = ["release", "revoke", "revoke --force"];
    site.submit("--array 0-3", HOLD).await;
    assert_eq!(site.run("release --mine --json").await.stdout, "[]\n");
    site.run(&format!("cancel {}", site.run("queue -q").await.stdout)).await.exits(0);
    for (index, way) in ways.into_iter().enumerate() {
        let [_, shell] = site.started(&format!("1_{index}.1")).await;
        let id =
            site.job(1).await["tasks"][index]["history"][0]["allocation_id"].as_str().unwrap().to_owned();
        site.broker.run(&format!("{way} {id}")).await.exits(0);
        site.run(&format!("wait 1_{index}")).await.exits(1);
        assert!(!is_alive(shell), "{way}");
    }
    assert_eq!(states(&site.ended(1).await), ["cancelled"; 4]);
}

#[tokio::test]
async fn a_keeper_that_its_user_has_stopped_does_not_keep_a_task_from_being_cancelled() {
    let site = Site::start("", &["a"]).await;
    site.submit("--grace 100ms", HOLD).await;
    let [keeper, shell] = site.started("1_0.1").await;
    send(keeper, Signal::STOP);
    site.run("cancel 1").await.exits(0);
    assert_eq!((&site.ended(1).await["state"], is_alive(shell)), (&"cancelled".into(), false));
}

#[tokio::test]
async fn a_killed_keeper_leaves_no_script_behind() {
    let site = Site::start("", &["a"]).await;
    site.broker.sandbox.write("job.sh", format!("echo $0 >path; {HOLD}"));
    site.submit("--no-requeue job.sh", "").await;
    send(site.started("1_0.1").await[0], Signal::KILL);
    assert_eq!(site.ended(1).await["state"], "node_failed");
    assert!(!fs::exists(site.file("path").await.trim()).unwrap());
}

#[tokio::test]
async fn a_launcher_that_adopts_its_allocations_leaves_those_of_its_jobs_alone() {
    let site = Site::start("", &["a"]).await;
    site.submit("--tag launcher=me", HOLD).await;
    site.started("1_0.1").await;
    let own = site.run("request --cpus 1 --tag launcher=me -q").await.exits(0).stdout;
    let client = allotment_client::Client::new(site.broker.brokers());
    let leases = client.adopt_all(&allotment_client::Filter::new().tag("launcher", "me")).await.unwrap();
    assert_eq!(Vec::from_iter(leases.iter().map(|lease| lease.id())), [own.trim()]);
}
