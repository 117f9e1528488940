//! A broker that asks for no credentials, and the pages of other sites.

use allotment_tests::*;

#[tokio::test]
async fn a_foreign_page_gets_nothing_from_any_path() {
    let broker = Broker::plain("--allowed-hosts proxy.example").await;
    let (web, ours) = (web_client(None), format!("http://{}", broker.address()));
    let status = async |path: &str, headers: &[(&str, &str)]| {
        let request = if path.contains(".v1") {
            web.post(format!("{ours}{path}"))
        } else {
            web.get(format!("{ours}{path}"))
        };
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.send().await.unwrap().status().as_u16()
    };
    let rebound = broker.address().replace("127.0.0.1", "foreign.example");
    for path in allotment_broker::paths() {
        for headers in [
            &[("host", &*rebound)][..],
            &[("host", &rebound), ("origin", &format!("http://{rebound}"))],
            &[("host", "localhost.foreign.example")],
            &[("origin", "http://foreign.example")],
            &[("origin", "http://127.0.0.1:1")],
            &[("origin", "null")],
            &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "script")],
            &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "iframe")],
        ] {
            assert_eq!(status(path, headers).await, 403, "{path} with {headers:?}");
        }
    }
    for headers in [
        &[("origin", &*ours)][..],
        &[("host", "LOCALHOST:1"), ("origin", "http://localhost:1")],
        &[("host", "[::1]:1")],
        &[("host", "proxy.example")],
        &[("origin", "https://proxy.example")],
        &[("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")],
    ] {
        assert_eq!(status("/healthz", headers).await, 200, "{headers:?}");
    }
}

#[tokio::test]
async fn a_foreign_page_cannot_make_a_grpc_call() {
    let broker = Broker::plain("").await;
    let mut call = tonic::Request::new(pb::SetPoolRequest { name: "p".into(), capacity: 1 });
    call.metadata_mut().insert("origin", "http://foreign.example".parse().unwrap());
    super::assert_denied(broker.operator().set_pool(call).await);
    assert_eq!(broker.status().await.seq, 0);
}
