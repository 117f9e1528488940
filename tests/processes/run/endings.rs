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
