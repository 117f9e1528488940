//! The flags and values that the commands about jobs share.

mod tasks;

use std::path::PathBuf;

use allotment_client::{Request, Submission};
use allotment_supervisor::Warning;
use anyhow::Context;

pub use self::tasks::{Array, Target, array, job_id};
use super::{connect::BROKER_VARIABLE, flags};
use crate::exit::bad_input;

/// How a command is to run on its node.
#[derive(clap::Args)]
pub struct WorkArgs {
    /// Start in this directory of the node [default: the current one]
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,

    /// Set a variable, beside those of this shell. Repeat it for more
    #[arg(long, value_name = "K=V", value_parser = flags::pair)]
    env: Vec<(String, String)>,

    /// Give it whole cores of its own, near its GPUs. Its CPUs are rounded up to whole ones
    #[arg(long)]
    pub pin: bool,

    /// Warn the command with a signal, this long before its walltime ends or it is preempted, as in USR1@2m
    #[arg(long, value_name = "SIG@DURATION", value_parser = flags::warning)]
    signal: Option<Warning>,
}

impl WorkArgs {
    pub fn apply(
        &self,
        mut submission: Submission,
        request: Request,
        brokers: String,
    ) -> anyhow::Result<Submission> {
        let directory = std::path::absolute(self.chdir.clone().unwrap_or_else(|| ".".into()));
        let directory = directory.context("cannot tell the current directory; give an absolute --chdir")?;
        let directory =
            directory.to_str().ok_or_else(|| bad_input("the directory's name is not UTF-8; give --chdir"))?;
        submission = submission.directory(directory).env(BROKER_VARIABLE, &brokers);
        submission =
            self.env.iter().fold(submission, |submission, (name, value)| submission.env(name, value));
        if let Some(warning) = self.signal {
            flags::check_warning(warning, request.as_pb())?;
            submission = submission.warn(warning.signal, warning.ahead);
        }
        Ok(submission.pin(self.pin).request(request))
    }
}
