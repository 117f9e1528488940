//! Turns SIGTERM and SIGINT into a request to shut down, and SIGHUP into one to reload.

use std::io::{IsTerminal, stderr};

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A token that either signal cancels. A signal that comes once this has returned is not missed.
pub fn shutdown() -> anyhow::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let token = CancellationToken::new();
    let trigger = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        trigger.cancel();
    });
    Ok(token)
}

pub struct Hangups {
    signal: Signal,
    had_terminal: bool,
}

impl Hangups {
    /// From now on, SIGHUP does not end the program.
    pub fn catch() -> anyhow::Result<Self> {
        Ok(Self {
            signal: signal(SignalKind::hangup()).context("cannot handle SIGHUP")?,
            had_terminal: stderr().is_terminal(),
        })
    }

    /// Waits for a request to reload. The same signal from a terminal that has closed cancels `shutdown`.
    pub async fn next(&mut self, shutdown: &CancellationToken) -> Option<()> {
        shutdown.run_until_cancelled(self.signal.recv()).await??;
        if self.had_terminal && !stderr().is_terminal() {
            shutdown.cancel();
            return None;
        }
        Some(())
    }
}
