//! The default directories, which follow the XDG Base Directory specification.

use std::path::PathBuf;

use anyhow::Context;
use etcetera::base_strategy::{BaseStrategy, Xdg};

/// Where a broker keeps its journal: `~/.local/share/allotment/broker`.
pub fn data_dir() -> anyhow::Result<PathBuf> {
    let base = Xdg::new().ok().map(|xdg| xdg.data_dir());
    Ok(base.context("there is no home directory; give --data-dir")?.join("allotment/broker"))
}

/// Where an agent keeps its identity: `~/.local/state/allotment/agent`.
pub fn state_dir() -> anyhow::Result<PathBuf> {
    let base = Xdg::new().ok().and_then(|xdg| xdg.state_dir());
    Ok(base.context("there is no home directory; give --state-dir")?.join("allotment/agent"))
}

/// Where `allot init` puts a broker's certificates and configuration.
pub fn broker_config_dir() -> anyhow::Result<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Ok("/etc/allot/broker".into());
    }
    let base = Xdg::new().ok().map(|xdg| xdg.config_dir());
    Ok(base.context("there is no home directory; give --dir")?.join("allotment/broker"))
}
