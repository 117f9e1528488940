//! Messages of tiny entries, which would take hundreds of times their size once decoded.

use allotment_api::raw_messages::{Codec, Encoded};
use allotment_tests::*;
use prost::{Message, encoding::bytes};
use tonic::{Code, Request, Status, client::Grpc};

/// Empty entries of the list that these field numbers lead to.
fn crowd(path: &[u32], entries: usize) -> Vec<u8> {
    let wrap = |inner: Vec<u8>, number: &u32| {
        let mut outer = Vec::new();
        bytes::encode(*number, &inner, &mut outer);
        outer
    };
    let (list, parents) = path.split_last().unwrap();
    parents.iter().rfold(wrap(Vec::new(), list).repeat(entries), wrap)
}

async fn first_answer(rpc: &Rpc, call: &str, message: Vec<u8>) -> Result<Encoded, Status> {
    let mut grpc = Grpc::new(rpc.channel());
    grpc.ready().await.unwrap();
    let request = Request::new(tokio_stream::once(Encoded(message.into())));
    let answers = grpc.streaming(request, format!("/allot.v1.{call}").parse().unwrap(), Codec::default());
    Ok(answers.await?.into_inner().message().await?.unwrap())
}

#[track_caller]
fn assert_too_many(field: &str, code: Code, message: &str) {
    assert_eq!(code, Code::InvalidArgument, "{message}");
    assert!(message.contains(field) && message.contains("over 64 MiB"), "{field}: {message}");
}

#[tokio::test]
async fn each_call_refuses_one_before_it_is_decoded() {
    let broker = Broker::start("").await;
    for (call, field, message) in [
        ("LauncherService/RequestResources", "parts", crowd(&[1, 17], 1_300_000)),
        ("LauncherService/Resize", "placements", crowd(&[3], 2_000_000)),
        ("LauncherService/PushSamples", "samples", crowd(&[3], 2_000_000)),
        ("AgentService/Heartbeat", "nodes[0].gpus", crowd(&[1, 9], 2_000_000)),
        ("AgentService/Profile", "parts", crowd(&[4, 2, 5], 2_000_000)),
    ] {
        let status = first_answer(&broker, call, message).await.unwrap_err();
        assert_too_many(field, status.code(), status.message());
    }
    assert_eq!(broker.status().await.seq, 0);
}

#[tokio::test]
async fn on_the_pipeline_it_fails_under_its_own_tag_and_the_next_operation_is_served() {
    let broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let mut operation = crowd(&[2, 1, 17], 1_300_000);
    operation.extend(pb::Operation { tag: 7, call: None }.encode_to_vec());
    let mut message = Vec::new();
    bytes::encode(1, &operation, &mut message);
    let operations = vec![pb::Operation { tag: 8, call: Some(request_call(cores(1))) }];
    message.extend(pb::PipelineRequest { operations }.encode_to_vec());

    let answer = first_answer(&broker, "LauncherService/Pipeline", message).await.unwrap();
    let [refused, granted] = pb::PipelineResponse::decode(answer.0).unwrap().outcomes.try_into().unwrap();
    let Some(pb::outcome::Result::Failure(failure)) = refused.result else { panic!("{refused:?}") };
    assert_too_many("parts", failure.code.into(), &failure.message);
    assert_eq!((refused.tag, granted.tag), (7, 8));
    granted.granted();
}
