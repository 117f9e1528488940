//! `allot completions`: a shell's completion script.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, print::output};

const EXAMPLES: &str = "\
Examples:
  allot completions bash > ~/.local/share/bash-completion/completions/allot
  allot completions zsh > ~/.zfunc/_allot
  allot completions fish > ~/.config/fish/completions/allot.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics when its writer fails, as a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "allot", &mut script);
    output::print_line(String::from_utf8_lossy(&script).trim_end())
}
