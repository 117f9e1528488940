//! The list of commands. Each module has its flags, its examples and its `run`.

mod agent;
mod allocations;
mod autoscale;
mod backup;
mod bench;
mod book;
mod bookings;
mod cancel;
mod cert;
mod change_job;
mod completions;
mod demand;
mod demo;
mod drain;
mod each;
mod enter;
mod env;
pub mod exec;
mod init;
mod jobs;
mod join;
mod login;
mod logs;
mod nodes;
mod pool;
mod queue;
mod quota;
mod release;
mod remove;
mod renew;
mod report;
mod request;
mod resize;
mod restore;
mod revoke;
pub mod run;
mod serve;
mod simulate;
mod slurm;
mod status;
mod submit;
mod token;
mod top;
mod unbook;
mod undrain;
mod up;
mod usage;
mod wait;
mod watch;
mod whoami;

use std::process::ExitCode;

use allotment_client::JobAction;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the life of the program")]
pub enum Command {
    /// Start a broker and this machine's agent, with no configuration
    Up(up::Args),
    /// Run a broker
    Serve(serve::Args),
    /// Report this machine to a broker, and keep it registered
    Agent(agent::Args),
    /// Make the certificates and first tokens of a broker that other machines can reach
    Init(init::Args),
    /// Keep a broker's address and a token for later commands
    Login(login::Args),
    /// Have the cluster run a command or a script, and leave
    Submit(submit::Args),
    /// List jobs, or show one with its tasks
    Jobs(jobs::Args),
    /// Print what a job has printed
    Logs(logs::Args),
    /// Wait until jobs have ended
    Wait(wait::Args),
    /// Start no more tasks of a job
    #[command(after_help = change_job::HOLD)]
    Hold(change_job::Args),
    /// Let a held job go on
    #[command(after_help = change_job::RESUME)]
    Resume(change_job::Args),
    /// Run a job's tasks again that have ended without success
    #[command(after_help = change_job::RETRY)]
    #[command(mut_arg("ids", |arg| arg.value_name("ID[_INDEX]").help("Jobs, or single tasks")))]
    Retry(change_job::Args),
    /// Run a command on whichever nodes are granted, with its input and output here
    Exec(exec::Args),
    /// Open a shell on whichever node is granted
    Shell(exec::ShellArgs),
    /// Run a command on a node of the job that this is in, as mpirun does through it
    #[command(hide = true)]
    Rsh(exec::RemoteShellArgs),
    /// Install sbatch, squeue and the other commands of Slurm, which then speak to Allotment
    Slurm(slurm::Args),
    /// Run a command on this machine, in resources that are released when it has ended
    Run(run::Args),
    /// Print the variables that describe this node's share of an allocation
    Env(env::Args),
    /// Move a process that you have started into an allocation's cgroup
    Enter(enter::Args),
    /// Ask for resources
    Request(request::Args),
    /// Release allocations
    #[command(alias = "add-back")]
    Release(release::Args),
    /// Cancel or signal jobs, or take requests out of the queue
    Cancel(cancel::Args),
    /// Renew leases
    Renew(renew::Args),
    /// Release a part of an allocation, grow it, or extend its walltime
    Resize(resize::Args),
    /// Keep resources for a span of time
    Book(book::Args),
    /// List bookings and scheduled drains
    Bookings(bookings::Args),
    /// Cancel a booking or a scheduled drain
    Unbook(unbook::Args),
    /// Sum up the broker and its cluster
    Status(status::Args),
    /// Show the cluster live, in the terminal
    Top(top::Args),
    /// List nodes and what they have free, or show one with its history
    Nodes(nodes::Args),
    /// List live allocations, or show one with its history
    Allocations(allocations::Args),
    /// List waiting requests: their places, why they wait, and when they may start
    Queue(queue::Args),
    /// Show what waits for nodes, by what it asks of them
    Demand(demand::Args),
    /// Start machines for what waits, and stop idle ones
    Autoscale(autoscale::Args),
    /// Show CPU-hours and GPU-hours, granted and used, by tenant and period
    Usage(usage::Args),
    /// Show what an allocation has used, and what its rules have found
    Report(report::Args),
    /// Print each change to the ledger, one to a line
    Watch(watch::Args),
    /// Stop new grants on a node, now or later; its live ones stand
    Drain(drain::Args),
    /// Let a drained node get grants again
    Undrain(undrain::Args),
    /// Forget a node
    Remove(remove::Args),
    /// Tell an allocation's holder to stop, or end the allocation by force
    Revoke(revoke::Args),
    /// Manage cluster-wide pools, such as licences
    Pool(pool::Args),
    /// Set and show tenants' limits and defaults
    Quota(quota::Args),
    /// Make, list and revoke tokens
    Token(token::Args),
    /// Make and revoke client certificates
    Cert(cert::Args),
    /// Say whom the broker takes you for
    Whoami(whoami::Args),
    /// Copy the ledger of a live broker into a file
    Backup(backup::Args),
    /// Make a new data directory from a backup
    Restore(restore::Args),
    /// Replay a trace through the real ledger, or through a live broker
    Simulate(simulate::Args),
    /// Measure how many durable grants and releases a broker does
    Bench(bench::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

impl Command {
    /// Whether it wants every core and many connections. The others start sooner on one thread.
    pub fn is_heavy(&self) -> bool {
        matches!(self, Self::Up(_) | Self::Serve(_) | Self::Simulate(_) | Self::Bench(_))
    }

    pub fn needs_threads(&self) -> bool {
        self.is_heavy() && !matches!(self, Self::Bench(args) if args.is_one_stream())
    }

    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let done = match self {
            // These have exit statuses of their own.
            Self::Run(args) => return run::run(args).await,
            Self::Submit(args) => return submit::run(args).await,
            Self::Wait(args) => return wait::run(args).await,
            Self::Hold(args) => return change_job::run(args, JobAction::Hold).await,
            Self::Resume(args) => return change_job::run(args, JobAction::Resume).await,
            Self::Retry(args) => return change_job::run(args, JobAction::Retry).await,
            Self::Exec(args) => return exec::run(args).await,
            Self::Shell(args) => return exec::shell(args).await,
            Self::Rsh(args) => return exec::remote_shell(args).await,
            Self::Request(args) => return request::run(args).await,
            Self::Release(args) => return release::run(args).await,
            Self::Cancel(args) => return cancel::run(args).await,
            Self::Renew(args) => return renew::run(args).await,
            Self::Resize(args) => return resize::run(args).await,
            Self::Drain(args) => return drain::run(args).await,
            Self::Book(args) => return book::run(args).await,
            Self::Jobs(args) => jobs::run(args).await,
            Self::Logs(args) => logs::run(args).await,
            Self::Bookings(args) => bookings::run(args).await,
            Self::Unbook(args) => unbook::run(args).await,
            Self::Up(args) => up::run(args).await,
            Self::Serve(args) => serve::run(args).await,
            Self::Agent(args) => agent::run(args).await,
            Self::Env(args) => env::run(args).await,
            Self::Enter(args) => enter::run(args).await,
            Self::Queue(args) => queue::run(args).await,
            Self::Demand(args) => demand::run(args).await,
            Self::Autoscale(args) => autoscale::run(args).await,
            Self::Quota(args) => quota::run(args).await,
            Self::Usage(args) => usage::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Nodes(args) => nodes::run(args).await,
            Self::Allocations(args) => allocations::run(args).await,
            Self::Report(args) => report::run(args).await,
            Self::Watch(args) => watch::run(args).await,
            Self::Undrain(args) => undrain::run(args).await,
            Self::Remove(args) => remove::run(args).await,
            Self::Revoke(args) => revoke::run(args).await,
            Self::Pool(args) => pool::run(args).await,
            Self::Slurm(args) => slurm::run(args),
            Self::Init(args) => init::run(args),
            Self::Login(args) => login::run(args).await,
            Self::Token(args) => token::run(args).await,
            Self::Cert(args) => cert::run(args).await,
            Self::Whoami(args) => whoami::run(args).await,
            Self::Top(args) => top::run(args).await,
            Self::Backup(args) => backup::run(args).await,
            Self::Restore(args) => restore::run(args).await,
            Self::Simulate(args) => simulate::run(args).await,
            Self::Bench(args) => bench::run(args).await,
            Self::Completions(args) => completions::run(args),
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use crate::Cli;

    #[test]
    fn flags_do_not_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let cli = Cli::command();
        let nested = cli.get_subcommands().flat_map(|command| command.get_subcommands());
        for command in cli.get_subcommands().chain(nested).filter(|command| !command.has_subcommands()) {
            let help = command.get_after_help().or(command.get_after_long_help());
            let help = help.map(ToString::to_string).unwrap_or_default().replace("\\\n", " ");
            let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  allot ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                let words = shlex::split(example).expect(example);
                let words = words.into_iter().take_while(|word| word != "|" && word != ">");
                if let Err(error) = Cli::command().try_get_matches_from(words) {
                    panic!("{example}: {error}");
                }
            }
        }
    }
}
