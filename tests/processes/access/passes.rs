//! The passes by which a user enters an allocation's cgroup, and the stream on which an agent follows that.

use allotment_api::pb::agent_service_client::AgentServiceClient;
use allotment_api::pb::launcher_service_client::LauncherServiceClient;
use allotment_tests::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Streaming};

type Stream = (mpsc::UnboundedSender<pb::ConfineRequest>, Streaming<pb::ConfineResponse>);

/// As an agent whose cgroup has processes.
async fn confine(broker: &Broker, id: &str, pass: pb::Pass) -> Result<Stream, Code> {
    let (requests, outgoing) = mpsc::unbounded_channel();
    let first = pb::ConfineRequest {
        node: "a".into(),
        allocation_id: id.into(),
        pass: Some(pass),
        occupied: true,
        ..Default::default()
    };
    requests.send(first).unwrap();
    let call =
        AgentServiceClient::new(broker.channel()).confine(UnboundedReceiverStream::new(outgoing)).await;
    let mut responses = call.map_err(|status| status.code())?.into_inner();
    responses.message().await.map_err(|status| status.code())?;
    requests.send(pb::ConfineRequest { occupied: true, answers: true, ..Default::default() }).unwrap();
    Ok((requests, responses))
}

async fn pass(broker: &Broker, id: &str, node: &str) -> pb::Pass {
    let call = pb::GetPassRequest { id: id.into(), node: node.into(), uid: 1000 };
    LauncherServiceClient::new(broker.channel()).get_pass(call).await.unwrap().into_inner().pass.unwrap()
}

#[tokio::test]
async fn a_pass_is_for_one_user_allocation_and_node_and_a_release_waits_for_the_cgroup() {
    let broker = Broker::start("").await;
    let _agent = broker.report([node("a", 4)]).await;
    let (id, other) = (broker.grant(cores(1)).await.id, broker.grant(cores(1)).await.id);
    let good = pass(&broker, &id, "a").await;
    for bad in [
        pb::Pass { uid: 1001, ..good.clone() },
        pass(&broker, &other, "a").await,
        pass(&broker, &id, "b").await,
        pb::Pass::default(),
    ] {
        assert_eq!(confine(&broker, &id, bad).await.err(), Some(Code::PermissionDenied));
    }
    let (requests, mut responses) = confine(&broker, &id, good).await.unwrap();
    assert!(broker.release(&id).await.unwrap().stopping);
    assert!(responses.message().await.unwrap().unwrap().released);
    assert_eq!(broker.audit().await.allocations.len(), 2);
    requests.send(pb::ConfineRequest { answers: true, ..Default::default() }).unwrap();
    broker.comes_to(1, 0).await;
}
