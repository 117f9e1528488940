//! Limits on connections, handshakes, headers and rates.

use std::time::{Duration, Instant};

use allotment_access::NewKey;
use allotment_client::{Client, Credentials};
use allotment_tests::pb::access_service_client::AccessServiceClient;
use allotment_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tonic::Code;

use super::status;

const HEALTHZ: &[u8] = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// What the broker says before it closes the connection.
async fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    _ = soon("the broker to close a connection", stream.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A connection from `127.0.0.HOST`, if the broker serves it.
async fn served(broker: &Broker, host: u8) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    let mut stream = socket.connect(broker.address().parse().unwrap()).await.ok()?;
    stream.write_all(HEALTHZ).await.ok()?;
    stream.read_u8().await.ok().map(|_| stream)
}

#[tokio::test]
async fn connections_are_limited_in_all_and_for_each_peer() {
    let mut broker =
        Broker::plain("--max-connections 3 --max-connections-per-peer 2 --handshake-timeout 1h").await;
    let (first, _second) = (served(&broker, 1).await.unwrap(), served(&broker, 1).await.unwrap());
    assert!(served(&broker, 1).await.is_none());
    broker.process().says("max_connections_per_peer").await;
    let _third = served(&broker, 2).await.unwrap();
    assert!(served(&broker, 3).await.is_none());

    drop(first);
    eventually("a free seat", async || served(&broker, 1).await).await;
}

#[tokio::test]
async fn a_stranger_cannot_keep_a_connection_and_a_caller_can() {
    let broker = Secured::start("--handshake-timeout 2s").await;
    let operator = broker.as_operator();
    let mut watch = operator.follow(0).await;
    let mut strangers = Vec::new();
    for start in [
        &b""[..],
        b"\x16\x03\x01\x01",
        b"GET / HT",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
        HEALTHZ,
    ] {
        let mut stream = TcpStream::connect(broker.address()).await.unwrap();
        stream.write_all(start).await.unwrap();
        strangers.push(rest(stream));
    }
    futures_util::future::join_all(strangers).await;
    operator.set_pool("p", 1).await;
    assert_eq!(watch.event().await.seq, 1);
}

#[tokio::test]
async fn a_stranger_gets_few_and_small_calls() {
    let broker = Secured::start("--handshake-timeout 1h").await;
    let check = async |bytes| {
        let call = tonic_health::pb::HealthCheckRequest { service: "x".repeat(bytes) };
        tonic_health::pb::health_client::HealthClient::new(broker.channel())
            .check(call)
            .await
            .err()
            .map(|it| it.code())
    };
    // The message's frame, the field's number and its length take eight bytes.
    assert_eq!((check(1016).await, check(1017).await), (Some(Code::NotFound), Some(Code::OutOfRange)));
    for _ in 2..256 {
        assert_eq!(check(0).await, None);
    }
    assert_eq!(check(0).await, Some(Code::ResourceExhausted));
}

#[tokio::test]
async fn headers_past_their_limit_are_refused() {
    let broker = Broker::plain("").await;
    for (bytes, served) in [(63 << 10, true), (256 << 10, false)] {
        let mut stream = TcpStream::connect(broker.address()).await.unwrap();
        let head = format!("GET /healthz HTTP/1.1\r\nConnection: close\r\nX: {}\r\n\r\n", "x".repeat(bytes));
        _ = stream.write_all(head.as_bytes()).await;
        assert_eq!(rest(stream).await.contains("200 OK"), served);
    }
}

#[tokio::test]
async fn a_signing_request_has_a_limit() {
    let broker = Secured::start("").await;
    let (mut access, key) =
        (AccessServiceClient::new(broker.as_operator().channel()), NewKey::generate().unwrap());
    let padded = |bytes: usize| pb::IssueCertificateRequest {
        name: "ann".into(),
        rights: Some(pb::Rights { role: pb::CallerRole::Viewer.into(), ..Default::default() }),
        signing_request: key.signing_request.clone() + &"\n".repeat(bytes - key.signing_request.len()),
        ..Default::default()
    };
    access.issue_certificate(padded(16 << 10)).await.unwrap();
    let refusal = access.issue_certificate(padded((16 << 10) + 1)).await.unwrap_err();
    assert!(refusal.message().contains("signing_request is over 16384 bytes"), "{refusal:?}");
}

#[tokio::test]
async fn a_caller_over_its_rate_holds_up_neither_others_nor_its_own_renewals() {
    const RATE: usize = 10;
    let broker = Secured::start(&format!("--rate-limit {RATE}")).await;
    let (operator, token) = (broker.as_operator(), broker.token("busy --role launcher").await);
    operator.report([node("n", 64)]).await;
    let busy = broker.with_token(&token);
    let id = busy.grant(leased(600_000)).await.id;

    let flood = futures_util::future::join_all((0..20 * RATE).map(|_| status(&busy))).await;
    let refusal = flood.into_iter().find(Result::is_err).expect("a refusal");
    assert_refused(refusal, Code::ResourceExhausted, pb::ErrorReason::RateLimited);
    assert_eq!(busy.renew(&id, None).await.status(), pb::RenewalStatus::Renewed);
    status(&operator).await.unwrap();
    assert_eq!(busy.health().await, (200, true));

    // The library waits its turn, and so does a stream.
    let client = Client::new(broker.brokers_with(Credentials::new().token(&token).unwrap()));
    futures_util::future::try_join_all((0..RATE).map(|_| client.status())).await.unwrap();
    let (mut pipeline, began) = (Pipeline::open(&operator).await, Instant::now());
    pipeline.grant_all(vec![cores(1); 3 * RATE]).await;
    assert!(began.elapsed() > Duration::from_secs(1));
}
