//! The two ways to carry calls: the pipelined stream, or a unary call each.

use std::time::Instant;

use allotment_api::pb::{self, operation::Call};
use allotment_api::raw_messages::Encoded;
use allotment_client::Channel;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use prost::Message;

use super::books::Books;
use crate::live::{Answer, EmptyBroker, LiveError, Pipeline, wire};

/// HTTP/2 servers commonly allow a hundred or two calls at once on a connection.
const CALLS_PER_CONNECTION: usize = 100;
/// Stays well inside the usual limit of 1,024 open files.
const MAX_CONNECTIONS: usize = 256;

const REQUEST: &str = "/allot.v1.LauncherService/RequestResources";
const RELEASE: &str = "/allot.v1.LauncherService/Release";

type UnaryCall = BoxFuture<'static, Result<(u64, Answer), LiveError>>;

pub enum Transport {
    Stream(Box<Pipeline>),
    Unary { channels: Vec<Channel>, sent: usize, calls: FuturesUnordered<UnaryCall> },
}

impl Transport {
    pub async fn stream(broker: &EmptyBroker) -> Result<Self, LiveError> {
        Ok(Self::Stream(Box::new(Pipeline::open(broker.channel.clone()).await?)))
    }

    pub fn unary(broker: &EmptyBroker, concurrency: usize) -> Self {
        let more = (1..concurrency.div_ceil(CALLS_PER_CONNECTION).min(MAX_CONNECTIONS))
            .map(|_| broker.another_channel());
        let channels = more.chain([broker.channel.clone()]).collect();
        Self::Unary { channels, sent: 0, calls: FuturesUnordered::new() }
    }

    /// Sends what `next` gives, until it gives nothing or `window` calls are in flight.
    pub fn top_up(
        &mut self,
        books: &mut Books,
        window: usize,
        mut next: impl FnMut(&mut Books) -> Option<pb::Operation>,
    ) {
        loop {
            let room = (window - books.in_flight).min(Pipeline::BATCH);
            let batch = (0..room).map_while(|_| next(books));
            let taken = match self {
                Self::Stream(pipeline) => pipeline.send(batch),
                Self::Unary { channels, sent, calls } => {
                    let before = *sent;
                    calls.extend(batch.map(|operation| {
                        *sent += 1;
                        call(channels[*sent % channels.len()].clone(), operation)
                    }));
                    *sent - before
                }
            };
            if taken < Pipeline::BATCH {
                return;
            }
        }
    }

    /// Waits for at least one answer, and records it. Cancelling it loses none.
    pub async fn receive(&mut self, books: &mut Books) -> Result<(), LiveError> {
        match self {
            Self::Stream(pipeline) => {
                let mut arrived = None;
                pipeline
                    .receive(|tag, answer| {
                        books.record(tag, answer, *arrived.get_or_insert_with(Instant::now))
                    })
                    .await
            }
            Self::Unary { calls, .. } => {
                let (tag, answer) = calls.next().await.ok_or(LiveError::Closed)??;
                books.record(tag, answer, Instant::now());
                Ok(())
            }
        }
    }

    /// Sends all that `next` gives, and waits for every answer.
    pub async fn exhaust(
        &mut self,
        books: &mut Books,
        window: usize,
        mut next: impl FnMut(&mut Books) -> Option<pb::Operation>,
    ) -> Result<(), LiveError> {
        loop {
            self.top_up(books, window, &mut next);
            if books.in_flight == 0 {
                return Ok(());
            }
            self.receive(books).await?;
        }
    }
}

/// A request is encoded first, since each layer of the call would copy its struct.
fn call(channel: Channel, pb::Operation { tag, call }: pb::Operation) -> UnaryCall {
    match call {
        Some(Call::Request(call)) => {
            let call = Encoded(call.encode_to_vec().into());
            async move { Ok((tag, Answer::to_request(wire::unary(channel, REQUEST, call).await?))) }.boxed()
        }
        Some(Call::Release(call)) => {
            async move { Ok((tag, Answer::to_release(wire::unary(channel, RELEASE, call).await?)?)) }.boxed()
        }
        _ => unreachable!("the books make only requests and releases"),
    }
}
