//! `sbatch`: submit a script.

use std::ffi::OsString;
use std::time::Duration;

use allotment_client::pb::{self, JobState, SignalTarget};
use allotment_client::{Client, JobFilter, Submission, Submitted};
use anyhow::{Context as _, bail, ensure};

use super::context::{Context, named, text};
use super::request::Plan;
use super::shim::Script;
use super::{ADVISORY, HONOURED, REFUSED, directory, export, read, variables};
use crate::text::options::{Options, Table, unreadable, warn_of};
use crate::text::{pattern, values};
use crate::{client, print, tell};

const TABLE: Table = Table {
    operands: "[SCRIPT [ARGUMENTS...]]",
    honoured: &[
        HONOURED,
        "a,array= e,error= export= get-user-env? ignore-pbs i,input= kill-on-invalid-dep= no-requeue open-mode= o,output= parsable
         requeue test-only W,wait wrap=",
    ],
    advisory: &[ADVISORY],
    refused: &[REFUSED, "batch= export-file="],
    status: 255,
};
const VARIABLES: &str = "ARRAY_INX:array BATCH:batch ERROR:error EXPORT:export GET_USER_ENV:get-user-env IGNORE_PBS:ignore-pbs INPUT:input
    NO_REQUEUE:no-requeue OPEN_MODE:open-mode OUTPUT:output REQUEUE:requeue WAIT:wait";

fn check(script: &[u8]) -> anyhow::Result<()> {
    ensure!(!script.is_empty(), "Batch script is empty!");
    ensure!(!script.trim_ascii().is_empty(), "Batch script contains only whitespace!");
    ensure!(
        !script.contains(&0),
        "The Slurm controller does not allow scripts that\ncontain a NULL character '\\0'.\nIf it is saved as UTF-16, save it as UTF-8."
    );
    ensure!(
        script.starts_with(b"#!"),
        "This does not look like a batch script.  The first\nline must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh"
    );
    Ok(())
}

/// They end at the first line that is neither blank nor a comment.
pub fn directives(script: &[u8], given: &Options) -> anyhow::Result<Options> {
    let (script, mut options, mut has_ended) = (String::from_utf8_lossy(script), Options::default(), false);
    for (number, line) in (1..).zip(script.replace("\r\n", "\n").split(['\n', '\r'])) {
        has_ended |= !line.trim().is_empty() && !line.trim().starts_with('#');
        match line
            .strip_prefix("#SBATCH")
            .or(line.strip_prefix("#SLURM"))
            .filter(|it| it.starts_with(|it: char| it.is_whitespace() || it == '-'))
        {
            Some(_) if has_ended => {
                tell(&format!(
                    "warning: line {number} and later #SBATCH lines are passed over, as a command comes before them"
                ));
                break;
            }
            Some(rest) => {
                // A script that is copied from a web page may have a no-break space there.
                let words = shlex::split(rest.trim_start())
                    .with_context(|| format!("line {number} of the script: Unmatched quote in {line}"))?;
                let (more, strays) = TABLE.read(words.into_iter().map(OsString::from).collect(), false)?;
                match strays.first().map(|it| &**it) {
                    Some("hetjob" | "packjob") => {
                        bail!("Allotment cannot honour hetjob; use `allot submit` with a request of parts")
                    }
                    Some(stray) => {
                        return Err(unreadable(format!("Invalid directive found in batch script: {stray}")));
                    }
                    None => options.extend(more),
                }
            }
            None if !has_ended
                && !given.has("ignore-pbs")
                && (line.starts_with("#PBS ") || line.starts_with("#BSUB ")) =>
            {
                bail!(
                    "Allotment cannot honour line {number}, {line:?}; write it as an #SBATCH line, or give --ignore-pbs"
                )
            }
            None if !has_ended
                && line.starts_with(char::is_whitespace)
                && line.trim_start().starts_with("#SBATCH") =>
            {
                tell(&format!(
                    "warning: line {number} is passed over, as #SBATCH counts only at the start of a line"
                ));
            }
            None => {}
        }
    }
    Ok(options)
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<u8> {
    let (given, operands) = TABLE.read(words, true)?;
    if given.has("help") || given.has("version") {
        TABLE.check(&given)?;
    }
    let given = TABLE.read_variables(&variables("SBATCH", VARIABLES)).then(given);
    let (path, arguments) =
        operands.split_first().map_or((None, &[][..]), |(path, rest)| (Some(&**path), rest));
    let (script, usual_name) = match (given.get("wrap"), path) {
        (Some(_), Some(_)) => bail!("Script arguments not permitted with --wrap option"),
        (Some(command), None) => {
            (format!("#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{command}\n").into(), "wrap")
        }
        (None, Some(":")) => {
            bail!("Allotment cannot honour `:` between jobs; use `allot submit` with a request of parts")
        }
        (None, Some(path)) => (read(path)?, path.rsplit('/').next().unwrap_or(path)),
        (None, None) => (read("/dev/stdin")?, "sbatch"),
    };
    let script = script.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&script);
    check(script)?;
    let options = directives(script, &given)?.then(given);
    TABLE.check(&options)?;
    if options.get("kill-on-invalid-dep").is_some_and(|it| !it.eq_ignore_ascii_case("yes")) {
        warn_of("--kill-on-invalid-dep, as a job whose dependency cannot be met is always cancelled");
    }
    let (client, plan) = (client()?, Plan::new(&options, usual_name)?);
    let (mut job, has_all) = export::apply(
        &options,
        &client,
        arguments.iter().fold(Submission::script(script), Submission::arg),
        false,
    )?;
    let mut shim = Script {
        path: path
            .and_then(|path| std::path::absolute(path).ok())
            .map(|it| it.display().to_string())
            .unwrap_or_default(),
        input: options
            .get("input")
            .filter(|&it| it != "/dev/null" && it != "none")
            .unwrap_or_default()
            .to_owned(),
        logs_in: !has_all || options.has("get-user-env"),
        keeps_path: has_all
            || options.list("export").iter().any(|it| *it == "PATH" || it.starts_with("PATH=")),
        context: Context::default(),
    };
    let (ranges, max_running) = options.get("array").map(values::array).transpose()?.unwrap_or_default();
    if let Some((first, last)) = ranges.first().zip(ranges.last()) {
        let count: u64 = ranges.iter().map(|(first, last, step)| u64::from((last - first) / step) + 1).sum();
        let step = if ranges.len() == 1 { first.2 } else { 1 };
        let of_array = [("ARRAY_TASK_MIN", first.0), ("ARRAY_TASK_MAX", last.1), ("ARRAY_TASK_STEP", step)];
        shim.context.variables = named(
            of_array
                .map(|(name, it)| (name, text(it)))
                .into_iter()
                .chain([("ARRAY_TASK_COUNT", text(count))]),
        );
    }
    job = ranges
        .iter()
        .fold(job, |job, &(first, last, step)| job.array(first..=last, step))
        .max_running(max_running);
    job = files(&options, job, !ranges.is_empty())?
        .no_requeue(options.has("no-requeue"))
        .dry_run(options.has("test-only"));
    if let Some(it) = plan.warning {
        let target = if it.is_for_script { SignalTarget::Command } else { SignalTarget::Steps };
        job = job.warn(it.signal, Duration::from_secs(it.seconds)).warning_target(target);
    }
    let send = async |job: Submission, context: &Context| {
        let variables = [&context.variables[..], &shim.context.variables].concat();
        let context = Context { variables, index: ranges.first().map(|it| it.0), ..context.clone() };
        client.submit_job(&job.wrapper(Script { context, ..shim.clone() }.words())).await
    };
    let (Submitted { job, .. }, _) = plan.submit(&client, job, "Batch job submission failed", send).await?;
    match () {
        () if options.has("test-only") => tell("The job would be accepted"),
        () if options.has("parsable") => print(&format!("{}\n", job.id))?,
        () if !options.has("quiet") => print(&format!("Submitted batch job {}\n", job.id))?,
        () => {}
    }
    if options.has("wait") && job.id != 0 { wait(&client, job.id).await } else { Ok(0) }
}

fn files(options: &Options, job: Submission, is_array: bool) -> anyhow::Result<Submission> {
    let appends = options.read("open-mode", |it| {
        ["truncate", "append"].iter().position(|mode| !it.is_empty() && mode.starts_with(&it.to_lowercase()))
    })?;
    let pattern = |name| {
        options
            .get(name)
            .map(|it| if it == "none" { "/dev/null" } else { it })
            .map(|it| pattern::for_job(it, is_array))
    };
    let output = pattern("output")
        .unwrap_or_else(|| if is_array { "slurm-%j_%a.out" } else { "slurm-%j.out" }.to_owned());
    Ok(job
        .directory(directory(options)?)
        .error(pattern("error").filter(|it| *it != output).unwrap_or_default())
        .output(output)
        .truncate(appends != Some(1)))
}

/// The highest exit code of its tasks, which is 1 for one that has failed without any.
async fn wait(client: &Client, id: u32) -> anyhow::Result<u8> {
    if client.wait_for_job(id, |_| {}).await?.state() == JobState::Succeeded {
        return Ok(0);
    }
    let details = client.job_details(&JobFilter::new().id(id).all(true), &[JobState::Failed]).await?;
    Ok(details.iter().flat_map(|it| &it.tasks).map(pb::Task::exit_code).fold(1, i32::max) as u8)
}
