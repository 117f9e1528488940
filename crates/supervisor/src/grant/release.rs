//! Releasing a grant, which the wrapper does, or the keeper if the wrapper has died.

use std::{io, time::Duration};

use allotment_client::{Client, pb::EndReason};
use serde::{Deserialize, Serialize};
use tokio::{task::spawn_blocking, time::timeout};

use super::{Cause, Grant};
use crate::Connection;

/// A credential may be in a named pipe that nobody writes to any more.
const READING_PATIENCE: Duration = Duration::from_secs(5);

/// How long a release is tried when an agent would make up for it, and when only the lease's end would.
const HELD_PATIENCE: Duration = Duration::from_secs(2);
const LEASED_PATIENCE: Duration = Duration::from_secs(10);
/// Added when the release waits for verdicts. A hung evaluator takes 15 s, and the client's tries double.
const JUDGING_PATIENCE: Duration = Duration::from_secs(20);

/// What to release, from any process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Release {
    id: String,
    held: bool,
    has_companions: bool,
}

impl Grant {
    pub(crate) fn release(&self) -> Option<Release> {
        self.owned.then(|| Release {
            id: self.allocation.id.clone(),
            held: self.allocation.holder.is_some(),
            has_companions: !self.allocation.companions.is_empty(),
        })
    }
}

impl Release {
    pub fn is_held(&self) -> bool {
        self.held
    }

    /// The broker's history gets the `cause`, if the work was cut off.
    pub async fn send(&self, client: &Client, cause: Option<Cause>) -> Result<(), String> {
        let patience = if self.held { HELD_PATIENCE } else { LEASED_PATIENCE };
        let patience = patience + if self.has_companions { JUDGING_PATIENCE } else { Duration::ZERO };
        let reason = match cause {
            Some(Cause::Walltime) => EndReason::WalltimeOver,
            Some(Cause::Lease) => EndReason::LeaseExpired,
            Some(Cause::Revoked) => EndReason::Revoked,
            Some(Cause::SupervisorDied) => EndReason::Killed,
            Some(Cause::OutOfMemory) => EndReason::OutOfMemory,
            Some(Cause::Ended) | None => EndReason::Released,
        };
        match timeout(patience, client.finish(&self.id, reason)).await {
            Ok(Ok(_) | Err(allotment_client::Error::UnknownAllocation(_))) => Ok(()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("no answer from {}", client.brokers())),
        }
    }

    /// For the keeper, which has no client and no runtime.
    pub fn send_over(&self, connection: Connection, cause: Option<Cause>) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let sent = runtime.block_on(async {
            let client = timeout(READING_PATIENCE, spawn_blocking(|| connection.client())).await??;
            self.send(&client.map_err(io::Error::other)?, cause).await.map_err(io::Error::other)
        });
        runtime.shutdown_background();
        sent
    }

    /// What to tell the user when it is not done.
    pub fn failure_message(&self, cause: &str) -> String {
        let then = if self.held { "the node's agent will release it" } else { "its lease will run out" };
        format!("{} is not released ({cause}); {then}", self.id)
    }
}
