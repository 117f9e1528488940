//! `srun`: run a step, in the enclosing job or in a job of its own.

use std::collections::HashSet;
use std::ffi::OsString;
use std::time::Duration;

use allotment_client::pb::{self, JobState};
use allotment_client::{Client, JobFilter, Submission};
use anyhow::{Context as _, anyhow, bail, ensure};
use itertools::Itertools;
use nix::sys::signal::{Signal, raise};

use super::context::{Context, VARIABLE, Variables, named, text};
use super::need::Need;
use super::salloc::{Held, acquire};
use super::shape::Counts;
use super::shim::{Task, file_name};
use super::slots::{self, Share};
use super::{ADVISORY, HONOURED, REFUSED, Step, Steps, directory, export, request, variables};
use crate::look::rows::{self, Target};
use crate::text::options::{Options, Table, warn_of};
use crate::text::{hostlist, time, values};
use crate::{client, explain, print, tell};

/// An interrupt always goes to the tasks at once, which is what `--quit-on-interrupt` and `--disable-status` ask for.
const TABLE: Table = Table {
    operands: "COMMAND [ARGUMENTS...]",
    honoured: &[
        HONOURED,
        "cpu-bind|cpu_bind= e,error= exact export= I,immediate? i,input= jobid= K,kill-on-bad-exit? l,label mpi= open-mode= o,output=
         overlap E,preserve-env pty? quit-on-interrupt r,relative= u,unbuffered X,disable-status",
    ],
    advisory: &[ADVISORY, "accel-bind= compress? msg-timeout= resv-ports? slurmd-debug= T,threads= W,wait="],
    refused: &[REFUSED, "bcast? bcast-exclude= epilog= het-group= multi-prog Z,no-allocate prolog= send-libs? task-epilog= task-prolog= test-only x11?"],
    status: 255,
};
const VARIABLES: &str = "SRUN_CPUS_PER_TASK:cpus-per-task SRUN_EXPORT_ENV:export SRUN_ERROR:error SRUN_INPUT:input SRUN_OUTPUT:output
    SLURM_LABELIO:label SLURM_KILL_BAD_EXIT:kill-on-bad-exit SLURM_OVERLAP:overlap SLURM_MPI_TYPE:mpi SLURM_OPEN_MODE:open-mode";
/// In a job, these were the job's to say.
const OF_JOBS: &str = "account begin constraint dependency hold licenses mem mem-per-cpu mem-per-gpu nice partition priority reservation tmp";
/// Between looks for free CPUs, at first and at most.
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

pub async fn run(words: Vec<OsString>, steps: &impl Steps) -> anyhow::Result<u8> {
    let (given, command) = TABLE.read(words, true)?;
    let (enclosing, mut options) = (Context::enclosing(), TABLE.read_variables(VARIABLES).then(given));
    let named_job = options
        .get("jobid")
        .map(str::to_owned)
        .or(std::env::var("SLURM_JOB_ID").ok().filter(|_| std::env::var_os(VARIABLE).is_none()));
    if enclosing.is_none() && named_job.is_none() && std::env::var_os(VARIABLE).is_none() {
        options = TABLE
            .read_variables(&variables("SLURM", "NTASKS:ntasks NNODES:nodes NTASKS_PER_NODE:ntasks-per-node"))
            .then(options);
    }
    TABLE.check(&options)?;
    match options.get("mpi") {
        Some("list") => return print("MPI plugin types are...\n\tnone\n").map(|()| 0),
        Some(kind) if kind != "none" => {
            bail!("Allotment cannot honour --mpi={kind}; start MPI programs with mpirun")
        }
        _ => {}
    }
    if options.list("cpu-bind").iter().any(|it| !["q", "quiet", "v", "verbose", "no", "none"].contains(it)) {
        warn_of("--cpu-bind");
    }
    let name =
        command.first().context("No command given to execute.")?.rsplit('/').next().unwrap_or_default();
    let mut client = client()?;
    if enclosing.is_some() {
        // The job shows that there is a broker, so one that refuses is being restarted.
        client = Client::builder(client.brokers().clone()).first_contact_timeout(Duration::MAX).build();
    }
    let mut run = Run { client: &client, options: &options, command: &command, name, variables: Vec::new() };
    let joined = match (enclosing, named_job) {
        (Some(context), id) if id.as_ref().is_none_or(|it| *it == context.id.to_string()) => Some(context),
        (_, Some(id)) => {
            let mut context = join(&client, &id).await?;
            run.variables = context.take_variables();
            Some(context)
        }
        _ => None,
    };
    if let Some(context) = joined {
        warn_of(
            &OF_JOBS
                .split(' ')
                .filter(|it| options.has(it))
                .map(|it| format!("--{it} for a step"))
                .join(", "),
        );
        let limit = options.read("time", time::limit)?.flatten().map(Duration::from_secs);
        return run.step(context, Counts::of(&options)?, limit, steps).await.map(|it| it.0);
    }

    let Held { job, mut context } = acquire(&client, &options, name, "Unable to allocate resources").await?;
    run.variables = context.take_variables();
    // The job was made to measure.
    Ok(job.run(run.step(context, Counts::default(), None, steps)).await?.0)
}

fn failure_status(ending: &pb::Ending) -> u8 {
    ending.signal.map_or(ending.exit_code().max(1), |signal| 128 + signal) as u8
}

/// The context of a running job that this process is not in.
async fn join(client: &Client, id: &str) -> anyhow::Result<Context> {
    let refuse = |why: String| anyhow!("Unable to confirm allocation for job {id}: {why}");
    let targets = [Target::read(id)?];
    let jobs = rows::fetch(client, JobFilter::new().with_work(true), &targets, &[JobState::Running])
        .await
        .map_err(|it| refuse(explain(&it)))?;
    let rows = rows::of(&jobs, &targets, false);
    let row = rows.first().ok_or_else(|| refuse("Job is pending execution, or has ended".to_owned()))?;
    let mut context = row
        .script()
        .map(|it| it.context)
        .unwrap_or_else(|| Context { is_by_task: true, ..Context::default() });
    (context.job, context.id, context.index) = (row.job.id, row.task.number, row.index());
    let allocation = client
        .allocation(&row.attempt().map(|it| it.allocation_id.clone()).unwrap_or_default())
        .await?
        .allocation;
    context.place_in(&allocation.unwrap_or_default());
    Ok(context)
}

struct Run<'a> {
    client: &'a Client,
    options: &'a Options,
    command: &'a [String],
    name: &'a str,
    /// The job's, where this process lacks them.
    variables: Variables,
}

impl Run<'_> {
    /// Gives the highest status of its tasks, and the first failure.
    async fn step(
        &self,
        context: Context,
        counts: Counts,
        limit: Option<Duration>,
        steps: &impl Steps,
    ) -> anyhow::Result<(u8, pb::Ending)> {
        /// Each is a stream, and a process of its node's agent.
        const MOST_TASKS: u32 = 8192;
        let (options, failed) = (self.options, format!("Unable to create step for job {}", context.id));
        let need = Need::new(&context, &counts, options).with_context(|| failed.clone())?;
        ensure!(
            need.tasks <= MOST_TASKS,
            "{failed}: a step may have {MOST_TASKS} tasks; start one on each node, which starts the others"
        );
        ensure!(
            need.place(&slots::all_free(&context.nodes)).is_some(),
            "{failed}: More processors or GPUs requested than permitted"
        );
        let (mut pause, mut has_told) = (PAUSES.0, options.has("quiet"));
        let (number, shares) = loop {
            let taken =
                slots::take(&context.slots, &context.nodes, options.has("overlap"), |free| need.place(free));
            if let Some(taken) = taken.with_context(|| failed.clone())? {
                break taken;
            }
            ensure!(!options.has("immediate"), "{failed}: Requested nodes are busy");
            if pause == PAUSES.1 && !std::mem::replace(&mut has_told, true) {
                tell(&format!(
                    "Job {} step creation temporarily disabled, retrying (Requested nodes are busy)",
                    context.id
                ));
            }
            tokio::time::sleep(pause).await;
            pause = PAUSES.1.min(pause * 2);
        };
        if let Some(limit) = limit {
            tokio::spawn(async move {
                tokio::time::sleep(limit).await;
                tell("error: the step is cancelled DUE TO TIME LIMIT");
                _ = raise(Signal::SIGTERM);
            });
        }
        let ranks = self.ranks(&context, &counts, &need, number, &shares)?;
        let nodes = ranks.iter().map(|it| it.0.clone()).collect_vec();
        let (mut status, kills) = (0, options.get("kill-on-bad-exit").is_some_and(|it| it != "0"));
        let mut report = |rank: usize, ending: &pb::Ending| {
            let how = match (ending.signal.and_then(|it| Signal::try_from(it).ok()), ending.exit_code) {
                _ if ending.state() == JobState::OutOfMemory => "Out Of Memory".to_owned(),
                (Some(Signal::SIGKILL), _) => "Killed".to_owned(),
                (Some(Signal::SIGTERM), _) => "Terminated".to_owned(),
                (Some(Signal::SIGSEGV), _) => "Segmentation fault".to_owned(),
                (Some(signal), _) => signal.to_string(),
                (None, Some(code @ 1..)) => format!("Exited with exit code {code}"),
                _ => Some(&*ending.reason).filter(|it| !it.is_empty()).unwrap_or("Terminated").to_owned(),
            };
            tell(&format!("error: {}: task {rank}: {how}", nodes[rank]));
            status = status.max(failure_status(ending));
            kills
        };
        let step = Step {
            allocation: context.allocation.clone(),
            ranks,
            has_labels: options.has("label"),
            has_terminal: options.has("pty"),
            fed: match options.get("input") {
                None | Some("all") if !options.has("pty") => 0..usize::MAX,
                None | Some("all") => 0..1,
                Some(other) => other.parse().map_or(0..0, |rank: u32| rank as usize..rank as usize + 1),
            },
        };
        let ending = steps.run(self.client, step, &mut report).await;
        slots::give_back(&context.slots);
        let ending = ending?;
        let is_stopped = ending.state() != JobState::Succeeded && status == 0;
        Ok((if is_stopped { failure_status(&ending) } else { status }, ending))
    }

    fn ranks(
        &self,
        context: &Context,
        counts: &Counts,
        need: &Need,
        step: u32,
        shares: &[Share],
    ) -> anyhow::Result<Vec<(String, Submission)>> {
        let options = self.options;
        let (mut base, _) = export::apply(options, self.client, Submission::command(self.command), true)?;
        base = base.directory(directory(options)?);
        if let Some(it) = request::warning(options, None)?.or(context.warning).filter(|it| !it.is_for_script)
        {
            base = base.warn(it.signal, Duration::from_secs(it.seconds));
        }
        let nodes = hostlist::compress(shares.iter().map(|it| &*context.nodes[it.node].0));
        let (tasks_per_node, is_own) =
            (values::counts(shares.iter().map(|it| it.tasks)), !options.has("preserve-env"));
        let of_step = named([
            ("STEP_ID STEPID", text(step)),
            ("STEP_NODELIST", text(nodes)),
            ("STEP_NUM_NODES", text(shares.len())),
            ("STEP_NUM_TASKS", text(need.tasks)),
            ("STEP_TASKS_PER_NODE", text(&tasks_per_node)),
            ("TASKS_PER_NODE", text(&tasks_per_node)),
            ("NTASKS NPROCS", text(need.tasks).filter(|_| is_own)),
            ("NNODES", text(shares.len()).filter(|_| is_own)),
            ("NTASKS_PER_NODE", counts.tasks_per_node.and_then(text)),
            ("CPUS_PER_TASK", counts.cpus_per_task.and_then(text)),
            (
                "JOB_NAME",
                text(options.get("job-name").unwrap_or(if context.name.is_empty() {
                    self.name
                } else {
                    &context.name
                })),
            ),
        ]);
        // A step inside this one would wait for the CPUs that this one has.
        let inner = (VARIABLE.to_owned(), Context { slots: String::new(), ..context.clone() }.to_json());
        let set = |work: Submission, (name, value): &(String, String)| work.env(name, value);
        base = self.variables.iter().chain(&of_step).chain([&inner]).fold(base, set);

        let appends = options.get("open-mode").map_or(context.appends, |it| it.starts_with(['a', 'A']));
        let (mut ranks, mut emptied) = (Vec::new(), HashSet::new());
        for (node_number, share) in (0..).zip(shares) {
            let (node, first) = (&context.nodes[share.node], ranks.len() as u32);
            for (local, rank) in (0..share.tasks).zip(first..) {
                let file = |name| match options.get(name) {
                    None | Some("all") => String::new(),
                    Some(rank) if name == "input" && rank.parse::<u32>().is_ok() => String::new(),
                    Some("none") => "/dev/null".to_owned(),
                    Some(pattern) => {
                        file_name(pattern, context, &step.to_string(), (&node.0, node_number), rank)
                    }
                };
                let (output, error) =
                    (file("output"), file(if options.has("error") { "error" } else { "output" }));
                for path in
                    [&output, &error].into_iter().filter(|it| !appends && emptied.insert((*it).clone()))
                {
                    let path = std::path::Path::new(options.get("chdir").unwrap_or(".")).join(path);
                    _ = path.is_file().then(|| std::fs::File::create(path));
                }
                let each = need.gpus_per_task as usize;
                let gpus = if each > 0 { &share.gpus[local as usize * each..][..each] } else { &share.gpus };
                let threads = counts
                    .cpus_per_task
                    .or(context.cpus_per_task)
                    .unwrap_or((node.1 / share.tasks.max(node.2)).max(1));
                let task = Task {
                    input: file("input"),
                    output,
                    error,
                    gpus: Some(gpus.to_vec()).filter(|it| !it.is_empty()),
                    threads,
                };
                let of_rank = named([
                    ("PROCID", text(rank)),
                    ("LOCALID", text(local)),
                    ("NODEID", text(node_number)),
                    ("GTIDS", text((first..first + share.tasks).join(","))),
                    (
                        "CPUS_ON_NODE",
                        text(if options.has("exact") || counts.cpus_per_task.is_some() {
                            share.cpus.max(1)
                        } else {
                            node.1
                        }),
                    ),
                ]);
                ranks.push((node.0.clone(), of_rank.iter().fold(base.clone(), set).wrapper(task.words())));
            }
        }
        Ok(ranks)
    }
}
