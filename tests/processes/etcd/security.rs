//! etcd's own TLS and users, and the credentials that brokers share through it.

use allotment_client::Credentials;
use allotment_tests::pb::BrokerRole;
use allotment_tests::*;

#[tokio::test]
async fn a_user_who_has_only_the_prefix_serves_over_mutual_tls_and_outlasts_its_token() {
    // Its authority serves for etcd and for etcd's client.
    let keys = Secured::start("").await;
    keys.certificate("client", "--role viewer").await;
    let [ca, cert, key, client, client_key] = [
        "secrets/ca.crt",
        "secrets/broker.crt",
        "secrets/broker.key",
        "client/client.pem",
        "client/client.pem",
    ]
    .map(|name| keys.sandbox.path(name).display().to_string());
    let mut etcd = Etcd::start(
        &format!("--cert-file {cert} --key-file {key} --trusted-ca-file {ca} --client-cert-auth"),
        &format!("--cacert {ca} --cert {client} --key {client_key}"),
    )
    .await;
    for step in [
        "user add root:root",
        "user grant-role root root",
        "user add allot:secret-word",
        "role add allot",
        "role grant-permission allot --prefix readwrite /allot/",
        "user grant-role allot allot",
        "auth enable",
    ] {
        etcd.control(step).await.exits(0);
    }
    let mut broker = Broker::stopped("--config allot.toml --etcd-lease 5s");
    // As Notepad may save it.
    broker
        .sandbox
        .write("ca.crt", format!("\u{feff}{}", std::fs::read_to_string(&ca).unwrap().replace('\n', "\r\n")));
    let settings = format!(
        "etcd = '{}'\netcd_ca = 'ca.crt'\netcd_cert = '{client}'\netcd_key = '{client_key}'\netcd_user = 'allot'",
        etcd.urls()
    );
    for (more, complaint) in [
        ("etcd_password = 'wrong-word'", "authentication failed"),
        ("etcd_password = 'secret-word'\netcd_prefix = '/other'", "etcd_prefix"),
    ] {
        broker.sandbox.write("allot.toml", format!("{settings}\n{more}"));
        assert!(!broker.serve().finish().await.exits(1).complains(&[complaint]).stderr.contains("-word"));
    }
    broker.sandbox.write("allot.toml", format!("{settings}\netcd_password = 'secret-word'"));
    broker.boot().await;
    broker.run("pool set licence 1").await.exits(0);
    etcd.members[0].kill();
    etcd.members[0].start();
    broker.run("request --pool licence=1").await.exits(0);
}

#[tokio::test]
async fn tokens_and_their_revocations_outlast_a_failover() {
    let etcd = Etcd::start("", "").await;
    let flags = format!("--etcd {} --etcd-lease 10m", etcd.urls());
    let mut first = Secured::start(&flags).await;
    let mut second = Broker::stopped_plain(&format!("--config secrets/allot.toml {flags}"));
    std::fs::create_dir(second.sandbox.path("secrets")).unwrap();
    for file in files_under(&first.sandbox.path("secrets")) {
        std::fs::copy(&file, second.sandbox.path("secrets").join(file.file_name().unwrap())).unwrap();
    }
    // It starts with a file that is out of date.
    let gone = first.token("gone --role viewer").await;
    second.boot().await;
    let kept = first.token("kept --role viewer").await;
    first.operate("token revoke gone").await.exits(0);
    first.terminate().await.exits(0);

    let address = second.address().to_owned();
    let with = |token: &str| {
        Rpc::over(
            address
                .parse::<allotment_client::Brokers>()
                .unwrap()
                .with_credentials(Credentials::new().token(token).unwrap()),
        )
    };
    with(&kept).role_becomes(BrokerRole::Leader).await;
    let code = async |rpc: Rpc| rpc.history(1).await.err().map(|status| status.code());
    assert_eq!(code(with(&gone)).await, Some(tonic::Code::Unauthenticated));

    // An edit by hand on the standby reaches the leader, and a reload without one undoes nothing.
    first.boot().await;
    let text = std::fs::read_to_string(first.sandbox.path("secrets/credentials.toml")).unwrap();
    let (before, _) = text.split_once("[tokens.kept]").unwrap();
    first.sandbox.write("secrets/credentials.toml", before);
    first.reload().await;
    second.reload().await;
    eventually("the edit", async || code(with(&kept)).await).await;
    assert_eq!(code(with(&first.operator_token)).await, None);
}

#[tokio::test]
async fn an_edit_of_a_file_that_has_missed_a_revocation_is_refused() {
    let etcd = Etcd::start("", "").await;
    let mut broker = Secured::start(&format!("--etcd {} --etcd-lease 10m", etcd.urls())).await;
    let (token, dir, away) =
        (broker.join_token.clone(), broker.sandbox.path("secrets"), broker.sandbox.path("away"));
    // Even root cannot write to it then.
    std::fs::rename(&dir, &away).unwrap();
    broker.operate("token revoke join").await.exits(0);
    std::fs::rename(&away, &dir).unwrap();
    let text = std::fs::read_to_string(dir.join("credentials.toml")).unwrap();
    broker.sandbox.write("secrets/credentials.toml", text + "# edited\n");
    assert!(broker.reload().await.contains("lacks changes"));
    broker.run_with(&token, "whoami").await.exits(1).complains(&["revoked"]);
}
