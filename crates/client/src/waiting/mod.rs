//! Requests that wait: the handle that shows one, gives its answer, and cancels it.

mod lanes;
mod stand;

use std::{fmt, sync::Arc, time::Instant};

pub(crate) use lanes::Lanes;
use stand::Stand;
use tokio::{sync::watch, task::JoinHandle};

use crate::{Answer, Client, Error, Grant, Lease, Request, lease::Keeper, pb};

/// A request that has been sent and may be waiting. [`Client::request`] and [`Client::acquire`] use one for
/// a request that [waits](Request::wait).
///
/// The client's own thread keeps its place and collects its grant, whether or not the ticket is awaited.
/// That goes on through any outage of the broker, up to the request's timeout. If the place is lost, as
/// after a network fault of more than the broker's `wait_grace`, it asks again.
///
/// Dropping it is [`cancel`](Self::cancel), which the runtime's shutdown waits for as it does for a [`Lease`].
///
/// ```no_run
/// # use allotment_client::{Client, Request};
/// # async fn example(client: Client) -> Result<(), Box<dyn std::error::Error>> {
/// let mut ticket = client.submit_leased(&Request::new().gpus(8).wait(None))?;
/// while let Some(waiting) = ticket.queued().await {
///     println!("{} waits for {:?}", waiting.id, waiting.reason());
/// }
/// let lease = ticket.answer().await?.into_result()?;
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping the ticket cancels the request"]
pub struct Ticket<G: Send + 'static = Grant> {
    /// Unset once the answer has been taken, or the request cancelled.
    open: Option<Open<G>>,
    keeper: Arc<Keeper>,
    /// Lets go of a grant that nobody has seen, without releasing it. It gives the allocation's id, and
    /// whether that is an earlier grant.
    forget: fn(G) -> (String, bool),
}

struct Open<G> {
    place: watch::Receiver<Option<pb::WaitingRequest>>,
    task: JoinHandle<Ended<G>>,
}

#[allow(clippy::large_enum_variant, reason = "the larger variant is the usual one")]
enum Ended<G> {
    Answered(Result<Answer<G>, Error>),
    Withdrawn(Result<Option<String>, Error>),
}

impl Client {
    /// Begins a [`request`](Self::request), and returns at once.
    pub fn submit(&self, request: &Request) -> Result<Ticket, Error> {
        self.ticket(request.clone(), |_, grant, _| Ok(grant), |grant| (grant.allocation.id, grant.repeated))
    }

    /// Begins an [`acquire`](Self::acquire), and returns at once. The guard renews from the moment of the grant.
    pub fn submit_leased(&self, request: &Request) -> Result<Ticket<Lease>, Error> {
        self.ticket(request.leased(), Self::guard_grant, |lease| {
            let repeated = lease.repeated();
            (lease.detach().id, repeated)
        })
    }

    fn ticket<G: Send + 'static>(
        &self,
        request: Request,
        hold: fn(&Self, Grant, Instant) -> Result<G, Error>,
        forget: fn(G) -> (String, bool),
    ) -> Result<Ticket<G>, Error> {
        let (keeper, client) = (self.keeper()?, self.clone());
        self.show_route(&keeper.client);
        let (lane, (sender, place)) = (keeper.lanes.join(self), watch::channel(None));
        let stand = Stand { lane, request, began: Instant::now(), place: sender };
        let task = keeper.runtime.spawn(async move {
            let Some(result) = stand.run().await.transpose() else {
                return Ended::Withdrawn(stand.withdraw().await);
            };
            stand.lane.show_route(&client);
            Ended::Answered(result.and_then(|(sent, answer)| match answer {
                Answer::Granted(grant) => hold(&client, grant, sent).map(Answer::Granted),
                Answer::Rejected(rejection) => Ok(Answer::Rejected(rejection)),
            }))
        });
        Ok(Ticket { open: Some(Open { place, task }), keeper, forget })
    }
}

impl<G: Send + 'static> Ticket<G> {
    /// The request as it was when it joined the queue, if it has. [`Client::queue`] has its present place.
    pub fn waiting(&self) -> Option<pb::WaitingRequest> {
        self.open.as_ref()?.place.borrow().clone()
    }

    /// Resolves when the request has joined the queue, or joined it again; and with `None` when the
    /// [`answer`](Self::answer) is ready. It is cancel safe.
    pub async fn queued(&mut self) -> Option<pb::WaitingRequest> {
        self.open.as_mut()?.place.changed().await.ok()?;
        self.waiting()
    }

    /// The grant, or the rejection, as at a timeout. [`Error::Cancelled`] if someone else cancelled it.
    pub async fn answer(mut self) -> Result<Answer<G>, Error> {
        let ended = (&mut self.open.as_mut().expect("only what takes the ticket closes it").task).await;
        self.open = None;
        match ended {
            Ok(Ended::Answered(answer)) => answer,
            _ => Err(Keeper::has_ended()),
        }
    }

    /// Leaves the queue, or releases the grant if there is one by now.
    ///
    /// A grant that its [key](Request::key) has given to another call stands, since its work may be running.
    /// This then gives its id.
    pub async fn cancel(mut self) -> Result<Option<String>, Error> {
        self.close().expect("only what takes the ticket closes it").await
    }

    fn close(&mut self) -> Option<impl Future<Output = Result<Option<String>, Error>> + use<G>> {
        let (Open { place, task }, forget, client) =
            (self.open.take()?, self.forget, self.keeper.client.clone());
        drop(place);
        Some(self.keeper.see_through("cancel a waiting request".to_owned(), async move {
            match task.await.map_err(|_| Keeper::has_ended())? {
                Ended::Withdrawn(result) => result,
                Ended::Answered(Ok(Answer::Granted(grant))) => match forget(grant) {
                    (earlier, true) => Ok(Some(earlier)),
                    (id, false) => client.finish(&id, pb::EndReason::Released).await.map(|_| None),
                },
                Ended::Answered(_) => Ok(None),
            }
        }))
    }
}

impl<G: Send + 'static> Drop for Ticket<G> {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl<G: Send + 'static> fmt::Debug for Ticket<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("waiting", &self.waiting()).finish_non_exhaustive()
    }
}
