//! The three gRPC services. Each checks a call, hands it to the engine and converts the result.

mod agent;
mod launcher;
mod operation;
mod operator;
mod pages;
mod pipeline;
mod profile;
mod samples;
mod watch;

use std::sync::Arc;

use allotment_api::{Failure, check};
use allotment_ledger::AllocationId;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use crate::engine::{Engine, Unavailable};
use crate::profiling::Profiling;

/// By weight, which is more than the encoded size. With one more item, a message is under gRPC's 4 MiB.
const MESSAGE_WEIGHT: usize = 1 << 20;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = ReceiverStream<Result<T, Status>>;

pub(crate) struct Services {
    engine: Arc<Engine>,
    profiling: Arc<Profiling>,
    stopping: CancellationToken,
    watchers: Arc<Semaphore>,
    decider: Handle,
}

/// The sending end of a response stream.
struct Outlet<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Outlet<T> {
    /// Waits while the caller is not reading.
    async fn send(&self, message: T) -> Result<(), Status> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}

impl Services {
    pub fn new(
        engine: Arc<Engine>,
        profiling: Arc<Profiling>,
        decider: Handle,
        stopping: CancellationToken,
    ) -> Self {
        Self { engine, profiling, decider, stopping, watchers: Arc::new(Semaphore::new(watch::MAX_WATCHERS)) }
    }

    /// Runs `work` until it ends, its caller goes or the broker stops. Its error ends the stream.
    fn stream<T, F>(&self, work: impl FnOnce(Outlet<T>) -> F) -> Reply<Replies<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        // One message is being sent while the next is made.
        let (sender, receiver) = mpsc::channel(1);
        let (work, stopping) = (work(Outlet(sender.clone())), self.stopping.clone());
        tokio::spawn(async move {
            let ended = tokio::select! {
                ended = work => ended,
                () = sender.closed() => Ok(()),
                () = stopping.cancelled() => Err(Unavailable::Stopping.into()),
            };
            if let Err(status) = ended {
                let _ = sender.send(Err(status)).await;
            }
        });
        Ok(Response::new(receiver.into()))
    }
}

fn allocation_id(field: &str, text: &str) -> Result<AllocationId, Failure> {
    text.parse()
        .map_err(|unknown| check::name(field, text).map_or_else(Failure::from, |_| Failure::from(unknown)))
}

fn ledger_id(engine: &Engine) -> String {
    format!("{:016x}", engine.ledger_id)
}
