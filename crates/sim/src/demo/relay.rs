//! Answers the broker's dials to the demo's nodes: it makes up a log, and refuses a step.

use allotment_api::pb::{
    self, job_service_client::JobServiceClient, runner_service_client::RunnerServiceClient,
};
use allotment_client::Channel;
use tokio::sync::mpsc::{self, Sender};
use tokio_stream::wrappers::ReceiverStream;

use super::programs::Run;
use super::{TICK, unix_ms};

const NO_STEPS: &str =
    "this is a demo, whose nodes are simulated and run no commands; use `allot up` for a real node";
/// The most that a frame may carry.
const FRAME_BYTES: usize = 32 << 10;

pub(super) async fn answer(channel: Channel, dial: pb::Dial) {
    let (requests, outgoing) = mpsc::channel(1);
    let refusal = if dial.step.is_some() { NO_STEPS } else { "" }.to_owned();
    _ = requests.send(pb::RelayRequest { ticket: dial.ticket, refusal, ..Default::default() }).await;
    let call = RunnerServiceClient::new(channel.clone()).relay(ReceiverStream::new(outgoing)).await;
    let Ok(mut frames) = call.map(tonic::Response::into_inner) else { return };
    let send = async {
        if dial.step.is_none() {
            send_log(channel, &dial, &requests).await;
            _ = requests.send(pb::RelayRequest { done: true, ..Default::default() }).await;
        }
        std::future::pending().await
    };
    // The broker ends the stream once it has passed all on, or when the reader has left.
    tokio::select! { () = send => {}, _ = frames.message() => {} }
}

async fn send_log(channel: Channel, dial: &pb::Dial, requests: &Sender<pb::RelayRequest>) -> Option<()> {
    // Its name is `JOB_INDEX.ATTEMPT-TIME`.
    let mut numbers = dial.log.split(['_', '.', '-']).map_while(|it| it.parse().ok());
    let (id, index, number) = (numbers.next()?, numbers.next()?, numbers.next()?);
    let (mut jobs, mut offset) = (JobServiceClient::new(channel), dial.offset as usize);
    let mut last_bytes = Some(dial.last_bytes as usize).filter(|&it| it > 0);
    loop {
        let call = pb::GetJobRequest { id, index: Some(index), ..Default::default() };
        let found = jobs.get_job(call).await.ok()?.into_inner();
        let attempt = found.tasks.first()?.history.iter().find(|it| it.number == number)?;
        let log = Run::new(&found.job?.name, id, index, number)
            .log(unix_ms() - attempt.started_unix_ms, attempt.ending.as_ref());
        offset = offset.max(last_bytes.take().map_or(0, |last| log.len().saturating_sub(last)));
        for data in log.as_bytes().get(offset..).unwrap_or_default().chunks(FRAME_BYTES) {
            let frame = pb::Frame { number: offset as u64, data: data.to_vec(), ..Default::default() };
            requests.send(pb::RelayRequest { frame: Some(frame), ..Default::default() }).await.ok()?;
            offset += data.len();
        }
        if attempt.ending.is_some() || dial.follow_allocation_id.is_empty() {
            return Some(());
        }
        tokio::time::sleep(TICK).await;
    }
}
