//! Exit statuses, and how an error becomes one with a message.

use std::{fmt, process::ExitCode};

use allotment_client::{Error as ClientError, pb};
use allotment_resources::text::printable;

use crate::args::habits;
use crate::print::output::{self, ClosedPipe};

pub const BAD_INPUT: u8 = 2;
/// Rejected, though it would fit later; or it has waited until its timeout.
pub const NOT_NOW: u8 = 3;
/// Rejected, and it would not fit an empty cluster.
pub const NEVER: u8 = 4;
/// As `env`, `timeout` and `docker run` say that the failure is their own.
pub const NOT_STARTED: u8 = 125;
/// As a shell says it.
pub const NOT_RUNNABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadInput(String);

/// An error that ends the program with status 2. Any other gives 1.
pub fn bad_input(message: impl fmt::Display) -> anyhow::Error {
    BadInput(message.to_string()).into()
}

pub fn of_rejection(rejection: &pb::Rejection) -> ExitCode {
    let is_final = rejection.kind() == pb::RejectionKind::Never && !rejection.timed_out;
    ExitCode::from(if is_final { NEVER } else { NOT_NOW })
}

/// Prints the error that ended a command, and gives its status.
pub fn report(error: &anyhow::Error) -> ExitCode {
    if error.is::<ClosedPipe>() {
        return ExitCode::SUCCESS;
    }
    // The one limit of a request that only the broker knows.
    let message = format!("error: {error:#}").replacen("request.grace_ms ", "--grace ", 1);
    let client_error = error.downcast_ref::<ClientError>();
    match client_error {
        // A broker's message may quote a user's text, line breaks and all.
        Some(cause) => output::note(format_args!("{}{}", printable(&message), remedy(cause))),
        None => note_lines(&message),
    }
    if error.is::<BadInput>() || matches!(client_error, Some(ClientError::Invalid(_))) {
        ExitCode::from(BAD_INPUT)
    } else {
        ExitCode::FAILURE
    }
}

/// Prints help, the version, or what is wrong with the command line.
pub fn report_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        error.exit();
    }
    note_lines(&habits::explain(error).unwrap_or_else(|| error.to_string()));
    ExitCode::from(BAD_INPUT)
}

fn note_lines(message: &str) {
    message.lines().for_each(|line| output::note(printable(line)));
}

/// What to try, where the broker cannot say or does not know the command line.
fn remedy(error: &ClientError) -> &'static str {
    match error {
        // A broker that has answered, as a standby does, has named its own.
        ClientError::Unreachable { cause, .. } if cause.contains("; ") => "",
        ClientError::Unreachable { outcome_unknown: false, .. } => {
            "; start one with `allot up` or `allot serve`, or name another with --broker or ALLOT_BROKER"
        }
        ClientError::Unreachable { .. } => {
            "; check the broker's log, and the address in --broker or ALLOT_BROKER"
        }
        _ => "",
    }
}
