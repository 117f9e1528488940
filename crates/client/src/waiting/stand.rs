//! Stands in the queue for one request: asks, attends, collects, and asks again if its place is lost.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use allotment_proto::pb::{self, launcher_service_client::LauncherServiceClient as Stub};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    Answer, Client, Error, Request,
    launcher::read,
    message::message,
    retry::{Miss, reopen_pause},
};

/// Past the caller's deadline, the broker has this long to say why it timed out. Its own count stands still
/// while it is down.
const SLACK: Duration = Duration::from_secs(2);
/// If a broker refuses to be attended, calls keep the place. This is well within any useful `wait_grace`.
const POLL: Duration = Duration::from_secs(1);

pub(super) struct Stand {
    pub lane: Arc<Client>,
    pub request: Request,
    pub began: Instant,
    /// The last place that it had. It closes when the caller wants no answer any more.
    pub place: watch::Sender<Option<pb::WaitingRequest>>,
}

impl Stand {
    /// The answer, with the time that a lease counts from; or `None` if the caller has left without one.
    pub async fn run(&self) -> Result<Option<(Instant, Answer)>, Error> {
        while !self.place.is_closed() {
            let asking = self.lane.send_request(self.call(), self.patience().max(self.lane.timeout()));
            let Some((sent, response)) = self.finish(asking).await.transpose()? else { return Ok(None) };
            let waiting = match read(response, self.is_keyed())? {
                Ok(answer) => return Ok(Some((sent, answer))),
                Err(waiting) => *waiting,
            };
            let id = waiting.id.clone();
            self.place.send_replace(Some(waiting));
            match self.stay(&id).await {
                Err(Error::NotWaiting(cause) | Error::Abandoned(cause)) => {
                    tracing::warn!("asking again, since {cause}")
                }
                // Calls are repeated until the deadline, so that has passed.
                Err(Error::Unreachable { .. }) => {
                    _ = timeout(SLACK, self.withdraw()).await;
                    return Ok(Some((Instant::now(), Answer::Rejected(self.timed_out()))));
                }
                ended => return ended,
            }
        }
        Ok(None)
    }

    /// Cancels its place, if it has had one. It gives the id of a grant that someone else has collected.
    pub async fn withdraw(&self) -> Result<Option<String>, Error> {
        let Some(id) = self.place.borrow().as_ref().map(|waiting| waiting.id.clone()) else {
            return Ok(None);
        };
        match self.lane.cancel(&id).await {
            Ok(pb::CancelResponse { allocation_id, .. }) if allocation_id.is_empty() => Ok(None),
            Ok(pb::CancelResponse { allocation_id, .. }) if self.is_keyed() => Ok(Some(allocation_id)),
            // It was collected by a call of ours whose answer was lost.
            Ok(pb::CancelResponse { allocation_id, .. }) => {
                self.lane.finish(&allocation_id, pb::EndReason::Released).await.map(|_| None)
            }
            Err(Error::NotWaiting(_) | Error::Abandoned(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn stay(&self, id: &str) -> Result<Option<(Instant, Answer)>, Error> {
        loop {
            tokio::select! {
                biased;
                () = self.place.closed() => return Ok(None),
                attended = timeout(self.patience(), self.attend(id)) => if attended.is_err() {
                    return Err(self.lane.unreachable(&Miss::Silent, true));
                },
            }
            let call = message!(CollectRequest { id: id.to_owned() });
            let collecting =
                self.lane.timed(self.patience(), call, async |to, m| Stub::new(to).collect(m).await);
            let Some((sent, response)) = self.finish(collecting).await.transpose()? else { return Ok(None) };
            match read(response.answer.unwrap_or_default(), false)? {
                // It was preempted, or ran out, before any work could start. A key of the caller's is used up.
                Ok(Answer::Granted(grant))
                    if let Some(stop) = grant.must_stop()
                        && !self.is_keyed() =>
                {
                    _ = self.lane.finish(&grant.allocation.id, stop.end_reason()).await;
                    let cause = format!("the grant of {id} was over when it was collected");
                    return Err(Error::NotWaiting(cause.into()));
                }
                Ok(answer) => return Ok(Some((sent, answer))),
                Err(_) => sleep(reopen_pause()).await,
            }
        }
    }

    /// Until there may be news. Whatever has gone wrong, `Collect` tells.
    async fn attend(&self, id: &str) {
        match self.lane.open_attend_stream(id, Duration::MAX).await {
            Ok(mut stream) => while let Ok(Some(_)) = stream.message().await {},
            Err(_) => sleep(POLL).await,
        }
    }

    /// A call that may bring a grant is seen through after the caller has left, so that it can be released.
    async fn finish<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        let mut call = pin!(call);
        tokio::select! {
            biased;
            () = self.place.closed() => {}
            answered = &mut call => return Some(answered),
        }
        timeout(self.lane.timeout(), call).await.ok()
    }

    /// With what is left of the timeout, which may not be nothing.
    fn call(&self) -> pb::RequestResourcesRequest {
        let again = self.left().filter(|_| self.place.borrow().is_some());
        let shorter = again.map(|left| self.request.clone().wait(left.max(Duration::from_millis(1))));
        shorter.as_ref().unwrap_or(&self.request).clone().into_call(false)
    }

    fn is_keyed(&self) -> bool {
        !self.request.as_pb().key.is_empty()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.request.waits()?.timeout_ms?.unsigned_abs()))
    }

    fn left(&self) -> Option<Duration> {
        Some(self.timeout()?.saturating_sub(self.began.elapsed()))
    }

    fn patience(&self) -> Duration {
        self.timeout().map_or(Duration::MAX, |timeout| (timeout + SLACK).saturating_sub(self.began.elapsed()))
    }

    fn timed_out(&self) -> pb::Rejection {
        let why =
            self.place.borrow().as_ref().and_then(|waiting| waiting.rejection.clone()).unwrap_or_default();
        let waited = allotment_resources::text::format_duration(self.timeout().unwrap_or_default());
        let message = format!("after waiting {waited}, the request has not been granted");
        message!(Rejection { kind: pb::RejectionKind::NotNow.into(), message, timed_out: true, ..why })
    }
}
