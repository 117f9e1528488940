//! Logs go to standard error, as text or JSON. `RUST_LOG` filters them, from a default of `info`.

use std::{io, net::SocketAddr};

use allotment_broker::LogFormat;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::print::output;

/// The target of the one record that no filter hides, since programs wait for it.
const READY: &str = "allot::ready";

/// Call it once.
pub fn init(format: LogFormat) {
    init_at(LevelFilter::INFO, format);
}

/// As [`init`], with another default level.
pub fn init_at(level: LevelFilter, format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(level.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter.add_directive(format!("{READY}=info").parse().expect("a valid directive")))
        .with_writer(io::stderr)
        // It would report a closed standard error to standard error, and panic.
        .log_internal_errors(false);
    match format {
        LogFormat::Text => {
            logs.with_ansi(io::IsTerminal::is_terminal(&io::stderr())).with_target(false).init()
        }
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// Says that the broker serves, and where.
pub fn announce(format: LogFormat, address: SocketAddr) {
    match format {
        LogFormat::Text => output::note(format_args!("listening on {address}")),
        LogFormat::Json => tracing::info!(target: READY, "listening on {address}"),
    }
}
