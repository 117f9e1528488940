//! Plays the job runners of the demo's nodes. It starts no process, whoever has submitted the job.

use std::collections::HashMap;
use std::convert::Infallible;

use allotment_api::pb::{
    self, JobState, launcher_service_client::LauncherServiceClient,
    runner_service_client::RunnerServiceClient,
};
use allotment_client::Channel;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::programs::{Run, SIGKILL};
use super::{TICK, relay, ticks, unix_ms, work};

const SIGINT: i32 = 2;
const SIGTERM: i32 = 15;

struct Attempt {
    run: Run,
    node: String,
    allocation: pb::Allocation,
    walltime_end_ms: Option<i64>,
}

/// By the id of their allocation.
#[derive(Default)]
struct Attempts(HashMap<String, Attempt>);

pub(super) async fn run(channel: Channel, nodes: Vec<String>) -> Infallible {
    loop {
        // A new stream is told to start every attempt again, and each goes on from the time of its grant.
        _ = serve(&channel, nodes.clone()).await;
        tokio::time::sleep(TICK).await;
    }
}

async fn serve(channel: &Channel, nodes: Vec<String>) -> Result<(), Status> {
    let (requests, outgoing) = mpsc::unbounded_channel();
    // If the stream is gone, its responses say so.
    let send = |request| _ = requests.send(pb::RunJobsRequest { clock_ms: unix_ms(), ..request });
    send(pb::RunJobsRequest { nodes, ..Default::default() });
    let mut broker = RunnerServiceClient::new(channel.clone());
    let mut responses = broker.run_jobs(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    let (mut attempts, mut ticks, mut rng) = (Attempts::default(), ticks(), ChaCha8Rng::seed_from_u64(2));
    let launcher = LauncherServiceClient::new(channel.clone());
    loop {
        tokio::select! {
            response = responses.message() => {
                let Some(pb::RunJobsResponse { orders, dials, .. }) = response? else { return Ok(()) };
                let vacated = Vec::from_iter(orders.into_iter().filter_map(|order| attempts.obey(order)));
                if !vacated.is_empty() {
                    send(pb::RunJobsRequest { vacated, ..Default::default() });
                }
                for dial in dials {
                    tokio::spawn(relay::answer(channel.clone(), dial));
                }
            }
            _ = ticks.tick() => {
                send(pb::RunJobsRequest { vacated: attempts.end_due(), renew: true, ..Default::default() });
                let usage = attempts.0.values().map(|it| (&it.allocation, it.run.effort));
                work::send_samples(&launcher, usage, &mut rng).await;
            }
        }
    }
}

impl Attempts {
    /// With the report, if the order leaves no work on its node.
    fn obey(&mut self, order: pb::Order) -> Option<pb::NodeAllocation> {
        let pb::Order { node, allocation_id, deadlines, allocation, assignment, work, signal, .. } = order;
        let deadlines @ pb::order::Deadlines { walltime_end_ms, .. } = deadlines?;
        let is_no_jobs = allocation.is_some() && assignment.is_none();
        if let Some((allocation, it)) = allocation.zip(assignment).filter(|_| !work.is_empty()) {
            let run = Run::new(&it.name, it.job, it.index, it.attempt);
            self.0.insert(
                allocation_id.clone(),
                Attempt { run, node: node.clone(), allocation, walltime_end_ms },
            );
        }
        // A gang's other nodes, and an interactive job's, have no command.
        let attempt = self.0.get_mut(&allocation_id).filter(|it| it.node == node);
        let is_stopped = deadlines.stop() != pb::Stop::Unspecified;
        let ending = match attempt {
            Some(_) if is_stopped => killed(JobState::Cancelled, SIGTERM),
            Some(_) if [SIGINT, SIGKILL, SIGTERM].contains(&signal) => killed(JobState::Failed, signal),
            Some(attempt) => {
                attempt.walltime_end_ms = walltime_end_ms;
                return None;
            }
            None => {
                return (is_stopped || is_no_jobs).then_some(pb::NodeAllocation {
                    node,
                    allocation_id,
                    ending: None,
                });
            }
        };
        Some(self.0.remove(&allocation_id)?.report(ending))
    }

    fn end_due(&mut self) -> Vec<pb::NodeAllocation> {
        let now = unix_ms();
        let is_done = |it: &Attempt| it.allocation.granted_unix_ms + it.run.takes_ms <= now;
        let due = self.0.extract_if(|_, it| is_done(it) || it.walltime_end_ms.is_some_and(|end| end <= now));
        let report = |(_, it): (String, Attempt)| {
            it.report(if is_done(&it) { it.run.ending() } else { killed(JobState::TimedOut, SIGTERM) })
        };
        due.map(report).collect()
    }
}

fn killed(state: JobState, signal: i32) -> pb::Ending {
    pb::Ending { state: state.into(), signal: Some(signal), ..Default::default() }
}

impl Attempt {
    fn report(&self, ending: pb::Ending) -> pb::NodeAllocation {
        let Self { run, node, allocation, .. } = self;
        let (granted, took_ms) =
            (&allocation.placements[0], (unix_ms() - allocation.granted_unix_ms).clamp(1, run.takes_ms));
        let filled = if ending.state() == JobState::OutOfMemory { 1.0 } else { run.effort };
        let ending = pb::Ending {
            took_ms,
            cpu_time_ms: ((took_ms * granted.cpu_millis / 1000) as f64 * run.effort) as i64,
            peak_memory_bytes: (granted.memory_bytes as f64 * filled) as i64,
            ..ending
        };
        pb::NodeAllocation { node: node.clone(), allocation_id: allocation.id.clone(), ending: Some(ending) }
    }
}
