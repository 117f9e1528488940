//! `allot submit`: have the cluster run a command, and leave.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use allotment_api::check::MAX_LINES_BYTES;
use allotment_client::{Error, Rejected, Submission, Submitted, pb::DependencyKind};
use allotment_input::text;
use serde_json::json;

use super::{logs, run::confine, wait};
use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, Start},
        job::{self, Array, Target, WorkArgs},
        request_args::{RequestArgs, help_of_jobs},
    },
    exit::{self, bad_input},
    print::{grant, hint, human, job::is_array, json::Json, output},
};

const EXAMPLES: &str = "\
It prints the job's id. Each task runs as you, in this directory and with this environment, on whichever node is
granted. It finds its index in ALLOT_TASK_INDEX, and its line in ALLOT_TASK_LINE. In --output and --error, %j is
the job's id, %a the task's index, %n the attempt, %x the name, %u the user and %N the node.

Examples:
  allot submit --gpus 1 --walltime 8h -- python train.py
  allot submit --array 0-99%10 --retries 2 --output 'out/%a.txt' sweep.sh
  allot submit --each-line samples.txt -- sh -c 'align \"$ALLOT_TASK_LINE\"'
  allot submit --after 17 -- python plot.py
  allot submit --processes 8 --gpus-per-process 1 train.sh
  allot submit --follow -- make test

Exit status: 0 submitted, 1 failure, 2 bad input, 4 it could never run. With --follow, 1 unless it succeeded.";

const ORDER: &str = "When it runs";
const MAX_SCRIPT_MIB: u64 = 1;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args(help_of_jobs))]
pub struct Args {
    /// A script, which is read now, and its arguments; - reads it from standard input
    #[arg(value_name = "SCRIPT", required_unless_present = "command")]
    script: Vec<String>,

    /// A program of the node and its arguments or, after a script, more of that one's
    #[arg(last = true)]
    command: Vec<String>,

    /// What listings call it [default: the program's or the script's file name]
    #[arg(long, value_parser = flags::text)]
    name: Option<String>,

    /// Run a task for each of these indexes, as in 0-99, 1,5,9 or 0-99:10, and after % at most so many at once
    #[arg(long, value_name = "LIST[%MOST]", value_parser = job::array)]
    array: Option<Array>,

    /// Run a task for each line of this file that is not blank. With --array, the index picks the line, from 0
    #[arg(long, value_name = "FILE")]
    each_line: Option<PathBuf>,

    /// Also write what a task prints to this file, on its node
    #[arg(long, value_name = "FILE", value_parser = flags::text)]
    output: Option<String>,

    /// Write its standard error to this file, and not to --output
    #[arg(long, value_name = "FILE", value_parser = flags::text)]
    error: Option<String>,

    #[command(flatten)]
    work: WorkArgs,

    /// Print its output as it comes, until it has ended. Ctrl-C leaves it running
    #[arg(long, conflicts_with = "dry_run")]
    follow: bool,

    /// Say whether it would be accepted, and submit nothing
    #[arg(long)]
    dry_run: bool,

    /// Print nothing but the id
    #[arg(long, short)]
    quiet: bool,

    /// Once every task of these jobs has succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = job::job_id, help_heading = ORDER)]
    after: Vec<u32>,

    /// Once these jobs have ended, in any way
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = job::job_id, help_heading = ORDER)]
    after_any: Vec<u32>,

    /// Once these jobs have ended without success
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = job::job_id, help_heading = ORDER)]
    after_failure: Vec<u32>,

    /// Each task once the task of the same index in these jobs has succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = job::job_id, help_heading = ORDER)]
    after_each: Vec<u32>,

    /// Not before then, as in '2027-03-01 22:00' or +2h
    #[arg(long, value_name = "TIME", value_parser = flags::start, help_heading = ORDER)]
    begin: Option<Start>,

    /// Not before `allot resume`
    #[arg(long, help_heading = ORDER)]
    hold: bool,

    /// Try a task again this often if it fails, times out or runs out of memory, up to 100
    #[arg(long, value_name = "N", default_value = "0", value_parser = flags::small, help_heading = ORDER)]
    retries: u32,

    /// End a task that is preempted or whose node fails, which otherwise runs again
    #[arg(long, help_heading = ORDER)]
    no_requeue: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut submission, mut name) = (Submission::command(args.command.clone()), args.name);
    if let Some((path, arguments)) = args.script.split_first() {
        check_flags_after(path)?;
        submission =
            arguments.iter().chain(&args.command).fold(Submission::script(script(path)?), Submission::arg);
        name = name.or_else(|| {
            Some(Path::new(path).file_name()?.to_str()?.trim().to_owned()).filter(|it| it != "-")
        });
    }
    let Array { ranges, max_running } = args.array.clone().unwrap_or_default();
    match &args.each_line {
        Some(path) => submission = submission.each_line(lines(path)?),
        None if args.array.is_some() && ranges.is_empty() => {
            return Err(bad_input("--array has no indexes; give some, as in 0-99%4"));
        }
        None => {}
    }
    submission.as_pb_mut().array = ranges;
    for (ids, kind) in [
        (args.after, DependencyKind::Success),
        (args.after_any, DependencyKind::Any),
        (args.after_failure, DependencyKind::Failure),
        (args.after_each, DependencyKind::Each),
    ] {
        submission = ids.into_iter().fold(submission, |submission, id| submission.after(id, kind));
    }
    if let Some(Start(Some(time))) = args.begin {
        submission = submission.begin(time);
    }
    let submission = submission
        .name(name.unwrap_or_default())
        .max_running(max_running.unwrap_or(0))
        .output(at_home(args.output))
        .error(at_home(args.error))
        .retries(args.retries)
        .no_requeue(args.no_requeue)
        .hold(args.hold)
        .dry_run(args.dry_run);
    let connection = args.connection;
    let request = args.request.into_job_request()?;
    let is_confined = args.work.pin || confine::insists(request.as_pb());
    let submission = args.work.apply(submission, request, connection.brokers.to_string())?;
    let client = connection.client();
    let Submitted { job, repeated, .. } =
        match client.submit_job(&submission).await.map_err(blame_input)?.into_result() {
            Ok(submitted) => submitted,
            Err(rejection) => {
                return rejected(
                    &rejection,
                    is_confined,
                    connection.json.then_some(output::print_line),
                    args.dry_run,
                );
            }
        };

    let tasks = human::when(
        is_array(&job),
        &format!(", of {}", human::plural(job.counts.unwrap_or_default().total, "task")),
    );
    if repeated && !connection.json && !args.quiet {
        output::tell(&format!("that --key has already made job {}, so nothing new is submitted", job.id));
    }
    if connection.json {
        output::print_json(&json!({ "job": Json(&job), "repeated": repeated, "dry_run": args.dry_run }))?;
    } else if args.dry_run {
        output::print_line(format_args!("It would be accepted{tasks}."))?;
    } else if args.follow {
        output::tell(&format!("{} job {}{tasks}", if repeated { "following" } else { "submitted" }, job.id));
    } else {
        output::print_line(job.id)?;
        if !args.quiet && !repeated {
            let logs = hint::command(&format!("logs --follow {}", job.id), &connection.brokers);
            output::note(format_args!("Submitted job {}{tasks}. See its output with: {logs}", job.id));
        }
    }
    if !args.follow {
        return Ok(ExitCode::SUCCESS);
    }
    let target = Target { id: job.id, index: None };
    output::even_if_closed(logs::print(&client, target, None, true, connection.json).await.map(drop))?;
    Ok(wait::status([&client.wait_for_job(job.id, |_| {}).await?.state()]))
}

pub fn rejected(
    rejected: &Rejected,
    is_confined: bool,
    print_json: Option<impl FnOnce(serde_json::Value) -> anyhow::Result<()>>,
    dry_run: bool,
) -> anyhow::Result<ExitCode> {
    let Rejected::Never(rejection) = rejected else { return Err(rejected.clone().into()) };
    if let Some(print) = print_json {
        print(json!({ "rejection": Json(&**rejection), "dry_run": dry_run }))?;
    } else {
        output::note(grant::rejected(rejection));
        if is_confined && rejection.constraints.iter().any(|it| it.name == "selector" && it.nodes_failing > 0)
        {
            output::note("--pin and --confined need a node that confines; see `allot nodes NAME`.");
        }
    }
    Ok(exit::of_rejection(rejection))
}

/// The only job that a submission names is one that it depends on.
fn blame_input(error: Error) -> anyhow::Error {
    if matches!(error, Error::UnknownJob(_)) {
        bad_input(format_args!("it cannot wait for that job: {error}"))
    } else {
        error.into()
    }
}

/// A pattern is quoted, so no shell has seen to its `~`.
fn at_home(path: Option<String>) -> String {
    let (path, home) = (path.unwrap_or_default(), std::env::var("HOME"));
    path.strip_prefix("~/")
        .zip(home.ok())
        .map_or(path.clone(), |(rest, home)| format!("{}/{rest}", home.replace('%', "%%")))
}

/// They are ours, and may have been meant for the script. Its `--output model.pt` must not get the job's log.
fn check_flags_after(script: &str) -> anyhow::Result<()> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let after = words.take_while(|word| word != "--").skip_while(|word| word != script).skip(1);
    for word in after.filter(|word| word.starts_with("--")) {
        let flag = word.split('=').next().unwrap_or_default();
        match flag {
            "--json" | "--broker" | "--quiet" | "--follow" => {}
            "--output" | "--error" => {
                return Err(bad_input(format_args!(
                    "{flag} after the script could be allot's or the script's; put allot's before the script, and the script's after `--`"
                )));
            }
            _ => output::note(format_args!(
                "warning: {flag} is taken as allot's; the script's own flags go after `--`"
            )),
        }
    }
    Ok(())
}

fn script(path: &str) -> anyhow::Result<Vec<u8>> {
    let program = format!("to run a program of the node, write `allot submit -- {}`", hint::quoted(path));
    let read = |source: Box<dyn Read>| {
        let mut bytes = Vec::new();
        text::bounded(source, MAX_SCRIPT_MIB).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = if path == "-" {
        read(Box::new(io::stdin()))
    } else {
        File::open(path).and_then(|file| read(Box::new(file)))
    };
    match bytes
        .map_err(|error| bad_input(format_args!("cannot read the script {path:?}: {error}; {program}")))?
    {
        bytes if bytes.trim_ascii().is_empty() => {
            Err(bad_input(format_args!("the script {path:?} is empty")))
        }
        bytes if bytes.iter().take(64).any(|&byte| byte == 0) => Err(bad_input(format_args!(
            "{path:?} is no script, or is saved as UTF-16; save it as UTF-8 or, {program}"
        ))),
        bytes => {
            if bytes.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"#SBATCH")) {
                output::note(
                    "warning: its #SBATCH lines are only comments here; `allot slurm install` gives you sbatch",
                );
            }
            Ok(bytes)
        }
    }
}

fn lines(path: &Path) -> anyhow::Result<Vec<String>> {
    let source = if path == "-" { Path::new("/dev/stdin") } else { path };
    let text = text::read(source, MAX_LINES_BYTES as u64 >> 20)
        .map_err(|error| bad_input(format_args!("cannot read --each-line {path:?}: {error}")))?;
    if let Some(at) = text.lines().position(|line| text::is_garbled(line) || line.contains('\0')) {
        return Err(bad_input(format_args!(
            "line {} of {path:?} is not UTF-8; save the file as UTF-8",
            at + 1
        )));
    }
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(|line| line.trim_end_matches(' ').to_owned())
        .collect();
    if lines.is_empty() {
        Err(bad_input(format_args!("{path:?} has no lines, so there would be no tasks")))
    } else {
        Ok(lines)
    }
}
