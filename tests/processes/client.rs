//! The Rust client's guard and its example launcher, against a real broker.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use allotment_client::{
    Answer::Granted, Client, Error, Filter, Gang, Grant, Job, Lease, PlacementChange, Rejected, Request,
    Resize, Rule, Stop,
};
use allotment_tests::*;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

/// Long enough that a loaded machine renews in time, and short enough to wait out.
const SHORT: Duration = Duration::from_secs(3);
/// No test lives to see a renewal, so what a guard learns comes from its watch.
const LONG: Duration = Duration::from_secs(3600);

async fn cluster() -> (Broker, Client) {
    cluster_of(Broker::stopped).await
}

async fn cluster_of(stopped: fn(&str) -> Broker) -> (Broker, Client) {
    let mut broker = stopped("--config allot.toml");
    broker.sandbox.write("allot.toml", "notice = '200ms'");
    broker.boot().await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("a", 200) }, node("b", 200)]).await;
    let client = connect(&broker);
    (broker, client)
}

fn connect(broker: &Broker) -> Client {
    Client::new(broker.brokers())
}

async fn acquire(client: &Client, request: Request) -> Lease {
    client.acquire(&request).await.unwrap().into_result().unwrap()
}

async fn becomes_empty(broker: &Broker) {
    eventually("an empty ledger", async || (broker.status().await.allocations == 0).then_some(())).await;
}

#[tokio::test]
async fn a_guard_takes_a_lease_and_ends_it_on_release_and_on_drop() {
    let (broker, client) = cluster().await;
    let lease = acquire(&client, Request::new()).await;
    assert_eq!((lease.allocation().ttl_ms, lease.must_stop(), lease.repeated()), (Some(60_000), None, false));
    lease.release().await.unwrap();
    assert_eq!(broker.status().await.allocations, 0);

    let lease = acquire(&client, Request::new().ttl(LONG)).await;
    drop((client, lease));
    becomes_empty(&broker).await;
}

#[tokio::test]
async fn guards_renew_through_a_blocked_runtime_and_a_restart() {
    let (mut broker, client) = cluster().await;
    let leases = join_all((0..100).map(|_| acquire(&client, Request::new().ttl(SHORT * 2)))).await;
    broker.kill_and_boot().await;
    std::thread::sleep(SHORT * 2 + Duration::from_secs(1));
    assert!(leases.iter().all(|lease| lease.must_stop().is_none()));
    assert_eq!(broker.status().await.allocations, 100);
}

#[tokio::test]
async fn rejections_are_typed() {
    let (_broker, client) = cluster().await;
    let gang = |processes| {
        Request::new().job(Job::new().processes(processes)).gang(Gang::new().layout(pb::Layout::Spread))
    };
    let set = acquire(&client, Request::new().part(Request::new().gpus(1)).part(gang(2))).await;
    assert_eq!(set.allocation().placements.len(), 3);
    let answer = async |request| client.acquire(&request).await.unwrap().into_result();
    assert!(matches!(answer(gang(400)).await, Err(Rejected::NotNow(_))));
    assert!(matches!(answer(gang(401)).await, Err(Rejected::Never(_))));
}

#[tokio::test]
async fn each_of_many_guards_learns_of_its_own_revocation_or_ending() {
    let (mut broker, client) = cluster().await;
    let mut leases = Vec::new();
    for n in 0..12 {
        leases.push(acquire(&client, Request::new().ttl(LONG).key(n.to_string())).await);
        // So that they come in several batches, whose watches merge.
        sleep(Duration::from_millis(15)).await;
    }
    broker.revoke(leases[0].id(), false).await;
    assert_eq!(soon("a revocation", leases[0].stopped()).await, Stop::Revoked);
    assert_eq!(leases[0].allocation().revoke_reason, "maintenance");
    assert!(matches!(client.acquire(&Request::new().ttl(LONG).key("0")).await, Err(Error::Revoked(_))));

    broker.kill_and_boot().await;
    for lease in &leases[1..] {
        assert_eq!(lease.must_stop(), None);
        broker.release(lease.id()).await.unwrap();
        assert_eq!(soon("an ending", lease.stopped()).await, Stop::Ended);
    }
}

#[tokio::test]
async fn a_guard_learns_of_alerts_and_of_resizes_by_others() {
    let (broker, client) = cluster().await;
    let lease = acquire(&client, Request::new().gpus(1).ttl(LONG)).await;
    let cores = |count| Resize::new().placement(PlacementChange::only().cpus(count));
    let seen = lease.allocation();
    connect(&broker).resize(lease.id(), 0, &cores(2)).await.unwrap().into_result().unwrap();
    assert_eq!(soon("a resize", lease.changed(&seen)).await.placements[0].cpu_millis, 2000);
    assert!(matches!(client.resize(lease.id(), 0, &cores(3)).await, Err(Error::StaleRevision(_))));
    lease.resize(&cores(4)).await.unwrap().into_result().unwrap();

    let seen = lease.allocation();
    assert_eq!(seen.revision, 2);
    broker.report([node("a", 200)]).await;
    assert_eq!(soon("an alert", lease.changed(&seen)).await.alerts[0].kind(), pb::AlertKind::GpuMissing);
    assert_eq!(lease.must_stop(), None);
}

#[tokio::test]
async fn a_holder_stops_at_its_walltime_or_when_no_broker_answers() {
    let (mut broker, client) = cluster().await;
    let began = Instant::now();
    let timed = acquire(&client, Request::new().walltime(SHORT)).await;
    let leased = acquire(&client, Request::new().ttl(SHORT)).await;
    broker.kill();
    assert_eq!(soon("the lease's end", leased.stopped()).await, Stop::LeaseExpired);
    assert!(began.elapsed() >= SHORT);
    assert_eq!(soon("the walltime's end", timed.stopped()).await, Stop::WalltimeOver);
    broker.boot().await;
    drop((timed, leased));
    becomes_empty(&broker).await;
}

#[tokio::test]
async fn a_cancelled_acquire_holds_nothing_past_its_lease() {
    let (mut broker, client) = cluster().await;
    let seq = client.status().await.unwrap().seq;
    broker.process().signal(Signal::STOP);
    assert!(timeout(Duration::from_millis(300), client.acquire(&Request::new().ttl(SHORT))).await.is_err());
    broker.process().signal(Signal::CONT);
    // The broker may see the cancellation before the request, and then grants nothing.
    let other = acquire(&client, Request::new().ttl(LONG)).await;
    other.release().await.unwrap();
    becomes_empty(&broker).await;
    assert!([seq + 2, seq + 4].contains(&broker.status().await.seq));
}

#[tokio::test]
async fn a_restarted_launcher_adopts_its_allocations_and_no_others() {
    let (broker, client) = cluster().await;
    let mine = Request::new().ttl(SHORT * 2).tag("launcher", "me");
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(acquire(&client, mine.clone()).await.detach().id);
    }
    let stranger = broker.grant(cores(1)).await.id;
    drop(client);

    let client = connect(&broker);
    let leases = client.adopt_all(&Filter::new().tag("launcher", "me")).await.unwrap();
    assert_eq!(leases.iter().map(Lease::id).collect::<Vec<_>>(), ids);
    // A second guard of one allocation takes nothing from the first.
    drop(client.adopt(&ids[0]).await.unwrap());
    let forgotten = acquire(&client, mine).await.detach().id;
    eventually("a detached lease to run out", async || {
        broker.allocation(&forgotten).await.is_none().then_some(())
    })
    .await;
    assert_eq!(broker.status().await.allocations, 4);
    assert!(matches!(client.adopt(&forgotten).await, Err(Error::UnknownAllocation(_))));
    assert!(matches!(client.adopt_all(&Filter::new()).await, Err(Error::Invalid(_))));

    let unleased = client.adopt(&stranger).await.unwrap();
    assert_eq!((unleased.deadline(), unleased.repeated()), (None, true));
    drop((leases, unleased));
    becomes_empty(&broker).await;
}

#[tokio::test]
async fn the_example_launcher_releases_as_main_returns_and_stops_when_revoked() {
    let program = example("launcher");
    let launch = |broker: &Broker, command: &[&str]| {
        Process::spawn(
            Command::new(&program)
                .arg(broker.address())
                .args(command)
                .env("ALLOT_TOKEN", shared_token("operator")),
        )
    };
    let (broker, _) = cluster().await;
    launch(&broker, &["printenv", "NODE"]).finish().await.exits(0).prints(&["runs on"]);
    launch(&broker, &["./no-such-program"]).finish().await.exits(1).prints(&["runs on"]);

    let mut launcher = launch(&broker, &["sleep", "60"]);
    let line = launcher.says("runs on").await;
    broker.revoke(line.split(' ').next().unwrap(), false).await;
    launcher.finish().await.exits(1).complains(&["revoked"]);
    let ended = broker.run("watch --from 1 --no-follow --type ended --json").await.exits(0).json_lines();
    assert_eq!(
        ended.iter().map(|event| &event["end_reason"]).collect::<Vec<_>>(),
        ["released", "released", "revoked"]
    );
}

#[tokio::test]
async fn a_program_that_uses_the_whole_promised_surface_works() {
    let mut program = Command::new(example("surface"));
    let (broker, _) = cluster_of(Broker::stopped_plain).await;
    Process::spawn(program.arg(broker.address())).finish().await.exits(0).prints(&["all of it works"]);
}

#[tokio::test]
async fn a_key_of_the_command_line_is_repeated_however_the_request_is_spelled() {
    let (broker, client) = cluster().await;
    let action = "[[action]]\nname = 'fit'\n[action.resources]\n";
    let resources = "processes.per_directory = 1\nwalltime.per_directory = '01:00:00'";
    broker.sandbox.write("workflow.toml", format!("{action}{resources}"));
    broker.run("pool set seat 1").await.exits(0);
    let (new, packed) = (Request::new, || Gang::new().layout(pb::Layout::Pack));
    let hourly = Job::new().processes_per_directory(1).walltime_per_directory(LONG);
    let spellings = [
        ("--cpus 1 --tenant default", new()),
        ("", new().cpus(1).tenant("default").gpus(0)),
        ("--node a", new().selector("name=a")),
        ("--workflow workflow.toml --directories 2", new().job(hourly).directories(2)),
        ("--processes 2", new().job(Job::new().processes(2).gpus_per_process(0)).gang(packed())),
        ("--pool seat=1", new().pool("seat", 1).gang(packed())),
        ("--rule OverUse", new().rule(Rule::builtin("overuse"))),
        ("--rule OverUse:patience=10", new().rule(Rule::builtin("OverUse"))),
        ("--rule ProfilerReport:OverUse_patience=10", new().rule(Rule::builtin("ProfilerReport"))),
        ("--prefer a --prefer a", new().preferred_node("a")),
        ("--rule overuse", new().rule(Rule::custom("OverUse", "builtin"))),
    ];
    for (nth, (flags, request)) in spellings.into_iter().enumerate() {
        let first = broker.run(&format!("request --json --key k{nth} {flags}")).await.exits(0).json();
        let request = request.key(format!("k{nth}"));
        let answer = client.request(&request).await;
        let repeats = |grant: &Grant| grant.repeated && first["allocation"]["id"] == grant.allocation.id;
        assert!(matches!(&answer, Ok(Granted(grant)) if repeats(grant)), "{flags}: {answer:?}");
        let other = client.request(&request.priority(1)).await;
        assert!(matches!(other, Err(Error::KeyConflict(_))), "{flags}: {other:?}");
    }
}

#[tokio::test]
async fn calls_at_the_same_time_share_batches_and_each_gets_its_own_answer() {
    let (broker, client) = cluster().await;
    let ask = async |n: usize| {
        let request = Request::new().ttl(LONG).tag("n", n.to_string());
        client.acquire(&if n == 77 { request.selector("zone=(") } else { request }).await
    };
    let mut leases = Vec::new();
    for (n, answer) in join_all((0..501).map(ask)).await.into_iter().enumerate() {
        match answer {
            Ok(Granted(lease)) => {
                assert_eq!(lease.allocation().tags["n"], n.to_string());
                leases.push(lease);
            }
            other => assert_eq!(matches!(other, Err(Error::Invalid(_))), n == 77, "{n}"),
        }
    }
    assert_eq!((leases.len(), broker.status().await.allocations), (400, 400));
    join_all(leases.into_iter().map(Lease::release)).await.into_iter().for_each(Result::unwrap);
    assert_eq!(broker.status().await.allocations, 0);
}
