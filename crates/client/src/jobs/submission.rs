//! A job to submit.

use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use allotment_proto::jobs::{environment, is_credential, variables};
use allotment_proto::pb;

use crate::bookings::unix_ms;
use crate::message::{message, millis, setters};
use crate::{Error, Request};

/// A job to [submit](crate::Client::submit_job). It starts in this process's directory, with this process's environment less
/// Allotment's credentials, and each of its tasks gets one CPU unless it has a [`request`](Self::request).
///
/// ```
/// use allotment_client::{Request, Submission, pb::DependencyKind};
///
/// let sweep = Submission::command(["python", "train.py"]).request(Request::new().gpus(1)).array(0..=99, 1).retries(2);
/// # let sweep_id = 1;
/// let plot = Submission::script("python plot.py > plot.svg").after(sweep_id, DependencyKind::Success);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Submission(pb::SubmitRequest, Request, Faults);

/// What keeps a submission from being sent.
#[derive(Debug, Clone, PartialEq)]
struct Faults {
    lacks_directory: bool,
    variable: Option<Error>,
}

impl Submission {
    /// Runs a program with its arguments. No shell reads them.
    pub fn command(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let own = std::env::vars_os().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        let directory = std::env::current_dir().ok().and_then(|dir| dir.into_os_string().into_string().ok());
        let faults = Faults { lacks_directory: directory.is_none(), variable: None };
        let work = message!(Work {
            command: words.into_iter().map(Into::into).collect(),
            environment: environment(own.filter(|variable| !is_credential(variable))),
            directory: directory.unwrap_or_default(),
            umask: own_umask(),
        });
        Self(message!(SubmitRequest { work: Some(work) }), Request::new(), faults)
    }

    /// Runs the text of a script, by its `#!` line or else with `/bin/sh`.
    pub fn script(text: impl Into<Vec<u8>>) -> Self {
        let mut submission = Self::command(Vec::<String>::new());
        submission.work().script = text.into();
        submission
    }

    /// What each task gets. Its key makes the submission safe to repeat, also from a process with another environment.
    /// Its user does not count: a job runs as the Unix user that the credential proves.
    pub fn request(self, request: Request) -> Self {
        Self(self.0, request, self.2)
    }

    setters! {
        /// What listings call it, in place of its program's name.
        pub fn name(name: impl Into<String>) => name;
        /// Runs at most this many of its tasks at once.
        pub fn max_running(tasks: u32) => max_running;
        /// Tries a task again this often, if it fails, times out or runs out of memory.
        pub fn retries(retries: u32) => retries;
        /// Ends a task that is preempted or whose node fails, which otherwise runs again.
        pub fn no_requeue(no_requeue: bool) => no_requeue;
        /// Starts no task before then.
        pub fn begin(time: SystemTime) => begin_unix_ms through unix_ms;
        /// Starts no task until the job is resumed.
        pub fn hold(hold: bool) => hold;
        /// Checks it, and submits nothing.
        pub fn dry_run(dry_run: bool) => dry_run;
    }

    /// Adds a task for each `step`th of these indexes, which it finds in `ALLOT_TASK_INDEX`.
    pub fn array(mut self, indexes: RangeInclusive<u32>, step: u32) -> Self {
        self.0.array.push(message!(IndexRange { first: *indexes.start(), last: *indexes.end(), step }));
        self
    }

    /// Makes it an array of one task for each line, which it finds in `ALLOT_TASK_LINE`.
    pub fn each_line(mut self, lines: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.lines = lines.into_iter().map(Into::into).collect();
        self
    }

    /// Waits for another job to end in that way.
    pub fn after(mut self, job: u32, kind: pb::DependencyKind) -> Self {
        self.0.dependencies.push(message!(Dependency { job, kind: kind.into() }));
        self
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl Into<String>) -> Self {
        self.work().command.push(argument.into());
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        // The node takes the last of a name.
        let (variable, block) = (format!("{name}={value}"), &mut self.work().environment);
        *block = [block, variable.as_bytes(), b"\0"].concat().into();
        if variable.contains('\0') {
            let problem =
                format!("the variable {name:?} has a zero byte, so no program could get it; use a file");
            self.2.variable = Some(Error::Invalid(problem.into()));
        }
        self
    }

    /// Leaves out the variables so far whose names do not pass.
    #[doc(hidden)]
    pub fn retain_env(mut self, passes: impl Fn(&[u8]) -> bool) -> Self {
        let is_kept = |variable: &&[u8]| variable.split(|&byte| byte == b'=').next().is_some_and(&passes);
        self.work().environment = environment(variables(&self.work().environment).filter(is_kept));
        self
    }

    /// Has another program start the command or the script, which it gets as further arguments.
    #[doc(hidden)]
    pub fn wrapper(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.work().wrapper = words.into_iter().map(Into::into).collect();
        self
    }

    /// Starts in this directory, which is absolute.
    pub fn directory(mut self, path: impl Into<String>) -> Self {
        (self.work().directory, self.2.lacks_directory) = (path.into(), false);
        self
    }

    /// Starts with this umask, and not with this process's.
    pub fn umask(mut self, umask: u32) -> Self {
        self.work().umask = Some(umask);
        self
    }

    /// Gives each task whole cores of its own, on a node that can pin. Its CPUs are rounded up to whole ones.
    pub fn pin(mut self, pin: bool) -> Self {
        self.work().pin = pin;
        self
    }

    /// Also writes what a task prints to this file. In it, `%j` is the job's id and `%a` the task's index.
    pub fn output(mut self, path: impl Into<String>) -> Self {
        self.work().output = path.into();
        self
    }

    /// The same, for standard error alone.
    pub fn error(mut self, path: impl Into<String>) -> Self {
        self.work().error = path.into();
        self
    }

    /// Has each attempt empty those files, to which it otherwise adds.
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.work().truncate = truncate;
        self
    }

    /// Which processes get the [warning](Self::warn).
    #[doc(hidden)]
    pub fn warning_target(mut self, target: pb::SignalTarget) -> Self {
        self.work().set_warning_target(target);
        self
    }

    /// Sends a task this signal, so long before its walltime ends or it is preempted.
    pub fn warn(mut self, signal: i32, ahead: Duration) -> Self {
        (self.work().warning_signal, self.work().warning_ahead_ms) = (signal, millis(ahead));
        self
    }

    #[doc(hidden)]
    pub fn as_pb_mut(&mut self) -> &mut pb::SubmitRequest {
        &mut self.0
    }

    #[doc(hidden)]
    pub fn work(&mut self) -> &mut pb::Work {
        self.0.work.get_or_insert_default()
    }

    pub(super) fn has_key(&self) -> bool {
        !self.1.0.key.is_empty()
    }

    pub(super) fn to_call(&self) -> Result<pb::SubmitRequest, Error> {
        self.2.variable.clone().map_or(Ok(()), Err)?;
        if self.2.lacks_directory && !self.0.interactive {
            let problem =
                "the current directory is deleted, or its name is not UTF-8; name the job's directory";
            return Err(Error::Invalid(problem.to_owned().into()));
        }
        let pb::RequestResourcesRequest { mut request, wait, .. } = self.1.clone().into_call(self.0.dry_run);
        // The broker chooses a preemptible job's lease, which its node keeps.
        request.iter_mut().for_each(|request| request.ttl_ms = self.1.0.ttl_ms);
        Ok(message!(SubmitRequest { request, wait, ..self.0.clone() }))
    }
}

/// Asking the kernel for it by the usual call would change it for a moment, under other threads.
fn own_umask() -> Option<u32> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
}
