//! JSON over HTTP. Its roles are tested with the table in `access`, and a generated client in `tests/connect`.

use allotment_tests::*;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::metrics::enqueue;

fn request(broker: &Broker, name: &str, body: impl ToString) -> RequestBuilder {
    let request = broker.http(Method::POST, &format!("/allot.v1.{name}"));
    request.header("content-type", "application/json").body(body.to_string())
}

async fn send(request: RequestBuilder) -> (u16, String) {
    let response = soon("an answer", request.send()).await.unwrap();
    (response.status().as_u16(), soon("a body", response.text()).await.unwrap())
}

pub async fn post(broker: &Broker, name: &str, body: impl ToString) -> (u16, String) {
    send(request(broker, name, body)).await
}

pub async fn call(broker: &Broker, name: &str, body: Value) -> Value {
    let (status, text) = post(broker, name, body).await;
    assert_eq!(status, 200, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn last_line(text: &str) -> Value {
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

#[tokio::test]
async fn a_grant_is_asked_for_once_and_released_in_either_spelling() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 8)]).await;
    let ask =
        async |request| call(&broker, "LauncherService/RequestResources", json!({"request": request})).await;
    let first = ask(json!({"key": "k", "cpuMillis": "6000"})).await;
    let id = first["allocation"]["id"].as_str().unwrap();
    assert_eq!(first["allocation"]["placements"][0]["cpuMillis"], "6000");
    assert_eq!(broker.allocation(id).await.unwrap().placements[0].node, "n1");
    let again = ask(json!({"key": "k", "cpu_millis": 6000})).await;
    assert_eq!((&again["allocation"]["id"], &again["repeated"]), (&json!(id), &json!(true)));

    let other = json!({"request": {"cpuMillis": 6000}});
    assert!(
        call(&broker, "LauncherService/RequestResources", other).await["rejection"]["message"].is_string()
    );
    let (status, text) =
        post(&broker, "LauncherService/RequestResources", json!({"request": {"key": "k"}})).await;
    assert!(
        status == 409 && last_line(&text)["details"][0]["debug"]["reason"] == "KEY_CONFLICT",
        "{status} {text}"
    );

    call(&broker, "LauncherService/Release", json!({"id": id})).await;
    assert_eq!(broker.status().await.allocations, 0);
    // With no body, and as an editor on Windows saves one.
    for body in ["", "\u{feff}{}\r\n"] {
        assert_eq!(post(&broker, "OperatorService/GetStatus", body).await.0, 200);
    }
}

#[tokio::test]
async fn what_is_malformed_deep_or_oversized_is_refused_by_name_and_changes_nothing() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 8)]).await;
    let (seq, ask) = (broker.status().await.seq, "LauncherService/RequestResources");
    let deep = format!(r#"{{"request": {}{{}}{}}}"#, r#"{"parts": ["#.repeat(20_000), "]}".repeat(20_000));
    for (name, body, status, complaint) in [
        ("OperatorService/Drain", r#"{"node": "n1", "resaon": ""}"#.to_owned(), 400, "resaon"),
        ("OperatorService/Drain", r#"{"node": "n1""#.to_owned(), 400, "EOF"),
        ("OperatorService/Drain", r#"{"node": "n1"} {}"#.to_owned(), 400, "trailing"),
        ("OperatorService/Drain", r#"{"node": "n2"}"#.to_owned(), 404, "n2"),
        (
            "OperatorService/Drain",
            json!({"node": "n1", "reason": "x".repeat(60_000)}).to_string(),
            400,
            "reason",
        ),
        (
            "OperatorService/Drain",
            json!({"node": "n1", "reason": "x".repeat(4 << 20)}).to_string(),
            413,
            "4 MiB",
        ),
        ("OperatorService/Drian", "{}".to_owned(), 404, ""),
        (ask, r#"{"request": {"cpuMillis": "two"}}"#.to_owned(), 400, "request.cpuMillis"),
        (ask, r#"{"request": {"cpuMillis": -1}}"#.to_owned(), 400, "cpu_millis"),
        (ask, deep, 400, "request.parts"),
        ("LauncherService/Pipeline", "{}".to_owned(), 415, "gRPC"),
    ] {
        let (got, text) = post(&broker, name, body).await;
        assert!(got == status && text.contains(complaint) && text.len() < 2000, "{name}: {got} {text}");
    }
    let drain = |method| broker.http(method, "/allot.v1.OperatorService/Drain").body(r#"{"node": "n1"}"#);
    assert_eq!(send(drain(Method::GET)).await.0, 405);
    // What a form of another site can send.
    assert_eq!(send(drain(Method::POST).header("content-type", "text/plain")).await.0, 415);
    assert_eq!(broker.status().await.seq, seq);
}

#[tokio::test]
async fn the_page_of_another_site_gets_nothing_from_a_broker_that_trusts_loopback() {
    let broker = Broker::plain("").await;
    broker.report([node("n1", 8)]).await;
    let drain = || request(&broker, "OperatorService/Drain", json!({"node": "n1"}));
    for (header, value) in [("origin", "https://elsewhere.example"), ("host", "elsewhere.example")] {
        assert_eq!(send(drain().header(header, value)).await.0, 403, "{header}");
    }
    assert!(!broker.node("n1").await.unwrap().drained);
    assert_eq!(send(drain()).await.0, 200);
    assert!(broker.node("n1").await.unwrap().drained);
}

#[tokio::test]
async fn a_stream_resumes_only_where_it_can_and_says_when_the_broker_stops() {
    let mut broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 8)]).await;
    let (id, watch) = (broker.grant(cores(1)).await.id, "OperatorService/Watch");
    for (body, code) in [
        (json!({"fromSeq": 99}), "out_of_range"),
        (json!({"fromSeq": 1, "ledgerId": "other"}), "failed_precondition"),
    ] {
        let (status, text) = post(&broker, watch, body).await;
        assert_eq!((status, &last_line(&text)["code"]), (400, &json!(code)));
    }
    let update = last_line(&post(&broker, watch, json!({"fromSeq": 2, "noFollow": true})).await.1);
    assert_eq!((&update["nextSeq"], &update["events"][0]["actor"]), (&json!("3"), &json!("token:operator")));
    assert_eq!(update["events"][0]["allocation"]["id"], id);

    let open = request(&broker, watch, "{}").send().await.unwrap();
    broker.terminate().await.exits(0);
    assert_eq!(last_line(&open.text().await.unwrap())["error"]["code"], "unavailable");
}

#[tokio::test]
async fn a_long_queue_is_counted_and_can_be_left_out_of_a_snapshot() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 1)]).await;
    broker.grant(cores(1)).await;
    let ids =
        futures_util::future::join_all((0..250).map(|n| enqueue(&broker, "lab", Some(3_600_000 + n)))).await;
    let head = call(&broker, "OperatorService/ListQueue", json!({"pageSize": 200})).await;
    assert_eq!((&head["total"], head["requests"].as_array().unwrap().len()), (&json!("250"), 200));
    for without in [false, true] {
        let body = json!({"snapshot": true, "noFollow": true, "withoutQueue": without});
        let (_, snapshot) = post(&broker, "OperatorService/Watch", body).await;
        assert!(snapshot.contains("n1") && snapshot.contains(&ids[0]) != without);
    }
}
