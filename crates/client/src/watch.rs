//! Watching the ledger: a stream of events that resumes by itself, with no gap and no repeat.

use std::{collections::VecDeque, time::Duration};

use allotment_proto::pb::{self, operator_service_client::OperatorServiceClient as Stub};
use tonic::{Status, Streaming};

use crate::{
    Client, Error, Filter,
    message::setters,
    retry::{Miss, reopen_pause},
};

/// Where a watch starts and what it sends. By default: every event from now on.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Watch(pb::WatchRequest);

impl Watch {
    /// Every event from now on.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Starts with this event. Events are numbered from 1.
        pub fn from_seq(seq: u64) => from_seq;
        /// Starts with the present state, in place of a starting event.
        pub fn snapshot(snapshot: bool) => snapshot;
    }

    /// Goes on where an earlier [`Watcher`] was, and only on the same ledger.
    pub fn resume(mut self, position: Position) -> Self {
        (self.0.ledger_id, self.0.from_seq) = (position.ledger_id, position.next_seq);
        self
    }

    /// With `false`, ends after the events that there are now.
    pub fn follow(mut self, follow: bool) -> Self {
        self.0.no_follow = !follow;
        self
    }

    /// Only what passes this filter.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.0.filter = Some(filter.0);
        self
    }

    /// Adds a type of event to send. With none, all are sent.
    pub fn event_type(mut self, event_type: pb::EventType) -> Self {
        self.0.push_types(event_type);
        self
    }
}

/// A place in a ledger's events.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// The ledger.
    pub ledger_id: String,
    /// The first event that has not been seen.
    pub next_seq: u64,
}

impl Position {
    /// Rebuilds a position that was stored.
    pub fn new(ledger_id: impl Into<String>, next_seq: u64) -> Self {
        Self { ledger_id: ledger_id.into(), next_seq }
    }
}

/// What a watch yields.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "the larger variant is the usual one")]
pub enum Update {
    /// The state at one moment. It comes once, first and whole, if it was asked for.
    Snapshot(Snapshot),
    /// One change.
    Event(pb::Event),
}

/// The state at one moment, as far as it passes the filter.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The last event that it includes.
    pub seq: u64,
    /// The registered nodes.
    pub nodes: Vec<pb::Node>,
    /// The pools.
    pub pools: Vec<pb::Pool>,
    /// The live allocations.
    pub allocations: Vec<pb::Allocation>,
    /// The waiting requests, by arrival.
    pub waiting: Vec<pb::WaitingRequest>,
    /// The tenants that have a quota, each with its name and that quota alone.
    pub quotas: Vec<pb::Tenant>,
    /// The bookings and scheduled drains, by name.
    pub bookings: Vec<pb::Booking>,
}

/// An open watch.
#[derive(Debug)]
pub struct Watcher {
    client: Client,
    cursor: Cursor,
    /// Unset between a break and the next connection.
    responses: Option<Streaming<pb::WatchResponse>>,
    ended: bool,
}

impl Client {
    /// Opens a watch. One that starts from now sees every change that is made after this returns.
    ///
    /// ```no_run
    /// use allotment_client::{Client, Update, Watch};
    ///
    /// # async fn example(client: Client) -> Result<(), allotment_client::Error> {
    /// let mut watcher = client.watch(Watch::new().from_seq(1)).await?;
    /// while let Some(update) = watcher.next().await? {
    ///     if let Update::Event(event) = update {
    ///         println!("{} {:?}", event.seq, event.r#type());
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn watch(&self, watch: Watch) -> Result<Watcher, Error> {
        let cursor = Cursor { request: watch.0, ..Cursor::default() };
        let mut watcher = Watcher { client: self.clone(), cursor, responses: None, ended: false };
        watcher.open().await?;
        Ok(watcher)
    }
}

impl Watcher {
    /// The next update, or `None` at the end of a watch that does not follow. It is cancel safe.
    ///
    /// It waits out broken connections and restarts. Where it cannot go on exactly, it fails with
    /// [`Error::SeqGone`], [`Error::SeqInFuture`] or [`Error::OtherLedger`].
    pub async fn next(&mut self) -> Result<Option<Update>, Error> {
        loop {
            if let Some(update) = self.cursor.ready.pop_front() {
                return Ok(Some(update));
            }
            if self.ended {
                return Ok(None);
            }
            let Some(responses) = &mut self.responses else {
                tokio::time::sleep(reopen_pause()).await;
                self.open().await?;
                tracing::info!("the watch is resumed");
                continue;
            };
            match responses.message().await {
                Ok(Some(response)) => self.cursor.accept(response),
                Ok(None) if self.cursor.request.no_follow && !self.cursor.request.snapshot => {
                    self.ended = true
                }
                Ok(None) => self.broke(&Status::unavailable("the broker ended the stream"))?,
                Err(status) => self.broke(&status)?,
            }
        }
    }

    /// Where to [`resume`](Watch::resume) after the updates that were yielded so far. `None` while
    /// the snapshot is still to come.
    pub fn position(&self) -> Option<Position> {
        self.cursor.position()
    }

    async fn open(&mut self) -> Result<(), Error> {
        let request = &self.cursor.request;
        let limit = if request.no_follow { self.client.timeout() } else { Duration::MAX };
        let attempt = |channel| {
            let request = request.clone();
            async move {
                let mut responses = Stub::new(channel).watch(request).await?.into_inner();
                let first = responses.message().await?;
                Ok((first.ok_or_else(|| Status::unavailable("the broker ended the stream"))?, responses))
            }
        };
        let (first, responses) = self.client.retry(limit, attempt).await?;
        self.responses = Some(responses);
        self.cursor.partial = Snapshot::default();
        self.cursor.accept(first);
        Ok(())
    }

    fn broke(&mut self, status: &Status) -> Result<(), Error> {
        self.responses = None;
        let miss = Miss::of(status).ok_or_else(|| Error::from_status(status))?;
        tracing::warn!("the watch is interrupted, and resumes when a broker answers: {}", miss.cause());
        Ok(())
    }
}

/// Turns responses into updates, and keeps the request that would get whatever comes after them.
#[derive(Debug, Default)]
struct Cursor {
    request: pb::WatchRequest,
    /// A snapshot is held back until it is whole, so that one that is cut short can start again.
    partial: Snapshot,
    ready: VecDeque<Update>,
}

impl Cursor {
    fn accept(&mut self, response: pb::WatchResponse) {
        if let Some(part) = response.snapshot {
            self.partial.seq = part.seq;
            self.partial.nodes.extend(part.nodes);
            self.partial.pools.extend(part.pools);
            self.partial.allocations.extend(part.allocations);
            self.partial.waiting.extend(part.waiting);
            self.partial.quotas.extend(part.quotas);
            self.partial.bookings.extend(part.bookings);
            if part.last {
                self.ready.push_back(Update::Snapshot(std::mem::take(&mut self.partial)));
            }
        }
        self.ready.extend(response.events.into_iter().map(Update::Event));
        if response.next_seq != 0 {
            self.request.snapshot = false;
            self.request.from_seq = response.next_seq;
            self.request.ledger_id = response.ledger_id;
        }
    }

    fn position(&self) -> Option<Position> {
        let next_seq = match self.ready.front() {
            Some(Update::Event(event)) => event.seq,
            None if !self.request.snapshot => self.request.from_seq,
            _ => return None,
        };
        Some(Position::new(&self.request.ledger_id, next_seq))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::message;

    fn response(next_seq: u64, seqs: &[u64]) -> pb::WatchResponse {
        let events = seqs.iter().map(|&seq| message!(Event { seq })).collect();
        message!(WatchResponse { ledger_id: "ledger".to_owned(), next_seq, events })
    }

    fn snapshot_part(next_seq: u64) -> pb::WatchResponse {
        let part = message!(SnapshotPart { seq: 7, last: next_seq != 0, nodes: vec![pb::Node::default()] });
        message!(WatchResponse { snapshot: Some(part), ..response(next_seq, &[]) })
    }

    #[test]
    fn the_position_follows_what_was_yielded_and_skips_what_was_filtered() {
        let mut cursor = Cursor::default();
        cursor.accept(response(10, &[3, 5]));
        for next_seq in [3, 5, 10] {
            assert_eq!(cursor.position(), Some(Position::new("ledger", next_seq)));
            cursor.ready.pop_front();
        }
        assert_eq!(cursor.request, Watch::new().resume(Position::new("ledger", 10)).0);
    }

    #[test]
    fn a_snapshot_is_asked_for_until_it_is_whole() {
        let request = Watch::new().snapshot(true).0;
        let mut cursor = Cursor { request: request.clone(), ..Cursor::default() };
        cursor.accept(snapshot_part(0));
        assert_eq!((&cursor.request, cursor.ready.len(), cursor.position()), (&request, 0, None));

        cursor.accept(snapshot_part(8));
        assert_eq!(cursor.position(), None);
        let Some(Update::Snapshot(snapshot)) = cursor.ready.pop_front() else { panic!("no snapshot") };
        assert_eq!((snapshot.seq, snapshot.nodes.len()), (7, 2));
        assert_eq!(cursor.request, Watch::new().resume(Position::new("ledger", 8)).0);
    }
}
