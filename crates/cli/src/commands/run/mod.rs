//! `allot run`: take resources, run a command in them, and release them when its whole tree has ended.

mod ask;
pub mod confine;
mod container;
mod launch;
mod nested;
pub mod place;
mod summary;
pub mod variables;

use std::{cell::OnceCell, ffi::OsString, io, process::ExitCode};

use allotment_api::pb;
use allotment_client::{Request, Rule};
use allotment_supervisor::{Connection, Error, Exit, Machine, Warning, Wrapper};
use anyhow::Context;

use self::{
    ask::LEASE,
    container::Runtime,
    launch::{Halt, Launch, Wish},
    summary::Summary,
};
use crate::{
    args::{connect::ClientArgs, flags, request_args::RequestArgs},
    exit::{self, NOT_FOUND, NOT_RUNNABLE, NOT_STARTED, bad_input},
    print::output,
};

const EXAMPLES: &str = "\
Beside its node's agent, a command keeps its grant through any outage of the broker. With --ttl or
--preemptible, on an ephemeral node, or with no agent here, it holds a lease, and is stopped if that
cannot be renewed. Inside another run, it shares that one's grant, and asks only for what that lacks.

Examples:
  allot run --cpus 4 --memory 16G -- make -j4
  allot run --gpus 1 --walltime 72h -- python train.py
  allot run --gpus 1 --wait -- python train.py
  allot run --cpus 8 --memory 32G --pin -- ./solve
  allot run --gpus 1 --walltime 24h --signal USR1@5m --grace 1m -- python train.py
  allot run --cpus 8 --profile -- ./analyse
  allot run --pool matlab=1 -- matlab -batch fit
  allot run --allocation ID -- torchrun train.py
  allot run --gpus 2 -- docker run --rm IMAGE

Exit status: the command's; or 2 bad input, 3 rejected for now or timed out, 4 rejected for good,
124 it was cut off and exited with 0, 125 run itself failed, 126 the program cannot run, 127 not found.";

const EVERY_RULE: &str = "ProfilerReport";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Take the resources on any nodes, for a command that starts its own remote work. It still runs here:
    /// `allot exec` runs on the nodes that are granted
    #[arg(long)]
    any_node: bool,

    /// Run inside this allocation, with this node's share of it, and release nothing
    #[arg(long, value_name = "ID", value_parser = flags::text, conflicts_with_all = ["any_node", "dry_run"])]
    allocation: Option<String>,

    /// With --allocation, which of its parts, where this node has several; they count from 0
    #[arg(long, value_name = "N", requires = "allocation")]
    part: Option<u16>,

    /// For a script that starts containers with $ALLOT_CONTAINER_ARGS: their runtime
    #[arg(long, value_name = "NAME", ignore_case = true)]
    container_runtime: Option<container::Kind>,

    /// When the command exits, stop what it has left running, such as a daemon, and do not wait for it
    #[arg(long)]
    stop_leftovers: bool,

    /// Give it whole cores of its own, near its GPUs. Its CPUs are rounded up to whole cores
    #[arg(long)]
    pin: bool,

    /// Warn the command with a signal, this long before its walltime ends or it is preempted, as in USR1@2m
    #[arg(long, value_name = "SIG@DURATION", value_parser = flags::warning)]
    signal: Option<Warning>,

    /// Sum up what was used when the command ends. Without other rules, it adds ProfilerReport
    #[arg(long)]
    profile: bool,

    /// Say whether it would be granted, and neither take nor run anything
    #[arg(long)]
    dry_run: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    Ok(match launch(args).await {
        Ok(exit) | Err(Halt::Signalled(exit)) => exit.imitate(),
        Err(Halt::Answered(code)) => code,
        // Status 1 would pass for the command's.
        Err(Halt::Failed(error)) => match exit::report(&error) {
            code if code == ExitCode::FAILURE => ExitCode::from(match error.downcast_ref() {
                Some(Error::NotStarted { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => NOT_FOUND,
                Some(Error::NotStarted { .. }) => NOT_RUNNABLE,
                _ => NOT_STARTED,
            }),
            code => code,
        },
    })
}

async fn launch(args: Args) -> Result<Exit, Halt> {
    let Args { any_node, profile, dry_run, command, mut request, connection, .. } = args;
    request.load()?;
    let nodes = request.nodes().to_vec();
    // A preempted lease is not renewed, and has at least two thirds of its period left.
    request.lease_if_preemptible(
        LEASE.max(args.signal.map(|it| it.ahead.saturating_mul(2)).unwrap_or_default()),
    );
    let mut request = request.into_request()?;
    args.signal.map(|warning| flags::check_warning(warning, request.as_pb())).transpose()?;
    if args.allocation.is_some() {
        check_only_a_node(&request, &nodes)?;
    } else if profile && request.as_pb().profiler_rules.is_empty() {
        request = request.rule(Rule::builtin(EVERY_RULE));
    }
    let summary = match (profile, connection.json) {
        (false, _) => Summary::Findings,
        (true, false) => Summary::Text,
        (true, true) => Summary::Json,
    };
    let name = format!("{:016x}", rand::random::<u64>());
    let mut runtime = Runtime::of(&command, args.container_runtime, &name);
    if let Some(runtime) = &mut runtime {
        runtime.has_asked_for_cpus = names_cpus(request.as_pb());
        // This also lets rootless Podman start its lasting helper outside the tree.
        let listed = runtime.containers_of_run().list(None);
        if let Some(number) = listed.as_ref().err().and_then(|error| error.not_started)
            && runtime.insert_at.is_some()
        {
            let (program, cause) =
                (command[0].to_string_lossy().into(), io::Error::from_raw_os_error(number));
            return Err(Error::NotStarted { program, cause }.into());
        }
        listed.context("cannot list containers, and so could not stop them")?;
    }
    let machine = Machine::this();
    let wrapper =
        Wrapper::new(&machine, Connection::new(&connection.brokers, &connection.flags), output::tell)?;
    let (client, json) = (connection.client(), connection.json);
    let launch = Launch {
        wrapper,
        client,
        connection,
        machine,
        runtime,
        name,
        command,
        summary,
        stop_leftovers: args.stop_leftovers,
        pin: args.pin,
        insists: confine::insists(request.as_pb()),
        warning: args.signal,
        mark: OnceCell::new(),
    };
    match args.allocation {
        Some(id) => launch.join(&id, nodes.first().map(String::as_str), args.part).await,
        None => launch.own(request, &Wish { nodes, any_node, dry_run, json }).await,
    }
}

fn names_cpus(request: &pb::ResourceRequest) -> bool {
    let threads = request.job.and_then(|job| job.threads_per_process);
    request.cpu_millis.or(request.max_cpu_millis).or(threads).is_some()
        || request.parts.iter().any(names_cpus)
}

fn check_only_a_node(request: &Request, nodes: &[String]) -> anyhow::Result<()> {
    let selector = flags::combined_selector(Vec::new(), nodes);
    if nodes.len() > 1 {
        Err(bad_input("--allocation runs on one node; give --node once"))
    } else if *request != Request::new().selector(selector).user(&request.as_pb().user) {
        Err(bad_input(
            "--allocation runs in what is granted already; of a request's flags it takes only --node",
        ))
    } else {
        Ok(())
    }
}
