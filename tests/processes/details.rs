//! `allot nodes NAME` and `allot allocations ID`: the detail and the history, and who caused each event.

use allotment_tests::*;
use serde_json::{Value, json};

/// One key of each event in the history.
fn each(detail: &Value, key: &str) -> Value {
    detail["history"]["events"].as_array().unwrap().iter().map(|event| event[key].clone()).collect()
}

#[tokio::test]
async fn an_allocation_has_its_history_also_once_it_has_ended() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(2), ..node("a", 8) }]).await;
    let request =
        pb::ResourceRequest { tags: entry("by", "ada\x1b[2J"), walltime_ms: Some(3_600_000), ..cards(1) };
    let (id, other) = (broker.grant(request).await.id, broker.grant(cores(1)).await.id);
    broker.revoke(&id, false).await;
    let show = async |flags| broker.run(&format!("allocations {id} {flags}")).await.exits(0);
    let live = show("").await.prints(&["is live", "ada\\u{1b}", "GPU-0", "walltime left", "maintenance"]);
    assert!(!live.stdout.contains(&other) && !live.stdout.contains('\x1b'));
    assert_eq!(show("--json").await.json()["ended"], false);

    broker.release(&id).await.unwrap();
    show("").await.prints(&["has ended: revoked (maintenance)", "GPU-0", "granted", "revoked"]);
    let ended = show("--json").await.json();
    assert_eq!(each(&ended, "type"), json!(["granted", "revoked", "ended"]));
    let found = [&ended["allocation"]["id"], &ended["end_reason"], &ended["history"]["complete"]];
    assert_eq!(json!(found), json!([id, "revoked", true]));
    show("--history 1").await.prints(&["2 earlier events not shown"]);
    assert_eq!(show("--history 0 --json").await.json()["history"]["omitted"], 3);

    broker.run("allocations nonsense").await.exits(1).complains(&["no allocation"]);
    for bad in ["--history 5", "x --history 10001", "x --user ada", "x --quiet", "x y"] {
        broker.run(&format!("allocations {bad}")).await.exits(2);
    }
}

#[tokio::test]
async fn a_node_has_its_history_also_once_it_is_removed() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(2), ..node("a", 64) }, node("b", 1)]).await;
    let id = broker.grant(cards(1)).await.id;
    Pipeline::open(&broker).await.grant_all(vec![cores(2); 21]).await;
    broker.drain("a").await;
    let shown = broker.run("nodes a").await.exits(0).prints(&["and drained", "21 free of 64", "2 more;"]);
    assert!(shown.stdout.lines().any(|line| line.contains("GPU-0") && line.ends_with(&id)), "{shown:#?}");
    assert_eq!(broker.run("nodes a --json").await.json()["allocations"].as_array().unwrap().len(), 22);
    assert_eq!(broker.run("nodes --node a --node b --json").await.json()[1]["name"], "b");

    broker.run("remove a --force").await.exits(0);
    broker.run("nodes a").await.exits(0).prints(&["was removed", "by token:operator", "repair", "GPU-1"]);
    let removed = broker.run("nodes a --json").await.exits(0).json();
    assert_eq!(each(&removed, "type"), json!(["node_joined", "node_drained", "node_removed"]));
    assert_eq!(json!([removed["removed"], removed["node"]["name"]]), json!([true, "a"]));
    broker.run("nodes c").await.exits(1).complains(&["no node \"c\""]);
}

#[tokio::test]
async fn a_history_whose_start_is_gone_says_so() {
    let broker = Broker::start("--keep-events 20").await;
    broker.report([node("a", 64)]).await;
    let (old, gone) = (broker.grant(cores(1)).await.id, broker.grant(cores(1)).await.id);
    broker.release(&gone).await.unwrap();
    let mut pipeline = Pipeline::open(&broker).await;
    eventually("old events to go", async || {
        pipeline.cycle(vec![cores(1); 30]).await;
        (broker.status().await.oldest_seq > 4).then_some(())
    })
    .await;
    broker.release(&old).await.unwrap();

    for args in [format!("allocations {old}"), "nodes a".to_owned()] {
        broker.run(&args).await.exits(0).prints(&["Its start is no longer kept"]);
        assert_eq!(broker.run(&format!("{args} --json")).await.json()["history"]["complete"], false);
    }
    broker.run(&format!("allocations {gone}")).await.exits(1).complains(&["history that is kept"]);
}

#[tokio::test]
async fn events_name_their_actors_and_a_launcher_sees_no_other_tenants() {
    let sandbox = Sandbox::default();
    let setup = sandbox.run("init --dir etc --host 127.0.0.1 --json").await.exits(0).json();
    let config = setup["config"].as_str().unwrap();
    let mut broker = sandbox.spawn(&format!("serve --config {config} --listen 127.0.0.1:0 --data-dir data"));
    let address = broker.listening().await;
    let run = async |token: &str, args: &str| {
        let mut command = sandbox.command(args);
        Process::spawn(command.env("ALLOT_BROKER", &address).env("ALLOT_TOKEN", token.trim())).finish().await
    };
    let [operator, stranger] = ["operator", "launcher"].map(|role| setup["tokens"][role].as_str().unwrap());
    let owner = run(operator, "token create ci --role launcher --tenant ci").await.exits(0).stdout;
    run(operator, "pool set licence 1").await.exits(0);
    let id = run(&owner, "request --pool licence=1 --tag job=secret --quiet").await.exits(0).stdout;
    let show = format!("allocations {id}");

    let denied = run(stranger, &show).await.exits(1).complains(&["another tenant's"]);
    run(operator, &format!("revoke {id} --force")).await.exits(0);
    let unknown = run(stranger, &show).await.exits(1).complains(&["no allocation"]);
    assert!(!format!("{denied:?}{unknown:?}").contains("secret"));
    let own = run(&owner, &format!("{show} --json")).await.exits(0).json();
    assert_eq!(each(&own, "actor"), json!(["token:ci", "token:operator"]));
    run(&owner, "watch --from 2 --no-follow").await.exits(0).prints(&["token:ci", "token:operator"]);
    assert_eq!(run(&owner, "watch --from 2 --no-follow --json").await.json_lines()[0]["actor"], "token:ci");
    run(&owner, "backup ledger").await.exits(1).complains(&["operators"]);
}

#[tokio::test]
async fn a_history_is_searched_as_far_back_as_it_takes() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 1200)]).await;
    let early = broker.grant(pb::ResourceRequest { tenant: "early".into(), ..cores(1) }).await.id;
    broker.release(&early).await.unwrap();
    Pipeline::open(&broker).await.cycle(vec![cores(1); 1200]).await;
    let late = broker.grant(cores(1)).await.id;
    for id in [&early, &late] {
        let history = &broker.run(&format!("allocations {id} --json")).await.exits(0).json()["history"];
        assert!(history["complete"] == true && history["from_seq"] == 1, "{history}");
    }
    broker.run("allocations --ended --tenant early").await.exits(0).prints(&[&early]);
}

#[tokio::test]
async fn past_events_come_newest_first_each_once_and_are_searched() {
    let mut broker = Broker::start("").await;
    let agent = FakeAgent::start(&broker, [node("n1", 1200), node("far", 1)]).await;
    let tags = [("Run".to_owned(), "Ärger".to_owned())].into();
    let wanted = broker.grant(pb::ResourceRequest { tags, selector: "name=far".into(), ..cores(1) }).await.id;
    broker.release(&wanted).await.unwrap();
    Pipeline::open(&broker).await.cycle(vec![cores(1); 1200]).await;
    // They then come from the journal.
    drop(agent);
    broker.kill_and_boot().await;
    let all = async |page_size, search: &str| {
        let (mut call, mut events) = (pb::ListEventsRequest { page_size, ..Default::default() }, Vec::new());
        call.search = search.to_owned();
        loop {
            let page = broker.operator().list_events(call.clone()).await?.into_inner();
            events.extend(page.events.iter().map(|event| event.seq));
            call.page_token = page.next_page_token;
            if call.page_token.is_empty() {
                return Ok::<_, tonic::Status>(events);
            }
        }
    };
    let seqs = all(700, "").await.unwrap();
    assert!(seqs[0] > 2400 && seqs.iter().copied().eq((1..=seqs[0]).rev()));
    assert_eq!(all(1, "run=äRGER far").await.unwrap(), [4, 3]);
    assert_eq!(all(1, "run=ärger released").await.unwrap(), [4]);
    assert!(all(1, &"a ".repeat(33)).await.unwrap_err().message().contains("search has 33"));
}
