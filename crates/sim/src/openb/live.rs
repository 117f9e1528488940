//! Replays one seed through a live broker.

use allotment_api::pb::{self, operation::Call};

use super::{Arrivals, Outcome};
use crate::live::{Answer, EmptyBroker, Heartbeats, LiveError, Pipeline};

/// Enough batches in flight that the broker decides one while another syncs.
const WINDOW: usize = 4 * Pipeline::BATCH;

/// Registers the nodes and offers the pods, calling `progress` for each answer. The nodes and the
/// grants stay with the broker.
pub async fn replay_live(
    broker: EmptyBroker,
    arrivals: &Arrivals<'_>,
    progress: impl Fn(),
) -> Result<Outcome, LiveError> {
    let heartbeats = Heartbeats::start(broker.another_channel(), &arrivals.trace.nodes).await?;
    let mut pipeline = Pipeline::open(broker.channel).await?;
    let mut batches = arrivals.pods.chunks(Pipeline::BATCH);
    let (mut outcome, mut in_flight) = (Outcome::before(arrivals), 0);
    loop {
        while in_flight < WINDOW
            && let Some(batch) = batches.next()
        {
            in_flight += pipeline.send(batch.iter().map(|pod| operation(pod.message.clone())));
        }
        if in_flight == 0 {
            return heartbeats.stop().await.map(|()| outcome);
        }
        let record = |_, answer| {
            if let Answer::Granted(allocation) = answer {
                let gpus = allocation.placements.iter().flat_map(|placement| &placement.gpus);
                outcome.place(gpus.map(|gpu| gpu.millis as u64).sum());
            }
            in_flight -= 1;
            progress();
        };
        pipeline.receive(record).await?;
    }
}

fn operation(request: pb::ResourceRequest) -> pb::Operation {
    let call = pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
    pb::Operation { call: Some(Call::Request(call)), ..Default::default() }
}
