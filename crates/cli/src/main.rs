//! `allot`: the broker, the agent and the commands that talk to them, in one program.

mod args;
mod commands;
mod exit;
mod print;
mod process;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

use crate::commands::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  allot up                            Start a broker, with this machine as its node
  allot submit --follow -- hostname   Have a node run a command
  allot request --cpus 2 --memory 1G  Ask for resources
  allot watch                         Follow every change
  allot release ID                    Release the resources

Exit status: 0 done, 1 failure, 2 bad input, 3 rejected for now, 4 rejected for good.";

/// A cluster resource broker: agents report what nodes have, launchers ask and release, operators watch.
#[derive(Parser)]
#[command(name = "allot", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    if let Some(code) = allotment_supervisor::run_helper_process() {
        return code;
    }
    if let Some(code) = allotment_slurm::main(&commands::exec::SlurmSteps) {
        return code;
    }
    if let Some(code) = args::habits::catch_stray_timeout() {
        return code;
    }
    // `try_parse` would add a usage line to an error in a file of credentials.
    match Cli::command().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => run(cli.command).unwrap_or_else(|error| exit::report(&error)),
        Err(error) => exit::report_usage(&error),
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    if matches!(command, Command::Serve(_) | Command::Up(_)) {
        process::huge_pages::postpone();
    }
    // Not for `up`, whose agent's children would inherit it.
    if matches!(command, Command::Serve(_)) {
        process::batch_scheduling::when_busy();
    }
    if command.is_heavy() || matches!(command, Command::Agent(_)) {
        raise_open_files_limit();
    }
    let mut builder =
        if command.needs_threads() { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = builder.enable_all().build().context("cannot start the runtime")?;
    let result = runtime.block_on(command.run());
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Each connection takes a descriptor and each evaluator six, and the usual soft limit is 1,024.
fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        print::output::note(format_args!("warning: cannot raise the limit on open files: {error}"));
    }
}
