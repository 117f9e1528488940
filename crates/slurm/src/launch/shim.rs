//! Runs on the node before a batch script or a task of a step, and then becomes it.

use std::env::var;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Context as _;
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use super::context::{Context, Node, named, text};
use crate::text::pattern::{self, NO_INDEX, padded};
use crate::{COMMANDS, Exit};

const SCRIPT: &str = "slurm-script";
const TASK: &str = "slurm-task";

/// As with [`Context`], its fields only grow.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Script {
    /// Where it was read, for listings.
    pub path: String,
    pub input: String,
    /// It gets the variables of a login that it lacks.
    pub logs_in: bool,
    pub keeps_path: bool,
    pub context: Context,
}

/// The files are paths. Where one is empty, the stream is `srun`'s.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub input: String,
    pub output: String,
    pub error: String,
    /// The positions, among the job's cards on the node, of those that it sees.
    pub gpus: Option<Vec<u32>>,
    pub threads: u32,
}

fn words(kind: &str, settings: &impl Serialize) -> [String; 3] {
    ["allot".to_owned(), kind.to_owned(), serde_json::to_string(settings).expect("it has no maps")]
}

impl Script {
    pub fn words(&self) -> [String; 3] {
        words(SCRIPT, self)
    }

    pub fn from_words(words: &[String]) -> Option<Self> {
        serde_json::from_str(words.get(2).filter(|_| words[1] == SCRIPT)?).ok()
    }
}

impl Task {
    pub fn words(&self) -> [String; 3] {
        words(TASK, self)
    }
}

/// If these are the arguments of a shim. It returns only with a failure.
pub fn run(words: &[OsString]) -> Option<anyhow::Result<u8>> {
    let [kind, settings, program, arguments @ ..] = words else { return None };
    let start = |program: &OsStr| {
        let mut command = Command::new(program);
        if kind == SCRIPT {
            script(serde_json::from_slice(settings.as_bytes())?, &mut command)?;
            if arguments.first().is_some_and(|it| it == "-l" || it == "--login") {
                outlast_profile(&mut command)?;
            }
        } else {
            task(serde_json::from_slice(settings.as_bytes())?, &mut command)?;
        }
        anyhow::Ok(command.args(arguments).env("SLURM_TASK_PID", std::process::id().to_string()).exec())
    };
    (kind == SCRIPT || kind == TASK).then(|| {
        let (mut error, here) = (start(program)?, Path::new(".").join(program));
        if kind == TASK && error.kind() == ErrorKind::NotFound && here.is_file() {
            error = start(here.as_os_str())?;
        }
        let (code, cause) = (error.raw_os_error().unwrap_or(1), error.to_string());
        let cause = cause.split(" (os error").next().unwrap_or_default();
        Err(Exit(format!("slurmstepd: error: execve(): {}: {cause}", program.display()), code as u8).into())
    })
}

fn number(name: &str) -> anyhow::Result<u32> {
    var(name)
        .ok()
        .and_then(|it| it.parse().ok())
        .with_context(|| format!("{name} is not set; this runs only as a job"))
}

/// Those of Allotment's defaults that take each process of the request for one task would mislead.
fn correct_defaults(command: &mut Command, threads: u32) {
    let defaults = var("ALLOT_DEFAULTS").unwrap_or_default();
    let mut kept = Vec::new();
    for (name, value) in defaults.split(',').filter_map(|it| it.split_once('=')) {
        if name.starts_with("PET_") || ["NNODES", "NODE_RANK", "NPROC_PER_NODE"].contains(&name) {
            command.env_remove(name);
        } else {
            let value =
                if name == "OMP_NUM_THREADS" && threads > 0 { threads.to_string() } else { value.to_owned() };
            kept.push(format!("{name}={value}"));
            command.env(name, value);
        }
    }
    command.env("ALLOT_DEFAULTS", kept.join(","));
}

fn of_node(command: &mut Command, gpus: &[&str]) -> anyhow::Result<()> {
    let user = nix::unistd::getuid();
    command.env("SLURMD_NODENAME", var("ALLOT_NODE")?).envs(named([
        ("JOB_USER", var("USER").ok()),
        ("JOB_ACCOUNT", var("ALLOT_TENANT").ok()),
        ("JOB_UID", text(user)),
        ("JOB_GID", text(nix::unistd::getgid())),
        ("PRIO_PROCESS", text(0)),
        ("GPUS_ON_NODE", text(gpus.len()).filter(|_| !gpus.is_empty())),
    ]));
    Ok(())
}

fn script(
    Script { input, logs_in, keeps_path, mut context, .. }: Script,
    command: &mut Command,
) -> anyhow::Result<()> {
    let script = var("ALLOT_SCRIPT").context("this runs only as a job")?;
    let own_file = |name: &str| Path::new(&script).with_file_name(name);
    let list = |name| Vec::from_iter(var(name).unwrap_or_default().split(',').map(str::to_owned));
    let numbers = |name| list(name).into_iter().map(|it| it.parse().unwrap_or(0));
    let amounts = izip!(
        list("ALLOT_NODES"),
        numbers("ALLOT_CPUS_PER_NODE"),
        numbers("ALLOT_PROCESSES_PER_NODE"),
        numbers("ALLOT_GPUS_PER_NODE")
    );
    context.place(amounts.map(|(name, cpus, processes, gpus)| Node(name, cpus, processes, gpus)).collect());
    (context.job, context.id) = (number("ALLOT_JOB")?, number("ALLOT_TASK_NUMBER")?);
    context.index = context.index.and(Some(number("ALLOT_TASK_INDEX")?));
    (context.allocation, context.slots) = (var("ALLOT_ALLOCATION")?, own_file("steps").display().to_string());

    let mut path = std::env::var_os("PATH").unwrap_or_default();
    for (name, value) in if logs_in { of_login() } else { Vec::new() } {
        if name == "PATH" && !keeps_path {
            path = value;
        } else if std::env::var_os(&name).is_none() {
            command.env(name, value);
        }
    }
    // So that `srun` is there, on a node where nobody has installed it.
    if !std::env::split_paths(&path).any(|dir| dir.join("srun").exists()) {
        let (dir, program) = (own_file("bin"), std::env::current_exe()?);
        fs::create_dir(&dir)?;
        COMMANDS.iter().try_for_each(|name| std::os::unix::fs::symlink(&program, dir.join(name)))?;
        path.extend([OsStr::new(":"), dir.as_os_str()]);
    }
    command.env("PATH", path);

    let Node(first, cpus, ..) = context.nodes.first().cloned().context("the job has no node")?;
    if !input.is_empty() {
        let path = file_name(&input, &context, "batch", (&first, 0), 0);
        command.stdin(File::open(&path).with_context(|| format!("Could not open stdin file {path}"))?);
    }
    correct_defaults(command, context.cpus_per_task.or(context.tasks.map(|_| 1)).unwrap_or(0));
    tell_open_mpi(command, &context, &own_file("slots"))?;
    let gpus = var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    of_node(command, &gpus.split_terminator(',').collect_vec())?;
    command.envs(context.take_variables()).env("ENVIRONMENT", "BATCH").envs(named([
        ("CPUS_ON_NODE", text(cpus)),
        ("PROCID LOCALID NODEID GTIDS", text(0)),
        ("JOB_GPUS", Some(gpus).filter(|it| !it.is_empty())),
        ("RESTART_COUNT", Some(number("ALLOT_ATTEMPT")? - 1).filter(|&it| it > 0).and_then(text)),
    ]));
    Ok(())
}

/// A login shell's profile sets the PATH anew, and leaves the functions that bash has inherited.
fn outlast_profile(command: &mut Command) -> anyhow::Result<()> {
    let program = std::env::current_exe()?;
    let program = shlex::try_quote(program.to_str().context("the path of allot is not UTF-8")?)?;
    for name in COMMANDS {
        command.env(format!("BASH_FUNC_{name}%%"), format!("() {{ (exec -a {name} {program} \"$@\"); }}"));
    }
    Ok(())
}

/// What a login shell has, if it says so in time.
fn of_login() -> Vec<(OsString, OsString)> {
    let mut shell = Command::new("timeout");
    // The first zero ends whatever the profile has printed.
    shell
        .args(["8", &var("SHELL").unwrap_or_default(), "-lc", "printf '\\0'; exec env -0"])
        .stdin(Stdio::null());
    let printed = shell.output().map(|it| it.stdout).unwrap_or_default();
    let pair = |bytes: &[u8]| {
        bytes.splitn(2, |&it| it == b'=').map(|it| OsStr::from_bytes(it).to_owned()).collect_tuple()
    };
    printed.split(|&it| it == 0).skip(1).filter_map(pair).collect()
}

/// It is to start its ranks as in any gang, and not to look for Slurm's daemons.
fn tell_open_mpi(command: &mut Command, context: &Context, hostfile: &Path) -> anyhow::Result<()> {
    let hosts = var("ALLOT_HOSTFILE")
        .ok()
        .and_then(|it| fs::read_to_string(it).ok())
        .unwrap_or_else(|| "localhost".into());
    let hosts = hosts.lines().filter_map(|line| line.split(' ').next()).collect_vec();
    // Nodes that have one address have one line.
    let slots = context.nodes.iter().enumerate().map(|(at, node)| (hosts[at.min(hosts.len() - 1)], node.2));
    let slots = slots
        .coalesce(|one, next| if one.0 == next.0 { Ok((one.0, one.1 + next.1)) } else { Err((one, next)) });
    fs::write(hostfile, slots.map(|(host, slots)| format!("{host} slots={slots}\n")).join(""))?;
    for name in ["ALLOT_HOSTFILE", "OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"] {
        command.env(name, hostfile);
    }
    let parts =
        ["OMPI_MCA_ras", "OMPI_MCA_plm", "OMPI_MCA_ess", "PRTE_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ess"]
            .map(|it| (it, "^slurm"));
    let unbound = ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"]
        .map(|it| (it, "none"));
    command.envs(parts.into_iter().chain(unbound).filter(|(name, _)| std::env::var_os(name).is_none()));
    Ok(())
}

fn task(
    Task { input, output, error, gpus: own, threads }: Task,
    command: &mut Command,
) -> anyhow::Result<()> {
    let open = |path: &str| {
        File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("Could not open the file {path}"))
    };
    if !input.is_empty() {
        command.stdin(File::open(&input).with_context(|| format!("Could not open stdin file {input}"))?);
    }
    if !output.is_empty() {
        command.stdout(open(&output)?);
    }
    if !error.is_empty() {
        command.stderr(open(&error)?);
    }
    let all = var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let is_own = |(at, _): &(u32, &str)| own.as_ref().is_none_or(|own| own.contains(at));
    let gpus = (0..).zip(all.split_terminator(',')).filter(is_own).map(|it| it.1).collect_vec();
    if !all.is_empty() {
        command.env("CUDA_VISIBLE_DEVICES", gpus.join(",")).env("SLURM_STEP_GPUS", gpus.join(","));
    }
    correct_defaults(command, threads);
    of_node(command, &gpus)
}

/// Of a task, on the node of that name and number.
pub fn file_name(
    pattern: &str,
    context: &Context,
    step: &str,
    (node, node_number): (&str, u32),
    rank: u32,
) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    pattern::fill(pattern, |letter, width| match letter {
        'A' => padded(context.job, width),
        'a' => padded(context.index.unwrap_or(NO_INDEX), width),
        'J' if step != "batch" => Some(format!("{}.{step}", padded(context.id, width)?)),
        'j' | 'J' => padded(context.id, width),
        's' => step.parse::<u32>().map_or(text(step), |step| padded(step, width)),
        'n' => padded(node_number, width),
        't' => padded(rank, width),
        'N' => text(node.replace('/', "_")),
        'u' => text(crate::look::login()),
        'x' => text(context.name.replace('/', "_")),
        '%' => text('%'),
        _ => None,
    })
}
