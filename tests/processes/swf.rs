//! `allot simulate swf` and `allot bench --waiting`, for their bookkeeping and not their speed.

use std::fs::{File, read_to_string};

use allotment_tests::*;

/// The second job waits 90 s for the whole machine. The third fits in before it, or else waits 130 s. The
/// fourth never ran.
const LOG: &str = "; MaxProcs: 10
1  0 -1 100  6 -1 -1  6 100 -1 1 1 1 -1 -1 -1 -1 -1
2 10 -1  50 10 -1 -1 10  60 -1 1 2 1 -1 -1 -1 -1 -1
3 20 -1  10  2 -1 -1  2  80 -1 1 3 1 -1 -1 -1 -1 -1
4 30 -1  -1  2 -1 -1  2  80 -1 5 3 1 -1 -1 -1 -1 -1
";

#[tokio::test]
async fn a_replay_gives_the_waits_the_drops_and_a_plot() {
    let sandbox = Sandbox::default();
    sandbox.write("log.swf", LOG);
    let easy =
        sandbox.run("simulate swf log.swf --policy easy --json --plot waits.svg").await.exits(0).json();
    assert_eq!([&easy["jobs"], &easy["dropped_jobs"], &easy["dropped"]["no_run_time"]], [3, 1, 1]);
    assert_eq!([&easy["mean_wait_seconds"], &easy["max_wait_seconds"]], [30.0, 90.0]);
    assert!((easy["mean_bounded_slowdown"].as_f64().unwrap() - (1.0 + 2.8 + 1.0) / 3.0).abs() < 1e-9);
    assert!(read_to_string(sandbox.path("waits.svg")).unwrap().contains("log.swf, policy easy: 3 jobs"));
    let fifo = sandbox.run("simulate swf log.swf --policy fifo --json").await.exits(0).json();
    assert_eq!(fifo["max_wait_seconds"], 130.0);

    let text = sandbox.run("simulate swf log.swf").await.exits(0);
    let text = text.prints(&["3 jobs on 10 processors, policy short", "Dropped 1 job: 1 with no run time"]);
    let piped =
        sandbox.command("simulate swf -").stdin(File::open(sandbox.path("log.swf")).unwrap()).output();
    assert_eq!(String::from_utf8(piped.unwrap().stdout).unwrap(), text.stdout);
}

#[tokio::test]
async fn absurd_values_cost_only_their_own_jobs() {
    let sandbox = Sandbox::default();
    let absurd = "5 40 -1 4294967295 2 -1 -1 2 80 -1 1 3 1 -1 -1 -1 -1 -1
6 40 -1 10 2 -1 -1 2 1e999 -1 1 3 1 -1 -1 -1 -1 -1
7 40 -1 10 2 -1 -1 2.5 80 -1 1 3 1 -1 -1 -1 -1 -1
";
    sandbox.write("log.swf", format!("{LOG}{absurd}"));
    let replayed = sandbox.run("simulate swf log.swf --json").await.exits(0);
    let replayed = replayed.complains(&["3 jobs with an impossible value", "line 6", "4294967295"]).json();
    assert_eq!(
        [&replayed["jobs"], &replayed["dropped_jobs"], &replayed["dropped"]["impossible_value"]],
        [3, 4, 3]
    );
    sandbox.write("log.swf", absurd);
    sandbox.run("simulate swf log.swf --processors 8").await.exits(2).complains(&["no job", "line 1"]);
}

#[tokio::test]
async fn what_a_log_lacks_is_named_with_the_flag_that_gives_it() {
    let sandbox = Sandbox::default();
    sandbox.write("bare.swf", "1 0 -1 100 6 -1 -1 -1 -1 -1 -1 1 1 -1 -1 -1 -1 -1\n");
    let run = async |flags: &str| sandbox.run(&format!("simulate swf bare.swf {flags}")).await;
    run("").await.exits(2).complains(&["bare.swf", "MaxProcs", "--processors"]);
    run("--processors 8").await.exits(2).complains(&["no requested times", "--assume-walltime"]);
    run("--processors 8 --assume-walltime 0.5x").await.exits(2).complains(&["1 or more"]);
    let assumed = run("--processors 8 --assume-walltime 1m --json").await.exits(0).json();
    assert_eq!([&assumed["jobs"], &assumed["assumed_walltimes"], &assumed["cut_to_walltime"]], [1, 1, 1]);

    run("--plot bare.swf").await.exits(2).complains(&[".svg"]);
    let unplotted = run("--processors 8 --assume-walltime 2x --plot nowhere/waits.svg").await;
    unplotted.exits(2).complains(&["nowhere/waits.svg"]).prints(&["1 job on 8 processors"]);
    sandbox.run("simulate swf absent.swf").await.exits(2).complains(&["absent.swf"]);
}

#[tokio::test]
async fn a_bench_keeps_requests_waiting_on_its_own_broker() {
    let sandbox = Sandbox::default();
    let bench = "bench --nodes 10 --waiting 100 --duration 300ms --data-dir . --json";
    let served = sandbox.run(bench).await.exits(0).json();
    assert!(served["queue"]["started"].as_u64().unwrap() > 0, "{served}");
    let blocked = sandbox.run(&format!("{bench} --queue blocked --tls")).await.exits(0).json();
    let queue = &blocked["queue"];
    assert_eq!([&queue["min_waiting"], &queue["max_waiting"], &queue["started"]], [100, 100, 0]);
    sandbox.run(&format!("{bench} --rate 10")).await.exits(2).complains(&["--queue blocked"]);
}
