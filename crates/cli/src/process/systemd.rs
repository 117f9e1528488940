//! Tells a service manager how the program stands. Without `NOTIFY_SOCKET`, nothing is sent.

use sd_notify::NotifyState;

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

/// Runs a reload, and says how it went, in the log too. It gives the keys that wait for a restart.
pub async fn reloading(reload: impl Future<Output = anyhow::Result<Vec<&'static str>>>) {
    let began = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(began).collect::<Vec<_>>());
    let outcome = reload.await;
    let status = match &outcome {
        Ok(waiting) if waiting.is_empty() => "reloaded".to_owned(),
        Ok(waiting) => format!("reloaded, except for what needs a restart: {}", waiting.join(", ")),
        Err(error) => format!("cannot reload, so the old settings stay in force: {error:#}"),
    };
    let status = allotment_resources::text::printable(&status);
    match outcome {
        Ok(waiting) if waiting.is_empty() => tracing::info!("{status}"),
        Ok(_) => tracing::warn!("{status}"),
        Err(_) => tracing::error!("{status}"),
    }
    notify(&[NotifyState::Ready, NotifyState::Status(&status)]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}
