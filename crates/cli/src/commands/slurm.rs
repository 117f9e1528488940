//! `allot slurm`: give this program the names of Slurm's commands.

use std::path::PathBuf;

use anyhow::Context;
use serde_json::json;

use crate::print::output;

const EXAMPLES: &str = "\
It makes links to this program: sbatch, srun, salloc, squeue, sacct, scancel, sinfo, scontrol, sacctmgr and sshare.
Some tools choose Slurm whenever those are on the PATH, so putting the folder there is left to you.

Examples:
  allot slurm install ~/slurm-bin
  allot slurm install /usr/local/bin";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Link Slurm's commands to this program
    #[command(after_help = EXAMPLES)]
    Install {
        /// It is made if need be. Other programs in it are never replaced
        #[arg(value_name = "DIR")]
        dir: PathBuf,

        /// Print JSON, for programs
        #[arg(long)]
        json: bool,

        /// Unused: the commands find the broker as `allot` does
        #[arg(long, hide = true)]
        broker: Option<String>,
    },
}

pub fn run(Args { action: Action::Install { dir, json, .. } }: Args) -> anyhow::Result<()> {
    let dir = std::path::absolute(&dir).with_context(|| format!("{dir:?} is no folder"))?;
    allotment_slurm::install(&dir)?;
    let (text, commands) = (dir.to_string_lossy(), allotment_slurm::COMMANDS);
    if json {
        return output::print_json(&json!({ "directory": text, "commands": commands }));
    }
    let is_on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|it| it == dir);
    output::print_line(format_args!("Linked {} in {dir:?}.", commands.join(", ")))?;
    if !is_on_path {
        output::print_line(format_args!(
            "To use them: export PATH={}:\"$PATH\"",
            crate::print::hint::quoted(&text)
        ))?;
    }
    Ok(())
}
