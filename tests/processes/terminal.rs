//! The command line among terminals, shells and pipes.

use std::process::Command;

use allotment_tests::*;

const COMMANDS: [&str; 17] = [
    "up",
    "serve",
    "agent",
    "request",
    "release",
    "renew",
    "status",
    "nodes",
    "allocations",
    "watch",
    "drain",
    "undrain",
    "remove",
    "revoke",
    "pool",
    "bench",
    "simulate",
];

#[tokio::test]
async fn every_command_has_help_with_examples_and_completions() {
    let sandbox = Sandbox::default();
    for command in COMMANDS {
        let command = if command == "simulate" { "simulate openb" } else { command };
        sandbox
            .run(&format!("{command} --help"))
            .await
            .exits(0)
            .prints(&["Examples:", &format!("  allot {command}")]);
    }
    sandbox.run("--version").await.exits(0).prints(&[env!("CARGO_PKG_VERSION")]);

    for shell in ["bash", "zsh", "fish"] {
        let script = sandbox
            .run(&format!("completions {shell}"))
            .await
            .exits(0)
            .prints(&COMMANDS)
            .prints(&["walltime"]);
        sandbox.write(shell, script.stdout);
    }
    assert!(Command::new("bash").arg("-n").arg(sandbox.path("bash")).status().unwrap().success());
}

#[tokio::test]
async fn tables_are_aligned_and_use_human_units() {
    let broker = Broker::start("").await;
    broker.report([node("a", 2), node("a-much-longer-name", 128)]).await;
    let table = broker.run("nodes").await.exits(0).prints(&["512 GiB"]).stdout;

    let lines: Vec<_> = table.lines().collect();
    let column = lines[0].find("STATE");
    assert_eq!(Vec::from_iter(lines[1..].iter().map(|line| line.find("ready"))), [column; 2], "{table}");
}

#[tokio::test]
async fn nodes_are_listed_in_the_order_of_their_numbers() {
    let broker = Broker::start("").await;
    broker.report([node("node-10", 2), node("node-2", 2)]).await;
    let table = broker.run("nodes").await.exits(0).stdout;
    let names = table.lines().filter_map(|line| line.split(' ').next());
    assert_eq!(Vec::from_iter(names), ["NAME", "node-2", "node-10"]);
}

#[tokio::test]
async fn a_closed_pipe_ends_a_command_quietly() {
    let broker = Broker::start("").await;
    broker.report([node("a", 2)]).await;
    broker.grant(cores(1)).await;

    let clients = ["status", "nodes", "nodes --json", "allocations", "watch --from 1", "watch --json"];
    let others = ["--help", "completions bash"].map(|args| broker.sandbox.command(args));
    for mut command in clients.map(|args| broker.command(args)).into_iter().chain(others) {
        assert_eq!(Process::spawn_into_closed_pipe(&mut command).finish().await.exits(0).stderr, "");
    }
    // A script still learns of a rejection.
    Process::spawn_into_closed_pipe(&mut broker.command("request --cpus 2")).finish().await.exits(3);
}

#[tokio::test]
async fn escape_sequences_in_users_text_stay_text() {
    const TEXT: &str = "mark\x1b[2J\u{9b}31m\x07\rforged\nline";
    let mut broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { labels: entry("note", TEXT), ..node("a", 8) }]).await;
    let held = broker.grant(pb::ResourceRequest { tags: entry("note", TEXT), ..cores(1) }).await;
    let revoke = pb::RevokeRequest { id: held.id, reason: TEXT.into(), ..Default::default() };
    broker.operator().revoke(revoke).await.unwrap();
    let mut outputs =
        vec![Process::spawn(broker.command("request").arg(format!("--tag=note={TEXT}"))).finish().await];
    broker.operator().drain(pb::DrainRequest { node: "a".into(), reason: TEXT.into() }).await.unwrap();

    for args in [
        "nodes --labels",
        "nodes a",
        "allocations",
        "watch --from 1 --no-follow",
        "watch --snapshot --no-follow",
    ] {
        outputs.push(broker.run(args).await);
    }
    assert_eq!(broker.run("allocations --json").await.exits(0).json()[0]["tags"]["note"], TEXT);
    let mut outputs = Vec::from_iter(outputs.into_iter().map(|output| output.exits(0).prints(&["mark"])));
    outputs.push(Process::spawn(broker.command("release").arg(TEXT)).finish().await);
    outputs.push(broker.terminate().await);

    for output in outputs {
        let text = format!("{}{}", output.stdout, output.stderr);
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n') && !text.contains("forged\n"),
            "{output:#?}"
        );
    }
}
