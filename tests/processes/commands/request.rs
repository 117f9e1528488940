//! `allot request` leaves no grant that nobody knows of, and says what is in its way.

use std::io::Write;
use std::os::{fd::OwnedFd, unix::net::UnixStream};
use std::process::{Command, Stdio};

use allotment_tests::*;

/// The same command, by way of a shell's `script`, in which it is `"$@"`.
fn in_shell(command: &Command, script: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args()).env_clear();
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

#[tokio::test]
async fn a_signal_before_the_answer_leaves_no_grant_however_slow_the_broker() {
    let interrupt = async |flags: &str, signal, code| {
        let broker = Broker::start_with_faults("").await;
        broker.report([node("a", 1)]).await;
        broker.faults().set_disk(Disk::Stalled);
        let mut request = broker.spawn(&format!("request {flags}"));
        broker.faults().struck().await;
        request.signal(signal);
        request.says("interrupt again").await;
        broker.faults().set_disk(Disk::Working);
        assert_eq!(request.finish().await.exits(code).stdout, "");
        assert_eq!(broker.status().await.allocations, 0, "{flags} {signal:?}");
    };
    tokio::join!(
        interrupt("", Signal::INT, 130),
        interrupt("--json", Signal::TERM, 143),
        interrupt("--quiet", Signal::HUP, 129),
        interrupt("--wait", Signal::HUP, 129),
        interrupt("", Signal::QUIT, 131),
    );
}

#[tokio::test]
async fn under_nohup_a_hangup_changes_nothing() {
    let broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(cores(1)).await;
    let mut request =
        Process::spawn(&mut in_shell(&broker.command("request --wait"), r#"trap '' HUP; exec "$@""#));
    request.says("waiting as").await;
    request.signal(Signal::HUP);
    broker.release(&held.id).await.unwrap();
    request.finish().await.exits(0).prints(&["Granted"]);
}

#[tokio::test]
async fn a_grant_whose_id_cannot_be_printed_is_released() {
    let broker = Broker::start("").await;
    broker.report([node("a", 2)]).await;
    let redirected = async |flags: &str, to: &str| {
        let mut command =
            in_shell(&broker.command(&format!("request {flags}")), &format!(r#"exec "$@" {to}"#));
        Process::spawn(&mut command).finish().await
    };
    redirected("", ">/dev/full").await.exits(1).complains(&["No space", "released"]);
    redirected("--json", ">&-").await.exits(1).complains(&["closed"]);
    let unread = Process::spawn_into_closed_pipe(&mut broker.command("request --quiet")).finish().await;
    unread.exits(1).complains(&["closed", "released"]);
    assert_eq!(broker.status().await.allocations, 0);

    // A reader that has stopped blocks the write, and a signal must still end the command.
    let (_reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(&[0; 1024]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    let mut blocked =
        broker.command("request").stdout(OwnedFd::from(writer)).stderr(Stdio::null()).spawn().unwrap();
    broker.comes_to(1, 0).await;
    rustix::process::kill_process(rustix::process::Pid::from_child(&blocked), Signal::TERM).unwrap();
    let status = eventually("the command to exit", async || blocked.try_wait().unwrap()).await;
    assert_eq!((status.code(), broker.status().await.allocations), (Some(143), 0));

    // Output that is thrown away on purpose keeps its grant, and so does an earlier call with the key.
    redirected("--key k", ">/dev/null").await.exits(0);
    redirected("--key k", ">/dev/full").await.exits(1).complains(&["stands"]);
    assert_eq!(broker.status().await.allocations, 1);
}

#[tokio::test]
async fn a_grant_that_nothing_will_end_says_so() {
    const WORDS: &str = "only when released";
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    broker.run("request").await.exits(0).prints(&[WORDS]);
    assert_eq!(broker.run("request --quiet").await.exits(0).complains(&[WORDS]).stdout.lines().count(), 1);
    let printed = broker.run("request --json").await.exits(0).complains(&[WORDS]).json();
    assert!(printed.as_object().unwrap().keys().eq(["allocation", "dry_run", "repeated"]), "{printed}");
    broker.run("quota set lab --default-walltime 1h").await.exits(0);
    for flags in ["--ttl 1h", "--walltime 1h --quiet", "--tenant lab", "--dry-run"] {
        let output = broker.run(&format!("request {flags}")).await.exits(0);
        assert!(!output.stdout.contains(WORDS) && output.stderr.is_empty(), "{output:?}");
    }
}

#[tokio::test]
async fn a_blocked_request_is_told_who_holds_what_it_lacks_as_far_as_its_role_may_see() {
    let broker = Secured::start("").await;
    let operator = broker.as_operator();
    let with_card = |name| pb::NodeCapacity { gpus: gpus(1), ..node(name, 8) };
    operator.report([with_card("a"), with_card("b")]).await;
    operator.set_pool("matlab", 1).await;
    for flags in [
        "--tenant lab --user ada --gpus 1 --node a --walltime 2h",
        "--tenant shop --user bob --gpus 1 --node b",
        "--tenant lab --user cyd --cpus 3 --node a",
        "--tenant shop --user dan --pool matlab=1 --ttl 1h",
    ] {
        broker.operate(&format!("request {flags}")).await.exits(0);
    }
    #[track_caller]
    fn names(output: Output, users: &[&str]) -> Output {
        let named: Vec<_> = ["ada", "bob", "cyd", "dan"]
            .into_iter()
            .filter(|user| output.stderr.contains(&format!(" {user} ")))
            .collect();
        assert_eq!(named, users, "{output:#?}");
        output.exits(3)
    }
    let all = names(broker.operate("request --gpus 1").await, &["ada", "bob"]);
    all.complains(&["1 GPU", "AGE", "within 1h59m", "only when released"]);
    names(broker.operate("request --gpus 1 --node b --wait=100ms --json").await, &["bob"]);
    names(broker.operate("request --cpus 8 --node a").await, &["ada", "cyd"]);
    names(broker.operate("request --pool matlab=1").await, &["dan"]).complains(&["matlab=1", "renewed"]);

    let colleague = broker.token("eve --role launcher --tenant lab").await;
    names(broker.run_with(&colleague, "request --gpus 1").await, &["ada"]);
    names(broker.run_with(&colleague, "request --pool matlab=1").await, &[]).complains(&["other tenants"]);
    broker.operate("quota set lab --cpus 4").await.exits(0);
    names(broker.run_with(&colleague, "request").await, &["ada", "cyd"]);
}
