//! SIGHUP: what it puts in force, and what a bad file leaves alone.

use std::fs;

use allotment_access::token;
use allotment_tests::*;

use super::{assert_unauthenticated, status};

fn read(broker: &Broker, name: &str) -> String {
    fs::read_to_string(broker.sandbox.path(name)).unwrap()
}

fn entry(name: &str, secret: &str) -> String {
    let digest: String = token::hash(secret.as_bytes()).iter().map(|byte| format!("{byte:02X}")).collect();
    format!(
        "\r\n# By hand.\r\n[tokens.{name}]\r\nsha256 = '{digest}'\r\nrole = 'Viewer'\r\nexpires = 2999-01-01T00:00:00Z\r\n"
    )
}

#[tokio::test]
async fn tokens_that_are_edited_by_hand_come_and_go() {
    let mut broker = Secured::start("").await;
    let before = read(&broker, "secrets/credentials.toml");
    let rpc = Rpc::over(broker.brokers_with(broker.stranger().token("own-secret").unwrap()));
    broker
        .sandbox
        .write("secrets/credentials.toml", format!("\u{feff}{before}{}", entry("own", "own-secret")));
    assert_unauthenticated(status(&rpc).await, "unknown");
    broker.reload().await;
    let mut watch = rpc.follow(0).await;

    broker.token("another --role viewer").await;
    assert!(read(&broker, "secrets/credentials.toml").contains("# By hand."));
    broker.sandbox.write("secrets/credentials.toml", before);
    broker.reload().await;
    assert_unauthenticated(watch.try_next().await, "revoked");
}

#[tokio::test]
async fn a_renewed_certificate_serves_new_connections_and_old_ones_go_on() {
    let mut broker = Secured::start("").await;
    let mut watch = broker.as_operator().follow(0).await;
    let (old, token) = (read(&broker, "secrets/broker.crt"), broker.operator_token.clone());
    let issued = allotment_access::Authority::load(
        &broker.sandbox.path("secrets/ca.crt"),
        &broker.sandbox.path("secrets/ca.key"),
    );
    let issued = issued.unwrap().issue_to_server(&["elsewhere".to_owned()], allotment_access::YEAR).unwrap();
    broker.sandbox.write("secrets/broker.crt", issued.certificate);
    broker.sandbox.write("secrets/broker.key", issued.key);
    broker.run_with(&token, "status").await.exits(0);
    broker.reload().await;
    broker.run_with(&token, "status").await.exits(1).complains(&["elsewhere", "--renew"]);

    broker.sandbox.run("init --dir secrets --renew --host localhost").await.exits(0);
    broker.sandbox.run("init --dir secrets --renew").await.exits(0);
    assert_ne!(read(&broker, "secrets/broker.crt"), old);
    broker.reload().await;
    broker.as_operator().set_pool("p", 1).await;
    assert_eq!(watch.event().await.seq, 1);
}

#[tokio::test]
async fn a_bad_file_leaves_everything_in_force() {
    let mut broker = Secured::start("").await;
    let other = Secured::start("").await;
    let holder = broker.certificate("c", "--role viewer").await;
    let config = read(&broker, "secrets/allot.toml");
    broker.sandbox.write("secrets/allot.toml", format!("{config}policy = 'spread'\n"));
    let certificate = read(&broker, "secrets/broker.crt");
    for (name, text, complaint) in [
        ("allot.toml", "notice = 'soon'", "notice"),
        ("allot.toml", "client_ca = 'ca.crt'", "needs tls_cert"),
        ("broker.crt", &certificate[..200], "tls_cert"),
        ("broker.key", &read(&other, "secrets/broker.key"), "not the key of the certificate"),
        ("ca.crt", &read(&other, "secrets/ca.crt"), "did not sign"),
        ("ca.key", "", "client_ca_key"),
        ("credentials.toml", "[tokens.t]\nsha256 = hush", "line 2"),
        ("credentials.toml", "[tokens.t]\nsha256 = 'hush'\nrole = 'viewer'", "64 digits"),
        ("credentials.toml", &entry("t", "x").replace("expires", "expiry"), "expiry"),
        ("credentials.toml", &(entry("t", "x") + &entry("u", "x")), "of its own"),
        ("credentials.toml", "[token.t]", "[tokens.NAME]"),
    ] {
        let name = format!("secrets/{name}");
        let good = read(&broker, &name);
        broker.sandbox.write(&name, text);
        let outcome = broker.reload().await;
        assert!(
            outcome.contains("cannot reload") && outcome.contains(complaint) && !outcome.contains("hush"),
            "{outcome}"
        );
        assert_eq!(broker.as_operator().status().await.policy, "pack");
        status(&holder.another()).await.unwrap();
        assert_unauthenticated(status(&broker).await, "TLS");
        broker.sandbox.write(&name, good);
    }
    broker.reload().await;
    assert_eq!(broker.as_operator().status().await.policy, "spread");
}

#[tokio::test]
async fn settings_change_under_live_grants_and_flags_still_win() {
    let mut broker = Broker::stopped_plain("--config allot.toml --suspect-after 30m --max-allocations 2");
    broker.sandbox.write("allot.toml", "");
    broker.boot().await;
    let mut beats = broker.report([node("n", 8)]).await;
    let first = broker.grant(leased(600_000)).await;
    broker.sandbox.write(
        "allot.toml",
        "notice = '3s'\nmax_allocations = 9\ndefault_rules = ['OverUse']\nkeep_keys = 5",
    );
    assert!(broker.reload().await.ends_with("needs a restart: keep_keys"));

    let second = broker.grant(leased(600_000)).await;
    assert_eq!((second.notice_ms, second.profiler_rules.len()), (3000, 1));
    assert_eq!(broker.allocation(&first.id).await, Some(first));
    assert_refused(
        broker.request(cores(1)).await,
        tonic::Code::ResourceExhausted,
        pb::ErrorReason::LimitReached,
    );

    // Asking for credentials ends the streams that have none.
    broker.sandbox.write("credentials.toml", "");
    broker.sandbox.write("allot.toml", "credentials = 'credentials.toml'");
    broker.reload().await;
    assert_unauthenticated(beats.beat([node("n", 8)]).await, "asks for credentials");
}
