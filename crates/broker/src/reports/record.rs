//! Where one report goes, and how far it has come. It is stored as JSON.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use allotment_api::pb;
use allotment_ledger::AllocationId;
use allotment_resources::Name;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// Retries are counted from here.
    pub stored: SystemTime,
    pub deliveries: Vec<Delivery>,
}

impl Record {
    /// The indexes of the deliveries that are still to be made.
    pub fn pending(&self) -> impl Iterator<Item = usize> {
        (0..self.deliveries.len()).filter(|&index| self.deliveries[index].state == State::Pending)
    }

    pub fn is_settled(&self) -> bool {
        self.pending().next().is_none()
    }

    pub fn fail_uploads(&mut self, error: &str) {
        for delivery in
            self.deliveries.iter_mut().filter(|delivery| matches!(delivery.place, Destination::S3(_)))
        {
            (delivery.state, delivery.error) = (State::Failed, error.to_owned());
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Delivery {
    pub place: Destination,
    /// Those whose verdicts go there.
    pub rules: Vec<Name>,
    pub state: State,
    /// The last failure.
    pub error: String,
}

impl Delivery {
    pub fn settle(&mut self, id: AllocationId, outcome: Result<(), impl fmt::Display>) {
        (self.state, self.error) = match outcome {
            Ok(()) => (State::Delivered, String::new()),
            Err(error) => {
                tracing::warn!(%id, "cannot deliver a report to {:?}: {error}", self.place.to_string());
                (State::Failed, error.to_string())
            }
        };
    }

    pub fn show(&self, data_dir: &Path) -> pb::Delivery {
        let location = match &self.place {
            Destination::Local { root, directory } => {
                data_dir.join(root).join(directory).display().to_string()
            }
            Destination::S3(url) => url.clone(),
        };
        let state = match self.state {
            State::Pending => pb::DeliveryState::Pending,
            State::Delivered => pb::DeliveryState::Delivered,
            State::Failed => pb::DeliveryState::Failed,
        };
        pb::Delivery { location, state: state.into(), error: self.error.clone() }
    }
}

/// Each ends in the allocation's id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// With the root of the time, so that the files are found again after the setting has changed. A root
    /// inside the data directory is relative to that, so that a copy of the directory has its own files.
    Local {
        root: PathBuf,
        directory: PathBuf,
    },
    S3(String),
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local { root, directory } => root.join(directory).display().fmt(f),
            Self::S3(url) => url.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Delivered,
    Failed,
}
