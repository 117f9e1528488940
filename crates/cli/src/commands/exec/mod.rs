//! `allot exec` and `allot shell`: run on whichever nodes are granted, with the streams and the exit status here.

mod forward;
mod route;
mod step;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use allotment_api::pb::{self, JobState};
use allotment_client::{Client, Filter, Request, Submission};
use allotment_resources::text::printable;
use allotment_supervisor::jobs::{CANNOT_FIND, CANNOT_START};
use anyhow::Context;
use serde_json::json;

use self::forward::{Forwards, Ports};
use self::route::Route;
use super::{run::confine, submit};
use crate::args::{
    connect::ClientArgs,
    flags,
    job::WorkArgs,
    request_args::{RequestArgs, help_of_jobs},
    words::Word,
};
use crate::exit::{self, NOT_FOUND, NOT_RUNNABLE, NOT_STARTED, bad_input};
use crate::print::{human, job, json::Json, output, waiting};
use crate::process::signals;

const EXEC: &str = "\
It waits for a grant, and runs one process for each of the request's, as you, with this environment. If one fails, the
others are stopped. Inside a job, and with no request of its own, it runs on that job's nodes. When this command is
gone, the work is stopped after a grace.

Examples:
  allot exec --gpus 1 -- nvidia-smi
  allot exec --cpus 8 -- sort -n
  allot exec --gpus 1 --forward 8888 -- jupyter lab --port 8888
  allot exec --processes 4 --spread -- hostname
  allot exec --per-node -- torchrun train.py          # inside a job
  allot exec --allocation ID --pty -- top

Exit status: the command's, or 128 plus its signal; or 2 bad input, 3 timed out in the queue, 4 it could never run,
124 it was cut off and exited with 0, 125 exec itself failed, 126 the program cannot run, 127 not found.";

const SHELL: &str = "\
It is your login shell on the first node. In it, `allot exec` runs on all the nodes. Leaving it releases the grant.

Examples:
  allot shell --gpus 1 --walltime 2h
  allot shell --cpus 4 --forward 6006
  allot shell --allocation ID --node gpu-02";

const REMOTE_SHELL: &str = "\
Examples:
  allot rsh gpu-02 orted --daemonize";

/// As `timeout` says it.
const CUT_OFF: u8 = 124;
const SIGNALLED: i32 = 128;

#[derive(clap::Args)]
#[command(after_help = EXEC)]
pub struct Args {
    /// Run one process, on the first node, in a terminal
    #[arg(long)]
    pty: bool,

    /// Run one process on each node, for a launcher such as torchrun
    #[arg(long, conflicts_with = "pty")]
    per_node: bool,

    /// Do not put each process's rank before its lines
    #[arg(long)]
    no_labels: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,

    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
#[command(after_help = SHELL, mut_arg("name", |arg| arg.help("What listings call its job [default: shell]")))]
pub struct ShellArgs {
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
#[command(after_help = REMOTE_SHELL)]
pub struct RemoteShellArgs {
    /// A node of the job, by its name or its address
    host: String,

    /// For /bin/sh
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

#[derive(clap::Args)]
#[command(mut_args(help_of_jobs), mut_arg("key", |arg| arg.hide(true)))]
struct Shared {
    /// Run inside this allocation of yours, or on those of its nodes that --node names, and release nothing
    #[arg(long, value_name = "ID", value_parser = flags::text)]
    allocation: Option<String>,

    /// Carry this port of this machine's loopback to the first node's. Repeat it for more
    #[arg(long, value_name = "[LOCAL:]PORT", value_parser = forward::ports)]
    forward: Vec<Ports>,

    /// What listings call its job [default: the program's file name]
    #[arg(long, value_parser = flags::text)]
    name: Option<String>,

    #[command(flatten)]
    work: WorkArgs,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

/// Which processes a step has.
#[derive(Clone, Copy, PartialEq)]
enum Spread {
    EachRank,
    EachNode,
    One { in_terminal: bool },
}

struct Plan {
    work: pb::Work,
    spread: Spread,
    /// Empty for all.
    nodes: Vec<String>,
    has_labels: bool,
    forwards: Forwards,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let spread = match (args.pty, args.per_node) {
        (true, _) => Spread::One { in_terminal: true },
        (_, true) => Spread::EachNode,
        _ => Spread::EachRank,
    };
    Ok(own_status(start(args.shared, args.command, spread, !args.no_labels).await))
}

pub async fn shell(ShellArgs { shared }: ShellArgs) -> anyhow::Result<ExitCode> {
    Ok(own_status(
        start(shared, Vec::new(), Spread::One { in_terminal: io::stdin().is_terminal() }, false).await,
    ))
}

/// What `mpirun` calls in place of `ssh`.
pub async fn remote_shell(RemoteShellArgs { host, words }: RemoteShellArgs) -> anyhow::Result<ExitCode> {
    let (route, id) = Route::of_enclosing_job().context("this works only inside a job")?;
    let allocation = route.allocation(&id).await?;
    let placement = allocation.placements.iter().position(|it| it.address == host || it.node == host);
    let step = pb::Step {
        allocation_id: id,
        placement: placement.with_context(|| format!("{host:?} is no node of this job"))? as u32,
        work: Some(Submission::command(["/bin/sh", "-c", &words.join(" ")]).work().clone()),
        // Its daemon may detach.
        waits_for_leftovers: true,
        ..Default::default()
    };
    Ok(status(
        &step::run(&route, vec![step], step::StreamOptions { has_labels: false, fed: 0..1 }, |_, _| false)
            .await?,
    ))
}

/// Runs the steps of `srun`.
pub struct SlurmSteps;

impl allotment_slurm::Steps for SlurmSteps {
    async fn run(
        &self,
        client: &Client,
        step: allotment_slurm::Step,
        mut failed: impl FnMut(usize, &pb::Ending) -> bool,
    ) -> anyhow::Result<pb::Ending> {
        let enclosing = Route::of_enclosing_job().filter(|(_, id)| *id == step.allocation);
        let route = enclosing.map_or_else(|| Route::Broker(client.clone()), |(route, _)| route);
        let placements = route.allocation(&step.allocation).await?.placements;
        let mut steps = Vec::new();
        for (node, mut work) in step.ranks {
            let placement = placements.iter().position(|it| it.node == node);
            steps.push(pb::Step {
                allocation_id: step.allocation.clone(),
                placement: placement.with_context(|| format!("{node:?} is no node of this job"))? as u32,
                work: Some(std::mem::take(work.work())),
                terminal: (step.has_terminal && steps.is_empty()).then(step::window),
                ..Default::default()
            });
        }
        let options = step::StreamOptions { has_labels: step.has_labels, fed: step.fed };
        step::run(&route, steps, options, &mut failed).await
    }
}

/// Status 1 would pass for the command's.
fn own_status(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| match exit::report(&error) {
        code if code == ExitCode::FAILURE => NOT_STARTED.into(),
        code => code,
    })
}

async fn start(
    mut args: Shared,
    command: Vec<String>,
    spread: Spread,
    has_labels: bool,
) -> anyhow::Result<ExitCode> {
    args.request.load()?;
    let (nodes, connection) = (args.request.nodes().to_vec(), args.connection);
    let mut request = args.request.into_job_request()?;
    if !request.as_pb().key.is_empty() {
        return Err(bad_input(
            "a command that runs here cannot be made safe to repeat; drop --key, or use `allot submit`",
        ));
    }
    let asks_nothing = request
        == Request::new().selector(flags::combined_selector(Vec::new(), &nodes)).user(&request.as_pb().user);
    // The broker does this only for a job that has a command of its own.
    if args.work.pin {
        confine::ask_for_cores(request.as_pb_mut(), None);
    }
    let is_confined = confine::insists(request.as_pb());
    let name =
        args.name.or_else(|| Some(printable(command.first()?.rsplit('/').next()?.trim()).into_owned()));
    let submission = Submission::command(command).name(name.unwrap_or_else(|| "shell".to_owned()));
    let mut submission = args.work.apply(submission, request, connection.brokers.to_string())?;
    let work = submission.as_pb_mut().work.take().unwrap_or_default();
    let mut plan = Plan { work, spread, nodes, has_labels, forwards: Forwards::bind(&args.forward).await? };

    let (client, enclosing) = (connection.client(), Route::of_enclosing_job());
    let joined = match (args.allocation, enclosing) {
        (Some(_), _) if !asks_nothing => {
            return Err(bad_input(
                "--allocation runs in what is granted already; of a request's flags it takes only --node",
            ));
        }
        (Some(id), Some((route, own))) if id == own => Some((route, id)),
        (Some(id), _) => Some((Route::Broker(client.clone()), id)),
        (None, enclosing) => enclosing.filter(|_| asks_nothing),
    };
    if let Some((route, id)) = joined {
        return Ok(status(&plan.run(&route, &route.allocation(&id).await?).await?));
    }

    let interruption = signals::interruption_or_hangup()?;
    let hold = match client.submit_interactive(&submission).await?.into_result() {
        Ok(hold) => hold,
        Err(rejected) => {
            let note = |json| {
                output::note(json);
                Ok(())
            };
            return submit::rejected(&rejected, is_confined, connection.json.then_some(note), false);
        }
    };
    let say_why = async |job: pb::Job| {
        let queue = client.queue(&Filter::new().tenant(job.tenant).user(job.user)).await.unwrap_or_default();
        let why = queue.iter().find(|it| it.job_id == job.id).map_or(job.reason, waiting::why);
        output::tell(&format!("waiting as job {}: {why}", job.id));
    };
    let allocation = tokio::select! {
        code = interruption => {
            hold.cancel().await;
            return Ok(code);
        }
        granted = hold.grant(say_why) => match granted? {
            Ok(allocation) => allocation,
            Err(job) => {
                match connection.json {
                    true => output::note(json!({ "job": Json(&job) })),
                    false => output::tell(&format!("job {} got no grant: {}", job.id, job::standing(&job))),
                }
                return Ok(if job.state() == JobState::Failed { exit::NOT_NOW } else { NOT_STARTED }.into());
            }
        },
    };
    plan.nodes.clear();
    let route = Route::Broker(client);
    let ((), ending) = hold.run(async { anyhow::Ok(((), plan.run(&route, &allocation).await?)) }).await?;
    Ok(status(&ending))
}

impl Plan {
    async fn run(&self, route: &Route, allocation: &pb::Allocation) -> anyhow::Result<pb::Ending> {
        let (id, all) = (printable(&allocation.id), human::nodes_of(allocation));
        if let Some(stray) = self.nodes.iter().find(|&name| !human::nodes(allocation).contains(&**name)) {
            return Err(bad_input(format_args!(
                "{id} has nothing on {stray:?}; its nodes are [{}]",
                printable(&all)
            )));
        }
        let (mut steps, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for (placement, it) in (0..).zip(&allocation.placements) {
            let ranks = match self.spread {
                _ if !self.nodes.is_empty() && !self.nodes.contains(&it.node) => Vec::new(),
                Spread::EachRank => (0..it.processes.max(1).unsigned_abs()).map(Some).collect(),
                Spread::EachNode => Vec::from_iter(seen.insert(&it.node).then_some(None)),
                Spread::One { .. } => Vec::from_iter(steps.is_empty().then_some(None)),
            };
            steps.extend(ranks.into_iter().map(|local_rank| pb::Step {
                allocation_id: allocation.id.clone(),
                placement,
                work: Some(self.work.clone()),
                local_rank,
                terminal: (self.spread == Spread::One { in_terminal: true }).then(step::window),
                ..Default::default()
            }));
        }
        let first =
            steps.first().cloned().ok_or_else(|| bad_input(format_args!("{id} has no node to run on")))?;
        let is_gang = steps.len() > 1;
        let options = step::StreamOptions { has_labels: self.has_labels && is_gang, fed: 0..1 };
        let stops_the_others = |rank, _: &pb::Ending| {
            is_gang
                .then(|| output::tell(&format!("rank {rank} has failed, so the others are stopped")))
                .is_some()
        };
        tokio::select! {
            ending = step::run(route, steps, options, stops_the_others) => ending,
            never = self.forwards.serve(route, &first) => match never {},
        }
    }
}

/// It says why, unless the command's own status does.
fn status(ending: &pb::Ending) -> ExitCode {
    let is_own = matches!(ending.state(), JobState::Succeeded | JobState::Failed);
    if !is_own || !ending.reason.is_empty() {
        output::tell(&human::join(
            ": ",
            [human::when(!is_own, &ending.state().word_or_unknown()), ending.reason.clone()],
        ));
    }
    let is_of_program = |words| ending.reason.starts_with(words);
    ExitCode::from(match ending.signal.map(|signal| SIGNALLED + signal).or(ending.exit_code) {
        Some(0) if !is_own => CUT_OFF,
        Some(code) => code as u8,
        None if is_of_program(CANNOT_FIND) => NOT_FOUND,
        None if is_of_program(CANNOT_START) => NOT_RUNNABLE,
        None => NOT_STARTED,
    })
}
