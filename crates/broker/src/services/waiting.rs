//! The calls about the queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_api::{Failure, IntoProto, check, millis, pb, waiting_request};
use allotment_engine::WaiterStream;
use allotment_ledger::{Cancelled, Error, Ledger, Listed, Listing, WaitingId};
use nix::time::ClockId;
use tokio::sync::Mutex;
use tonic::Status;

use super::{MESSAGE_WEIGHT, Outlet, Services, pages};
use crate::access::Caller;
use crate::status::unavailable;

/// A listing takes many turns, and its forecast takes a core for a moment. So each is made
/// anew no sooner than this many times the cost of the last, and never waits longer than the limit.
const LISTING_REST: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(5);
/// One that costs less is made afresh for each caller.
const CHEAP: Duration = Duration::from_millis(50);
/// So that a listing answers within a second: from its start, when it stops explaining, and forecasting.
const EXPLAINING: Duration = Duration::from_millis(250);
const FORECASTING: Duration = Duration::from_millis(600);
/// How long the pages of one listing can be fetched, after its first.
const PAGES_LAST: Duration = Duration::from_secs(30);

/// The last listing, with the work on it and on the last forecast.
#[derive(Default)]
pub(super) struct Listings(Mutex<Option<(Arc<Listing>, Work, Work)>>);

#[derive(Clone, Copy)]
struct Work {
    ended: Instant,
    /// In processor time, or else a small listing on a busy machine would pass for a costly one, and be shown stale.
    cost: Duration,
}

impl Work {
    fn of<T>(job: impl FnOnce() -> T) -> (T, Self) {
        let spent = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
        let before = spent();
        (job(), Self { ended: Instant::now(), cost: spent().saturating_sub(before) })
    }

    /// Adds work that has followed, and passes its result on.
    fn add<T>(&mut self, (result, later): (T, Self)) -> T {
        *self = Self { cost: self.cost + later.cost, ..later };
        result
    }

    fn rests(self) -> bool {
        self.cost >= CHEAP && self.ended.elapsed() < LONGEST_REST.min(self.cost * LISTING_REST)
    }
}

fn waiting_id(text: &str) -> Result<WaitingId, Failure> {
    check::name("id", text)?;
    Ok(text.parse()?)
}

/// One that nobody knows of can come to no harm.
fn check_owner(ledger: &Ledger, caller: &Caller, id: WaitingId) -> Result<(), Failure> {
    match (ledger.granted_to(id), ledger.waiting(id)) {
        (Some(allocation), _) => caller.may_change(&allocation),
        (None, Some((waiting, _))) => {
            caller.may_change_as(id, &waiting.request.tenant, &waiting.request.user)
        }
        (None, None) => Ok(()),
    }
}

impl Services {
    /// `None` if the request waits no longer.
    pub(super) async fn open_waiter_stream(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<Option<WaiterStream>, Status> {
        let id = waiting_id(id)?;
        let attend = |ledger: &mut Ledger| -> Result<_, Failure> {
            check_owner(ledger, caller, id)?;
            Ok(matches!(ledger.waiting(id), Some((_, None)))
                .then(|| WaiterStream::new(&self.engine, id.number())))
        };
        self.command(caller, attend).await
    }

    pub(super) async fn collect_grant(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<pb::RequestResourcesResponse, Status> {
        let id = waiting_id(id)?;
        let collect = |ledger: &mut Ledger| -> Result<_, Failure> {
            check_owner(ledger, caller, id)?;
            Ok(ledger.collect(id)?)
        };
        Ok((&self.command(caller, collect).await?).into_proto())
    }

    pub(super) async fn cancel_wait(&self, caller: &Caller, id: &str) -> Result<pb::CancelResponse, Status> {
        let id = waiting_id(id)?;
        let cancel = |ledger: &mut Ledger| {
            check_owner(ledger, caller, id)
                .and_then(|()| ledger.cancel(id).map_err(|error: Error| error.into()))
        };
        Ok(match self.command(caller, cancel).await? {
            Cancelled::Now => pb::CancelResponse::default(),
            Cancelled::Already => pb::CancelResponse { already_left: true, ..Default::default() },
            Cancelled::TooLate(allocation) => {
                pb::CancelResponse { already_left: true, allocation_id: allocation.to_string() }
            }
        })
    }

    pub(super) async fn queue_page(
        &self,
        caller: &Caller,
        call: pb::ListQueueRequest,
    ) -> Result<pb::ListQueueResponse, Status> {
        let (size, filter) = (pages::size(call.page_size)?, caller.filter(call.filter.as_ref())?);
        let start: usize = pages::number(&call.page_token)?.unwrap_or(0);
        let listing = self.listing(start > 0).await?;
        let (mut requests, mut weight, mut next_page_token) = (Vec::new(), 0, String::new());
        for (at, listed) in listing
            .entries
            .iter()
            .enumerate()
            .skip(start)
            .filter(|(_, it)| filter.passes_waiting(&it.waiting))
        {
            if requests.len() >= size || weight >= MESSAGE_WEIGHT {
                next_page_token = at.to_string();
                break;
            }
            let shown = shown(listed, at, &listing);
            weight += prost::Message::encoded_len(&shown);
            requests.push(shown);
        }
        let passing = listing.entries.iter().filter(|it| start == 0 && filter.passes_waiting(&it.waiting));
        Ok(pb::ListQueueResponse {
            requests,
            next_page_token,
            seq: listing.seq,
            total: passing.count() as i64,
        })
    }

    async fn listing(&self, goes_on: bool) -> Result<Arc<Listing>, Status> {
        let mut last = self.listings.0.lock().await;
        if let Some((listing, listed, _)) = &*last
            && (listed.rests() || (goes_on && listed.ended.elapsed() < PAGES_LAST))
        {
            return Ok(listing.clone());
        }
        let (snapshot, mut listed) =
            self.engine.call(|ledger| Work::of(|| ledger.queue_snapshot())).await.map_err(unavailable)?;
        let began = Instant::now();
        let mut listing = listed.add(self.threads.read(|| Work::of(|| snapshot.into_listing())).await?);
        // Each turn waits for the disk, if others have written, so those calls go first.
        while listed.add(
            self.engine
                .call(|ledger| Work::of(|| ledger.explain(&mut listing)))
                .await
                .map_err(unavailable)?,
        ) && began.elapsed() < EXPLAINING
        {}
        // It is dropped with this call, if the caller goes.
        let caller = Arc::new(());
        let is_there = Arc::downgrade(&caller);
        let is_wanted = move || is_there.strong_count() > 0 && began.elapsed() < FORECASTING;
        let resting = last.clone().filter(|(.., forecast)| forecast.rests());
        let forecasting = self.threads.read(move || {
            let forecast = match resting {
                Some((earlier, _, forecast)) => {
                    listing.reuse_forecast(&earlier);
                    forecast
                }
                None => Work::of(|| listing.forecast(is_wanted)).1,
            };
            (Arc::new(listing), listed, forecast)
        });
        Ok(last.insert(forecasting.await?).0.clone())
    }
}

fn shown(listed: &Listed, at: usize, listing: &Listing) -> pb::WaitingRequest {
    pb::WaitingRequest {
        place: at as i64 + 1,
        estimated_start_unix_ms: listed
            .start
            .map(|start| listing.unix_ms.saturating_add(millis(listing.now.until(start)))),
        reserved_nodes: listed.reserved_nodes.iter().map(ToString::to_string).collect(),
        ..waiting_request(&listed.waiting, listed.why.as_deref(), listed.is_parked)
    }
}

/// Ends when there is something to collect.
pub(super) async fn keep_place(
    stream: Option<WaiterStream>,
    outlet: Outlet<pb::AttendResponse>,
) -> Result<(), Status> {
    if let Some(stream) = stream {
        outlet.send(pb::AttendResponse {}).await?;
        stream.over().await;
    }
    Ok(())
}
