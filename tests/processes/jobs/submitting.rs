//! What a task starts with, what is refused, and where its results are.

use super::*;

#[tokio::test]
async fn a_bare_up_runs_the_job_of_a_user_without_root() {
    let (sandbox, port) = (Sandbox::default(), Port::reserve());
    let command = |args: &str| match rustix::process::geteuid().is_root() {
        true => sandbox.command_as(54_321, args),
        false => sandbox.command(args),
    };
    let mut up = Process::spawn(&mut command(&format!("up --listen {} --cpus 1 --no-nvml", port.address())));
    up.says("submit --follow").await;
    let submit = format!("submit --broker {} --follow -- echo hi", port.address());
    assert_eq!(Process::spawn(&mut command(&submit)).finish().await.exits(0).stdout, "hi\n");
}

#[tokio::test]
async fn a_task_has_its_submitters_surroundings_and_grant_and_nothing_of_the_agents() {
    let site =
        Site::start("", &["a --cpus 4 --gpus 2 --gpu-sharing time-sharing --max-clients-per-gpu 4"]).await;
    fs::create_dir(site.broker.sandbox.path("sub")).unwrap();
    let script = r#"echo "$MINE|$GIVEN|${ALLOT_TOKEN-none}|${ALLOT_JOIN_TOKEN-none}|${PWD##*/}|$CUDA_VISIBLE_DEVICES|$OMP_NUM_THREADS"
        echo "$ALLOT_JOB $ALLOT_TASK_INDEX $ALLOT_ATTEMPT $ALLOT_NODE"; echo bad >&2
        echo $(ls /proc/self/fd); [ $(ulimit -n) -le 1024 ]; grep SigBlk /proc/self/status"#;
    let mut submit = site.command("submit --follow --cpus 2 --gpus 0.5 --chdir sub --env GIVEN=a=b", script);
    let printed = Process::spawn(submit.env("MINE", "two words")).finish().await.exits(0).stdout;
    assert_eq!(
        printed,
        "two words|a=b|none|none|sub|0|2\n1 0 1 a\nbad\n0 1 2 3\nSigBlk:\t0000000000000000\n"
    );
    site.run("allocations --ended").await.exits(0).prints(&["2 CPUs, 0.5 GPUs", "released"]);
    site.broker.run("watch --from 1 --no-follow").await.prints(&[
        "job_submitted",
        "attempt 1 on a",
        "job_ended",
    ]);
}

#[tokio::test]
async fn a_script_runs_as_it_was_when_submitted_however_it_was_saved() {
    let site = Site::start("", &["a"]).await;
    for script in
        ["#!/bin/bash -e\necho \"$1\"\n", "\u{feff}#! /usr/bin/env  sh\r\necho \"$1\"\r\n", "echo \"$1\""]
    {
        site.broker.sandbox.write("job.sh", script);
        let id = site.submit("--hold job.sh given", "").await;
        site.broker.sandbox.write("job.sh", "exit 1");
        site.run(&format!("resume {id}")).await.exits(0);
        assert_eq!(
            (&site.ended(id).await["name"], &*site.logs(id).await),
            (&"job.sh".into(), "given\n"),
            "{script}"
        );
    }
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_submits_nothing() {
    let site = Site::start("", &["a"]).await;
    let _plain = FakeAgent::start(&site.broker, [node("big", 64)]).await;
    site.broker.sandbox.write("blank", "\n \n");
    site.broker.sandbox.write("two", "a\nb\n");
    for (args, status, cause) in [
        ("--after 1 -- true", 2, "there is no job 1"),
        ("--after 1_2 -- true", 2, "--after-each"),
        ("--array 5-1 -- true", 2, "empty"),
        ("--array 0-10000000 -- true", 2, "may have 10000000"),
        ("--array 1-5,3 -- true", 2, "overlap"),
        ("--array 0-2 --each-line two -- true", 2, "there are 2 lines"),
        ("--each-line blank -- true", 2, "no lines"),
        ("--retries 101 -- true", 2, "retries"),
        ("--begin 03/04/2031 -- true", 2, "--begin"),
        ("--walltime 1m --signal USR1@2m -- true", 2, "shorter than the walltime"),
        ("--user bob -- true", 2, "drop --user"),
        ("--grace 30d -- true", 2, "error: --grace is longer"),
        ("--pin -- true", 4, "need a node that confines"),
        ("hostname", 2, "allot submit -- hostname"),
        ("blank", 2, "is empty"),
        ("--cpus 8 -- true", 4, "nodes that run your jobs"),
        ("--pool none=1 -- true", 4, "none"),
        ("--booking none -- true", 1, "no booking"),
    ] {
        site.run(&format!("submit {args}")).await.exits(status).complains(&[cause]);
    }
    site.run("submit --dry-run -- true").await.exits(0);
    assert_eq!(site.run("submit --cpus 8 --json -- true").await.exits(4).json()["dry_run"], false);
    assert_eq!(site.run("jobs --all --json").await.json(), serde_json::json!([]));
    site.run("logs 1").await.exits(1).complains(&["no job 1"]);
}

#[tokio::test]
async fn what_is_missing_on_the_node_fails_the_task_with_that_reason() {
    let site = Site::start("", &["a"]).await;
    for (args, reason) in [
        ("--chdir /no/such -- true", "cannot enter the directory \"/no/such\""),
        ("-- no-such-program", "cannot find the program"),
        ("-- ./hold", "Permission denied"),
        ("--output hold/out -- true", "cannot open the output file"),
        ("--output /dev/full -- echo lost", "cannot write all of its output file"),
    ] {
        site.run(&format!("submit --follow {args}")).await.exits(1).complains(&[reason]);
    }
}

#[tokio::test]
async fn output_goes_to_the_log_and_to_the_files_that_are_named() {
    let site = Site::start("", &["a"]).await;
    let id = site
        .submit(
            "--name n --array 3 --output out/%x-%j-%a-%N.%n%% --error err",
            "echo out; sleep 0.1; echo err >&2",
        )
        .await;
    site.ended(id).await;
    assert_eq!(
        [site.file("out/n-1-3-a.1%").await, site.file("err").await, site.logs("1_3").await],
        ["out\n", "err\n", "out\nerr\n"]
    );
}

#[tokio::test]
async fn a_task_that_prints_without_end_keeps_only_its_start_and_its_end() {
    let site = Site::start("", &["a"]).await;
    let id = site.submit("", "echo first; head -c 100000000 /dev/zero; echo last").await;
    site.ended(id).await;
    let logs = files_under(&site.broker.sandbox.path("state"));
    let log = logs.iter().find(|path| path.to_str().unwrap().contains("/1_0.1-")).unwrap();
    assert!(std::os::unix::fs::MetadataExt::blocks(&fs::metadata(log).unwrap()) * 512 < 72 << 20);
    let printed = site.run("logs 1").await.exits(0).complains(&["31.4 MiB of the log are left out"]).stdout;
    assert!(printed.starts_with("first\n") && printed.ends_with("\0last\n") && printed.len() == 64 << 20);
}

#[tokio::test]
async fn jobs_stand_in_the_one_queue_which_says_why_each_waits() {
    let site = Site::start("--wait-grace 100ms", &["a"]).await;
    site.broker.run("quota set default --cpus 1").await.exits(0);
    let first = site.submit("--array 0-1", HOLD).await;
    site.started("1_0.1").await;
    site.submit("--after 1", "true").await;
    site.submit("--begin +1h", "true").await;
    site.run("queue").await.prints(&["quota", "waits for job 1", "begins at"]);
    assert_eq!(site.run("queue --json").await.json()[0]["job_id"], first);
    let last = site.submit("--begin +1s", "true").await;
    site.release();
    site.run(&format!("wait 1 2 {last}")).await.exits(0);
    site.run("cancel --mine").await.exits(0).prints(&["Cancelled 3"]);
    assert!(site.run("usage --by user --json").await.json()[0]["cpu_hours_granted"].as_f64().unwrap() > 0.0);
}

#[tokio::test]
async fn ended_jobs_are_forgotten_unless_another_depends_on_them_and_no_id_is_used_again() {
    let mut site = Site::start("--keep-jobs-for 1s --keep-events 1", &["a"]).await;
    let needed = site.submit("--hold", "true").await;
    site.submit(&format!("--hold --after {needed}"), "true").await;
    site.run("resume 1").await.exits(0);
    site.run("wait 1").await.exits(0);
    site.submit("", "true").await;
    eventually("forgetting", async || (site.run("jobs --all -q").await.stdout == "1\n2\n").then_some(()))
        .await;
    site.broker.kill_and_boot().await;
    assert_eq!(site.submit("--hold", "true").await, 4);
}

#[tokio::test]
async fn a_script_runs_from_a_private_directory_and_its_flags_are_not_mistaken() {
    let site = Site::start("", &["a"]).await;
    site.broker.sandbox.write("train.sh", "# old line ends\rstat -c %a \"${0%/*}\"\recho \"$@\"\r");
    let followed = site.run("submit --follow train.sh -- --output model.pt").await;
    assert_eq!(followed.exits(0).stdout, "700\n--output model.pt\n");
    site.run("submit train.sh --output model.pt").await.exits(2).complains(&["after `--`"]);
    site.run("submit train.sh --epochs 90").await.exits(2).complains(&["train.sh -- --epochs"]);
    assert!(!site.has("model.pt"));
}

#[tokio::test]
async fn an_absent_node_hides_only_its_own_logs() {
    let mut site = Site::start("", &["a --cpus 1", "b --cpus 1"]).await;
    site.submit("--array 0-999999", &format!("echo on $ALLOT_NODE; {HOLD}")).await;
    site.started("1_1.1").await;
    site.started("1_0.1").await;
    site.run("cancel 1").await.exits(0);
    site.run("wait 1").await.exits(1);
    let first = site.logs("1_0").await;
    site.kill_agent(&first[3..4]);
    let logs = site.run("logs 1").await.exits(1).complains(&["1_0: the agent of"]);
    assert!(logs.stdout.starts_with("on ") && logs.stdout != first && logs.stderr.lines().count() < 9);
}

#[tokio::test]
async fn a_key_gives_its_job_again_to_a_shell_with_another_environment() {
    let site = Site::start("", &["a"]).await;
    for (shell, repeated) in [("one", false), ("other", true)] {
        let mut submit = site.command("submit --key k --json", "true");
        let answer = Process::spawn(submit.env("OLDPWD", shell)).finish().await.exits(0).json();
        assert_eq!((&answer["job"]["id"], &answer["repeated"]), (&1.into(), &repeated.into()));
    }
    let waited = site.run("wait 1 1_0 --json").await.exits(0).json();
    assert!(waited[0]["id"] == 1 && waited[1]["id"] == 1 && waited[1]["tasks"][0]["index"] == 0, "{waited}");
    assert_eq!(site.run("jobs --mine -q").await.stdout, "1\n");
    site.run("hold 1_0").await.exits(2).complains(&["leave out _0"]);
    site.broker.run("drain a --from +1d").await.exits(0);
    site.run("request --node a").await.exits(3).prints(&["node a is to be drained in "]);
    site.run("release 1").await.exits(1).complains(&["allot cancel 1"]);
    site.run("logs 1 --attempt 5").await.exits(1).complains(&["job 1 has no attempt 5"]);
}

#[tokio::test]
async fn a_log_as_json_keeps_the_characters_that_lie_across_its_pieces() {
    let site = Site::start("", &["a"]).await;
    let text = "節".repeat(100_000);
    site.broker.sandbox.write("text", &text);
    site.ended(site.submit("", "cat text").await).await;
    let pieces = site.logs("1 --json").await;
    let pieces = pieces.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(String::from_iter(pieces.map(|it| it["text"].as_str().unwrap().to_owned())) == text);
}

#[tokio::test]
async fn following_an_array_goes_on_past_a_log_that_is_gone() {
    let mut site = Site::start("", &["a --cpus 1", "b --cpus 1"]).await;
    site.submit("--array 0-1", &format!("echo task $ALLOT_TASK_INDEX; {HOLD}")).await;
    site.started("1_1.1").await;
    site.run("cancel 1_0").await.exits(0);
    site.run("wait 1_0").await.exits(1);
    let node = site.job(1).await["tasks"][0]["node"].as_str().unwrap().to_owned();
    site.kill_agent(&node);
    site.broker.run(&format!("remove {node} --force")).await.exits(0);
    let mut following = site.spawn("logs --follow 1", "");
    following.says("task 1").await;
    site.release();
    following.finish().await.exits(1).complains(&["1_0: "]);
}

#[tokio::test]
async fn a_job_shows_its_tenants_defaults_and_a_token_of_a_tenant_without_a_quota_is_remarked_on() {
    let site = Site::start("", &["a"]).await;
    site.broker.run("quota set default --default-walltime 1h").await.exits(0);
    site.submit("--hold", "true").await;
    assert_eq!(site.job(1).await["request"]["walltime_ms"], 3_600_000);
    for (tenant, is_remarked) in [("default", false), ("defualt", true)] {
        let made = site.broker.run(&format!("token create {tenant} --role launcher --tenant {tenant}")).await;
        assert_eq!(made.exits(0).stderr.contains("no quota of its own"), is_remarked);
    }
}
