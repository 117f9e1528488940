//! Puts a changed configuration in force: all of it that can change, or none.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use allotment_engine::Engine;

use crate::access::{AccessSettings, Gate, Trust};
use crate::config::Config;
use crate::error::{RunError, StartError};
use crate::profiling::Profiling;

pub struct Reloader {
    /// As the broker started.
    pub(crate) first: Config,
    pub(crate) address: SocketAddr,
    pub(crate) data_dir: PathBuf,
    pub(crate) gate: Arc<Gate>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) profiling: Arc<Profiling>,
}

impl Reloader {
    /// Gives the keys that have changed and need a restart.
    pub async fn reload(&self, config: &Config) -> Result<Vec<&'static str>, StartError> {
        let settings = config.settings()?;
        let rules = config.profiling(settings.heartbeat_period())?;
        // The socket stays open, and with it the need for credentials.
        let access = AccessSettings { socket: self.first.access.socket.clone(), ..config.access.clone() };
        let (address, data_dir, gate) = (self.address, self.data_dir.clone(), self.gate.clone());
        let loading =
            tokio::task::spawn_blocking(move || gate.reload(|| Trust::load(&access, &[address], &data_dir)));
        loading.await.map_err(|_| RunError::Panicked)??;
        self.engine.configure(settings).await;
        self.profiling.configure(rules);
        Ok(self.first.fixed_keys_changed_in(config))
    }
}
