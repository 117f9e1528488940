//! Runs the calls of a connection on that connection's own task.
//!
//! With a task for each call, as is usual, they move between cores, contend for the connection's lock, and have their
//! answers written one by one. So a call must leave long work to other [threads](crate::threads).

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;

/// Those that hyper has begun, and that have yet to be polled.
#[derive(Clone, Default)]
pub(crate) struct Calls(Arc<Mutex<Vec<BoxFuture<'static, ()>>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Calls {
    /// One that panics ends alone.
    fn execute(&self, call: F) {
        self.0.lock().push(AssertUnwindSafe(call).catch_unwind().map(drop).boxed());
    }
}

impl Calls {
    /// Until `connection` ends.
    pub async fn run_beside<T>(self, connection: impl Future<Output = T>) -> T {
        let (mut connection, mut running) = (pin!(connection), FuturesUnordered::new());
        let mut advance = |context: &mut Context<'_>| {
            running.extend(std::mem::take(&mut *self.0.lock()));
            // Or they would use up the task's budget, and leave none for writing their answers.
            while let Poll::Ready(Some(())) = unconstrained(running.next()).poll_unpin(context) {}
        };
        poll_fn(|context| {
            advance(context);
            let ended = connection.as_mut().poll(context);
            advance(context);
            ended
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;

    use super::*;

    #[tokio::test]
    async fn a_call_that_panics_ends_neither_the_connection_nor_another_call() {
        let (calls, (answer, answered)) = (Calls::default(), tokio::sync::oneshot::channel());
        let connection = async {
            calls.execute(async { panic!("a fault") });
            calls.execute(async { tokio::task::yield_now().map(|()| answer.send(7).unwrap()).await });
            answered.await
        };
        assert_eq!(calls.clone().run_beside(connection).await, Ok(7));
    }
}
