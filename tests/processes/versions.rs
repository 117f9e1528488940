//! Agents, clients and brokers of different releases.

use allotment_api::raw_messages::HeartbeatRequest;
use allotment_tests::*;
use prost::{Message, encoding::string};
use tonic::{Request, client::Grpc};

/// A report, with a field that this release does not know.
fn from_the_future(report: &pb::NodeCapacity) -> Vec<u8> {
    let mut bytes = report.encode_to_vec();
    string::encode(9999, &"of a later release".to_owned(), &mut bytes);
    bytes
}

#[tokio::test]
async fn a_later_agents_unknown_fields_are_passed_over_and_its_node_is_granted() {
    let broker = Broker::start("").await;
    let nodes = vec![from_the_future(&node("a", 4)).into()];
    let beat = HeartbeatRequest { nodes, version: "99.0.0".into(), ..Default::default() };

    let mut grpc = Grpc::new(broker.channel());
    grpc.ready().await.unwrap();
    let path = "/allot.v1.AgentService/Heartbeat".parse().unwrap();
    let codec = allotment_api::raw_messages::Codec::<_, pb::HeartbeatResponse>::default();
    let answers = grpc.streaming(Request::new(tokio_stream::once(beat)), path, codec).await.unwrap();
    let answer = answers.into_inner().message().await.unwrap().unwrap();

    assert_eq!((answer.refusals, answer.version), (vec![], broker.status().await.version));
    assert_eq!(broker.grant(cores(4)).await.placements[0].node, "a");
}

#[tokio::test]
async fn a_call_that_an_earlier_broker_lacks_says_to_upgrade_it() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let command = format!("jobs --broker {}", listener.local_addr().unwrap());
    let routes = axum::Router::new().fallback(async || (axum::http::StatusCode::NOT_FOUND, "not found\n"));
    let incoming = tonic::transport::server::TcpIncoming::from(listener);
    let routes = tonic::service::Routes::from(routes);
    tokio::spawn(tonic::transport::Server::builder().add_routes(routes).serve_with_incoming(incoming));
    Sandbox::default().run(&command).await.exits(1).complains(&["does not know this call", "upgrade it"]);
}
