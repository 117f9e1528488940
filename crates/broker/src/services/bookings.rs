//! The calls about bookings.

use allotment_api::{Failure, IntoProto, check, pb};
use allotment_ledger::{Error, Ledger, View};
use tonic::Status;

use super::ask::look_up;
use super::{Services, pages};
use crate::access::Caller;

impl Services {
    /// The search takes as many turns as it needs, and is dropped with this call if the caller goes.
    pub(super) async fn make_booking(
        &self,
        caller: &Caller,
        mut call: pb::BookRequest,
    ) -> Result<pb::BookResponse, Status> {
        call.request.iter_mut().try_for_each(|request| caller.sign(request, call.dry_run))?;
        let (booking, length) = check::booking(&call)?;
        look_up(&self.engine, &booking.request.need).await;
        let mut search =
            self.command(caller, |ledger| ledger.begin_booking(booking, call.from_unix_ms, length)).await?;
        loop {
            let costly = self.costly_turn.lock().await;
            let slice = |ledger: &mut Ledger| {
                let _until_done = costly;
                ledger.book(&mut search, call.dry_run)
            };
            if let Some(decision) = self.command(caller, slice).await? {
                return Ok((&decision).into_proto());
            }
            tokio::task::yield_now().await;
        }
    }

    pub(super) async fn cancel_booking(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<pb::UnbookResponse, Status> {
        let name = check::booking_name("name", name)?;
        let unbook = |ledger: &mut Ledger| -> Result<_, Failure> {
            let booking = ledger.booking(&name).ok_or_else(|| Error::UnknownBooking(name.clone()))?;
            caller.may_unbook(booking)?;
            Ok(ledger.unbook(&name)?)
        };
        Ok(pb::UnbookResponse { booking: Some(self.command(caller, unbook).await?.as_ref().into_proto()) })
    }

    pub(super) async fn drain_later(
        &self,
        caller: &Caller,
        call: pb::ScheduleDrainRequest,
    ) -> Result<pb::Booking, Status> {
        let (node, reason) = (check::name("node", &call.node)?, check::text("reason", &call.reason)?);
        let length = check::duration("length_ms", call.length_ms)?;
        let drain =
            self.command(caller, |ledger| ledger.schedule_drain(&node, &reason, call.from_unix_ms, length));
        Ok(drain.await?.as_ref().into_proto())
    }

    pub(super) async fn bookings_page(
        &self,
        caller: &Caller,
        call: pb::ListBookingsRequest,
    ) -> Result<pb::ListBookingsResponse, Status> {
        let (after, filter) = (call.page_token.into(), caller.filter(call.filter.as_ref())?);
        let list = move |view: &View| {
            let page = pages::bookings(view, after, &filter);
            pb::ListBookingsResponse {
                bookings: page.items,
                next_page_token: page.next.unwrap_or_default().into(),
            }
        };
        self.read(list).await
    }
}
