//! The guard that renews an allocation, tells its holder when to stop, and releases it.

mod book;
mod follow;
mod keeper;
mod state;

use std::{future::pending, sync::Arc, time::Instant};

pub(crate) use keeper::Keeper;
use state::State;
pub use state::Stop;
use tokio::{sync::watch, time::sleep_until};

use crate::{Answer, Client, Error, Filter, Grant, Request, Resize, error::required, pb};

/// Holds an allocation: it is renewed at a third of its period, and released on
/// [`release`](Self::release) or on drop.
///
/// One thread serves all the guards of a [`Client`] and its clones, so a blocked runtime loses no lease.
/// A drop does not block a running runtime. The runtime's shutdown, as when `main` returns, waits up to
/// 2 s for the release, and so does a drop outside any runtime. After [`std::process::exit`] or a crash,
/// the lease runs out by itself.
///
/// Several guards of one client may hold the same allocation. The last to go decides what becomes of it.
#[derive(Debug)]
#[must_use = "dropping the guard releases the resources"]
pub struct Lease {
    id: String,
    repeated: bool,
    on_drop: OnDrop,
    state: watch::Sender<State>,
    keeper: Arc<Keeper>,
    client: Client,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum OnDrop {
    ReleaseIfLast,
    /// Its release was given up before the answer came.
    Release,
    Nothing,
}

impl Client {
    /// Asks for resources, on a lease of 60 s unless the request has a [`ttl`](Request::ttl), and
    /// guards them. If this future is dropped, whatever it was granted returns when the lease runs out, or
    /// at once for a request that [waits](Request::wait).
    ///
    /// A key whose allocation is revoked gives [`Error::Revoked`], and one whose walltime is over gives
    /// [`Error::AlreadyEnded`].
    pub async fn acquire(&self, request: &Request) -> Result<Answer<Lease>, Error> {
        if request.waits().is_some() {
            return self.submit_leased(request)?.answer().await;
        }
        // Before the grant, which a failure here would leave unguarded.
        self.keeper()?;
        Ok(match self.ask(request.leased(), false).await? {
            (sent, Answer::Granted(grant)) => Answer::Granted(self.guard_grant(grant, sent)?),
            (_, Answer::Rejected(rejection)) => Answer::Rejected(rejection),
        })
    }

    /// Its lease counts from `sent`.
    pub(crate) fn guard_grant(&self, grant: Grant, sent: Instant) -> Result<Lease, Error> {
        if let Some(stop) = grant.must_stop() {
            let message = format!("the key belongs to {}, and {stop}; use another key", grant.allocation.id);
            return Err(if stop == Stop::Revoked {
                Error::Revoked(message.into())
            } else {
                Error::AlreadyEnded(message.into())
            });
        }
        let mut state = State::new(grant.allocation, sent);
        // An earlier grant has used up some of its walltime.
        if let Some(renewal) = &grant.renewal {
            state.renewed(renewal, sent, sent);
        }
        Ok(self.guard(&self.keeper()?, state, grant.repeated))
    }

    /// Guards a live allocation, such as one from before your program's restart, and renews it at once.
    /// One that has no lease gets none.
    pub async fn adopt(&self, id: &str) -> Result<Lease, Error> {
        let keeper = self.keeper()?;
        let allocation = required(self.allocation(id).await?.allocation, "allocation")?;
        let state = required(self.take_up(vec![allocation]).await?.pop(), "renewal")?;
        Ok(self.guard(&keeper, state, true))
    }

    /// [Adopts](Self::adopt) every live allocation that passes the filter and is no job's, oldest first.
    /// An empty filter is refused, since dropping the guards would release the grants of the whole cluster.
    pub async fn adopt_all(&self, filter: &Filter) -> Result<Vec<Lease>, Error> {
        if *filter == Filter::new() {
            return Err(Error::Invalid(
                "the filter is empty; name your allocations, as by a tag".to_owned().into(),
            ));
        }
        let keeper = self.keeper()?;
        let mut allocations = self.allocations(filter).await?;
        allocations.retain(|allocation| allocation.job_id == 0);
        let states = self.take_up(allocations).await?;
        let live = states.into_iter().filter(|state| state.stop != Some(Stop::Ended));
        Ok(live.map(|state| self.guard(&keeper, state, true)).collect())
    }

    /// The guards are made after the last wait, so an adoption that is cancelled releases nothing.
    async fn take_up(&self, allocations: Vec<pb::Allocation>) -> Result<Vec<State>, Error> {
        let ids: Vec<_> = allocations.iter().map(|allocation| allocation.id.clone()).collect();
        let renewals = self.renew_timed(&ids, None).await?;
        let state = |(allocation, (sent, renewal))| {
            let mut state = State::new(allocation, sent);
            state.renewed(&renewal, sent, sent);
            state
        };
        Ok(allocations.into_iter().zip(renewals).map(state).collect())
    }

    fn guard(&self, keeper: &Arc<Keeper>, state: State, repeated: bool) -> Lease {
        self.show_route(&keeper.client);
        Lease {
            id: state.allocation.id.clone(),
            repeated,
            on_drop: OnDrop::ReleaseIfLast,
            state: keeper.book.enter(state),
            keeper: keeper.clone(),
            client: self.clone(),
        }
    }
}

impl Lease {
    /// The allocation's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The allocation as it was last seen, with its alerts and resizes.
    pub fn allocation(&self) -> pb::Allocation {
        self.state.borrow().allocation.clone()
    }

    /// It was granted earlier, under the same key or before its adoption, so its work may be running.
    pub fn repeated(&self) -> bool {
        self.repeated
    }

    /// When the work must stop, unless a renewal is acknowledged first. The resources return the
    /// allocation's `notice_ms` later. `None` if it has neither a lease nor a walltime.
    pub fn deadline(&self) -> Option<Instant> {
        self.state.borrow().deadline()
    }

    /// Why the work must stop, if it must. Once given, the answer stays.
    pub fn must_stop(&self) -> Option<Stop> {
        self.state.send_if_modified(|state| state.advance(Instant::now()));
        self.state.borrow().stop.clone()
    }

    /// Resolves when the work must stop, also if no broker can be reached. It is cancel safe.
    pub async fn stopped(&self) -> Stop {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(stop) = self.must_stop() {
                return stop;
            }
            let deadline = async {
                match self.deadline() {
                    Some(deadline) => sleep_until(deadline.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                _ = changes.changed() => {}
                () = deadline => {}
            }
        }
    }

    /// Resolves when the allocation differs from `seen`, as after an alert, a verdict, a resize or a
    /// revocation.
    /// An ending is no such change: see [`stopped`](Self::stopped). It is cancel safe.
    pub async fn changed(&self, seen: &pb::Allocation) -> pb::Allocation {
        // It fails only when the sender is gone, and this guard holds one.
        _ = self.state.subscribe().wait_for(|state| state.allocation != *seen).await;
        self.allocation()
    }

    /// [`Client::resize`], at the revision that this guard has last seen.
    pub async fn resize(&self, resize: &Resize) -> Result<Answer, Error> {
        let revision = self.state.borrow().allocation.revision;
        let answer = self.client.resize(&self.id, revision, resize).await?;
        if let Answer::Granted(grant) = &answer {
            // The watch may have brought this revision already, and news after it.
            self.keeper.book.modify(&self.id, |state| {
                if grant.allocation.revision > state.allocation.revision {
                    state.update(grant.allocation.clone(), Instant::now());
                }
            });
            // So that `deadline` shows a longer walltime on return. If this fails, the keeper tries on.
            if self.state.borrow().is_extended() {
                for (sent, renewal) in self.client.renew_timed(&[&self.id], None).await.unwrap_or_default() {
                    self.keeper.book.modify(&self.id, |state| state.renewed(&renewal, sent, Instant::now()));
                }
            }
        }
        Ok(answer)
    }

    /// Releases the resources, whatever other guards they have, and waits for the broker's answer.
    /// After an error nothing renews the lease, so it runs out.
    pub async fn release(mut self) -> Result<(), Error> {
        self.on_drop = OnDrop::Release;
        let result = self.client.finish(&self.id, self.end_reason()).await;
        self.on_drop = OnDrop::Nothing;
        result.map(drop)
    }

    fn end_reason(&self) -> pb::EndReason {
        self.must_stop().map(|stop| stop.end_reason()).unwrap_or_default()
    }

    /// Stops renewing and releases nothing. Have someone [`adopt`](Client::adopt) the allocation before
    /// its lease runs out.
    pub fn detach(mut self) -> pb::Allocation {
        self.on_drop = OnDrop::Nothing;
        self.allocation()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_last = self.keeper.book.leave(&self.id);
        if self.on_drop == OnDrop::Release || (is_last && self.on_drop == OnDrop::ReleaseIfLast) {
            self.keeper.release(self.id.clone(), self.end_reason());
        }
    }
}
