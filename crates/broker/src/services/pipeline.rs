//! The launcher's stream, as three tasks that overlap: one reads and checks, one decides, and one waits
//! for the disk and answers. A unary batch takes the same steps, once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_api::field::{operation, outcome};
use allotment_api::raw_messages::{Encoded, ITEMS, next_item};
use allotment_api::{Failure, Fields, Invalid, check, next_field, pb};
use allotment_engine::{Engine, Ticket};
use allotment_ledger::{Allocation, Decision, Ledger, prefetch};
use futures_util::FutureExt;
use prost::bytes::{Buf, Bytes};
use prost::{DecodeError, Message};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use super::ask::{Ask, GRANT_BYTES, look_up};
use super::renew::Renew;
use super::{MESSAGE_WEIGHT, Outlet, Services, allocation_id};
use crate::access::{Caller, Lane};
use crate::counters::Counters;
use crate::joiners::Joiners;
use crate::profiling::Profiling;
use crate::release::Release;
use crate::status::unavailable;

const MAX_OPERATIONS: usize = 4096;
/// Operations of one stream that are read and not yet answered. Past it, the stream is not read.
const WINDOW: usize = 8192;
/// Operations that pass from one task to the next together. Each handover wakes a thread, and most start a commit.
const BATCH: usize = 1024;
/// After this long at the ledger, a batch lets other calls have a turn. A usual one needs no second.
pub(super) const LONGEST_TURN: Duration = Duration::from_millis(2);
/// Operations whose memory is asked for together. What they touch fits in the nearest cache.
const PREFETCHED: usize = 32;
/// Batches that may be checked ahead of the ledger, so that it does not wait for the reader.
const CHECKED_AHEAD: usize = 4;

enum Checked {
    Request(Ask),
    Release(Release),
    Renew(Renew),
    Failed(Box<Failure>),
    /// A batch leaves it to a call of its own.
    Skipped,
}

/// A decision is converted only when it is sent, outside the ledger's lock.
enum Decided {
    Request(Decision),
    Release(pb::ReleaseResponse),
    Renew(pb::RenewResponse),
    Failed(Box<Failure>),
    Skipped,
}

/// Operations, each with its tag.
struct Batch<T> {
    operations: Vec<(u64, T)>,
    /// Each renewed id counts as an operation.
    cost: usize,
    window: Option<OwnedSemaphorePermit>,
}

pub(super) fn run(
    services: &Services,
    caller: Caller,
    incoming: Streaming<Encoded>,
    outlet: Outlet<Encoded>,
) -> impl Future<Output = Result<(), Status>> + use<> {
    let Services { engine, profiling, counters, threads, .. } = services;
    let (checked, to_decide) = mpsc::channel(CHECKED_AHEAD);
    // The window bounds it.
    let (decided, mut to_answer) = mpsc::unbounded_channel();
    let reading = read(caller.clone(), engine.clone(), profiling.clone(), incoming, checked);
    let reading = AbortOnDropHandle::new(tokio::spawn(reading));
    let deciding =
        decide(caller, engine.clone(), counters.clone(), profiling.joiners.clone(), to_decide, decided);
    let deciding = AbortOnDropHandle::new(threads.decider.spawn(deciding));
    async move {
        while let Some((batch, ticket)) = to_answer.recv().await {
            ticket.durable().await.map_err(unavailable)?;
            answer(batch, &outlet).await?;
        }
        deciding.await.map_err(fault)??;
        reading.await.map_err(fault)?
    }
}

/// Whatever could keep the other operations waiting, or make the answer huge, is skipped.
pub(super) async fn answer_batch(
    Services { engine, profiling, counters, threads, .. }: &Services,
    caller: Caller,
    Encoded(message): Encoded,
) -> Result<Encoded, Status> {
    let (mut rest, mut operations) = (&*message, Vec::new());
    while let Some(item) = next_item(&mut rest).map_err(|error| Invalid::new("operations", error))? {
        check::at_most("operations", operations.len() + 1, BATCH)?;
        let (tag, checked) = Checked::decode(item, &caller, profiling);
        let checked = match (checked, caller.count_call()) {
            (_, Err(failure)) => Checked::Failed(Box::new(failure)),
            (Checked::Request(ask), _) if ask.is_costly() => Checked::Skipped,
            (Checked::Release(release), _) if profiling.may_delay(release) => Checked::Skipped,
            (Checked::Renew(_), _) => Checked::Skipped,
            (checked, _) => checked,
        };
        operations.push((tag, checked));
    }
    let mut answers = Fields::with_capacity(operations.len() * GRANT_BYTES);
    let ((checked, to_decide), (decided, mut to_answer)) = (mpsc::channel(1), mpsc::unbounded_channel());
    _ = checked.try_send(Batch { cost: operations.len(), operations, window: None });
    drop(checked);
    let deciding =
        decide(caller, engine.clone(), counters.clone(), profiling.joiners.clone(), to_decide, decided);
    threads.decider.spawn(deciding).await.map_err(fault)??;
    while let Some((batch, ticket)) = to_answer.recv().await {
        ticket.durable().await.map_err(unavailable)?;
        for (tag, decided) in &batch.operations {
            // A small request may have been resized into a huge allocation since.
            let is_repeat = matches!(decided, Decided::Request(Decision::Repeated(..)));
            let decided =
                if is_repeat && answers.bytes() > MESSAGE_WEIGHT { &Decided::Skipped } else { decided };
            answers.nested(ITEMS, |outcome| decided.write(*tag, outcome));
        }
    }
    Ok(answers.into())
}

fn fault(_: JoinError) -> Status {
    Status::unavailable("the broker met a fault; repeat the calls, with the same keys")
}

async fn read(
    caller: Caller,
    engine: Arc<Engine>,
    profiling: Arc<Profiling>,
    mut incoming: Streaming<Encoded>,
    checked: mpsc::Sender<Batch<Checked>>,
) -> Result<(), Status> {
    let window = Arc::new(Semaphore::new(WINDOW));
    let (mut unread, mut ended) = (Unread::default(), None);
    loop {
        // Callers that send an operation to a message share batches too.
        while ended.is_none() && unread.operations < BATCH {
            let next = if unread.operations == 0 {
                Some(incoming.message().await)
            } else {
                incoming.message().now_or_never()
            };
            match next {
                Some(Ok(Some(message))) => ended = unread.push(message).err().map(|it| Err(it.into())),
                Some(other) => ended = Some(other.map(drop)),
                None => break,
            }
        }
        if let Some(ended) = ended.take_if(|_| unread.operations == 0) {
            return ended;
        }
        let mut batch = unread.next_batch(&caller, &profiling);
        caller.pace(Lane::Calls, batch.operations.len()).await;
        for (_, operation) in &batch.operations {
            if let Checked::Request(ask) = operation
                && let Some(need) = ask.long_need()
            {
                look_up(&engine, need).await;
            }
        }
        batch.window = window.clone().acquire_many_owned(batch.cost.min(WINDOW) as u32).await.ok();
        if checked.send(batch).await.is_err() {
            return Ok(());
        }
    }
}

/// What is left of the messages that have arrived.
#[derive(Default)]
struct Unread {
    messages: VecDeque<Bytes>,
    operations: usize,
}

impl Unread {
    fn push(&mut self, Encoded(message): Encoded) -> Result<(), Invalid> {
        let (mut rest, mut count) = (&*message, 0);
        while next_item(&mut rest).map_err(|error| Invalid::new("operations", error))?.is_some() {
            count += 1;
        }
        check::at_most("operations", count, MAX_OPERATIONS)?;
        self.messages.extend((count > 0).then_some(message));
        self.operations += count;
        Ok(())
    }

    fn next_batch(&mut self, caller: &Caller, profiling: &Profiling) -> Batch<Checked> {
        let (mut operations, mut cost) = (Vec::with_capacity(self.operations.min(BATCH)), 0);
        while cost < BATCH
            && let Some(message) = self.messages.front_mut()
        {
            let mut rest = &**message;
            if let Ok(Some(item)) = next_item(&mut rest) {
                let (tag, checked) = Checked::decode(item, caller, profiling);
                cost += if let Checked::Renew(renew) = &checked { renew.count() } else { 1 };
                operations.push((tag, checked));
            }
            message.advance(message.len() - rest.len());
            self.messages.pop_front_if(|message| message.is_empty());
        }
        self.operations -= operations.len();
        Batch { operations, cost, window: None }
    }
}

async fn decide(
    caller: Caller,
    engine: Arc<Engine>,
    counters: Arc<Counters>,
    joiners: Arc<Joiners>,
    mut checked: mpsc::Receiver<Batch<Checked>>,
    decided: mpsc::UnboundedSender<(Batch<Decided>, Ticket)>,
) -> Result<(), Status> {
    while let Some(Batch { operations, cost, mut window }) = checked.recv().await {
        let mut rest = &operations[..];
        while !rest.is_empty() {
            let turn = |ledger: &mut Ledger| {
                let (began, mut answers) = (Instant::now(), Vec::with_capacity(rest.len()));
                ledger.act_for(&caller.name);
                while !rest.is_empty() && (began.elapsed() < LONGEST_TURN || answers.is_empty()) {
                    let mut some = &rest[..rest.len().min(PREFETCHED)];
                    let asks = some
                        .iter()
                        .filter_map(|(_, it)| if let Checked::Request(it) = it { Some(it) } else { None });
                    let ids = some
                        .iter()
                        .filter_map(|(_, it)| if let Checked::Release(it) = it { Some(it.id) } else { None });
                    asks.clone().for_each(|ask| ask.prefetch(ledger));
                    ledger.prefetch_endings(ids);
                    ledger.prefetch_tenants(asks.map(Ask::tenant));
                    // The clock is read after each costly one.
                    let is_costly =
                        |(_, it): &(u64, Checked)| matches!(it, Checked::Request(ask) if ask.is_costly());
                    (some, rest) =
                        rest.split_at(some.iter().position(is_costly).map_or(some.len(), |at| at + 1));
                    answers.extend(
                        some.iter().map(|(tag, it)| (*tag, it.decide(ledger, &caller, &counters, &joiners))),
                    );
                }
                answers
            };
            let (operations, ticket) =
                engine.decide(engine.permit(cost).await, turn).await.map_err(unavailable)?;
            // The last answers make room for more.
            let window = window.take_if(|_| rest.is_empty());
            if decided.send((Batch { operations, cost, window }, ticket)).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

async fn answer(batch: Batch<Decided>, outlet: &Outlet<Encoded>) -> Result<(), Status> {
    let mut message = Fields::with_capacity(batch.operations.len() * GRANT_BYTES);
    for (at, (tag, decided)) in batch.operations.iter().enumerate() {
        batch.operations.get(at + PREFETCHED).and_then(|(_, it)| it.granted()).map(prefetch);
        if message.bytes() > MESSAGE_WEIGHT {
            outlet.send(std::mem::take(&mut message).into()).await?;
        }
        message.nested(ITEMS, |outcome| decided.write(*tag, outcome));
    }
    outlet.send(message.into()).await
}

impl Checked {
    /// With its tag.
    fn decode(item: &[u8], caller: &Caller, profiling: &Profiling) -> (u64, Self) {
        let mut tag = 0;
        let checked = Self::check(item, &mut tag, caller, profiling);
        (tag, checked.unwrap_or_else(|failure| Self::Failed(Box::new(failure))))
    }

    fn check(
        mut item: &[u8],
        tag: &mut u64,
        caller: &Caller,
        profiling: &Profiling,
    ) -> Result<Self, Failure> {
        let (mut call, garbled) = (None, |error: DecodeError| Invalid::new("operations", error));
        while let Some(field) = next_field(&mut item).map_err(garbled)? {
            match field.number {
                operation::TAG => *tag = field.integer().map_err(garbled)?,
                operation::REQUEST | operation::RELEASE | operation::RENEW => call = Some(field),
                _ => {}
            }
        }
        let call = call.ok_or_else(|| Invalid::new("call", "must be a request, a release or a renewal"))?;
        let bytes = call.bytes().map_err(garbled)?;
        Ok(match call.number {
            operation::REQUEST => Self::Request(Ask::check(bytes, caller, profiling)?),
            operation::RELEASE => {
                let call = pb::ReleaseRequest::decode(bytes).map_err(garbled)?;
                Self::Release(Release {
                    reason: check::end_reason(&call)?,
                    id: allocation_id("id", &call.id)?,
                })
            }
            _ => {
                check::decoded_size::<pb::RenewRequest>(bytes)?;
                Self::Renew(Renew::check(Message::decode(bytes).map_err(garbled)?)?)
            }
        })
    }

    fn decide(
        &self,
        ledger: &mut Ledger,
        caller: &Caller,
        counters: &Counters,
        joiners: &Joiners,
    ) -> Decided {
        let decided = match self {
            Self::Request(ask) => {
                ask.decide(ledger, caller, counters).map(Decided::Request).map_err(Into::into)
            }
            Self::Release(release) => release.decide(ledger, caller, joiners).map(Decided::Release),
            Self::Renew(renew) => Ok(Decided::Renew(renew.decide(ledger, caller))),
            Self::Failed(failure) => Ok(Decided::Failed(failure.clone())),
            Self::Skipped => Ok(Decided::Skipped),
        };
        decided.unwrap_or_else(|failure| Decided::Failed(Box::new(failure)))
    }
}

impl Decided {
    fn granted(&self) -> Option<&Allocation> {
        if let Self::Request(Decision::Granted(grant)) = self { Some(grant) } else { None }
    }

    /// As the fields of an `Outcome`.
    fn write(&self, tag: u64, fields: &mut Fields) {
        fields.number(outcome::TAG, tag);
        match self {
            Self::Request(decision) => {
                fields.nested(outcome::REQUEST, |response| response.decision(decision))
            }
            Self::Release(release) => fields.message(outcome::RELEASE, release),
            Self::Renew(renew) => fields.message(outcome::RENEW, renew),
            Self::Skipped => {}
            Self::Failed(failure) => {
                fields.message(outcome::FAILURE, &pb::Failure::from(Failure::clone(failure)))
            }
        }
    }
}
