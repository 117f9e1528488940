//! How a run gets and keeps its grant: through an agent or on a lease, and what an outage does to each.

use std::time::Duration;

use tokio::time::sleep;

use super::*;

#[tokio::test]
async fn a_held_command_outlives_an_outage_that_ends_a_leased_one() {
    let mut site = Site::start("1s").await;
    let mut held = site.launch("", "hold_as held");
    let command = site.pid("held").await;
    let grant = site.only().await;
    assert!(grant.holder.is_some() && grant.ttl_ms.is_none());
    let leased = site.launch("--ttl 2s", "hold_as leased");
    let leased_command = site.pid("leased").await;

    // Several times the lease with its notice, and the time after which a node is lost.
    site.broker.kill();
    let outage = sleep(Duration::from_secs(12));
    dies(leased_command).await;
    outage.await;
    leased.finish().await.complains(&["its lease could not be renewed in time"]);
    site.broker.boot().await;
    let alone = async || (site.live().await == [grant.clone()]).then_some(());
    eventually("the lease to run out, and the held grant to stand", alone).await;
    assert!(is_alive(command) && held.is_running());

    // The watch has come back too.
    site.revoke(&grant.id, true).await;
    held.finish().await.complains(&["stopping the command"]);
    assert!(!is_alive(command));
}

#[tokio::test]
async fn a_command_that_ends_in_an_outage_exits_and_the_agent_adds_it_back() {
    let mut site = Site::start("1s").await;
    let wrapper = site.launch("", "hold_as command; exit 5");
    site.pid("command").await;
    site.broker.kill();
    site.let_go();
    wrapper.finish().await.exits(5).complains(&["the node's agent will release it"]);
    site.broker.boot().await;
    assert_eq!(site.ending().await, EndReason::ProcessesEnded);
}

#[tokio::test]
async fn the_walltime_holds_in_an_outage() {
    let mut site = Site::start("1s").await;
    let wrapper = site.launch("--walltime 4s", "hold_as command");
    site.pid("command").await;
    site.broker.kill();
    assert_eq!(wrapper.finish().await.complains(&["its walltime is over"]).code, None);
}

#[tokio::test]
async fn a_lease_is_renewed_also_across_a_restart() {
    let mut site = Site::bare("--notice 0s").await;
    site.set_pool("licence", 1).await;
    let wrapper = site.launch("--pool licence=1 --ttl 5s", "hold_as command");
    site.pid("command").await;
    site.broker.kill_and_boot().await;
    sleep(Duration::from_secs(7)).await;
    assert_eq!(site.only().await.placements, []);
    site.let_go();
    assert_eq!(wrapper.finish().await.exits(0).stderr, "");
    assert_eq!(site.ending().await, EndReason::Released);
}

#[tokio::test]
async fn a_reboot_ends_a_holder_and_another_namespace_does_not() {
    let site = Site::start("1s").await;
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().to_owned();
    let pid_namespace = fs::metadata("/proc/self/ns/pid").unwrap().ino();
    let held = |boot_id: &str, pid_namespace| {
        let holder = pb::Holder {
            node: "a".into(),
            boot_id: boot_id.into(),
            pid_namespace,
            mark: 1 << 41,
            ..Default::default()
        };
        pb::ResourceRequest { holder: Some(holder), ..cores(1) }
    };
    let unseen = site.grant(held(&boot_id, pid_namespace + 1)).await;
    site.grant(held("an-earlier-boot", pid_namespace)).await;
    assert_eq!(site.ending().await, EndReason::Killed);
    assert_eq!(site.only().await, unseen);
}

#[tokio::test]
async fn a_lost_node_is_told_of_and_the_command_goes_on() {
    let mut site = Site::start("1s").await;
    let mut wrapper = site.launch("", "hold_as command");
    site.pid("command").await;
    site.agent = None;
    wrapper.says("the node a is lost").await;
    site.let_go();
    wrapper.finish().await.exits(0);
}

#[tokio::test]
async fn a_broker_that_has_lost_its_ledger_stops_the_command() {
    let mut site = Site::start("1s").await;
    let wrapper = site.launch("", "hold_as command");
    site.pid("command").await;
    site.broker.kill();
    fs::remove_dir_all(site.data_dir()).unwrap();
    site.broker.boot().await;
    assert_eq!(wrapper.finish().await.complains(&["ledger was restored or replaced"]).code, None);
}

#[tokio::test]
async fn an_interrupt_while_the_request_is_in_flight_leaks_nothing() {
    let broker = Broker::start_with_faults(FLAGS).await;
    let _agent = broker.spawn(AGENT);
    broker.node_becomes("a", NodeState::Ready).await;
    broker.faults().set_disk(Disk::Stalled);
    let mut wrapper = Process::spawn(
        &mut broker.sandbox.command(&format!("run --broker {} -- /bin/touch ran", broker.address())),
    );
    broker.faults().struck().await;
    wrapper.signal(Signal::INT);
    broker.faults().set_disk(Disk::Working);
    assert_eq!(wrapper.finish().await.code, None);
    broker.follow(1).await.until(EventType::Ended).await;
    assert!(!broker.sandbox.path("ran").exists());
}

#[tokio::test]
async fn each_failure_has_its_status_and_leaves_nothing() {
    let site = Site::start("1s").await;
    let busy = site.grant(cores(1)).await;
    site.sandbox.write("data.txt", "");
    for (args, code, complaint) in [
        ("--cpus 2 -- true", 3, "Rejected: "),
        ("--cpus 3 -- true", 4, "Rejected: "),
        ("--cpus 3 --json -- true", 4, r#""kind":"never""#),
        ("--processes 3 -- true", 4, "allot exec"),
        ("--memory 12 -- true", 2, "--memory"),
        ("--cpus 1", 2, "COMMAND"),
        ("--node x --node y -- true", 2, "none of those in --node is this machine"),
        (&format!("--allocation {} --cpus 1 -- true", busy.id), 2, "takes only --node"),
        (&format!("--allocation {} --node b -- true", busy.id), 2, "its nodes are [a]"),
        ("--allocation 1-1 -- true", 125, "1-1"),
        ("-- no-such-program", 127, "cannot start \"no-such-program\": No such file"),
        ("-- ./data.txt", 126, "Permission denied"),
        ("-- bin/docker run image", 127, "cannot start \"bin/docker\": No such file"),
    ] {
        let output = Process::spawn(&mut site.allot(&format!("run {args}"))).finish().await;
        assert_eq!(output.exits(code).complains(&[complaint]).stdout, "");
        assert_eq!(site.only().await, busy);
    }
    // No command runs, so the answer is the result.
    for (args, code, answer) in [("", 0, "It would be granted (1 CPU on a)"), ("--cpus 999", 4, "Rejected")] {
        let dry_run = &mut site.allot(&format!("run --dry-run {args} -- false"));
        Process::spawn(dry_run).finish().await.exits(code).prints(&[answer]);
    }
    assert_eq!(site.only().await, busy);
}

#[tokio::test]
async fn two_runs_with_one_key_do_not_share_a_grant() {
    let site = Site::start("1s").await;
    let _first = site.launch("--key k --ttl 1h", "hold_as first");
    site.pid("first").await;
    site.launch("--key k --ttl 1h", "say second").finish().await.exits(125).complains(&["key"]);
    assert!(!site.has("second") && site.live().await.len() == 1);
}

#[tokio::test]
async fn the_node_is_this_machines_unless_another_is_named() {
    let mut site = Site::bare(FLAGS).await;
    let _far = FakeAgent::start(&site, [node("far", 64)]).await;
    site.launch("", "true").finish().await.exits(125).complains(&["knows no node for this machine"]);

    // With no agent here, it takes the default lease.
    let wrapper = site.launch("--node far", "hold_as command");
    site.pid("command").await;
    let grant = site.only().await;
    assert_eq!((grant.ttl_ms, grant.holder), (Some(60_000), None));
    assert_eq!(wrapper.terminate().await.code, None);

    site.start_agent("").await;
    let tell = "echo ${ALLOT_NODE-none} $ALLOT_NODES";
    assert_eq!(site.launch("--prefer far", tell).finish().await.exits(0).stdout, "a a\n");
    site.launch("--cpus 8", tell).finish().await.exits(4);
    assert_eq!(site.launch("--cpus 8 --any-node", tell).finish().await.exits(0).stdout, "none far\n");

    let agent = pb::AgentIdentity { id: "1".into(), boot_id: "other".into(), ..Default::default() };
    let _known = FakeAgent::start(&site, [pb::NodeCapacity { agent: Some(agent), ..node("known", 1) }]).await;
    site.launch("--node known", "true").finish().await.exits(0).complains(&["known is another machine"]);

    let mut twin = site.spawn("agent --name b --state-dir state --gpus 0");
    twin.says("reporting b").await;
    site.launch("", tell).finish().await.exits(2).complains(&["choose one with --node"]);
    assert_eq!(site.launch("--node b", tell).finish().await.exits(0).stdout, "b b\n");
}

#[tokio::test]
async fn a_run_inside_an_allocation_adds_nothing_back_and_stops_with_it() {
    let site = Site::start("1s").await;
    let grant = site.grant(pb::ResourceRequest { ttl_ms: Some(3000), ..cores(1) }).await;
    let inside = format!("--allocation {}", grant.id);
    site.launch(&inside, "sleep 5; exit 6").finish().await.exits(6);
    assert_eq!(site.only().await.id, grant.id);

    let wrapper = site.launch(&inside, "hold_as command");
    site.pid("command").await;
    site.release(&grant.id).await.unwrap();
    assert_eq!(wrapper.finish().await.complains(&["stopping the command"]).code, None);

    let revoked = site.grant(cores(1)).await;
    site.revoke(&revoked.id, false).await;
    let refused = site.launch(&format!("--allocation {}", revoked.id), "say ran").finish().await;
    refused.exits(125).complains(&["it is revoked"]);
    assert!(!site.has("ran") && site.only().await.id == revoked.id);
}

#[tokio::test]
async fn a_run_on_an_ephemeral_node_has_a_lease_beside_its_agent() {
    let mut site = Site::bare(FLAGS).await;
    site.start_agent("--ephemeral").await;
    site.set_pool("licence", 1).await;
    let _wrapper = site.launch("--pool licence=1", "hold_as command");
    site.pid("command").await;
    let grant = site.only().await;
    assert_eq!((grant.ttl_ms, grant.holder.is_some()), (Some(60_000), true));
}

#[tokio::test]
async fn the_grant_of_a_container_comes_back_when_that_is_gone_and_not_before() {
    if !can_change_user() {
        return;
    }
    let site = Site::bare(FLAGS).await;
    site.set_pool("licence", 1).await;
    let container = |script: &str| {
        let script = format!(". ./lib; $ALLOT {AGENT} & {script}");
        let words = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", &script];
        Process::spawn(&mut site.program(&words))
    };
    let until = |name| format!("until [ -e {name} ]; do sleep 0.05; done");
    let run = "$ALLOT run --cpus 1 --pool licence=1 -- sh -c '. ./lib; hold_as command'";
    let (start, stop) = (until("start"), until("stop"));
    let first =
        container(&format!("agent=$!; {start}; {run} & {stop}; kill $agent; wait $agent; say stopped; hold"));
    site.node_becomes("a", NodeState::Ready).await;
    site.sandbox.write("start", "");
    site.hear("command").await;
    let grant = site.only().await;
    assert_eq!(grant.ttl_ms, None);

    // The agent moves to another container, and the first one lives on.
    site.sandbox.write("stop", "");
    site.hear("stopped").await;
    let mut second = container("hold");
    second.says("reporting a").await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(site.only().await.id, grant.id);
    drop(first);
    assert_eq!(site.ending().await, EndReason::Killed);
}
