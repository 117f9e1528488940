//! The whole tree ends before the resources return.

use std::{os::unix::process::CommandExt, time::Duration};

use rustix::process::kill_process_group;

use super::*;

/// A double fork, into a session of its own, with no environment, and deaf to SIGTERM.
const ESCAPE: &str = r#"(env -i setsid sh -c '. ./lib; trap "" TERM; hold_as escapee' &)"#;

/// Starts a command that notes SIGTERM, and gives it and the process that it has set loose.
async fn launch_family(site: &Site, flags: &str) -> (Process, [Pid; 2]) {
    let script = format!("{SUPERVISORS}; {ESCAPE}; trap 'say termed; exit 7' TERM; hold_as command");
    let wrapper = Process::spawn(site.wrapping(flags, &script).process_group(0));
    (wrapper, [site.pid("command").await, site.pid("escapee").await])
}

async fn assert_ends_first(site: &Site, family: [Pid; 2], reason: EndReason) {
    let ending = site.ending().await;
    assert_eq!((ending, family.map(is_alive)), (reason, [false; 2]));
}

#[tokio::test]
async fn twenty_runs_on_two_cpus_never_overlap_by_more_and_leave_nothing() {
    let site = Site::start("1s").await;
    // The kernel frees a slot's lock only when every process of the command has ended.
    let script = |n: usize| {
        let work =
            if n.is_multiple_of(4) { format!("{ESCAPE}; hold_as doomed-{n}") } else { "sleep 0.1".into() };
        format!("exec 8>slot-1 9>slot-2; flock -n 8 || flock -n 9 || say overlap; say ran-{n}; {work}")
    };
    let retried = async |n: usize| {
        loop {
            let mut wrapper = site.launch("--cpus 1", &script(n));
            let doomed = async || (site.has(&format!("doomed-{n}")) || !wrapper.is_running()).then_some(());
            eventually("a run to end, or to be ready for its death", doomed).await;
            if wrapper.is_running() {
                return wrapper.signal(Signal::KILL);
            }
            let output = wrapper.finish().await;
            if output.code == Some(0) {
                return;
            }
            output.exits(3);
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    futures_util::future::join_all((0..20).map(retried)).await;

    site.empties().await;
    assert!((0..20).all(|n| site.has(&format!("ran-{n}"))) && !site.has("overlap"));
}

#[tokio::test]
async fn a_killed_wrapper_takes_the_tree_with_it_and_releases_with_no_agent() {
    let site = Site::bare("--notice 2s").await;
    site.set_pool("licence", 1).await;
    let (wrapper, family) = launch_family(&site, "--pool licence=1 --ttl 1h").await;
    drop(wrapper);
    assert_ends_first(&site, family, EndReason::Killed).await;
    assert!(site.has("termed"));
}

#[tokio::test]
async fn killing_the_whole_process_group_leaves_the_keeper_to_clean_up() {
    let site = Site::start("2s").await;
    let (_wrapper, family) = launch_family(&site, "--ttl 1h").await;
    let keeper = site.pid("keeper").await;
    let own_group = async || (rustix::process::getpgid(Some(keeper)) == Ok(keeper)).then_some(());
    eventually("the keeper's own session", own_group).await;
    kill_process_group(site.pid("wrapper").await, Signal::KILL).unwrap();
    assert_ends_first(&site, family, EndReason::Killed).await;
    dies(keeper).await;
    assert_eq!(temporary_files(&site), 0);
}

#[tokio::test]
async fn a_killed_keeper_has_the_wrapper_end_the_tree() {
    let site = Site::start("2s").await;
    let (wrapper, family) = launch_family(&site, "").await;
    kill_process(site.pid("keeper").await, Signal::KILL).unwrap();
    assert_ends_first(&site, family, EndReason::Killed).await;
    wrapper.finish().await.exits(7).complains(&["its keeper died"]);
}

#[tokio::test]
async fn with_all_killed_the_agent_ends_the_tree_even_after_its_own_restart() {
    let mut site = Site::start("2s").await;
    let (wrapper, family) = launch_family(&site, "").await;
    site.agent.take().unwrap().terminate().await.exits(0);
    kill_all(&site, wrapper).await;
    assert_eq!((site.live().await.len(), family.map(is_alive)), (1, [true; 2]));

    site.start_agent("").await;
    assert_ends_first(&site, family, EndReason::Killed).await;
    assert!(site.has("termed"));
}

#[tokio::test]
async fn the_agent_of_allot_up_answers_for_holders_too() {
    let mut site = Site { agent: None, broker: Broker::stopped_plain("") };
    site.sandbox.write("hold", "");
    site.sandbox.write("lib", PRELUDE);
    let up = format!("up --listen {} {FLAGS} --notice 2s --cpus 2 --gpus 0", site.address());
    site.agent = Some(site.sandbox.spawn(&up));
    site.agent.as_mut().unwrap().says("Allotment is up").await;
    let (wrapper, family) = launch_family(&site, "").await;
    kill_all(&site, wrapper).await;
    assert_ends_first(&site, family, EndReason::Killed).await;
}

#[tokio::test]
async fn cancelling_the_command_ends_its_children() {
    let site = Site::start("2s").await;
    let (mut wrapper, family) = launch_family(&site, "").await;
    wrapper.signal(Signal::TERM);
    assert_ends_first(&site, family, EndReason::Released).await;
    assert_eq!(wrapper.finish().await.exits(7).stderr, "");
}

#[tokio::test]
async fn revocation_ends_the_tree_and_says_why() {
    let site = Site::start("2s").await;
    let (wrapper, family) = launch_family(&site, "").await;
    site.run(&format!("revoke {} --reason maintenance", site.only().await.id)).await.exits(0);
    assert_ends_first(&site, family, EndReason::Revoked).await;
    wrapper.finish().await.exits(7).complains(&["it is revoked (maintenance)"]);
}

#[tokio::test]
async fn the_walltime_ends_the_tree_before_the_broker_does() {
    let site = Site::start("6s").await;
    let (wrapper, family) = launch_family(&site, "--walltime 3s").await;
    assert_ends_first(&site, family, EndReason::WalltimeOver).await;
    wrapper.finish().await.exits(7).complains(&["its walltime is over"]);
}

#[tokio::test]
async fn a_stopped_wrapper_does_not_keep_a_leased_tree_past_its_deadline() {
    let site = Site::start("6s").await;
    let (wrapper, family) = launch_family(&site, "--ttl 3s").await;
    kill_process_group(site.pid("wrapper").await, Signal::STOP).unwrap();
    assert_ends_first(&site, family, EndReason::LeaseExpired).await;
    wrapper.finish().await.exits(7);
}

#[tokio::test]
async fn what_outlives_the_command_is_waited_for() {
    let site = Site::start("0s").await;
    let mut wrapper = site.launch("", &format!("{ESCAPE}; say command $$; exit 9"));
    let escapee = site.pid("escapee").await;
    dies(site.pid("command").await).await;
    let line = wrapper.says("waiting for what it left running").await;
    assert!(
        line.contains(&format!("{} (sh)", escapee.as_raw_pid())) && line.contains("--stop-leftovers"),
        "{line}"
    );
    assert!(is_alive(escapee) && wrapper.is_running() && site.live().await.len() == 1);

    site.let_go();
    wrapper.finish().await.exits(9);
    assert!(!is_alive(escapee) && site.live().await.is_empty());
}

#[tokio::test]
async fn runs_nest_and_the_outer_one_ends_both() {
    let site = Site::start("2s").await;
    let inner = r#"say outer $ALLOT_ALLOCATION; $ALLOT run --cpus 2 -- sh -c '. ./lib; say inner $ALLOT_ALLOCATION; hold_as command'"#;
    let wrapper = site.launch("", inner);
    let command = site.pid("command").await;
    let ids: Vec<_> = site.live().await.into_iter().map(|allocation| allocation.id).collect();
    assert_eq!(ids, [site.hear("outer").await, site.hear("inner").await]);
    drop(wrapper);
    site.empties().await;
    assert!(!is_alive(command));
}

#[tokio::test]
async fn a_revoked_owner_outlasts_a_command_that_joined_it() {
    let site = Site::start("6s").await;
    let _owner = site.launch("", "hold_as owner");
    site.pid("owner").await;
    let id = site.only().await.id;
    let _joiner = site.launch(&format!("--allocation {id}"), "trap '' TERM; hold_as joiner");
    let joiner = site.pid("joiner").await;
    site.run(&format!("revoke {id}")).await.exits(0);
    assert_eq!((site.ending().await, is_alive(joiner)), (EndReason::Revoked, false));
}

#[tokio::test]
async fn a_node_that_answers_for_a_grant_of_pools_is_removed_only_with_it() {
    let site = Site::start("1s").await;
    site.set_pool("licence", 1).await;
    let _wrapper = site.launch("--pool licence=1", "hold_as command");
    site.pid("command").await;
    let remove = format!("remove {}", site.only().await.holder.unwrap().node);
    site.run(&remove).await.exits(1);
    site.run(&format!("{remove} --force")).await.exits(0);
    assert_eq!(site.ending().await, EndReason::NodeRemoved);
}

#[tokio::test]
async fn leftovers_are_stopped_on_request_and_the_status_stays() {
    let site = Site::start("0s").await;
    let script = format!("{ESCAPE}; until [ -e escapee ]; do sleep 0.05; done");
    assert_eq!(site.launch("--stop-leftovers", &script).finish().await.exits(0).stderr, "");
    assert!(!is_alive(site.pid("escapee").await) && site.live().await.is_empty());
}

#[tokio::test]
async fn with_both_killed_and_no_agent_the_witness_ends_the_tree_and_removes_the_files() {
    let site = Site::bare("--notice 1s").await;
    site.report([node("far", 1)]).await;
    let (wrapper, family) = launch_family(&site, "--node far").await;
    assert!(temporary_files(&site) > 0);
    kill_both(&site, wrapper, site.pid("keeper").await).await;
    for pid in family {
        dies(pid).await;
    }
    assert_eq!((temporary_files(&site), site.live().await.len()), (0, 1));
}

#[tokio::test]
async fn the_agent_ends_a_leased_tree_too_and_a_child_that_has_lost_the_mark() {
    let site = Site::start("1s").await;
    let unmarked = r#"prlimit --locks=unlimited sh -c '. ./lib; trap "" TERM; hold_as child'"#;
    let wrapper = site.launch("--ttl 1h", &format!("{SUPERVISORS}; {unmarked} & hold"));
    let child = site.pid("child").await;
    kill_all(&site, wrapper).await;
    assert_eq!((site.ending().await, is_alive(child)), (EndReason::Killed, false));
}

#[tokio::test]
async fn an_owner_that_ends_stops_a_command_that_joined_it_before_it_releases() {
    let site = Site::start("2s").await;
    let _owner = site.launch("", "say owner; until [ -e joiner ]; do sleep 0.05; done");
    site.hear("owner").await;
    let inside = format!("--allocation {}", site.only().await.id);
    let _joiner = site.launch(&inside, "trap '' TERM; hold_as joiner");
    let joiner = site.pid("joiner").await;
    assert_eq!((site.ending().await, is_alive(joiner)), (EndReason::Released, false));
}

/// Root without CAP_KILL may not signal another user's process.
const WITHOUT_KILL: &str = "exec setpriv --bounding-set=-kill --inh-caps=-kill $ALLOT";

/// Starts a command, as another user, that only the end of the test ends by itself.
fn launch_unsignallable(site: &Site, flags: &str) -> Process {
    let tail = format!("tail --pid={} -f /dev/null", std::process::id());
    let script = format!("{SUPERVISORS}; say command $$; exec setpriv --reuid=54321 {tail}");
    let run = format!("{WITHOUT_KILL} run {flags} -- sh -c \"$0\"");
    Process::spawn(&mut site.program(&["sh", "-c", &run, &format!(". ./lib; {script}")]))
}

#[tokio::test]
async fn the_agent_stops_what_a_run_may_not_signal_before_the_walltime_frees_it() {
    if !can_change_user() {
        return;
    }
    let site = Site::start("20s").await;
    let wrapper = launch_unsignallable(&site, "--walltime 2s");
    let command = site.pid("command").await;
    assert_eq!((site.ending().await, is_alive(command)), (EndReason::WalltimeOver, false));
    wrapper.finish().await.complains(&[&format!("cannot stop process {} (tail)", command.as_raw_pid())]);
}

#[tokio::test]
async fn an_agent_that_may_not_signal_says_so_and_keeps_the_grant() {
    if !can_change_user() {
        return;
    }
    let site = Site::bare(&format!("{FLAGS} --notice 0s")).await;
    let mut agent = Process::spawn(&mut site.program(&["sh", "-c", &format!("{WITHOUT_KILL} {AGENT}")]));
    site.node_becomes("a", NodeState::Ready).await;
    let wrapper = launch_unsignallable(&site, "");
    let command = site.pid("command").await;
    let name = async || fs::read_to_string(format!("/proc/{}/comm", command.as_raw_pid())).ok();
    eventually("the other user's program", async || name().await.filter(|name| name == "tail\n")).await;
    kill_all(&site, wrapper).await;
    let line = agent.says(&format!("cannot stop process {} (tail)", command.as_raw_pid())).await;
    assert!(
        line.contains("not permitted") && line.contains("CAP_KILL") && line.contains("AppArmor"),
        "{line}"
    );
    assert_eq!((is_alive(command), site.live().await.len()), (true, 1));
    kill_process(command, Signal::KILL).unwrap();
    site.empties().await;
}
