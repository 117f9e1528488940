//! `allot exec` and `allot shell`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[tokio::test]
async fn input_both_outputs_and_the_status_pass_through() {
    let site = Site::start("", &["a"]).await;
    let input = String::from_iter((0..400_000).map(|line| format!("{line}\n")));
    let mut exec = site.command("exec --cpus 2", "cat; echo $ALLOT_NODE >&2; exit 7");
    let output = Process::spawn_with_input(&mut exec, input.as_bytes()).finish().await.exits(7);
    assert!(output.stdout == input && output.stderr == "a\n", "{}", output.stderr);
    assert_eq!(
        (&site.job(1).await["tasks"][0]["exit_code"], site.run("allocations -q").await.stdout),
        (&7.into(), String::new())
    );
    site.run("exec -- no-such-program").await.exits(127);
    site.run("exec -- ./hold").await.exits(126);
    site.run("exec --cpus 3 -- true").await.exits(4);
    site.run("exec --key k -- true").await.exits(2).complains(&["drop --key"]);
    site.spawn("exec --walltime 1s", "trap 'exit 0' TERM; sleep 60 & wait")
        .finish()
        .await
        .exits(124)
        .complains(&["walltime"]);
    Process::spawn_into_closed_pipe(&mut site.command("exec -- yes", "")).finish().await.exits(128 + 13);
}

#[tokio::test]
async fn a_terminal_has_its_size_and_its_keys() {
    let site = Site::start("", &["a"]).await;
    let socket = site.broker.sandbox.path("tmux");
    let tmux = async |args: &[&str]| {
        let mut command = Command::new("tmux");
        let own = site.command("", "");
        command
            .envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(site.broker.sandbox.path(""));
        Process::spawn(command.args(["-f", "/dev/null", "-S"]).arg(&socket).args(args)).finish().await
    };
    tmux(&[
        "new-session",
        "-d",
        "-x",
        "91",
        "-y",
        "17",
        "timeout --foreground 100 allot exec --pty -- sh -i; echo $? >status",
    ])
    .await
    .exits(0);
    tmux(&["send-keys", "stty size >size; sh -c 'echo >sleeps; exec sleep 600'", "Enter"]).await;
    assert_eq!(site.file("size").await, "17 91\n");
    site.file("sleeps").await;
    tmux(&["resize-window", "-x", "70", "-y", "11"]).await.exits(0);
    tmux(&["send-keys", "C-c"]).await;
    tmux(&["send-keys", "until [ \"$(stty size)\" = '11 70' ]; do sleep 0.02; done; exit 5", "Enter"]).await;
    assert_eq!(site.file("status").await, "5\n");
}

#[tokio::test]
async fn signals_reach_the_command_and_it_stops_when_its_client_is_gone() {
    let site = Site::start("--wait-grace 1s", &["a --cpus 1"]).await;
    let mut exec =
        site.spawn("exec", &format!("trap 'echo got >signal' USR1; trap 'echo got >other' USR2; {HOLD}"));
    let [_, shell] = site.started("1_0.1").await;
    exec.signal(Signal::USR1);
    site.file("signal").await;
    site.run("cancel 1 --signal USR2").await.exits(0);
    site.file("other").await;
    let mut waiting = site.spawn("exec", "true");
    waiting.says("waiting as job 2").await;
    waiting.terminate().await.exits(143);
    assert_eq!(site.job(2).await["state"], "cancelled");
    site.run("exec --json --wait=100ms -- true").await.exits(3).complains(&[r#"{"job":{"#]);
    drop(exec);
    assert_eq!((&site.ended(1).await["state"], is_alive(shell)), (&"cancelled".into(), false));
}

#[tokio::test]
async fn a_session_loses_no_byte_when_the_broker_and_the_agent_are_killed() {
    let mut site = Site::start("", &["a"]).await;
    let mut exec =
        site.spawn("exec", "n=0; while [ -e hold ]; do echo $((n += 1)); sleep 0.005; done; echo $n >last");
    exec.says("5").await;
    site.broker.kill_and_boot().await;
    exec.says(&(exec.stdout().lines().count() + 5).to_string()).await;
    site.kill_agent("a");
    site.start_agent("a").await;
    site.release();
    let last: u32 = site.file("last").await.trim().parse().unwrap();
    assert_eq!(
        exec.finish().await.exits(0).stdout,
        String::from_iter((1..=last).map(|it| format!("{it}\n")))
    );
}

#[tokio::test]
async fn a_forwarded_port_reaches_the_nodes() {
    let site = Site::start("", &["a"]).await;
    let (server, local) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Port::reserve());
    let ports =
        format!("{}:{}", local.address().rsplit(':').next().unwrap(), server.local_addr().unwrap().port());
    let _exec = site.spawn(&format!("exec --forward {ports}"), HOLD);
    site.started("1_0.1").await;
    let mut near = tokio::net::TcpStream::connect(local.address()).await.unwrap();
    let (mut far, sent, mut arrived) =
        (soon("a call", server.accept()).await.unwrap().0, vec![7; 3 << 20], Vec::new());
    let sending = async { near.write_all(&sent).await.and(near.shutdown().await) };
    let (written, read) =
        soon("the bytes", async { tokio::join!(sending, far.read_to_end(&mut arrived)) }).await;
    assert!(written.is_ok() && read.is_ok() && arrived == sent);
    far.write_all(b"thanks").await.unwrap();
    drop(far);
    let mut answer = String::new();
    soon("the answer", near.read_to_string(&mut answer)).await.unwrap();
    assert_eq!(answer, "thanks");
}

#[tokio::test]
async fn a_release_waits_for_a_step_in_a_plain_allocation() {
    let site = Site::start("", &["a"]).await;
    let id = site.run("request --cpus 2 --grace 1m -q").await.exits(0).stdout.trim().to_owned();
    let mut shell = site.command(&format!("shell --allocation {id}"), "");
    Process::spawn_with_input(shell.env("SHELL", "/bin/sh"), b"echo $ALLOT_ALLOCATION")
        .finish()
        .await
        .prints(&[&id]);
    let script = format!("trap 'echo >told' TERM; {HOLD}");
    let exec = site.spawn(&format!("exec --allocation {id}"), &script);
    site.started("_.").await;
    let release = site.spawn(&format!("release {id}"), "");
    site.file("told").await;
    assert_eq!(site.run("allocations -q").await.stdout.trim(), id);
    site.release();
    exec.finish().await.exits(124);
    release.finish().await.exits(0);
    assert_eq!(site.run("allocations -q").await.stdout, "");
}

#[tokio::test]
async fn a_command_that_ends_while_its_agent_is_down_keeps_its_output_and_status() {
    let mut site = Site::start("", &["a"]).await;
    let exec = site.spawn("exec", &format!("echo first; {HOLD}; echo last; exit 5"));
    let [_, shell] = site.started("1_0.1").await;
    site.kill_agent("a");
    site.release();
    gone(shell).await;
    site.start_agent("a").await;
    assert_eq!(exec.finish().await.exits(5).stdout, "first\nlast\n");
}

#[tokio::test]
async fn a_command_needs_no_dashes_and_slurms_flags_get_the_right_tip() {
    let site = Site::start("", &["a"]).await;
    for command in ["run", "exec"] {
        assert_eq!(
            site.run(&format!("{command} --cpus 1 echo --cpus -n 2")).await.exits(0).stdout,
            "--cpus -n 2\n"
        );
        site.run(&format!("{command} --wait 5m true")).await.exits(2).complains(&["--wait=5m"]);
    }
    for (flag, ours) in [
        ("--time", "--walltime"),
        ("--gres", "--gpus"),
        ("--cpus-per-task", "--cpus,"),
        ("-c", "--cpus,"),
        ("--partition", "--select partition="),
        ("--nodes", "--processes-per-node 1"),
        ("-N", "--processes-per-node 1"),
    ] {
        for command in ["request", "run", "submit"] {
            site.run(&format!("{command} {flag} 2")).await.exits(2).complains(&[ours]);
        }
    }
}
