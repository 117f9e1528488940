//! One watcher: its snapshot, then its cursor over the feed.

use std::sync::Arc;
use std::time::Duration;

use allotment_api::pb::ErrorReason;
use allotment_api::raw_messages::Encoded;
use allotment_api::{Failure, Fields, Filter, IntoProto, Invalid, check, field, pb};
use allotment_engine::{Engine, ReadError, Subject, Wakeup};
use allotment_journal::Head;
use allotment_ledger::{Event, Ledger, View};
use allotment_resources::Name;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tonic::{Code, Status};

use super::events::EventTypes;
use super::pages::{self, MAX_PAGE};
use super::{Outlet, ledger_id};
use crate::access::Caller;
use crate::status::unavailable;

/// A snapshot keeps an old state in memory, so its reader may not stall for ever.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(120);
/// How often a watcher whose filter passes nothing learns where it could resume.
const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// Between passes while events flood by that do not pass, so that what does goes out in few messages.
const REST: Duration = Duration::from_millis(50);
/// Events passed over, since the last rest, that count as a flood.
const FLOOD: u64 = 64;
/// By weight: under a millisecond's work, after which other watchers get the thread.
const EVENTS_WEIGHT: usize = 256 * 1024;

/// The largest takes 35 KiB.
const QUOTAS_PER_PART: usize = 100;

pub(super) struct Watcher {
    engine: Arc<Engine>,
    head: watch::Receiver<Head>,
    filter: Filter,
    types: EventTypes,
    /// For a filter that names nodes or allocations.
    wakeup: Option<Wakeup>,
    snapshot: Option<View>,
    /// The numbers of the snapshot's allocations on the filter's nodes, if those are few.
    among: Option<Vec<u64>>,
    /// The next event to look at.
    next: u64,
    /// The last event to look at, unless it follows.
    last: u64,
    beats: bool,
    without_queue: bool,
}

impl Watcher {
    pub async fn new(engine: Arc<Engine>, caller: &Caller, call: pb::WatchRequest) -> Result<Self, Status> {
        let (filter, types) = (caller.filter(call.filter.as_ref())?, EventTypes::new(&call.types)?);
        if call.snapshot && call.from_seq > 0 {
            return Err(
                Invalid::new("from_seq", "does not go with snapshot, which sets its own start").into()
            );
        }
        let (theirs, ours) = (check::optional_name("ledger_id", &call.ledger_id)?, ledger_id(&engine));
        if !theirs.is_empty() && theirs != ours {
            let message = format!("this is ledger {ours}, not {theirs:?}; start again from a snapshot");
            return Err(Failure::new(Code::FailedPrecondition, ErrorReason::OtherLedger, message).into());
        }
        // Or a deposed leader would take a number for one of the future.
        engine.confirm().map_err(unavailable)?.durable().await.map_err(unavailable)?;
        // First, so that the ring keeps what follows the snapshot.
        let head = engine.feed.subscribe();
        let look = |ledger: &mut Ledger| (Some(ledger.view()), ledger.few_on(filter.nodes()));
        let (snapshot, among) =
            if call.snapshot { engine.call(look).await.map_err(unavailable)? } else { (None, None) };
        let Head { oldest_seq, last_seq, .. } = *head.borrow();
        let last_seq = snapshot.as_ref().map_or(last_seq, |view| view.seq);
        let next = match call.from_seq {
            0 => last_seq + 1,
            from if from < oldest_seq => {
                let first_seq = engine.view().await.map_err(unavailable)?.first_seq();
                return Err(if from < first_seq {
                    replaced(from, oldest_seq)
                } else {
                    gone(from, oldest_seq)
                });
            }
            from if from > last_seq + 1 => {
                let message = format!(
                    "event {from} is in the future, as the last is {last_seq}; start from an earlier one"
                );
                return Err(Failure::new(Code::OutOfRange, ErrorReason::SeqInFuture, message).into());
            }
            from => from,
        };
        let last = if call.no_follow { last_seq } else { u64::MAX };
        let subjects: Option<Vec<_>> = match (filter.ids(), filter.nodes()) {
            (Some(ids), _) => Some(ids.iter().map(|id| Subject::Allocation(id.number)).collect()),
            (None, []) => None,
            (None, nodes) => Some(nodes.iter().cloned().map(Subject::Node).collect()),
        };
        let wakeup = subjects.map(|subjects| engine.feed.wakeup(subjects));
        Ok(Self {
            engine,
            head,
            filter,
            wakeup,
            types,
            snapshot,
            among,
            next,
            last,
            beats: call.beats,
            without_queue: call.without_queue,
        })
    }

    pub async fn run(mut self, outlet: Outlet<Encoded>) -> Result<(), Status> {
        match self.snapshot.take() {
            Some(view) => self.send_snapshot(&view, &outlet).await?,
            None => outlet.send(self.response(Fields::default(), self.next, None)).await?,
        }
        let (mut reported, mut progress_due) = (self.next, Instant::now() + PROGRESS_EVERY);
        let (mut rested, mut passed_over) = (Instant::now(), 0);
        while self.next <= self.last {
            let from = self.next;
            let (events, passed) = self.read().await?;
            passed_over += self.next - from - passed;
            let tell = (reported < self.next || self.beats)
                && (self.next > self.last || Instant::now() >= progress_due);
            if passed > 0 || tell {
                outlet.send(self.response(events, self.next, None)).await?;
                (reported, progress_due) = (self.next, Instant::now() + PROGRESS_EVERY);
            }
            if self.next <= self.last && self.next > self.head.borrow().last_seq {
                if passed_over >= FLOOD {
                    sleep_until(rested + REST).await;
                    (rested, passed_over) = (Instant::now(), 0);
                }
                self.wait((reported < self.next || self.beats).then_some(progress_due)).await;
            }
        }
        Ok(())
    }

    /// Until there may be something to send, or progress is `due`.
    async fn wait(&mut self, due: Option<Instant>) {
        let next = self.next;
        // Events are flowing and passing it by, so it stops listening to every commit.
        if let (Some(wakeup), Some(due)) = (&mut self.wakeup, due)
            && wakeup.span(next).is_none()
        {
            _ = timeout_at(due, wakeup.woken()).await;
            return;
        }
        let committed = async { _ = self.head.wait_for(|head| head.last_seq >= next).await };
        match due {
            Some(due) => _ = timeout_at(due, committed).await,
            None => committed.await,
        }
    }

    /// Moves the cursor over committed events, and returns those that pass, as fields of a response, and their count.
    async fn read(&mut self) -> Result<(Fields, u64), Status> {
        // The journal may show a commit a moment before it is published.
        let published = self.last.min(self.head.borrow().last_seq);
        let (mut events, mut passed, mut weight) = (Fields::default(), 0, 0);
        while weight < EVENTS_WEIGHT {
            let mut last = published;
            if let Some(wakeup) = &mut self.wakeup {
                let span = wakeup.span(self.next).unwrap_or(u64::MAX..=u64::MAX);
                self.next = self.next.max((published + 1).min(*span.start()));
                last = published.min(*span.end());
            }
            if self.next > last {
                break;
            }
            let run = match self.wakeup.as_ref().and_then(Wakeup::held) {
                Some(held) => Ok(held),
                None => self.engine.feed.read(self.next).await,
            };
            let run = match run {
                Ok(run) => run,
                // What has been read goes out first, and the next call meets the error again.
                Err(_) if passed > 0 => break,
                Err(error) => return Err(unreadable(error, self.next)),
            };
            let start = run.partition_point(|event| event.seq < self.next);
            if run.get(start).is_none_or(|event| event.seq != self.next) {
                return Err(Status::data_loss(format!("the journal lacks event {}", self.next)));
            }
            let run = &run[start..run.len().min(start.saturating_add((last - self.next + 1) as usize))];
            for (at, event) in run.iter().enumerate() {
                Event::prefetch(&run[at..]);
                self.next += 1;
                if self.passes(event) {
                    events.nested(field::watch_response::EVENTS, |fields| fields.event(event));
                    (passed, weight) = (passed + 1, weight + event.weight());
                    if weight >= EVENTS_WEIGHT {
                        break;
                    }
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        // Under batch scheduling, a thread that has woken to serve calls would not take this core by itself.
        std::thread::yield_now();
        Ok((events, passed))
    }

    fn passes(&self, event: &Event) -> bool {
        self.types.include(event) && self.filter.passes(&event.change)
    }

    fn response(&self, mut events: Fields, next_seq: u64, snapshot: Option<pb::SnapshotPart>) -> Encoded {
        events.all_of(&pb::WatchResponse {
            ledger_id: ledger_id(&self.engine),
            next_seq,
            snapshot,
            events: Vec::new(),
            beat: self.beats.then(|| pb::Beat {
                unix_ms: crate::unix_ms(),
                last_seq: self.head.borrow().last_seq,
                deciding: self.engine.leads(),
            }),
        });
        events.into()
    }

    async fn send_snapshot(&self, view: &View, outlet: &Outlet<Encoded>) -> Result<(), Status> {
        let send = async |part: pb::SnapshotPart| {
            let next_seq = if part.last { self.next } else { 0 };
            let snapshot = Some(pb::SnapshotPart { seq: view.seq, ..part });
            let sending = outlet.send(self.response(Fields::default(), next_seq, snapshot));
            let stalled =
                |_| Status::deadline_exceeded("the snapshot was not read in time; ask for it again");
            timeout(SNAPSHOT_PATIENCE, sending).await.map_err(stalled)?
        };
        let mut after = self.filter.is_only_of_nodes().then(Name::default);
        while let Some(name) = after {
            let page = pages::nodes(view, name, MAX_PAGE, |node| self.filter.passes_node(&node.record));
            send(pb::SnapshotPart { nodes: page.items, ..Default::default() }).await?;
            after = page.next;
        }
        if self.filter.is_empty() {
            send(pb::SnapshotPart {
                pools: view.pools().map(IntoProto::into_proto).collect(),
                ..Default::default()
            })
            .await?;
        }
        let mut after =
            (self.filter.ids().is_none() && self.filter.nodes().is_empty() && !self.without_queue)
                .then_some(0);
        while let Some(number) = after {
            let page = pages::waiting(view, number, &self.filter);
            if !page.items.is_empty() {
                send(pb::SnapshotPart { waiting: page.items, ..Default::default() }).await?;
            }
            after = page.next;
        }
        let quotas: Vec<_> = view.quotas().filter(|(tenant, _)| self.filter.passes_tenant(tenant)).collect();
        for some in quotas.chunks(QUOTAS_PER_PART) {
            let quotas =
                some.iter().map(|&(tenant, quota)| allotment_api::quota_of(tenant, Some(quota))).collect();
            send(pb::SnapshotPart { quotas, ..Default::default() }).await?;
        }
        let mut after = self.filter.ids().is_none().then(Name::default);
        while let Some(name) = after {
            let page = pages::bookings(view, name, &self.filter);
            if !page.items.is_empty() {
                send(pb::SnapshotPart { bookings: page.items, ..Default::default() }).await?;
            }
            after = page.next;
        }
        let mut after = Some(0);
        while let Some(number) = after {
            let page = pages::allocations(view, self.among.as_deref(), number, MAX_PAGE, &self.filter);
            send(pb::SnapshotPart {
                allocations: page.items.iter().map(|it| it.as_ref().into_proto()).collect(),
                last: page.next.is_none(),
                ..Default::default()
            })
            .await?;
            after = page.next;
        }
        Ok(())
    }
}

fn gone(seq: u64, oldest_seq: u64) -> Status {
    let message =
        format!("event {seq} is no longer kept, and the oldest is {oldest_seq}; start again from a snapshot");
    Failure::new(Code::OutOfRange, ErrorReason::SeqGone, message).into()
}

/// A restored ledger skips the numbers of the one before it, so even a watcher that names no ledger is told.
fn replaced(seq: u64, oldest_seq: u64) -> Status {
    let message = format!(
        "history has changed: this ledger was restored from a backup and has no event {seq}, as its oldest is \
         {oldest_seq}; start again from a snapshot"
    );
    Failure::new(Code::FailedPrecondition, ErrorReason::OtherLedger, message).into()
}

pub(super) fn unreadable(error: ReadError, seq: u64) -> Status {
    use allotment_journal::Error::{Damaged, EtcdLedger, Gone};
    match error {
        ReadError::Journal(Gone { oldest_seq }) => gone(seq, oldest_seq),
        ReadError::Journal(Damaged { .. } | EtcdLedger { .. }) | ReadError::Decode(_) => {
            tracing::error!(%error, seq, "old history cannot be read");
            Status::data_loss(format!("event {seq} is damaged in the journal; start again from a snapshot"))
        }
        _ => Status::unavailable("the journal cannot be read just now; resume the watch"),
    }
}
