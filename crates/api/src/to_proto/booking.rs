//! Bookings.

use allotment_ledger::{Booking, BookingDecision};

use super::{counts, millis, string, texts};
use crate::pb::{self, book_response::Result as Answer};
use crate::{FromInternal, IntoProto};

impl FromInternal<&Booking> for pb::Booking {
    fn from_internal(booking: &Booking) -> Self {
        Self {
            name: string(&booking.name),
            tenant: string(&booking.request.tenant),
            user: string(&booking.request.user),
            users: booking.users.iter().map(string).collect(),
            whole_tenant: booking.whole_tenant,
            from_unix_ms: booking.from_unix_ms,
            until_unix_ms: Some(booking.until_unix_ms).filter(|&until| until < i64::MAX),
            placements: booking.placements.iter().map(IntoProto::into_proto).collect(),
            pools: counts(&booking.request.pools),
            started: booking.started_at.is_some(),
            used: booking.is_used,
            unused_after_ms: millis(booking.unused_after),
            warning: booking.warning.as_ref().map(string).unwrap_or_default(),
            drain: booking.drain.is_some(),
            drain_reason: booking.drain.as_ref().map(string).unwrap_or_default(),
            tags: texts(&booking.request.tags),
        }
    }
}

impl FromInternal<&BookingDecision> for pb::BookResponse {
    fn from_internal(decision: &BookingDecision) -> Self {
        let answer = match decision {
            BookingDecision::Booked(it) | BookingDecision::Repeated(it) => {
                Answer::Booking(it.as_ref().into_proto())
            }
            BookingDecision::Rejected(rejection) => Answer::Rejection(rejection.as_ref().into_proto()),
        };
        Self { result: Some(answer), repeated: matches!(decision, BookingDecision::Repeated(_)) }
    }
}
