//! Turns SIGTERM and SIGINT into a request to shut down, and SIGHUP into one to reload.

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// How shells report a death by signal: this plus its number.
const SIGNALLED: u8 = 128;

/// Resolves at either signal, with the status that a shell would show for it. A signal that comes once this
/// has returned is not missed.
pub fn interruption() -> anyhow::Result<impl Future<Output = ExitCode>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    Ok(async move {
        let kind = tokio::select! {
            _ = terminate.recv() => SignalKind::terminate(),
            _ = interrupt.recv() => SignalKind::interrupt(),
        };
        status(kind)
    })
}

/// Like an [`interruption`], and also at SIGHUP or SIGQUIT, unless that is ignored, as under `nohup`.
pub fn interruption_or_hangup() -> anyhow::Result<impl Future<Output = ExitCode>> {
    let unless_ignored = |kind| {
        let mut caught =
            (!is_ignored(kind)).then(|| signal(kind)).transpose().context("cannot handle a signal")?;
        anyhow::Ok(async move { caught.as_mut()?.recv().await.map(|()| status(kind)) })
    };
    let (hangup, quit) = (unless_ignored(SignalKind::hangup())?, unless_ignored(SignalKind::quit())?);
    let interruption = interruption()?;
    Ok(async move {
        tokio::select! {
            code = interruption => code,
            Some(code) = hangup => code,
            Some(code) = quit => code,
        }
    })
}

fn status(kind: SignalKind) -> ExitCode {
    ExitCode::from(SIGNALLED + kind.as_raw_value() as u8)
}

pub fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1)
}

/// A token that an [`interruption`] cancels.
pub fn shutdown() -> anyhow::Result<CancellationToken> {
    let (interruption, token) = (interruption()?, CancellationToken::new());
    let trigger = token.clone();
    tokio::spawn(async move {
        interruption.await;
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
