//! Work that was cut off is no success, and the history says why it ended.

use super::*;

const OBLIGING: &str = "trap 'exit 0' TERM; hold_as command";

#[tokio::test]
async fn a_command_that_exits_with_0_when_it_is_stopped_gives_124() {
    for (flags, action, reason) in [
        ("--walltime 2s", "", EndReason::WalltimeOver),
        ("", "revoke ID", EndReason::Revoked),
        ("", "release ID", EndReason::Revoked),
        ("", "release --force ID", EndReason::Forced),
        ("--preemptible", "request --cpus 2 --priority 5 --wait", EndReason::Preempted),
    ] {
        let site = Site::start("20s").await;
        let wrapper = site.launch(flags, OBLIGING);
        site.hear("command").await;
        if !action.is_empty() {
            site.run(&action.replace("ID", &site.only().await.id)).await.exits(0);
        }
        wrapper.finish().await.exits(124).complains(&["stopping the command"]);
        assert_eq!(site.ending().await, reason, "{flags}{action}");
    }
}

#[tokio::test]
async fn a_lease_that_ran_out_is_named_by_a_keeper_whose_wrapper_is_gone() {
    let site = Site::start("5m").await;
    let mut wrapper = site.launch("--ttl 2s", "trap 'say termed' TERM; hold_as command");
    site.hear("command").await;
    wrapper.signal(Signal::STOP);
    site.hear("termed").await;
    drop(wrapper);
    site.let_go();
    assert_eq!(site.ending().await, EndReason::LeaseExpired);
}

#[tokio::test]
async fn what_a_command_left_running_counts_as_its_work_and_the_callers_own_signal_does_not() {
    let site = Site::start("20s").await;
    site.launch("--walltime 1s", "hold &").finish().await.exits(124);
    let wrapper = site.launch("", OBLIGING);
    site.hear("command").await;
    wrapper.terminate().await.exits(0);
}

#[tokio::test]
async fn a_release_by_another_frees_nothing_until_the_command_has_stopped() {
    let site = Site::start("2s").await;
    let _wrapper = site.launch("", "trap '' TERM; hold_as command");
    let command = site.pid("command").await;
    site.release(&site.only().await.id).await.unwrap();
    assert_eq!((site.ending().await, is_alive(command)), (EndReason::Revoked, false));
}

#[tokio::test]
async fn a_release_waits_for_commands_that_joined_also_after_a_restart_of_the_broker() {
    let mut site = Site::start("2s").await;
    let id = site.grant(cores(1)).await.id;
    let joiner = site.launch(&format!("--allocation {id}"), "trap '' TERM; hold_as command");
    let command = site.pid("command").await;
    assert!(site.release(&id).await.unwrap().stopping);
    assert_eq!((site.ending().await, is_alive(command)), (EndReason::Revoked, false));
    joiner.finish().await;

    let id = site.grant(cores(1)).await.id;
    let _joiner = site.launch(&format!("--allocation {id}"), "trap 'say termed' TERM; hold_as second");
    let command = site.pid("second").await;
    site.broker.kill_and_boot().await;
    // Nothing shows that its stream is open again, and the client's longest pause is 1 s.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    site.run(&format!("release {id}")).await.exits(0).prints(&["Stopped the command"]);
    assert!(!is_alive(command));
}

#[tokio::test]
async fn a_release_after_a_joined_command_has_ended_is_a_plain_one() {
    let site = Site::start("1h").await;
    let id = site.grant(cores(1)).await.id;
    site.shell(&format!("$ALLOT run --allocation {id} -- true && $ALLOT release {id}")).await.exits(0);
    assert_eq!(site.ending().await, EndReason::Released);
}

#[tokio::test]
async fn only_the_command_itself_or_force_takes_a_licence_from_a_running_command() {
    let site = Site::start("1h").await;
    site.set_pool("matlab", 3).await;
    let script = "$ALLOT resize $ALLOT_ALLOCATION --pool matlab=2 && hold_as command";
    let _wrapper = site.launch("--cpus 2 --pool matlab=3", script);
    site.hear("command").await;
    let id = site.only().await.id;
    site.run(&format!("resize {id} --pool matlab=1")).await.exits(1).complains(&["--force"]);
    assert_eq!(site.only().await.pools["matlab"], 2);
    site.run(&format!("resize {id} --cpus 1")).await.exits(0);
    site.run(&format!("resize {id} --pool matlab=1 --force")).await.exits(0);
}
