//! The thread that renews a client's leases, releases them, and stands in the queue for it.
//!
//! It has a runtime and a connection of its own, so a launcher that blocks its runtime loses no lease,
//! and one whose runtime is shutting down can still release.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
    time::{sleep, sleep_until},
};

use super::{book::Book, follow::follow, state::State};
use crate::{Client, Error, pb, waiting::Lanes};

/// A burst of new guards costs one pass over the book, and one watch.
pub(super) const GATHER: Duration = Duration::from_millis(20);
/// After a call that failed despite the client's own retries.
pub(super) const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// How long a release may hold up the end of a program. Past it, the lease runs out by itself.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// The thread ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Keeper {
    pub(super) book: Arc<Book>,
    pub(crate) client: Client,
    pub(crate) lanes: Lanes,
    pub(crate) runtime: Handle,
    /// A wait for a release has run out, and none has succeeded since. So many guards wait only once.
    stalled: AtomicBool,
    _alive: oneshot::Sender<()>,
}

impl Keeper {
    /// `client` must not have connected yet, since a connection belongs to the runtime that made it.
    pub(crate) fn start(client: Client) -> Result<Self, Error> {
        let (alive, dropped) = oneshot::channel();
        let (started, start) = mpsc::channel();
        let book = Arc::<Book>::default();
        let work = {
            let (client, book) = (client.clone(), book.clone());
            async move {
                tokio::select! {
                    _ = dropped => {}
                    () = renew(&client, &book) => {}
                    () = follow(&client, &book) => {}
                }
            }
        };
        let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(work);
            }
            Err(error) => _ = started.send(Err(error)),
        };
        let runtime = thread::Builder::new()
            .name("allot-leases".to_owned())
            .spawn(run)
            .and_then(|_| start.recv().map_err(io::Error::other)?)
            .map_err(|error| {
                Error::Local(format!("cannot start the thread that renews leases: {error}").into())
            })?;
        Ok(Self {
            book,
            client,
            lanes: Lanes::default(),
            runtime,
            stalled: AtomicBool::new(false),
            _alive: alive,
        })
    }

    /// Begins to release.
    pub(super) fn release(self: &Arc<Self>, id: String, reason: pb::EndReason) {
        let client = self.client.clone();
        drop(self.see_through(format!("release {id}"), async move { client.finish(&id, reason).await }));
    }

    /// Begins `work`, which goes on whether or not the result is awaited. `task` is for the log.
    pub(crate) fn see_through<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        self: &Arc<Self>,
        task: String,
        work: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let (answer, result) = oneshot::channel();
        let (done, done_later) = oneshot::channel::<()>();
        let (done_at_exit, wait) = mpsc::channel::<()>();
        let keeper = self.clone();
        self.runtime.spawn(async move {
            let result = work.await;
            keeper.stalled.fetch_and(result.is_err(), Ordering::Relaxed);
            if let Err(Err(error)) = answer.send(result) {
                tracing::warn!(%error, "cannot {task}");
            }
            drop((done_at_exit, done));
        });
        // A runtime drops its tasks when it shuts down, as it does when `main` returns. So this one
        // blocks only then, or where there is no runtime to block.
        let wait = WaitOnDrop { keeper: self.clone(), done: wait, until: Instant::now() + EXIT_PATIENCE };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                _ = done_later.await;
                drop(wait);
            });
        }
        async { result.await.map_err(|_| Self::has_ended())? }
    }

    pub(crate) fn has_ended() -> Error {
        Error::Local("the thread that renews leases has ended".to_owned().into())
    }
}

/// Waits for the channel's sender to go.
struct WaitOnDrop {
    keeper: Arc<Keeper>,
    done: mpsc::Receiver<()>,
    until: Instant,
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        let (stalled, patience) =
            (&self.keeper.stalled, self.until.saturating_duration_since(Instant::now()));
        if !stalled.load(Ordering::Relaxed)
            && self.done.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            stalled.store(true, Ordering::Relaxed);
        }
    }
}

/// Renews whatever is due, in shared calls.
async fn renew(client: &Client, book: &Book) {
    loop {
        let (now, mut first) = (Instant::now(), None);
        book.for_each(|state| first = first.into_iter().chain(state.renew_at).min());
        match first {
            None => book.wake_renewer.notified().await,
            Some(due) if due > now => tokio::select! {
                () = sleep_until(due.into()) => {}
                () = async { book.wake_renewer.notified().await; sleep(GATHER).await } => {}
            },
            Some(_) => {
                // One that is half due goes along, so leases of one period soon fall into step.
                let is_near =
                    |state: &State| state.renew_at.is_some_and(|at| at <= now + state.interval() / 2);
                let mut ids = Vec::new();
                book.for_each(|state| ids.extend(is_near(state).then(|| state.allocation.id.clone())));
                match client.renew_timed(&ids, None).await {
                    Ok(renewals) => renewals.iter().for_each(|(sent, renewal)| {
                        book.modify(&renewal.id, |state| state.renewed(renewal, *sent, Instant::now()));
                    }),
                    Err(error) => {
                        tracing::warn!(%error, "cannot renew leases");
                        sleep(PAUSE_AFTER_ERROR).await;
                    }
                }
            }
        }
    }
}
