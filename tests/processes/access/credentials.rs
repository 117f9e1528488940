//! Tokens and certificates: made, kept, refused and revoked.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use allotment_client::{Client, Credentials, Error};
use allotment_tests::*;

use super::{assert_unauthenticated, status};

#[tokio::test]
async fn revoking_a_token_ends_its_streams_and_outlasts_a_restart() {
    let mut broker = Secured::start("").await;
    let token = broker.token("doomed --role operator").await;
    let (rpc, bystander) = (broker.with_token(&token), broker.as_operator());
    let (mut watch, mut pipeline) = (rpc.follow(0).await, Pipeline::open(&rpc).await);
    let (mut beats, mut other) = (Heartbeats::open(&rpc).await, bystander.follow(0).await);
    let mut command = broker.spawn_with(&token, "watch --from 1");
    bystander.set_pool("first", 1).await;
    command.says("first").await;
    watch.event().await;

    broker.operate("token revoke doomed").await.exits(0);
    assert_unauthenticated(watch.try_next().await, "revoked");
    assert_unauthenticated(pipeline.outcomes(1).await, "revoked");
    assert_unauthenticated(beats.beat([node("n", 1)]).await, "revoked");
    assert_unauthenticated(status(&rpc).await, "revoked");
    command.finish().await.exits(1).complains(&["revoked"]);
    bystander.set_pool("second", 1).await;
    assert_eq!(other.through(2).await.len(), 2);

    broker.operate("token revoke doomed").await.exits(1).complains(&["allot token list"]);
    broker.kill_and_boot().await;
    assert_unauthenticated(status(&broker.with_token(&token)).await, "revoked");
}

#[tokio::test]
async fn a_call_that_began_before_a_revocation_cannot_be_finished_after_it() {
    let broker = Secured::start("").await;
    let rpc = broker.with_token(&broker.token("doomed --role operator").await);
    let (mut grpc, (body, messages)) =
        (tonic::client::Grpc::new(rpc.channel()), tokio::sync::mpsc::channel(1));
    grpc.ready().await.unwrap();
    let messages = tonic::Request::new(tokio_stream::wrappers::ReceiverStream::new(messages));
    let (path, codec) = (
        "/allot.v1.OperatorService/SetPool".parse().unwrap(),
        allotment_api::raw_messages::Codec::<_, pb::SetPoolResponse>::default(),
    );
    let (late, ()) = tokio::join!(biased; grpc.client_streaming(messages, path, codec), async {
        // On the same connection, so the broker has seen the other call's headers.
        status(&rpc).await.unwrap();
        broker.operate("token revoke doomed").await.exits(0);
        body.send(pb::SetPoolRequest { name: "p".into(), capacity: 1 }).await.unwrap();
        drop(body);
    });
    assert_unauthenticated(late, "revoked");
    assert_eq!(broker.as_operator().status().await.seq, 0);
}

#[tokio::test]
async fn a_credential_that_expires_loses_its_streams_and_is_refused() {
    let broker = Secured::start("").await;
    let token = broker.with_token(&broker.token("t --role viewer --lifetime 3s").await);
    let by_token = token.watch(pb::WatchRequest::default()).await;
    let certificate = broker.certificate("c", "--role viewer --lifetime 3s").await;
    let by_certificate = certificate.watch(pb::WatchRequest::default()).await;
    for (rpc, watch) in [(token, by_token), (certificate, by_certificate)] {
        // On a slow machine it has expired before the watch.
        assert_unauthenticated(async { watch?.try_next().await }.await, "has expired");
        assert_unauthenticated(status(&rpc).await, "has expired");
        assert_unauthenticated(status(&rpc.another()).await, "has expired");
    }
}

#[tokio::test]
async fn revoking_a_name_spares_its_next_certificate() {
    let broker = Secured::start("").await;
    let old = broker.certificate("c", "--role viewer").await;
    let mut watch = old.follow(0).await;
    broker.operate("cert revoke c").await.exits(0);
    let new = broker.certificate("c", "--role viewer").await;

    assert_unauthenticated(watch.try_next().await, "revoked");
    assert_unauthenticated(status(&old.another()).await, "revoked");
    status(&new).await.unwrap();
}

#[tokio::test]
async fn the_credentials_of_one_cluster_are_nothing_to_another() {
    let (ours, mut theirs) = (Secured::start("").await, Secured::start("").await);
    ours.certificate("c", "--role operator").await;
    let pem = ours.sandbox.path("c/client.pem");
    let foreign = Rpc::over(theirs.brokers_with(theirs.stranger().tls_cert(&pem, &pem).unwrap()));
    assert_unauthenticated(status(&foreign).await, "not from this broker's authority");
    assert_unauthenticated(
        status(&Rpc::over(theirs.brokers_with(theirs.stranger().token(&ours.operator_token).unwrap()))).await,
        "unknown",
    );

    // Nor does a client hand its token to a broker that the token or the CA file does not name.
    for credentials in [Credentials::new(), ours.stranger()] {
        let client = Client::new(theirs.brokers_with(credentials.token(&ours.operator_token).unwrap()));
        assert!(matches!(client.status().await, Err(Error::Untrusted { .. })));
    }
    // A certificate of another authority, even with ours after it in the chain.
    let chain = [theirs.sandbox.path("secrets/broker.crt"), ours.sandbox.path("secrets/ca.crt")]
        .map(|path| fs::read(path).unwrap());
    theirs.sandbox.write("secrets/broker.crt", chain.concat());
    assert!(theirs.reload().await.ends_with("reloaded"));
    theirs.run_with(&ours.operator_token, "status").await.exits(1).complains(&["cannot trust", "authority"]);
}

#[tokio::test]
async fn a_mismatch_of_tls_is_named_on_either_side() {
    let (secured, open) = (Secured::start("").await, Broker::plain("").await);
    secured.run("status").await.exits(1).complains(&["speaks TLS", "allot login"]);
    let plain = format!("status --broker http://{}", secured.address());
    let plain = Process::spawn(secured.sandbox.command(&plain).env("ALLOT_TOKEN", &secured.operator_token));
    plain.finish().await.exits(1).complains(&["speaks TLS"]);
    let tls = Process::spawn(open.command("status").env("ALLOT_TOKEN", &secured.operator_token));
    tls.finish().await.exits(1).complains(&["does not speak TLS"]);
    open.run("token create t --role viewer").await.exits(1).complains(&["allot init"]);
    assert_eq!(secured.health().await, (200, true));
}

#[tokio::test]
async fn no_token_is_stored_or_logged() {
    let mut broker = Secured::start("").await;
    broker.terminate().await;
    let mut serve = broker.sandbox.command(&format!(
        "serve --listen {} --data-dir data {}",
        broker.address(),
        broker.flags
    ));
    let mut serve = Process::spawn(serve.env("RUST_LOG", "trace"));
    serve.listening().await;
    let made = broker.token("made --role launcher").await;
    let mut agent = Process::spawn(
        broker.command("agent --name n").env("ALLOT_JOIN_TOKEN", &broker.join_token).env("RUST_LOG", "trace"),
    );
    agent.says("reporting n").await;
    broker.run_with(&made, "request --cpus 0.1").await.exits(0);
    for slip in ["token revoke", "cert revoke", "token create --role viewer"] {
        broker.operate(&format!("{slip} {made}")).await.exits(2);
    }
    broker.operate("token revoke made").await.exits(0);
    broker.run_with(&made, "status").await.exits(1);
    let listed = broker.operate("token list --json").await.exits(0).prints(&["\"operator\""]).stdout;

    let mut seen = listed + &agent.terminate().await.stderr + &serve.terminate().await.stderr;
    for dir in ["secrets", "data", "home"] {
        for path in files_under(&broker.sandbox.path(dir)) {
            let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
            if text.contains("PRIVATE KEY") || text.contains("sha256") {
                assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
            }
            seen += &text;
        }
    }
    assert!(seen.contains("a token is revoked") && seen.contains("sha256"));
    for token in [&made, &broker.operator_token, &broker.join_token] {
        assert!(!seen.contains(token.split('_').nth(1).unwrap()));
    }
}

#[tokio::test]
async fn login_keeps_a_token_for_its_broker_alone() {
    let (broker, open) = (Secured::start("").await, Broker::plain("").await);
    let (sandbox, viewer) = (&broker.sandbox, broker.token("v --role viewer").await);
    broker.run(&format!("login {}", broker.join_token)).await.exits(2).complains(&["--join"]);
    broker
        .run(&format!("login {}", broker.operator_token))
        .await
        .exits(0)
        .prints(&["token:operator is an operator"]);
    sandbox.run(&format!("login {viewer}")).await.exits(2).complains(&["--force"]);
    assert_eq!(sandbox.run("whoami --json").await.exits(0).json()["name"], "token:operator");
    sandbox
        .run(&format!("whoami --broker {}", open.address()))
        .await
        .exits(0)
        .prints(&["unix:", "an operator"]);

    sandbox.write("token.txt", format!("\u{feff}{viewer}\r\n"));
    sandbox.run("whoami --token-file token.txt").await.exits(0).prints(&["token:v is a viewer"]);
    // As PowerShell's `>` writes it.
    let utf16: Vec<u8> = format!("\u{feff}{viewer}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    sandbox.write("token.txt", utf16);
    sandbox.run("whoami --token-file token.txt").await.exits(0).prints(&["token:v is a viewer"]);
    let piped = fs::File::open(sandbox.path("token.txt")).unwrap();
    let login = sandbox.command("login --force -").stdin(piped).output().unwrap();
    assert!(String::from_utf8_lossy(&login.stdout).contains("token:v is a viewer"), "{login:?}");
    let file = "home/.config/allotment/client.toml";
    sandbox.write(
        file,
        format!("\u{feff}Broker = [\"{}\"]\r\n\r\ntoken-file = '../../../token.txt'\r\n", broker.address()),
    );
    sandbox.run("whoami").await.exits(0).prints(&["token:v"]);
    let known = format!("broker = '{}'\ntoken = '{viewer}'\n", broker.address());
    sandbox.write(file, format!("{known}tls_crt = '{viewer}'\n{viewer} = [1]\n[later]\ntoken = 2"));
    let warned = sandbox.run("whoami").await.exits(0).prints(&["token:v"]);
    let warned = warned.complains(&["line 3", "did you mean tls_cert?", "line 4", "passed over"]).stderr;
    assert!(!warned.contains(&viewer) && warned.lines().count() == 2, "{warned}");
    sandbox.run(&format!("login {viewer}")).await.exits(2).complains(&["would drop", "--force"]);
    sandbox.write(file, format!("\ntoken = {viewer}"));
    let refused = sandbox.run("whoami").await.exits(2).complains(&["client.toml", "line 2"]).stderr;
    assert!(!refused.contains(&viewer) && !refused.contains("Usage"), "{refused}");
    let level = format!("{{{}a = ", "a.".repeat(78));
    sandbox.write(file, format!("a = {}1{}", level.repeat(79), "}".repeat(79)));
    broker.run("whoami").await.exits(2).complains(&["client.toml", "nested"]);
}

#[tokio::test]
async fn bad_input_makes_no_credential_and_init_replaces_none() {
    let broker = Secured::start("").await;
    let before = fs::read(broker.sandbox.path("secrets/credentials.toml")).unwrap();
    for (args, code, complaint) in [
        ("token create t --role admin", 2, "viewer"),
        ("token create t --role viewer --tenant red", 2, "--tenant"),
        ("token create t --role join", 2, "--node"),
        ("token create operator --role viewer", 1, "revoke it first"),
        ("cert create c --role join --node * --out c", 2, "only a token"),
        ("cert create c --role agent --node d --out c", 2, "that of the node"),
        ("cert create c --role viewer --out secrets", 2, "not empty"),
    ] {
        broker.operate(args).await.exits(code).complains(&[complaint]);
    }
    broker.run_with(&broker.operator_token[..60], "status").await.exits(2).complains(&["cut short"]);
    broker.sandbox.run("init --dir secrets").await.exits(2).complains(&["exists already"]);
    broker.sandbox.run("init --dir new --host head:7411").await.exits(2).complains(&["without a port"]);
    assert_eq!(fs::read(broker.sandbox.path("secrets/credentials.toml")).unwrap(), before);
}

#[tokio::test]
async fn the_bench_runs_over_tls() {
    let summary =
        Sandbox::default().run("bench --tls --nodes 5 --duration 200ms --json").await.exits(0).json();
    assert!(summary["cycles"].as_u64() > Some(0));
}
