//! A broker without credentials, which knows its callers by the uids that own their connections.

use std::os::unix::process::CommandExt;
use std::process::Command;

use allotment_tests::*;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::status;

/// `daemon`, which every Linux has, and ids that name nobody.
const DAEMON: u32 = 1;
const OWNER: u32 = 54_320;
const ANN: u32 = 54_321;
const BOB: u32 = 54_322;

fn spawn_as(broker: &Broker, uid: u32, args: &str) -> Process {
    Process::spawn(broker.sandbox.command_as(uid, args).env("ALLOT_BROKER", broker.address()))
}

async fn run_as(broker: &Broker, uid: u32, args: &str) -> Output {
    spawn_as(broker, uid, args).finish().await
}

/// What a browser or a scraper of that user gets: the body, and then the status.
async fn curl_as(broker: &Broker, uid: u32, path: &str, flags: &[&str]) -> Output {
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--noproxy", "*", "--write-out", " status %{http_code}"]).args(flags);
    curl.arg(format!("http://{}{path}", broker.address())).uid(uid).gid(uid).current_dir("/");
    Process::spawn(&mut curl).finish().await.exits(0)
}

/// It runs as `OWNER`, and has a node of two CPUs.
async fn shared(flags: &str) -> (Broker, Process) {
    let broker = Broker::stopped_plain(flags);
    let args = format!("serve --listen {} --data-dir data {}", broker.address(), broker.flags);
    let mut process = Process::spawn(&mut broker.sandbox.command_as(OWNER, &args));
    process.listening().await;
    broker.report([node("n", 2)]).await;
    (broker, process)
}

#[tokio::test]
async fn others_see_everything_and_change_only_their_own() {
    if !can_change_user() {
        return;
    }
    let (broker, _process) = shared("").await;
    let ask = format!("request --cpus 2 --tenant lab --key job --user {BOB} --ttl 1h --quiet");
    let id = run_as(&broker, ANN, &ask).await.exits(0).stdout.trim().to_owned();
    let held = broker.allocation(&id).await.unwrap();
    assert_eq!((&*held.tenant, &*held.user), ("lab", "54321"));
    let _waiter = spawn_as(&broker, ANN, "request --cpus 2 --wait");
    let waiting = eventually("a waiting request", async || broker.queue().await.pop()).await;

    run_as(&broker, BOB, "whoami").await.exits(0).prints(&["unix:54322 is a launcher of any tenant"]);
    run_as(&broker, BOB, "allocations").await.exits(0).prints(&[&id, "lab", "54321"]);
    run_as(&broker, BOB, "queue").await.exits(0).prints(&[&waiting]);
    let seq = broker.status().await.seq;
    for args in
        [format!("release {id} --force"), format!("resize {id} --cpus 1"), format!("cancel {waiting}")]
    {
        run_as(&broker, BOB, &args).await.exits(1).complains(&["belongs to user \"54321\""]);
    }
    for args in [&*format!("revoke {id}"), "drain n", "pool set p 1", "quota set lab --cpus 1", "backup b"] {
        run_as(&broker, BOB, args).await.exits(1).complains(&["for operators", "the operators are root"]);
    }
    run_as(&broker, BOB, "agent --name m --no-nvml").await.exits(1).complains(&["socket_operators"]);
    run_as(&broker, BOB, &format!("renew {id} --ttl 1s")).await.exits(1);
    // The very same request, which for its owner is a retry.
    assert_eq!(run_as(&broker, BOB, &ask).await.complains(&["job"]).stdout, "");
    run_as(&broker, ANN, &ask).await.exits(0).prints(&[&id]);
    run_as(&broker, BOB, "release --mine").await.exits(0);
    run_as(&broker, BOB, "request --cpus 1").await.exits(3).complains(&[&id, "54321"]);
    assert_eq!(broker.status().await.seq, seq);

    run_as(&broker, ANN, &format!("cancel {waiting}")).await.exits(0);
    run_as(&broker, ANN, "release --mine").await.exits(0).prints(&[&id]);
    run_as(&broker, OWNER, "drain n").await.exits(0);
    let mut actors: Vec<_> = broker.history(1).await.unwrap().into_iter().map(|event| event.actor).collect();
    actors.dedup();
    assert_eq!(actors, ["unix:root", "unix:54321", "unix:54320"]);
}

#[tokio::test]
async fn the_dashboard_and_the_metrics_know_them_too() {
    if !can_change_user() {
        return;
    }
    let (broker, _process) = shared("--wait-grace 1h").await;
    let id = broker.grant(cores(2)).await.id;
    let waiting = broker.enqueue("k", pb::ResourceRequest { user: ANN.to_string(), ..cores(1) }).await.id;
    let post = async |uid, call: &str, body: &str, interface| {
        let flags = ["--header", "content-type: application/json", "--data", body, "--interface", interface];
        curl_as(&broker, uid, &format!("/allot.v1.{call}"), &flags).await
    };
    let (own, held, waiting) =
        ("127.0.0.1", format!(r#"{{"id": "{id}"}}"#), format!(r#"{{"id": "{waiting}"}}"#));
    post(BOB, "AccessService/GetCaller", "{}", own).await.prints(&["unix:54322", "LAUNCHER"]);
    post(BOB, "OperatorService/Watch", r#"{"snapshot": true, "noFollow": true}"#, own).await.prints(&[&id]);
    curl_as(&broker, BOB, "/metrics", &[]).await.prints(&["allot_allocations 1", "status 200"]);
    post(BOB, "OperatorService/Revoke", &held, own).await.prints(&["status 403"]);
    post(BOB, "LauncherService/Cancel", &waiting, own).await.prints(&["status 403"]);
    post(ANN, "LauncherService/Cancel", &waiting, own).await.prints(&["status 200"]);
    post(OWNER, "OperatorService/Revoke", &held, own).await.prints(&["status 200"]);

    // A caller can choose any address of the machine as its own.
    post(BOB, "AccessService/GetCaller", "{}", "127.0.0.9").await.prints(&["unix:54322"]);
}

#[tokio::test]
async fn a_named_operator_may_run_an_agent() {
    if !can_change_user() {
        return;
    }
    let (broker, _process) = shared("--socket-operators daemon").await;
    let _agent = spawn_as(&broker, DAEMON, "agent --name m --no-nvml");
    broker.node_becomes("m", pb::NodeState::Ready).await;
    assert_eq!(broker.history(2).await.unwrap()[0].actor, "unix:daemon");
}

#[tokio::test]
async fn insecure_trusts_everyone_until_a_reload_takes_it_back() {
    let mut broker = Broker::stopped_plain("--config allot.toml");
    broker.sandbox.write("allot.toml", "insecure = true");
    broker.boot().await;
    broker.set_pool("before", 1).await;
    if can_change_user() {
        run_as(&broker, BOB, "whoami").await.exits(0).prints(&["anonymous is an operator"]);
    }
    broker.sandbox.write("allot.toml", "");
    broker.reload().await;
    eventually("a new connection", async || status(&broker).await.ok()).await;
    broker.set_pool("after", 1).await;
    let events = broker.history(1).await.unwrap();
    assert!(events[0].actor == "anonymous" && events[1].actor.starts_with("unix:"), "{events:?}");
}

/// The kernel may show a closed socket as root's.
#[tokio::test]
async fn a_caller_that_has_closed_its_socket_is_nobody() {
    let mut broker = Broker::plain("").await;
    broker.report([node("n", 2)]).await;
    broker.process().signal(Signal::STOP);
    let mut stream = TcpStream::connect(broker.address()).await.unwrap();
    let call = "POST /allot.v1.OperatorService/Drain HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
                Content-Length: 12\r\n\r\n{\"node\":\"n\"}";
    stream.write_all(call.as_bytes()).await.unwrap();
    drop(stream);
    broker.process().signal(Signal::CONT);
    broker.process().says("cannot tell which user is calling").await;
    assert!(!broker.node("n").await.unwrap().drained);
}

#[tokio::test]
async fn users_that_the_brokers_namespace_does_not_map_are_refused() {
    if !can_change_user() {
        return;
    }
    // In the second, the broker's own uid is the one that the kernel shows for all of them.
    for (own_uid, as_owner) in [(0, 0), (65_534, 1)] {
        let broker = Broker::stopped_plain("");
        let mut unshare = Command::new("unshare");
        unshare.arg(format!("--map-user={own_uid}")).arg(broker.sandbox.open_to_all());
        unshare.args(["serve", "--listen", broker.address(), "--data-dir", "data"]);
        let mut process = Process::spawn(unshare.current_dir(broker.sandbox.path("")));
        process.listening().await;
        run_as(&broker, BOB, "pool set p 1").await.exits(1).complains(&["user namespace", "--insecure"]);
        broker.run("pool set p 1").await.exits(as_owner);
    }
}
