//! A watch, as lines of JSON.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::json::{EventJson, Json};
use allotment_api::raw_messages::operator_service_server::OperatorService;
use allotment_api::{pb, raw_messages::Encoded};
use axum::body::Body;
use axum::extract::Query;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::{Answer, Broker, Refusal, Who, call, unix_ms};
use crate::services::Services;

/// The longest silence, by which the page tells a quiet cluster from a broker that hangs.
const BEAT: Duration = Duration::from_secs(2);
/// A browser applies this many in a few hundredths of a second. Past it, a snapshot now and then costs both
/// sides less.
const MAX_EVENTS_A_SECOND: usize = 2000;
/// In events: ten seconds of the fastest stream that is followed.
const MAX_BEHIND: u64 = 10 * MAX_EVENTS_A_SECOND as u64;

/// Without `from_seq`, it starts with a snapshot.
#[derive(Deserialize, Default)]
#[serde(default)]
pub(super) struct Start {
    from_seq: u64,
    ledger_id: String,
    no_follow: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line<'a> {
    Update {
        ledger_id: &'a str,
        next_seq: u64,
        unix_ms: i64,
        snapshot: Json<'a, Option<pb::SnapshotPart>>,
        events: Vec<EventJson<'a>>,
    },
    Beat {
        unix_ms: i64,
        healthy: bool,
    },
    /// These two end the stream.
    Flood,
    Error {
        status: u16,
        message: &'a str,
    },
}

impl Line<'_> {
    fn encode(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("every key is a text");
        line.push(b'\n');
        line
    }
}

struct Follower {
    services: Arc<Services>,
    /// It ends by itself when the caller is dismissed or the broker stops.
    watch: <Services as OperatorService>::WatchStream,
    /// The second of the last event, and how many events it has had.
    latest_second: (i64, usize),
}

impl Follower {
    /// The next line, and itself unless that is the last.
    async fn next(mut self) -> Option<(Vec<u8>, Option<Self>)> {
        let Ok(response) = timeout(BEAT, self.watch.next()).await else {
            let beat = Line::Beat { unix_ms: unix_ms(), healthy: self.services.engine.leads() };
            return Some((beat.encode(), Some(self)));
        };
        let mut response = match response?.and_then(decoded).map_err(Refusal) {
            Ok(response) => response,
            Err(refusal) => {
                let error = Line::Error { status: refusal.status().as_u16(), message: refusal.0.message() };
                return Some((error.encode(), None));
            }
        };
        if self.is_flooded(&response) {
            return Some((Line::Flood.encode(), None));
        }
        if let Some(part) = &mut response.snapshot {
            // The page asks for the head of the queue, and has no use for all of it.
            (part.waiting, part.quotas) = Default::default();
        }
        let pb::WatchResponse { ledger_id, next_seq, snapshot, events } = &response;
        let events = events.iter().map(|event| EventJson::new(event, ledger_id)).collect();
        let update = Line::Update {
            ledger_id,
            next_seq: *next_seq,
            unix_ms: unix_ms(),
            snapshot: Json(snapshot),
            events,
        };
        Some((update.encode(), Some(self)))
    }

    /// Also if a slow reader has fallen far behind, which would otherwise show the past as the present.
    fn is_flooded(&mut self, response: &pb::WatchResponse) -> bool {
        // By the events' own times, since those that gathered during a snapshot arrive all at once.
        let is_too_fast = response.events.iter().any(|event| {
            let (second, (last, count)) = (event.unix_ms / 1000, self.latest_second);
            self.latest_second = (second, if second == last { count + 1 } else { 1 });
            self.latest_second.1 > MAX_EVENTS_A_SECOND
        });
        let behind = self.services.engine.feed.head().last_seq.saturating_sub(response.next_seq);
        is_too_fast || (!response.events.is_empty() && behind > MAX_BEHIND)
    }
}

fn decoded(Encoded(response): Encoded) -> Result<pb::WatchResponse, Status> {
    Message::decode(response).map_err(|error| Status::internal(error.to_string()))
}

pub(super) async fn follow(services: Broker, caller: Who, Query(start): Query<Start>) -> Answer {
    let Start { from_seq, ledger_id, no_follow } = start;
    let request =
        pb::WatchRequest { from_seq, snapshot: from_seq == 0, ledger_id, no_follow, ..Default::default() };
    let watch = services.watch(call(caller, request)).await?.into_inner();
    let follower = Follower { services: services.0, watch, latest_second: (0, 0) };
    let lines = stream::unfold(Some(follower), |follower| async {
        let follower = follower?;
        // A snapshot's JSON takes long.
        AbortOnDropHandle::new(follower.services.threads.readers.clone().spawn(follower.next())).await.ok()?
    });
    // The second header keeps nginx from holding lines back.
    let headers = [(CONTENT_TYPE.as_str(), "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(lines.map(Ok::<_, Infallible>))).into_response())
}
