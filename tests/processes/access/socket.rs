//! Unix users of a shared server, who are known by their uid.

use allotment_tests::*;

/// `daemon`, which every Linux has, and two ids that name nobody.
const ADMIN: u32 = 1;
const ONE: u32 = 54_321;
const TWO: u32 = 54_322;

async fn run_as(broker: &Broker, uid: u32, args: &str) -> Output {
    let mut command = broker.sandbox.command_as(uid, args);
    Process::spawn(command.env("ALLOT_BROKER", broker.sandbox.path("run/socket"))).finish().await
}

#[tokio::test]
async fn the_socket_knows_the_brokers_own_user_and_closes_the_port_to_strangers() {
    let mut broker = Broker::plain("--socket run/socket").await;
    broker.run("status").await.exits(1).complains(&["unix:"]);
    // A socket that was left behind is replaced, and one that is in use is not.
    broker.kill_and_boot().await;
    let second = broker.sandbox.run("serve --listen 127.0.0.1:0 --data-dir other --socket run/socket").await;
    second.exits(1).complains(&["run/socket", "in use"]);

    let token =
        broker.sandbox.run("token create t --role viewer --broker unix:run/socket").await.exits(0).stdout;
    Process::spawn(broker.command("whoami").env("ALLOT_TOKEN", token))
        .finish()
        .await
        .exits(0)
        .prints(&["token:t"]);
    broker.terminate().await.exits(0);
    assert!(!broker.sandbox.path("run/socket").exists());
}

#[tokio::test]
async fn only_the_owner_or_an_operator_ends_an_allocation() {
    if !can_change_user() {
        return;
    }
    let mut broker =
        Broker::stopped_plain("--socket run/socket --socket-operators @daemon --config allot.toml");
    broker.sandbox.write("allot.toml", "");
    broker.boot().await;
    let root = Rpc::over(broker.sandbox.path("run/socket").to_str().unwrap().parse().unwrap());
    root.report([node("n", 8)]).await;
    let request = async |broker: &Broker| {
        run_as(broker, ONE, "request --cpus 1 --quiet").await.exits(0).stdout.trim().to_owned()
    };
    let (first, second) = (request(&broker).await, request(&broker).await);

    run_as(&broker, TWO, "allocations").await.exits(0).prints(&[&first, "54321"]);
    run_as(&broker, TWO, &format!("release {first}"))
        .await
        .exits(1)
        .complains(&["belongs to user \"54321\""]);
    let token = run_as(&broker, 0, "token create t --role launcher").await.exits(0).stdout;
    let by_token = Process::spawn(broker.command(&format!("release {first}")).env("ALLOT_TOKEN", token));
    by_token.finish().await.exits(1).complains(&["another tenant's"]);
    run_as(&broker, ONE, "drain n").await.exits(1).complains(&["for operators"]);
    run_as(&broker, ONE, &format!("release {first}")).await.exits(0);
    run_as(&broker, ADMIN, &format!("release {second}")).await.exits(0);
    let actors: Vec<_> = root.history(1).await.unwrap().into_iter().map(|event| event.actor).collect();
    assert_eq!(actors, ["unix:root", "unix:54321", "unix:54321", "unix:54321", "unix:daemon"]);

    broker.sandbox.write("allot.toml", "socket_tenant = 'home-{user}'");
    broker.reload().await;
    assert_eq!(root.allocation(&request(&broker).await).await.unwrap().tenant, "home-54321");
    assert_eq!(run_as(&broker, TWO, "allocations --json").await.exits(0).stdout.trim(), "[]");
}
