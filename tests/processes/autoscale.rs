//! `allot autoscale` on a secured broker, with real agents as its machines.

use std::fs;

use allotment_tests::*;
use serde_json::json;

use crate::jobs::{HOLD, Site, states};

/// A machine runs while its file is there, so none outlasts the sandbox. It boots once the file `off` is gone.
const START: &str = r#"echo $ALLOT_MACHINE >>started; touch machines/$ALLOT_MACHINE; exec >/dev/null 2>&1
    machine=$PWD/machines/$ALLOT_MACHINE
    (while [ -e off ]; do sleep 0.05; done
     [ -e $machine ] || exit
     allot agent $ALLOT_AGENT_FLAGS --no-nvml --address 127.0.0.1 --state-dir state &
     while [ -e $machine ]; do sleep 0.05; done; kill $!) &"#;
const TIMES: &str = "period = '100ms'\nidle_after = '500ms'\n";

/// `lines` replace the usual ones of the same keys.
fn group(name: &str, node: &str, lines: &str) -> String {
    let usual = [
        ("max", "5"),
        ("start", "'sh start'"),
        ("list", "'ls machines'"),
        ("stop", "'rm -f machines/$ALLOT_MACHINE'"),
    ];
    let usual = usual.iter().filter(|(key, _)| !lines.contains(&format!("{key} =")));
    let usual = Vec::from_iter(usual.map(|(key, value)| format!("{key} = {value}"))).join("\n");
    format!("[groups.{name}]\n{usual}\n{lines}\nnode = {{ {node}, allow_root_jobs = true }}\n")
}

async fn cloud(groups: &[String]) -> Site {
    let site = Site::start("", &[]).await;
    fs::create_dir(site.broker.sandbox.path("machines")).unwrap();
    site.broker.sandbox.write("start", START);
    site.broker.sandbox.write("scale.toml", format!("{TIMES}{}", groups.concat()));
    site
}

fn scaler(site: &Site, flags: &str) -> Process {
    let mut command = site.command(&format!("autoscale --config scale.toml {flags}"), "");
    command.env("ALLOT_TOKEN", shared_token("operator")).env("ALLOT_JOIN_TOKEN", shared_token("join"));
    Process::spawn(&mut command)
}

/// The groups of all machines that were ever started, sorted.
fn started(site: &Site) -> Vec<String> {
    let names = fs::read_to_string(site.broker.sandbox.path("started")).unwrap_or_default();
    let mut groups = Vec::from_iter(names.lines().map(|name| name.rsplit_once('-').unwrap().0.to_owned()));
    groups.sort();
    groups
}

async fn machines_come_to(site: &Site, count: usize) {
    let probe = async || (files_under(&site.broker.sandbox.path("machines")).len() == count).then_some(());
    eventually(&format!("{count} machines"), probe).await;
}

/// No machine, no node, and no allocation but the scaler's lock.
async fn comes_to_none(site: &Site) {
    machines_come_to(site, 0).await;
    site.broker.comes_to(1, 0).await;
    assert_eq!(site.broker.node_pages(Default::default()).await.concat(), []);
}

#[tokio::test]
async fn a_mixed_burst_starts_just_the_machines_that_it_needs_and_scales_back_to_none() {
    let site = cloud(&[
        group("cpu", "cpus = 4, memory = '8G', labels = { zone = 'a' }", "cost = 1"),
        group("dear", "cpus = 4, memory = '8G'", "cost = 2"),
        group("t4", "cpus = 2, gpus = 1, gpu_model = 'T4'", "cost = 3"),
        group("a100", "cpus = 2, gpus = 2, gpu_model = 'A100', gpu_memory = '40G'", "cost = 9"),
    ])
    .await;
    let jobs = [
        site.submit("--wait-for-nodes --cpus 1 --gpus 1 --gpu-model A100 --array 0-1", HOLD).await,
        site.submit("--wait-for-nodes --cpus 2 --memory 1G --array 0-3", HOLD).await,
    ];
    let impossible = site.submit("--wait-for-nodes --cpus 1 --select arch=riscv", "true").await;
    let seq = site.broker.status().await.seq;
    let plan = scaler(&site, "--dry-run --json").finish().await.exits(0).json();
    let plan = Vec::from_iter(
        plan.as_array().unwrap().iter().map(|it| json!([it["action"], it["group"], it["count"]])),
    );
    assert_eq!(plan, [json!(["start", "a100", 1]), json!(["start", "cpu", 2]), json!(["none", null, null])]);
    assert_eq!((started(&site).len(), site.broker.status().await.seq), (0, seq));

    let mut scaler = scaler(&site, "");
    scaler.says("no group's machines could serve it").await;
    for attempt in ["1_0.1", "1_1.1", "2_0.1", "2_1.1", "2_2.1", "2_3.1"] {
        site.started(attempt).await;
    }
    site.release();
    for job in jobs {
        assert!(states(&site.ended(job).await).iter().all(|&state| state == "succeeded"));
    }
    site.run(&format!("cancel {impossible}")).await.exits(0);
    comes_to_none(&site).await;
    assert_eq!(started(&site), ["a100", "cpu", "cpu"]);
    let log = scaler.terminate().await.exits(0).complains(&["4 waiting for", "has been idle"]).stderr;
    assert!(!log.contains("WARN"), "{log}");
}

#[tokio::test]
async fn a_second_copy_and_a_restart_start_nothing_twice_and_stop_only_what_is_empty() {
    let mut site = cloud(&[group("cpu", "cpus = 2", "")]).await;
    site.broker.sandbox.write("off", "");
    let mut first = scaler(&site, "");
    first.says("scaling cpu").await;
    let long = site.submit("--cpus 2", HOLD).await;
    site.submit("--cpus 2", "true").await;
    site.spawn("submit --cpus 3", "true")
        .finish()
        .await
        .exits(4)
        .complains(&["no machine that the autoscaler", "2 of the 3 CPUs"]);
    site.broker.set_pool("matlab", 5).await;
    site.broker.run("book demo --pool matlab=1 --from now --for 1h --whole-tenant").await.exits(0);
    site.run("submit --booking demo -- true").await.exits(4).complains(&["cannot fit in the booking demo"]);
    let mut waiting = site.spawn("request --pool matlab=20 --wait --wait-for-nodes", "");
    waiting.says("it waits for a pool to grow: pool matlab has 5 of the 20 needed").await;
    waiting.terminate().await;
    assert!(!site.run("queue").await.prints(&["waits for a node"]).stdout.contains("allot agent"));
    for pool in ["autoscale", "autoscale.cpu"] {
        site.run(&format!("request --pool {pool}=1")).await.exits(1).complains(&["is the autoscaler's"]);
    }
    let mut second = scaler(&site, "");
    second.says("stands by").await;
    machines_come_to(&site, 2).await;
    // They still boot when the second takes over, and when the broker restarts.
    first.terminate().await.exits(0);
    second.says("scaling cpu").await;
    site.broker.kill_and_boot().await;
    fs::remove_file(site.broker.sandbox.path("off")).unwrap();
    site.started("1_0.1").await;
    machines_come_to(&site, 1).await;
    site.release();
    assert_eq!(crate::jobs::history(&site.ended(long).await), ["succeeded"]);
    comes_to_none(&site).await;
    assert_eq!(started(&site), ["cpu", "cpu"]);
}

#[tokio::test]
async fn a_group_that_fails_hangs_or_prints_rubbish_is_named_and_another_serves() {
    let (node, stays) = ("cpus = 2", "echo $ALLOT_MACHINE >>started; touch machines/$ALLOT_MACHINE");
    let site = cloud(&[
        group("rubbish", node, "cost = 1\nlist = 'echo Login required'"),
        group("fails", node, "cost = 2\nstart = 'echo $ALLOT_MACHINE >>started; exit 7'"),
        group("hangs", node, &format!("cost = 3\ncommand_timeout = '1s'\nstart = '{stays}; sleep 60'")),
        group("mute", node, &format!("cost = 4\nboot_timeout = '1s'\nstart = '{stays}'")),
        group("works", node, "cost = 5"),
    ])
    .await;
    let (job, scaler) = (site.submit("--wait-for-nodes --cpus 2", "true").await, scaler(&site, ""));
    assert_eq!(states(&site.ended(job).await), ["succeeded"]);
    comes_to_none(&site).await;
    assert_eq!(started(&site), ["fails", "hangs", "mute", "works"]);
    scaler.terminate().await.exits(0).complains(&[
        "`list` of group rubbish has failed: it printed \"Login\"",
        "`start` of group fails has failed: it ended with exit status: 7",
        "`start` of group hangs has failed: it was killed after 1s",
        "it has not joined within 1s",
    ]);
}

#[tokio::test]
async fn a_group_keeps_its_min_and_never_passes_its_max_though_list_prints_nothing() {
    let site = cloud(&[group("cpu", "cpus = 1", "min = 1\nmax = 3\nlist = 'true'")]).await;
    let mut scaler = scaler(&site, "");
    scaler.says("its group keeps at least 1").await;
    site.broker.run("quota set * --allocations 1").await.exits(0);
    site.broker.run("quota set default --allocations 99").await.exits(0);
    let job = site.submit("--cpus 1 --array 0-9", HOLD).await;
    scaler.says("cpu is at its max").await;
    site.started("1_2.1").await;
    site.release();
    site.ended(job).await;
    machines_come_to(&site, 1).await;
    site.broker.comes_to(2, 0).await;
    assert_eq!(started(&site).len(), 3);
}

#[tokio::test]
async fn a_group_whose_machine_falls_short_is_tried_again_after_a_rest() {
    let site = cloud(&[group("cpu", "cpus = 2", "backoff = '100ms'")]).await;
    site.broker.sandbox.write(
        "start",
        format!("ALLOT_AGENT_FLAGS=$(echo $ALLOT_AGENT_FLAGS | sed s/cpus=2/cpus=1/)\n{START}"),
    );
    let (job, mut scaler) = (site.submit("--wait-for-nodes --cpus 2", "true").await, scaler(&site, ""));
    scaler.says("the last of cpu had less").await;
    site.broker.sandbox.write("start", START);
    assert_eq!(states(&site.ended(job).await), ["succeeded"]);
    assert_eq!(started(&site).len(), 2);
}

#[tokio::test]
async fn a_group_is_whole_again_once_its_one_short_machine_has_gone() {
    let site = cloud(&[group("cpu", "cpus = 2", "min = 2\nbackoff = '100ms'")]).await;
    let first_is_short = "mkdir once && ALLOT_AGENT_FLAGS=$(echo $ALLOT_AGENT_FLAGS | sed s/cpus=2/cpus=1/)";
    site.broker.sandbox.write("start", format!("{first_is_short} && echo $ALLOT_MACHINE >short\n{START}"));
    let mut scaler = scaler(&site, "");
    scaler.says("falls short").await;
    fs::remove_file(site.broker.sandbox.path(&format!("machines/{}", site.file("short").await.trim())))
        .unwrap();
    site.submit("--wait-for-nodes --cpus 2 --array 0-2", HOLD).await;
    site.started("1_2.1").await;
}

#[tokio::test]
async fn a_machine_that_the_broker_refuses_to_record_stops_no_other_group() {
    let site = cloud(&[group("odd", "cpus = 1", ""), group("cpu", "cpus = 2", "")]).await;
    site.broker.sandbox.write("off", "");
    let mut scaler = scaler(&site, "");
    scaler.says("scaling odd").await;
    site.broker.set_pool("autoscale.odd", 0).await;
    site.broker.sandbox.write("machines/odd-1", "");
    scaler.says("pool autoscale.odd").await;
    site.submit("--cpus 2", "true").await;
    scaler.says("starting cpu-").await;
}

#[tokio::test]
async fn a_label_that_differs_between_machines_is_no_shortfall() {
    let site = cloud(&[group("cpu", "cpus = 1", "min = 2")]).await;
    site.broker.sandbox.write(
        "start",
        format!("ALLOT_AGENT_FLAGS=\"$ALLOT_AGENT_FLAGS --label=own=$ALLOT_MACHINE\"\n{START}"),
    );
    let scaler = scaler(&site, "");
    let has_joined_twice = async || (scaler.stderr().matches("has joined").count() == 2).then_some(());
    eventually("two machines", has_joined_twice).await;
    let log = scaler.terminate().await.exits(0).stderr;
    assert!(!log.contains("falls short"), "{log}");
}

#[tokio::test]
async fn a_wrong_file_or_credential_is_named_and_starts_nothing() {
    let site = cloud(&[]).await;
    for (file, complaint) in [
        (String::new(), "groups"),
        (group("cpu", "cpus = 2", "maxx = 3"), "did you mean max?"),
        (group("cpu", "cpus = 2", "min = 9"), "`min` above its `max`"),
        (group("cpu", "cpus = 2", "max = -1"), "expected a whole number"),
        (group("cpu", "cpus = 2", "cost = 0"), "above 0"),
        (group("cpu", "cpus = 2", "stop = ''"), "needs `stop`"),
        (group("cpu", "memory = '2G'", ""), "needs `cpus`"),
        (group("cpu", "cpus = 2, gpu_model = 'T4'", ""), "set `gpus`"),
        (group("\"a b\"", "cpus = 2", ""), "no name for a group"),
    ] {
        site.broker.sandbox.write("scale.toml", file);
        scaler(&site, "").finish().await.exits(2).complains(&["scale.toml", complaint]);
    }
    site.broker.sandbox.write("scale.toml", group("cpu", "cpus = 2", "min = 1"));
    site.run("autoscale --config scale.toml").await.exits(1).complains(&["operator"]);
    assert!(started(&site).is_empty());
}
