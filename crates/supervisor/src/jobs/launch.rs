//! Turns a job's work into a command: its directory, its environment, its program and its files. All of that is done as
//! the user, so it reaches only what the user could.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use allotment_proto::{jobs, pb};
use anyhow::{Context, anyhow};
use itertools::Itertools;
use rustix::fs::{Access, Mode, OFlags, access};
use tempfile::TempDir;

use super::user::User;
use super::{CANNOT_FIND, STEP_SOCKET_VARIABLE, Start};
use crate::Mark;
use crate::confinement::Opened;
use crate::share::{Share, processes};
use crate::variables::{self, Environment, SCOPE_VARIABLE, SCRATCH_VARIABLE, Surroundings, Variables};

const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const USUAL_UMASK: u32 = 0o022;

/// A command's temporary files, in a directory that is made for the first and goes when this is dropped.
#[derive(Default)]
pub struct Files {
    keeper: u64,
    dir: Option<TempDir>,
}

/// A keeper has no `TMPDIR`.
const TEMPORARY: &str = "/tmp";

fn prefix(keeper: u64) -> String {
    format!("allot-job-{keeper:016x}-")
}

/// The directories of a keeper that was killed.
pub fn files_left_by(keeper: Mark) -> impl Iterator<Item = PathBuf> {
    let (all, prefix) = (fs::read_dir(TEMPORARY).into_iter().flatten().flatten(), prefix(keeper.0));
    all.filter(move |it| it.file_name().as_bytes().starts_with(prefix.as_bytes())).map(|it| it.path())
}

impl Files {
    fn add(&mut self, name: &str, content: &[u8]) -> anyhow::Result<PathBuf> {
        let mut write = || {
            let dir = match &mut self.dir {
                Some(dir) => dir,
                none => none.insert(
                    tempfile::Builder::new()
                        .prefix(&prefix(self.keeper))
                        .permissions(Permissions::from_mode(0o700))
                        .tempdir_in(TEMPORARY)?,
                ),
            };
            let path = dir.path().join(name);
            fs::write(&path, content).map(|()| path)
        };
        write().context("cannot write a temporary file on the node")
    }
}

/// This process has entered its directory.
pub fn prepare(
    user: &User,
    start: &Start,
    work: &pb::Work,
    cgroup: &Opened,
) -> anyhow::Result<(Command, Files)> {
    let is_shell = work.command.is_empty() && work.script.is_empty();
    let asked = Some(Path::new(&work.directory))
        .filter(|it| !work.directory.is_empty() && (!is_shell || it.is_dir()));
    let directory = asked.unwrap_or(&user.home);
    std::env::set_current_dir(directory).map_err(|error| {
        anyhow!(
            "cannot enter the directory {directory:?} on {}: {error}; name another with --chdir",
            start.node
        )
    })?;
    rustix::process::umask(Mode::from_raw_mode(work.umask.unwrap_or(USUAL_UMASK)));

    let mut files = Files { keeper: start.mark, dir: None };
    let mut environment = environment(user, start, work, cgroup, &mut files)?;
    environment.0.insert("PWD".into(), directory.into());
    let mut words: Vec<OsString> = work.command.iter().map(OsString::from).collect();
    if !work.script.is_empty() {
        let script = files.add("script", &work.script)?;
        // Through its interpreter, since the temporary directory may forbid programs.
        words.splice(..0, interpreter(&work.script).into_iter().chain([script.clone().into()]));
        environment.0.insert("ALLOT_SCRIPT".into(), script.into());
    }
    words.splice(..0, work.wrapper.iter().map(OsString::from));
    let mut command = match words.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(if program == "allot" {
                (&start.program).into()
            } else {
                find(program, &environment)?
            });
            command.arg0(program).args(arguments);
            command
        }
        None => {
            let mut command = Command::new(&user.shell);
            command.arg0(format!("-{}", user.shell.file_name().unwrap_or_default().display()));
            command
        }
    };
    command.env_clear().envs(environment.0);
    Ok((command, files))
}

/// As the kernel reads a `#!` line: a program, and at most one argument.
fn interpreter(script: &[u8]) -> Vec<OsString> {
    let line = script.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
    let line = line.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()).unwrap_or(b"/bin/sh");
    line.splitn(2, u8::is_ascii_whitespace).map(|word| OsStr::from_bytes(word.trim_ascii()).into()).collect()
}

/// Done here, since a command that leaves the search to the standard library is started by a slower way.
fn find(program: &OsStr, environment: &Environment) -> anyhow::Result<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        anyhow::ensure!(
            Path::new(program).try_exists().unwrap_or(true),
            "{CANNOT_FIND} {program:?} on the node"
        );
        return Ok(program.into());
    }
    let dirs = std::env::split_paths(&environment.0[OsStr::new("PATH")]);
    let runs = |path: &PathBuf| access(path, Access::EXEC_OK).is_ok() && path.is_file();
    let found = dirs.map(|dir| Path::new(".").join(dir).join(program)).find(runs);
    found.with_context(|| format!("{CANNOT_FIND} {program:?} in the PATH on the node"))
}

fn environment(
    user: &User,
    start: &Start,
    work: &pb::Work,
    cgroup: &Opened,
    files: &mut Files,
) -> anyhow::Result<Environment> {
    let pair = |variable: &[u8]| {
        let (name, value) = variable.split_at(variable.iter().position(|&byte| byte == b'=')?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    };
    let mut environment = Environment(jobs::variables(&work.environment).filter_map(pair).collect());
    // The submitter's machine may be laid out in another way.
    for name in ["HOME", SCRATCH_VARIABLE].map(OsStr::new) {
        if environment.0.get(name).is_some_and(|dir| !Path::new(dir).is_dir()) {
            environment.0.remove(name);
        }
    }
    for (name, value) in
        [("HOME", user.home.as_os_str()), ("SHELL", user.shell.as_ref()), ("PATH", USUAL_PATH.as_ref())]
    {
        environment.0.entry(name.into()).or_insert_with(|| value.into());
    }

    let allocation = &start.allocation;
    let share = match &start.step {
        Some(step) if step.local_rank.is_some() => Share::of_placement(allocation, step.placement as usize),
        _ => Share::of_node(allocation, Some(&start.node)),
    };
    let is_gang = processes(&allocation.placements) > 1;
    let hostfile = if is_gang { share.hostfile()? } else { None };
    let hostfile = hostfile.map(|text| files.add("hostfile", text.as_bytes())).transpose()?;
    let cards = Some(&start.cards[..]).filter(|cards| !cards.is_empty());
    let surroundings = Surroundings {
        indexes: variables::cuda_indexes(&environment, &share, cgroup, cards),
        brokers: None,
        hostfile: hostfile.as_deref(),
        remote_shell: is_gang.then(|| format!("{} rsh", start.program)),
    };
    let mut changes = variables::of(&environment, &share, cgroup, surroundings)?;
    changes.extend(job_variables(user, start, &share));
    for (name, value) in environment.changes(changes) {
        match value {
            Some(value) => environment.0.insert(name.into(), value.into()),
            None => environment.0.remove(OsStr::new(&name)),
        };
    }
    Ok(environment)
}

fn job_variables(user: &User, start: &Start, share: &Share) -> Variables {
    let (job, all) = (start.assignment.as_ref(), &start.allocation.placements);
    let local_rank = start.step.as_ref().and_then(|step| Some((step.placement as usize, step.local_rank?)));
    let rank = local_rank.map(|(placement, local)| processes(all.iter().take(placement)) + i64::from(local));
    let number = |value: Option<i64>| value.map(|value| value.to_string());
    let by_node = all.iter().into_group_map_by(|it| &*it.node);
    let per_node = |amount: fn(&pb::ResourceAllocated) -> i64| {
        Some(
            share
                .node_names()
                .iter()
                .map(|node| by_node[node].iter().copied().map(amount).sum::<i64>())
                .join(","),
        )
    };
    [
        ("ALLOT_PROCESSES_PER_NODE", per_node(|it| it.processes.max(1).into())),
        ("ALLOT_CPUS_PER_NODE", per_node(|it| it.cpu_millis / 1000)),
        ("ALLOT_GPUS_PER_NODE", per_node(|it| it.gpus.len() as i64)),
        ("ALLOT_SCRIPT", None),
        ("ALLOT_TENANT", Some(start.allocation.tenant.clone())),
        ("USER", Some(user.name.clone())),
        ("LOGNAME", Some(user.name.clone())),
        (SCOPE_VARIABLE, None),
        (STEP_SOCKET_VARIABLE, job.map(|_| start.step_socket.clone())),
        ("ALLOT_JOB", number(job.map(|it| it.job.into()))),
        ("ALLOT_TASK_INDEX", number(job.map(|it| it.index.into()))),
        ("ALLOT_TASK_NUMBER", number(job.map(|it| it.task_number.into()))),
        ("ALLOT_TASK_LINE", job.and_then(|it| it.line.clone())),
        ("ALLOT_ATTEMPT", number(job.map(|it| it.attempt.into()))),
        ("ALLOT_RANK", number(rank)),
        ("RANK", number(rank)),
        ("LOCAL_RANK", number(local_rank.map(|(_, local)| local.into()))),
        ("WORLD_SIZE", number(rank.map(|_| processes(all)))),
        ("LOCAL_WORLD_SIZE", number(rank.map(|_| processes(share.placements())))),
    ]
    .map(|(name, value)| (name.to_owned(), value))
    .into()
}

/// Fills in a pattern such as `out/%j-%4a.txt`.
pub fn output_path(pattern: &str, job: &pb::Assignment, node: &str) -> String {
    let (mut path, mut rest) = (String::new(), pattern.chars());
    while let Some(next) = rest.next() {
        let digits: String = rest.take_while_ref(|it| next == '%' && it.is_ascii_digit()).collect();
        let padded = |number: u32| format!("{number:0width$}", width = digits.parse().unwrap_or(0u8).into());
        path += &match (next, (next == '%').then(|| rest.next()).flatten()) {
            (_, Some('j' | 'A')) => padded(job.job),
            (_, Some('a')) => padded(job.index),
            (_, Some('i')) => padded(job.task_number),
            (_, Some('n')) => padded(job.attempt),
            (_, Some('x')) => job.name.replace('/', "_"),
            (_, Some('u')) => job.user.clone(),
            (_, Some('N')) => node.replace('/', "_"),
            (_, None | Some('%')) => next.to_string(),
            (_, Some(other)) => format!("%{digits}{other}"),
        };
    }
    path
}

/// The file of `--output` or `--error`, in a directory that is made if need be. Unless it `truncates`, a later
/// attempt adds to it, and so do the tasks of an array that share one.
pub fn open_output(pattern: &str, truncates: bool, start: &Start) -> anyhow::Result<Option<File>> {
    let Some(job) = start.assignment.as_ref().filter(|_| !pattern.is_empty()) else { return Ok(None) };
    let path = output_path(pattern, job, &start.node);
    let open = || {
        Path::new(&path).parent().map(fs::create_dir_all).transpose()?;
        let flags = if truncates { OFlags::TRUNC } else { OFlags::empty() };
        File::options().append(true).create(true).custom_flags(flags.bits() as i32).open(&path)
    };
    open().map(Some).with_context(|| format!("cannot open the output file {path:?} on {}", start.node))
}
