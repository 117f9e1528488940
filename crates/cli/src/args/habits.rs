//! Names the right flag for one that is typed out of habit, where the nearest spelling would mislead.

use std::process::ExitCode;

use allotment_resources::text::parse_duration;
use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::{Cli, exit};

/// Slurm's flags, the flag that a command must have for the tip to hold, and the tip.
const FROM_SLURM: [(&[&str], &str, &str); 13] = [
    (&["--time", "-t"], "walltime", "--walltime, with a unit, as in --walltime 30m"),
    (&["--gres", "-G"], "gpus", "--gpus 1 for GPUs, and --resource NAME=COUNT for others"),
    (&["--gpus-per-task", "--gpus-per-node"], "gpus", "--gpus, which in a gang counts for each process"),
    (&["--cpus-per-task", "-c"], "cpus", "--cpus, which in a gang counts for each process"),
    (&["--partition", "-p"], "select", "--select partition=NAME, as a partition is a node's label"),
    (&["--constraint", "-C"], "select", "--select, as in --select 'zone=a and not spot'"),
    (&["--nodes", "-N"], "processes-per-node", "--processes COUNT --processes-per-node 1 for so many nodes"),
    (&["--ntasks", "-n"], "processes", "--processes"),
    (&["--ntasks-per-node"], "processes-per-node", "--processes-per-node"),
    (&["--account", "-A"], "tenant", "--tenant"),
    (&["--reservation"], "booking", "--booking"),
    (&["--licenses", "-L"], "pool", "--pool NAME=COUNT"),
    (&["--dependency", "-d"], "after", "--after, --after-any, --after-failure or --after-each"),
];

/// In place of the error's own words.
pub fn explain(error: &clap::Error) -> Option<String> {
    let Some(ContextValue::String(stray)) = error.get(ContextKind::InvalidArg) else { return None };
    let args: Vec<_> = std::env::args_os().collect();
    if args.windows(2).any(|pair| pair[0] == "--wait" && pair[1] == **stray) {
        return Some(format!("{error}For a timeout, write --wait={stray}."));
    }
    let Some((_, needed, tip)) = FROM_SLURM.iter().find(|(flags, ..)| flags.contains(&stray.as_str())) else {
        let is_of_submit = args.get(1)? == "submit" && error.kind() == ErrorKind::UnknownArgument;
        return is_of_submit.then(|| {
            format!("{error}A script's own flags go after `--`, as in: allot submit train.sh -- {stray}")
        });
    };
    let cli = Cli::command();
    let has_it = cli.find_subcommand(args.get(1)?)?.get_arguments().any(|it| it.get_long() == Some(needed));
    (has_it && error.kind() == ErrorKind::UnknownArgument).then(|| {
        format!(
            "error: unexpected argument '{stray}' found\n\n  tip: here that is {tip}\n\n\
             For Slurm's own commands, see `allot slurm --help`."
        )
    })
}

/// In `run --wait 5m COMMAND`, the timeout would pass for the program.
pub fn catch_stray_timeout() -> Option<ExitCode> {
    let args: Vec<_> = std::env::args_os().skip(1).take_while(|word| word != "--").collect();
    args.first().filter(|&command| command == "run" || command == "exec")?;
    let stray = args.windows(2).find(|pair| pair[0] == "--wait")?[1].to_str()?;
    let matches = Cli::command().ignore_errors(true).try_get_matches().ok()?;
    let program = matches.subcommand()?.1.get_raw("command")?.next()?;
    (program == stray && (stray.parse::<u64>().is_ok() || parse_duration(stray).is_ok())).then(|| {
        exit::report(&exit::bad_input(format_args!(
            "{stray} is no program. For a timeout, write --wait={stray}."
        )))
    })
}
