//! Bookings and scheduled drains.

use std::time::{Duration, SystemTime};

use allotment_proto::pb::{
    self, book_response::Result as Response, launcher_service_client::LauncherServiceClient as Stub,
};

use crate::error::required;
use crate::message::{call, message, millis, setters};
use crate::{Answer, Client, Error, Request};

/// A booking to ask for. Only its owner may use it, unless it names more.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// use allotment_client::{Book, Request};
///
/// const HOUR: Duration = Duration::from_secs(3600);
/// let book = Book::new("demo", Request::new().gpus(8), 4 * HOUR).start(SystemTime::now() + 24 * HOUR).users(["ada"]);
/// // Once it has started:
/// let request = Request::new().gpus(2).booking("demo");
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Book(pb::BookRequest, Request);

impl Book {
    /// Keeps what `request` asks for, from now and for this `length`. Of its terms, the request may have only pools, a
    /// tenant, a user, tags and a key.
    pub fn new(name: impl Into<String>, request: Request, length: Duration) -> Self {
        Self(message!(BookRequest { name: name.into(), length_ms: millis(length) }), request)
    }

    setters! {
        /// Starts then, and not now.
        pub fn start(from: SystemTime) => from_unix_ms through unix_ms;
        /// Lets every user of the tenant use it.
        pub fn whole_tenant(whole_tenant: bool) => whole_tenant;
        /// Gives it up if nothing has been granted out of it this long after its start. That is 30 minutes by default.
        pub fn unused_after(time: Duration) => unused_after_ms through millis;
        /// Gives the answer, and keeps nothing.
        pub fn dry_run(dry_run: bool) => dry_run;
    }

    /// Who of the tenant may use it, beside its owner.
    pub fn users(mut self, users: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.users = users.into_iter().map(Into::into).collect();
        self
    }
}

/// A booking that is made.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Booked {
    /// What is kept, and when.
    pub booking: pb::Booking,
    /// The broker knew the key that you gave, so this is the booking that it made earlier.
    pub repeated: bool,
}

/// Any time before 1970 is as much in the past.
pub(crate) fn unix_ms(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, millis)
}

impl Client {
    /// Makes a booking. A rejection has the `earliest_unix_ms` at which it would fit, if one is sure.
    pub async fn book(&self, Book(call, request): &Book) -> Result<Answer<Booked>, Error> {
        let (has_key, request) = (!request.0.key.is_empty(), request.clone().into_call(call.dry_run).request);
        let answer = call!(self, book, BookRequest { request, ..call.clone() }).await?;
        // A retry of this call is no repeat to its caller.
        let repeated = answer.repeated && has_key;
        match required(answer.result, "result")? {
            Response::Booking(booking) => Ok(Answer::Granted(Booked { booking, repeated })),
            Response::Rejection(rejection) => Ok(Answer::Rejected(rejection)),
            #[allow(unreachable_patterns, reason = "the enum may grow")]
            _ => Err(Error::lacks("booking")),
        }
    }

    /// Cancels a booking or a scheduled drain, and gives it as it last was. What was granted out of it stands.
    pub async fn unbook(&self, name: &str) -> Result<pb::Booking, Error> {
        required(call!(self, unbook, UnbookRequest { name: name.to_owned() }).await?.booking, "booking")
    }
}
