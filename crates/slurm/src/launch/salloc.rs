//! `salloc`: hold a grant while a command runs here. `srun` outside a job gets its grant in the same way.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;

use allotment_client::pb::{self, JobState};
use allotment_client::{Client, Interactive, Submission};
use anyhow::{Context as _, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use super::context::Context;
use super::request::Plan;
use super::{ADVISORY, HONOURED, REFUSED, directory, variables};
use crate::text::options::{Options, Table};
use crate::text::values;
use crate::{Exit, client, explain, tell};

const TABLE: Table = Table {
    operands: "[COMMAND [ARGUMENTS...]]",
    honoured: &[HONOURED, "I,immediate? K,kill-command? no-bell"],
    advisory: &[ADVISORY, "bell get-user-env?"],
    refused: &[REFUSED, "no-shell x11?"],
    status: 255,
};

pub struct Held {
    pub job: Interactive,
    pub context: Context,
}

/// Waits for a grant. An interruption cancels the job.
pub async fn acquire(client: &Client, options: &Options, name: &str, failed: &str) -> anyhow::Result<Held> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    let (plan, say) =
        (Plan::new(options, name)?, |line: String| _ = (!options.has("quiet")).then(|| tell(&line)));
    let send = async |job: Submission, _: &Context| client.submit_interactive(&job).await;
    let (job, mut context) = plan.submit(client, Submission::command([name]), failed, send).await?;
    let (id, mut has_waited) = (job.id(), false);
    let waits = async |_| {
        has_waited = true;
        if crate::name() == "salloc" {
            say(format!("Pending job allocation {id}"));
        }
        say(format!("job {id} queued and waiting for resources"));
    };
    let granted = tokio::select! {
        granted = job.grant(waits) => Some(granted),
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        _ = hangup.recv() => None,
    };
    match granted {
        Some(Ok(Ok(allocation))) => context.place_in(&allocation),
        Some(Ok(Err(job))) if job.state() == JobState::Failed => {
            bail!("{failed}: Requested nodes are busy\n{}", job.reason)
        }
        Some(Err(error)) => bail!("{failed}: {}", explain(&error)),
        Some(Ok(Err(_))) | None => {
            job.cancel().await;
            return Err(Exit(format!("{}: Job allocation {id} has been revoked.", crate::name()), 1).into());
        }
    }
    if has_waited {
        say(format!("job {id} has been allocated resources"));
    }
    (context.job, context.id) = (id, id);
    Ok(Held { job, context })
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<u8> {
    let (given, mut command) = TABLE.read(words, true)?;
    let options =
        TABLE.read_variables(&variables("SALLOC", "IMMEDIATE:immediate KILL_CMD:kill-command")).then(given);
    TABLE.check(&options)?;
    let usual_signal = if command.is_empty() { Signal::SIGHUP } else { Signal::SIGTERM };
    let read =
        |text: &str| if text.is_empty() { Some(usual_signal) } else { values::signal(text)?.try_into().ok() };
    let at_revocation = options.read("kill-command", read)?;
    command
        .extend(command.is_empty().then(|| std::env::var("SHELL").unwrap_or_else(|_| "/bin/sh".to_owned())));
    let (client, slots) = (client()?, tempfile::NamedTempFile::with_prefix("allot-steps-")?);
    let mut child = tokio::process::Command::new(&command[0]);
    child.args(&command[1..]).current_dir(if options.has("chdir") {
        directory(&options)?
    } else {
        ".".to_owned()
    });

    let Held { job, mut context } =
        acquire(&client, &options, "interactive", "Job submit/allocate failed").await?;
    let say = |line: String| _ = (!options.has("quiet")).then(|| tell(&line));
    say(format!("Granted job allocation {}", job.id()));
    context.slots = slots.path().display().to_string();
    if Context::enclosing().is_some() {
        std::env::vars_os()
            .filter(|it| it.0.as_encoded_bytes().starts_with(b"SLURM_"))
            .for_each(|it| _ = child.env_remove(it.0));
    }
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let status = async {
        let mut child = child.env_remove("ALLOT_JOB").envs(context.take_variables()).spawn()?;
        let (pid, mut keeping, mut is_held) =
            (child.id().map(|it| Pid::from_raw(it as i32)), std::pin::pin!(job.keep()), true);
        loop {
            let passed_on = tokio::select! {
                status = child.wait() => return status,
                _ = terminate.recv() => Some(Signal::SIGTERM),
                _ = hangup.recv() => Some(Signal::SIGHUP),
                () = &mut keeping, if is_held => {
                    is_held = false;
                    tell(&format!("Job allocation {} has been revoked.", job.id()));
                    at_revocation
                }
            };
            _ = pid.zip(passed_on).map(|(pid, signal)| kill(pid, signal));
        }
    };
    let status = status.await.with_context(|| format!("Unable to exec command \"{}\"", command[0]));
    say(format!("Relinquishing job allocation {}", job.id()));
    let mut ending = pb::Ending::default();
    ending.set_state(if status.as_ref().is_ok_and(|it| it.success()) {
        JobState::Succeeded
    } else {
        JobState::Failed
    });
    (ending.exit_code, ending.signal) =
        status.as_ref().map_or((Some(1), None), |it| (it.code(), it.signal()));
    job.end(ending).await;
    Ok(status?.code().unwrap_or(1) as u8)
}
