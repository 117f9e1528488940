//! Machines in network namespaces of their own, which follow `docs/operations/security.md`.

use allotment_tests::*;

#[tokio::test]
async fn an_agent_and_a_launcher_join_over_tls_with_the_commands_that_init_prints() {
    let head = Machine::head().await;
    let (worker, laptop) = (head.neighbour(2).await, head.neighbour(3).await);
    let printed = head.run(&format!("init --host {HEAD}")).await.exits(0).stdout;
    let commands: Vec<_> =
        printed.lines().filter_map(|line| Some(line.strip_prefix("  ")?.rsplit_once("allot ")?.1)).collect();
    let [serve, agent, as_operator, as_launcher] = commands[..] else { panic!("{printed}") };

    let mut broker = head.spawn(serve);
    broker.listening().await;
    let (_, join) = printed.split_once("ALLOT_JOIN_TOKEN=").unwrap();
    let mut agent = Process::spawn(
        worker
            .command(&format!("{agent} --name worker"))
            .env("ALLOT_JOIN_TOKEN", join.split(' ').next().unwrap()),
    );
    agent.says("reporting worker").await;
    head.run(as_operator).await.exits(0);
    laptop.run(&format!("status --broker {HEAD}")).await.exits(1).complains(&["allot login"]);

    // The system's file leads every user to the broker, and lets none of them in.
    laptop.run(&format!("{as_launcher} --system")).await.exits(0);
    assert!(!laptop.shell("cat /etc/allot/*").await.prints(&[HEAD, "CERTIFICATE"]).stdout.contains("allot_"));
    laptop.run("status").await.exits(1).complains(&["the call has none"]);
    laptop.run(&as_launcher.replace(&format!("--broker {HEAD}:7411"), "")).await.exits(0);
    let grant = laptop.run("request --cpus 0.5 --json").await.exits(0).json();
    assert_eq!(grant["allocation"]["placements"][0]["node"], "worker");
    worker.run(as_launcher).await.exits(0);
    worker.run("run --cpus 0.1 -- echo ran").await.exits(0).prints(&["ran"]);

    head.run("token revoke launcher").await.exits(0);
    laptop.run("allocations").await.exits(1).complains(&["revoked"]);
    broker.says("anonymous@192.0.2.3").await;
}

#[tokio::test]
async fn a_broker_beyond_loopback_needs_tls_and_credentials_or_the_flag() {
    let head = Machine::head().await;
    let laptop = head.neighbour(2).await;
    head.run("init --dir s").await.exits(0).prints(&[HEAD]);
    for (flags, lacks) in [
        ("serve --listen 0.0.0.0:7411", "no TLS and no authentication"),
        ("up --listen [::]:7411", "no TLS and no authentication"),
        ("serve --listen 192.0.2.1:7411 --credentials s/credentials.toml", "no TLS;"),
        ("serve --listen 0.0.0.0:7411 --tls-cert s/broker.crt --tls-key s/broker.key", "no authentication"),
    ] {
        head.run(flags).await.exits(2).complains(&[lacks, "allot init", "--insecure"]);
    }

    // Nor does a reload open it up.
    let mut broker = head.spawn("serve --config s/allot.toml");
    broker.listening().await;
    head.sandbox.write("s/allot.toml", "");
    broker.signal(Signal::HUP);
    broker.says("cannot reload").await;
    laptop.run(&format!("status --broker {HEAD}")).await.exits(1);
    broker.terminate().await;

    let mut broker = head.spawn("serve --listen 0.0.0.0:7411 --insecure");
    broker.says("insecure: anyone").await;
    broker.listening().await;
    laptop.run(&format!("pool set p 1 --broker {HEAD}")).await.exits(0);
    assert_eq!(head.run("watch --from 1 --no-follow --json").await.json()["actor"], "anonymous@192.0.2.2");
}
