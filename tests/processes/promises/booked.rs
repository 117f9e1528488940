//! Booked: what is booked is free for its owner when the booking starts, and nothing is booked twice.

use allotment_tests::*;
use futures_util::future::join_all;
use serde_json::{Value, json};

async fn bookings(broker: &Broker) -> Vec<Value> {
    broker.run("bookings --json").await.exits(0).json().as_array().unwrap().clone()
}

/// The types of the events of bookings so far.
async fn history(broker: &Broker) -> Vec<String> {
    let events = broker.run("watch --from 1 --no-follow --json").await.exits(0).stdout;
    let types = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["type"].to_string());
    types.filter(|it| it.contains("book")).map(|it| it.replace('"', "")).collect()
}

#[tokio::test]
async fn its_owner_gets_it_at_its_start_past_a_queue_and_over_preemptible_work() {
    let broker = Broker::start("--notice 100ms").await;
    broker.report([node("a", 4)]).await;
    let sweep = broker.grant(pb::ResourceRequest { preemptible: true, ttl_ms: Some(1000), ..cores(4) }).await;
    let renewing = async { while broker.run(&format!("renew {}", sweep.id)).await.stderr.is_empty() {} };
    let booking = async {
        broker
            .run("book demo --cpus 4 --from +4s --for 1h")
            .await
            .exits(0)
            .prints(&["Booked demo", "4 CPUs"]);
        broker.enqueue("other", pb::ResourceRequest { ttl_ms: Some(60_000), ..cores(1) }).await;
        broker.run("request --cpus 4 --booking demo --wait --json").await.exits(0).json()
    };
    let ((), granted) = tokio::join!(renewing, booking);
    let (allocation, booked) = (&granted["allocation"], &bookings(&broker).await[0]);
    let [from, until, at, walltime] = [
        &booked["from_unix_ms"],
        &booked["until_unix_ms"],
        &allocation["granted_unix_ms"],
        &allocation["walltime_ms"],
    ]
    .map(|it| it.as_i64().unwrap());
    assert!(from <= at && (at + walltime - until).abs() < 1000, "{granted} of {booked}");
    assert_eq!((&booked["used"], &allocation["booking"]), (&json!(true), &json!("demo")));
    broker
        .run("queue")
        .await
        .exits(0)
        .prints(&["booking: what the request needs is kept for the booking demo"]);
}

#[tokio::test]
async fn one_of_many_racing_bookings_gets_the_node_and_the_rest_are_told_when_to_come() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    let book = |name, from| format!("book {name} --cpus 3 --from {from} --for 2h --json");
    let calls: Vec<_> = (0..8).map(|at| book(format!("b{at}"), "2035-03-06T09:00Z")).collect();
    let answers = join_all(calls.iter().map(async |call| broker.run(call).await.json())).await;
    let (won, lost): (Vec<_>, Vec<_>) = answers.iter().partition(|it| it["booking"].is_object());
    assert_eq!(won.len(), 1);
    assert!(lost.iter().all(|it| it["rejection"]["earliest_unix_ms"] == won[0]["booking"]["until_unix_ms"]));
    broker
        .run("book late --cpus 3 --from 2035-03-06T10:00Z --for 1h")
        .await
        .exits(3)
        .prints(&["2035-03-06T11:00:00Z"]);
    broker.run(&book("next".to_owned(), "2035-03-06T11:00Z")).await.exits(0);
}

#[tokio::test]
async fn it_starts_though_the_broker_was_down_then_and_no_step_back_undoes_that() {
    let mut broker = Broker::start_with_faults("").await;
    broker.report([node("a", 4)]).await;
    broker.run("book demo --cpus 4 --from +1d --for 3d").await.exits(0);
    broker.run("drain a --from +5d --for 2d --reason fans").await.exits(0).prints(&["unbook"]);
    let rejection = &broker.run("request --json").await.exits(3).json()["rejection"];
    let longest = rejection["longest_walltime_ms"].as_i64().unwrap();
    assert!(rejection["booking"] == "demo" && (80_000_000..86_400_000).contains(&longest), "{rejection}");

    broker.kill();
    broker.faults().set_clock(2);
    broker.boot().await;
    broker.run("request --walltime 1s").await.exits(3);
    let own = broker.run("request --cpus 2 --booking demo -q").await.exits(0).stdout;
    broker.faults().set_clock(0);
    broker.run("request --cpus 2 --booking demo --dry-run").await.exits(0);
    broker.run(&format!("release {own}")).await.exits(0);

    for (days, is_drained) in [(6, true), (8, false)] {
        broker.faults().set_clock(days);
        let drained = async || broker.run("nodes --json").await.json()[0]["drained"] == is_drained;
        eventually("the drain to start or end", async || drained().await.then_some(())).await;
    }
    broker.run("request --cpus 4").await.exits(0);
    let expected =
        ["booked", "booked", "booking_started", "booking_ended", "booking_started", "booking_ended"];
    assert_eq!(history(&broker).await, expected);
}

#[tokio::test]
async fn failed_hardware_is_reported_until_it_can_move() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.run("book demo --cpus 4 --from +1d --for 1h").await.exits(0);
    broker.run("remove a").await.exits(0);
    let comes_to = async |warning: &str| {
        let has_it = async || bookings(&broker).await.pop().filter(|it| it["warning"] == warning);
        eventually("the warning to change", has_it).await
    };
    comes_to("node a is gone").await;
    broker.run("bookings").await.exits(0).prints(&["WARNING", "node a is gone"]);
    broker.report([node("b", 4)]).await;
    assert_eq!(comes_to("").await["placements"][0]["node"], "b");
    assert_eq!(history(&broker).await, ["booked", "booking_warned", "booking_moved"]);
}

#[tokio::test]
async fn only_its_users_use_it_only_its_owner_cancels_it_and_other_tenants_do_not_list_it() {
    let broker = Secured::start("").await;
    broker.as_operator().report([node("a", 8)]).await;
    let mut tokens = Vec::new();
    for (tenant, user) in [("lab", "ada"), ("lab", "bob"), ("lab", "eve"), ("ci", "ada")] {
        tokens.push(
            broker.token(&format!("{tenant}-{user} --role launcher --tenant {tenant} --user {user}")).await,
        );
    }
    let ([ada, bob, eve, other], viewer) =
        (&tokens.try_into().unwrap(), broker.token("v --role viewer").await);
    let book = "book demo --cpus 4 --from now --for 1h --users bob";
    broker
        .operate("quota set lab --booked --cpus 4 --max-booking 2h")
        .await
        .exits(0)
        .prints(&["booked.cpus"]);
    broker.run_with(&viewer, book).await.exits(1).complains(&["only dry runs"]);
    broker.run_with(ada, book).await.exits(0).prints(&["lab/ada,bob"]);
    broker
        .run_with(eve, "book more --from now --for 1h")
        .await
        .exits(3)
        .prints(&["allows 4 CPU in bookings"]);
    broker.run_with(bob, "request --booking demo").await.exits(0).prints(&["in booking demo"]);
    for token in [eve, other] {
        broker
            .run_with(token, "request --booking demo --user bob")
            .await
            .exits(1)
            .complains(&["is not for user"]);
    }
    let drain = broker.operate("drain a --from +9d --json").await.exits(0).json()["booking"]["name"].clone();
    let listed = broker.run_with(other, "bookings --json").await.exits(0).json();
    assert_eq!(listed.as_array().unwrap().iter().map(|it| &it["name"]).collect::<Vec<_>>(), [&drain]);
    for (token, name) in [(bob, "demo"), (other, "demo"), (ada, drain.as_str().unwrap())] {
        broker.run_with(token, &format!("unbook {name}")).await.exits(1).complains(&["launcher"]);
    }
    broker.run_with(ada, "unbook demo").await.exits(0).prints(&["stands"]);
}

#[tokio::test]
async fn one_user_cannot_book_more_at_a_time_than_that_user_may_hold() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 8)]).await;
    broker.run("quota set default --per-user --cpus 2").await.exits(0);
    let book = async |flags: &str| broker.run(&format!("book {flags} --cpus 2 --for 2h")).await;
    book("first --user ada --from +1d").await.exits(0);
    book("beside --user ada --from +25h")
        .await
        .exits(3)
        .prints(&["each user 2 CPU, this one has booked 2 CPU"]);
    for flags in [
        "later --user ada --from +2d",
        "other --user bob --from +1d",
        "class --user ada --from +1d --whole-tenant",
    ] {
        book(flags).await.exits(0);
    }
}

#[tokio::test]
async fn a_tenants_default_walltime_is_cut_to_a_shorter_booking() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 8)]).await;
    broker.run("quota set default --default-walltime 12h").await.exits(0);
    broker.run("book short --from now --for 1h").await.exits(0);
    broker.run("request --booking short --walltime 12h").await.exits(4).prints(&["lasts only 1h"]);
    let granted = broker.run("request --booking short --json").await.exits(0).json();
    assert!(granted["allocation"]["walltime_ms"].as_u64().unwrap() <= 3_600_000);
    broker.run("quota set default --default-walltime 10m").await.exits(0);
    broker.run(&format!("release {}", granted["allocation"]["id"].as_str().unwrap())).await.exits(0);
    let granted = broker.run("request --booking short --json").await.exits(0).json();
    assert_eq!(granted["allocation"]["walltime_ms"], 600_000);
}

#[tokio::test]
async fn bad_input_names_its_cause_and_changes_nothing() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    for repeated in [false, true] {
        let booked =
            broker.run("book taken --key k --tenant t --from +1d --for 1h --json").await.exits(0).json();
        assert_eq!(
            (&booked["repeated"], &booked["booking"]["whole_tenant"]),
            (&json!(repeated), &json!(false))
        );
    }
    let seq = broker.status().await.seq;
    for (line, code, cause) in [
        (
            "book b --from 2020-01-01T00:00Z --for 1h",
            2,
            "--from is 2020-01-01T00:00:00Z, which is in the past",
        ),
        ("drain a --from 1960-01-01T00:00Z", 2, "in the past"),
        ("book b --from 2999-01-01T00:00Z --for 1h", 2, "over ten years ahead"),
        ("book b --from +1h --for 0", 2, "longer than zero"),
        ("book b --from +1h --for 4000d", 2, "at most ten years"),
        ("book b --from +1h", 2, "--for"),
        ("book taken --from +2d --for 1h", 2, "belongs to another booking"),
        ("book taken --key k --tenant t --cpus 2 --from +1d --for 1h", 2, "belongs to another booking"),
        ("book b --from 04/03/2031 --for 1h", 2, "'2031-03-04' or '2031-04-03';"),
        ("book drain:a --from +1h --for 1h", 2, "only drains"),
        ("book b --from 2035-03-25T02:30 --for 1h", 2, "does not exist"),
        ("drain a --from 2035-10-28T02:30", 2, "2035-10-28T02:30:00+02:00 or 2035-10-28T02:30:00+01:00"),
        ("book b --from +1h --for 1h --walltime 1h", 2, "--walltime is for the requests"),
        ("drain a --from +1h --wait", 2, "cannot be used"),
        ("drain z --from +1h", 1, "no node"),
        ("request --booking b --wait", 1, "no booking"),
        ("unbook b", 1, "no booking"),
    ] {
        let process = Process::spawn(broker.command(line).env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3"));
        process.finish().await.exits(code).complains(&[cause]);
    }
    broker.run("book b --cpus 5 --from +1h --for 1h").await.exits(4);
    assert_eq!(broker.status().await.seq, seq);
}
