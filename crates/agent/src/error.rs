//! Why an agent does not start, or stops.

use std::io;
use std::path::PathBuf;

use allotment_client::Brokers;
use allotment_resources::text::printable;

use crate::EvaluatorError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot report this node: {}", printable(.0))]
    Invalid(String),

    #[error(
        "CUDA_VISIBLE_DEVICES {problem} {entry:?}; list each device once, by index or by UUID, or pass \
         --gpus 0 to offer none"
    )]
    VisibleDevices { entry: String, problem: &'static str },

    #[error(transparent)]
    Evaluator(#[from] EvaluatorError),

    #[error("cannot measure {}: {cause}; give --scratch-dir a directory, or set --scratch", dir.display())]
    Scratch { dir: PathBuf, cause: io::Error },

    #[error("cannot detect this machine's {what}: {cause}; set {flags}")]
    Detection { what: &'static str, cause: String, flags: &'static str },

    #[error("--confine is on, and this node cannot confine: {0}")]
    CannotConfine(String),

    #[error("cannot start the thread that watches this machine: {0}")]
    Thread(io::Error),

    #[error("cannot keep the node's identity in {}: {cause}; give --state-dir a writable directory", dir.display())]
    StateDir { dir: PathBuf, cause: io::Error },

    #[error(
        "another agent is already reporting the node {} from the state directory {}; stop it, or give this \
         one another --name",
        printable(name),
        dir.display()
    )]
    Running { name: String, dir: PathBuf },

    #[error(
        "another agent already offers this machine's {what}{}",
        brokers.as_ref().map(|brokers| format!(", through the broker at {brokers}")).unwrap_or_default()
    )]
    Offered { what: String, brokers: Option<Brokers> },

    #[error(
        "{} does not hold an identity; restore it, or delete it to make a new one, which can take the \
         node's name once the node is lost or removed",
        file.display()
    )]
    DamagedIdentity { file: PathBuf },

    #[error(
        "the broker refused this agent, whose identity is in the state directory {}: {}",
        state_dir.display(),
        printable(message)
    )]
    Refused { message: String, state_dir: PathBuf },

    #[error("the broker refused this agent: {}; a node gets a credential of its own with --join TOKEN", printable(.0))]
    Denied(String),

    #[error("the broker cannot accept this node's report: {}", printable(.0))]
    Unacceptable(String),
}

impl Error {
    /// Whether the flags or the environment are at fault.
    pub fn is_bad_input(&self) -> bool {
        matches!(
            self,
            Self::Invalid(_)
                | Self::Evaluator(_)
                | Self::VisibleDevices { .. }
                | Self::Scratch { .. }
                | Self::Unacceptable(_)
        )
    }
}
