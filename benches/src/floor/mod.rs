//! The floor: what gRPC and a sync cost when nothing is decided. It is driven as `allot bench` drives
//! the broker, with the same batches and the same calls to a connection.

mod messages;
pub mod server;

mod pb {
    tonic::include_proto!("floor");
}

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use allotment_client::{Brokers, Endpoint};
use allotment_resources::text::parse_duration;
use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{process::Command, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::peer::{self, PeerAnswers};
use pb::{Calls, floor_client::FloorClient};

/// Both are those of `allot bench`.
const BATCH: usize = 512;
const CALLS_PER_CONNECTION: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// Where to make the server's temporary directory
    #[arg(long)]
    data_dir: PathBuf,
    #[arg(long)]
    mode: Mode,
    /// The calls in flight
    #[arg(long)]
    concurrency: NonZeroUsize,
    #[arg(long, value_parser = parse_duration, default_value = "4s")]
    duration: Duration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Stream,
    Unary,
}

pub async fn run(args: Args) -> anyhow::Result<Value> {
    let directory = TempDir::with_prefix_in("floor-", &args.data_dir)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("floor-server").arg(directory.path().join("log"));
    let (mut server, address) = peer::start(&mut command, server::READY).await?;
    // This gives the connection the settings that the broker's clients have.
    let endpoint = address.parse::<Brokers>()?.endpoints().pop().context("the floor has no address")?;
    let figures = match args.mode {
        Mode::Stream => stream(&endpoint, args.concurrency.get(), args.duration).await?,
        Mode::Unary => unary(&endpoint, args.concurrency.get(), args.duration).await?,
    };
    server.kill().await?;
    Ok(figures)
}

/// Messages of grants and of releases take turns.
async fn stream(endpoint: &Endpoint, concurrency: usize, duration: Duration) -> anyhow::Result<Value> {
    let (grant, release) = (messages::grant().call, messages::release().call);
    let (calls, outgoing) = mpsc::unbounded_channel();
    let mut client = FloorClient::new(endpoint.connect().await?);
    let mut answers = client.pipeline(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
    let batch = concurrency.min(BATCH);
    let (mut in_flight, mut is_grant) = (VecDeque::new(), true);
    let mut tally = PeerAnswers::start(duration);
    loop {
        while in_flight.len() < concurrency / batch && tally.has_time() {
            in_flight.push_back((is_grant, Instant::now()));
            calls.send(Calls { calls: vec![if is_grant { &grant } else { &release }.clone(); batch] })?;
            is_grant = !is_grant;
        }
        let Some((was_grant, sent)) = in_flight.pop_front() else { return Ok(tally.figures()) };
        let answered = answers.message().await?.context("the floor closed the stream")?.answers.len();
        ensure!(answered == batch, "the floor answered {answered} of {batch} calls");
        if was_grant { tally.granted(batch, sent) } else { tally.released(batch) }
    }
}

/// Each of `concurrency` callers asks and releases in turn.
async fn unary(endpoint: &Endpoint, concurrency: usize, duration: Duration) -> anyhow::Result<Value> {
    let (grant, release) = (messages::grant().call, messages::release().call);
    let mut channels = Vec::new();
    for _ in 0..concurrency.div_ceil(CALLS_PER_CONNECTION) {
        channels.push(endpoint.connect().await?);
    }
    let call = |caller: usize, is_grant: bool| {
        let mut client = FloorClient::new(channels[caller % channels.len()].clone());
        let calls = Calls { calls: vec![if is_grant { &grant } else { &release }.clone()] };
        let sent = Instant::now();
        async move { client.append(calls).await.map(|_| (caller, is_grant, sent)) }
    };
    let mut tally = PeerAnswers::start(duration);
    let mut in_flight: FuturesUnordered<_> = (0..concurrency).map(|caller| call(caller, true)).collect();
    while let Some((caller, was_grant, sent)) = in_flight.next().await.transpose()? {
        if was_grant {
            tally.granted(1, sent)
        } else {
            tally.released(1)
        }
        if was_grant || tally.has_time() {
            in_flight.push(call(caller, !was_grant));
        }
    }
    Ok(tally.figures())
}
