//! An agent's own credential: got with a join token, and kept in its state directory.

use std::path::{Path, PathBuf};
use std::time::Duration;

use allotment_access::NewKey;
use allotment_agent::Agent;
use allotment_client::{Brokers, Client, Error, Settings};
use allotment_resources::text::printable;

use crate::args::stored;
use crate::exit::bad_input;

/// Between tries while no broker answers. Each try has its own retries.
const PAUSE: Duration = Duration::from_secs(1);

pub struct NodeCredential {
    flags: Settings,
    node: String,
    agent_id: String,
    path: PathBuf,
}

impl NodeCredential {
    pub fn new(flags: Settings, agent: &Agent) -> Self {
        let agent_id = agent.capacity().agent.as_ref().map(|it| it.id.clone()).unwrap_or_default();
        Self {
            flags,
            agent_id,
            node: agent.name().to_owned(),
            path: agent.credentials_dir().join(stored::SETTINGS),
        }
    }

    /// What the node got by joining stands in for the user's own login.
    pub fn brokers(&self) -> anyhow::Result<Brokers> {
        let file = if self.path.exists() { Some(self.path.clone()) } else { Settings::user_file() };
        self.flags.resolve_with(file.as_deref()).map_err(bad_input)
    }

    /// Joins unless the broker accepts what the node has. It waits for a broker as long as that takes.
    pub async fn join(&self, token: &str) -> anyhow::Result<()> {
        let mut joining = self.flags.clone();
        (joining.token, joining.broker) = (Some(token.to_owned()), Some(self.brokers()?.clone()));
        let brokers =
            joining.resolve_with(None).map_err(|error| bad_input(format_args!("--join: {error}")))?;
        let mut waiting = false;
        loop {
            match self.try_to_join(&brokers, joining.tls_ca.as_deref()).await {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Unreachable { .. })) => {
                    if !std::mem::replace(&mut waiting, true) {
                        tracing::warn!("waiting for a broker to join: {}", printable(&error.to_string()));
                    }
                    tokio::time::sleep(PAUSE).await;
                }
                joined => return joined,
            }
        }
    }

    async fn try_to_join(&self, brokers: &Brokers, tls_ca: Option<&Path>) -> anyhow::Result<()> {
        if self.path.exists() {
            match Client::new(self.brokers()?).caller().await {
                Err(Error::Unauthenticated(_) | Error::Untrusted { .. }) => {}
                // With a certificate, the agent can do its own waiting.
                _ => return Ok(()),
            }
        }
        let (client, NewKey { key, signing_request }) = (Client::new(brokers.clone()), NewKey::generate()?);
        let certificate = client.join(&self.node, &self.agent_id, &signing_request).await?;
        stored::save(&self.path, &client, tls_ca, Some(certificate + &key)).await?;
        tracing::info!("{} has joined, and has a certificate of its own", printable(&self.node));
        Ok(())
    }
}
