//! One transaction for each grant and each release. The caller names the node, and no two callers share one.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use allotment_journal::etcd::store::{Condition, Operation, Outcome, Transaction};
use allotment_journal::etcd::wire::{TXN, TxnRequest, TxnResponse};
use anyhow::ensure;
use futures_util::future::try_join_all;
use serde_json::Value;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use crate::peer::PeerAnswers;

const IN_FLIGHT: [usize; 2] = [256, 1024];

/// The member and the number in flight that give the most. etcd's own leader is usually the quickest.
pub async fn best_setting(urls: &[String], duration: Duration) -> anyhow::Result<(&str, usize)> {
    let mut best = (0.0, "", 0);
    for (url, in_flight) in urls.iter().flat_map(|url| IN_FLIGHT.map(|count| (url, count))) {
        let rate = measure(url, in_flight, duration).await?["cycles_per_second"].as_f64().unwrap_or_default();
        if rate >= best.0 {
            best = (rate, url, in_flight);
        }
    }
    Ok((best.1, best.2))
}

pub async fn measure(url: &str, in_flight: usize, duration: Duration) -> anyhow::Result<Value> {
    let channel = Endpoint::from_shared(url.to_owned())?.tcp_nodelay(true).connect().await?;
    let tally = RefCell::new(PeerAnswers::start(duration));
    try_join_all((0..in_flight).map(|number| cycle(channel.clone(), number, &tally))).await?;
    Ok(tally.borrow().figures())
}

async fn cycle(channel: Channel, number: usize, tally: &RefCell<PeerAnswers>) -> anyhow::Result<()> {
    let key = format!("/plain/{number}");
    let mut grpc = Grpc::new(channel);
    let mut change = async |condition, operation| {
        let transaction =
            Transaction { conditions: vec![condition], then: vec![operation], otherwise: Vec::new() };
        grpc.ready().await?;
        let request = tonic::Request::new(TxnRequest::from(&transaction));
        let response = grpc.unary::<_, TxnResponse, _>(request, TXN.parse()?, ProstCodec::default()).await?;
        let Outcome { succeeded, revision, .. } = response.into_inner().into();
        ensure!(succeeded, "a transaction's condition failed");
        Ok(revision)
    };
    while tally.borrow().has_time() {
        let (sent, grant) =
            (Instant::now(), Operation::Put { key: key.clone(), value: b"2000 4096".into(), lease: 0 });
        let revision = change(Condition::ChangedAt(key.clone(), 0), grant).await?;
        tally.borrow_mut().granted(1, sent);
        change(
            Condition::ChangedAt(key.clone(), revision),
            Operation::Delete(key.clone()..format!("{key}\0")),
        )
        .await?;
        tally.borrow_mut().released(1);
    }
    Ok(())
}
