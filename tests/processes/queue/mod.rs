//! Waiting, quotas and accounts. Those of `allot run` are in `run::waiting`.

mod client;
mod commands;
mod places;
mod tenants;
mod usage;

use allotment_client::Client;
use allotment_tests::*;

/// For requests that nobody attends.
const PATIENT: &str = "--wait-grace 1h";

/// One node of two CPUs, and the id of the allocation that holds both.
async fn full(flags: &str) -> (Broker, String) {
    let broker = Broker::start(flags).await;
    broker.report([node("a", 2)]).await;
    let id = broker.grant(cores(2)).await.id;
    (broker, id)
}

fn connect(broker: &Broker) -> Client {
    Client::new(broker.brokers())
}

/// An `allot request` that has joined the queue, and its id there.
async fn start_waiting(broker: &Broker, flags: &str) -> (Process, String) {
    let mut request = broker.spawn(&format!("request {flags}"));
    let line = request.says("waiting as ").await;
    (request, line.split(' ').nth(3).unwrap().trim_end_matches(':').to_owned())
}
