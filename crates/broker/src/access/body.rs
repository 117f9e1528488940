//! A request's body, which may arrive long after the gate has seen its headers.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tonic::Status;

use super::Caller;

/// Holds a health check of any service. Strangers must not be able to fill the broker's memory.
const STRANGERS_BYTES: usize = 1024;

/// It fails once its caller's credential no longer holds, so a call cannot be begun and finished later.
pub(crate) struct Checked {
    body: Incoming,
    caller: Caller,
    bytes: usize,
}

impl Checked {
    pub fn new(body: Incoming, caller: Caller) -> Self {
        Self { body, caller, bytes: 0 }
    }
}

impl Body for Checked {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
        if self.caller.rights.is_some() {
            self.caller.still_stands().map_err(Status::from)?;
        } else {
            self.bytes += frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
            if self.bytes > STRANGERS_BYTES {
                let message = format!("a call without credentials may have {STRANGERS_BYTES} bytes");
                return Poll::Ready(Some(Err(Status::out_of_range(message).into())));
            }
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
